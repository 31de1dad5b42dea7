//! Telling Forebay's own commits from others' when the feed brings them back. A write has fenced
//! exactly what it changed, and its echo may have too little to say to evict less than whole routes.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, timeout};

use super::link::{Link, texts};
use super::{Fault, TransactionId};

/// A transaction that is forgotten only has its echo applied.
const MAX_TRANSACTIONS: usize = 100_000;
/// Far less than it takes for a 32-bit id to come round again.
const MEMORY: Duration = Duration::from_secs(30);
/// After a commit, another program's lock must not hold up the reply.
const EXPLAINING: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Echoes {
    /// A write's fences cover all that it changes: it fires no trigger, and the schema is as planned.
    are_redundant: AtomicBool,
    /// PostgreSQL's ids.
    transactions: Mutex<HashMap<u32, Instant>>,
    /// SQLite's, while the feed runs.
    pub watcher: Arc<tokio::sync::Mutex<Option<Watcher>>>,
}

/// A SQLite connection that only looks. Its `data_version` moves when any other one commits.
pub struct Watcher {
    pub link: Box<dyn Link>,
    version: String,
    /// By a commit that is not known to be our own.
    pub has_changed: bool,
}

/// An open SQLite transaction of our own. If it is dropped, its commit counts as another's.
pub(super) struct Alibi {
    watcher: OwnedMutexGuard<Option<Watcher>>,
    /// The writing connection's, which its own commit does not move.
    version: String,
}

async fn data_version(link: &mut dyn Link) -> Result<String, Fault> {
    Ok(texts::<1>(link, "PRAGMA data_version", &[]).await?.concat().concat())
}

impl Watcher {
    pub async fn new(mut link: Box<dyn Link>) -> Result<Watcher, Fault> {
        Ok(Watcher { version: data_version(&mut *link).await?, link, has_changed: false })
    }

    pub async fn look(&mut self) -> Result<(), Fault> {
        let version = data_version(&mut *self.link).await?;
        self.has_changed |= version != self.version;
        self.version = version;
        Ok(())
    }
}

impl Echoes {
    pub fn are_redundant(&self) -> bool {
        self.are_redundant.load(SeqCst)
    }

    /// Also forgets all transactions, whose ids may mean others after a failover.
    pub fn reset(&self, are_redundant: bool) {
        self.are_redundant.store(are_redundant, SeqCst);
        self.transactions.lock().clear();
    }

    pub fn expect(&self, transaction: &TransactionId) {
        if let Some(id) = transaction.0.parse::<u64>().ok().filter(|_| self.are_redundant()) {
            let mut transactions = self.transactions.lock();
            if transactions.len() < MAX_TRANSACTIONS {
                transactions.insert(id as u32, Instant::now());
            }
        }
    }

    pub fn is_own(&self, id: u32) -> bool {
        self.transactions.lock().remove(&id).is_some_and(|began| began.elapsed() < MEMORY)
    }

    /// A transaction that changed no published row has no echo.
    pub fn forget_old(&self) {
        self.transactions.lock().retain(|_, began| began.elapsed() < MEMORY);
    }

    /// Call when `writer` has the write lock and has written nothing: no commit can come between.
    pub(super) async fn open_alibi(&self, writer: &mut dyn Link) -> Option<Alibi> {
        if !self.are_redundant() {
            return None;
        }
        let mut watcher = self.watcher.clone().lock_owned().await;
        watcher.as_mut()?.look().await.ok()?;
        Some(Alibi { watcher, version: data_version(writer).await.ok()? })
    }
}

impl Alibi {
    /// Call after the commit. The watcher looks first; if the writer has seen no other commit by
    /// the time that it looks too, what the watcher saw was ours alone.
    pub async fn close(mut self, writer: &mut dyn Link) {
        let explain = async {
            let watcher = self.watcher.as_mut()?;
            let version = data_version(&mut *watcher.link).await.ok()?;
            (data_version(writer).await.ok()? == self.version).then(|| watcher.version = version)
        };
        _ = timeout(EXPLAINING, explain).await;
    }
}
