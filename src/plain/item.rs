//! One plain key's value.

use bytes::Bytes;

use crate::clock::Moment;
use crate::value::{FieldMap, Fields, Found, Value};

/// The maps' own share of each key and of each hash field, with their room to grow.
const KEY_OVERHEAD_BYTES: usize = 128;
const FIELD_OVERHEAD_BYTES: usize = 128;

pub struct Item {
    pub content: Content,
    pub deadline: Moment,
}

pub enum Content {
    String(Vec<u8>),
    Hash(Box<Hash>),
}

#[derive(Default)]
pub struct Hash {
    fields: FieldMap,
    bytes: usize,
}

impl Item {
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
            None => self.fields.swap_remove(&name),
        };
        self.bytes -= old.as_ref().map_or(0, size);
    }
}
