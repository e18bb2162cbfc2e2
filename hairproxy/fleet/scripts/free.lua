-- End the leases that dead instances hold on a worker, and return how many there were. With
-- ARGV[4], also ask the living to end their stuck ones.
local url, freed = ARGV[3], 0
local leases = prefix .. 'leases:' .. url
if all_were_heard() then
  for _, token in ipairs(redis.call('ZRANGEBYSCORE', leases, now, '+inf')) do
    if not alive(token:match('%x+')) then freed = freed + redis.call('ZREM', leases, token) end
  end
end
if freed > 0 then wake_waiters(url) end
if ARGV[4] == '1' then announce('free ' .. url) end
return freed
