//! The kinds of binlog event. One that is not known, or cannot be read, evicts everything.

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use bytes::Buf;
use flate2::read::ZlibDecoder;
use mysql_async::binlog::events::{Event, GtidEvent};

use super::position;
use super::rows::{Images, Tables};
use super::statements::Names;
use crate::feed::{Changes, Commit, Feed, Position};

const QUERY: u8 = 2;
const ROTATE: u8 = 4;
const FORMAT_DESCRIPTION: u8 = 15;
const XID: u8 = 16;
const LOAD_QUERY: u8 = 18;
const TABLE_MAP: u8 = 19;
const GTID: u8 = 33;
const ANONYMOUS_GTID: u8 = 34;
const XA_PREPARE: u8 = 38;
const PAYLOAD: u8 = 40;
const TAGGED_GTID: u8 = 42;
const COMPRESSED_QUERY: u8 = 165;
/// Context for statements, heartbeats, and the servers' own bookkeeping.
const INERT: &[u8] =
    &[3, 5, 9, 11, 13, 14, 17, 27, 28, 29, 35, 36, 37, 41, 160, 161, 162, 163, 164];

pub struct Reader {
    feed: Arc<Feed>,
    is_mariadb: bool,
    tables: Tables,
    names: Names,
    pub position: Position,
    /// Until it has come, events end in a checksum that nobody has cut off.
    has_format: bool,
    commit: Commit,
    /// The end of a compressed transaction whose events are still coming.
    payload_end: Option<Position>,
}

/// The images that a row event has, whether it has a field of extra data, and whether it is compressed.
fn row_event(kind: u8) -> Option<(Images, bool, bool)> {
    let (first, has_extra) = match kind {
        23..=25 => (23, false),
        30..=32 => (30, true),
        39 => return Some((Images::PartialUpdate, true, false)),
        166..=168 => (166, false),
        169..=171 => (169, true),
        _ => return None,
    };
    Some((
        [Images::Insert, Images::Update, Images::Delete][usize::from(kind - first)],
        has_extra,
        kind > 165,
    ))
}

/// MariaDB's compressed data follows its own length, whose size is in the first byte.
pub fn inflate(data: &[u8], is_compressed: bool) -> Option<Cow<'_, [u8]>> {
    if !is_compressed {
        return Some(data.into());
    }
    let (mut inflated, stream) = (Vec::new(), data.get(1 + usize::from(data.first()? & 7)..)?);
    ZlibDecoder::new(stream).read_to_end(&mut inflated).ok()?;
    Some(inflated.into())
}

impl Reader {
    pub fn new(feed: Arc<Feed>, is_mariadb: bool, tables: Tables, names: Names) -> Reader {
        let (position, has_format, commit, payload_end) = Default::default();
        Reader { feed, is_mariadb, tables, names, position, has_format, commit, payload_end }
    }

    pub fn watch(&mut self, tables: Tables, names: Names) {
        (self.tables, self.names) = (tables, names);
    }

    pub fn take(&mut self, event: &Event, changes: &mut Changes) {
        let (kind, end) = (event.header().event_type_raw(), self.end_of(event));
        // The library drops the events of a payload that it cannot inflate.
        if end.is_some() && self.payload_end.take().is_some() {
            changes.add_everything(&self.commit, &self.tables.survey);
        }
        if let Some(end) = end.filter(|_| self.is_mariadb) {
            self.commit = Commit::At(end);
        }
        match kind {
            PAYLOAD => self.payload_end = end,
            _ => self.position = self.position.max(end.unwrap_or_default()),
        }
        if self.apply(kind, event, changes).is_none() {
            changes.add_everything(&self.commit, &self.tables.survey);
        }
    }

    /// An event says where it ends in 32 bits, and a file can be longer.
    fn end_of(&self, event: &Event) -> Option<Position> {
        let low = Some(event.header().log_pos()).filter(|&low| low != 0)?;
        let step = low.wrapping_sub(self.position as u32) as i32;
        self.position.checked_add_signed(step.into())
    }

    fn apply(&mut self, kind: u8, event: &Event, changes: &mut Changes) -> Option<()> {
        let mut data = event.data();
        match kind {
            FORMAT_DESCRIPTION => self.has_format = true,
            ROTATE if self.has_format => {
                let offset = data.try_get_u64_le().ok()?;
                self.position = position(data, offset);
            }
            GTID | TAGGED_GTID => {
                let gtid: GtidEvent = event.read_event().ok()?;
                self.commit = Commit::Gtid(
                    hex::encode(gtid.sid()) + gtid.tag().map_or("", |tag| tag.as_str()),
                    gtid.gno(),
                );
            }
            ANONYMOUS_GTID => self.commit = Commit::Thread(0),
            XID | XA_PREPARE => self.end_transaction(),
            TABLE_MAP => self.tables.map(event)?,
            QUERY | LOAD_QUERY | COMPRESSED_QUERY => self.query(kind, data, changes)?,
            ROTATE | PAYLOAD => {}
            _ if INERT.contains(&kind) => {}
            _ => {
                let (images, has_extra, is_compressed) = row_event(kind)?;
                let (table_id, _flags) = (data.try_get_uint_le(6).ok()?, data.try_get_u16().ok()?);
                if has_extra {
                    data = data.get(usize::from(u16::from_le_bytes(*data.first_chunk()?))..)?;
                }
                self.tables.rows(table_id, images, data, is_compressed, &self.commit, changes)?;
            }
        }
        Some(())
    }

    fn end_transaction(&mut self) {
        self.position = self.payload_end.take().unwrap_or(self.position);
        self.tables.forget_maps();
    }

    fn query(&mut self, kind: u8, mut data: &[u8], changes: &mut Changes) -> Option<()> {
        let (thread, _seconds) = (data.try_get_u32_le().ok()?, data.try_get_u32().ok()?);
        let (schema_bytes, _error) =
            (usize::from(data.try_get_u8().ok()?), data.try_get_u16().ok()?);
        let status_bytes = usize::from(data.try_get_u16_le().ok()?);
        // LOAD DATA has more in its header.
        let data = data.get(status_bytes + if kind == LOAD_QUERY { 13 } else { 0 }..)?;
        let text = inflate(data.get(schema_bytes + 1..)?, kind == COMPRESSED_QUERY)?;
        if let Commit::Thread(own) = &mut self.commit {
            *own = thread;
        }
        if matches!(&*text, b"COMMIT" | b"ROLLBACK") {
            self.end_transaction();
            return Some(());
        }
        let skips_own = self.feed.database.echoes().are_redundant();
        let (schema, text) =
            (String::from_utf8_lossy(&data[..schema_bytes]), String::from_utf8_lossy(&text));
        self.names.apply(&schema, &text, skips_own, &self.commit, changes);
        Some(())
    }
}
