-- Say that this instance lives, make Redis's record of its leases true, and see the fleet.
local report = cjson.decode(ARGV[3])
local full = is_full()
keep_pulse()
if report.returned then settle() end
local current = epoch()
if current ~= report.epoch then
  for _, url in ipairs(report.drained) do redis.call('SADD', prefix .. 'drained', url) end
end
if report.leaving then
  redis.call('DEL', prefix .. 'alive:' .. me)
else
  redis.call('SET', prefix .. 'alive:' .. me, report.summary, 'PX', report.lifetime)
  redis.call('SADD', prefix .. 'instances', me)
end

local counts = {}
for index, worker in ipairs(report.workers) do
  local leases = prefix .. 'leases:' .. worker.url
  for _, token in ipairs(redis.call('ZRANGE', leases, 0, -1)) do
    if token:sub(1, #me) == me and not worker.leases[token] then
      redis.call('ZREM', leases, token)
      wake_waiters(worker.url)
    end
  end
  -- A lifetime of 0 marks a lease that has been asked for, and may or may not be granted.
  for token, lifetime in pairs(worker.leases) do
    if lifetime > 0 then redis.call('ZADD', leases, now + lifetime, token) end
  end
  counts[index] = redis.call('ZCOUNT', leases, now, '+inf')
end

local others = {}
for _, instance in ipairs(redis.call('SMEMBERS', prefix .. 'instances')) do
  local summary = redis.call('GET', prefix .. 'alive:' .. instance)
  if not summary then
    redis.call('SREM', prefix .. 'instances', instance)
  elseif instance ~= me then
    table.insert(others, summary)
  end
end
local drained = redis.call('SMEMBERS', prefix .. 'drained')
return {current, settling() and 1 or 0, counts, drained, others, full and 1 or 0}
