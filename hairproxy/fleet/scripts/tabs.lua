-- A caller's day is a hash: the GPU seconds that it has spent, and each instance's latest
-- statement. Returns, for each statement, those seconds and the load at the other instances.
local day, number, answers = ARGV[3], tonumber(ARGV[4]), {}
write_even_if_full()

for _, told in ipairs(cjson.decode(ARGV[5])) do
  local caller, tab, billed, open, expected, reserved = unpack(told)
  local key = prefix .. 'tab:' .. day .. ':' .. caller
  local spent, before, load = 0, {number = 0}, {0, 0, 0}
  local fields = redis.call('HGETALL', key)
  for at = 1, #fields, 2 do
    local name, value = fields[at], cjson.decode(fields[at + 1])
    if name == 'spent' then
      spent = value
    elseif name == me then
      before = value
    elseif alive(name) then
      for part = 1, 3 do load[part] = load[part] + value.load[part] end
    end
  end
  -- A tab tells all that it has billed, so a statement that is lost or repeated does no harm.
  if number > before.number then
    spent = spent + math.max(billed - (before.tab == tab and before.billed or 0), 0)
    local statement = {
      number = number, tab = tab, billed = billed, load = {open, expected, reserved},
    }
    redis.call('HSET', key, 'spent', cjson.encode(spent), me, cjson.encode(statement))
    local needed = spent > 0 or open + load[1] > 0
    redis.call('EXPIRE', key, needed and 86400 + 60 or 60)
  end
  table.insert(answers, string.format('[%.6f,[%d,%.6f,%.6f]]', spent, unpack(load)))
end
return '[' .. table.concat(answers, ',') .. ']'
