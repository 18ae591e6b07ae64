-- Integers and IEEE 754 floats as big-endian bytes, for cmsgpack and struct.

local byte, char = string.byte, string.char
local floor, frexp, huge, ldexp = math.floor, math.frexp, math.huge, math.ldexp

local WORD_RANGE = 2 ^ 32
local NAN = tonumber("nan") or 0 / 0
local FLOAT_FORMATS = {
  [4] = { fraction_bits = 23, bias = 127 },
  [8] = { fraction_bits = 52, bias = 1023 },
}

local binary = {}

local function pack_word(value)
  local fourth = value % 256
  value = (value - fourth) / 256
  local third = value % 256
  value = (value - third) / 256
  local second = value % 256
  return char((value - second) / 256 % 256, second, third, fourth)
end

-- Returns the low `size` bytes of an integer, in two's complement.
function binary.pack_integer(value, size)
  if size <= 4 then
    return string.sub(pack_word(value), -size)
  end
  local high = floor(value / WORD_RANGE)
  return binary.pack_integer(high, size - 4) .. pack_word(value - high * WORD_RANGE)
end

-- Reads up to 8 bytes. The two halves are exact, so the result is rounded only once.
function binary.read_integer(data, index, size, is_signed)
  local value, low_size = byte(data, index), size > 4 and 4 or 0
  if is_signed and value > 127 then
    value = value - 256
  end
  for i = index + 1, index + size - low_size - 1 do
    value = value * 256 + byte(data, i)
  end
  if low_size == 0 then
    return value
  end
  return value * WORD_RANGE + binary.read_integer(data, index + size - 4, 4)
end

-- Returns the exponent field and the fraction field of a magnitude, rounded to even.
local function split_float(magnitude, format)
  local fraction_range, max_exponent = 2 ^ format.fraction_bits, 2 * format.bias + 1
  if magnitude ~= magnitude then
    return max_exponent, fraction_range / 2
  elseif magnitude == 0 or magnitude == huge then
    return magnitude == 0 and 0 or max_exponent, 0
  end
  local _, exponent = frexp(magnitude)
  exponent = math.max(exponent - 1 + format.bias, 1)
  local significand = ldexp(magnitude, format.fraction_bits + format.bias - exponent)
  if significand < 2 ^ 52 then
    significand = significand + 2 ^ 52 - 2 ^ 52
  end
  exponent = exponent - 1 + floor(significand / fraction_range)
  if exponent >= max_exponent then
    return max_exponent, 0
  end
  return exponent, significand % fraction_range
end

function binary.pack_float(value, size)
  -- The sign of a zero or a NaN is visible only in its string form.
  local is_negative = value < 0 or not (value > 0) and byte(tostring(value)) == byte("-")
  local exponent, fraction = split_float(math.abs(value), FLOAT_FORMATS[size])
  local sign = is_negative and 2 ^ 31 or 0
  if size == 4 then
    return pack_word(sign + exponent * 2 ^ 23 + fraction)
  end
  return pack_word(sign + exponent * 2 ^ 20 + floor(fraction / WORD_RANGE))
    .. pack_word(fraction % WORD_RANGE)
end

function binary.read_float(data, index, size)
  local format, high = FLOAT_FORMATS[size], binary.read_integer(data, index, 4)
  local exponent_unit = size == 4 and 2 ^ 23 or 2 ^ 20
  local exponent, fraction = floor(high % 2 ^ 31 / exponent_unit), high % exponent_unit
  if size == 8 then
    fraction = fraction * WORD_RANGE + binary.read_integer(data, index + 4, 4)
  end
  local magnitude
  if exponent == 2 * format.bias + 1 then
    magnitude = fraction == 0 and huge or NAN
  elseif exponent == 0 then
    magnitude = ldexp(fraction, 1 - format.bias - format.fraction_bits)
  else
    magnitude = ldexp(1 + fraction / 2 ^ format.fraction_bits, exponent - format.bias)
  end
  return high >= 2 ^ 31 and -magnitude or magnitude
end

return binary
