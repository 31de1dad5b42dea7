-- A fleet's members, its log and its open records, in one hash: Redis keeps all of it or none.
-- A call renews its member, appends that member's entries, and returns the log since its position.
-- Redis's clock decides nothing that a read relies on.

local MAX_ENTRIES, MAX_BYTES = 16384, 64 * 1024 * 1024
local MAX_REPLY_BYTES = 512 * 1024
local ACTIVE_MS = 5000
local FIRST_OP = 10

local key = KEYS[1]
local version, me, serial, mode, epoch, position, config, database, may_lead = unpack(ARGV, 1, 9)

-- A replica refuses this, and after it a full Redis lets the script write.
redis.call('HDEL', key, '')
local server = string.match(redis.call('INFO', 'replication'), 'master_replid:(%x+)')
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local FIELDS = { 'version', 'server', 'epoch', 'database', 'seen', 'head', 'tail', 'bytes', 'members',
  'configs', 'layout', 'leader' }
---@type table<string, any>
local state = {}
for index, value in ipairs(redis.call('HMGET', key, unpack(FIELDS))) do
  state[FIELDS[index]] = value
end
if state.version and state.version ~= version then
  return { 'version', state.version }
end

---@alias Member { id: string, serial: number?, position: number?, config: string }
---@type Member[]
local members = {}
for id, count, place, routes in string.gmatch(state.members or '', '(%x+),(%d+),(%d+),(%x+);') do
  members[#members + 1] = { id = id, serial = tonumber(count), position = tonumber(place), config = routes }
end

---@param id string
---@return Member?, integer?
local function find(id)
  for index, member in ipairs(members) do
    if member.id == id then
      return member, index
    end
  end
end

---@param id string
---@param payload string
---@return string
local function append(id, payload)
  state.head = state.head + 1
  local entry = state.head .. ' ' .. id .. ' ' .. payload
  state.bytes = state.bytes + #entry
  redis.call('HSET', key, 'l' .. state.head, entry)
  return entry
end

local is_lost, mine = state.server ~= server, find(me)
local is_joining = mode == 'join' or mode == 'reset'
if mine and tonumber(serial) <= mine.serial then
  return { 'late' }
elseif not is_joining and (is_lost or epoch ~= state.epoch or not mine or position + 0 < state.tail + 0) then
  return { 'unknown' }
end

local is_foreign = is_joining and database ~= state.database
local is_refused = is_foreign and not is_lost and #members > (mine and 1 or 0) and now - state.seen < ACTIVE_MS
if not is_refused and (is_lost or is_foreign or mode == 'reset') then
  redis.call('UNLINK', key)
  state = { version = version, server = server, epoch = me .. '.' .. serial, head = 0, tail = 0, bytes = 0,
    configs = '', layout = 0, leader = '' }
  members, mine = {}, nil
end
state.head, state.tail = tonumber(state.head), tonumber(state.tail)
local old_head, old_position = state.head, mine and mine.position

if is_refused then
  -- The members may know their database by what it was before a restart.
  append('recheck', '')
else
  if not mine then
    mine = { id = me, config = config }
    members[#members + 1] = mine
  end
  mine.serial, mine.position = tonumber(serial), is_joining and state.head or tonumber(position)
  state.seen, state.database = now, database ~= '' and database or state.database
end

for at = FIRST_OP, #ARGV, 3 do
  local verb, id, payload = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  if verb == 'drop' then
    local member, index = find(id)
    if member and (id == me or member.serial == tonumber(payload)) then
      table.remove(members, index)
      append(id == me and 'left' or 'lost', '')
    end
  elseif verb == 'put' then
    redis.call('HSET', key, 'o' .. id, append(id, payload))
  else
    redis.call('HDEL', key, 'o' .. id)
    append(id, payload)
  end
end

local listed, configs, is_used = {}, {}, {}
for index, member in ipairs(members) do
  listed[index] = member.id .. ',' .. member.serial .. ',' .. member.position .. ',' .. member.config .. ';'
  configs[#configs + 1] = not is_used[member.config] and member.config or nil
  is_used[member.config] = true
end
state.members = table.concat(listed)
table.sort(configs)
if #members > 0 and state.configs ~= table.concat(configs, ' ') then
  for old in string.gmatch(state.configs, '%x+') do
    if not is_used[old] then
      redis.call('HDEL', key, 'oroutes:' .. old)
    end
  end
  append('layout', '')
  state.configs, state.layout = table.concat(configs, ' '), state.head
end

if state.leader ~= '' and (not find(state.leader) or state.leader == me and may_lead ~= '1') then
  state.leader = ''
  append('vacancy', '')
end
if state.leader == '' and may_lead == '1' and find(me) and not is_refused then
  state.leader = me
end

local entries, reached = {}, state.head
if is_joining then
  local all = redis.call('HGETALL', key)
  for at = 1, #all, 2 do
    entries[#entries + 1] = string.sub(all[at], 1, 1) == 'o' and all[at + 1] or nil
  end
else
  local bytes = 0
  reached = position + 0
  while reached < state.head and bytes < MAX_REPLY_BYTES do
    reached = reached + 1
    entries[#entries + 1] = redis.call('HGET', key, 'l' .. reached)
    bytes = bytes + #entries[#entries]
  end
end

local lowest, left_behind = math.huge, 0
for _, member in ipairs(members) do
  lowest, left_behind = math.min(lowest, member.position), left_behind + (member.position == old_position and 1 or 0)
end

-- A member that the log leaves behind joins again.
while state.tail < old_head
  and (state.tail < lowest or state.head - state.tail > MAX_ENTRIES or state.bytes + 0 > MAX_BYTES) do
  state.tail = state.tail + 1
  state.bytes = state.bytes - redis.call('HSTRLEN', key, 'l' .. state.tail)
  redis.call('HDEL', key, 'l' .. state.tail)
end

local saved = {}
for index, field in ipairs(FIELDS) do
  saved[2 * index - 1], saved[2 * index] = field, state[field]
end
redis.call('HSET', key, unpack(saved))
-- A writer waits for all members but itself, so only the last two to move on from a position say so.
local has_moved = mine and mine.position ~= old_position
if #members > 1 and (state.head > old_head or has_moved and left_behind <= 1) or is_refused then
  redis.call('PUBLISH', key, state.epoch .. ' ' .. state.head .. ' ' .. state.members)
end
if is_refused then
  return { 'database' }
end
return { 'ok', state.epoch, now, reached, state.head, state.layout + 0, state.leader, state.members, entries }
