-- A day's usage is a hash from a caller and a route to their three sums.
local action, key = ARGV[3], prefix .. 'usage:' .. ARGV[4]

if action == 'add' then
  local number, expires, most = tonumber(ARGV[5]), ARGV[6], tonumber(ARGV[7])
  write_even_if_full()
  -- A call that timed out may have run, or may yet run after the one that repeats it.
  local added = prefix .. 'usage-added:' .. me
  if tonumber(redis.call('GET', added) or -1) >= number then return end
  redis.call('SET', added, ARGV[5], 'EX', 7 * 86400)
  for _, row in ipairs(cjson.decode(ARGV[8])) do
    local field = row[1]
    if redis.call('HEXISTS', key, field) == 0 and redis.call('HLEN', key) >= most then
      field = row[2]
    end
    local sums = cjson.decode('[' .. (redis.call('HGET', key, field) or '0,0,0') .. ']')
    local value = string.format('%d,%.6f,%d', sums[1] + row[3], sums[2] + row[4], sums[3] + row[5])
    redis.call('HSET', key, field, value)
  end
  redis.call('EXPIREAT', key, expires)

elseif action == 'read' then
  local page, start, rows = redis.call('HSCAN', key, ARGV[5], 'COUNT', 1000), ARGV[6], {}
  for at = 1, #page[2], 2 do
    if page[2][at]:sub(1, #start) == start then
      table.insert(rows, '[' .. page[2][at] .. ',' .. page[2][at + 1] .. ']')
    end
  end
  return {page[1], '[' .. table.concat(rows, ',') .. ']'}
end
