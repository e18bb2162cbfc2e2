-- Put before every script. ARGV[1] is the key prefix, and ARGV[2] the calling instance.
local prefix, me = ARGV[1], ARGV[2]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000

local function announce(news)
  redis.call('PUBLISH', prefix .. 'news', news)
end

local function alive(instance)
  return redis.call('EXISTS', prefix .. 'alive:' .. instance) == 1
end

-- Hold back new leases while every instance registers what it is running.
local function settle()
  redis.call('SET', prefix .. 'settling', 1, 'PX', 1200)
end

-- The epoch names this life of Redis's data. Without one, Redis has been emptied.
local function epoch()
  local known = redis.call('GET', prefix .. 'epoch')
  if known then return known end
  known = clock[1] .. '.' .. clock[2]
  redis.call('SET', prefix .. 'epoch', known)
  settle()
  return known
end

local function settling()
  epoch()
  return redis.call('EXISTS', prefix .. 'settling') == 1
end

local function wake_waiters(url)
  if redis.call('EXISTS', prefix .. 'waiters:' .. url) == 1 then announce('freed ' .. url) end
end

