//! Who has read which key.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{ClientId, Mailbox, Notice};
use crate::clock::Moment;
use crate::key::{Identity, KeyText};

/// Past this, reads are forgotten, and their clients told so.
const MAX_BYTES: usize = 128 << 20;
const READ_OVERHEAD_BYTES: usize = 256;

/// A set of keys that can change together: a route's regular or irregular keys, or all plain ones.
pub type Group = u32;

pub type KeyFilter = Box<dyn Fn(&[u8]) -> bool + Send>;

pub struct Tracker {
    pub mailbox: Arc<Mailbox>,
    pub redirect: Option<(ClientId, Arc<Mailbox>)>,
    /// It hears of every key with one of these, read or not.
    pub prefixes: Vec<KeyText>,
    pub may_see: KeyFilter,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Read {
    pub group: Group,
    pub identity: Identity,
    pub client: ClientId,
    pub key: KeyText,
}

#[derive(Default)]
pub struct Table {
    trackers: HashMap<ClientId, Tracker>,
    /// Those with prefixes.
    broadcasts: BTreeSet<ClientId>,
    reads: BTreeMap<Read, Moment>,
    deadlines: BTreeSet<(Moment, Read)>,
    bytes: usize,
    /// The read that was last forgotten to make room. It goes round, so that all have their turn.
    hand: Option<Read>,
}

impl Tracker {
    fn tell(&self, notice: Notice) {
        match &self.redirect {
            Some((id, other)) if other.is_closed() => {
                self.mailbox.post(Notice::RedirectBroken(*id))
            }
            Some((_, other)) => other.post(notice),
            None => self.mailbox.post(notice),
        }
    }
}

impl Read {
    fn size(&self) -> usize {
        2 * self.key.len() + READ_OVERHEAD_BYTES
    }
}

impl Table {
    /// Returns how many clients track now.
    pub fn set_tracker(&mut self, client: ClientId, tracker: Option<Tracker>) -> usize {
        self.trackers.remove(&client);
        self.broadcasts.remove(&client);
        self.broadcasts.extend(tracker.iter().filter(|it| !it.prefixes.is_empty()).map(|_| client));
        self.trackers.extend(tracker.map(|tracker| (client, tracker)));
        if self.trackers.is_empty() {
            *self = Table::default();
        }
        self.trackers.len()
    }

    pub fn set_filter(&mut self, client: ClientId, may_see: KeyFilter) {
        if let Some(tracker) = self.trackers.get_mut(&client) {
            tracker.may_see = may_see;
        }
    }

    pub fn tell(&self, client: ClientId, notice: Notice) {
        self.trackers.get(&client).inspect(|tracker| tracker.tell(notice));
    }

    pub fn remember(&mut self, read: Read, deadline: Moment) {
        if self.reads.get(&read).is_some_and(|&known| known <= deadline) {
            return;
        }
        self.forget(&read);
        self.bytes += read.size();
        self.make_room();
        self.deadlines.extend((deadline != Moment::NEVER).then(|| (deadline, read.clone())));
        self.reads.insert(read, deadline);
    }

    fn make_room(&mut self) {
        while self.bytes > MAX_BYTES {
            let next = self.hand.as_ref().and_then(|hand| self.reads.range(hand..).next());
            self.hand = next.or(self.reads.first_key_value()).map(|(read, _)| read.clone());
            let Some(read) = self.hand.clone() else { return };
            self.invalidate(read);
        }
    }

    /// Returns whether it was known.
    pub fn forget(&mut self, read: &Read) -> bool {
        let Some((read, deadline)) = self.reads.remove_entry(read) else { return false };
        self.bytes -= read.size();
        self.deadlines.remove(&(deadline, read));
        true
    }

    pub fn invalidate(&mut self, read: Read) {
        if self.forget(&read) {
            self.tell(read.client, Notice::Key(read.key));
        }
    }

    fn reads_of(&self, group: Group, identities: RangeInclusive<Identity>) -> Vec<Read> {
        let first = Read { group, identity: *identities.start(), client: 0, key: KeyText::new() };
        let reads = self.reads.range(first..).map(|(read, _)| read);
        reads
            .take_while(|it| it.group == group && identities.contains(&it.identity))
            .cloned()
            .collect()
    }

    pub fn key_changed(
        &mut self,
        group: Group,
        identity: Identity,
        key: &[u8],
        author: Option<ClientId>,
    ) {
        let reads = self.reads_of(group, identity..=identity);
        for &client in self.broadcasts.iter().filter(|&&client| Some(client) != author) {
            let tracker = &self.trackers[&client];
            if tracker.prefixes.iter().any(|prefix| key.starts_with(prefix))
                && (tracker.may_see)(key)
                && !reads.iter().any(|read| read.client == client && *read.key == *key)
            {
                tracker.tell(Notice::Key(key.into()));
            }
        }
        for read in reads {
            match Some(read.client) == author && *read.key == *key {
                true => _ = self.forget(&read),
                false => self.invalidate(read),
            }
        }
    }

    pub fn invalidate_group(&mut self, group: Group) {
        self.reads_of(group, 0..=Identity::MAX).into_iter().for_each(|read| self.invalidate(read));
    }

    /// Any key that starts with `prefix` may have changed.
    pub fn broadcast_unknown(&self, prefix: &[u8]) {
        let overlaps = |own: &KeyText| own.starts_with(prefix) || prefix.starts_with(own);
        let trackers = self.broadcasts.iter().map(|client| &self.trackers[client]);
        trackers
            .filter(|it| it.prefixes.iter().any(overlaps))
            .for_each(|it| it.tell(Notice::Everything));
    }

    pub fn expire(&mut self, now: Moment) {
        while let Some((_, read)) = self.deadlines.first().filter(|due| due.0 <= now).cloned() {
            self.invalidate(read);
        }
    }

    pub fn flush(&mut self) {
        (self.reads, self.deadlines, self.bytes) = Default::default();
        self.trackers.values().for_each(|tracker| tracker.tell(Notice::Everything));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_forgets_old_reads_of_any_group_before_new_ones() {
        let (mut table, key) = (Table::default(), KeyText::from_elem(0, 1 << 20));
        let read = |group, identity| Read { group, identity, client: 1, key: key.clone() };
        (0..100).for_each(|identity| table.remember(read(1, identity), Moment::NEVER));
        (0..20).for_each(|identity| table.remember(read(0, identity), Moment::NEVER));
        assert_eq!(table.reads_of(0, 0..=Identity::MAX).len(), 20);
        assert!(table.bytes <= MAX_BYTES);
    }
}
