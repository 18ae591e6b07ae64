-- cjson.decode. No script code runs during a call, so its state can live in upvalues.
--
-- Each reader returns a value and the index after it. The common cases take one C pattern each.
-- Token names are needed only for error messages.

local null = import("faults").null
local byte, char, find, match, sub = string.byte, string.char, string.find, string.match, string.sub
local floor, tonumber = math.floor, tonumber

local QUOTE, COMMA, COLON, SPACE = byte('",: ', 1, 4)
local OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT = byte("[]{}", 1, 4)
local PUNCTUATION = {
  [COMMA] = "T_COMMA", [COLON] = "T_COLON", [0] = "T_END",
  [OPEN_ARRAY] = "T_ARR_BEGIN", [CLOSE_ARRAY] = "T_ARR_END",
  [OPEN_OBJECT] = "T_OBJ_BEGIN", [CLOSE_OBJECT] = "T_OBJ_END",
}
local ESCAPES = {
  b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", ['"'] = '"', ["\\"] = "\\", ["/"] = "/",
}
local LITERALS = {
  [byte("t")] = { "true", true }, [byte("f")] = { "false", false }, [byte("n")] = { "null", null },
}
local PLAIN_RUN = '^([^"\\%z]*)()("?)'
local PLAIN_MEMBER, ANY_MEMBER = '^ ?"([^"]*)": ?()(.)', '^ ?"([^"\\%z]*)": ?()(.)'
local CODES = { [""] = 0 }
for code = 0, 255 do
  CODES[char(code)] = code
end

local settings, text
local is_plain -- the text has no backslash or NUL, so each string ends at the next quote

local function raise_syntax_error(expected, actual, index)
  error("Expected " .. expected .. " but found " .. actual .. " at character " .. index)
end

-- Returns the first byte at or after `index` that is not white space (0 at the end), and its index.
local function peek(index)
  local code = byte(text, index) or 0
  if code <= SPACE then
    index = match(text, "^[ \t\r\n]*()", index)
    code = byte(text, index) or 0
  end
  return code, index
end

local function encode_utf8(code)
  if code < 0x80 then
    return char(code)
  end
  local tail, lead_byte_range = "", 0x40
  repeat
    tail = char(0x80 + code % 0x40) .. tail
    code, lead_byte_range = floor(code / 0x40), lead_byte_range / 2
  until code < lead_byte_range
  return char(0x100 - 2 * lead_byte_range + code) .. tail
end

local function read_code_unit(index)
  return tonumber(match(text, "^\\u(%x%x%x%x)", index) or "", 16)
end

local function read_escape(index, expected)
  local letter = sub(text, index + 1, index + 1)
  if letter ~= "u" then
    return ESCAPES[letter] or raise_syntax_error(expected, "invalid escape code", index), index + 2
  end
  local code = read_code_unit(index)
  if code and (code < 0xD800 or code > 0xDFFF) then
    return encode_utf8(code), index + 6
  end
  local low = code and code < 0xDC00 and read_code_unit(index + 6)
  if not low or low < 0xDC00 or low > 0xDFFF then
    raise_syntax_error(expected, "invalid unicode escape code", index)
  end
  return encode_utf8(0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00), index + 12
end

local function read_string(index, expected)
  local piece, stop_index, quote = match(text, PLAIN_RUN, index + 1)
  if quote == '"' then
    return piece, stop_index + 1
  end
  local pieces, size = { piece }, 1
  repeat
    if (byte(text, stop_index) or 0) == 0 then
      raise_syntax_error(expected, "unexpected end of string", stop_index)
    end
    pieces[size + 1], index = read_escape(stop_index, expected)
    pieces[size + 2], stop_index, quote = match(text, PLAIN_RUN, index)
    size = size + 2
  until quote == '"'
  return table.concat(pieces), stop_index + 1
end

-- Returns the longest prefix that C's strtod accepts.
local function match_number(index)
  local candidate = string.lower(match(text, "^[-+]?[%w.]*[-+]?%d*", index))
  local hex = match(candidate, "^[-+]?0x%x+%.?%x*") or match(candidate, "^[-+]?0x%.%x+")
  local digits = hex or match(candidate, "^[-+]?%d+%.?%d*") or match(candidate, "^[-+]?%.%d+")
  if digits then
    return digits .. (match(candidate, hex and "^p[-+]?%d+" or "^e[-+]?%d+", #digits + 1) or "")
  end
  return match(candidate, "^[-+]?infinity") or match(candidate, "^[-+]?inf")
    or match(candidate, "^[-+]?nan")
end

-- C reads the locale's decimal point, which on memory:// the application controls.
local function parse_number(digits)
  return tonumber(digits) or tonumber((string.gsub(digits, "%.", sub(tostring(1 / 2), 2, -2))))
end

local function read_number_slow_path(index, expected)
  local has_numeric_start = find(text, "^[-%d]", index)
  local digits = (has_numeric_start or find(text, "^[+iInN]", index)) and match_number(index)
  local is_strict = digits and not find(text, "^%-?0[%dxX]", index)
    and not find(digits, "^%-?[+in]")
  if is_strict or digits and settings.accept_invalid then
    return parse_number(digits), index + #digits
  end
  local is_numeric = has_numeric_start or settings.accept_invalid and find(text, "^%+", index)
  raise_syntax_error(expected, is_numeric and "invalid number" or "invalid token", index)
end

local function read_scalar(code, index, expected)
  if code == QUOTE then
    return read_string(index, expected)
  end
  local literal = LITERALS[code]
  if literal and sub(text, index, index + #literal[1] - 1) == literal[1] then
    return literal[2], index + #literal[1]
  end
  local digits, next_index = match(text, "^(%-?%d[%d.]*)()[,}%] \n]", index)
  local number = digits and settings.accept_invalid and tonumber(digits)
  if number then
    return number, next_index
  end
  return read_number_slow_path(index, expected)
end

local function raise_unexpected_token(expected, code, index)
  local name = PUNCTUATION[code]
  if not name then
    local value_type = type((read_scalar(code, index, expected)))
    name = value_type == "userdata" and "T_NULL" or "T_" .. string.upper(value_type)
  end
  raise_syntax_error(expected, name, index)
end

local function read_key(index)
  local code, key
  code, index = peek(index)
  if code ~= QUOTE then
    raise_unexpected_token("object key string", code, index)
  end
  key, index = read_string(index, "object key string")
  code, index = peek(index)
  if code ~= COLON then
    raise_unexpected_token("colon", code, index)
  end
  return key, index + 1
end

-- Returns a value, the byte that follows it, and that byte's index. `code` is the byte at `index`.
local read_element

local function read_array(index, depth)
  local array, size = {}, 0
  local code, start = peek(index + 1)
  if code == CLOSE_ARRAY then
    return array, start + 1
  end
  repeat
    size = size + 1
    array[size], code, index = read_element(byte(text, index + 1) or 0, index + 1, depth)
  until code ~= COMMA
  if code ~= CLOSE_ARRAY then
    raise_unexpected_token("comma or array end", code, index)
  end
  return array, index + 1
end

local function read_object(index, depth)
  local object, code, open_index = {}, nil, index
  repeat
    local key, next_index, first = match(text, is_plain and PLAIN_MEMBER or ANY_MEMBER, index + 1)
    if not key then
      code, next_index = peek(index + 1)
      if code == CLOSE_OBJECT and index == open_index then
        return object, next_index + 1
      end
      key, next_index = read_key(next_index)
      first = sub(text, next_index, next_index)
    end
    object[key], code, index = read_element(CODES[first], next_index, depth)
  until code ~= COMMA
  if code ~= CLOSE_OBJECT then
    raise_unexpected_token("comma or object end", code, index)
  end
  return object, index + 1
end

function read_element(code, index, depth)
  local value
  if code <= SPACE then
    code, index = peek(index)
  end
  if code == QUOTE then
    local stop_index = is_plain and find(text, '"', index + 1, true)
    if stop_index then
      value, index = sub(text, index + 1, stop_index - 1), stop_index + 1
    else
      value, index = read_string(index, "value")
    end
  elseif not PUNCTUATION[code] then
    value, index = read_scalar(code, index, "value")
  elseif code ~= OPEN_OBJECT and code ~= OPEN_ARRAY then
    raise_unexpected_token("value", code, index)
  elseif depth >= settings.decode_depth then
    error("Found too many nested data structures (" .. depth + 1 .. ") at character " .. index)
  else
    value, index = (code == OPEN_OBJECT and read_object or read_array)(index, depth + 1)
  end
  code = byte(text, index) or 0
  if code <= SPACE then
    return value, peek(index)
  end
  return value, code, index
end

return function(current_settings, json)
  if #json >= 2 and (byte(json, 1) == 0 or byte(json, 2) == 0) then
    error("JSON parser does not support UTF-16 or UTF-32")
  end
  settings, text = current_settings, json
  is_plain = not (find(json, "\\", 1, true) or find(json, "\0", 1, true))
  local value, code, index = read_element(byte(json) or 0, 1, 0)
  if code ~= 0 then
    raise_unexpected_token("the end", code, index)
  end
  text = nil
  return value
end
