-- The shared tier. A key holds this server's identity, a stamp, and then a fill token or a value.
-- What another server wrote counts for nothing: a failover may have lost its deletion.

local mode = ARGV[1]
if mode == 'delete' then
  return redis.call('UNLINK', unpack(KEYS))
end

local TOKEN, VALUE = 'T', 'V'
local server = string.match(redis.call('INFO', 'replication'), 'master_replid:(%x%x%x%x%x%x%x%x%x%x%x%x)')
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
---@type (string|false)[]
local held = redis.call('MGET', unpack(KEYS))
local token = ARGV[2]

-- For each key: its value; 0 if another has the token; 1 if the caller has it now; 2 if nobody can.
---@return (string|number)[]
local function look()
  local replies = { now }
  for index, key in ipairs(KEYS) do
    local head, least_ms = server .. ARGV[2 + 2 * index], tonumber(ARGV[3 + 2 * index])
    local old = held[index] or ''
    local kind = string.sub(old, 1, #head + 1)
    if kind == head .. TOKEN then
      replies[index + 1] = 0
    elseif kind == head .. VALUE and (least_ms == 0 or redis.call('PTTL', key) > least_ms) then
      replies[index + 1] = string.sub(old, #head + 2)
    else
      replies[index + 1] = redis.pcall('SET', key, head .. TOKEN .. token, 'PX', ARGV[3]).err and 2 or 1
    end
  end
  return replies
end

-- A Redis that evicts nothing keeps a quarter of its memory for the application.
---@return boolean
local function has_room()
  local memory = redis.call('INFO', 'memory')
  local used, limit = string.match(memory, 'used_memory:(%d+)'), string.match(memory, '\nmaxmemory:(%d+)')
  return not limit or limit == '0' or not string.find(memory, 'noeviction') or used * 4 < limit * 3
end

---@return number
local function store()
  local may_store = has_room()
  for index, key in ipairs(KEYS) do
    local head, value, life_ms = server .. ARGV[3 * index], ARGV[3 * index + 1], ARGV[3 * index + 2] - now
    if held[index] == head .. TOKEN .. token then
      if may_store and life_ms > 0 then
        redis.call('SET', key, head .. VALUE .. value, 'PX', life_ms)
      else
        redis.call('UNLINK', key)
      end
    end
  end
  return 0
end

return mode == 'look' and look() or store()
