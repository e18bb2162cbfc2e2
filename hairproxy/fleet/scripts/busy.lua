-- Whether any instance had a job on the worker in the last so many milliseconds.
local url, span = ARGV[3], tonumber(ARGV[4])
write_even_if_full()
if settling() or redis.call('ZCOUNT', prefix .. 'leases:' .. url, now, '+inf') > 0 then return 1 end
return now - (redis.call('GET', prefix .. 'last-busy:' .. url) or 0) < span and 1 or 0
