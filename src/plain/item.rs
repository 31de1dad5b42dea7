//! One plain key's value.

use bytes::Bytes;

use crate::clock::Moment;
use crate::value::{FieldMap, Fields, Found, Value};

/// The maps' own share of each key and of each hash field, with their room to grow.
const KEY_OVERHEAD_BYTES: usize = 128;
const FIELD_OVERHEAD_BYTES: usize = 128;
/// Up to this many fields, Redis keeps a hash in the order that it was written.
pub const SMALL_HASH_FIELDS: usize = 128;
/// So that a new key is not the first to go.
const NEW_USES: u8 = 5;

#[derive(Clone)]
pub struct Item {
    pub content: Content,
    pub deadline: Moment,
    /// The low bits of a [`Moment`].
    last_used: u32,
    /// About the logarithm of its uses.
    uses: u8,
}

#[derive(Clone)]
pub enum Content {
    String(Vec<u8>),
    Hash(Box<Hash>),
}

#[derive(Clone, Default)]
pub struct Hash {
    fields: FieldMap,
    bytes: usize,
}

impl Item {
    pub fn new(content: Content, deadline: Moment, now: Moment) -> Item {
        Item { content, deadline, last_used: now.0 as u32, uses: NEW_USES }
    }

    #[inline]
    pub(super) fn touch(&mut self, now: Moment, counts_uses: bool) {
        if counts_uses {
            let uses = self.frequency(now);
            let odds = u32::from(uses.saturating_sub(NEW_USES)) * 10 + 1;
            self.uses = uses.saturating_add((fastrand::u32(..odds) == 0).into());
        }
        self.last_used = now.0 as u32;
    }

    /// Another thread's clock reading may be a little ahead of `now`.
    pub fn idle_ms(&self, now: Moment) -> u64 {
        Some((now.0 as u32).wrapping_sub(self.last_used))
            .filter(|&ms| ms < u32::MAX - 60_000)
            .unwrap_or(0)
            .into()
    }

    /// It falls by one for each idle minute.
    pub fn frequency(&self, now: Moment) -> u8 {
        self.uses.saturating_sub((self.idle_ms(now) / 60_000).min(255) as u8)
    }

    #[inline]
    pub fn found(&self) -> Found<'_> {
        let value = match &self.content {
            Content::String(bytes) => Value::String(bytes),
            Content::Hash(hash) => Value::Hash(Fields::Map(&hash.fields)),
        };
        Found { value, deadline: self.deadline }
    }

    pub fn size(&self, key: &[u8]) -> usize {
        let content = match &self.content {
            Content::String(bytes) => bytes.capacity(),
            Content::Hash(hash) => hash.bytes,
        };
        let keys = if self.deadline == Moment::NEVER { 1 } else { 2 };
        KEY_OVERHEAD_BYTES + keys * key.len() + content
    }

    /// Redis keeps no empty hash.
    pub fn is_empty_hash(&self) -> bool {
        matches!(&self.content, Content::Hash(hash) if hash.fields.is_empty())
    }
}

impl Hash {
    pub fn edit(&mut self, name: Bytes, value: Option<Bytes>) {
        let size = |value: &Bytes| FIELD_OVERHEAD_BYTES + name.len() + value.len();
        self.bytes += value.as_ref().map_or(0, size);
        let old = match value {
            Some(value) => self.fields.insert(name.clone(), value),
            None if self.fields.len() <= SMALL_HASH_FIELDS => self.fields.shift_remove(&name),
            None => self.fields.swap_remove(&name),
        };
        self.bytes -= old.as_ref().map_or(0, size);
    }
}
