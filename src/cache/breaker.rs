//! The circuit breaker: while the database is down, what needs it fails at once.
//!
//! A timeout may be one slow route's, so a failure only prompts a probe, and the probe decides.
//! Probes are the half-open state: no client's request is staked on finding out.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_ok;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::Cache;
use super::lane::within;
use crate::error::Error;
use crate::sql::Fault;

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

    /// On an idle connection as well as a new one: it may be only new ones that fail.
    async fn probe(&self) -> Result<(), Fault> {
        let on_idle = async {
            let mut lane = self.take_connection();
            lane.ping().await?;
            Ok(self.put_back(lane))
        };
        let either = select_ok([on_idle.boxed(), self.store.probe()]);
        within(Instant::now() + self.timeout, either).await.map(drop)
    }

    pub(super) async fn run_breaker(&self) {
        loop {
            self.breaker.suspicion.notified().await;
            let answers = self.answers();
            // For the connections that are busy to show that they work.
            sleep(PROBE_PERIOD).await;
            while let Err(fault) = self.probe().await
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
