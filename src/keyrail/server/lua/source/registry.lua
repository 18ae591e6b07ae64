-- A library's environment during FUNCTION LOAD: redis.register_function, redis.log and constants.

local api, readonly = import("api"), import("readonly")
local raise_error_reply = import("faults").raise_error_reply

local FLAGS = {}
for flag in string.gmatch(host.FLAGS, "%S+") do
  FLAGS[flag] = true
end

local registry = {}
local store_function, registered_names

local function to_string(value)
  return (type(value) == "string" or type(value) == "number") and tostring(value)
end

local function read_flags(flags)
  local names = {}
  for i, flag in ipairs(flags) do
    names[i] = string.lower(to_string(flag) or "")
    if not FLAGS[names[i]] then
      raise_error_reply("unknown flag given")
    end
  end
  return table.concat(names, " ")
end

local function read_named_arguments(caller, options)
  if type(options) ~= "table" then
    raise_error_reply("calling " .. caller .. " with a single argument is only applicable to "
      .. "Lua table (representing named arguments).")
  end
  local name, callback, description, flags
  local function require_string(value, argument_name)
    return to_string(value)
      or raise_error_reply(argument_name .. " argument given to " .. caller .. " must be a string")
  end
  for key, value in pairs(options) do
    key = to_string(key)
      or raise_error_reply("named argument key given to " .. caller .. " is not a string")
    key = string.lower(key)
    if key == "function_name" then
      name = require_string(value, key)
    elseif key == "description" then
      description = require_string(value, key)
    elseif key == "callback" then
      callback = type(value) == "function" and value
        or raise_error_reply("callback argument given to " .. caller .. " must be a function")
    elseif key == "flags" then
      flags = type(value) == "table" and read_flags(value)
        or raise_error_reply(
          "flags argument to " .. caller .. " must be a table representing function flags")
    else
      raise_error_reply("unknown argument given to " .. caller)
    end
  end
  if not name then
    raise_error_reply(caller .. " must get a function name argument")
  elseif not callback then
    raise_error_reply(caller .. " must get a callback argument")
  end
  return name, callback, description, flags
end

local function read_arguments(caller, ...)
  local count, name, callback = select("#", ...), ...
  if count == 1 then
    return read_named_arguments(caller, ...)
  elseif count ~= 2 then
    raise_error_reply("wrong number of arguments to " .. caller)
  elseif not to_string(name) then
    raise_error_reply("first argument to " .. caller .. " must be a string")
  elseif type(callback) ~= "function" then
    raise_error_reply("second argument to " .. caller .. " must be a function")
  end
  return to_string(name), callback
end

local function register(caller, ...)
  if not store_function then
    raise_error_reply(caller .. " can only be called on FUNCTION LOAD command")
  end
  local name, callback, description, flags = read_arguments(caller, ...)
  if not string.find(name, "^[A-Za-z0-9_]+$") then
    -- Redis says "Library" here too. Valkey, where the table is `server`, has corrected that.
    local noun = caller == "server.register_function" and "Function" or "Library"
    raise_error_reply(noun .. " names can only contain letters, numbers, or underscores(_) "
      .. "and must be at least one character long")
  elseif registered_names[string.lower(name)] then
    raise_error_reply("Function already exists in the library")
  end
  registered_names[string.lower(name)] = true
  host.register(store_function(callback), name, description, flags or "")
end

local function make_strict(members)
  return setmetatable(members, { __index = readonly.raise_missing_global })
end

local function build_load_api(table_name)
  local members = { log = api.log }
  for name, value in pairs(api) do
    if string.find(name, "^LOG_") or string.find(name, "^REDIS_") then
      members[name] = value
    end
  end
  function members.register_function(...)
    register(table_name .. ".register_function", ...)
  end
  return (readonly.freeze(make_strict(members)))
end

registry.environment =
  make_strict({ redis = build_load_api("redis"), server = build_load_api("server") })

-- `store_callback` stores a function and returns its handle.
function registry.open(store_callback)
  store_function, registered_names = store_callback, {}
end

function registry.close()
  store_function, registered_names = nil, nil
end

return registry
