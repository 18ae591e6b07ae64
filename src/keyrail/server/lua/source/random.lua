-- math.random on POSIX's lrand48, as in Redis, so that a seed gives the same numbers there and
-- here. The 48-bit state is kept in two halves, whose products are exact in a double.

local faults = import("faults")
local floor = math.floor

local HALF_RANGE = 2 ^ 24
local MULTIPLIER_HIGH, MULTIPLIER_LOW, INCREMENT = 0x5DE, 0xECE66D, 0xB
local INT32_MAX = 2 ^ 31 - 1

local random = {}
local high, low

local function check_integer(name, position, ...)
  return (math.modf(faults.check_argument("number", name, position, ...)))
end

function random.seed(...)
  local state = check_integer("randomseed", 1, ...) % 2 ^ 32 * 2 ^ 16 + 0x330E
  high, low = floor(state / HALF_RANGE), state % HALF_RANGE
end

function random.random(...)
  local product = low * MULTIPLIER_LOW + INCREMENT
  high = (high * MULTIPLIER_LOW + low * MULTIPLIER_HIGH + floor(product / HALF_RANGE)) % HALF_RANGE
  low = product % HALF_RANGE
  local fraction = (high * 2 ^ 7 + floor(low / 2 ^ 17)) % INT32_MAX / INT32_MAX
  local count = select("#", ...)
  if count == 0 then
    return fraction
  elseif count > 2 then
    error("wrong number of arguments")
  end
  local min_value = count == 2 and check_integer("random", 1, ...) or 1
  local max_value = check_integer("random", count, ...)
  if min_value > max_value then
    faults.raise_bad_argument(count, "random", "interval is empty")
  end
  return floor(fraction * (max_value - min_value + 1)) + min_value
end

random.seed(host.SEED)
return random
