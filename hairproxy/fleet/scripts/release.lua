-- Give back a lease, or with an empty token a place in line.
local url, token = ARGV[3], ARGV[4]
write_even_if_full()
if token == '' then
  redis.call('ZREM', prefix .. 'waiters:' .. url, me)
else
  redis.call('ZREM', prefix .. 'leases:' .. url, token)
  redis.call('SET', prefix .. 'last-busy:' .. url, now, 'PX', 3600000)
end
wake_waiters(url)
return 0
