//! The circuit breaker: while the database is down, what needs it fails at once.
//!
//! A timeout may be one slow route's, so a failure only prompts a probe, and the probe decides.
//! Probes are the half-open state: no client's request is staked on finding out.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::Cache;
use super::lane::within;
use crate::error::Error;

const PROBE_PERIOD: Duration = Duration::from_millis(100);
/// A route that keeps timing out must not bring a flood of probes.
const AFTER_GOOD_PROBE: Duration = Duration::from_millis(500);

pub const OPEN: Error = Error::fixed("DBERR the database cannot be reached, so nothing was sent");

#[derive(Default)]
pub struct Breaker {
    is_open: AtomicBool,
    suspicion: Notify,
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub(super) fn suspect(&self) {
        self.suspicion.notify_one();
    }
}

impl Cache {
    /// It grows whenever the database answers a load or a write.
    pub fn answers(&self) -> u64 {
        self.stats.total("db_reads") + self.stats.total("db_commits")
    }

    pub(super) async fn run_breaker(&self) {
        loop {
            self.breaker.suspicion.notified().await;
            let answers = self.answers();
            while let Err(fault) = within(Instant::now() + self.timeout, self.store.probe()).await
                && (self.breaker.is_open() || self.answers() == answers)
            {
                if !self.breaker.is_open.swap(true, Relaxed) {
                    self.stats.breaker_trips.increment(1);
                    tracing::warn!(cause = ?fault.detail, "the database is down; misses and writes fail at once");
                }
                sleep(PROBE_PERIOD).await;
            }
            if self.breaker.is_open.swap(false, Relaxed) {
                tracing::info!("the database is back");
            }
            sleep(AFTER_GOOD_PROBE).await;
        }
    }
}
