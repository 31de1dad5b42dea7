//! A database that does nothing by itself: each call waits until the test answers it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};

use crate::key::{Key, RouteId};
use crate::sql::{
    Commit, Fault, Listing, Locking, Pending, Session, SessionId, Staged, Store, TransactionId,
    Values,
};

pub enum Call {
    Read(Vec<Key>, oneshot::Sender<Result<Values, Fault>>),
    /// The key of each write.
    Stage(Vec<Key>, Locking, oneshot::Sender<Result<Staged, Fault>>),
    Commit(oneshot::Sender<Commit>),
    Rollback,
    HasEnded(oneshot::Sender<bool>),
}

#[derive(Clone)]
pub struct Puppet {
    pub calls: mpsc::UnboundedSender<Call>,
    /// To pings, which are answered by themselves.
    pub is_down: Arc<AtomicBool>,
    /// To new connections.
    pub is_full: Arc<AtomicBool>,
}

impl Puppet {
    async fn ask<T>(&self, call: impl FnOnce(oneshot::Sender<T>) -> Call) -> T {
        let (answer, answered) = oneshot::channel();
        _ = self.calls.send(call(answer));
        match answered.await {
            Ok(answer) => answer,
            Err(_) => std::future::pending().await,
        }
    }
}

#[async_trait]
impl Store for Puppet {
    async fn connect(&self) -> Result<Box<dyn Session>, Fault> {
        if self.is_full.load(SeqCst) { Err(Fault::timeout()) } else { Ok(Box::new(self.clone())) }
    }

    fn max_writers(&self) -> usize {
        usize::MAX
    }
}

#[async_trait]
impl Session for Puppet {
    fn id(&self) -> SessionId {
        SessionId(String::new())
    }

    async fn stop(&mut self, _: &SessionId) -> Result<(), Fault> {
        Ok(())
    }

    async fn ping(&mut self) -> Result<(), Fault> {
        if self.is_down.load(SeqCst) { Err(Fault::timeout()) } else { Ok(()) }
    }

    async fn read(&mut self, keys: &[&Key]) -> Result<Values, Fault> {
        self.ask(|answer| Call::Read(keys.iter().copied().cloned().collect(), answer)).await
    }

    async fn stage(&mut self, writes: &[Pending<'_>], locking: Locking) -> Result<Staged, Fault> {
        let keys = writes.iter().map(|write| write.steps[0].key.clone()).collect();
        self.ask(|answer| Call::Stage(keys, locking, answer)).await
    }

    async fn commit(&mut self) -> Commit {
        self.ask(Call::Commit).await
    }

    async fn rollback(&mut self) -> Result<(), Fault> {
        _ = self.calls.send(Call::Rollback);
        Ok(())
    }

    async fn has_ended(&mut self, _: &TransactionId) -> Result<bool, Fault> {
        Ok(self.ask(Call::HasEnded).await)
    }

    async fn outlast_writes(&mut self) -> Result<(), Fault> {
        unimplemented!("there is no fleet")
    }

    async fn database_identity(&mut self) -> Result<String, Fault> {
        unimplemented!("there is no fleet")
    }

    async fn count_keys(&mut self, _: RouteId, _: Listing) -> Result<usize, Fault> {
        unimplemented!("no route here has a filter")
    }

    async fn scan_keys(
        &mut self,
        _: RouteId,
        _: Listing,
        _: &mut (dyn FnMut(Option<Key>) + Send),
    ) -> Result<(), Fault> {
        unimplemented!("no route here has a filter")
    }

    async fn close(self: Box<Self>) {}
}
