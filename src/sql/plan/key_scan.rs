//! The queries that list a route's keys, for its filter and for warming it.

use toml::Spanned;

use super::{Blame, template};
use crate::config::{Problem, RouteConfig};
use crate::route::{Column, KeyMap, Route};
use crate::sql::catalog::{Catalog, Table};
use crate::sql::dialect::Dialect;

#[derive(Clone)]
pub struct KeyScan {
    pub count: String,
    pub list: String,
    pub columns: Vec<Column>,
    pub map: KeyMap,
}

/// One for each [`crate::sql::Listing`], where the route has it.
pub async fn plan(
    catalog: &mut Catalog,
    route: &Route,
    config: &RouteConfig,
    table: Option<(&Table, &[Column])>,
) -> Result<[Option<KeyScan>; 2], Problem> {
    let all = match &config.keys {
        Some(sql) => Some(of_query(catalog, route, "keys", sql).await?),
        None => table.map(|(table, key)| of(catalog.dialect, route, &table.sql_name, key.into())),
    };
    let warm = match config.warm_query() {
        Some(sql) => Some(of_query(catalog, route, "warm", &sql).await?),
        None => all.clone(),
    };
    if route.warm && warm.is_none() && !route.parts.is_empty() {
        let advice = "on a route with `read`, `warm` is a query that lists keys, or needs `keys`";
        return Err(Problem::at(&config.key, advice));
    }
    Ok([all, warm])
}

async fn of_query(
    catalog: &mut Catalog,
    route: &Route,
    setting: &str,
    sql: &Spanned<String>,
) -> Result<KeyScan, Problem> {
    let query = template(catalog, sql)?;
    if let Some((name, _)) = query.holes().next() {
        return Err(Problem::at(sql, format!("`{setting}` lists keys, so it takes no :{name}")));
    }
    let source = format!("({})", query.text);
    let columns = catalog.outputs(&format!("SELECT * FROM {source} AS q")).await.blame(sql)?;
    // By name where each placeholder has its namesake, or else in order.
    let slots = route.pattern.placeholders();
    let named = slots.iter().map(|slot| columns.iter().find(|it| it.name == slot.name).cloned());
    let columns = named.collect::<Option<Vec<_>>>().unwrap_or(columns);
    if columns.len() != slots.len() {
        let name = route.name();
        let advice = format!("`{setting}` must select one column for each placeholder of {name}");
        return Err(Problem::at(sql, advice));
    }
    Ok(of(catalog.dialect, route, &source, columns))
}

fn of(dialect: Dialect, route: &Route, source: &str, columns: Vec<Column>) -> KeyScan {
    let cast = if dialect == Dialect::Postgres { "::text" } else { "" };
    KeyScan {
        count: format!("SELECT count(*){cast} FROM {source} AS q"),
        list: format!("SELECT {} FROM {source} AS q", dialect.outputs("q", &columns)),
        map: KeyMap::direct(route.id, columns.iter().map(|column| column.name.clone())),
        columns,
    }
}
