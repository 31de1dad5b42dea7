//! Reads and writes on routes that write behind.
//!
//! The cache holds the database's row with the queued writes over it. The rules:
//!
//! 1. A write is stored in the queue, then evicts its key everywhere, and only then replies.
//! 2. A load looks at the queue before it asks the database, so a flush between the two hides nothing.
//! 3. A write that depends on a value takes it after a look at the queue, and is stored only if the
//!    key has been neither written nor flushed since that look.
//! 4. A flush is an ordinary fenced write. It commits only if its permit still holds once its
//!    statements have run, and whoever takes a permit over first outlasts the open transactions.

mod draft;
mod read;
mod write;

use std::sync::Arc;
use std::time::Duration;

use super::Cache;
use super::rounds::{Line, keep_running};
use crate::clock::Moment;
use crate::fence::Load;
use crate::key::Key;

/// Of one call to Redis, but for a single larger write.
const MAX_ROUND_KEYS: usize = 256;
/// For a full queue to drain, or another spelling of a key to be flushed.
const POLL_PERIOD: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Lines {
    loads: Line<Arc<Load>>,
    runs: Line<write::Run>,
}

impl Cache {
    pub(super) async fn run_behind(&self) {
        let Some(backlog) = self.backlog.as_deref() else { return std::future::pending().await };
        let reads = keep_running(|| self.read_round(backlog));
        tokio::join!(reads, keep_running(|| self.write_round(backlog)));
    }

    /// The row as the database has it, expired or not. Nobody shares it, and it is not stored.
    fn load_privately(&self, key: &Key, deadline: Moment) -> Arc<Load> {
        let load = Arc::new(Load::private(key.clone(), deadline));
        self.queue_load(&load);
        load
    }
}
