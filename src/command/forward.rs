//! Passing commands through to the upstream Redis.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::Service;
use super::replies::{Blocks, Origin};
use super::session::{Halt, Outcome, Session, Turn};
use crate::error::{Error, Result};
use crate::key::KeyText;
use crate::resp::{Args, Out};
use crate::upstream::{Request, Response, Spec, Upstream, Variant, Via};

/// A shared connection is read whether or not the client reads, so a client may have only so many
/// bytes of replies on their way. Each is expected to be like its recent ones, and at least this.
const READ_REPLY_BYTES: usize = 32 << 10;
const WRITE_REPLY_BYTES: usize = 4 << 10;

/// Consecutive commands, which travel together and share one reply slot.
#[derive(Default)]
pub struct Batch {
    request: Request,
    origin: Option<Origin>,
    writes: bool,
    /// Keys that are no longer tracked for the client, because it is writing them under NOLOOP.
    pub untracked: Vec<KeyText>,
}

impl Session {
    pub(super) fn variant(&self) -> Variant {
        Variant { db: self.db, protocol: self.replies.protocol() }
    }

    #[inline]
    pub(super) fn close_batch(&mut self, service: &Service) {
        if let Some(upstream) = service.upstream.as_ref().filter(|_| !self.batch.request.is_empty())
        {
            self.send_batch(upstream);
        }
    }

    fn send_batch(&mut self, upstream: &Arc<Upstream>) {
        let (Batch { request, origin, writes, untracked }, client) =
            (std::mem::take(&mut self.batch), self.client.clone());
        let untracked = (!untracked.is_empty()).then(|| (self.service.clone(), untracked));
        let reply = upstream.route(Via::Shared, self.variant(), request).map(|response| {
            move |out: &mut Out| {
                if let Some((service, keys)) = untracked
                    && response.replies().any(|reply| reply.ok().is_err())
                {
                    keys.iter().for_each(|key| service.cache.tracking.tell(client.id, key));
                }
                client.note_reply_bytes(
                    response.replies().map(|reply| reply.0.len()).max().unwrap_or_default(),
                );
                out.adopt(response.bytes);
            }
        });
        self.replies.defer(
            if writes { Blocks::RemoteWrite } else { Blocks::RemoteRead },
            origin,
            Box::pin(reply),
        );
    }
}

impl<'a> Turn<'a> {
    /// The upstream, provided that it has the database.
    pub fn upstream_for(&self, db: usize) -> Result<&'a Arc<Upstream>> {
        let upstream = self.service.upstream.as_ref().filter(|upstream| db < upstream.databases);
        upstream.ok_or_else(|| {
            Error::request(format_args!("the Redis behind Forebay has no database {db}"))
        })
    }

    #[inline]
    pub fn close_batch(&mut self) {
        self.session.close_batch(self.service);
    }

    /// A cluster may ask for a command on several keys again later, and nothing may pass it.
    pub fn close_cluster_batch(&mut self) {
        if self.service.upstream.as_ref().is_some_and(|upstream| upstream.is_cluster()) {
            self.close_batch();
        }
    }

    #[inline]
    pub fn forward(&mut self, args: Args, slot: Option<u16>, writes: bool) -> Outcome {
        let (upstream, now) = (self.upstream_for(self.session.db)?, self.now);
        let Session { replies, batch, client, .. } = &mut *self.session;
        let remote = replies.pending(Blocks::RemoteRead) + replies.pending(Blocks::RemoteWrite);
        let passable = if upstream.is_cluster() { 0 } else { remote }
            + if writes { 0 } else { replies.pending(Blocks::Read) };
        if replies.pending_count() > passable {
            return Err(Halt::Wait);
        }
        batch.origin.get_or_insert_with(|| Origin::new(args, now));
        batch.writes |= writes;
        let before = batch.request.size();
        batch.request.add(slot.or(upstream.is_cluster().then_some(0)), args.from(0));
        replies.expect(batch.request.size() - before);
        replies.expect(client.reply_bytes().max(if writes {
            WRITE_REPLY_BYTES
        } else {
            READ_REPLY_BYTES
        }));
        Ok(())
    }

    pub fn run_foreign(&mut self, spec: &Spec, args: Args, slot: Option<u16>) -> Outcome {
        if spec.name.ends_with("subscribe") {
            return self.change_subscriptions(args, slot);
        }
        let confined = self.service.scripts.confine(self.user(), spec, args)?;
        let args = confined.as_ref().map_or(args, |it| it.view());
        let upstream = self.upstream_for(self.session.db)?;
        if spec.blocks(args) || spec.is_administrative {
            return self.park(Request::of(slot, args.from(0)));
        }
        if spec.is_broadcast && slot.is_none() && upstream.is_cluster() {
            return self.broadcast(upstream, args);
        }
        self.forward(args, slot, !spec.only_reads)?;
        if upstream.is_cluster() && spec.key_positions(args, false).len() > 1 {
            self.close_batch();
        }
        Ok(())
    }

    /// Runs `request` on the client's own connection, for as long as it takes, and gives its last reply.
    pub fn park(&mut self, mut request: Request) -> Outcome {
        self.wait_until_idle()?;
        request.is_blocking = true;
        let via = Via::Own(self.session.parking.clone());
        let response =
            self.upstream_for(self.session.db)?.route(via, self.session.variant(), request);
        let reply = response.map(|response| move |out: &mut Out| out.raw(response.last().0));
        self.session.replies.defer(Blocks::Parked, None, Box::pin(reply));
        Ok(())
    }

    /// The reply is the first error, or else the least: a script exists only if it does everywhere.
    fn broadcast(&mut self, upstream: &Upstream, args: Args) -> Outcome {
        self.wait_until_idle()?;
        let (masters, variant) = (upstream.masters(), self.session.variant());
        let sent = masters
            .iter()
            .map(|node| node.send(&Via::Shared, variant, Request::of(None, args.from(0))));
        let is_exists = args.is(1, "exists");
        self.defer(
            Blocks::Everything,
            args,
            join_all(sent).map(Ok),
            move |responses: Vec<Response>, out| {
                let replies: Vec<_> =
                    responses.iter().map(|it| it.last().ok()).collect::<Result<_>>()?;
                if !is_exists {
                    out.raw(replies[0].0);
                    return Ok(());
                }
                let mut flags: Vec<_> = replies[0].items().map(|it| it.integer()).collect();
                replies.iter().for_each(|reply| {
                    flags.iter_mut().zip(reply.items()).for_each(|(flag, it)| *flag &= it.integer())
                });
                out.array(flags.len());
                flags.into_iter().for_each(|flag| out.integer(flag));
                Ok(())
            },
        );
        Ok(())
    }
}
