-- The job ledger. A job is a hash; sorted sets index it by holder, by upstream and by expiry.
local action = ARGV[3]
local expiring, holders = prefix .. 'jobs-expiring', prefix .. 'job-holders'
local function job(id) return prefix .. 'job:' .. id end
local function held_by(instance) return prefix .. 'jobs-held:' .. instance end
local function queued(upstream) return prefix .. 'jobs-queued:' .. upstream end
local function named(key) return prefix .. 'job-key:' .. key end
local function record(id) return id and redis.call('HGET', job(id), 'record') end

local function free_key(id)
  local key = redis.call('HGET', job(id), 'key')
  if key and redis.call('GET', named(key)) == id then redis.call('DEL', named(key)) end
end

local function hold(id, created)
  redis.call('HSET', job(id), 'holder', me)
  redis.call('ZADD', held_by(me), created, id)
  redis.call('SADD', holders, me)
end

local function keep(id, key, expires)
  redis.call('ZADD', expiring, expires, id)
  -- 'expire' normally comes first, and has the job's files removed too.
  local last = string.format('%d', expires + 60)
  redis.call('EXPIREAT', job(id), last)
  if key ~= '' then redis.call('EXPIREAT', named(key), last) end
end

-- The outbox. An origin has lanes and a lane has jobs, both sorted by when they are next due. A
-- claim puts a job off for a lease, so one whose sender has died comes due by itself.
local LEASE_MS = 6000
local owed, origins = prefix .. 'webhooks', prefix .. 'webhook-origins'
local function lanes_of(origin) return prefix .. 'webhook-lanes:' .. origin end
local function jobs_of(lane) return prefix .. 'webhook-lane:' .. lane end

-- Without `due`, the duty is over.
local function schedule(id, origin, lane, due)
  if redis.call('SISMEMBER', owed, id) == 0 then return end
  if due then
    redis.call('ZADD', jobs_of(lane), due, id)
  else
    redis.call('ZREM', jobs_of(lane), id)
    redis.call('SREM', owed, id)
  end
  local next_due = redis.call('ZRANGE', jobs_of(lane), 0, 0, 'WITHSCORES')[2]
  if next_due then
    redis.call('ZADD', lanes_of(origin), next_due, lane)
    redis.call('SADD', origins, origin)
  else
    redis.call('ZREM', lanes_of(origin), lane)
    if redis.call('EXISTS', lanes_of(origin)) == 0 then redis.call('SREM', origins, origin) end
  end
end

local function latest_due(set, count)
  return redis.call('ZREVRANGEBYSCORE', set, now, '-inf', 'LIMIT', 0, count)
end

local function claim(asked)
  local claimed, limited = {}, 0
  for _ in pairs(asked.left) do limited = limited + 1 end
  for _, duty in ipairs(asked.sending) do schedule(duty[1], duty[2], duty[3], now + LEASE_MS) end
  for _, origin in ipairs(redis.call('SMEMBERS', origins)) do
    local left = asked.left[origin] or asked.per_origin
    for _, lane in ipairs(latest_due(lanes_of(origin), left + limited)) do
      local places = math.min(left, asked.left[lane] or asked.per_lane)
      for _, one in ipairs(places > 0 and latest_due(jobs_of(lane), places) or {}) do
        schedule(one, origin, lane, now + LEASE_MS)
        table.insert(claimed, {one, origin, lane, record(one) or ''})
        left = left - 1
      end
    end
  end
  return {claimed, redis.call('SCARD', owed)}
end

local full = action == 'add' and is_full()
write_even_if_full()

-- A call that timed out may still arrive. Once its instance has called on a newer connection, it
-- has looked at what became of the call, so the call must have no effect.
local fence = prefix .. 'connection:' .. me
local newest = tonumber(redis.call('GET', fence) or 0)
if tonumber(connection) < newest then return redis.error_reply('overtaken') end
if tonumber(connection) > newest then redis.call('SET', fence, connection, 'EX', 86400) end

local id, key, upstream, status, created, expires, packed, origin, lane = unpack(ARGV, 4, 12)

local function store(holder)
  free_key(id)
  if key ~= '' then redis.call('SET', named(key), id, 'NX') end
  redis.call('HSET', job(id), 'record', packed, 'status', status, 'key', key)
  if status == 'queued' then
    redis.call('ZADD', queued(upstream), created, id)
  else
    redis.call('ZREM', queued(upstream), id)
  end
  if expires == '' then return hold(id, created) end
  redis.call('ZREM', held_by(holder), id)
  keep(id, key, expires)
  if origin then
    redis.call('SADD', owed, id)
    schedule(id, origin, lane, now - 1)
  end
end

if action == 'add' then
  local known = record(id) or (key ~= '' and record(redis.call('GET', named(key))))
  if full and not known then return redis.error_reply('OOM no room for another job') end
  if not known then store(me) end
  return known or packed

elseif action == 'replace' or action == 'replace-any' then
  local before, holder = unpack(redis.call('HMGET', job(id), 'status', 'holder'))
  if action == 'replace-any' then
    if before ~= 'queued' and before ~= 'running' then return 0 end
  elseif before then -- If Redis has lost the job, its holder stores it again.
    if holder ~= me then return 0 end
    -- The same change twice: its first answer was lost on the way.
    if before ~= 'queued' and before ~= 'running' then return record(id) == packed and 1 or 0 end
  end
  store(holder or me)
  announce('job ' .. id .. ' ' .. status)
  return 1

elseif action == 'holds' then
  local before, holder = unpack(redis.call('HMGET', job(id), 'status', 'holder'))
  return (not before or holder == me and (before == 'queued' or before == 'running')) and 1 or 0

elseif action == 'get' then
  return record(id)

elseif action == 'find' then
  return record(redis.call('GET', named(ARGV[4])))

elseif action == 'positions' then
  local places = {}
  for index, one in ipairs(cjson.decode(ARGV[4])) do
    places[index] = (redis.call('ZRANK', queued(one[1]), one[2]) or -1) + 1
  end
  return table.concat(places, ' ')

elseif action == 'adopt' then
  local adopted = {}
  if not all_were_heard() then return adopted end
  for _, holder in ipairs(redis.call('SMEMBERS', holders)) do
    if holder ~= me and not alive(holder) then
      local taken = redis.call('ZPOPMIN', held_by(holder), 100)
      if #taken == 0 then redis.call('SREM', holders, holder) end
      for index = 1, #taken, 2 do
        hold(taken[index], taken[index + 1])
        table.insert(adopted, record(taken[index]))
      end
    end
  end
  return adopted

elseif action == 'held' then
  local records = {}
  for _, one in ipairs(redis.call('ZRANGE', held_by(me), 0, -1)) do
    table.insert(records, record(one))
  end
  return records

elseif action == 'expire' then
  local removed = {}
  for _, one in ipairs(redis.call('ZRANGEBYSCORE', expiring, '-inf', ARGV[4], 'LIMIT', 0, 100)) do
    local kept = record(one)
    if kept then table.insert(removed, kept) end
    free_key(one)
    redis.call('DEL', job(one))
    redis.call('ZREM', expiring, one)
  end
  return removed

elseif action == 'claim' then
  return claim(cjson.decode(ARGV[4]))

elseif action == 'record' then
  for index = 4, #ARGV, 6 do
    local one, its_origin, its_lane, retry_in, kept_until, settled = unpack(ARGV, index, index + 5)
    schedule(one, its_origin, its_lane, retry_in ~= '' and now + retry_in * 1000)
    if settled ~= '' and record(one) then
      redis.call('HSET', job(one), 'record', settled)
      keep(one, redis.call('HGET', job(one), 'key'), kept_until)
    end
  end
  return 1
end
