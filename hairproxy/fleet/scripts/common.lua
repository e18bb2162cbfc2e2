-- Put before every script. ARGV[1] is the key prefix, and ARGV[2] the calling instance and the
-- number of its connection.
local prefix = ARGV[1]
local me, connection = ARGV[2]:match('(%x+) (%d+)')
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000

-- At maxmemory Redis refuses a script's writes, unless its first write needs no memory. Work in
-- hand has to go on then, or nothing would ever finish or expire.
local function write_even_if_full()
  redis.call('DEL', prefix .. 'write-check')
end

-- It must come before any other write.
local function is_full()
  local answer = redis.pcall('SET', prefix .. 'write-check', 1, 'PX', 1000)
  write_even_if_full()
  return answer.err ~= nil
end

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

-- Every heartbeat feeds the pulse. If it has stopped, Redis itself was away or paused, so an
-- instance that looks dead may only be waiting to be heard.
local function keep_pulse()
  if redis.call('EXISTS', prefix .. 'pulse') == 0 then
    settle()
    redis.call('SET', prefix .. 'unheard', 1, 'PX', 3000)
  end
  redis.call('SET', prefix .. 'pulse', 1, 'PX', 2500)
end

local function all_were_heard()
  return redis.call('EXISTS', prefix .. 'pulse') == 1
    and redis.call('EXISTS', prefix .. 'unheard', prefix .. 'settling') == 0
end

local function settling()
  epoch()
  if redis.call('EXISTS', prefix .. 'pulse') == 0 then return true end
  return redis.call('EXISTS', prefix .. 'settling') == 1
end

local function wake_waiters(url)
  if redis.call('EXISTS', prefix .. 'waiters:' .. url) == 1 then announce('freed ' .. url) end
end

