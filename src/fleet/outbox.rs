//! What a member has yet to tell the log, in order, until Redis confirms it.
//!
//! An item that ends a change first has the shared tier's entries deleted. Until it is confirmed,
//! this member keeps away from those entries itself.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::sync::SetOnce;

use super::message::Op;
use crate::clock::Moment;
use crate::key::{ByIdentity, Identity, Place, RouteId, Scope};

/// Past this, all is dropped, and a new epoch stands in for it.
const MAX_BYTES: usize = 32 << 20;
const CALL_BYTES: usize = 2 << 20;
const OVERHEAD_BYTES: usize = 128;

/// Where an item stands in the log.
#[derive(Clone, Copy)]
pub struct Receipt {
    pub membership: u64,
    pub position: u64,
    pub replied: Moment,
    pub mature_at: Moment,
}

pub type Confirmation = Arc<SetOnce<Receipt>>;

pub struct Item {
    pub op: Op,
    pub outdated: Vec<Scope>,
    pub confirmation: Option<Confirmation>,
    /// It means nothing in another membership than this.
    pub membership: Option<u64>,
}

#[derive(Default)]
pub struct Outbox {
    /// Before their deletes, and after.
    uncleared: Vec<Item>,
    cleared: VecDeque<Item>,
    bytes: usize,
    keys: HashMap<Identity, usize, ByIdentity>,
    routes: HashMap<RouteId, usize>,
    pub has_overflowed: bool,
}

fn count<K: Eq + std::hash::Hash>(
    counts: &mut HashMap<K, usize, impl std::hash::BuildHasher>,
    key: K,
    step: isize,
) {
    match counts.remove(&key).unwrap_or_default().saturating_add_signed(step) {
        0 => {}
        left => _ = counts.insert(key, left),
    }
}

impl Item {
    pub fn new(op: Op, outdated: Vec<Scope>) -> Item {
        Item { op, outdated, confirmation: None, membership: None }
    }

    pub fn confirmation(&mut self) -> Confirmation {
        self.confirmation.get_or_insert_default().clone()
    }

    fn bytes(&self) -> usize {
        2 * self.op.payload.len() + (1 + self.outdated.len()) * OVERHEAD_BYTES
    }
}

impl Outbox {
    fn account(&mut self, item: &Item, step: isize) {
        self.bytes = self.bytes.saturating_add_signed(step * item.bytes() as isize);
        for scope in &item.outdated {
            match scope {
                Scope::Key(key) => count(&mut self.keys, key.place.identity, step),
                Scope::Route(route) => count(&mut self.routes, *route, step),
                Scope::Irregular(_) => {}
            }
        }
    }

    pub fn push(&mut self, item: Item) {
        self.make_room();
        self.account(&item, 1);
        self.uncleared.push(item);
    }

    /// For an item that may pass those that wait for their deletes.
    pub fn push_ahead(&mut self, item: Item) {
        self.account(&item, 1);
        self.cleared.push_back(item);
    }

    fn make_room(&mut self) {
        if self.bytes > MAX_BYTES {
            let cleared = std::mem::take(&mut self.cleared);
            std::mem::take(&mut self.uncleared)
                .iter()
                .chain(&cleared)
                .for_each(|it| self.account(it, -1));
            self.has_overflowed = true;
        }
    }

    pub fn take_uncleared(&mut self) -> Vec<Item> {
        std::mem::take(&mut self.uncleared)
    }

    pub fn put_cleared(&mut self, items: Vec<Item>) {
        self.cleared.extend(items);
    }

    /// Follow with [`Self::finish`] or [`Self::put_back`].
    pub fn take_for_call(&mut self, membership: u64) -> Vec<Item> {
        let (mut items, mut bytes) = (Vec::new(), 0);
        while bytes < CALL_BYTES
            && let Some(item) = self.cleared.pop_front()
        {
            bytes += item.bytes();
            match item.membership.is_none_or(|it| it == membership) {
                true => items.push(item),
                false => self.account(&item, -1),
            }
        }
        items
    }

    pub fn put_back(&mut self, items: Vec<Item>) {
        items.into_iter().rev().for_each(|item| self.cleared.push_front(item));
    }

    pub fn finish(&mut self, items: Vec<Item>, receipt: Receipt) {
        for item in items {
            self.account(&item, -1);
            item.confirmation.inspect(|it| _ = it.set(receipt));
        }
    }

    pub fn has_cleared(&self) -> bool {
        !self.cleared.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn doubts(&self, place: Place) -> bool {
        self.has_overflowed
            || self.keys.contains_key(&place.identity)
            || self.routes.contains_key(&place.route)
    }
}
