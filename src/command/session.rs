//! One connection's state, and the loop that runs its commands.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use smallvec::SmallVec;

use super::replies::{Blocks, Replies};
use super::table::{self, Command, Run};
use super::{Client, Service};
use crate::cache::Write;
use crate::clock::Moment;
use crate::error::Error;
use crate::fence::Load;
use crate::key::{ByIdentity, Identity};
use crate::local::Reader;
use crate::resp::{Args, Inbox, Out};
use crate::route::Routed;

/// Commands whose keys are looked up together, so that their cache misses overlap.
const GROUP: usize = 32;
/// Replies leave in pieces of about this size, while they are still in the processor's cache.
const FLUSH_BYTES: usize = 64 << 10;
const UNAUTHENTICATED_REQUEST_BYTES: usize = 16 << 10;

pub struct Session {
    service: Arc<Service>,
    pub client: Arc<Client>,
    pub replies: Replies,
    pub(super) db: usize,
    pub(super) is_authenticated: bool,
    /// No further command is run.
    pub(super) is_finished: bool,
    /// Routed writes that are not submitted yet, because more may follow.
    pub(super) run: Vec<Arc<Write>>,
    /// The loads that pending reads wait for.
    pub(super) reading: HashMap<Identity, SmallVec<[Arc<Load>; 1]>, ByIdentity>,
    /// How many were left when it was last pruned.
    loads_kept: usize,
}

/// Why [`Session::run`] stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    NeedsInput,
    /// There are replies to send, and then more to run.
    Paused,
    /// The next command must wait for a reply to resolve or to be sent.
    Blocked,
    Finished,
}

/// What a handler works with, for one group of commands.
pub(super) struct Turn<'a> {
    pub service: &'a Service,
    pub session: &'a mut Session,
    pub reader: &'a Reader<'a>,
    /// Read after the commands arrived, once for them all.
    pub now: Moment,
    /// Counted here, so that a hit touches no shared counter.
    pub value_hits: u64,
    pub null_hits: u64,
}

/// Why a handler gave no reply.
pub(super) enum Halt {
    Error(Error),
    /// Nothing was done; run the command again later.
    Wait,
}

pub(super) type Outcome = Result<(), Halt>;

impl From<Error> for Halt {
    fn from(error: Error) -> Halt {
        Halt::Error(error)
    }
}

impl Session {
    pub fn new(service: Arc<Service>, client: Arc<Client>) -> Session {
        Session {
            is_authenticated: service.password.is_none(),
            service,
            client,
            replies: Replies::default(),
            db: 0,
            is_finished: false,
            run: Vec::new(),
            reading: HashMap::default(),
            loads_kept: 0,
        }
    }

    pub fn request_limit(&self) -> usize {
        let limit = self.service.limits.request;
        if self.is_authenticated { limit } else { limit.min(UNAUTHENTICATED_REQUEST_BYTES) }
    }

    /// Moves finished replies to the wire, and says whether there were any.
    pub fn resolve(&mut self, cx: &mut std::task::Context) -> bool {
        let has_resolved = self.replies.resolve(cx);
        // A remembered load keeps its value alive.
        if has_resolved && (self.replies.is_idle() || self.reading.len() > 2 * self.loads_kept) {
            self.reading.retain(|_, loads| {
                loads.retain(|load| load.answered().is_none());
                !loads.is_empty()
            });
            self.reading.shrink_to(GROUP);
            self.loads_kept = self.reading.len();
        }
        has_resolved
    }

    /// Runs the commands in `inbox` that can be run now. `service` is the session's own: it is
    /// passed in so that this needs no shared reference count.
    pub fn run(&mut self, service: &Service, inbox: &mut Inbox) -> Progress {
        let pause_at = self.replies.unsent().len() + FLUSH_BYTES;
        let progress = loop {
            // AUTH lifts the limit for the command right behind it.
            let wanted = if self.is_authenticated { GROUP } else { 1 };
            match inbox.frame(wanted, self.request_limit()) {
                _ if self.is_finished => break Progress::Finished,
                Ok(0) => break Progress::NeedsInput,
                Ok(_) if self.replies.unsent().len() >= pause_at => break Progress::Paused,
                Ok(ready) => {
                    let done = self.run_group(service, inbox, ready);
                    inbox.consume(done);
                    if done == 0 {
                        break Progress::Blocked;
                    }
                }
                Err(fault) => {
                    self.replies.out().error(&fault);
                    self.is_finished = true;
                }
            }
        };
        if !self.run.is_empty() {
            service.cache.submit(&self.run);
            self.run.clear();
        }
        progress
    }

    /// Returns how many commands it ran.
    fn run_group(&mut self, service: &Service, inbox: &Inbox, ready: usize) -> usize {
        let (cache, db) = (&*service.cache, self.db);
        let reader = cache.fences.tier().reader();
        let (mut commands, mut keys, mut size) = ([None; GROUP], [Routed::Plain; GROUP], 0);
        while size < ready.min(GROUP) {
            let args = inbox.command(size);
            let command = table::find(args);
            let key = command.and_then(|command| command.first_key(args));
            commands[size] = command;
            size += 1;
            // A command with no key may change the database, or who the client is.
            let Some(key) = key else { break };
            keys[size - 1] = cache.router.locate(db, key);
            keys[size - 1].identity().inspect(|&it| reader.prefetch_bucket(it));
        }
        keys[..size].iter().filter_map(Routed::identity).for_each(|it| reader.prefetch_entry(it));

        let now = cache.clock.now();
        let mut turn =
            Turn { service, session: self, reader: &reader, now, value_hits: 0, null_hits: 0 };
        let mut done = 0;
        while done < size && !turn.session.replies.is_full() {
            match turn.dispatch(commands[done], inbox.command(done), keys[done]) {
                Ok(()) => {}
                Err(Halt::Error(error)) => turn.out().error(&error),
                Err(Halt::Wait) => break,
            }
            done += 1;
        }
        turn.publish_hits();
        service.stats.commands.increment(done as u64);
        done
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.service.clients.remove(self.client.id);
    }
}

impl Turn<'_> {
    #[inline]
    pub fn out(&mut self) -> &mut Out {
        self.session.replies.out()
    }

    /// `first` is where the command's first key lives.
    #[inline(always)]
    fn dispatch(
        &mut self,
        command: Option<&'static Command>,
        args: Args,
        first: Routed,
    ) -> Outcome {
        let Some(command) = command else { return self.refuse_unknown(args) };
        command.check_arity(args)?;
        if !self.session.is_authenticated && !command.is_open_to_all {
            return Err(Error::fixed("NOAUTH Authentication required.").into());
        }
        match command.run {
            Run::Read(view) => self.read(command, view, args, first),
            Run::Write(writing) => self.write(command, writing, args, first),
            Run::Server(handler) => {
                self.wait_until_idle()?;
                handler(self, args)
            }
        }
    }

    #[cold]
    fn refuse_unknown(&mut self, args: Args) -> Outcome {
        // A web page can make a browser send such lines, with commands in the body.
        if args.is(0, "post") || args.is(0, "host:") {
            tracing::warn!(client = %self.session.client.peer, "closed a connection that spoke HTTP");
            self.session.is_finished = true;
            return Ok(());
        }
        Err(table::unknown_command(args).into())
    }

    pub fn wait_until_idle(&self) -> Outcome {
        if self.session.replies.is_idle() { Ok(()) } else { Err(Halt::Wait) }
    }

    /// Defers a reply that `finish` writes once `work` is done.
    pub fn defer<T>(
        &mut self,
        blocks: Blocks,
        expected_bytes: usize,
        work: impl Future<Output = crate::error::Result<T>> + Send + 'static,
        finish: impl FnOnce(T, &mut Out) -> crate::error::Result<()> + Send + 'static,
    ) {
        let reply = work.map(|done| {
            |out: &mut Out| {
                if let Err(error) = done.and_then(|done| finish(done, out)) {
                    out.error(&error);
                }
            }
        });
        self.session.replies.defer(blocks, expected_bytes, Box::pin(reply));
    }

    pub fn publish_hits(&mut self) {
        let stats = &self.service.stats;
        for (counter, hits) in
            [(&stats.local_hits, &mut self.value_hits), (&stats.null_hits, &mut self.null_hits)]
        {
            if *hits > 0 {
                counter.increment(std::mem::take(hits));
            }
        }
    }
}
