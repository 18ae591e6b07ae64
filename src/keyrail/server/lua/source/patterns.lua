-- Parses a Lua pattern into items, and bounds the cost of matching it.
--
-- An item's `item_type` is one of:
--   single   one character of `class`, with an optional `quantifier`
--   native   %b or %f: `class` is a pattern that C matches without backtracking
--   open, position, close, repeated (%1 to %9), finish ($)
--   invalid  `message` is raised only if a match gets this far, as in C

local byte, char, find, match, sub = string.byte, string.char, string.find, string.match, string.sub

local patterns = {}

-- Returns the index of the bracket that closes the set opened at `index`.
local function find_set_end(pattern, index)
  index = index + (sub(pattern, index + 1, index + 1) == "^" and 2 or 1)
  repeat
    if index > #pattern then
      return nil
    end
    index = index + (sub(pattern, index, index) == "%" and 2 or 1)
  until sub(pattern, index, index) == "]"
  return index
end

-- Returns an equivalent set of bounded length, since C scans the whole set for each character.
local function shorten_set(set)
  if #set <= 512 then
    return set
  end
  local members = {}
  for code = 0, 255 do
    if find(char(code), set) then
      members[#members + 1] = code == 0 and "%z" or string.gsub(char(code), "%W", "%%%0")
    end
  end
  return #members > 0 and "[" .. table.concat(members) .. "]" or "[^%z%Z]"
end

local function make_invalid_item(message)
  return { item_type = "invalid", message = message }, math.huge
end

local function read_set(pattern, index, item_type, prefix)
  local last = find_set_end(pattern, index)
  if not last then
    return make_invalid_item("malformed pattern (missing ']')")
  end
  local class = prefix .. shorten_set(sub(pattern, index, last))
  return { item_type = item_type, class = class }, last + 1
end

local function read_escape(pattern, index)
  local letter = sub(pattern, index + 1, index + 1)
  if letter == "" then
    return make_invalid_item("malformed pattern (ends with '%')")
  elseif letter == "b" then
    if index + 3 > #pattern then
      return make_invalid_item("unbalanced pattern")
    end
    local class = sub(pattern, index, index + 3)
    return { item_type = "native", class = class, is_scanning = true }, index + 4
  elseif letter == "f" then
    if sub(pattern, index + 2, index + 2) ~= "[" then
      return make_invalid_item("missing '[' after '%f' in pattern")
    end
    return read_set(pattern, index + 2, "native", "%f")
  elseif find(letter, "%d") then
    local capture_index = tonumber(letter)
    return { item_type = "repeated", capture_index = capture_index, is_scanning = true }, index + 2
  end
  return { item_type = "single", class = "%" .. letter }, index + 2
end

-- Returns the item at `index`, without its quantifier, and the index after it.
local function read_item(pattern, index)
  local symbol = sub(pattern, index, index)
  if sub(pattern, index, index + 1) == "()" then
    return { item_type = "position" }, index + 2
  elseif symbol == "(" or symbol == ")" then
    return { item_type = symbol == "(" and "open" or "close" }, index + 1
  elseif symbol == "$" and index == #pattern then
    return { item_type = "finish" }, index + 1
  elseif symbol == "%" then
    return read_escape(pattern, index)
  elseif symbol == "[" then
    return read_set(pattern, index, "single", "")
  end
  local class = find(symbol, "[%w.]") and symbol or "%" .. symbol
  return { item_type = "single", class = class }, index + 1
end

-- Returns the items, with `anchored` set if the pattern starts with ^.
function patterns.parse(pattern)
  pattern = match(pattern, "^%Z*")
  local items = { anchored = byte(pattern) == byte("^") }
  local index = items.anchored and 2 or 1
  while index <= #pattern do
    local item
    item, index = read_item(pattern, index)
    if item.item_type == "single" then
      item.quantifier = match(pattern, "^[*+?-]", index)
      index = item.quantifier and index + 1 or index
    end
    items[#items + 1] = item
  end
  return items
end

-- Returns the maximum subject length that `pattern` always searches in about `max_steps` steps.
--
-- Each repetition, and the choice of where to start, splits the subject at one more index,
-- which gives n^k / k! combinations for k splits. Each optional character doubles the count. A
-- repetition followed only by captures never backtracks, so it is not counted.
function patterns.get_max_subject_length(pattern, max_steps)
  local items = patterns.parse(pattern)
  local split_count, can_fail = items.anchored and 0 or 1, false
  max_steps = max_steps / (#pattern + 1)
  for i = #items, 1, -1 do
    local item = items[i]
    if item.quantifier == "?" then
      max_steps = max_steps / 2
    elseif item.is_scanning or item.quantifier and can_fail then
      split_count = split_count + 1
    end
    can_fail = can_fail or not (item.item_type == "close" or item.item_type == "position")
  end
  split_count = math.max(split_count, 1)
  local logarithm = math.log(max_steps)
  for factor = 2, split_count do
    logarithm = logarithm + math.log(factor)
  end
  return math.exp(logarithm / split_count) - split_count
end

return patterns
