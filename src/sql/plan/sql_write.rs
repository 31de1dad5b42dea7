//! Planning a route's `write`, `incr` and `delete`: their inputs, and how to tell what they change.

use toml::Spanned;

use super::Blame;
use super::dependencies::{Dependencies, watched_columns};
use super::inputs::{Input, inputs};
use super::table_route::require_transactions;
use crate::config::{Format, Problem, RouteConfig};
use crate::key::RouteId;
use crate::route::{Column, Kind, Route, TableEffects};
use crate::sql::catalog::{Catalog, Name, Table};
use crate::sql::stage::{Changes, Mutation, Probe, SqlWriter, Writer};
use crate::sql::statement::Statement;
use crate::sql::syntax::{Action, Syntax};
use crate::sql::template::Template;
use crate::sql::{Fault, Locking};

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Write,
    Incr,
    Delete,
}

pub async fn writer(
    catalog: &mut Catalog,
    dependencies: &Dependencies,
    route: &Route,
    config: &RouteConfig,
) -> Result<Writer, Problem> {
    let mut writer = SqlWriter::default();
    for (role, sql, slot) in [
        (Role::Write, &config.write, &mut writer.write),
        (Role::Incr, &config.incr, &mut writer.incr),
        (Role::Delete, &config.delete, &mut writer.delete),
    ] {
        if let Some(sql) = sql {
            *slot = Some(mutation(catalog, dependencies, route, role, sql).await?);
        }
    }
    Ok(if route.powers.changes_rows() { Writer::Sql(Box::new(writer)) } else { Writer::None })
}

async fn mutation(
    catalog: &mut Catalog,
    dependencies: &Dependencies,
    route: &Route,
    role: Role,
    sql: &Spanned<String>,
) -> Result<Mutation, Problem> {
    let template = super::template(catalog, sql)?;
    let syntax = Syntax::of(&template);
    let inputs = inputs(catalog, &route.pattern, &template, &syntax).await.blame(sql)?;
    let columns = inputs.into_iter().enumerate().map(|(at, input)| typed(route, role, at, input));
    let empty = Statement::new(catalog.dialect, columns.collect::<Result<_, _>>().blame(sql)?);
    let statement = empty.clone().template(&template);
    statement.verify(&mut *catalog.link).await.blame(sql)?;

    let reach = catalog.reach(syntax.relations.clone(), template.calls()).await.blame(sql)?;
    let names = reach.tables.iter().map(|it| Name::exact([it.schema.as_str(), &it.name]));
    let is_call = matches!(syntax.action, Action::Call);
    let changes = if reach.may_write_anywhere || is_call {
        Changes::Everything
    } else if let Some((table, changes)) =
        traced(catalog, dependencies, route, empty, &template, &syntax).await.blame(sql)?
    {
        require_transactions(&table).blame(sql)?;
        changes
    } else {
        reach.tables.iter().try_for_each(|table| require_transactions(table)).blame(sql)?;
        let tables = catalog.spread(names.collect()).await.blame(sql)?;
        let routes: Vec<RouteId> = dependencies.routes_on(&tables);
        if reach.hidden_by.is_some() { Changes::Everything } else { Changes::Routes(routes) }
    };
    let words = template.words().map(str::to_lowercase).collect();
    let assigned = match syntax.action {
        Action::Filtered { assigned: Some(assigned), .. }
        | Action::Insert { upserts: Some(assigned), .. } => {
            assigned.iter().map(|name| name.to_lowercase()).collect()
        }
        _ => words,
    };
    Ok(Mutation { statement, changes, counts_rows: !is_call, assigned })
}

fn typed(route: &Route, role: Role, position: usize, input: Input) -> Result<Column, String> {
    let (name, shape) = (input.name.as_str(), &route.shape);
    let output = match shape.format {
        Format::Value => shape.columns.first(),
        Format::Json | Format::Rows if name == "value" => None,
        _ => shape.position(name).map(|position| &shape.columns[position]),
    };
    let has_fields = matches!(shape.format, Format::Json | Format::Hash);
    let kind = match (route.parts.get(position), role, output.map(|column| &column.kind)) {
        (Some(part), ..) => part.kind.clone(),
        (_, Role::Incr, _) if name == "delta" => Kind::INT64,
        (_, Role::Write, output) if name == "value" || has_fields => {
            let marked = output.filter(|kind| **kind == Kind::Json);
            marked.or(input.kind.as_ref()).or(output).cloned().unwrap_or(Kind::Other)
        }
        (_, role, _) => {
            let other = match role {
                Role::Write => ", nor :value",
                Role::Incr => ", nor :delta",
                Role::Delete => "",
            };
            return Err(format!(":{name} is not a placeholder of {}{other}", route.name()));
        }
    };
    Ok(input.into_column(kind))
}

/// For a statement on one table whose changed rows can be named.
async fn traced(
    catalog: &mut Catalog,
    dependencies: &Dependencies,
    route: &Route,
    empty: Statement,
    template: &Template,
    syntax: &Syntax,
) -> Result<Option<(std::sync::Arc<Table>, Changes)>, Fault> {
    let (Action::Filtered { table, .. } | Action::Insert { table, .. }) = &syntax.action else {
        return Ok(None);
    };
    let Some(table) = catalog.table(table).await?.filter(|table| table.view.is_none()) else {
        return Ok(None);
    };
    let effects = dependencies.effects(catalog, &table).await?;
    let changes = match &syntax.action {
        Action::Filtered { alias, assigned, .. } => {
            let target =
                Target { table: &table, alias: alias.as_deref(), assigned: assigned.as_deref() };
            template.condition().and_then(|it| probed(route, &target, empty, &it, effects))
        }
        Action::Insert { listed, upserts, .. } => {
            inserted(&table, &empty.inputs, listed, upserts.as_deref(), effects)
        }
        _ => None,
    };
    if let Some(Changes::Probed(probe)) = &changes {
        probe.queries[0].verify(&mut *catalog.link).await?;
    }
    Ok(changes.map(|changes| (table, changes)))
}

struct Target<'a> {
    table: &'a Table,
    alias: Option<&'a str>,
    /// `None` for a DELETE.
    assigned: Option<&'a [String]>,
}

fn is_among(names: &[String], name: &str) -> bool {
    names.iter().any(|other| other.eq_ignore_ascii_case(name))
}

fn probed(
    route: &Route,
    &Target { table, alias, assigned }: &Target,
    empty: Statement,
    condition: &Template,
    effects: TableEffects,
) -> Option<Changes> {
    let (dialect, columns) = (empty.dialect, watched_columns(&effects, table));
    let set = assigned.unwrap_or_default();
    let moves = columns.iter().any(|column| column.generated || is_among(set, &column.name));
    // The condition finds the same rows afterwards only if the statement leaves its columns alone.
    let is_stable = !condition.words().any(|word| is_among(set, word));
    if moves && !is_stable {
        return None;
    }
    let from =
        alias.map_or(table.sql_name.clone(), |alias| format!("{} AS {alias}", table.sql_name));
    let outputs = match dialect.outputs(alias.unwrap_or(&table.sql_name), &columns) {
        none if none.is_empty() => "''".into(),
        outputs => outputs,
    };
    let query = empty.text(&format!("SELECT {outputs} FROM {from} WHERE ")).template(condition);
    Some(Changes::Probed(Box::new(Probe {
        queries: [Locking::Wait, Locking::NoWait]
            .map(|it| query.clone().text(dialect.lock_clause(it))),
        needs_only_key: condition.holes().all(|(name, _)| route.pattern.position(name).is_some()),
        deletes: assigned.is_none(),
        repeats: assigned.is_some() && is_stable && (moves || table.rewrites_rows),
        columns,
        effects,
    })))
}

fn inserted(
    table: &Table,
    inputs: &[Column],
    listed: &[(String, Option<String>)],
    upserts: Option<&[String]>,
    effects: TableEffects,
) -> Option<Changes> {
    let names: Vec<String> = listed.iter().map(|(name, _)| name.clone()).collect();
    let set = upserts.unwrap_or_default();
    if effects.on_update.iter().flat_map(|(columns, _)| columns).any(|name| is_among(set, name)) {
        return None;
    }
    // An upsert may hit an old row. A column of that row is known only if every unique key that
    // can collide holds it. A key that is not listed at all is a fresh id, and cannot.
    let can_collide = |key: &&Vec<String>| key.iter().any(|name| is_among(&names, name));
    let is_known = |name: &str| {
        let mut keys = table.unique_keys.iter().filter(can_collide).peekable();
        let is_in_every_key = keys.peek().is_some() && keys.all(|key| is_among(key, name));
        upserts.is_none() || is_in_every_key && !table.has_other_unique && !is_among(set, name)
    };
    let known =
        listed.iter().filter(|(name, _)| is_known(name)).filter_map(|(name, placeholder)| {
            let input =
                inputs.iter().position(|input| Some(&input.name) == placeholder.as_ref())?;
            Some((table.column(name)?.clone(), input))
        });
    let (columns, inputs) = known.unzip();
    Some(Changes::Inserted { columns, inputs, effects })
}
