-- Read-only tables. Stock Lua has none, so each is an empty proxy in front of its contents,
-- and the functions that ignore metatables are replaced by proxy-aware versions.

local insert, next, pairs = table.insert, next, pairs
local rawget, rawset, setmetatable = rawget, rawset, setmetatable

local READONLY_MESSAGE = "Attempt to modify a readonly table"

local readonly = {}
local contents, lazy_loaders = setmetatable({}, { __mode = "k" }), {}

local function raise_readonly_error()
  error(READONLY_MESSAGE)
end

-- Returns the proxy and its metatable. In a script, getmetatable returns `public_metatable`.
-- `lazy_loader` adds the members that are otherwise loaded on demand.
function readonly.freeze(members, public_metatable, lazy_loader)
  local metatable = {
    __index = members,
    __newindex = raise_readonly_error,
    __metatable = public_metatable or false,
  }
  local proxy = setmetatable({}, metatable)
  contents[proxy], lazy_loaders[proxy] = members, lazy_loader
  return proxy, metatable
end

-- The __index of a table in which a missing name is an error.
function readonly.raise_missing_global(_, name)
  if type(name) ~= "string" and type(name) ~= "number" then
    error("Second argument to luaProtectedTableError must be a string or number")
  end
  error("Script attempted to access nonexistent global variable '" .. name .. "'")
end

local function get_loaded_contents(proxy)
  if lazy_loaders[proxy] then
    lazy_loaders[proxy]()
  end
  return contents[proxy]
end

function readonly.next(target, key)
  return next(contents[target] and get_loaded_contents(target) or target, key)
end

function readonly.pairs(target)
  if contents[target] then
    return readonly.next, target, nil -- the contents must not escape as the loop's state
  end
  return pairs(target)
end

function readonly.rawget(target, ...)
  return rawget(contents[target] and get_loaded_contents(target) or target, ...)
end

function readonly.rawset(target, ...)
  if contents[target] then
    error(READONLY_MESSAGE, 0)
  end
  return rawset(target, ...)
end

function readonly.setmetatable(target, ...)
  if contents[target] then
    error(READONLY_MESSAGE, 0)
  end
  return setmetatable(target, ...)
end

function readonly.insert(target, ...)
  if contents[target] then
    error(READONLY_MESSAGE, 0)
  end
  return insert(target, ...)
end

return readonly
