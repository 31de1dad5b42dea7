//! Pub/sub. Messages take their own lane: they go out between replies, not behind pending ones.

use std::task::{Context, Poll};

use super::access::User;
use super::session::{Outcome, Session, Turn};
use crate::error::{Error, Result};
use crate::resp::{Args, Out, Protocol, Raw};
use crate::upstream::{Event, Request, Subscriber, Upstream};

/// Where a RESP2 client gets the invalidations that another redirects to it.
pub const INVALIDATIONS: &str = "__redis__:invalidate";

pub struct Subscriptions {
    subscriber: Subscriber,
    /// A command's confirmations are still coming, and no other command may run.
    pub is_changing: bool,
    /// Channels and patterns; shard channels.
    counts: [i64; 2],
}

impl Turn<'_> {
    pub fn change_subscriptions(&mut self, args: Args, slot: Option<u16>) -> Outcome {
        self.wait_until_idle()?;
        let upstream = self.upstream_for(0)?;
        let open = || Subscriptions {
            subscriber: Subscriber::open(upstream.master(slot)),
            is_changing: false,
            counts: [0; 2],
        };
        let subscriptions = self.session.subscriptions.get_or_insert_with(open);
        subscriptions.subscriber.send(Request::of(None, args.from(0)));
        (subscriptions.is_changing, self.is_ordinary) = (true, false);
        Ok(())
    }

    /// Whether it is the one kind of (un)subscribing that needs no upstream.
    pub fn is_about_invalidations(&self, args: Args) -> bool {
        let names_it = args.count() == 2 && &args[1] == INVALIDATIONS.as_bytes();
        let is_leaving = names_it || args.count() == 1 && self.session.hears_invalidations;
        (args.is(0, "subscribe") && names_it || args.is(0, "unsubscribe") && is_leaving)
            && self.service.upstream.is_none()
            && self.session.user.is_some()
    }

    pub fn change_own_subscription(&mut self, args: Args) -> Outcome {
        self.wait_until_idle()?;
        let joins = args.is(0, "subscribe");
        (self.session.hears_invalidations, self.is_ordinary) = (joins, false);
        let out = self.out();
        out.push(3);
        out.bulk(if joins { "subscribe" } else { "unsubscribe" });
        out.bulk(INVALIDATIONS);
        Ok(out.integer(joins.into()))
    }

    /// In RESP2 a reply could not be told from a message.
    pub fn is_in_subscribed_mode(&self) -> bool {
        self.session.is_subscribed() && self.session.replies.protocol() == Protocol::Resp2
    }

    pub fn check_subscribed_mode(&self, name: &str) -> Result<()> {
        if !self.is_in_subscribed_mode()
            || name.ends_with("subscribe")
            || matches!(name, "ping" | "quit" | "reset")
        {
            return Ok(());
        }
        Err(Error::request(format_args!(
            "Can't execute '{name}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context"
        )))
    }
}

impl Session {
    pub(super) fn is_subscribed(&self) -> bool {
        self.subscriptions.is_some() || self.hears_invalidations
    }

    /// Returns whether anything came.
    pub(super) fn relay_messages(&mut self, cx: &mut Context) -> bool {
        let mut has_relayed = false;
        while let Some(subscriptions) = &mut self.subscriptions
            && let Some(out) = self.replies.push_lane()
            && let Poll::Ready(event) = subscriptions.subscriber.poll(cx)
        {
            has_relayed = true;
            match event {
                Event::Frame(frame)
                    if self
                        .service
                        .upstream
                        .as_ref()
                        .is_some_and(|it| is_hidden(Raw(&frame), it, self.user.as_deref())) => {}
                Event::Frame(frame) => subscriptions.relay(Raw(&frame), out),
                Event::Done if subscriptions.counts == [0; 2] => self.subscriptions = None,
                Event::Done => subscriptions.is_changing = false,
                // Messages may have been missed. Closing is how a client learns to subscribe again.
                Event::Closed => {
                    if subscriptions.is_changing {
                        out.error(&Error::request("Redis cannot be reached"));
                    }
                    (self.subscriptions, self.is_finished) = (None, true);
                }
            }
        }
        has_relayed
    }
}

/// Whether it is a fleet's own message, or Redis's notice about a key that `user` may not see.
fn is_hidden(frame: Raw, upstream: &Upstream, user: Option<&User>) -> bool {
    let at = match frame.item(0).text() {
        "message" => 1,
        "pmessage" => 2,
        _ => return false,
    };
    let [channel, message] = [at, at + 1].map(|at| frame.item(at).bytes().unwrap_or_default());
    let subject = memchr::memmem::find(channel, b"__:").map(|at| &channel[at + 3..]);
    let key = subject
        .filter(|_| channel.starts_with(b"__keyspace@"))
        .or(channel.starts_with(b"__keyevent@").then_some(message));
    upstream.is_own(key.unwrap_or(channel))
        || key.is_some_and(|key| !user.is_some_and(|it| it.may_see(key)))
}

impl Subscriptions {
    fn relay(&mut self, frame: Raw, out: &mut Out) {
        let kind = frame.item(0).text();
        if kind.ends_with("subscribe") {
            self.counts[usize::from(matches!(kind, "ssubscribe" | "sunsubscribe"))] =
                frame.item(2).integer();
        }
        match frame.error_line() {
            Some(line) if line.starts_with(b"MOVED") => {
                out.error(&Error::request(
                    "one connection's shard channels must be on one node of the cluster",
                ));
            }
            None if out.protocol == Protocol::Resp2 => {
                out.array(frame.items().count());
                frame
                    .items()
                    .for_each(|item| if item.is_nil() { out.nil() } else { out.raw(item.0) });
            }
            _ => out.raw(frame.0),
        }
    }
}
