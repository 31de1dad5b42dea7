//! The fence over a whole route.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::clock::Moment;
use crate::local::Stamp;

/// The low bits of a generation count the open fences, and the rest count every raise and lower.
/// One word, so that nobody sees one change without the other.
const FENCE_BITS: u32 = 20;
const STEP: u64 = 1 << FENCE_BITS;

pub(super) struct Gate {
    generation: AtomicU64,
    /// By the feed's heartbeats, and by the fleet's lease.
    serve_until: AtomicU64,
    lease_until: AtomicU64,
}

impl Default for Gate {
    fn default() -> Gate {
        let [serve_until, lease_until] = [Moment::NEVER.0; 2].map(AtomicU64::new);
        Gate { generation: AtomicU64::new(0), serve_until, lease_until }
    }
}

impl Gate {
    pub fn raise(&self) {
        self.generation.fetch_add(STEP + 1, SeqCst);
    }

    pub fn lower(&self) {
        self.generation.fetch_add(STEP - 1, SeqCst);
    }

    pub fn serve_until(&self, moment: Moment) {
        self.serve_until.store(moment.0, SeqCst);
    }

    pub fn lease_until(&self, moment: Moment) {
        self.lease_until.store(moment.0, SeqCst);
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    #[inline]
    pub fn is_serving(&self, now: Moment) -> bool {
        now.0 < self.serve_until.load(SeqCst).min(self.lease_until.load(SeqCst))
    }

    /// Whether no fence stood at `generation`, and none has since.
    #[inline]
    fn is_still_at(&self, generation: u64) -> bool {
        generation.is_multiple_of(STEP) && generation == self.generation()
    }

    /// The generation comes second: whoever moves `serve_until` on has raised its fences by then.
    #[inline]
    pub fn is_open(&self, generation: u64, now: Moment) -> bool {
        self.is_serving(now) && self.is_still_at(generation)
    }

    #[inline]
    pub fn admits(&self, stamp: Stamp, now: Moment) -> bool {
        now < stamp.deadline && self.is_open(stamp.generation, now)
    }

    /// As [`Self::admits`], whatever `serve_until` says.
    #[inline]
    pub fn keeps(&self, stamp: Stamp, now: Moment) -> bool {
        now < stamp.deadline && self.is_still_at(stamp.generation)
    }
}
