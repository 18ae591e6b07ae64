-- The global environment of scripts. A script can access only what is listed here.

local faults, readonly = import("faults"), import("readonly")
local check_argument, freeze = faults.check_argument, readonly.freeze
local unpack = unpack

local globals = {}

local function build_library(original, replacements)
  local members = {}
  for name, member in pairs(original) do
    members[name] = replacements[name] or member
  end
  return freeze(members), members
end

local function make_lazy_function(module, name)
  return function(...)
    return import(module)[name](...)
  end
end

-- Bytecode can corrupt the interpreter, so only text is accepted.
function globals.load_text(source, name)
  if string.byte(source) == 27 then
    return nil, string.gsub(name, "^[@=]", "") .. ":1: unexpected symbol near 'char(27)'"
  end
  local chunk, error_message = loadstring(source, name)
  if chunk and string.find(source, "...", 1, true) then
    chunk, error_message = loadstring(host.shorten_parameters(source), name)
  end
  if not chunk then
    return nil, error_message
  end
  return setfenv(chunk, globals.proxy)
end

local function load_string(...)
  local source, name = check_argument("string", "loadstring", 1, ...), select(2, ...)
  return globals.load_text(source, name or source)
end

local function load_from_reader(...)
  local read, name = check_argument("function", "load", 1, ...), select(2, ...)
  local pieces = {}
  while true do
    local ok, piece = faults.pcall(read)
    if not ok then
      return nil, piece
    elseif piece == nil or piece == "" then
      return globals.load_text(table.concat(pieces), name or "=(load)")
    elseif type(piece) ~= "string" and type(piece) ~= "number" then
      return nil, "reader function must return a string"
    end
    pieces[#pieces + 1] = piece
  end
end

-- Lua 5.1 subtracts the bounds in a C int, which can overflow.
local function checked_unpack(list, first, last)
  if first == nil and last == nil then
    return unpack(list)
  end
  local from, to = tonumber(first) or 1, tonumber(last) or 0
  if not (from > -2 ^ 30 and from < 2 ^ 30 and to > -2 ^ 30 and to < 2 ^ 30) then
    error("too many results to unpack")
  end
  return unpack(list, first, last)
end

local string_proxy, string_members = build_library(string, import("strings"))
local string_metatable = getmetatable("")
string_metatable.__index = string_members
string_metatable.__metatable = freeze({ __index = string_proxy })

local api = import("api")

local environment = {
  _VERSION = _VERSION,
  assert = assert,
  collectgarbage = collectgarbage,
  coroutine = build_library(coroutine, { resume = faults.resume, wrap = faults.wrap }),
  error = error,
  gcinfo = gcinfo,
  getmetatable = getmetatable,
  ipairs = ipairs,
  load = load_from_reader,
  loadstring = load_string,
  math = build_library(math, {
    random = make_lazy_function("random", "random"),
    randomseed = make_lazy_function("random", "seed"),
  }),
  next = readonly.next,
  os = freeze({ clock = os.clock }),
  pairs = readonly.pairs,
  pcall = faults.pcall,
  rawequal = rawequal,
  rawget = readonly.rawget,
  rawset = readonly.rawset,
  redis = freeze(api),
  select = select,
  setmetatable = readonly.setmetatable,
  string = string_proxy,
  table = build_library(table, { insert = readonly.insert }),
  tonumber = tonumber,
  tostring = tostring,
  type = type,
  unpack = checked_unpack,
  xpcall = faults.xpcall,
}
environment.server = environment.redis

-- These load on first use: most scripts need none of them.
local LAZY_LIBRARIES = { bit = true, cjson = true, cmsgpack = true, struct = true }

setmetatable(environment, {
  __index = function(_, name)
    if not LAZY_LIBRARIES[name] then
      readonly.raise_missing_global(environment, name)
    end
    environment[name] = freeze(import(name))
    return environment[name]
  end,
})

local function load_lazy_libraries()
  for name in pairs(LAZY_LIBRARIES) do
    assert(environment[name])
  end
end

local proxy, proxy_metatable =
  freeze(environment, freeze({ __index = readonly.raise_missing_global }), load_lazy_libraries)
environment._G = proxy
globals.proxy, globals.members = proxy, environment

-- Replaces the table in which every script's global names are resolved.
function globals.set_environment(members)
  proxy_metatable.__index = members
end

return globals
