//! Planning a route's `write`, `incr` and `delete`.

use toml::Spanned;

use super::Blame;
use super::dependencies::Dependencies;
use super::inputs::{Input, inputs};
use super::table_route::require_transactions;
use super::tracer::{Traced, Tracer};
use crate::config::{Format, Problem, RouteConfig};
use crate::route::{Column, Kind, Route};
use crate::sql::catalog::Catalog;
use crate::sql::stage::{Changes, Mutation, SqlWriter, Writer};
use crate::sql::statement::Statement;
use crate::sql::syntax::{Action, Syntax};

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
    if let Some(Column { name, .. }) = route.shape.expires.as_ref().filter(|_| role == Role::Write)
        && empty.inputs.iter().all(|input| input.name != *name)
    {
        return Err(Problem::at(sql, format!("with `expires`, `write` must store :{name}")));
    }
    let statement = empty.clone().template(&template);
    statement.verify(&mut *catalog.link).await.blame(sql)?;

    let reach = catalog.reach_of(&template).await.blame(sql)?;
    reach.tables.iter().try_for_each(|table| require_transactions(table)).blame(sql)?;
    let tracer = Tracer { route, empty, template: &template, syntax: &syntax };
    let Traced { changes, target, is_plain } =
        tracer.trace(catalog, dependencies).await.blame(sql)?;
    let is_call = matches!(syntax.action, Action::Call);
    let changes = match changes {
        _ if reach.may_write_anywhere || is_call => Changes::Everything,
        Some(changes) => changes,
        None if reach.hidden_by.is_some() => Changes::Everything,
        None => {
            let names = reach.tables.iter().map(|it| it.exact_name());
            Changes::Routes(
                dependencies.routes_on(&catalog.spread(names.collect()).await.blame(sql)?),
            )
        }
    };
    let assigned = match syntax.action {
        Action::Filtered { assigned: Some(assigned), .. } => assigned,
        Action::Insert { upsert: Some(upsert), .. } => upsert.assigned,
        _ => template.words().map(Into::into).collect(),
    };
    Ok(Mutation { statement, changes, target, is_call, is_plain, assigned })
}

fn typed(route: &Route, role: Role, position: usize, input: Input) -> Result<Column, String> {
    let (name, shape) = (input.name.as_str(), &route.shape);
    let output = match shape.format {
        Format::Value => shape.columns.first(),
        Format::Json | Format::Rows if name == "value" => None,
        _ => shape.position(name).map(|position| &shape.columns[position]),
    };
    let kind = match (route.parts.get(position), role, output.map(|column| &column.kind)) {
        (Some(part), ..) => part.kind.clone(),
        (_, Role::Write, _)
            if let Some(column) = shape.expires.as_ref().filter(|it| it.name == name) =>
        {
            column.kind.clone()
        }
        (_, Role::Incr, _) if name == "delta" => Kind::INT64,
        (_, Role::Write, output) if name == "value" || shape.has_fields() => {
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
