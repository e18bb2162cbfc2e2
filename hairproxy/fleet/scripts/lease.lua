-- Ask for a slot on a worker. Instances that are refused keep their place in line.
local url, cap, token, lifetime = ARGV[3], tonumber(ARGV[4]), ARGV[5], tonumber(ARGV[6])
local leases, waiters = prefix .. 'leases:' .. url, prefix .. 'waiters:' .. url
write_even_if_full()
redis.call('ZREMRANGEBYSCORE', leases, '-inf', now)
local place = now - tonumber(ARGV[7])
redis.call('ZADD', waiters, math.min(place, redis.call('ZSCORE', waiters, me) or place), me)
local free = cap - redis.call('ZCARD', leases)
for _, other in ipairs(redis.call('ZRANGE', waiters, 0, -1)) do
  if other == me then break end
  if alive(other) then free = free - 1 else redis.call('ZREM', waiters, other) end
end
if settling() or free <= 0 or redis.call('SISMEMBER', prefix .. 'drained', url) == 1 then
  return 0
end
redis.call('ZREM', waiters, me)
redis.call('ZADD', leases, now + lifetime, token)
return 1
