//! Running a route's own statement, with a look at the rows that it changes.

use super::Stage;
use crate::key::{RouteId, Scope};
use crate::route::{Cell, Change, Column, Image, TableEffects};
use crate::sql::Fault;
use crate::sql::dialect::Dialect;
use crate::sql::link::Row;
use crate::sql::statement::Statement;

/// A statement that changes more rows than this evicts whole routes.
const MAX_ROWS: usize = 10_000;

/// A statement's condition as a locking query.
pub struct RowQuery {
    /// By [`crate::sql::Locking`].
    pub statements: [Statement; 2],
    pub columns: Vec<Column>,
}

/// The row that a `write` is about to change, found by the key alone.
pub struct Target {
    pub rows: RowQuery,
    /// The input that is copied to each of the query's columns.
    pub inputs: Vec<usize>,
    pub may_insert: bool,
}

/// How to tell which keys a statement affects.
pub enum Changes {
    Probed(Box<Probe>),
    /// The inserted row's `columns` have the values of these `inputs`.
    Inserted {
        columns: Vec<Column>,
        inputs: Vec<usize>,
        effects: TableEffects,
    },
    Routes(Vec<RouteId>),
    Everything,
}

pub struct Probe {
    pub rows: RowQuery,
    pub effects: TableEffects,
    pub deletes: bool,
    /// The statement may change the query's columns, so they are read afterwards too.
    pub repeats: bool,
}

impl RowQuery {
    async fn run(
        &self,
        stage: &mut Stage<'_>,
        values: &[Cell],
        presents: bool,
    ) -> Result<Vec<Row>, Fault> {
        let (query, mut rows) = (&self.statements[stage.locking as usize], Vec::new());
        let mut each = |mut row: Row| {
            if presents {
                _ = query.dialect.present(&self.columns, &mut row);
            }
            rows.extend((rows.len() < MAX_ROWS).then_some(row));
        };
        query.run(stage.link, values, &mut each).await?;
        Ok(rows)
    }
}

impl Target {
    /// Locks the rows, and returns cells that can be written back unchanged.
    pub async fn lock(&self, stage: &mut Stage<'_>, key: &[Cell]) -> Result<Vec<Row>, Fault> {
        // SQLite would store a presented form as it is.
        self.rows.run(stage, key, self.rows.statements[0].dialect != Dialect::Sqlite).await
    }
}

impl Changes {
    /// Runs `statement`, and returns how many rows it matched.
    pub async fn run(
        &self,
        stage: &mut Stage<'_>,
        statement: &Statement,
        values: &[Cell],
    ) -> Result<u64, Fault> {
        match self {
            Changes::Probed(probe) => return probe.run(stage, statement, values).await,
            Changes::Inserted { columns, inputs, effects } => {
                let cells: Row = inputs.iter().map(|&input| values[input].clone()).collect();
                // A NULL may become a default or a new id.
                let columns = if cells.contains(&Cell::Null) { &[][..] } else { columns };
                effects.cover(
                    stage.router,
                    Change::Insert(Image::new(columns, &cells)),
                    &mut stage.affected,
                );
            }
            Changes::Routes(routes) => {
                stage.affected.extend(routes.iter().copied().map(Scope::Route))
            }
            Changes::Everything => {
                stage.affected.extend(stage.router.routes().iter().map(|it| Scope::Route(it.id)))
            }
        }
        statement.run(stage.link, values, &mut drop).await
    }
}

impl Probe {
    async fn run(
        &self,
        stage: &mut Stage<'_>,
        statement: &Statement,
        values: &[Cell],
    ) -> Result<u64, Fault> {
        let old = self.rows.run(stage, values, true).await?;
        let matched = statement.run(stage.link, values, &mut drop).await?;
        let repeated =
            if self.repeats { Some(self.rows.run(stage, values, true).await?) } else { None };
        let new = repeated.as_ref().unwrap_or(&old);
        let mut cover = |change| self.effects.cover(stage.router, change, &mut stage.affected);
        // A row that was committed after the probe has no image.
        if matched != old.len() as u64 || new.len() != old.len() {
            cover(Change::Unknown);
            return Ok(matched);
        }
        let image = |cells| Image::new(&self.rows.columns, cells);
        for (old, new) in old.iter().zip(new) {
            cover(if self.deletes {
                Change::Delete(image(old))
            } else {
                Change::Update(image(old), image(new))
            });
        }
        Ok(matched)
    }
}
