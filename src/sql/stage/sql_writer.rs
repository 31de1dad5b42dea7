//! Writes on a SQL route: the route's own statements, with a look at the rows that they change.

use super::{Stage, fields};
use crate::config::Format;
use crate::error::{self, Error, excerpt};
use crate::key::{RouteId, Scope};
use crate::op::{Answer, Decision, Edit, Op, counter};
use crate::route::{Assignment, Cell, Change, Column, Image, Route, TableEffects};
use crate::sql::link::Row;
use crate::sql::statement::Statement;
use crate::sql::{Fault, FaultKind, Step};
use crate::value::{Found, Packed};

/// A statement that changes more rows than this evicts whole routes.
const MAX_PROBED_ROWS: usize = 10_000;

#[derive(Default)]
pub struct SqlWriter {
    pub write: Option<Mutation>,
    pub incr: Option<Mutation>,
    pub delete: Option<Mutation>,
}

pub struct Mutation {
    /// Its first inputs are the key's.
    pub statement: Statement,
    pub changes: Changes,
    /// False for a call, where no count shows whether a row matched.
    pub counts_rows: bool,
    /// The names, in lower case, of the columns that it may set.
    pub assigned: Vec<String>,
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

/// The statement's condition as a locking query.
pub struct Probe {
    /// By [`crate::sql::Locking`].
    pub queries: [Statement; 2],
    pub columns: Vec<Column>,
    pub effects: TableEffects,
    pub needs_only_key: bool,
    pub deletes: bool,
    /// The statement may change `columns`, so they are read afterwards too.
    pub repeats: bool,
}

/// A step that is refused leaves the transaction as it was; a fault does not.
enum Stop {
    Refused(Error),
    Failed(Fault),
}

impl From<Error> for Stop {
    fn from(refusal: Error) -> Stop {
        Stop::Refused(refusal)
    }
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Stop {
        Stop::Failed(fault)
    }
}

impl SqlWriter {
    pub fn describe(&self) -> String {
        let all = [("write", &self.write), ("incr", &self.incr), ("delete", &self.delete)];
        let describe = |(name, mutation): (&str, &Option<Mutation>)| {
            Some(match mutation.as_ref()?.changes {
                Changes::Probed(_) | Changes::Inserted { .. } => {
                    format!("`{name}` is traced to its rows")
                }
                Changes::Routes(_) => format!("`{name}` evicts the routes on its tables whole"),
                Changes::Everything => {
                    format!("`{name}` may write anywhere, so it evicts every route")
                }
            })
        };
        all.into_iter().filter_map(describe).collect::<Vec<_>>().join("; ")
    }

    pub async fn apply(
        &self,
        stage: &mut Stage<'_>,
        route: &Route,
        step: &Step,
    ) -> Result<error::Result<Answer>, Fault> {
        let key = route.key_cells(&step.key.text);
        let outcome = match (&step.op, &self.delete, &self.incr, &self.write) {
            (Op::Delete, Some(delete), ..) => delete
                .run(stage, &key, None)
                .await
                .map(|rows| Answer::Integer(rows as i64))
                .map_err(Stop::from),
            (Op::Increment { field, delta }, _, Some(incr), _) => {
                incr.increment(stage, route, key, field.as_deref(), *delta).await
            }
            (op, .., Some(write)) => write.write(stage, route, key, op).await,
            _ => unreachable!("a route's powers were checked"),
        };
        match outcome {
            Ok(answer) => Ok(Ok(answer)),
            Err(Stop::Refused(refusal)) => Ok(Err(refusal)),
            Err(Stop::Failed(fault)) => Err(fault),
        }
    }
}

impl Mutation {
    async fn write(
        &self,
        stage: &mut Stage<'_>,
        route: &Route,
        key: Row,
        op: &Op,
    ) -> Result<Answer, Stop> {
        let (mut locked, mut row) = (None, None);
        let has_fields = matches!(route.shape.format, Format::Json | Format::Hash);
        if !op.is_blind() || has_fields {
            if let Changes::Probed(probe) = &self.changes
                && probe.needs_only_key
            {
                locked = Some(probe.run(stage, &key).await?);
            }
            row = read(stage, route, &key).await?;
        }
        let current = row.as_ref().map_or_else(|| route.shape.empty(), |it| it.0.clone());
        let Decision { edit, answer, .. } = op.decide(Found::lasting(current.view()))?;
        if edit != Edit::Keep {
            let row = row.as_ref().map(|it| &it.1[..]);
            let values =
                self.values(route, key, &edit, row).map_err(|cause| route.refusal(cause))?;
            self.run_on_a_row(stage, route, &values, locked).await?;
        }
        Ok(answer)
    }

    async fn increment(
        &self,
        stage: &mut Stage<'_>,
        route: &Route,
        key: Row,
        field: Option<&[u8]>,
        delta: i64,
    ) -> Result<Answer, Stop> {
        let is_set =
            |name: &[u8]| self.assigned.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(name));
        if let Some(field) = field.filter(|field| !is_set(field)) {
            return Err(route
                .refusal(format_args!("`incr` does not set `{}`", excerpt(field)))
                .into());
        }
        let values: Row = key.iter().cloned().chain([Cell::integer(delta)]).collect();
        // Only the result shows whether the statement may stand.
        stage.link.script("SAVEPOINT counter").await?;
        let attempt = async {
            self.run_on_a_row(stage, route, &values, None).await?;
            let value = read(stage, route, &key).await?.map_or(Packed::NIL, |it| it.0);
            let sum = counter(value.view(), field)?;
            route.check_min(delta < 0, sum)?;
            Ok(Answer::Integer(sum))
        };
        let outcome = attempt.await;
        match &outcome {
            Ok(_) => stage.link.script("RELEASE SAVEPOINT counter").await?,
            Err(Stop::Refused(_)) => {
                stage
                    .link
                    .script("ROLLBACK TO SAVEPOINT counter; RELEASE SAVEPOINT counter")
                    .await?;
            }
            Err(Stop::Failed(_)) => {}
        }
        outcome
    }

    /// A cell for each input. A field that the value does not name keeps what `row` has.
    fn values(
        &self,
        route: &Route,
        mut values: Row,
        edit: &Edit,
        row: Option<&[Cell]>,
    ) -> Result<Row, String> {
        let (shape, inputs) = (&route.shape, &self.statement.inputs[values.len()..]);
        let whole = match edit {
            Edit::Put(value) => Some(Assignment::own("value", value)),
            _ => None,
        };
        let takes_whole = whole.is_some() && inputs.iter().any(|input| input.name == "value");
        let given = match shape.format {
            Format::Json | Format::Hash => fields::assignments(route, edit)?,
            Format::Value | Format::Rows => Vec::new(),
        };
        let stored = |name: &str| row.zip(shape.position(name)).map(|(row, at)| &row[at]);
        for field in &given {
            let is_input = takes_whole || inputs.iter().any(|input| input.name == field.name);
            match (route.pattern.position(&field.name), stored(&field.name)) {
                (Some(part), stored) => {
                    fields::check_against_key(route, field, part, &values, stored)?
                }
                (_, stored) if is_input || stored.is_some_and(|it| field.repeats(it)) => {}
                _ if shape.position(&field.name).is_none() => {
                    return Err(fields::not_a_column(field));
                }
                // With no row yet there is nothing to compare: the database fills the column in.
                (_, None) if whole.is_some() => {}
                _ => return Err(format!("`write` does not set `{}`", field.shown())),
            }
        }
        for Column { name, kind, .. } in inputs {
            let whole = whole.as_ref().filter(|_| name == "value");
            values.push(match whole.or(given.iter().rfind(|field| field.name == *name)) {
                Some(field) => field.cell(kind)?,
                None if shape.position(name).is_some() => {
                    stored(name).cloned().unwrap_or(Cell::Null)
                }
                None => return Err(format!("`write` needs the field `{name}`")),
            });
        }
        Ok(values)
    }

    async fn run_on_a_row(
        &self,
        stage: &mut Stage<'_>,
        route: &Route,
        values: &[Cell],
        locked: Option<Vec<Row>>,
    ) -> Result<(), Stop> {
        match self.run(stage, values, locked).await? {
            0 => Err(route.refusal("the statement matched no row").into()),
            _ => Ok(()),
        }
    }

    /// `locked` holds the probe's rows, if it has run already. Returns the rows that matched.
    async fn run(
        &self,
        stage: &mut Stage<'_>,
        values: &[Cell],
        mut locked: Option<Vec<Row>>,
    ) -> Result<u64, Fault> {
        if let (Changes::Probed(probe), None) = (&self.changes, &locked) {
            locked = Some(probe.run(stage, values).await?);
        }
        let matched = self.statement.run(stage.link, values, &mut drop).await?;
        match &self.changes {
            Changes::Probed(probe) => {
                probe.cover(stage, values, &locked.unwrap_or_default(), matched).await?;
            }
            Changes::Inserted { columns, inputs, effects } => {
                let cells: Row = inputs.iter().map(|&input| values[input].clone()).collect();
                // A NULL may have become a default or a new id.
                let change = match cells.contains(&Cell::Null) {
                    true => Change::Insert(Image { columns: &[], cells: &[] }),
                    false => Change::Insert(Image { columns, cells: &cells }),
                };
                effects.cover(stage.router, change, &mut stage.affected);
            }
            Changes::Routes(routes) => {
                stage.affected.extend(routes.iter().copied().map(Scope::Route))
            }
            Changes::Everything => {
                stage.affected.extend(stage.router.routes().iter().map(|it| Scope::Route(it.id)));
            }
        }
        Ok(if self.counts_rows { matched } else { 1 })
    }
}

impl Probe {
    async fn run(&self, stage: &mut Stage<'_>, values: &[Cell]) -> Result<Vec<Row>, Fault> {
        let (query, mut rows) = (&self.queries[stage.locking as usize], Vec::new());
        let mut each = |mut row: Row| {
            _ = query.dialect.present(&self.columns, &mut row);
            rows.extend((rows.len() < MAX_PROBED_ROWS).then_some(row));
        };
        query.run(stage.link, values, &mut each).await?;
        Ok(rows)
    }

    async fn cover(
        &self,
        stage: &mut Stage<'_>,
        values: &[Cell],
        old: &[Row],
        matched: u64,
    ) -> Result<(), Fault> {
        let repeated = if self.repeats { Some(self.run(stage, values).await?) } else { None };
        let new = repeated.as_deref().unwrap_or(old);
        let mut cover = |change| self.effects.cover(stage.router, change, &mut stage.affected);
        // A row that was committed after the probe has no image.
        if matched != old.len() as u64 || new.len() != old.len() {
            cover(Change::Unknown);
            return Ok(());
        }
        let image = |cells| Image { columns: &self.columns, cells };
        for (old, new) in old.iter().zip(new) {
            cover(if self.deletes {
                Change::Delete(image(old))
            } else {
                Change::Update(image(old), image(new))
            });
        }
        Ok(())
    }
}

/// What the route's `read` gives inside the transaction: the value, and its last row.
async fn read(
    stage: &mut Stage<'_>,
    route: &Route,
    key: &[Cell],
) -> Result<Option<(Packed, Row)>, Fault> {
    let (mut value, mut last) = (crate::route::Collector::default(), Vec::new());
    let mut each = |_, row: Row, outcome: Result<(), String>| {
        value.add(&route.shape, outcome.map(|()| &row[..]), stage.limit_bytes);
        last = row;
    };
    stage.plans[route.id.index()].read.run(stage.link, &[key.to_vec()], &mut each).await?;
    let value =
        value.finish().map_err(|cause| Fault::new(FaultKind::Data, route.trouble(&cause)))?;
    Ok(value.map(|value| (value, last)))
}
