//! A task that does one job at a time, on the connection that was used last.

use std::pin::pin;
use std::sync::Arc;

use tokio::time::{Instant, timeout, timeout_at};

use super::queue::{Job, WRITE_PATIENCE};
use super::{Cache, MAX_BATCH_STEPS, breaker};
use crate::sql::{Fault, FaultKind, Session, SessionId, Store};

/// Opened when it is first needed, and again after it is lost.
#[derive(Default)]
pub struct Lane(Option<Box<dyn Session>>);

impl Lane {
    pub async fn open(
        &mut self,
        store: &dyn Store,
        until: Instant,
    ) -> Result<&mut dyn Session, Fault> {
        let session = match self.0.take() {
            Some(session) => session,
            None => within(until, store.connect()).await?,
        };
        Ok(&mut **self.0.insert(session))
    }

    pub async fn close(&mut self) {
        if let Some(session) = self.0.take() {
            session.close().await;
        }
    }

    pub async fn ping(&mut self) -> Result<(), Fault> {
        self.0.as_mut().ok_or_else(Fault::timeout)?.ping().await
    }

    /// Closes the connection, which also rolls back what is open on it.
    pub fn discard(&mut self) -> Option<SessionId> {
        self.0.take().map(|session| session.id())
    }
}

/// After a timeout the connection is in an unknown state, and must be discarded.
pub async fn within<T>(
    until: Instant,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    timeout_at(until, work).await.unwrap_or_else(|_| Err(Fault::timeout()))
}

impl Cache {
    pub(super) async fn run_lane(self: Arc<Self>) {
        while let Some(job) = self.next_job().await {
            let mut lane = self.take_connection();
            match job {
                Job::Read(route, loads) => {
                    let keys = loads.len();
                    let pace = self.run_loads(&mut lane, route, loads).await;
                    self.put_back(lane);
                    self.queue.lock().finish_read(route, keys, pace);
                }
                Job::Write(mut runs) => {
                    self.run_writes(&mut lane, &mut runs).await;
                    self.put_back(lane);
                    if runs.len() > 1 {
                        self.let_clients_catch_up(runs.len()).await;
                    }
                    self.queue.lock().finish_write(runs);
                }
            }
        }
        _ = timeout(self.timeout, self.take_connection().close()).await;
    }

    /// The clients that were just answered often have their next writes on the way. A commit costs
    /// far more than reading those, so the next batch starts once no connection has more to bring.
    async fn let_clients_catch_up(&self, answered: usize) {
        let (expected, mut last) = (self.queue.lock().queued_steps() + answered, None);
        while last < Some(expected.min(MAX_BATCH_STEPS)) {
            tokio::task::yield_now().await;
            let queued = Some(self.queue.lock().queued_steps());
            if std::mem::replace(&mut last, queued) == queued {
                return;
            }
        }
    }

    pub(super) fn take_connection(&self) -> Lane {
        Lane(self.idle.lock().pop())
    }

    pub(super) fn put_back(&self, lane: Lane) {
        let mut idle = self.idle.lock();
        let has_room = idle.len() < self.connections;
        idle.extend(lane.0.filter(|_| has_room));
    }

    /// The lane's connection, unless the breaker is open.
    pub(super) async fn session<'l>(
        &self,
        lane: &'l mut Lane,
        until: Instant,
    ) -> Result<&'l mut dyn Session, Fault> {
        if self.breaker.is_open() {
            return Err(Fault { kind: FaultKind::Statement, ..Fault::refused(breaker::OPEN) });
        }
        lane.open(&*self.store, until).await
    }

    /// The server goes on with a statement that we have given up on, and holds its locks.
    pub(super) fn abandon(&self, lane: &mut Lane, fault: &Fault) {
        if let Some(session) = lane.discard().filter(|_| fault.kind == FaultKind::Timeout) {
            self.doubts.add_abandoned(session);
        }
    }

    /// Gives up the connections that `fault` leaves unfit. Returns whether the lane's is among them.
    pub(super) fn drop_unfit(&self, lane: &mut Lane, fault: &Fault) -> bool {
        if fault.ends_connection() {
            self.abandon(lane, fault);
        } else if fault.outdates_connections {
            lane.discard();
            self.idle.lock().clear();
        }
        fault.ends_connection() || fault.outdates_connections
    }

    async fn next_job(&self) -> Option<Job> {
        loop {
            let mut woken = pin!(self.work.notified());
            let is_timed = {
                let mut queue = self.queue.lock();
                if let Some(job) = queue.take() {
                    if queue.has_more() {
                        self.wake_lane();
                    }
                    return Some(job);
                }
                if queue.is_closed {
                    return None;
                }
                woken.as_mut().enable();
                let is_timed = queue.needs_timer();
                queue.is_timed |= is_timed;
                is_timed
            };
            if is_timed {
                _ = timeout(WRITE_PATIENCE, woken).await;
                self.queue.lock().is_timed = false;
            } else {
                woken.await;
            }
        }
    }

    pub(super) fn wake_lane(&self) {
        self.work.notify_one();
    }
}
