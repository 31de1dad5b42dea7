//! A connection's part in CLIENT TRACKING: which of its reads count, and sending what it is told.

use super::dispatch::Verb;
use super::session::{Session, Turn};
use super::subscriptions::INVALIDATIONS;
use super::table::{Command, Run};
use crate::clock::Moment;
use crate::key::{Key, KeyText, Place};
use crate::resp::{Args, Out, Protocol};
use crate::route::Routed;
use crate::tracking::{ClientId, Notice};

#[derive(Clone, Default)]
pub struct Mode {
    pub redirect: Option<ClientId>,
    /// BCAST has at least the empty one.
    pub prefixes: Vec<KeyText>,
    /// What CLIENT CACHING may say: yes under OPTIN, no under OPTOUT.
    pub choice: Option<bool>,
    /// It has said so, for the next command or transaction.
    pub has_chosen: bool,
    pub skips_own: bool,
}

impl Mode {
    fn counts_reads(&self) -> bool {
        self.choice.is_none_or(|choice| choice == self.has_chosen)
    }
}

impl Session {
    #[inline]
    pub(super) fn author(&self) -> Option<ClientId> {
        self.tracking.as_ref().filter(|mode| mode.skips_own).map(|_| self.client.id)
    }

    /// A transaction's reads are noted before any of its commands runs.
    pub(super) fn foresee_caching_choice(&mut self, args: Args) {
        if let Some(mode) = self.tracking.as_mut().filter(|mode| mode.choice == Some(true)) {
            mode.has_chosen |= args.is(0, "client") && args.is(1, "caching");
        }
    }

    pub(super) fn end_caching_choice(&mut self) {
        if let Some(mode) = self.tracking.as_mut().filter(|_| self.queue.is_none()) {
            mode.has_chosen = false;
        }
    }

    pub(super) fn stop_tracking(&mut self) {
        if self.tracking.take().is_some() {
            self.service.cache.tracking.set_tracker(self.client.id, None);
            self.client.profile.lock().is_tracking = false;
        }
    }

    /// Notices go behind the replies that are owed, since those may hold the old value. Returns
    /// whether there were any.
    #[inline]
    pub(super) fn deliver_notices(&mut self) -> bool {
        if !self.client.mailbox.has_mail() || self.compound.is_some() || self.replies.is_full() {
            return false;
        }
        let (notices, is_subscribed) = (self.client.mailbox.take(), self.is_subscribed());
        let out =
            if self.is_parked() { self.replies.push_lane() } else { Some(self.replies.out()) };
        if let Some(out) = out.filter(|out| out.protocol == Protocol::Resp3 || is_subscribed) {
            notices.iter().for_each(|notice| write_notice(notice, out));
        }
        true
    }
}

fn write_notice(notice: &Notice, out: &mut Out) {
    let head: &[&str] = match (notice, out.protocol) {
        (Notice::RedirectBroken(_), Protocol::Resp2) => return,
        (Notice::RedirectBroken(_), _) => &["tracking-redir-broken"],
        (_, Protocol::Resp2) => &["message", INVALIDATIONS],
        _ => &["invalidate"],
    };
    out.push(head.len() + 1);
    head.iter().for_each(|word| out.bulk(word));
    match notice {
        Notice::Key(key) => {
            out.array(1);
            out.bulk(key);
        }
        Notice::Everything => out.nil(),
        Notice::RedirectBroken(id) => out.count(*id as usize),
    }
}

impl Turn<'_> {
    /// Notes what a command that is about to run means for caches that others keep.
    /// `is_forwarded`: it goes to the upstream in the current batch.
    pub fn observe(&mut self, verb: Verb, args: Args, db: usize, is_forwarded: bool) {
        let cache = &*self.service.cache;
        if !cache.asides.is_empty() && matches!(verb.name(), "del" | "unlink") {
            args.from(1).for_each(|key| cache.asides.delete_again(db, key));
        }
        let Some(mode) = self.session.tracking.as_ref().filter(|_| verb.name() != "watch") else {
            return;
        };
        let is_script = ["eval", "fcall"].iter().any(|name| verb.name().starts_with(name));
        let reads = mode.counts_reads() && (is_script || !verb.may_write());
        let (client, is_broadcast) = (self.session.client.id, !mode.prefixes.is_empty());
        for at in verb.key_positions(args) {
            let key = &args[at];
            match cache.router.locate(db, key) {
                // Under BCAST too: only a read tells its spelling, and when it expires.
                Routed::At(place) if reads => {
                    cache.tracking.read_routed(client, place, key, self.good_until(place, key));
                }
                Routed::Plain => {
                    if verb.may_write() && self.service.upstream.is_some() {
                        self.writes_upstream(verb, args, at, is_forwarded);
                    }
                    if reads && !is_broadcast {
                        cache.tracking.read_plain(client, key);
                    }
                }
                _ => {}
            }
        }
    }

    /// When the value that a read is about to get expires, at the earliest.
    fn good_until(&self, place: Place, key: &[u8]) -> Moment {
        let cache = &self.service.cache;
        let route = cache.router.route(place.route);
        match cache.fences.find(self.reader, place, key, self.now) {
            Some(entry) => entry.stamp().deadline,
            None if route.shape.expires.is_some() => self.now,
            None if cache.stale(&Key { place, text: key.into() }, self.now).is_some() => self.now,
            None => route.lifetime.deadline(self.now, true),
        }
    }

    /// The upstream reports a change a moment after its reply, and does not say who made it.
    fn writes_upstream(&mut self, verb: Verb, args: Args, at: usize, is_forwarded: bool) {
        let (tracking, client, key) =
            (&self.service.cache.tracking, self.session.client.id, &args[at]);
        if !tracking.forget_plain(client, key) {
            return;
        }
        // After a write that changes nothing, the client would keep a key that nobody tracks.
        let always_changes = match verb {
            Verb::Own(Command { run: Run::Write(writing), .. }) if args.count() > at + 1 => {
                (writing.op)(args, at, self.now).is_ok_and(|op| op.always_changes())
            }
            Verb::Own(command) => matches!(command.name, "incr" | "decr"),
            Verb::Foreign(_) => false,
        };
        if is_forwarded && always_changes && self.session.author().is_some() {
            self.session.batch.untracked.push(key.into());
        } else {
            tracking.tell(client, key);
        }
    }
}
