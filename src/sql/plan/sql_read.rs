//! Planning a route's `read`.

use toml::Spanned;

use super::inputs::inputs;
use super::{Blame, Draft};
use crate::config::{Format, Problem, RouteConfig};
use crate::key::RouteId;
use crate::route::{Column, Declared, Kind, Pattern, Shape};
use crate::sql::Fault;
use crate::sql::catalog::Catalog;
use crate::sql::dialect::Dialect;
use crate::sql::lookup::Lookup;
use crate::sql::statement::Statement;
use crate::sql::syntax::{Order, Syntax};
use crate::sql::template::Template;

pub async fn draft(
    catalog: &mut Catalog,
    id: RouteId,
    pattern: Pattern,
    config: &RouteConfig,
    sql: &Spanned<String>,
) -> Result<Draft, Problem> {
    let query = super::template(catalog, sql)?;
    let syntax = Syntax::of(&query);
    if syntax.is_query() == Some(false) {
        return Err(Problem::at(sql, "`read` must be a query"));
    }
    if let Some((name, _)) = query.holes().find(|(name, _)| pattern.position(name).is_none()) {
        return Err(Problem::at(
            sql,
            format!(":{name} is not a placeholder of {}", pattern.text()),
        ));
    }
    // A wrong name in the query is the likelier fault than a placeholder with no type.
    let inputs = inputs(catalog, &pattern, &query, &syntax).await.blame(sql)?;
    let untyped = |it: &super::inputs::Input| Column {
        cast: it.cast.clone(),
        ..Column::computed(&it.name, Kind::Other)
    };
    let probe = Statement::new(catalog.dialect, inputs.iter().map(untyped).collect());
    let mut columns = catalog.outputs(&probe.template(&query).sql()).await.blame(sql)?;
    let names: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
    let take = |name: &Spanned<String>| {
        let position = names.iter().position(|it| it == name.get_ref());
        position
            .map(|at| columns.remove(at))
            .ok_or_else(|| Problem::at(name, format!("`read` must select `{name}`")))
    };
    let expires = config.expires.as_ref().map(take).transpose()?;
    if columns.is_empty() {
        return Err(Problem::at(sql, "`read` selects no column"));
    }

    let is_used = |name: &str| query.holes().any(|(used, _)| used == name);
    let kinds =
        inputs.iter().zip(pattern.placeholders()).map(|(input, slot)| match slot.declared {
            None if !is_used(&input.name) => Some(Kind::text(crate::route::Fold::Exact)),
            // The server says "text" of whatever it cannot place.
            Some(Declared::Int | Declared::Uuid) if input.kind == Some(Kind::Other) => None,
            _ => input.kind.clone(),
        });
    let parts = super::parts(&pattern, config, kinds)?;
    let typed =
        inputs.into_iter().zip(&parts).map(|(input, part)| input.into_column(part.kind.clone()));
    let empty = Statement::new(catalog.dialect, typed.collect());
    let shape = super::shape(config, columns, expires)?;
    let read = lookup(catalog, empty, &query, &syntax, &shape, &names).await.blame(sql)?;

    let route = super::route(id, pattern, config, parts, shape);
    Ok(Draft { route, read: Some(read), table: None })
}

async fn lookup(
    catalog: &mut Catalog,
    empty: Statement,
    query: &Template,
    syntax: &Syntax,
    shape: &Shape,
    names: &[String],
) -> Result<Lookup, Fault> {
    let (dialect, columns) = (catalog.dialect, shape.selected());
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    // An enum sorts by its labels' positions, but a union turns it into text.
    let sorts_alike = |&(position, _): &(usize, bool)| {
        !matches!(columns[position].kind, Kind::Text { labels: Some(_), .. })
    };
    // Only PostgreSQL keeps the order of a subquery; elsewhere it is asked for again outside.
    let order = match syntax.order(&names) {
        _ if dialect == Dialect::Postgres || shape.format != Format::Rows => Vec::new(),
        Order::None => Vec::new(),
        Order::ByOutput(terms) if terms.iter().all(sorts_alike) => terms,
        _ => return Ok(Lookup::unbatched(empty.template(query), columns)),
    };
    // Inside a subquery, the database may give an expression another name.
    let nested = empty.clone().text("SELECT * FROM (").template(query).text(") AS q");
    let inner = catalog.link.describe(&nested.sql()).await?.columns;
    let renamed = |column: &Column| {
        let inner = names.iter().zip(&inner).find(|(name, _)| **name == column.name);
        Column { name: inner.map_or(column, |(_, inner)| inner).name.clone(), ..column.clone() }
    };
    let outputs = dialect.outputs("q", &columns.iter().map(renamed).collect::<Vec<_>>());
    Ok(Lookup::of_query(empty, query, &outputs, columns, &order))
}
