-- string.find, match, gmatch and gsub, with the backtracking done in Lua so that hooks run.
-- C still does each step that takes linear time, such as measuring a run of one class.

local faults, parse = import("faults"), import("patterns").parse
local find, sub = string.find, string.sub

local MAX_CAPTURES = 32
local UNFINISHED, POSITION = -1, -2
local PLAIN_PREFIX_LENGTH = 16

local matcher = {}
local item_matchers = {}

-- Matches items `index` onwards at `position`. Returns the index after the match, or nil.
local function match_items(state, index, position)
  local item = state.items[index]
  if not item then
    return position
  end
  return item_matchers[item.item_type](state, index + 1, position, item)
end

function item_matchers.single(state, next_item, position, item)
  local subject, quantifier = state.subject, item.quantifier
  if quantifier == "-" then
    local end_index = match_items(state, next_item, position)
    while not end_index and find(subject, item.single_pattern, position) do
      position = position + 1
      end_index = match_items(state, next_item, position)
    end
    return end_index
  elseif not quantifier then
    return find(subject, item.single_pattern, position)
      and match_items(state, next_item, position + 1)
  end
  local _, last = find(subject, item.run_pattern, position)
  for from = last and last + 1 or 0, quantifier == "+" and position + 1 or position, -1 do
    local end_index = match_items(state, next_item, from)
    if end_index then
      return end_index
    end
  end
end

function item_matchers.native(state, next_item, position, item)
  local _, last = find(state.subject, item.single_pattern, position)
  return last and match_items(state, next_item, last + 1)
end

function item_matchers.open(state, next_item, position, item)
  local level = state.level + 1
  if level > MAX_CAPTURES then
    error("too many captures")
  end
  state.level, state.starts[level] = level, position
  state.lengths[level] = item.item_type == "position" and POSITION or UNFINISHED
  local end_index = match_items(state, next_item, position)
  if not end_index then
    state.level = level - 1
  end
  return end_index
end

item_matchers.position = item_matchers.open

function item_matchers.close(state, next_item, position)
  for level = state.level, 1, -1 do
    if state.lengths[level] == UNFINISHED then
      state.lengths[level] = position - state.starts[level]
      local end_index = match_items(state, next_item, position)
      if not end_index then
        state.lengths[level] = UNFINISHED
      end
      return end_index
    end
  end
  error("invalid pattern capture")
end

function item_matchers.repeated(state, next_item, position, item)
  local start, length = state.starts[item.capture_index], state.lengths[item.capture_index]
  if item.capture_index < 1 or item.capture_index > state.level or length == UNFINISHED then
    error("invalid capture index")
  end
  local captured = length >= 0 and sub(state.subject, start, start + length - 1)
  if captured == sub(state.subject, position, position + length - 1) then
    return match_items(state, next_item, position + length)
  end
end

function item_matchers.finish(state, _, position)
  return position > #state.subject and position or nil
end

function item_matchers.invalid(_, _, _, item)
  error(item.message)
end

local function create_state(subject, pattern)
  local items = parse(pattern)
  for _, item in ipairs(items) do
    if item.class then
      item.single_pattern = "^" .. item.class
      item.run_pattern = item.single_pattern .. (item.quantifier or "")
    end
  end
  local first = items[1]
  if first and first.item_type == "open" then
    first = items[2]
  end
  local is_required = first and first.item_type == "single" and (first.quantifier or "+") == "+"
  local first_class = is_required and not items.anchored and first.class
  return { subject = subject, items = items, first_class = first_class, starts = {}, lengths = {} }
end

-- Returns the start of the first match at or after `position`, and the index after its end.
local function search(state, position)
  local subject, first_class = state.subject, state.first_class
  while position <= #subject + 1 do
    if first_class then
      position = find(subject, "()" .. first_class, position)
      if not position then
        return nil
      end
    end
    state.level = 0
    local end_index = match_items(state, 1, position)
    if end_index then
      return position, end_index
    elseif state.items.anchored then
      return nil
    end
    position = position + 1
  end
end

local function get_capture(state, level, first, end_index)
  if level > state.level then
    return level == 1 and sub(state.subject, first, end_index - 1) or error("invalid capture index")
  end
  local start, length = state.starts[level], state.lengths[level]
  if length == UNFINISHED then
    error("unfinished capture")
  end
  return length == POSITION and start or sub(state.subject, start, start + length - 1)
end

-- Returns every capture. If the pattern has none, returns the full match if `first` is passed.
local function get_captures(state, first, end_index)
  local values = {}
  for level = 1, math.max(state.level, first and 1 or 0) do
    values[level] = get_capture(state, level, first, end_index)
  end
  return unpack(values)
end

local function to_start_index(name, subject, start)
  start = math.modf(faults.check_argument("number", name, 3, nil, nil, start or 1))
  return math.min(math.max(start < 0 and start + #subject + 1 or start, 1), #subject + 1)
end

local function find_plain(subject, text, position)
  local prefix = sub(text, 1, PLAIN_PREFIX_LENGTH)
  position = find(subject, prefix, position, true)
  while position and sub(subject, position, position + #text - 1) ~= text do
    position = find(subject, prefix, position + 1, true)
  end
  if not position then
    return nil
  end
  return position, position + #text - 1
end

function matcher.find(subject, pattern, start, plain)
  start = to_start_index("find", subject, start)
  if plain or not find(string.match(pattern, "^%Z*"), "[%^$*+?.(%[%%-]") then
    return find_plain(subject, pattern, start)
  end
  local state = create_state(subject, pattern)
  local first, end_index = search(state, start)
  if not first then
    return nil
  end
  return first, end_index - 1, get_captures(state)
end

function matcher.match(subject, pattern, start)
  local state = create_state(subject, pattern)
  local first, end_index = search(state, to_start_index("match", subject, start))
  if not first then
    return nil
  end
  return get_captures(state, first, end_index)
end

function matcher.gmatch(subject, pattern)
  local state, position = create_state(subject, pattern), 1
  return function()
    local first, end_index = search(state, position)
    if first then
      position = end_index == first and end_index + 1 or end_index
      return get_captures(state, first, end_index)
    end
  end
end

local function get_replacement(state, replacement, first, end_index)
  local full_match, replacement_type = sub(state.subject, first, end_index - 1), type(replacement)
  local value
  if replacement_type == "function" then
    value = replacement(get_captures(state, first, end_index))
  elseif replacement_type == "table" then
    value = replacement[get_capture(state, 1, first, end_index)]
  else
    value = string.gsub(replacement, "%%(.?)", function(symbol)
      if symbol == "0" then
        return full_match
      end
      return find(symbol, "%d") and get_capture(state, tonumber(symbol), first, end_index)
        or symbol == "" and "\0"
        or symbol
    end)
  end
  if value and type(value) ~= "string" and type(value) ~= "number" then
    error("invalid replacement value (a " .. type(value) .. ")")
  end
  return value or full_match
end

function matcher.gsub(subject, pattern, replacement, max_count)
  local gsub = string.gsub
  gsub("", "x", replacement, max_count) -- C checks the arguments
  max_count = max_count and math.modf(tonumber(max_count)) or math.huge
  local state, pieces = create_state(subject, pattern), {}
  local count, copy_index, position = 0, 1, 1
  while count < max_count do
    local first, end_index = search(state, position)
    if not first then
      break
    end
    count = count + 1
    pieces[count] = sub(subject, copy_index, first - 1)
      .. get_replacement(state, replacement, first, end_index)
    copy_index, position = end_index, end_index == first and end_index + 1 or end_index
    if state.items.anchored then
      break
    end
  end
  return table.concat(pieces) .. sub(subject, copy_index), count
end

return matcher
