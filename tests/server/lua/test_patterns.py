"""The interruptible pattern matcher in Lua returns the same results as the matcher in C."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

# This matches the empty string in the subjects below, but forces the use of the Lua matcher.
BACKTRACKING_PREFIX = "~?" * 30

OPERATIONS = """
local subject, pattern, start, replacement = unpack(ARGV)
local function try(...)
  local results = {pcall(...)}
  for i, result in ipairs(results) do results[i] = tostring(result) end
  return results
end
local function match_all()
  local matches = {}
  for a, b in string.gmatch(subject, pattern) do matches[#matches + 1] = {a, b} end
  return cjson.encode(matches)
end
return {
  try(string.find, subject, pattern, start), try(string.match, subject, pattern, start),
  try(match_all),
  try(string.gsub, subject, pattern, replacement), try(string.gsub, subject, pattern, '<%0>', 2),
  try(string.gsub, subject, pattern, {a='A', b=false, ab={}}),
  try(string.gsub, subject, pattern, function(...) return select('#', ...) > 1 and 7 end),
}
"""

ITEMS = [
    *("a", "b", ".", "%a", "%d", "[ab]", "[^a]", "[%]a-c]", "[]]", "%.", "%z", "%b()", "%f[%a]"),
    *("*", "+", "-", "?", "(", ")", "()", "(a)", "(.-)", "(%a*)", "%1", "%2", "$", "^"),
    *("[", "%", "%b", "%f", "\0"),
]


@pytest.fixture
def protocol():
    return 2


@settings(max_examples=600)
@given(
    st.text("aab1().]$^\0", max_size=10),
    st.sampled_from(["", "^"]),
    st.lists(st.sampled_from(ITEMS), max_size=5).map("".join),
    st.integers(-12, 12),
    st.sampled_from(["", "x", "%1", "%2", "%%", "%"]),
)
def test_backtracking_patterns_match_as_in_redis(
    differential, subject, anchor, pattern, start, replacement
):
    differential(
        "EVAL", OPERATIONS, 0, subject, anchor + BACKTRACKING_PREFIX + pattern, start, replacement
    )


@pytest.mark.parametrize(
    "expression",
    [
        "text:gsub('(%w+)=(%w+)', '%2=%1')",
        "text:gsub('(.-),', '%1;')",
        "text:match('^%s*(.-)%s*$')",
        "text:find('key(%d+)=value2999,')",
        "text:find(text:sub(-20000), 1, true)",
        "text:find(text:sub(-20000))",
        "text:find(text:sub(-20000) .. '!', 1, true)",
        "text:gsub('[' .. ('=,'):rep(400) .. ']+k', '')",
    ],
)
def test_long_subjects_match_as_in_redis(differential, expression):
    text = "".join(f"key{number}=value{number}," for number in range(3000))
    differential("EVAL", f"local text = ARGV[1] return {{{expression}}}", 0, text)
