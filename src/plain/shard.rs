//! A part of the keyspace, under one lock.
//!
//! Keys lie in a vector, and removing one moves the last into its place. So a scan from the top down
//! never misses a key that stays, and a random key is one index away.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use smallvec::SmallVec;

use super::item::{Content, Hash, Item};
use super::{Census, DATABASES};
use crate::clock::Moment;
use crate::error::Result;
use crate::op::{Answer, Decision, Edit, Op};
use crate::tracking::{Tracking, authored_by};
use crate::value::Found;

const SWEEP_KEYS: usize = 32;

type Name = SmallVec<[u8; 24]>;

pub struct Shard {
    dbs: [Db; DATABASES],
    /// Of all shards.
    used_bytes: Arc<AtomicUsize>,
    counts_uses: bool,
    /// By database and key. A flag is set when its key changes.
    watchers: HashMap<(usize, Name), Vec<Arc<AtomicBool>>>,
    tracking: Arc<Tracking>,
}

#[derive(Default)]
struct Db {
    items: IndexMap<Name, Item, RandomState>,
    expiring: IndexSet<Name, RandomState>,
    /// The sweep goes down `expiring` from here.
    sweep_cursor: usize,
}

impl Shard {
    pub fn new(used_bytes: Arc<AtomicUsize>, counts_uses: bool, tracking: Arc<Tracking>) -> Shard {
        Shard {
            dbs: Default::default(),
            used_bytes,
            counts_uses,
            watchers: HashMap::new(),
            tracking,
        }
    }

    #[inline]
    fn find(&mut self, db: usize, key: &[u8], now: Moment) -> Option<usize> {
        let (index, _, item) = self.dbs[db].items.get_full_mut(key)?;
        if now < item.deadline {
            item.touch(now, self.counts_uses);
            return Some(index);
        }
        authored_by(None, || self.remove(db, key));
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
                    // Its memory is likely to be cold, and freeing it would cost a miss.
                    (Edit::Put(value), Content::String(string))
                        if (value.len()..=value.len() * 2).contains(&string.capacity()) =>
                    {
                        string.clear();
                        string.extend_from_slice(&value);
                    }
                    (Edit::Put(value), content) => *content = Content::String(value.into_owned()),
                    (Edit::Splice { at, bytes }, Content::String(string)) => {
                        string.resize(string.len().max(at + bytes.len()), 0);
                        string[at..at + bytes.len()].copy_from_slice(&bytes);
                    }
                    (Edit::Fields(edits), Content::String(_)) => {
                        let mut hash = Box::<Hash>::default();
                        edits.into_iter().for_each(|(name, value)| hash.edit(name, value));
                        item.content = Content::Hash(hash);
                    }
                    (Edit::Fields(edits), Content::Hash(hash)) => {
                        edits.into_iter().for_each(|(name, value)| hash.edit(name, value));
                    }
                    _ => {}
                }
            }),
        }
        Ok(answer)
    }

    /// Edits the item at `index`, or a new empty string, and keeps the books.
    fn change(
        &mut self,
        db: usize,
        key: &[u8],
        index: Option<usize>,
        now: Moment,
        edit: impl FnOnce(&mut Item),
    ) {
        self.alert_watchers(db, key);
        self.tracking.plain_changed(key);
        let Db { items, expiring, .. } = &mut self.dbs[db];
        let size_before = index.map_or(0, |index| items[index].size(key));
        let index = index.unwrap_or_else(|| {
            let item = Item::new(Content::String(Vec::new()), Moment::NEVER, now);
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
        self.alert_watchers(db, key);
        self.tracking.plain_changed(key);
        if item.deadline != Moment::NEVER {
            self.dbs[db].expiring.swap_remove(key);
        }
        self.used_bytes.fetch_sub(item.size(key), Relaxed);
        Some(item)
    }

    /// Unlike a read, it does not count as a use.
    pub fn peek(&self, db: usize, key: &[u8], now: Moment) -> Option<&Item> {
        self.dbs[db].items.get(key).filter(|item| now < item.deadline)
    }

    pub fn take(&mut self, db: usize, key: &[u8], now: Moment) -> Option<Item> {
        self.remove(db, key).filter(|item| now < item.deadline)
    }

    pub fn put(&mut self, db: usize, key: &[u8], item: Item, now: Moment) {
        let index = self.find(db, key, now);
        self.change(db, key, index, now, |old| *old = item);
    }

    /// Looks at up to `count` keys below `end`. Returns where it stopped, and how many those were.
    pub fn scan(
        &self,
        db: usize,
        end: usize,
        count: usize,
        mut each: impl FnMut(&[u8], &Item),
    ) -> (usize, usize) {
        let end = end.min(self.dbs[db].items.len());
        let start = end.saturating_sub(count);
        self.dbs[db].items[start..end].iter().for_each(|(key, item)| each(key, item));
        (start, end - start)
    }

    /// A random key, of one database or of all.
    pub fn sample<T>(
        &self,
        db: Option<usize>,
        only_expiring: bool,
        look: impl FnOnce(usize, &[u8], &Item) -> T,
    ) -> Option<T> {
        let size = |it: &Db| if only_expiring { it.expiring.len() } else { it.items.len() };
        let dbs =
            self.dbs.iter().enumerate().filter(|(number, _)| db.is_none_or(|db| db == *number));
        let mut index = fastrand::choice(0..dbs.clone().map(|(_, it)| size(it)).sum())?;
        for (number, it) in dbs {
            if index < size(it) {
                let key =
                    if only_expiring { &it.expiring[index] } else { it.items.get_index(index)?.0 };
                return Some(look(number, key, &it.items[key]));
            }
            index -= size(it);
        }
        None
    }

    /// Returns false if `flag` watches the key already.
    pub fn watch(&mut self, db: usize, key: &[u8], flag: &Arc<AtomicBool>) -> bool {
        let flags = self.watchers.entry((db, key.into())).or_default();
        let is_new = !flags.iter().any(|other| Arc::ptr_eq(other, flag));
        flags.extend(is_new.then(|| flag.clone()));
        is_new
    }

    pub fn unwatch(&mut self, db: usize, key: &[u8], flag: &Arc<AtomicBool>) {
        let name = (db, key.into());
        let flags = self.watchers.remove(&name).into_iter().flatten();
        let others: Vec<_> = flags.filter(|other| !Arc::ptr_eq(other, flag)).collect();
        self.watchers.extend((!others.is_empty()).then_some((name, others)));
    }

    #[inline]
    fn alert_watchers(&self, db: usize, key: &[u8]) {
        if !self.watchers.is_empty() {
            self.watchers
                .get(&(db, key.into()))
                .into_iter()
                .flatten()
                .for_each(|flag| flag.store(true, Relaxed));
        }
    }

    /// For a change to whole databases: it touches the watched keys that are in any of them.
    fn alert_watchers_in(&self, dbs: &[usize]) {
        let is_touched = |(db, key): &&(usize, Name)| {
            dbs.contains(db) && dbs.iter().any(|&it| self.dbs[it].items.contains_key(key))
        };
        self.watchers.keys().filter(is_touched).for_each(|(db, key)| self.alert_watchers(*db, key));
    }

    pub fn swap(&mut self, a: usize, b: usize) {
        self.alert_watchers_in(&[a, b]);
        self.dbs.swap(a, b);
    }

    pub fn clear(&mut self, db: usize) {
        self.alert_watchers_in(&[db]);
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
