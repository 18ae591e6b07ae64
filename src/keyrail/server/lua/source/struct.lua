-- struct.pack, unpack and size, with the sizes and byte order of a 64-bit little-endian machine.

local binary, faults = import("binary"), import("faults")
local check_argument, raise_bad_argument = faults.check_argument, faults.raise_bad_argument
local find, rep, reverse, sub = string.find, string.rep, string.reverse, string.sub

local SIZES = { b = 1, B = 1, h = 2, H = 2, l = 8, L = 8, T = 8, f = 4, d = 8, x = 1, s = 0 }
local DEFAULT_SIZES = { i = 4, I = 4, c = 1, ["!"] = 8 }
local MAX_INTEGER_BYTES = 32

local struct = {}

local function read_number(format, index, option)
  local digits = string.match(format, "^%d*", index)
  local number = tonumber(digits) or DEFAULT_SIZES[option]
  if number >= 2 ^ 31 then
    error("integral size overflow")
  elseif (option == "i" or option == "I") and number > MAX_INTEGER_BYTES then
    error("integral size " .. number .. " is larger than limit of " .. MAX_INTEGER_BYTES)
  elseif option == "!" and math.frexp(number) ~= 0.5 then
    error("alignment " .. number .. " is not a power of 2")
  end
  return number, index + #digits
end

-- Calls `visit(option, size, is_little_endian, start)` for each field. `visit` returns the
-- field's actual size. Returns the offset after the last field.
local function visit_fields(name, format, offset, visit)
  format = string.match(format, "^%Z*")
  local index, is_little_endian, alignment = 1, true, 1
  while index <= #format do
    local option = sub(format, index, index)
    local size = SIZES[option]
    index = index + 1
    if DEFAULT_SIZES[option] then
      size, index = read_number(format, index, option)
    end
    if option == "!" then
      alignment = size
    elseif size then
      if size > 0 and option ~= "c" then
        offset = offset + -offset % math.min(size, alignment)
      end
      offset = offset + visit(option, size, is_little_endian, offset)
    elseif option == "<" or option == ">" then
      is_little_endian = option == "<"
    elseif option ~= " " then
      raise_bad_argument(1, name, "invalid format option '" .. option .. "'")
    end
  end
  return offset
end

-- Converts as C casts a double to 64 bits. Wider fields are padded with zeros.
local function pack_integer(value, size)
  value = value >= 2 ^ 64 and 0 or value >= -2 ^ 63 and math.modf(value) or -2 ^ 63
  return size == 0 and "" or rep("\0", size - 8) .. binary.pack_integer(value, math.min(size, 8))
end

function struct.pack(...)
  local values, position = { ... }, 1
  local pieces, written_bytes = {}, 0

  local function next_argument(expected_type)
    position = position + 1
    local value = values[position]
    if type(value) == expected_type then
      return value
    end
    return check_argument(expected_type, "pack", position, unpack(values, 1, position))
  end

  local format = check_argument("string", "pack", 1, ...)
  visit_fields("pack", format, 0, function(option, size, is_little_endian, start)
    local piece
    if option == "x" then
      piece = "\0"
    elseif option == "s" then
      piece = next_argument("string") .. "\0"
    elseif option == "c" then
      piece = next_argument("string")
      if #piece < size then
        raise_bad_argument(position + 1, "pack", "string too short")
      end
      piece = size > 0 and sub(piece, 1, size) or piece
    else
      local pack = (option == "f" or option == "d") and binary.pack_float or pack_integer
      piece = pack(next_argument("number"), size)
      piece = is_little_endian and reverse(piece) or piece
    end
    pieces[#pieces + 1] = rep("\0", start - written_bytes) .. piece
    written_bytes = start + #piece
    return #piece
  end)
  return table.concat(pieces)
end

local function read_number_field(option, bytes)
  if option == "f" or option == "d" then
    return binary.read_float(bytes, 1, #bytes)
  end
  bytes = sub(bytes, -8)
  return bytes == "" and 0 or binary.read_integer(bytes, 1, #bytes, find(option, "%l"))
end

function struct.unpack(...)
  local format = check_argument("string", "unpack", 1, ...)
  local data = check_argument("string", "unpack", 2, ...)
  local first = select(3, ...) ~= nil and math.modf(check_argument("number", "unpack", 3, ...)) or 1
  if first == 0 then
    raise_bad_argument(3, "unpack", "offset must be 1 or greater")
  end
  local values = {}
  local function read_field(option, size, is_little_endian, start)
    if option == "c" and size == 0 then
      size = tonumber(table.remove(values) or "") or error("format 'c0' needs a previous size")
      size = math.modf(size)
    end
    if start < 0 or size < 0 or start + size > #data then
      raise_bad_argument(2, "unpack", "data string too short")
    end
    local bytes = sub(data, start + 1, start + size)
    if option == "s" then
      size = (find(data, "\0", start + 1, true) or error("unfinished string in data")) - start
      values[#values + 1] = sub(data, start + 1, start + size - 1)
    elseif option == "c" then
      values[#values + 1] = bytes
    elseif option ~= "x" then
      values[#values + 1] = read_number_field(option, is_little_endian and reverse(bytes) or bytes)
    end
    return size
  end
  local end_offset = visit_fields("unpack", format, first - 1, read_field)
  values[#values + 1] = end_offset + 1
  return unpack(values)
end

function struct.size(...)
  return visit_fields("size", check_argument("string", "size", 1, ...), 0, function(option, size)
    if option == "s" or option == "c" and size == 0 then
      option = option == "s" and "s" or "c0"
      raise_bad_argument(1, "size", "option '" .. option .. "' has no fixed size")
    end
    return size
  end)
end

return struct
