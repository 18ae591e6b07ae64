-- The first chunk that an interpreter runs. It returns the entry points that Python calls.
--
-- These files see the interpreter's real globals. Scripts never do: each gets `globals.proxy`
-- as its environment. `host` holds the Python callbacks, which take only strings, numbers and
-- booleans (see interpreter.py).

host = ...
getinfo, sethook, time = debug.getinfo, debug.sethook, os.time
debug.getregistry()._LOADED = nil
os = { clock = os.clock }
debug, dofile, io, loadfile, module, package, print, python, require = nil

local modules = {}

function import(name)
  if not modules[name] then
    modules[name] = assert(loadstring(host.source(name), "=keyrail"))()
  end
  return modules[name]
end

local faults, globals, replies = import("faults"), import("globals"), import("replies")
local select, xpcall = select, xpcall
local environment, handle_error, send_reply = globals.members, faults.handle_error, replies.send

local entry = {}
local functions, last_handle = {}, 0

local function store_function(callback)
  last_handle = last_handle + 1
  functions[last_handle] = callback
  return last_handle
end

function entry.forget(handle)
  functions[handle] = nil
end

function entry.limit_replies(size)
  replies.max_bytes = size
end

function entry.reset()
  functions, modules.cjson, environment.cjson = {}, nil, nil
end

-- Returns the chunk's bytecode, or nil and the syntax error.
function entry.compile(source, name)
  local chunk, error_message = globals.load_text(source, name)
  return chunk and string.dump(chunk), error_message
end

function entry.install(bytecode)
  return store_function(setfenv(assert(loadstring(bytecode)), globals.proxy))
end

local callback, keys, args

local function run_function()
  return send_reply((callback(keys, args)))
end

local function run_script()
  environment.KEYS, environment.ARGV = keys, args
  return send_reply((callback()))
end

local invoke = host.for_functions and run_function or run_script

-- Returns a scalar reply, or FOLDED and nil, or FAILED and the results of `faults.describe_error`.
local function run_with_tables(handle, key_table, arg_table)
  callback, keys, args = functions[handle], key_table, arg_table
  local ok, result, is_folded = xpcall(invoke, handle_error)
  callback, keys, args, environment.KEYS, environment.ARGV = nil
  if not ok then
    return host.FAILED, faults.describe_error(result)
  elseif is_folded then
    return host.FOLDED, nil
  end
  return result
end

entry.run_with_tables = run_with_tables

function entry.run(handle, key_count, ...)
  local key_table
  if key_count == 1 then
    key_table = { (...) }
  else
    key_table = { unpack({ ... }, 1, key_count) }
  end
  return run_with_tables(handle, key_table, { select(key_count + 1, ...) })
end

-- Runs a library's body, in which only the registration API is visible.
function entry.register(handle)
  local registry = import("registry")
  registry.open(store_function)
  globals.set_environment(registry.environment)
  local ok, error_message = xpcall(functions[handle], handle_error)
  if not ok then
    return host.FAILED, faults.describe_error(error_message)
  end
end

-- Resets state after `register` and after a failed run, since a fatal error can occur anywhere.
function entry.recover()
  callback, keys, args, environment.KEYS, environment.ARGV = nil
  globals.set_environment(environment)
  if modules.registry then
    modules.registry.close()
  end
end

faults.install_hook()
return entry
