//! A write: stage, raise, commit, lower, and only then reply.
//!
//! Queued writes share a transaction. When it fails it has changed nothing, so it is cut in two and
//! each half is tried again, until the write that is to blame fails alone.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout_at};

use super::lane::{Lane, within};
use super::queue::Run;
use super::{Cache, breaker};
use crate::clock::Moment;
use crate::error::{Error, Result};
use crate::fence::Owner;
use crate::key::Key;
use crate::op::Answer;
use crate::sql::{Commit, Fault, FaultKind, Locking, Pending, Staged, Step};
use crate::tracking::ClientId;

pub const MAX_BATCH_STEPS: usize = 256;
const CONFLICT_RETRIES: u32 = 4;
/// How long a reply waits for the keys of aside routes to go. They go in any case.
const ASIDE_WAIT: Duration = Duration::from_millis(50);

const NOT_WRITTEN: Error =
    Error::fixed("DBERR the database did not answer within `timeout`; nothing was written");
const UNKNOWN: Error = Error::fixed(
    "DBERR the outcome of this write is unknown: the database did not confirm its commit",
);

const WAITING: u8 = 0;
const COMMITTING: u8 = 1;
const ABANDONED: u8 = 2;

/// Steps that take effect together or not at all.
pub struct Write {
    steps: Vec<Step>,
    /// Its client, if that asked not to hear of its own changes.
    author: Option<ClientId>,
    deadline: Moment,
    /// Settles the race between the client, which gives up, and the lane, which sends COMMIT.
    state: AtomicU8,
    outcome: SetOnce<Result<Vec<Answer>>>,
}

/// Writes that are tried as one transaction, each with the number of its run.
struct Attempt {
    writes: Vec<(usize, Arc<Write>)>,
    locking: Locking,
    retries: u32,
}

enum Failure {
    /// A write's deadline passed before COMMIT; the others can go again.
    Late,
    /// Nothing in the batch is to blame.
    Fatal(Error),
    Fault(Fault),
}

impl Write {
    pub fn new(steps: Vec<Step>, author: Option<ClientId>, deadline: Moment) -> Arc<Write> {
        Arc::new(Write {
            steps,
            author,
            deadline,
            state: AtomicU8::new(WAITING),
            outcome: SetOnce::new(),
        })
    }

    fn moves(&self, from: u8, to: u8) -> bool {
        self.state.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }

    fn answer(&self, outcome: Result<Vec<Answer>>) {
        _ = self.outcome.set(outcome);
    }
}

impl Cache {
    /// Queues writes that take effect in this order.
    pub fn submit(&self, writes: &[Arc<Write>]) {
        let steps = writes.iter().flat_map(|write| &write.steps);
        let runs_alone =
            steps.clone().any(|it| self.router.route(it.key.place.route).reads_unlocked(&it.op));
        let rows = steps.map(|step| step.key.place.identity).collect();
        let queued = match self.breaker.is_open() {
            true => Err(breaker::OPEN),
            false => self.queue.lock().push_run(writes, rows, runs_alone),
        };
        match queued {
            Ok(()) => self.wake_lane(),
            Err(error) => {
                self.stats.db_rejects.increment(writes.len() as u64);
                writes.iter().for_each(|write| write.answer(Err(error.clone())));
            }
        }
    }

    pub async fn written(&self, write: &Write) -> Result<Vec<Answer>> {
        if write.outcome.get().is_none() {
            _ = timeout_at(self.clock.instant(write.deadline), write.outcome.wait()).await;
        }
        let was_waiting = write.moves(WAITING, ABANDONED);
        write.outcome.get().cloned().unwrap_or(Err(if was_waiting { NOT_WRITTEN } else { UNKNOWN }))
    }

    pub(super) async fn run_writes(&self, lane: &mut Lane, runs: &mut [Run]) {
        let numbered = runs.iter().enumerate();
        let writes = numbered
            .flat_map(|(number, run)| run.writes.iter().map(move |it| (number, it.clone())));
        let locking = if runs.len() > 1 { Locking::NoWait } else { Locking::Wait };
        let mut attempts =
            VecDeque::from([Attempt { writes: writes.collect(), locking, retries: 0 }]);
        while let Some(mut attempt) = attempts.pop_front() {
            let now = self.clock.now();
            let is_late = |(_, it): &mut (_, Arc<Write>)| {
                it.deadline <= now || it.state.load(SeqCst) != WAITING
            };
            attempt.writes.extract_if(.., is_late).for_each(|(_, it)| it.answer(Err(NOT_WRITTEN)));
            // While this waits for a lock, the clients that have their answers can go on.
            if attempt.locking == Locking::Wait && runs.len() > 1 {
                let is_answered =
                    |run: &&mut Run| run.writes.iter().all(|it| it.outcome.initialized());
                runs.iter_mut().filter(is_answered).for_each(|run| self.queue.lock().release(run));
                self.wake_lane();
            }
            match self.transact(lane, &attempt).await {
                Ok(()) => {}
                Err(Failure::Late) => attempts.push_front(attempt),
                Err(Failure::Fatal(reply)) => attempt.fail(&reply),
                Err(Failure::Fault(fault)) => {
                    if let Some(hopeless) = attempt.reschedule(fault.kind, &mut attempts) {
                        let reply = self.report(&fault);
                        hopeless.fail(&if fault.kind == FaultKind::Timeout {
                            NOT_WRITTEN
                        } else {
                            reply
                        });
                    }
                }
            }
        }
    }

    async fn transact(
        &self,
        lane: &mut Lane,
        attempt: &Attempt,
    ) -> std::result::Result<(), Failure> {
        let Some(latest) = attempt.writes.iter().map(|(_, it)| it.deadline).max() else {
            return Ok(());
        };
        let until = self.clock.instant(latest);
        let session = self.session(lane, until).await;
        let session = session.map_err(|fault| Failure::Fatal(self.report(&fault)))?;
        let writes = attempt.writes.iter().map(|(run, it)| Pending { run: *run, steps: &it.steps });
        let writes: Vec<_> = writes.collect();
        let staged = match within(until, session.stage(&writes, attempt.locking)).await {
            Ok(staged) if staged.answers.iter().any(Result::is_ok) => staged,
            Ok(all_refused) => {
                self.roll_back(lane, None).await;
                attempt.answer(all_refused.answers);
                return Ok(());
            }
            Err(fault) => {
                self.roll_back(lane, Some(&fault)).await;
                return Err(Failure::Fault(fault));
            }
        };

        let owner = self.fences.new_owner();
        let raised = self.fencing.raise(owner, &staged.transaction, &staged.affected, until).await;
        let failure = match raised {
            Err(reply) => Failure::Fatal(reply),
            Ok(()) if !attempt.claim(self.clock.now()) => Failure::Late,
            Ok(()) => {
                let commit = timeout_at(until, session.commit()).await;
                match commit.unwrap_or_else(|_| Commit::Unknown(Fault::timeout())) {
                    Commit::Committed => {
                        self.finish(attempt, owner).await;
                        attempt.answer(staged.answers);
                        return Ok(());
                    }
                    Commit::Unknown(fault) => {
                        lane.discard();
                        self.give_up(attempt, owner, staged, &fault);
                        return Ok(());
                    }
                    Commit::Aborted(fault) => Failure::Fault(fault),
                }
            }
        };
        // No COMMIT can take effect now, so the fences may come down whatever ROLLBACK says.
        attempt.release();
        self.fencing.lower(owner);
        self.roll_back(lane, None).await;
        Err(failure)
    }

    async fn finish(&self, attempt: &Attempt, owner: Owner) {
        let scopes = self.fencing.lower(owner);
        let has_authors = attempt.writes.iter().any(|(_, write)| write.author.is_some());
        self.announce(&scopes, |key| has_authors.then(|| attempt.author_of(key)).flatten());
        self.stats.db_commits.increment(1);
        if scopes.iter().any(|scope| self.router.route(scope.route()).is_aside()) {
            let deadlines = attempt.writes.iter().map(|(_, it)| self.clock.instant(it.deadline));
            let until = deadlines.fold(Instant::now() + ASIDE_WAIT * 2, Instant::min) - ASIDE_WAIT;
            _ = timeout_at(until, self.asides.confirmed()).await;
        }
    }

    /// The COMMIT may still take effect, at any time. The fences stay up until it cannot.
    fn give_up(&self, attempt: &Attempt, owner: Owner, staged: Staged, fault: &Fault) {
        self.report(fault);
        self.doubts.add(owner, staged.transaction);
        attempt.answer(staged.answers.into_iter().map(|it| it.and(Err(UNKNOWN))).collect());
    }

    async fn roll_back(&self, lane: &mut Lane, after: Option<&Fault>) {
        if let Some(fault) = after.filter(|fault| fault.ends_connection()) {
            return self.abandon(lane, fault);
        }
        let until = Instant::now() + self.timeout;
        let rollback =
            async { within(until, lane.open(&*self.store, until).await?.rollback()).await };
        if rollback.await.is_err() {
            lane.discard();
        }
    }
}

impl Attempt {
    /// No COMMIT is sent for a write whose client has been, or is about to be, told that it failed.
    fn claim(&self, now: Moment) -> bool {
        self.writes
            .iter()
            .all(|(_, write)| now < write.deadline && write.moves(WAITING, COMMITTING))
    }

    /// Another client's write may affect `key` through any route, so it must be the only client.
    fn author_of(&self, key: &Key) -> Option<ClientId> {
        let writes = self.writes.iter().map(|(_, write)| write);
        let names_it = writes.clone().flat_map(|write| &write.steps).any(|step| step.key == *key);
        writes.map(|write| write.author).reduce(|a, b| a.filter(|_| a == b))?.filter(|_| names_it)
    }

    fn release(&self) {
        self.writes.iter().for_each(|(_, write)| _ = write.moves(COMMITTING, WAITING));
    }

    fn answer(&self, answers: Vec<Result<Vec<Answer>>>) {
        self.writes.iter().zip(answers).for_each(|((_, write), answer)| write.answer(answer));
    }

    fn fail(&self, reply: &Error) {
        self.writes.iter().for_each(|(_, write)| write.answer(Err(reply.clone())));
    }

    /// Queues what is still worth trying after a fault, or else hands the attempt back.
    fn reschedule(mut self, fault: FaultKind, attempts: &mut VecDeque<Attempt>) -> Option<Attempt> {
        let boundary = self.run_boundary();
        let retries = match fault {
            FaultKind::Conflict => CONFLICT_RETRIES,
            // The connection may have died while idle; the row may have been inserted meanwhile.
            FaultKind::Connection => 1,
            FaultKind::Duplicate if self.writes.len() == 1 => 1,
            _ => 0,
        };
        match (fault, boundary) {
            _ if self.retries < retries => {
                attempts.push_front(Attempt { retries: self.retries + 1, ..self })
            }
            (FaultKind::Timeout, _) => return Some(self),
            // This is all that is left of its run, so it can wait behind the other runs.
            (FaultKind::Locked, None) if self.locking == Locking::NoWait => {
                attempts.push_back(Attempt { locking: Locking::Wait, ..self });
            }
            _ if self.writes.len() == 1 => return Some(self),
            _ => {
                let second = self.writes.split_off(boundary.unwrap_or(self.writes.len() / 2));
                let locking = boundary.map_or(Locking::Wait, |_| self.locking);
                for writes in [second, self.writes] {
                    attempts.push_front(Attempt { writes, locking, retries: 0 });
                }
            }
        }
        None
    }

    /// The start of a run, as near the middle as there is one.
    fn run_boundary(&self) -> Option<usize> {
        let starts =
            (1..self.writes.len()).filter(|&at| self.writes[at - 1].0 != self.writes[at].0);
        starts.min_by_key(|at| at.abs_diff(self.writes.len() / 2))
    }
}
