//! Time as the cache sees it. It runs on tokio's clock, which tests can pause and advance.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

/// Milliseconds since the Unix epoch, on a clock that never steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub u64);

impl Moment {
    pub const NEVER: Moment = Moment(u64::MAX);

    #[must_use]
    pub fn after(self, span: Duration) -> Moment {
        Moment(self.0.saturating_add(span.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    #[must_use]
    pub fn before(self, span: Duration) -> Moment {
        Moment(self.0.saturating_sub(Moment(0).after(span).0))
    }

    pub fn millis_since(self, earlier: Moment) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    origin: Instant,
    started: Moment,
}

impl Clock {
    pub fn start() -> Clock {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Clock { origin: Instant::now(), started: Moment(0).after(since_epoch) }
    }

    pub fn now(&self) -> Moment {
        self.started.after(self.origin.elapsed())
    }

    pub fn started(&self) -> Moment {
        self.started
    }

    /// The timer instant of a moment in the near future.
    pub fn instant(&self, moment: Moment) -> Instant {
        self.origin + Duration::from_millis(moment.millis_since(self.started))
    }
}
