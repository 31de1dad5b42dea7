//! Commands that waited long for the database or the upstream.

use std::collections::VecDeque;
use std::net::SocketAddr;

use parking_lot::Mutex;

use super::replies::Origin;
use crate::clock::Moment;

pub const THRESHOLD_MS: u64 = 10;
pub const MAX_ENTRIES: usize = 128;

/// The newest is first.
#[derive(Default)]
pub struct SlowLog(pub(super) Mutex<(u64, VecDeque<SlowCommand>)>);

pub struct SlowCommand {
    pub id: u64,
    pub origin: Origin,
    pub millis: u64,
    pub peer: SocketAddr,
}

impl SlowLog {
    #[inline]
    pub(super) fn note(&self, origin: Origin, now: Moment, peer: SocketAddr) {
        let millis = now.millis_since(origin.started);
        if millis > THRESHOLD_MS {
            let (next_id, entries) = &mut *self.0.lock();
            entries.truncate(MAX_ENTRIES - 1);
            entries.push_front(SlowCommand { id: *next_id, origin, millis, peer });
            *next_id += 1;
        }
    }
}
