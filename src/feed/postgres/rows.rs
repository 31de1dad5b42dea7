//! The messages of `pgoutput`, protocol version 1, as changed rows.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Buf;

use crate::feed::changes::Row;
use crate::feed::{Changes, Commit};
use crate::route::{Cell, Fold, Kind};
use crate::sql::{Survey, Watched};

/// For each table and partition by its oid, the tables of the survey that it belongs to.
pub type Families = HashMap<u32, Vec<usize>>;

pub struct Relations {
    pub survey: Arc<Survey>,
    families: Families,
    /// As the server last described them: each column's name, and whether it is in the replica identity.
    columns: HashMap<u32, Vec<(Vec<u8>, bool)>>,
}

#[derive(Clone, Copy)]
enum Field<'a> {
    Null,
    /// A large value that an update left alone, and did not send.
    Unchanged,
    Text(&'a [u8]),
}

/// The images of one message.
struct Tuples<'a> {
    /// With whether it holds only the replica identity.
    old: Option<(Vec<Field<'a>>, bool)>,
    new: Option<Vec<Field<'a>>>,
}

fn string<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
    let text = data.split_off(..memchr::memchr(0, data)? + 1)?;
    Some(&text[..text.len() - 1])
}

fn tuple<'a>(data: &mut &'a [u8]) -> Option<Vec<Field<'a>>> {
    let count = data.try_get_u16().ok()?;
    let mut field = || match data.try_get_u8().ok()? {
        b'n' => Some(Field::Null),
        b'u' => Some(Field::Unchanged),
        b't' => {
            let length = data.try_get_u32().ok()? as usize;
            data.split_off(..length).map(Field::Text)
        }
        _ => None,
    };
    (0..count).map(|_| field()).collect()
}

impl<'a> Tuples<'a> {
    fn parse(mut data: &'a [u8]) -> Option<Tuples<'a>> {
        let mut tuples = Tuples { old: None, new: None };
        while let Ok(tag) = data.try_get_u8() {
            match tag {
                b'K' | b'O' => tuples.old = Some((tuple(&mut data)?, tag == b'K')),
                b'N' => tuples.new = Some(tuple(&mut data)?),
                _ => return None,
            }
        }
        Some(tuples)
    }
}

/// The cell that a query would give.
fn cell(kind: &Kind, field: Field) -> Option<Cell> {
    let text = match field {
        Field::Null => return Some(Cell::Null),
        Field::Unchanged => return None,
        Field::Text(bytes) => str::from_utf8(bytes).ok()?,
    };
    Some(match kind {
        Kind::Binary { .. } => Cell::Bytes(hex::decode(text.strip_prefix("\\x")?).ok()?),
        Kind::Text { fold: Fold::Padded, .. } => Cell::Text(text.trim_end_matches(' ').into()),
        Kind::Bool | Kind::Timestamp(_) => kind.accept(text.as_bytes()).ok()?,
        _ => Cell::Text(text.into()),
    })
}

impl Relations {
    pub fn new(survey: Arc<Survey>, families: Families, earlier: Option<Relations>) -> Relations {
        Relations { survey, families, columns: earlier.map(|it| it.columns).unwrap_or_default() }
    }

    /// What cannot be read evicts everything.
    pub fn decode(&mut self, message: &[u8], commit: &Commit, is_own: bool, changes: &mut Changes) {
        let understood = match message.split_first() {
            Some((b'R', data)) => self.describe(data, changes),
            Some((b'O' | b'Y', _)) => Some(()),
            Some((b'I' | b'U' | b'D' | b'T', _)) if is_own => Some(()),
            Some((&tag @ (b'I' | b'U' | b'D'), data)) => self.row(tag, data, commit, changes),
            Some((b'T', data)) => data.get(5..).map(|oids| {
                let tables =
                    oids.as_chunks().0.iter().flat_map(|oid| self.tables(u32::from_be_bytes(*oid)));
                tables.for_each(|watched| changes.add_table(commit, watched));
            }),
            _ => None,
        };
        if understood.is_none() {
            changes.add_everything(commit, &self.survey);
        }
    }

    fn tables(&self, oid: u32) -> impl Iterator<Item = &Watched> {
        self.families.get(&oid).into_iter().flatten().map(|&index| &self.survey.tables[index])
    }

    fn describe(&mut self, mut data: &[u8], changes: &mut Changes) -> Option<()> {
        let oid = data.try_get_u32().ok()?;
        let (_schema, _name, _identity) =
            (string(&mut data)?, string(&mut data)?, data.try_get_u8().ok()?);
        let count = data.try_get_u16().ok()?;
        let mut column = || {
            let (flags, name) = (data.try_get_u8().ok()?, string(&mut data)?.to_vec());
            let _type_and_modifier = data.try_get_u64().ok()?;
            Some((name, flags & 1 == 1))
        };
        self.columns.insert(oid, (0..count).map(|_| column()).collect::<Option<_>>()?);
        // It may be a new partition, or have new columns.
        changes.wants_mark = true;
        Some(())
    }

    fn row(&self, tag: u8, mut data: &[u8], commit: &Commit, changes: &mut Changes) -> Option<()> {
        let oid = data.try_get_u32().ok()?;
        let (Tuples { old, new }, described) = (Tuples::parse(data)?, self.columns.get(&oid)?);
        for watched in self.tables(oid) {
            let (mut before, mut after) = (Row::unknown(watched), Row::unknown(watched));
            for (index, column) in watched.columns.iter().enumerate() {
                let Some(at) =
                    described.iter().position(|(name, _)| name == column.name.as_bytes())
                else {
                    continue;
                };
                let (is_identity, new) =
                    (described[at].1, new.as_ref().and_then(|new| new.get(at).copied()));
                // An update that leaves the identity as it was sends no old row.
                let old = match &old {
                    Some((old, is_partial)) => {
                        old.get(at).copied().filter(|_| is_identity || !is_partial)
                    }
                    None => new.filter(|_| is_identity),
                };
                let new = if matches!(new, Some(Field::Unchanged)) { old } else { new };
                before.set(index, old.and_then(|field| cell(&column.kind, field)));
                after.set(index, new.and_then(|field| cell(&column.kind, field)));
            }
            changes.add(
                commit,
                watched,
                (tag != b'I').then_some(&before),
                (tag != b'D').then_some(&after),
            );
        }
        Some(())
    }
}
