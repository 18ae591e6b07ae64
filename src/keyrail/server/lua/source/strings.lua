-- Guards for the string functions that can run for a long time in C, where hooks do not run.
--
-- A pattern goes to the C matcher when its worst case on a subject of that length is short.
-- Otherwise matcher.lua gives the same answer in Lua, and can be killed.

local find, gmatch, gsub, match = string.find, string.gmatch, string.gsub, string.match
local rep, type = string.rep, type

local MAX_STEPS = 3e7
local MAX_CACHED_PATTERNS, MAX_CACHED_PATTERN_LENGTH = 256, 256

local strings = {}
local max_subject_lengths, cached_count = {}, 0

local function get_max_subject_length(pattern)
  local max_length = import("patterns").get_max_subject_length(pattern, MAX_STEPS)
  if #pattern <= MAX_CACHED_PATTERN_LENGTH then
    if cached_count == MAX_CACHED_PATTERNS then
      max_subject_lengths, cached_count = {}, 0
    end
    max_subject_lengths[pattern], cached_count = max_length, cached_count + 1
  end
  return max_length
end

local function get_length(value)
  local value_type = type(value)
  return value_type == "string" and #value or value_type == "number" and #tostring(value)
end

-- Returns true for arguments of a wrong type, so that the C function reports the error.
local function can_use_c_matcher(subject, pattern)
  local max_length = max_subject_lengths[pattern]
  if max_length and type(subject) == "string" then
    return #subject <= max_length
  elseif get_length(subject) and get_length(pattern) then
    return get_length(subject) <= (max_length or get_max_subject_length(tostring(pattern)))
  end
  return true
end

function strings.find(subject, pattern, start, plain)
  if plain then
    if (get_length(subject) or 0) * (get_length(pattern) or 0) <= MAX_STEPS then
      return find(subject, pattern, start, true)
    end
  elseif can_use_c_matcher(subject, pattern) then
    return find(subject, pattern, start)
  end
  return import("matcher").find(tostring(subject), tostring(pattern), start, plain)
end

function strings.match(subject, pattern, start)
  if can_use_c_matcher(subject, pattern) then
    return match(subject, pattern, start)
  end
  return import("matcher").match(tostring(subject), tostring(pattern), start)
end

function strings.gmatch(subject, pattern)
  -- Here a leading ^ is not an anchor.
  if type(pattern) == "string" and find(pattern, "^^") then
    pattern = "%" .. pattern
  end
  if can_use_c_matcher(subject, pattern) then
    return gmatch(subject, pattern)
  end
  return import("matcher").gmatch(tostring(subject), tostring(pattern))
end

strings.gfind = strings.gmatch

function strings.gsub(subject, pattern, replacement, max_count)
  if can_use_c_matcher(subject, pattern) then
    return gsub(subject, pattern, replacement, max_count)
  end
  return import("matcher").gsub(tostring(subject), tostring(pattern), replacement, max_count)
end

-- The memory limit bounds every other repetition.
function strings.rep(text, count)
  return rep(text, text == "" and tonumber(count) and 0 or count)
end

return strings
