-- The `redis` table, also called `server`.

local raise_error_reply = import("faults").raise_error_reply
local format, select, type, unpack = string.format, select, type, unpack
local call, push = host.call, host.push
local BATCH_SIZE, ERROR = host.BATCH, host.ERROR

local NO_ARGUMENTS = "Please specify at least one argument for this redis lib call"
local BAD_ARGUMENT = "Lua redis lib command arguments must be strings or integers"

local api = {
  LOG_DEBUG = 0,
  LOG_VERBOSE = 1,
  LOG_NOTICE = 2,
  LOG_WARNING = 3,
  REPL_NONE = 0,
  REPL_AOF = 1,
  REPL_SLAVE = 2,
  REPL_REPLICA = 2,
  REPL_ALL = 3,
  REDIS_VERSION = host.VERSION,
  REDIS_VERSION_NUM = host.VERSION_NUMBER,
}

local function is_text(value)
  return type(value) == "string" or type(value) == "number"
end

local function format_number(value)
  if value % 1 ~= 0 or value >= 2 ^ 53 or value <= -2 ^ 53 then
    return host.format_double(value)
  end
  -- %d is much faster, but is 32 bits wide on some platforms.
  return format(value < 2 ^ 31 and value > -2 ^ 31 and "%d" or "%.0f", value)
end

local function push_arguments(args, count)
  for first = 1, count, BATCH_SIZE do
    push(unpack(args, first, math.min(first + BATCH_SIZE - 1, count)))
  end
end

-- Returns the reply, and its tag if it is a status or an error.
local function send_command(...)
  local count, args = select("#", ...), { ... }
  for i = 1, count do
    local arg_type = type(args[i])
    if arg_type == "number" then
      args[i] = format_number(args[i])
    elseif arg_type ~= "string" then
      return "ERR " .. BAD_ARGUMENT, ERROR
    end
  end
  if count == 0 then
    return "ERR " .. NO_ARGUMENTS, ERROR
  elseif count <= BATCH_SIZE then
    return call(unpack(args))
  end
  push_arguments(args, count)
  return host.call_with_pushed(count)
end

function api.call(...)
  local reply, reply_tag = send_command(...)
  if not reply_tag then
    return reply
  elseif reply_tag == ERROR then
    error({ err = reply })
  end
  return { ok = reply }
end

function api.pcall(...)
  local reply, reply_tag = send_command(...)
  if not reply_tag then
    return reply
  end
  return reply_tag == ERROR and { err = reply } or { ok = reply }
end

local function is_single_string(...)
  return select("#", ...) == 1 and type((...)) == "string"
end

function api.status_reply(...)
  return is_single_string(...) and { ok = ... } or { err = "ERR wrong number or type of arguments" }
end

function api.error_reply(...)
  if not is_single_string(...) then
    return api.status_reply()
  end
  local text = string.match(..., "^%-?(%Z*)")
  local code, message = string.match(text, "^([^ ]*) (.*)")
  message = message or text
  local last = #message
  while last > 0 and string.find(message, "^[\r\n]", last) do
    last = last - 1
  end
  message = string.match(string.sub(message, 1, last), "^[\r\n]*(.*)")
  return { err = (code or "ERR") .. " " .. message }
end

function api.sha1hex(...)
  if select("#", ...) ~= 1 then
    raise_error_reply("wrong number of arguments")
  end
  return host.sha1hex(is_text(...) and tostring(...) or "")
end

function api.log(...)
  local count, args = select("#", ...), { ... }
  local level = tonumber(args[1])
  if count < 2 then
    raise_error_reply("redis.log() requires two arguments or more.")
  elseif not level then
    raise_error_reply("First argument must be a number (log level).")
  elseif not (level > -1 and level < 4) then
    raise_error_reply("Invalid log level.")
  end
  local parts = {}
  for i = 2, count do
    parts[#parts + 1] = is_text(args[i]) and args[i] or nil
  end
  host.log(math.modf(level), table.concat(parts, " "))
end

local function check_single_integer(name, ...)
  if select("#", ...) ~= 1 then
    raise_error_reply("redis." .. name .. "() requires one argument.")
  end
  return (math.modf(tonumber((...)) or 0))
end

function api.setresp(...)
  local version = check_single_integer("setresp", ...)
  if version ~= 2 and version ~= 3 then
    raise_error_reply("RESP version must be 2 or 3.")
  end
  host.set_protocol(version)
end

-- Only validates the flags: there are no replicas, and a store persists every write.
function api.set_repl(...)
  local flags = check_single_integer("set_repl", ...)
  if not (flags >= api.REPL_NONE and flags <= api.REPL_ALL) then
    raise_error_reply(
      "Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.")
  end
end

function api.acl_check_cmd(...)
  local count, args = select("#", ...), { ... }
  if count == 0 then
    raise_error_reply(NO_ARGUMENTS)
  end
  for i = 1, count do
    if not is_text(args[i]) then
      raise_error_reply(BAD_ARGUMENT)
    end
    args[i] = type(args[i]) == "number" and format_number(args[i]) or args[i]
  end
  push_arguments(args, count)
  local is_allowed = host.is_allowed(count)
  if is_allowed == nil then
    raise_error_reply("Invalid command passed to redis.acl_check_cmd()")
  end
  return is_allowed
end

if not host.for_functions then
  function api.replicate_commands()
    return true
  end

  -- These two act only under Redis's debugger.
  function api.breakpoint()
    return false
  end

  function api.debug() end
end

return api
