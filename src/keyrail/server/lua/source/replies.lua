-- Passes a script's result to Python.
--
-- A scalar is simply returned. A table is traversed depth first: its scalars are pushed, in
-- batches, onto a stack in Python, and `host.fold` replaces the topmost items with the reply that
-- they form. No metamethod runs.

local getmetatable, next, rawget, type, unpack = getmetatable, next, rawget, type, unpack
local fold, push, BATCH_SIZE = host.fold, host.push, host.BATCH
local ARRAY, ERROR, STATUS = host.ARRAY, host.ERROR, host.STATUS

local MAX_DEPTH = 128
local BYTES_PER_ELEMENT = 40

local replies = {}
local pending, pending_count, remaining_bytes

local function push_scalar(value)
  pending_count = pending_count + 1
  pending[pending_count] = value
  if pending_count == BATCH_SIZE then
    push(unpack(pending, 1, BATCH_SIZE))
    pending_count = 0
  end
end

local function fold_reply(reply_tag, size)
  fold(reply_tag, size, unpack(pending, 1, pending_count))
  pending_count = 0
end

local function add_wrapped(reply_tag, value)
  push_scalar(value)
  fold_reply(reply_tag, 1)
end

local add_table

-- One table can appear many times in a result, so the heap's limit does not bound its size.
local function add_value(value, depth)
  local value_type = type(value)
  remaining_bytes = remaining_bytes - BYTES_PER_ELEMENT - (value_type == "string" and #value or 0)
  if remaining_bytes < 0 then
    error("the script's reply is larger than the Lua memory limit", 0)
  elseif value_type == "string"
      or value_type == "number" and value % 1 == 0 and value * value < 2 ^ 124 then
    push_scalar(value)
  elseif value_type == "table" then
    add_table(value, depth + 1)
  elseif value_type == "number" or value_type == "boolean" then
    add_wrapped(host.SCALAR, value) -- Python converts it
  else
    push_scalar(nil)
  end
end

local function add_members(reply_tag, members, depth)
  local size = 0
  for key, value in next, members do
    add_value(key, depth)
    size = size + 1
    if reply_tag == host.MAP then
      add_value(value, depth)
      size = size + 1
    end
  end
  fold_reply(reply_tag, size)
end

local function get_typed_field(target, name, expected_type)
  local value = rawget(target, name)
  return type(value) == expected_type and value
end

local function add_text(reply_tag, text)
  add_value(text)
  fold_reply(reply_tag, 1)
end

-- Adds a table such as {ok=...} or {map=...}. Returns false if it is none of those.
local function add_tagged(target, depth)
  local verbatim = get_typed_field(target, "verbatim_string", "table") or {}
  if get_typed_field(target, "err", "string") then
    add_text(ERROR, target.err)
  elseif get_typed_field(target, "ok", "string") then
    add_text(STATUS, target.ok)
  elseif get_typed_field(target, "double", "number") then
    -- lupa would turn -0 into 0.
    add_wrapped(host.DOUBLE, target.double == 0 and tostring(target.double) or target.double)
  elseif get_typed_field(target, "big_number", "string") then
    add_text(host.BIG_NUMBER, target.big_number)
  elseif get_typed_field(verbatim, "format", "string")
      and get_typed_field(verbatim, "string", "string") then
    add_value(verbatim.format)
    add_value(verbatim.string)
    fold_reply(host.VERBATIM, 2)
  elseif get_typed_field(target, "map", "table") then
    add_members(host.MAP, target.map, depth)
  elseif get_typed_field(target, "set", "table") then
    add_members(host.SET, target.set, depth)
  else
    return false
  end
  return true
end

function add_table(target, depth)
  if depth > MAX_DEPTH then
    return add_wrapped(ERROR, "ERR reached lua stack limit")
  end
  local may_be_tagged = getmetatable(target) ~= nil
    or target.err or target.ok or target.double or target.big_number
    or target.verbatim_string or target.map or target.set
  if may_be_tagged and add_tagged(target, depth) then
    return
  end
  local size, element = 0, rawget(target, 1)
  while element ~= nil do
    add_value(element, depth)
    size = size + 1
    element = rawget(target, size + 1)
  end
  fold_reply(ARRAY, size)
end

-- Returns the scalar, or nil and true when the reply is on Python's stack.
function replies.send(result)
  local value_type = type(result)
  if value_type == "string" or value_type == "number" or value_type == "boolean" then
    return result
  elseif value_type ~= "table" then
    return nil
  end
  pending, pending_count, remaining_bytes = {}, 0, replies.max_bytes
  add_table(result, 1)
  pending = nil
  return nil, true
end

return replies
