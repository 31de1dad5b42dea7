//! CLIENT TRACKING: telling clients when keys that they keep in their own memory change.
//!
//! A read is remembered before its key is looked up, and a change is reported after it is visible.
//! So either the read sees the change or its client is told. A connection sends what it is told
//! behind the replies that it still owes, which may hold the old value.
//!
//! While no client tracks, a change costs one atomic load.

mod mailbox;
mod table;

use std::cell::Cell;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

pub use mailbox::{Mailbox, Notice};
pub use table::Tracker;
use table::{Group, KeyFilter, Read, Table};

use crate::clock::Moment;
use crate::key::{Key, Place, RouteId};

pub type ClientId = u64;

/// How long a client that begins to track waits for the upstream to report its changes. If that
/// takes longer, the client is told to drop what it has read meanwhile.
pub const UPSTREAM_WAIT: Duration = Duration::from_secs(1);

const PLAIN: Group = Group::MAX;

thread_local! {
    static AUTHOR: Cell<Option<ClientId>> = const { Cell::new(None) };
}

/// Runs `work`, whose changes `author` asked not to hear of.
pub fn authored_by<T>(author: Option<ClientId>, work: impl FnOnce() -> T) -> T {
    let before = AUTHOR.replace(author);
    let result = work();
    AUTHOR.set(before);
    result
}

pub fn author() -> Option<ClientId> {
    AUTHOR.get()
}

#[derive(Default)]
pub struct Tracking {
    table: Mutex<Table>,
    is_in_use: AtomicBool,
    began: Notify,
    /// Whether the upstream reports its changes now.
    pub hears_upstream: watch::Sender<bool>,
    names: RandomState,
}

fn group(route: RouteId, irregular: bool) -> Group {
    Group::from(route.0) * 2 + Group::from(irregular)
}

impl Tracking {
    pub fn set_tracker(&self, client: ClientId, tracker: Option<Tracker>) {
        let mut table = self.table.lock();
        self.is_in_use.store(table.set_tracker(client, tracker) > 0, SeqCst);
        self.began.notify_one();
    }

    pub fn set_filter(&self, client: ClientId, may_see: KeyFilter) {
        self.edit(|table| table.set_filter(client, may_see));
    }

    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(SeqCst)
    }

    /// For one waiter.
    pub async fn until_in_use(&self) {
        while !self.is_in_use() {
            self.began.notified().await;
        }
    }

    #[inline]
    fn edit(&self, edit: impl FnOnce(&mut Table)) {
        if self.is_in_use() {
            edit(&mut self.table.lock());
        }
    }

    /// As in Redis, a plain key is tracked by its name, in whichever database.
    fn plain_read(&self, client: ClientId, key: &[u8]) -> Read {
        Read { group: PLAIN, identity: self.names.hash_one(key), client, key: key.into() }
    }

    pub fn read_plain(&self, client: ClientId, key: &[u8]) {
        self.edit(|table| table.remember(self.plain_read(client, key), Moment::NEVER));
    }

    /// The client may keep the value until `deadline`.
    pub fn read_routed(&self, client: ClientId, place: Place, key: &[u8], deadline: Moment) {
        let (group, identity) = (group(place.route, place.irregular), place.identity);
        self.edit(|table| {
            table.remember(Read { group, identity, client, key: key.into() }, deadline)
        });
    }

    /// Stops tracking one plain key for one client, and tells it nothing.
    pub fn forget_plain(&self, client: ClientId, key: &[u8]) -> bool {
        self.table.lock().forget(&self.plain_read(client, key))
    }

    pub fn tell(&self, client: ClientId, key: &[u8]) {
        self.edit(|table| table.tell(client, Notice::Key(key.into())));
    }

    #[inline]
    pub fn plain_changed(&self, key: &[u8]) {
        self.edit(|table| table.key_changed(PLAIN, self.names.hash_one(key), key, author()));
    }

    pub fn routed_changed(&self, Key { place, text }: &Key, author: Option<ClientId>) {
        let group = group(place.route, false);
        self.edit(|table| table.key_changed(group, place.identity, text, author));
    }

    /// Invalidates what was read of plain keys.
    pub fn invalidate_plain(&self) {
        self.edit(|table| table.invalidate_group(PLAIN));
    }

    pub fn invalidate_irregular(&self, route: RouteId) {
        self.edit(|table| table.invalidate_group(group(route, true)));
    }

    pub fn invalidate_route(&self, route: RouteId) {
        self.edit(|table| table.invalidate_group(group(route, false)));
        self.invalidate_irregular(route);
    }

    /// For BCAST: any key that starts with `prefix` may have changed.
    pub fn broadcast_unknown(&self, prefix: &[u8]) {
        self.edit(|table| table.broadcast_unknown(prefix));
    }

    pub fn expire(&self, now: Moment) {
        self.edit(|table| table.expire(now));
    }

    pub fn flush(&self) {
        self.edit(Table::flush);
    }
}
