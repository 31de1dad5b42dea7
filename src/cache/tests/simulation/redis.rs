//! Two shards that run the fleet's real scripts, behind a network that delays and loses.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use mlua::{Function, IntoLua, Lua, Value, Variadic};
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio::time::{Instant, sleep_until};

use super::{Outage, delay, happens};
use crate::error::{Error, Result};
use crate::fleet::{Call, Line, Wire};
use crate::value::{put_bulk, put_length};

type Bytes = Vec<u8>;

#[derive(Clone, Default)]
pub struct Data {
    /// The log's key is the only hash.
    pub hash: BTreeMap<Bytes, Bytes>,
    /// With when each expires.
    pub strings: BTreeMap<Bytes, (Bytes, u64)>,
}

#[derive(Default)]
pub struct Shard {
    pub data: Data,

    pub failovers: u64,
}

pub struct Redis {
    /// By [`Line`].
    pub shards: [Mutex<Shard>; 2],
    /// How far its clock has been stepped.
    pub step_ms: Mutex<u64>,
    started: Instant,
    pushes: broadcast::Sender<String>,
}

/// One proxy's way to it.
pub struct Network {
    pub redis: Arc<Redis>,
    pub partition: Outage,
    /// Holds a reply until it ends, and then turns into a partition.
    pub lag: Outage,
}

thread_local! {
    static LUA: (Lua, [Function; 2]) = {
        let lua = Lua::new();
        let scripts = [Line::Log, Line::Shared].map(|it| lua.load(it.script()).into_function().unwrap());
        (lua, scripts)
    };
}

fn encode(value: &Value, out: &mut Bytes) {
    match value {
        Value::String(text) => put_bulk(out, &text.as_bytes()),
        Value::Table(table) => {
            put_length(out, b'*', table.raw_len());
            table.sequence_values().for_each(|item| encode(&item.unwrap(), out));
        }
        number => out.extend(format!(":{}\r\n", number.to_string().unwrap()).bytes()),
    }
}

impl Redis {
    pub fn new() -> Redis {
        let (shards, step_ms) = Default::default();
        Redis { shards, step_ms, started: Instant::now(), pushes: broadcast::Sender::new(256) }
    }

    fn command(&self, lua: &Lua, shard: &mut Shard, words: &[&[u8]]) -> mlua::Result<Value> {
        let now = 1_000_000 + self.started.elapsed().as_millis() as u64 + *self.step_ms.lock();
        let Data { hash, strings } = &mut shard.data;
        strings.retain(|_, (_, expiry)| *expiry > now);
        let text = |bytes: Option<&Bytes>| {
            bytes.map_or(Value::Boolean(false), |it| Value::String(lua.create_string(it).unwrap()))
        };
        let list = |items: Vec<Value>| items.into_lua(lua);
        match words {
            [b"INFO", _] => {
                format!("role:master master_replid:{:012x}", shard.failovers).into_lua(lua)
            }
            [b"TIME"] => [now / 1000, now % 1000 * 1000].map(|it| it.to_string()).into_lua(lua),
            [b"HGET", _, field] => Ok(text(hash.get(*field))),
            [b"HMGET", _, fields @ ..] => {
                list(fields.iter().map(|it| text(hash.get(*it))).collect())
            }
            [b"HGETALL", _] => {
                list(hash.iter().flat_map(|(a, b)| [a, b]).map(|it| text(Some(it))).collect())
            }
            [b"HSTRLEN", _, field] => hash.get(*field).map_or(0, Vec::len).into_lua(lua),
            [b"HDEL", _, field] => hash.remove(*field).iter().count().into_lua(lua),
            [b"HSET", _, pairs @ ..] => {
                hash.extend(pairs.chunks(2).map(|pair| (pair[0].into(), pair[1].into())));
                0.into_lua(lua)
            }
            [b"MGET", keys @ ..] => {
                list(keys.iter().map(|it| text(strings.get(*it).map(|it| &it.0))).collect())
            }
            [b"GET", key] => Ok(text(strings.get(*key).map(|it| &it.0))),
            [b"PTTL", key] => strings.get(*key).map_or(0, |it| it.1 - now).into_lua(lua),
            [b"SET", key, value, b"PX", life] => {
                let life: u64 = str::from_utf8(life).unwrap().parse().unwrap();
                strings.insert(key.to_vec(), (value.to_vec(), now + life));
                list(Vec::new())
            }
            [b"UNLINK", keys @ ..] => {
                hash.clear();
                keys.iter().filter(|key| strings.remove(**key).is_some()).count().into_lua(lua)
            }
            [b"PUBLISH", _, message] => {
                self.pushes.send(str::from_utf8(message).unwrap().into()).unwrap_or(0).into_lua(lua)
            }
            _ => panic!("the fake lacks {}", words[0].escape_ascii()),
        }
    }

    pub fn run(&self, line: Line, Call { keys, args }: &Call) -> Bytes {
        let (shard, mut reply) = (RefCell::new(self.shards[line as usize].lock()), Vec::new());
        let script = |(lua, scripts): &(Lua, [Function; 2])| {
            lua.scope(|scope| {
                let call = scope.create_function(|lua, words: Variadic<mlua::LuaString>| {
                    let words: Vec<_> = words.iter().map(|word| word.as_bytes()).collect();
                    self.command(
                        lua,
                        &mut shard.borrow_mut(),
                        &words.iter().map(|it| &**it).collect::<Vec<_>>(),
                    )
                })?;
                lua.globals()
                    .set("redis", lua.create_table_from([("call", &call), ("pcall", &call)])?)?;
                for (name, words) in [("KEYS", keys), ("ARGV", args)] {
                    let words = words.iter().map(|word| lua.create_string(word).unwrap());
                    lua.globals().set(name, lua.create_sequence_from(words)?)?;
                }
                Ok(encode(&scripts[line as usize].call(())?, &mut reply))
            })
        };
        LUA.with(script).unwrap();
        reply
    }
}

#[async_trait]
impl Wire for Network {
    fn is_sharded(&self) -> bool {
        false
    }

    async fn run(&self, line: Line, calls: Vec<Call>) -> Vec<Result<Bytes>> {
        let lost = vec![Err(Error::request("lost")); calls.len()];
        if self.partition.is_on() || happens(0.005) {
            delay().await;
            return lost;
        }
        let redis = self.redis.clone();
        // It arrives whether or not its caller still waits.
        let replies = tokio::spawn(async move {
            delay().await;
            calls.iter().map(|call| Ok(redis.run(line, call))).collect()
        });
        let replies = replies.await.unwrap();
        if let Some(end) = self.lag.end() {
            sleep_until(end).await;
            self.partition.begin(3000);
            return replies;
        }
        delay().await;
        if self.partition.is_on() || happens(0.005) { lost } else { replies }
    }

    fn hang_up(&self) {}

    async fn listen(&self, _: &[u8], hear: &(dyn for<'m> Fn(&'m str) + Sync)) {
        let mut pushes = self.redis.pushes.subscribe();
        while let Ok(message) = pushes.recv().await
            && !self.partition.is_on()
        {
            delay().await;
            hear(&message);
        }
    }
}
