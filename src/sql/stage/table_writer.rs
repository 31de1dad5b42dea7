//! Writes on a table route: lock and read the rows, decide in Rust, and write what changed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;
use smallvec::SmallVec;

use super::row_edits::{RowEdits, Verb};
use super::{Stage, fields};
use crate::clock::Moment;
use crate::error::{self, Error};
use crate::key::ByIdentity;
use crate::op::{self, Answer, Edit, Op, counter};
use crate::route::{Cell, Change, Column, Image, Route, TableEffects};
use crate::sql::catalog::Table;
use crate::sql::dialect::Dialect;
use crate::sql::link::{Link, Row};
use crate::sql::lookup::Lookup;
use crate::sql::{Fault, FaultKind, Locking, Step};
use crate::value::{Packed, Value};

pub struct TableWriter {
    edits: RowEdits,
    /// Each reads the route's columns, then the others that `effects` needs.
    locks: [Lookup; 2],
    effects: TableEffects,
    /// An update can move a row to other keys, so it is read again afterwards.
    watches_values: bool,
    inserts: bool,
}

/// What one step does to its row, and to which of the route's columns.
struct Decision {
    verb: Option<Verb>,
    cells: BTreeMap<usize, Cell>,
    answer: Answer,
}

impl TableWriter {
    pub fn new(
        dialect: Dialect,
        route: &Route,
        table: &Arc<Table>,
        key: &[Column],
        watched: Vec<Column>,
        effects: TableEffects,
        inserts: bool,
    ) -> TableWriter {
        let watches_values = watched.iter().any(|it| key.iter().all(|key| key.name != it.name));
        let others = watched.into_iter().filter(|it| route.shape.position(&it.name).is_none());
        let columns: Vec<Column> = route.shape.selected().into_iter().chain(others).collect();
        let lock = |locking| Lookup::of_table(dialect, table, key, columns.clone(), Some(locking));
        TableWriter {
            edits: RowEdits { dialect, table: table.clone(), key: key.to_vec() },
            locks: [Locking::Wait, Locking::NoWait].map(lock),
            effects,
            watches_values,
            inserts,
        }
    }

    pub fn has_triggers(&self) -> bool {
        self.edits.table.has_triggers
    }

    pub fn describe(&self) -> String {
        let triggers = "; keys that its triggers change elsewhere are left to `ttl`";
        format!("in shared transactions{}", if self.has_triggers() { triggers } else { "" })
    }

    pub async fn verify(&self, link: &mut dyn Link, route: &Route) -> Result<(), Fault> {
        self.locks[0].verify(link).await?;
        let is_written = |it: &&Column| !it.generated && self.key_position(&it.name).is_none();
        let all = route.shape.columns.iter().filter(is_written);
        let columns: Vec<Column> = all.filter(|it| !self.edits.is_counted(it)).cloned().collect();
        for (is_used, verb, columns) in [
            (route.powers.writes && !columns.is_empty(), Verb::Update, &columns[..]),
            (self.inserts, Verb::Insert, &columns),
            (route.powers.deletes, Verb::Delete, &[]),
        ] {
            if is_used {
                self.edits.statement(verb, columns).verify(link).await?;
            }
        }
        Ok(())
    }

    pub async fn apply(
        &self,
        stage: &mut Stage<'_>,
        route: &Route,
        steps: &[&Step],
    ) -> Result<Vec<error::Result<Answer>>, Fault> {
        let mut rows = IndexMap::<_, SmallVec<[usize; 1]>, ByIdentity>::default();
        steps
            .iter()
            .enumerate()
            .for_each(|(at, step)| rows.entry(step.key.place.identity).or_default().push(at));
        let keys: Vec<_> =
            rows.values().map(|own| route.key_cells(&steps[own[0]].key.text)).collect();
        let old = self.lock(stage, &keys).await?;
        let mut groups = BTreeMap::<(Verb, Vec<usize>), Vec<Row>>::new();
        let (mut answers, mut reread) = (vec![Ok(Answer::Nil); steps.len()], Vec::new());
        for (index, own) in rows.values().enumerate() {
            let was_absent =
                stage.absent.extract_if(.., |place| *place == steps[own[0]].key.place).count() > 0;
            if was_absent && old[index].is_some() {
                return Err(Fault::refused(op::CHANGED));
            }
            let (mut row, mut edit) = (old[index].as_deref().map(Cow::Borrowed), None);
            for &at in own {
                let decision =
                    self.decide(route, &steps[at].op, &keys[index], row.as_deref(), stage.now);
                answers[at] = decision.map(|Decision { verb, mut cells, answer }| {
                    if let Some(verb) = verb {
                        if own.len() > 1 {
                            self.foresee(&mut row, &cells);
                        }
                        edit.get_or_insert((verb, BTreeMap::new())).1.append(&mut cells);
                    }
                    answer
                });
            }
            let Some((verb, cells)) = edit else { continue };
            let values = keys[index].iter().chain(cells.values()).cloned().collect();
            groups.entry((verb, cells.into_keys().collect())).or_default().push(values);
            match (verb, old[index].as_deref().map(|row| self.image(row))) {
                (Verb::Delete, Some(row)) => self.cover(stage, Change::Delete(row)),
                (_, Some(row)) if !self.watches_values => {
                    self.cover(stage, Change::Update(row, row))
                }
                _ => reread.push(index),
            }
        }
        for ((verb, positions), rows) in groups {
            let columns: Vec<_> =
                positions.iter().map(|&at| self.locks[0].columns[at].clone()).collect();
            self.edits.run(stage.link, verb, &columns, &rows).await?;
        }
        let keys: Vec<_> = reread.iter().map(|&index| keys[index].clone()).collect();
        for (index, new) in reread.into_iter().zip(self.lock(stage, &keys).await?) {
            // MySQL gives a row with id 0 the next free id, for one.
            let lost =
                || Fault::new(FaultKind::Data, "the database stored the row under another key");
            let new = self.image(new.as_deref().ok_or_else(lost)?);
            let old = old[index].as_deref().map(|row| self.image(row));
            self.cover(stage, old.map_or(Change::Insert(new), |old| Change::Update(old, new)));
        }
        Ok(answers)
    }

    /// The row as the next step on it would have read it.
    fn foresee(&self, row: &mut Option<Cow<[Cell]>>, cells: &BTreeMap<usize, Cell>) {
        let row = row
            .get_or_insert_with(|| vec![Cell::Null; self.locks[0].columns.len()].into())
            .to_mut();
        cells.iter().for_each(|(&position, cell)| row[position] = cell.clone());
    }

    async fn lock(
        &self,
        stage: &mut Stage<'_>,
        keys: &[Vec<Cell>],
    ) -> Result<Vec<Option<Row>>, Fault> {
        let mut rows = vec![None; keys.len()];
        // A cell that cannot be presented must not stop the write that mends it.
        let mut each = |index: usize, row, _| rows[index] = Some(row);
        self.locks[stage.locking as usize].run(stage.link, keys, &mut each).await?;
        Ok(rows)
    }

    fn image<'a>(&'a self, cells: &'a [Cell]) -> Image<'a> {
        Image::new(&self.locks[0].columns, cells)
    }

    fn cover(&self, stage: &mut Stage, change: Change) {
        self.effects.cover(stage.router, change, &mut stage.affected);
    }

    fn key_position(&self, name: &str) -> Option<usize> {
        self.edits.key.iter().position(|column| column.name == name)
    }

    fn decide(
        &self,
        route: &Route,
        op: &Op,
        key: &[Cell],
        old: Option<&[Cell]>,
        now: Moment,
    ) -> error::Result<Decision> {
        let (shape, decision) =
            (&route.shape, |verb, cells, answer| Ok(Decision { verb, cells, answer }));
        let live =
            old.filter(|row| shape.expiry(row).ok().flatten().is_none_or(|expiry| now < expiry));
        if matches!(op, Op::Delete) {
            return decision(
                old.map(|_| Verb::Delete),
                BTreeMap::new(),
                Answer::Integer(live.is_some().into()),
            );
        }
        let current = live.filter(|_| !op.is_blind()).map_or(Packed::NIL, |row| shape.pack(row));
        let op::Decision { edit, mut deadline, answer } = op.decide(current.found())?;
        if edit == Edit::Keep && deadline.is_none() {
            return decision(None, BTreeMap::new(), answer);
        }
        check_min(route, op, &edit, &answer)?;
        let mut cells =
            self.cells(route, &edit, key, live).map_err(|cause| route.refusal(cause))?;
        // Nothing of an expired key comes back with the new one.
        if old.is_some() && live.is_none() {
            deadline.get_or_insert(Moment::NEVER);
            let is_value =
                |column: &Column| !column.generated && self.key_position(&column.name).is_none();
            for (position, _) in
                shape.columns.iter().enumerate().filter(|(_, column)| is_value(column))
            {
                cells.entry(position).or_insert(Cell::Null);
            }
        }
        if let Some((deadline, column)) = deadline.zip(shape.expires.as_ref()) {
            shape.position(&column.name).inspect(|position| _ = cells.remove(position));
            cells.insert(
                shape.columns.len(),
                shape.expiry_cell(deadline).map_err(|cause| route.refusal(cause))?,
            );
        }
        match old {
            Some(_) => decision((!cells.is_empty()).then_some(Verb::Update), cells, answer),
            None if self.inserts => decision(Some(Verb::Insert), cells, answer),
            None => Err(route.refusal("the key has no row, and `inserts` is not set")),
        }
    }

    fn cells(
        &self,
        route: &Route,
        edit: &Edit,
        key: &[Cell],
        old: Option<&[Cell]>,
    ) -> Result<BTreeMap<usize, Cell>, String> {
        let mut cells = BTreeMap::new();
        for field in fields::assignments(route, edit)? {
            let position = route.shape.position(&field.name);
            let stored = old.zip(position).map(|(row, position)| &row[position]);
            if let Some(part) = self.key_position(&field.name) {
                fields::check_against_key(route, &field, part, key, stored)?;
                continue;
            }
            let position = position.ok_or_else(|| fields::not_a_column(&field))?;
            let column = &route.shape.columns[position];
            let cell = field.cell(&column.kind);
            // What a read gave is taken back as it is, even if it could not be written anew.
            let is_unchanged = stored.is_some_and(|stored| field.repeats(stored));
            let is_whole_row = matches!(edit, Edit::Put(_)) && route.shape.columns.len() > 1;
            match column.generated {
                true if is_unchanged || is_whole_row => {}
                true => return Err(format!("`{}` is a generated column", column.name)),
                false
                    if is_unchanged
                        && (cell.as_ref().ok() != stored || self.edits.is_counted(column)) =>
                {
                    cells.remove(&position);
                }
                false => _ = cells.insert(position, cell?),
            }
        }
        Ok(cells)
    }
}

fn check_min(route: &Route, op: &Op, edit: &Edit, answer: &Answer) -> Result<(), Error> {
    match (op, edit, answer) {
        (Op::Increment { delta, .. }, _, Answer::Integer(sum)) => route.check_min(*delta < 0, *sum),
        (_, Edit::Put(value), _) if route.min.is_some() => counter(Value::String(value), None)
            .map_or(Ok(()), |number| route.check_min(true, number)),
        _ => Ok(()),
    }
}
