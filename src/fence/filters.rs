//! When a bloom filter may say "absent".
//!
//! A filter holds the keys that its scan saw, those fenced when the scan began, and every key
//! fenced since. It is stamped like an entry, so a route fence or its deadline discards it.

use std::sync::Arc;

use parking_lot::RwLock;

use super::Fences;
use crate::clock::Moment;
use crate::key::{Identity, Place, RouteId};
use crate::local::{Filter, Stamp};

#[derive(Default)]
pub(super) struct FilterSlot(RwLock<Filters>);

#[derive(Default)]
struct Filters {
    serving: Option<(Arc<Filter>, Stamp)>,
    building: Option<Arc<Filter>>,
}

/// A filter that is being built. A route has one at a time.
pub struct Scan {
    route: RouteId,
    filter: Arc<Filter>,
    stamp: Stamp,
}

impl FilterSlot {
    pub fn add(&self, identity: Identity) {
        let filters = self.0.read();
        let serving = filters.serving.iter().map(|(filter, _)| filter);
        serving.chain(&filters.building).for_each(|filter| filter.add(identity));
    }
}

impl Scan {
    pub fn add(&self, identity: Identity) {
        self.filter.add(identity);
    }
}

impl Fences {
    /// Call before the scan's query is sent.
    pub fn begin_scan(&self, route: RouteId, expected_keys: usize, deadline: Moment) -> Scan {
        let stamp = Stamp { deadline, generation: self.gate(route, false).generation() };
        let filter = Arc::new(Filter::for_keys(expected_keys));
        // `raise` counts its fence and then looks for filters; here it is the other way round.
        // So a write that commits too late for the scan is seen by one side at least.
        self.routes[route.index()].filter.0.write().building = Some(filter.clone());
        let fenced = self.slots.iter().filter(|slot| slot.route == route && slot.fences > 0);
        fenced.for_each(|slot| filter.add(*slot.key()));
        Scan { route, filter, stamp }
    }

    pub fn end_scan(&self, scan: Scan, is_complete: bool) {
        let mut filters = self.routes[scan.route.index()].filter.0.write();
        filters.building = None;
        if is_complete {
            filters.serving = Some((scan.filter, scan.stamp));
        }
    }

    /// The feed has shown that the filter lacks no key, so it is good until `deadline`.
    pub fn extend_filter(&self, route: RouteId, deadline: Moment) {
        if let Some((_, stamp)) = &mut self.routes[route.index()].filter.0.write().serving {
            stamp.deadline = stamp.deadline.max(deadline);
        }
    }

    /// The route's filter, if it will still be good at `moment`.
    pub fn filter(&self, route: RouteId, moment: Moment) -> Option<Arc<Filter>> {
        let filters = self.routes[route.index()].filter.0.read();
        let (filter, stamp) = filters.serving.as_ref()?;
        self.gate(route, false).keeps(*stamp, moment).then(|| filter.clone())
    }

    pub fn is_known_absent(&self, place: Place, now: Moment) -> bool {
        if place.irregular || !self.is_serving(place.route, now) {
            return false;
        }
        let filters = self.routes[place.route.index()].filter.0.read();
        let rejecting = filters.serving.iter().find(|(filter, stamp)| {
            !filter.may_hold(place.identity) && self.gate(place.route, false).keeps(*stamp, now)
        });
        rejecting.inspect(|(filter, _)| filter.note_reject()).is_some()
    }
}
