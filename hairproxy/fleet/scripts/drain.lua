write_even_if_full()
redis.call(ARGV[4] == '1' and 'SADD' or 'SREM', prefix .. 'drained', ARGV[3])
announce('drained')
return 0
