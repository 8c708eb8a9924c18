"""The one script that changes a job's row in Redis, together with all that is kept about rows."""

from lazaretto.model.state import JOB_STATES

# The keys that the script is given, in this order. Each is also a variable in it.
KEYS = {
    # Hashes by job id. The first four are the parts of a row.
    "summaries": "rows:summaries",
    "entries": "rows:entries",
    "details": "rows:details",
    "texts": "rows:texts",
    "waiting": "rows:waiting",
    "owners": "owners",
    # Where a reader has changed a row, the summary that workers know.
    "announced": "rows:announced",
    # Exists once a job has been left out for lack of room.
    "partial": "rows:partial",
    # Entries in quarantine, sorted as text: `TIME:JSON`, and `FINGERPRINT:TIME:JSON`.
    "queue": "rows:queue",
    "grouped": "rows:grouped",
    "fingerprints": "rows:fingerprints",
    "news": "news",
    "news_turn": "turn:news",
    "counters": "counters",
    "latest": "latest-records",
    # Those of `Schedule` and `SentMessages`.
    "due": "due",
    "sent": "sent",
    "sent_due": "sent-due",
    "sent_turn": "turn:sent-due",
}
# Sorted sets of job ids, whose keys come next. "listed" and the states have only real jobs.
LISTS = ("listed", "unfinished", "finished", *JOB_STATES)

# The last two keys are those of the job's progress, and of what it is running.
CHANGE_ROW = (
    f"""
local {", ".join(KEYS)}, listed, unfinished, finished = unpack(KEYS)
local lists = {{unpack(KEYS, {len(KEYS) + 1}, #KEYS - 2)}}
"""
    r"""
local function put(hash, id, value)
  if value then redis.call('HSET', hash, id, value) else redis.call('HDEL', hash, id) end
end

local function tell(text)
  redis.call('SADD', news, text)
  redis.call('DEL', news_turn)
end

local function lines(text, start)
  local found = {}
  while start <= #text do
    local stop = string.find(text, '\n', start, true)
    found[string.sub(text, start, stop - 1)] = true
    start = stop + 1
  end
  return found
end

local function put_entries(id, text, is_deleted)
  local old = redis.call('HGET', entries, id) or ''
  if old == text then return end
  -- As a rule entries have only been added, and thousands of earlier ones need no look.
  local start = string.sub(text, 1, #old) == old and #old + 1 or 1
  local before, after = lines(old, start), lines(text, start)
  for line in pairs(before) do
    if not after[line] then
      local group, rest, json = string.match(line, '^(.-):(%d+:(.*))')
      redis.call('ZREM', queue, rest)
      redis.call('ZREM', grouped, line)
      if redis.call('ZLEXCOUNT', grouped, '[' .. group .. ':', '(' .. group .. ';') == 0 then
        redis.call('SREM', fingerprints, group)
      end
      if is_deleted then redis.call('SREM', news, json) end
    end
  end
  for line in pairs(after) do
    if not before[line] then
      local group, rest, json = string.match(line, '^(.-):(%d+:(.*))')
      redis.call('ZADD', queue, 0, rest)
      redis.call('ZADD', grouped, 0, line)
      redis.call('SADD', fingerprints, group)
      tell(json)
    end
  end
  put(entries, id, text ~= '' and text)
end

-- Without a summary, this deletes the row.
local function put_row(row, summary, entry_lines)
  local id = row.id
  put(summaries, id, summary)
  put(owners, id, row.lease)
  put_entries(id, entry_lines, not summary)
  if row.details or not summary then
    put(details, id, row.details)
    put(texts, id, row.text)
  end
  local waited = redis.call('HGET', waiting, id) or nil
  if waited ~= row.waiting then
    put(waiting, id, row.waiting)
    if waited then redis.call('SREM', news, waited) end
    if row.waiting then tell(row.waiting) end
  end
  for n, list in ipairs(lists) do
    local score = summary and row.scores[n]
    if score then redis.call('ZADD', list, score, id) else redis.call('ZREM', list, id) end
  end
end

local function count(row, old)
  for cause, failures in pairs(row.failures) do
    local more = failures.count - (old.failures and old.failures[cause] or 0)
    if more > 0 then redis.call('HINCRBYFLOAT', counters, failures.series, more) end
  end
  if row.ended and old.phase ~= 'finished' then
    redis.call('HINCRBYFLOAT', counters, row.ended, 1)
  end
end

local function note(record)
  redis.call('ZREMRANGEBYSCORE', latest, record.second, record.at)
  redis.call('ZADD', latest, record.at, record.text)
  redis.call('ZREMRANGEBYRANK', latest, 0, -record.most - 1)
  redis.call('EXPIRE', latest, record.kept_seconds)
end

local function follow_message(row)
  if row.lease then
    redis.call('HDEL', sent, row.id)
    redis.call('ZREM', sent_due, row.id)
  elseif row.message then
    redis.call('HSET', sent, row.id, row.message.text)
    redis.call('ZADD', sent_due, row.message.due_at, row.id)
    if redis.call('PTTL', sent_turn) > row.message.seconds * 1000 then
      redis.call('DEL', sent_turn)
    end
  end
end

-- Two for each change, so that rows leave faster than they come.
local function make_room(most)
  for _ = 1, 2 do
    local is_full = redis.call('ZCARD', listed) > most or redis.call('HLEN', summaries) > 2 * most
    local id = is_full and redis.call('ZRANGE', finished, 0, 0)[1]
    if not id then return end
    local parent = cjson.decode(redis.call('HGET', summaries, id) or '{}').parent
    local is_awaited = parent and redis.call('ZSCORE', unfinished, parent.id)
    if is_awaited or redis.call('HEXISTS', entries, id) == 1 then
      redis.call('ZADD', finished, redis.call('TIME')[1] + 1, id)
    else
      put_row({id = id}, nil, '')
      redis.call('SET', partial, 1)
    end
  end
end

local row, summary, entry_lines = cjson.decode(ARGV[1]), ARGV[2], ARGV[3] or ''
local id = row.id
local stored = redis.call('HGET', summaries, id)
local old = stored and cjson.decode(stored)
local is_late = summary and old and old.seq > row.seq
if not is_late and row.needs_details and redis.call('HEXISTS', details, id) == 0 then return 0 end
if row.guard then redis.call('ZREM', due, row.guard) end
for series, amount in pairs(row.counts or {}) do
  redis.call('HINCRBYFLOAT', counters, series, amount)
end
if is_late then return stored end
follow_message(row)

local was = redis.call('HGET', announced, id) or stored
if not row.by_reader then
  redis.call('HDEL', announced, id)
elseif old and old.phase ~= 'finished' and stored ~= summary then
  redis.call('HSETNX', announced, id, stored)
end
put_row(row, summary, entry_lines)
if not row.lease then redis.call('DEL', KEYS[#KEYS - 1], KEYS[#KEYS]) end
if summary then
  if old or row.is_task then count(row, old or {}) end
  if row.record and (not old or old.seq < row.seq) then note(row.record) end
  make_room(row.most)
end
return was
"""
)
