//! A connection for a long scan. It takes a lane's place, so that it counts among `connections`.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::Cache;
use super::lane::Lane;
use crate::sql::{Fault, Session};

const POLL_PERIOD: Duration = Duration::from_millis(5);

/// Unless it is given back, what it was running is stopped on the server.
pub struct Loan<'c> {
    cache: &'c Cache,
    lane: Lane,
}

impl Cache {
    pub async fn borrow(&self) -> Loan<'_> {
        self.queue.lock().lent += 1;
        let loan = Loan { cache: self, lane: Lane::default() };
        while self.queue.lock().is_overdrawn() {
            sleep(POLL_PERIOD).await;
        }
        loan
    }
}

impl Loan<'_> {
    pub async fn session(&mut self) -> Result<&mut dyn Session, Fault> {
        self.cache.session(&mut self.lane, Instant::now() + self.cache.timeout).await
    }

    pub async fn give_back(mut self) {
        _ = timeout(self.cache.timeout, self.lane.close()).await;
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.cache.abandon(&mut self.lane, &Fault::timeout());
        self.cache.queue.lock().lent -= 1;
        self.cache.wake_lane();
    }
}
