-- Returns those of the commands in ARGV[3] onwards that are forbidden to this user, or unknown.
-- Redis counts arguments before it checks rights, so each is tried with every likely count.
local scratch, refused = prefix .. 'check:' .. me, {}

local function is_refusal(answer)
  local text = type(answer) == 'table' and answer.err and answer.err:lower() or ''
  for _, sign in ipairs({'noperm', 'permission', 'user executing', 'unknown.* command'}) do
    if text:find(sign) then return true end
  end
end

for _, command in ipairs({unpack(ARGV, 3)}) do
  local arguments = {}
  for count = 1, 4 do
    arguments[count] = command == 'PUBLISH' and prefix .. 'news' or scratch
    if is_refusal(redis.pcall(command, unpack(arguments))) then
      table.insert(refused, command)
      break
    end
  end
end
redis.pcall('DEL', scratch)
return refused
