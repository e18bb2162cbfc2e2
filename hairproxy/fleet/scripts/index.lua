-- A shelf of the index is a hash, beside a sorted set of its names by expiry.
local action, shelf, name, value, life = unpack(ARGV, 3, 7)
local values, expiring = prefix .. 'shelf:' .. shelf, prefix .. 'shelf-expiring:' .. shelf

local function remove(one)
  redis.call('HDEL', values, one)
  redis.call('ZREM', expiring, one)
end

local adds = action == 'put' or action == 'add'
local full = adds and is_full()
write_even_if_full()
for _, one in ipairs(redis.call('ZRANGEBYSCORE', expiring, '-inf', now)) do remove(one) end

if adds then
  local before = redis.call('HGET', values, name)
  if before and action == 'add' then return before end
  if full then return redis.error_reply('OOM no room for another record') end
  redis.call('HSET', values, name, value)
  redis.call('ZADD', expiring, string.format('%d', now + life), name)
  local last = string.format('%d', redis.call('ZRANGE', expiring, -1, -1, 'WITHSCORES')[2])
  redis.call('PEXPIREAT', values, last)
  redis.call('PEXPIREAT', expiring, last)
  return before

elseif action == 'get' then
  return redis.call('HGET', values, name)

elseif action == 'values' then
  return redis.call('HVALS', values)

elseif action == 'remove' then
  for at = 5, #ARGV, 2 do
    if redis.call('HGET', values, ARGV[at]) == ARGV[at + 1] then remove(ARGV[at]) end
  end
end
