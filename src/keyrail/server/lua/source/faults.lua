-- Error handling, and replacements for every function that can catch an error.
--
-- An exception in a Python callback (a kill, a store failure, KeyboardInterrupt) arrives here as
-- a userdata error. It is fatal: every function that catches errors rethrows it, so that a script
-- can neither access the object nor continue. `host.tick` raises a pending kill. It is called from
-- a count hook, and also after every caught error, because at the C stack's limit the hook itself
-- fails with an ordinary error.
--
-- Redis's libraries are C, so their errors carry the position of the calling script. These are
-- Lua, so `replace_position` replaces the position.

local error, select, type, unpack, xpcall = error, select, type, unpack, xpcall
local create, resume = coroutine.create, coroutine.resume
local find, sub = string.find, string.sub
local tick, time = host.tick, time

local INSTRUCTIONS_PER_HOOK, HOOKS_PER_TICK = 2000, 16
local MAX_FRAMES_SEARCHED = 5000

local faults = {}

-- cjson.null is the only userdata that a script may hold.
faults.null = newproxy(true)
local null_metatable = getmetatable(faults.null)
null_metatable.__metatable = false
function null_metatable.__tostring()
  return "userdata: (nil)"
end

local function is_fatal(error_value)
  return type(error_value) == "userdata" and error_value ~= faults.null
end

-- A tick acquires the GIL, which costs a full switch interval while another thread is busy. Most
-- hook calls therefore skip it, unless the clock's second has changed, as after slow C calls.
local remaining_hooks, last_second = 0, nil

local function count_hook()
  remaining_hooks = remaining_hooks - 1
  local second = time()
  if remaining_hooks <= 0 or second ~= last_second then
    remaining_hooks, last_second = HOOKS_PER_TICK, second
    tick()
  end
end

function faults.install_hook()
  sethook(count_hook, "", INSTRUCTIONS_PER_HOOK)
end

-- Returns the innermost frame of a script, unless a protected call comes first.
local function find_script_frame()
  for level = 3, MAX_FRAMES_SEARCHED do
    local frame = getinfo(level, "Slf")
    if not frame or frame.func == xpcall then
      return nil
    elseif frame.currentline > 0 and frame.source ~= "=keyrail" then
      return frame
    end
  end
end

local function replace_position(error_value, frame)
  local _, last = find(type(error_value) == "string" and error_value or "", "^keyrail:%d+: ")
  if not last then
    return error_value
  end
  local position = frame and frame.short_src .. ":" .. frame.currentline .. ": " or ""
  return position .. sub(error_value, last + 1)
end

local failed_frame

-- The message handler of every protected call.
function faults.handle_error(error_value)
  failed_frame = find_script_frame()
  return replace_position(error_value, failed_frame)
end

-- Returns the error's text (or the fatal exception), and the source and line where it was raised.
function faults.describe_error(error_value)
  local frame = failed_frame or {}
  failed_frame = nil
  if type(error_value) == "table" then
    error_value = rawget(error_value, "err")
    local is_text = type(error_value) == "string" or type(error_value) == "number"
    error_value = is_text and tostring(error_value) or "ERR unknown error"
  elseif not is_fatal(error_value) then
    error_value = "ERR " .. tostring(error_value)
  end
  return error_value, frame.source, frame.currentline
end

-- Raises an error reply, as redis.call does.
function faults.raise_error_reply(message)
  error({ err = "ERR " .. message })
end

function faults.raise_bad_argument(position, name, reason)
  error("bad argument #" .. position .. " to '" .. name .. "' (" .. reason .. ")")
end

-- Returns argument `position` of `...`, converted to `expected` as a C function would convert it.
function faults.check_argument(expected, name, position, ...)
  local value = select(position, ...)
  local actual = type(value)
  if actual == expected then
    return value
  elseif expected == "string" and actual == "number" then
    return tostring(value)
  elseif expected == "number" and actual == "string" and tonumber(value) then
    return tonumber(value)
  end
  actual = select("#", ...) < position and "no value" or actual
  faults.raise_bad_argument(position, name, expected .. " expected, got " .. actual)
end

local function on_error_caught(error_value)
  if is_fatal(error_value) then
    error(error_value)
  end
  failed_frame = nil
  tick()
  return error_value
end

local function finish_pcall(ok, ...)
  if ok then
    return true, ...
  end
  local error_value = on_error_caught((...))
  if type(error_value) == "table" and type(rawget(error_value, "err")) == "string" then
    return false, error_value.err
  end
  return false, error_value
end

function faults.pcall(callback, ...)
  local count, args = select("#", ...), { ... }
  return finish_pcall(xpcall(function()
    return select(1, callback)(unpack(args, 1, count)) -- hides the name from error messages
  end, faults.handle_error))
end

-- The handler runs after unwinding. As a message handler, it could run with hooks disabled.
local function finish_xpcall(handler, ok, ...)
  if ok then
    return true, ...
  end
  local handler_ok, result = pcall(handler, on_error_caught((...)))
  if not handler_ok then
    on_error_caught(result)
    result = "error in error handling"
  end
  return false, result
end

function faults.xpcall(callback, handler)
  return finish_xpcall(handler, xpcall(callback, faults.handle_error))
end

local function finish_resume(thread, ok, ...)
  sethook(thread)
  if ok then
    return true, ...
  end
  return false, replace_position(on_error_caught((...)), nil)
end

-- Hooks belong to a thread, and setting one restarts its count.
function faults.resume(thread, ...)
  if type(thread) ~= "thread" then
    faults.raise_bad_argument(1, "resume", "coroutine expected")
  elseif coroutine.status(thread) ~= "suspended" then
    return resume(thread)
  end
  tick()
  sethook(thread, count_hook, "", INSTRUCTIONS_PER_HOOK)
  return finish_resume(thread, resume(thread, ...))
end

local function finish_wrapped(ok, ...)
  if not ok then
    error((...))
  end
  return ...
end

function faults.wrap(body)
  local thread = create(body)
  return function(...)
    return finish_wrapped(faults.resume(thread, ...))
  end
end

return faults
