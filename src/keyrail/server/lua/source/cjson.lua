-- The cjson table and its settings, which last until the interpreter is replaced, as in Redis.

local faults = import("faults")
local decode, encode = import("json_decode"), import("json_encode")
local raise_bad_argument = faults.raise_bad_argument

local INT32_MAX = 2 ^ 31 - 1

-- A setting's reader returns its new value from argument `position`.
local function make_integer_reader(min_value, max_value)
  return function(name, position, ...)
    local value = math.modf(faults.check_argument("number", name, position, ...))
    if not (value >= min_value and value <= max_value) then
      raise_bad_argument(1, name, "expected integer between " .. min_value .. " and " .. max_value)
    end
    return value
  end
end

local function make_boolean_reader(extra_option)
  return function(name, position, ...)
    if type((select(position, ...))) == "boolean" then
      return (select(position, ...))
    end
    local option = faults.check_argument("string", name, position, ...)
    if option == "on" or option == "off" then
      return option == "on"
    elseif option ~= extra_option then
      raise_bad_argument(position, name, "invalid option '" .. option .. "'")
    end
    return option
  end
end

-- For each setter function: the setting, default value and reader of each argument.
local SETTERS = {
  decode_invalid_numbers = { { "accept_invalid", true, make_boolean_reader() } },
  decode_max_depth = { { "decode_depth", 1000, make_integer_reader(1, INT32_MAX) } },
  encode_invalid_numbers = { { "write_invalid", false, make_boolean_reader("null") } },
  encode_keep_buffer = { { "keep_buffer", true, make_boolean_reader() } },
  encode_max_depth = { { "encode_depth", 1000, make_integer_reader(1, INT32_MAX) } },
  encode_number_precision = { { "precision", 14, make_integer_reader(1, 14) } },
  encode_sparse_array = {
    { "convert_sparse", false, make_boolean_reader() },
    { "sparse_ratio", 2, make_integer_reader(0, INT32_MAX) },
    { "sparse_safe", 10, make_integer_reader(0, INT32_MAX) },
  },
}

local function make_setter(settings, name, parameters)
  for _, parameter in ipairs(parameters) do
    settings[parameter[1]] = parameter[2]
  end
  return function(...)
    if select("#", ...) > #parameters then
      raise_bad_argument(#parameters + 1, name, "found too many arguments")
    end
    local values = {}
    for position, parameter in ipairs(parameters) do
      if select(position, ...) ~= nil then
        settings[parameter[1]] = parameter[3](name, position, ...)
      end
      values[position] = settings[parameter[1]]
    end
    return unpack(values)
  end
end

local function new()
  local settings = {}
  local cjson = { _NAME = "cjson", _VERSION = "2.1.0", new = new, null = faults.null }
  for name, parameters in pairs(SETTERS) do
    cjson[name] = make_setter(settings, name, parameters)
  end

  function cjson.encode(...)
    if select("#", ...) ~= 1 then
      raise_bad_argument(1, "encode", "expected 1 argument")
    end
    return encode(settings, ...)
  end

  function cjson.decode(...)
    if select("#", ...) ~= 1 then
      raise_bad_argument(1, "decode", "expected 1 argument")
    end
    return decode(settings, faults.check_argument("string", "decode", 1, ...))
  end

  return cjson
end

return new()
