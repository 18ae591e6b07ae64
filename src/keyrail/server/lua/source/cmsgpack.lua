-- MessagePack, with the choices of Redis's cmsgpack: the shortest form of each number, no bin
-- or ext types, and nil in place of tables nested deeper than 16.

local binary, faults = import("binary"), import("faults")
local pack_float, pack_integer = binary.pack_float, binary.pack_integer
local read_float, read_integer = binary.read_float, binary.read_integer
local byte, char, sub = string.byte, string.char, string.sub
local next, select, type = next, select, type

local MAX_DEPTH = 16
local MISSING_BYTES_MESSAGE = "Missing bytes in input."

local cmsgpack = { _NAME = "cmsgpack", _VERSION = "lua-cmsgpack 0.4.0" }

local BYTES = {}
for code = 0, 255 do
  BYTES[code] = char(code)
end

local function pack_number(value)
  if value % 1 ~= 0 or value >= 2 ^ 63 or value < -2 ^ 63 then
    local float32 = pack_float(value, 4)
    return read_float(float32, 1, 4) == value and "\202" .. float32
      or "\203" .. pack_float(value, 8)
  elseif value >= -32 and value < 128 then
    return BYTES[value % 256]
  end
  local tag, size, magnitude = 0xcc, 1, value
  if value < 0 then
    tag, magnitude = 0xd0, -2 * value - 1
  end
  while size < 8 and magnitude >= 256 ^ size do
    tag, size = tag + 1, size * 2
  end
  return BYTES[tag] .. pack_integer(value, size)
end

-- `tag` starts the form with a 16-bit length. The next one starts the 32-bit form.
local function pack_long_header(tag, length)
  if length < 65536 then
    return BYTES[tag] .. pack_integer(length, 2)
  end
  return BYTES[tag + 1] .. pack_integer(length, 4)
end

-- Returns the number of entries, and whether their keys are exactly 1 to that number.
local function inspect_table(target)
  local count, max_index = 0, 0
  for key in next, target do
    count = count + 1
    if max_index and type(key) == "number" and key >= 1 and key % 1 == 0 then
      max_index = key > max_index and key or max_index
    else
      max_index = nil
    end
  end
  return count, count == max_index
end

-- Appends to `output`, which has `size` elements, and returns its new size.
local function write_value(output, size, value, depth)
  local value_type = type(value)
  size = size + 1
  if value_type == "string" then
    local length = #value
    output[size] = length < 32 and BYTES[0xa0 + length]
      or length < 256 and char(0xd9, length)
      or pack_long_header(0xda, length)
    size = size + 1
    output[size] = value
  elseif value_type == "number" then
    output[size] = pack_number(value)
  elseif value_type == "boolean" then
    output[size] = value and "\195" or "\194"
  elseif value_type ~= "table" or depth == MAX_DEPTH then
    output[size] = "\192"
  else
    local count, is_array = inspect_table(value)
    if is_array then
      output[size] = count < 16 and BYTES[0x90 + count] or pack_long_header(0xdc, count)
      for i = 1, count do
        size = write_value(output, size, value[i], depth + 1)
      end
    else
      output[size] = count < 16 and BYTES[0x80 + count] or pack_long_header(0xde, count)
      for key, member in next, value do
        size = write_value(output, write_value(output, size, key, depth + 1), member, depth + 1)
      end
    end
  end
  return size
end

function cmsgpack.pack(...)
  local count, values = select("#", ...), { ... }
  if count == 0 then
    faults.raise_bad_argument(0, "pack", "MessagePack pack needs input.")
  end
  local output, size = {}, 0
  for i = 1, count do
    size = write_value(output, size, values[i], 0)
  end
  return table.concat(output)
end

-- Each reader returns a value and the index after it.
local read_value

local function read_string(data, index, length)
  local next_index = index + length
  if next_index - 1 > #data then
    error(MISSING_BYTES_MESSAGE)
  end
  return sub(data, index, next_index - 1), next_index
end

local function read_array(data, index, count)
  local array = {}
  for i = 1, count do
    array[i], index = read_value(data, index)
  end
  return array, index
end

local function read_map(data, index, count)
  local map, key, value = {}, nil, nil
  for _ = 1, count do
    key, index = read_value(data, index)
    value, index = read_value(data, index)
    if key == nil or key ~= key then
      error(key == nil and "table index is nil" or "table index is NaN", 0)
    end
    map[key] = value
  end
  return map, index
end

-- By tag: the size of the number that follows, its reader, and the body's reader if it is a length.
local FORMATS = {
  [0xca] = { 4, read_float },
  [0xcb] = { 8, read_float },
  [0xcc] = { 1, read_integer },
  [0xcd] = { 2, read_integer },
  [0xce] = { 4, read_integer },
  [0xcf] = { 8, read_integer, signed = true }, -- as in Redis, 2^63 and above wrap
  [0xd0] = { 1, read_integer, signed = true },
  [0xd1] = { 2, read_integer, signed = true },
  [0xd2] = { 4, read_integer, signed = true },
  [0xd3] = { 8, read_integer, signed = true },
  [0xd9] = { 1, read_integer, read_string },
  [0xda] = { 2, read_integer, read_string },
  [0xdb] = { 4, read_integer, read_string },
  [0xdc] = { 2, read_integer, read_array },
  [0xdd] = { 4, read_integer, read_array },
  [0xde] = { 2, read_integer, read_map },
  [0xdf] = { 4, read_integer, read_map },
}

function read_value(data, index)
  local tag = byte(data, index) or error(MISSING_BYTES_MESSAGE)
  index = index + 1
  if tag < 0x80 then
    return tag, index
  elseif tag < 0x90 then
    return read_map(data, index, tag - 0x80)
  elseif tag < 0xa0 then
    return read_array(data, index, tag - 0x90)
  elseif tag < 0xc0 then
    return read_string(data, index, tag - 0xa0)
  elseif tag >= 0xe0 then
    return tag - 256, index
  elseif tag == 0xc0 then
    return nil, index
  elseif tag == 0xc2 or tag == 0xc3 then
    return tag == 0xc3, index
  end
  local format = FORMATS[tag] or error("Bad data format in input.")
  local size, read_body = format[1], format[3]
  if index + size - 1 > #data then
    error(MISSING_BYTES_MESSAGE)
  end
  local number = format[2](data, index, size, format.signed)
  if read_body then
    return read_body(data, index + size, number)
  end
  return number, index + size
end

-- Returns the offset of the remaining input (-1 if there is none), then up to `limit` values.
local function read_values(data, limit, offset)
  if offset < 0 or limit < 0 then
    error("Invalid request to unpack with offset of " .. offset .. " and limit of " .. #data .. ".")
  elseif offset > #data then
    error("Start offset " .. offset .. " greater than input length " .. #data .. ".")
  end
  local values, count, index = {}, 0, offset + 1
  while index <= #data and count < limit do
    count = count + 1
    values[count], index = read_value(data, index)
  end
  return index > #data and -1 or index - 1, unpack(values, 1, count)
end

local function check_integer(name, position, ...)
  return (math.modf(faults.check_argument("number", name, position, ...)))
end

function cmsgpack.unpack(...)
  return select(2, read_values(faults.check_argument("string", "unpack", 1, ...), math.huge, 0))
end

function cmsgpack.unpack_one(...)
  local offset = select(2, ...) ~= nil and check_integer("unpack_one", 2, ...) or 0
  return read_values(faults.check_argument("string", "unpack_one", 1, ...), 1, offset)
end

function cmsgpack.unpack_limit(...)
  local limit = check_integer("unpack_limit", 2, ...)
  local offset = select(3, ...) ~= nil and check_integer("unpack_limit", 3, ...) or 0
  local data = faults.check_argument("string", "unpack_limit", 1, ...)
  if limit == 0 and offset == 0 then
    return cmsgpack.unpack(data)
  end
  return read_values(data, limit, offset)
end

return cmsgpack
