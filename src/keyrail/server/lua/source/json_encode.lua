-- cjson.encode. No script code runs during a call, so its state can live in upvalues.

local null = import("faults").null
local find, format, gsub = string.find, string.format, string.gsub
local next, rawget, type = next, rawget, type

local ESCAPED = '[%c"\\/]'
local UNESCAPED_ONLY = "^[_-~0-[ !#-.%]%^\128-\255]*" -- commonest ranges first: twice as fast
local ESCAPES = {
  ["\b"] = "\\b", ["\f"] = "\\f", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t",
  ['"'] = '\\"', ["\\"] = "\\\\", ["/"] = "\\/", ["\127"] = "\\u007f",
}
for code = 0, 31 do
  ESCAPES[string.char(code)] = ESCAPES[string.char(code)] or format("\\u%04x", code)
end

local settings, number_format, encoded_keys
local has_decimal_dot -- C uses the locale's decimal point, which on memory:// can be a comma

local function raise_encode_error(value, reason)
  error("Cannot serialise " .. type(value) .. ": " .. reason)
end

local function escape_string(text)
  local _, last = find(text, UNESCAPED_ONLY)
  return last == #text and text or (gsub(text, ESCAPED, ESCAPES))
end

local function encode_number(value)
  if value > 0 and value < 2 ^ 31 and value % 1 == 0 and settings.precision >= 10 then
    return format("%d", value) -- the same text, but faster
  elseif value - value ~= 0 then
    if not settings.write_invalid then
      raise_encode_error(value, "must not be NaN or Inf")
    elseif settings.write_invalid == "null" then
      return "null"
    elseif value ~= value then
      return "nan"
    end
  end
  local text = format(number_format, value)
  return has_decimal_dot and text or (gsub(text, "[^%w+-]+", "."))
end

-- Returns the array's length, or 0 if the table is written as an object.
local function get_array_length(target)
  local count, max_index = 0, 0
  for key in next, target do
    if type(key) ~= "number" or key < 1 or key % 1 ~= 0 then
      return 0
    end
    count, max_index = count + 1, key > max_index and key or max_index
  end
  local ratio = settings.sparse_ratio
  if ratio > 0 and max_index > count * ratio and max_index > settings.sparse_safe then
    return settings.convert_sparse and 0 or raise_encode_error(target, "excessively sparse array")
  end
  return max_index
end

local function encode_key(key)
  local value_type = type(key)
  if value_type ~= "string" and value_type ~= "number" then
    raise_encode_error(key, "table key must be a number or string")
  end
  local text = '"' .. (value_type == "string" and escape_string(key) or encode_number(key)) .. '":'
  encoded_keys[key] = text
  return text
end

-- Appends to `output`, which has `size` elements, and returns its new size.
local function write_value(output, size, value, depth)
  local value_type = type(value)
  size = size + 1
  if value_type == "string" then
    output[size] = '"' .. escape_string(value) .. '"'
  elseif value_type == "number" then
    output[size] = encode_number(value)
  elseif value_type == "boolean" then
    output[size] = value and "true" or "false"
  elseif value == nil or value == null then
    output[size] = "null"
  elseif value_type ~= "table" then
    raise_encode_error(value, "type not supported")
  elseif depth > settings.encode_depth then
    error("Cannot serialise, excessive nesting (" .. depth .. ")")
  elseif next(value) == nil then
    output[size] = "{}"
  else
    -- Each member is followed by a comma, and the last comma becomes the closing bracket.
    local length = get_array_length(value)
    output[size] = length > 0 and "[" or "{"
    for i = 1, length do
      size = write_value(output, size, rawget(value, i), depth + 1) + 1
      output[size] = ","
    end
    if length == 0 then
      for key, member in next, value do
        output[size + 1] = encoded_keys[key] or encode_key(key)
        size = write_value(output, size + 1, member, depth + 1) + 1
        output[size] = ","
      end
    end
    output[size] = length > 0 and "]" or "}"
  end
  return size
end

return function(current_settings, value)
  settings, number_format = current_settings, "%." .. current_settings.precision .. "g"
  encoded_keys, has_decimal_dot = {}, tonumber("0.5") ~= nil
  local output = {}
  write_value(output, 0, value, 1)
  encoded_keys = nil
  return table.concat(output)
end
