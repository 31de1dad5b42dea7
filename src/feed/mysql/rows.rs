//! Row events. They name neither columns nor character sets, so those come from the catalog, and
//! the catalog is read again after any DDL.

use std::collections::HashMap;
use std::sync::Arc;

use mysql_async::binlog::events::{Event, TableMapEvent};
use mysql_common::io::ParseBuf;

use super::events::inflate;
use super::values::{Encoding, Stored};
use crate::feed::changes::Row;
use crate::feed::{Changes, Commit};
use crate::sql::{Fault, Link, Survey, Watched, texts};

const COLUMNS: &str = "
    SELECT column_name, ordinal_position, character_set_name FROM information_schema.columns
    WHERE table_schema = ? AND table_name = ?";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Images {
    Insert,
    Update,
    /// An update that may hold JSON as differences.
    PartialUpdate,
    Delete,
}

pub struct Tables {
    pub survey: Arc<Survey>,
    /// For each table of the survey: by a column's position, its index among the watched ones.
    layouts: Vec<HashMap<usize, (usize, Encoding)>>,
    /// By schema and name, in lower case.
    by_name: HashMap<[Vec<u8>; 2], Vec<usize>>,
    /// The open transaction's tables, by the id that its events use.
    maps: HashMap<u64, Map>,
}

struct Map {
    tables: Vec<usize>,
    /// `None` if a type is unknown, which leaves the length of its values unknown too.
    columns: Option<Vec<Stored>>,
}

/// Which columns one image has.
type Present<'a> = &'a [u8];

fn is_set(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}

impl Tables {
    pub async fn read(link: &mut dyn Link, survey: &Arc<Survey>) -> Result<Tables, Fault> {
        let (mut layouts, mut by_name) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for (index, Watched { table, columns, .. }) in survey.tables.iter().enumerate() {
            let found = texts(link, COLUMNS, &[&table.schema, &table.name]).await?;
            let place = |[name, position, charset]: &[String; 3]| {
                let watched = columns.iter().position(|column| column.name == *name)?;
                Some((
                    position.parse::<usize>().ok()?.checked_sub(1)?,
                    (watched, Encoding::of(charset)),
                ))
            };
            layouts.push(found.iter().filter_map(place).collect());
            by_name
                .entry([&table.schema, &table.name].map(|it| it.as_bytes().to_ascii_lowercase()))
                .or_default()
                .push(index);
        }
        Ok(Tables { survey: survey.clone(), layouts, by_name, maps: HashMap::new() })
    }

    pub fn map(&mut self, event: &Event) -> Option<()> {
        let map: TableMapEvent = event.read_event().ok()?;
        let name = [map.database_name_raw(), map.table_name_raw()].map(<[u8]>::to_ascii_lowercase);
        let tables = self.by_name.get(&name).cloned().unwrap_or_default();
        let count = if tables.is_empty() { 0 } else { map.columns_count() as usize };
        let columns = (0..count).map(|index| Stored::of(&map, index)).collect();
        self.maps.insert(map.table_id(), Map { tables, columns });
        Some(())
    }

    pub fn forget_maps(&mut self) {
        self.maps.clear();
    }

    pub fn rows(
        &self,
        table_id: u64,
        images: Images,
        data: &[u8],
        is_compressed: bool,
        commit: &Commit,
        changes: &mut Changes,
    ) -> Option<()> {
        let Map { tables, columns } = self.maps.get(&table_id)?;
        for &index in tables {
            let (watched, layout) = (&self.survey.tables[index], &self.layouts[index]);
            let rows = columns.as_deref().map(|columns| Rows { watched, layout, columns, images });
            if rows.and_then(|rows| rows.read(data, is_compressed, commit, changes)).is_none() {
                changes.add_table(commit, watched);
            }
        }
        Some(())
    }
}

/// One event's rows, for one table of the survey.
struct Rows<'a> {
    watched: &'a Watched,
    layout: &'a HashMap<usize, (usize, Encoding)>,
    columns: &'a [Stored],
    images: Images,
}

impl Rows<'_> {
    fn read(
        &self,
        data: &[u8],
        is_compressed: bool,
        commit: &Commit,
        changes: &mut Changes,
    ) -> Option<()> {
        let mut data = ParseBuf(data);
        let count =
            data.checked_eat_lenenc_int().filter(|&count| count == self.columns.len() as u64)?;
        let mut bitmap = |is_there: bool| {
            if is_there {
                data.checked_eat(count.div_ceil(8) as usize).map(Some)
            } else {
                Some(None)
            }
        };
        let (before, after) =
            (bitmap(self.images != Images::Insert)?, bitmap(self.images != Images::Delete)?);
        let rows = inflate(data.0, is_compressed)?;
        let mut data = ParseBuf(&rows);
        while !data.is_empty() {
            let left = data.len();
            let old = match before {
                Some(present) => {
                    Some(self.image(&mut data, present, Row::unknown(self.watched), false)?)
                }
                None => None,
            };
            // A minimal image leaves out what an update has left alone.
            let mut kept = old.clone().unwrap_or_else(|| Row::unknown(self.watched));
            let generated =
                self.watched.columns.iter().enumerate().filter(|(_, column)| column.generated);
            generated.for_each(|(index, _)| kept.set(index, None));
            let new = match after {
                Some(present) => Some(self.image(
                    &mut data,
                    present,
                    kept,
                    self.images == Images::PartialUpdate,
                )?),
                None => None,
            };
            changes.add(commit, self.watched, old.as_ref(), new.as_ref());
            (data.len() < left).then_some(())?;
        }
        Some(())
    }

    fn image(
        &self,
        data: &mut ParseBuf,
        present: Present,
        mut row: Row,
        has_options: bool,
    ) -> Option<Row> {
        if has_options && data.checked_eat_lenenc_int()? & 1 == 1 {
            data.checked_eat(self.columns.iter().filter(|it| it.is_json()).count().div_ceil(8))?;
        }
        let columns =
            self.columns.iter().enumerate().filter(|(position, _)| is_set(present, *position));
        let nulls = data.checked_eat(columns.clone().count().div_ceil(8))?;
        for (index, (position, stored)) in columns.enumerate() {
            let value = if is_set(nulls, index) { None } else { Some(stored.take(data)?) };
            if let Some(&(watched, encoding)) = self.layout.get(&position) {
                row.set(watched, stored.cell(value, &self.watched.columns[watched].kind, encoding));
            }
        }
        Some(row)
    }
}
