"""The Lua that keeps a session in Redis.

A session is one hash, so that it expires, moves between shards and is freed as a whole:

    header, secret, ttl, status          set at creation; only the status changes
    turns, context, sampled, forks       counts
    1, 2, ...                            the log
    mark                                 the head of the whole log, a hash chain over turn ids
    @<log head>                          how many entries the log had at that head
    t:<turn id>                          the head of the log up to that turn
    p:<turn id>                          present once that turn has a child (`p:` alone: a root)
    r:<turn id>                          present once that turn's reply has been sent
    b:<digest>                           a blob: an image, or a turn's routed experts
    limited                              how many turns count towards `max_turns`
    incidents, i:<key>                   how many incidents there are, and each of them

`allow-oom` keeps reading, closing and incidents possible when Redis is full, so that it can be emptied.
No script has `no-writes`, so a primary that has been replaced refuses them all, and is never believed.
"""

from gateway_service.stores.base import MAX_BETWEEN, MAX_PAGE_ENTRIES

# New sessions stop short of the memory limit, which leaves the rest to those under way.
CREATE = """#!lua
local key, secret, header, ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local owner = redis.call('HGET', key, 'secret')
if owner then return owner == secret and 'created' or 'taken' end
local memory = redis.call('INFO', 'memory')
local limit = tonumber(string.match(memory, '\\nmaxmemory:(%d+)'))
if limit > 0 and tonumber(string.match(memory, '\\nused_memory:(%d+)')) > 0.8 * limit then return 'full' end
local mark = redis.sha1hex(secret)
redis.call('HSET', key, 'header', header, 'secret', secret, 'ttl', ttl, 'status', 'active',
  'turns', 0, 'context', 0, 'sampled', 0, 'forks', 0, 'mark', mark, '@' .. mark, 0)
redis.call('EXPIRE', key, ttl)
return 'created'
"""

# Renewing the time to live is a write, and under `appendfsync always` an fsync, so most reads skip it.
# Keys come as digests, so that the time of a comparison tells nothing of the secret.
_ADMIT = """
if not status then return {'unknown'} end
if ARGV[1] ~= 'any' and not string.find(ARGV[1], redis.sha1hex(secret), 1, true) then return {'wrong key'} end
if redis.call('PTTL', key) < ttl * 990 then redis.call('EXPIRE', key, ttl) end
"""

# A page can end short of the log's end. Its head is then `<head of the whole log>-<entries still to read>`.
_SPLIT_HEAD = """
local known, unread = string.match(ARGV[2], '^(%x*)%-?(%d*)')
unread = tonumber(unread) or 0
"""

STATUS = f"""#!lua flags=allow-oom
local key = KEYS[1]
local status, secret, ttl = unpack(redis.call('HMGET', key, 'status', 'secret', 'ttl'))
{_ADMIT}
return {{status}}
"""

READ = f"""#!lua flags=allow-oom
local key, page = KEYS[1], tonumber(ARGV[3])
{_SPLIT_HEAD}
local status, secret, mark, turns, ttl, incidents, start =
  unpack(redis.call('HMGET', key, 'status', 'secret', 'mark', 'turns', 'ttl', 'incidents', '@' .. known))
{_ADMIT}
local header = start and '' or redis.call('HGET', key, 'header')
local tail, size = {{status, mark, incidents and 1 or 0, 0, header}}, 0
local first = start and start - unread + 1 or 1
for position = first, tonumber(turns) do
  if page > 0 and (size >= page or position - first == {MAX_PAGE_ENTRIES}) then
    tail[2], tail[4] = mark .. '-' .. (turns - position + 1), 1
    break
  end
  tail[#tail + 1] = redis.call('HGET', key, position)
  size = size + #tail[#tail]
end
return tail
"""

APPEND = f"""#!lua
local key, id, parent = KEYS[1], 't:' .. ARGV[3], 'p:' .. ARGV[4]
{_SPLIT_HEAD}
local secret, status, mark, turns, context, sampled, forks, ttl, start, stored, forked, has_parent =
  unpack(redis.call('HMGET', key, 'secret', 'status', 'mark', 'turns', 'context', 'sampled', 'forks', 'ttl',
    '@' .. known, id, parent, 't:' .. ARGV[4]))
if secret ~= ARGV[1] then return {{'unknown'}} end
if not start or (ARGV[4] ~= '' and not has_parent) then return {{'lost'}} end
if stored then
  mark, turns = stored, redis.call('HGET', key, '@' .. stored)
elseif status ~= 'active' then
  return {{status}}
else
  if ARGV[8] ~= '0' then
    if tonumber(redis.call('HGET', key, 'limited') or 0) >= tonumber(ARGV[8]) then return {{'limit'}} end
    redis.call('HINCRBY', key, 'limited', 1)
  end
  for at = 9, #ARGV, 2 do redis.call('HSETNX', key, 'b:' .. ARGV[at], ARGV[at + 1]) end
  mark, turns = redis.sha1hex(mark .. id), turns + 1
  redis.call('HSET', key, turns, ARGV[5], 'turns', turns, 'mark', mark, '@' .. mark, turns,
    id, mark, parent, 1,
    'context', context + ARGV[6], 'sampled', sampled + ARGV[7], 'forks', forks + (forked and 1 or 0))
  redis.call('EXPIRE', key, ttl)
end
start = start - unread
if turns - 1 - start > {MAX_BETWEEN} then return {{'stored far on', mark}} end
local tail = {{'stored', mark}}
for position = start + 1, turns - 1 do tail[#tail + 1] = redis.call('HGET', key, position) end
return tail
"""

CLOSE = """#!lua flags=allow-oom
local status, ttl = unpack(redis.call('HMGET', KEYS[1], 'status', 'ttl'))
if not status then return '' end
redis.call('EXPIRE', KEYS[1], ttl)
if status == 'active' then redis.call('HSET', KEYS[1], 'status', ARGV[1]) end
return status
"""

SET_INCIDENTS = """#!lua flags=allow-oom
local key, most = KEYS[1], tonumber(ARGV[2])
local secret, count = unpack(redis.call('HMGET', key, 'secret', 'incidents'))
if secret ~= ARGV[1] then return end
count = tonumber(count or 0)
for at = 3, #ARGV, 2 do
  local field = 'i:' .. ARGV[at]
  if ARGV[at + 1] == '' then
    count = count - redis.call('HDEL', key, field)
  elseif count < most or redis.call('HEXISTS', key, field) == 1 then
    count = count + redis.call('HSET', key, field, ARGV[at + 1])
  end
end
if count > 0 then redis.call('HSET', key, 'incidents', count) else redis.call('HDEL', key, 'incidents') end
"""

INCIDENTS = """#!lua flags=allow-oom
local key, incidents = KEYS[1], {}
if redis.call('HEXISTS', key, 'incidents') == 0 then return incidents end
for _, field in ipairs(redis.call('HKEYS', key)) do
  if string.sub(field, 1, 2) == 'i:' then incidents[#incidents + 1] = redis.call('HGET', key, field) end
end
return incidents
"""

ADD_RECEIPTS = """#!lua flags=allow-oom
for _, id in ipairs(ARGV) do
  if redis.call('HEXISTS', KEYS[1], 't:' .. id) == 1 then redis.call('HSET', KEYS[1], 'r:' .. id, 1) end
end
"""

RECEIPTS = """#!lua flags=allow-oom
local found = {}
for _, id in ipairs(ARGV) do
  if redis.call('HEXISTS', KEYS[1], 'r:' .. id) == 1 then found[#found + 1] = id end
end
return found
"""

COUNTS = """#!lua flags=allow-oom
return redis.call('HMGET', KEYS[1], 'status', 'header', 'turns', 'context', 'sampled', 'forks', 'incidents')
"""

# A listing is a string that begins with its name.
SAVE_LISTING = """#!lua flags=allow-oom
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
"""

READ_LISTING = """#!lua flags=allow-oom
local key, name, offset, size, ttl = KEYS[1], unpack(ARGV)
if redis.call('GETRANGE', key, 0, #name - 1) ~= name then return '' end
redis.call('EXPIRE', key, ttl)
return redis.call('GETRANGE', key, #name + offset, #name + offset + size - 1)
"""

IDENTITY = """#!lua flags=allow-oom
return string.match(redis.call('INFO', 'server'), 'run_id:(%w+)')
"""

# Redis refuses to begin a script that might write wherever it would refuse the write.
WRITABLE = """#!lua
return 1
"""
