//! The triggers that log which rows change. They count only while they are exactly as written here.

use std::collections::HashMap;

use crate::feed::{Cover, Coverage, Need};
use crate::sql::{Dialect, Fault, Link, Survey, Template, Watched, texts};

pub const TABLE: &str = "forebay_changes";
const MAX_COLUMNS: usize = 16;
/// The table trims itself, whether or not anyone reads it.
const KEPT_ROWS: usize = 200_000;

/// Each column of each unique index: the index, its text, the column, and its collation.
const UNIQUE_KEYS: &str = "
    SELECT '', '', name, '' FROM pragma_table_info(?1) WHERE pk > 0
        AND NOT EXISTS (SELECT 1 FROM pragma_index_list(?1) WHERE origin = 'pk')
    UNION ALL SELECT l.name, (SELECT sql FROM sqlite_schema WHERE name = l.name AND l.partial), i.name, i.coll
    FROM pragma_index_list(?1) l, pragma_index_xinfo(l.name) i WHERE l.`unique` AND i.key ORDER BY 1, 3";

/// Each object's name, with its CREATE statement.
type Objects = Vec<(String, String)>;

fn quote(name: &str) -> String {
    Dialect::Sqlite.quote(name)
}

fn log_table() -> Objects {
    let values: String = (0..MAX_COLUMNS).map(|index| format!(", c{index}")).collect();
    let trim = format!(
        "CREATE TRIGGER {TABLE}_trim AFTER INSERT ON {TABLE} WHEN NEW.id % 1024 = 0 \
         BEGIN DELETE FROM {TABLE} WHERE id < NEW.id - {KEPT_ROWS}; END"
    );
    vec![
        (
            TABLE.into(),
            format!(
                "CREATE TABLE {TABLE} (id INTEGER PRIMARY KEY AUTOINCREMENT, name, is_keyed{values})"
            ),
        ),
        (format!("{TABLE}_trim"), trim),
    ]
}

/// The rows that a new one would collide with, as a condition for each unique key; `None` for a key
/// on an expression. OR REPLACE deletes such rows and fires no trigger for them.
fn collisions(watched: &Watched, keys: &[[String; 4]]) -> Option<Vec<String>> {
    let equation = |[_, _, column, collation]: &[String; 4]| {
        let name = quote(&watched.table.column(column).filter(|it| !it.generated)?.name);
        let collate = if collation.is_empty() {
            String::new()
        } else {
            format!(" COLLATE {}", quote(collation))
        };
        Some(format!("{name} = NEW.{name}{collate}"))
    };
    let condition = |key: &[[String; 4]]| {
        let mut terms: Vec<_> = key.iter().map(equation).collect::<Option<_>>()?;
        // A partial index serves only a query that repeats its condition.
        if !key[0][1].is_empty() {
            terms.push(format!(
                "({})",
                Template::parse(Dialect::Sqlite, &key[0][1]).ok()?.condition()?.text.trim()
            ));
        }
        Some(terms.join(" AND "))
    };
    keys.chunk_by(|a, b| a[0] == b[0]).map(condition).collect()
}

fn triggers(watched: &Watched, keys: &[[String; 4]]) -> Objects {
    let (name, table) = (&watched.table.name, &watched.table.sql_name);
    let literal = format!("'{}'", name.replace('\'', "''"));
    let log = |row: &str, source: &str| {
        let targets: String =
            (0..watched.columns.len()).map(|index| format!(", c{index}")).collect();
        let values: String =
            watched.columns.iter().map(|it| format!(", {row}{}", quote(&it.name))).collect();
        format!(
            "INSERT INTO {TABLE} (name, is_keyed{targets}) SELECT {literal}, 1{values}{source};"
        )
    };
    let moves: Vec<_> = watched
        .columns
        .iter()
        .map(|it| format!("OLD.{0} IS NOT NEW.{0} COLLATE BINARY", quote(&it.name)))
        .collect();
    let if_moved =
        format!(" WHERE {}", if moves.is_empty() { "0".into() } else { moves.join(" OR ") });
    let mut bodies = vec![
        ("insert", "AFTER INSERT".to_owned(), log("NEW.", "")),
        (
            "update",
            "AFTER UPDATE".into(),
            format!("{} {}", log("NEW.", ""), log("OLD.", &if_moved)),
        ),
        ("delete", "AFTER DELETE".into(), log("OLD.", "")),
    ];
    let (replaced, event) = match collisions(watched, keys) {
        Some(conditions) => {
            let mut columns: Vec<_> = keys.iter().map(|key| quote(&key[2])).collect();
            columns.sort();
            columns.dedup();
            // A row can also collide by coming to meet a partial index's condition.
            let is_partial = keys.iter().any(|key| !key[1].is_empty());
            let logs: Vec<_> =
                conditions.iter().map(|it| log("", &format!(" FROM {table} WHERE {it}"))).collect();
            (
                logs.join(" "),
                if is_partial { String::new() } else { format!(" OF {}", columns.join(", ")) },
            )
        }
        None => {
            (format!("INSERT INTO {TABLE} (name, is_keyed) VALUES ({literal}, 0);"), String::new())
        }
    };
    if !keys.is_empty() && !watched.columns.is_empty() {
        bodies.push(("before_insert", "BEFORE INSERT".into(), replaced.clone()));
        bodies.push(("before_update", format!("BEFORE UPDATE{event}"), replaced));
    }
    let trigger = |(suffix, event, body)| {
        let own = format!("forebay_{suffix}_{name}");
        let sql = format!("CREATE TRIGGER {} {event} ON {table} BEGIN {body} END", quote(&own));
        (own, sql)
    };
    bodies.into_iter().map(trigger).collect()
}

pub async fn inspect(link: &mut dyn Link, survey: &Survey) -> Result<Coverage, Fault> {
    let existing =
        texts(link, "SELECT name, sql FROM sqlite_schema WHERE name GLOB 'forebay_*'", &[]).await?;
    let existing: HashMap<_, _> = existing.into_iter().map(|[name, sql]| (name, sql)).collect();
    let repairs = |objects: Objects| -> Vec<String> {
        let wrong = objects.into_iter().filter(|(name, sql)| existing.get(name) != Some(sql));
        let kind = |name: &str| if name == TABLE { "TABLE" } else { "TRIGGER" };
        wrong
            .flat_map(|(name, sql)| {
                [format!("DROP {} IF EXISTS {}", kind(&name), quote(&name)), sql]
            })
            .collect()
    };
    let (mut coverage, for_table) = (Coverage::default(), repairs(log_table()));
    let has_table = for_table.is_empty();
    if !has_table && !survey.tables.is_empty() {
        coverage.needs.push(Need::new(format!("there is no table {TABLE}"), for_table));
    }
    for watched in &survey.tables {
        let name = &watched.table.name;
        let is_virtual =
            "SELECT '' FROM sqlite_schema WHERE name = ?1 AND sql LIKE 'CREATE VIRTUAL %'";
        if watched.columns.len() > MAX_COLUMNS || !link.rows(is_virtual, &[name]).await?.is_empty()
        {
            coverage.tables.push(Cover::Routes);
            continue;
        }
        let sql = repairs(triggers(watched, &texts(link, UNIQUE_KEYS, &[name]).await?));
        coverage.tables.push(if has_table && sql.is_empty() { Cover::Keys } else { Cover::Routes });
        coverage.needs.extend(
            (!sql.is_empty())
                .then(|| Need::new(format!("{name} has no triggers that log its keys"), sql)),
        );
    }
    Ok(coverage)
}
