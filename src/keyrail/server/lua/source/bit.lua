-- Operations on 32-bit integers. Results are signed, as in LuaBitOp.

local check_argument = import("faults").check_argument
local floor, select, type = math.floor, select, type

local WORD_RANGE = 2 ^ 32
local ROUNDER = 2 ^ 52 + 2 ^ 51 -- adding it rounds to the nearest integer, ties to even

local bit = {}

-- NIBBLE_AND[16 * a + b + 1] is a AND b.
local NIBBLE_AND = {}
for a = 0, 15 do
  for b = 0, 15 do
    local high_bits = a + b > 0 and NIBBLE_AND[16 * floor(a / 2) + floor(b / 2) + 1] or 0
    NIBBLE_AND[16 * a + b + 1] = 2 * high_bits + a % 2 * (b % 2)
  end
end

local function check_unsigned(name, position, ...)
  local value = select(position, ...)
  if type(value) ~= "number" then
    value = check_argument("number", name, position, ...)
  end
  value = value + ROUNDER
  if value < 2 ^ 52 or value >= 2 ^ 53 then
    value = math.abs(math.frexp(value)) * 2 ^ 53 -- LuaBitOp takes the sum's low bits regardless
  end
  value = value % WORD_RANGE
  return value == value and value or 0
end

local function to_signed(value)
  return value >= WORD_RANGE / 2 and value - WORD_RANGE or value
end

local function bitwise_and(a, b)
  local result, weight = 0, 1
  while a > 0 and b > 0 do
    local low_a, low_b = a % 16, b % 16
    result = result + weight * NIBBLE_AND[16 * low_a + low_b + 1]
    a, b, weight = (a - low_a) / 16, (b - low_b) / 16, weight * 16
  end
  return result
end

local function define_fold(name, combine)
  bit[name] = function(...)
    local result = check_unsigned(name, 1, ...)
    for position = select("#", ...), 2, -1 do
      result = combine(result, check_unsigned(name, position, ...))
    end
    return to_signed(result)
  end
end

define_fold("band", bitwise_and)
define_fold("bor", function(a, b) return a + b - bitwise_and(a, b) end)
define_fold("bxor", function(a, b) return a + b - 2 * bitwise_and(a, b) end)

local function define_shift(name, shift)
  bit[name] = function(...)
    local value, bit_count = check_unsigned(name, 1, ...), check_unsigned(name, 2, ...) % 32
    return to_signed(shift(value, 2 ^ bit_count) % WORD_RANGE)
  end
end

local function rotate_left(value, factor)
  return value * factor % WORD_RANGE + floor(value * factor / WORD_RANGE)
end

define_shift("lshift", function(value, factor) return value * factor end)
define_shift("rshift", function(value, factor) return floor(value / factor) end)
define_shift("arshift", function(value, factor) return floor(to_signed(value) / factor) end)
define_shift("rol", rotate_left)
define_shift("ror", function(value, factor) return rotate_left(value, WORD_RANGE / factor) end)

function bit.tobit(...)
  return to_signed(check_unsigned("tobit", 1, ...))
end

function bit.bnot(...)
  return -1 - to_signed(check_unsigned("bnot", 1, ...))
end

function bit.bswap(...)
  local value, result = check_unsigned("bswap", 1, ...), 0
  for _ = 1, 4 do
    value, result = floor(value / 256), result * 256 + value % 256
  end
  return to_signed(result)
end

function bit.tohex(...)
  local value = check_unsigned("tohex", 1, ...)
  local digits = select("#", ...) < 2 and 8 or to_signed(check_unsigned("tohex", 2, ...))
  local text = string.format(digits < 0 and "%08X" or "%08x", value)
  return string.sub(text, 9 - math.min(math.abs(digits), 8))
end

return bit
