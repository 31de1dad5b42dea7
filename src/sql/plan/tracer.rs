//! For a route's own statement on one table: how to find and lock the rows that it changes.

use super::dependencies::{Dependencies, watched_columns};
use crate::route::{Column, Route, TableEffects};
use crate::sql::catalog::{Catalog, Table};
use crate::sql::stage::{Changes, Probe, RowQuery, Target};
use crate::sql::statement::Statement;
use crate::sql::syntax::{Action, Syntax, Upsert};
use crate::sql::template::Template;
use crate::sql::{Fault, Locking};

pub struct Tracer<'a> {
    pub route: &'a Route,
    /// It has the statement's inputs, and no text.
    pub empty: Statement,
    pub template: &'a Template,
    pub syntax: &'a Syntax,
}

#[derive(Default)]
pub struct Traced {
    pub changes: Option<Changes>,
    pub target: Option<Target>,
    /// If it matches no row, it has done nothing.
    pub is_plain: bool,
}

fn is_among(names: &[String], name: &str) -> bool {
    names.iter().any(|other| other.eq_ignore_ascii_case(name))
}

impl Tracer<'_> {
    pub async fn trace(
        &self,
        catalog: &mut Catalog,
        dependencies: &Dependencies,
    ) -> Result<Traced, Fault> {
        let (Action::Filtered { table, .. } | Action::Insert { table, .. }) = &self.syntax.action
        else {
            return Ok(Traced::default());
        };
        let Some(table) = catalog.table(table).await?.filter(|table| table.view.is_none()) else {
            return Ok(Traced::default());
        };
        let effects = dependencies.effects(catalog, &table).await?;
        let (changes, target) = match (&self.syntax.action, self.template.condition()) {
            (Action::Filtered { alias, assigned, .. }, Some(condition)) => {
                let query = |columns| self.query(&table, alias.as_deref(), &condition, columns);
                let changes = probed(&table, assigned.as_deref(), &condition, effects, query);
                (changes, self.is_by_key(&condition).then(|| self.target(&table, false, query)))
            }
            (Action::Insert { listed, upsert, .. }, _) => {
                let keys = upsert.as_ref().map(|upsert| colliding_keys(&table, listed, upsert));
                let condition = keys.as_deref().and_then(|keys| self.condition_of(&table, keys));
                let target = |it| {
                    self.target(&table, true, |columns| self.query(&table, None, &it, columns))
                };
                (
                    self.inserted(&table, upsert.as_ref().zip(keys.as_deref()), effects),
                    condition.map(target),
                )
            }
            _ => (None, None),
        };
        let probe =
            if let Some(Changes::Probed(probe)) = &changes { Some(&probe.rows) } else { None };
        for query in probe.into_iter().chain(target.as_ref().map(|target| &target.rows)) {
            query.statements[0].verify(&mut *catalog.link).await?;
        }
        Ok(Traced { changes, target, is_plain: !table.has_triggers })
    }

    fn is_by_key(&self, condition: &Template) -> bool {
        condition.holes().all(|(name, _)| self.route.pattern.position(name).is_some())
    }

    fn query(
        &self,
        table: &Table,
        alias: Option<&str>,
        condition: &Template,
        columns: Vec<Column>,
    ) -> RowQuery {
        let (dialect, name) = (self.empty.dialect, &table.sql_name);
        let from = alias.map_or(name.clone(), |alias| format!("{name} AS {alias}"));
        let outputs = dialect.outputs(alias.unwrap_or(name), &columns);
        let head = format!(
            "SELECT {} FROM {from} WHERE ",
            if columns.is_empty() { "''" } else { &outputs }
        );
        let query = self.empty.clone().text(&head).template(condition);
        let statements =
            [Locking::Wait, Locking::NoWait].map(|it| query.clone().text(dialect.lock_clause(it)));
        RowQuery { statements, columns }
    }

    /// The columns that are given an input's value as it is, each with that input.
    fn copies(&self, table: &Table) -> impl Iterator<Item = (Column, usize)> {
        self.syntax.copies.iter().filter_map(|(column, name)| {
            Some((
                table.column(column)?.clone(),
                self.empty.inputs.iter().position(|it| it.name == *name)?,
            ))
        })
    }

    fn target(
        &self,
        table: &Table,
        may_insert: bool,
        query: impl Fn(Vec<Column>) -> RowQuery,
    ) -> Target {
        let (shape, inputs) = (&self.route.shape, &self.empty.inputs);
        let may_be_kept = |input: usize| shape.has_fields() || inputs[input].name != "value";
        let is_field =
            |&(_, input): &(Column, usize)| input >= self.route.parts.len() && may_be_kept(input);
        let (columns, inputs) = self.copies(table).filter(is_field).unzip();
        Target { rows: query(columns), inputs, may_insert }
    }

    /// The row that an upsert can hit, if there is just one and the key names it.
    fn condition_of(&self, table: &Table, keys: &[Vec<String>]) -> Option<Template> {
        let ([key], dialect) = (keys, self.empty.dialect) else { return None };
        let equation = |name: &String| {
            let (column, input) =
                self.copies(table).find(|(it, _)| it.name.eq_ignore_ascii_case(name))?;
            Some(format!("{} = :{}", dialect.quote(&column.name), self.empty.inputs[input].name))
        };
        let equations: Vec<_> = key.iter().map(equation).collect::<Option<_>>()?;
        Template::parse(dialect, &equations.join(" AND ")).ok().filter(|it| self.is_by_key(it))
    }

    fn inserted(
        &self,
        table: &Table,
        upsert: Option<(&Upsert, &[Vec<String>])>,
        effects: TableEffects,
    ) -> Option<Changes> {
        let set = upsert.map_or(&[][..], |(upsert, _)| &upsert.assigned);
        if effects.on_update.iter().flat_map(|(columns, _)| columns).any(|name| is_among(set, name))
        {
            return None;
        }
        // An upsert may hit an old row, of which only the columns that collided are known.
        let is_known = |(column, _): &(Column, usize)| {
            let collides = |(_, keys): (_, &[Vec<String>])| {
                !keys.is_empty() && keys.iter().all(|key| is_among(key, &column.name))
            };
            upsert.is_none_or(collides) && !is_among(set, &column.name)
        };
        let (columns, inputs) = self.copies(table).filter(is_known).unzip();
        Some(Changes::Inserted { columns, inputs, effects })
    }
}

/// The unique keys on which an upsert can hit an old row; none if they cannot be told.
fn colliding_keys(table: &Table, listed: &[String], upsert: &Upsert) -> Vec<Vec<String>> {
    let is_fresh =
        |name: &String| table.auto_increment.as_ref() == Some(name) && !is_among(listed, name);
    match &upsert.key {
        Some(key) => vec![key.clone()],
        None if table.has_other_unique => Vec::new(),
        None => table.unique_keys.iter().filter(|key| !key.iter().any(is_fresh)).cloned().collect(),
    }
}

/// `assigned` is `None` for a DELETE.
fn probed(
    table: &Table,
    assigned: Option<&[String]>,
    condition: &Template,
    effects: TableEffects,
    query: impl Fn(Vec<Column>) -> RowQuery,
) -> Option<Changes> {
    let (columns, set) = (watched_columns(&effects, table), assigned.unwrap_or_default());
    let moves = columns.iter().any(|column| column.generated || is_among(set, &column.name));
    // The condition finds the same rows afterwards only if the statement leaves its columns alone.
    let is_stable = !condition.words().any(|word| is_among(set, word));
    let repeats = assigned.is_some() && is_stable && (moves || table.rewrites_rows);
    let probe = Probe { rows: query(columns), effects, deletes: assigned.is_none(), repeats };
    (is_stable || !moves).then(|| Changes::Probed(Box::new(probe)))
}
