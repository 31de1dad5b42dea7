//! A write: stage, raise, commit, lower, and only then reply.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use metrics::histogram;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::attempt::Attempt;
use super::lane::{Lane, within};
use super::pending::{NOT_WRITTEN, UNKNOWN, Write};
use super::queue::Run;
use super::{Cache, breaker};
use crate::error::{Error, Result};
use crate::fence::Owner;
use crate::key::Key;
use crate::op::Answer;
use crate::sql::{Commit, Fault, FaultKind, Locking, Pending, Staged, Step};
use crate::stats::Event;

pub const MAX_BATCH_STEPS: usize = 256;
/// How long a reply waits for the keys of aside routes to go. They go in any case.
const ASIDE_WAIT: Duration = Duration::from_millis(50);

const MIXED: Error = Error::fixed(
    "ERR keys that are written behind cannot share a transaction with other routed keys",
);
const TAKEN_OVER: Error = Error::fixed("DBERR another proxy has taken this flush over");

enum Failure {
    /// A write's deadline passed before COMMIT, or its permit went; the others can go again.
    Late,
    /// Nothing in the batch is to blame.
    Fatal(Error),
    Fault(Fault),
}

impl Cache {
    fn is_behind(&self, key: &Key) -> bool {
        self.router.route(key.place.route).powers.is_behind
    }

    /// Whether a client's write is for the write-behind queue.
    fn goes_behind(&self, write: &Write) -> bool {
        write.permit.is_none() && write.steps.iter().any(|step| self.is_behind(&step.key))
    }

    /// Whether `write` can join a run. Behind, one spelling of a key waits for another's flush.
    pub fn may_follow(&self, run: &[Arc<Write>], write: &Write) -> bool {
        let goes_behind = self.goes_behind(write);
        let is_respelled = |earlier: &Step| {
            write.steps.iter().any(|it| it.key.place == earlier.key.place && it.key != earlier.key)
        };
        let mut earlier = run.iter().flat_map(|write| &write.steps);
        run.last().is_none_or(|last| self.goes_behind(last) == goes_behind)
            && !(goes_behind
                && earlier.any(|it| write.steps.len() > MAX_BATCH_STEPS || is_respelled(it)))
    }

    /// Queues a run: writes that take effect in this order.
    pub fn submit(&self, writes: &[Arc<Write>]) {
        let own =
            writes.iter().filter(|write| write.permit.is_none()).flat_map(|write| &write.steps);
        own.filter(|step| !step.op.only_looks())
            .for_each(|it| self.count(it.key.place.route, Event::Write, 1));
        if let Some(backlog) = self.backlog.as_ref().filter(|_| self.goes_behind(&writes[0])) {
            let (pure, mixed): (Vec<_>, Vec<_>) = writes
                .iter()
                .cloned()
                .partition(|it| it.steps.iter().all(|it| self.is_behind(&it.key)));
            mixed.iter().for_each(|write| write.reject(MIXED));
            return self.write_behind(backlog, &pure);
        }
        let steps = writes.iter().flat_map(|write| &write.steps);
        let runs_alone =
            steps.clone().any(|it| self.router.route(it.key.place.route).reads_unlocked(&it.op));
        let rows = steps.map(|step| step.key.place.identity).collect();
        let queued = match self.breaker.is_open() {
            true => Err(breaker::OPEN),
            false => self.queue.lock().push_run(writes, rows, runs_alone),
        };
        match queued {
            Ok(true) => self.wake_lane(),
            Ok(false) => {}
            Err(error) => {
                self.stats.db_rejects.increment(writes.len() as u64);
                writes.iter().for_each(|write| write.answer(Err(error.clone())));
            }
        }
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
            let is_late = |(_, write): &mut (_, Arc<Write>)| !write.is_waiting(now);
            attempt.writes.extract_if(.., is_late).for_each(|(_, it)| it.answer(Err(NOT_WRITTEN)));
            // While this waits for a lock, the clients that have their answers can go on.
            if attempt.locking == Locking::Wait && runs.len() > 1 {
                let is_answered = |run: &&mut Run| run.writes.iter().all(|it| it.is_answered());
                runs.iter_mut().filter(is_answered).for_each(|run| self.queue.lock().release(run));
                self.wake_lane();
            }
            let began = Instant::now();
            match self.transact(lane, &attempt).await {
                Ok(()) if attempt.writes.is_empty() => {}
                Ok(()) => {
                    self.stats.micros.add(1, began.elapsed().as_micros() as u64);
                    histogram!("forebay_commit_duration_seconds").record(began.elapsed());
                    histogram!("forebay_commit_batch_writes").record(attempt.writes.len() as f64);
                }
                Err(Failure::Late) => attempts.push_front(attempt),
                Err(Failure::Fatal(reply)) => attempt.fail(&reply),
                Err(Failure::Fault(fault)) => {
                    if let Some(hopeless) = attempt.reschedule(fault.kind, &mut attempts) {
                        let reply = self.report(&fault);
                        match fault.kind {
                            FaultKind::Timeout => hopeless.fail(&NOT_WRITTEN),
                            FaultKind::Data | FaultKind::Duplicate | FaultKind::Refused => {
                                hopeless.answer(vec![Err(reply)])
                            }
                            _ => hopeless.fail(&reply),
                        }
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
        if let Some(mut staged) = session.foresee(&writes, until) {
            let ending = self.commit(attempt, &mut staged, until, async |it| {
                session.commit_foreseen(&writes, it).await
            });
            match ending.await {
                Ok(true) => return Ok(()),
                // It may have locked nothing yet, so until its limit it could pass a later write.
                Ok(false) => {
                    lane.discard();
                    return Ok(sleep_until(until).await);
                }
                Err(Failure::Fault(_)) => {}
                Err(failure) => return Err(failure),
            }
        }
        let mut staged = match within(until, session.stage(&writes, attempt.locking)).await {
            Ok(staged) if staged.has_changes() => staged,
            Ok(unchanged) => {
                self.roll_back(lane, None).await;
                self.conclude(attempt, unchanged.answers);
                return Ok(());
            }
            Err(fault) => {
                self.roll_back(lane, Some(&fault)).await;
                return Err(Failure::Fault(fault));
            }
        };
        let ending =
            self.commit(attempt, &mut staged, until, async |_| session.commit().await).await;
        match ending {
            Ok(true) => {}
            Ok(false) => _ = lane.discard(),
            Err(_) => self.roll_back(lane, None).await,
        }
        ending.map(drop)
    }

    /// Sends what commits between raising and lowering, and answers the writes. Returns whether the
    /// outcome is known. After a failure nothing can take effect, so the fences are down.
    async fn commit(
        &self,
        attempt: &Attempt,
        staged: &mut Staged,
        until: Instant,
        send: impl AsyncFnOnce(&mut Staged) -> Commit,
    ) -> std::result::Result<bool, Failure> {
        let owner = self.fences.new_owner();
        let raise = self.fencing.raise(owner, &staged.transaction, &staged.affected, until);
        let (raised, permitted) = tokio::join!(biased; raise, self.check_permits(attempt, until));
        let failure = match raised.map_err(Failure::Fatal).and(permitted) {
            Err(failure) => failure,
            Ok(()) if !attempt.claim(self.clock.now()) => Failure::Late,
            Ok(()) => match timeout_at(until, send(staged))
                .await
                .unwrap_or_else(|_| Commit::Unknown(Fault::timeout()))
            {
                Commit::Committed => {
                    self.finish(attempt, owner).await;
                    self.conclude(attempt, std::mem::take(&mut staged.answers));
                    return Ok(true);
                }
                Commit::Unknown(fault) => {
                    self.give_up(attempt, owner, staged, &fault);
                    return Ok(false);
                }
                Commit::Aborted(fault) => Failure::Fault(fault),
            },
        };
        attempt.release();
        self.fencing.lower(owner);
        Err(failure)
    }

    /// A proxy that was paused must not put an old record over one that another has flushed since.
    async fn check_permits(
        &self,
        attempt: &Attempt,
        until: Instant,
    ) -> std::result::Result<(), Failure> {
        let flushes =
            attempt.writes.iter().filter_map(|(_, write)| Some((write, write.permit.as_ref()?)));
        let (writes, permits): (Vec<_>, Vec<_>) = flushes.unzip();
        let Some(backlog) = self.backlog.as_ref().filter(|_| !permits.is_empty()) else {
            return Ok(());
        };
        let held = timeout_at(until, backlog.hold(&permits)).await.unwrap_or(Err(NOT_WRITTEN));
        let mut outcome = Ok(());
        for (at, write) in writes.into_iter().enumerate() {
            if !held.as_ref().is_ok_and(|held| held.get(at) == Some(&true)) {
                write.answer(Err(held.clone().err().unwrap_or(TAKEN_OVER)));
                outcome = Err(Failure::Late);
            }
        }
        outcome
    }

    fn conclude(&self, attempt: &Attempt, answers: Vec<Result<Vec<Answer>>>) {
        let answered = attempt.writes.iter().zip(&answers);
        let steps =
            answered.flat_map(|((_, write), own)| write.steps.iter().zip(own.iter().flatten()));
        let mut sold_out: Vec<_> =
            steps.filter(|it| *it.1 == Answer::SOLD_OUT).map(|it| &it.0.key).collect();
        sold_out.dedup();
        sold_out.into_iter().for_each(|key| self.note_sold_out(key));
        attempt.answer(answers);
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
    fn give_up(&self, attempt: &Attempt, owner: Owner, staged: &mut Staged, fault: &Fault) {
        self.report(fault);
        self.doubts.add(owner, staged.transaction.clone());
        for ((_, write), answer) in attempt.writes.iter().zip(staged.answers.drain(..)) {
            answer.map_or_else(|refusal| write.reject(refusal), |_| write.answer(Err(UNKNOWN)));
        }
    }

    async fn roll_back(&self, lane: &mut Lane, after: Option<&Fault>) {
        if after.is_some_and(|fault| self.drop_unfit(lane, fault)) {
            return;
        }
        let until = Instant::now() + self.timeout;
        let rollback =
            async { within(until, lane.open(&*self.store, until).await?.rollback()).await };
        if rollback.await.is_err() {
            lane.discard();
        }
    }
}
