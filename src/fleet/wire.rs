//! The seam between a fleet and Redis. The simulation puts a fake behind it.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::timeout;

use crate::error::Result;
use crate::resp::Raw;
use crate::upstream::{Event, Own, Request, Subscriber, Upstream, Variant, Via};

const PING_PERIOD: Duration = Duration::from_secs(1);

/// The log has a connection of its own, so that a lease never waits behind values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Line {
    Log,
    Shared,
}

/// One run of a line's script. Its keys are in one slot.
pub struct Call {
    pub keys: Vec<Vec<u8>>,
    pub args: Vec<Vec<u8>>,
}

#[async_trait]
pub trait Wire: Send + Sync {
    fn is_sharded(&self) -> bool;

    /// Returns each call's reply in RESP2. A call that fails or is dropped may still run, once.
    async fn run(&self, line: Line, calls: Vec<Call>) -> Vec<Result<Vec<u8>>>;

    /// The log's connection has failed, and its address may lead to another server by now.
    fn hang_up(&self);

    /// Returns when it may have missed a message.
    async fn listen(&self, channel: &[u8], hear: &(dyn for<'m> Fn(&'m str) + Sync));
}

impl Line {
    pub fn script(self) -> &'static str {
        [include_str!("log.lua"), include_str!("shared.lua")][self as usize]
    }
}

pub struct RedisWire {
    upstream: Arc<Upstream>,
    log: Own,
    /// Of each line's script.
    digests: [String; 2],
}

impl RedisWire {
    pub fn new(upstream: Arc<Upstream>) -> RedisWire {
        let digest = |line: Line| hex::encode(<sha1::Sha1 as sha1::Digest>::digest(line.script()));
        RedisWire { upstream, log: Own::default(), digests: [Line::Log, Line::Shared].map(digest) }
    }

    async fn send(&self, line: Line, opening: [&str; 2], calls: &[&Call]) -> Vec<Result<Vec<u8>>> {
        let mut request = Request::default();
        for Call { keys, args } in calls {
            let count = keys.len().to_string();
            let head = opening.into_iter().chain([&*count]).map(str::as_bytes);
            let words: Vec<_> = head.chain(keys.iter().chain(args).map(Vec::as_slice)).collect();
            request.add(self.upstream.slot(&keys[0]), words);
        }
        let via = if line == Line::Log { Via::Own(self.log.clone()) } else { Via::Shared };
        let response = self.upstream.route(via, Variant::default(), request).await;
        response.replies().map(|reply| reply.ok().map(|reply| reply.0.to_vec())).collect()
    }
}

#[async_trait]
impl Wire for RedisWire {
    fn is_sharded(&self) -> bool {
        self.upstream.is_cluster()
    }

    async fn run(&self, line: Line, calls: Vec<Call>) -> Vec<Result<Vec<u8>>> {
        let by_digest = ["EVALSHA", &self.digests[line as usize]];
        let mut replies = self.send(line, by_digest, &calls.iter().collect::<Vec<_>>()).await;
        let lacks_script =
            |reply: &Result<_>| reply.as_ref().is_err_and(|it| it.line().starts_with("NOSCRIPT"));
        let (places, again): (Vec<_>, Vec<_>) =
            replies.iter_mut().zip(&calls).filter(|(reply, _)| lacks_script(reply)).unzip();
        if !again.is_empty() {
            let second = self.send(line, ["EVAL", line.script()], &again).await;
            places.into_iter().zip(second).for_each(|(place, reply)| *place = reply);
        }
        replies
    }

    fn hang_up(&self) {
        self.log.hang_up();
    }

    async fn listen(&self, channel: &[u8], hear: &(dyn for<'m> Fn(&'m str) + Sync)) {
        let master = || self.upstream.master(self.upstream.slot(channel));
        let (node, mut is_waiting) = (master(), true);
        let mut subscriber = Subscriber::open(node.clone());
        subscriber.send(Request::of(None, [b"SUBSCRIBE", channel]));
        loop {
            match timeout(PING_PERIOD, poll_fn(|cx| subscriber.poll(cx))).await {
                Err(_) if is_waiting || !Arc::ptr_eq(&node, &master()) => return,
                Err(_) => {
                    subscriber.send(Request::default());
                    is_waiting = true;
                }
                Ok(Event::Done) => is_waiting = false,
                Ok(Event::Frame(frame)) => hear(Raw(&frame).item(2).text()),
                Ok(Event::Closed) => return,
            }
        }
    }
}
