//! A part of the keyspace, under one lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::item::{Content, Item};
use super::{Census, DATABASES};
use crate::clock::Moment;
use crate::error::Result;
use crate::op::{Answer, Decision, Edit, Op};
use crate::value::Found;

const SWEEP_KEYS: usize = 32;

type Name = Box<[u8]>;

pub struct Shard {
    dbs: [Db; DATABASES],
    /// Of all shards.
    used_bytes: Arc<AtomicUsize>,
}

#[derive(Default)]
struct Db {
    items: IndexMap<Name, Item, RandomState>,
    expiring: IndexSet<Name, RandomState>,
    /// The sweep goes down `expiring` from here.
    sweep_cursor: usize,
}

impl Shard {
    pub fn new(used_bytes: Arc<AtomicUsize>) -> Shard {
        Shard { dbs: Default::default(), used_bytes }
    }

    #[inline]
    fn find(&mut self, db: usize, key: &[u8], now: Moment) -> Option<usize> {
        let (index, _, item) = self.dbs[db].items.get_full(key)?;
        if now < item.deadline {
            return Some(index);
        }
        self.remove(db, key);
        None
    }

    #[inline]
    pub fn read<T>(
        &mut self,
        db: usize,
        key: &[u8],
        now: Moment,
        look: impl FnOnce(Found) -> T,
    ) -> T {
        let index = self.find(db, key, now);
        look(index.map_or(Found::NIL, |index| self.dbs[db].items[index].found()))
    }

    pub fn apply(&mut self, db: usize, key: &[u8], op: &Op, now: Moment) -> Result<Answer> {
        let index = self.find(db, key, now);
        let current = index.map_or(Found::NIL, |index| self.dbs[db].items[index].found());
        let Decision { edit, deadline, answer } = op.decide(current)?;
        match (edit, deadline) {
            (Edit::Keep, None) => {}
            (Edit::Remove, _) => _ = self.remove(db, key),
            (edit, _) => self.change(db, key, index, now, |item| {
                item.deadline = deadline.unwrap_or(item.deadline);
                match (edit, &mut item.content) {
                    (Edit::Put(value), content) => *content = Content::String(value.into()),
                    (Edit::Fields(edits), Content::Hash(hash)) => {
                        edits.into_iter().for_each(|(name, value)| hash.edit(name, value));
                    }
                    _ => {}
                }
            }),
        }
        Ok(answer)
    }

    /// Edits the item at `index`, or a new empty hash, and keeps the books.
    fn change(
        &mut self,
        db: usize,
        key: &[u8],
        index: Option<usize>,
        now: Moment,
        edit: impl FnOnce(&mut Item),
    ) {
        let Db { items, expiring, .. } = &mut self.dbs[db];
        let size_before = index.map_or(0, |index| items[index].size(key));
        let index = index.unwrap_or_else(|| {
            let item = Item { content: Content::Hash(Box::default()), deadline: Moment::NEVER };
            items.insert_full(key.into(), item).0
        });
        let item = &mut items[index];
        let was_lasting = item.deadline == Moment::NEVER;
        edit(item);
        match (was_lasting, item.deadline == Moment::NEVER) {
            (true, false) => _ = expiring.insert(key.into()),
            (false, true) => _ = expiring.swap_remove(key),
            _ => {}
        }
        if item.size(key) != size_before {
            self.used_bytes.fetch_add(item.size(key).wrapping_sub(size_before), Relaxed);
        }
        if item.deadline <= now || item.is_empty_hash() {
            self.remove(db, key);
        }
    }

    fn remove(&mut self, db: usize, key: &[u8]) -> Option<Item> {
        let item = self.dbs[db].items.swap_remove(key)?;
        if item.deadline != Moment::NEVER {
            self.dbs[db].expiring.swap_remove(key);
        }
        self.used_bytes.fetch_sub(item.size(key), Relaxed);
        Some(item)
    }

    pub fn clear(&mut self, db: usize) {
        let items = std::mem::take(&mut self.dbs[db]).items;
        self.used_bytes.fetch_sub(items.iter().map(|(key, item)| item.size(key)).sum(), Relaxed);
    }

    /// Returns whether over a quarter of the keys that it looked at had expired.
    pub fn sweep(&mut self, now: Moment) -> bool {
        let mut removed = 0;
        for db in 0..DATABASES {
            let Db { items, expiring, sweep_cursor } = &mut self.dbs[db];
            let end = Some(*sweep_cursor).filter(|at| (1..=expiring.len()).contains(at));
            let end = end.unwrap_or(expiring.len());
            *sweep_cursor = end.saturating_sub(SWEEP_KEYS);
            let is_dead = |key: &&Name| items[*key].deadline <= now;
            let dead: Vec<Name> =
                expiring[*sweep_cursor..end].iter().filter(is_dead).cloned().collect();
            removed += dead.iter().filter_map(|key| self.remove(db, key)).count();
        }
        removed > SWEEP_KEYS / 4
    }

    pub fn census(&self, db: usize) -> Census {
        Census { keys: self.dbs[db].items.len(), expiring: self.dbs[db].expiring.len() }
    }
}
