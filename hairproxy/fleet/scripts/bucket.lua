-- Take a token. Returns 0, or the microseconds until there is one.
local key, interval, burst = prefix .. 'bucket:' .. ARGV[3], 1000 / ARGV[4], tonumber(ARGV[5])
local owed = math.min(math.max((redis.call('GET', key) or now) - now, 0), burst * interval)
local wait = owed - (burst - 1) * interval
if wait > 0.001 then return math.ceil(wait * 1000) end
owed = owed + interval
redis.call('SET', key, string.format('%.3f', now + owed), 'PX', string.format('%d', owed + 1))
return 0
