//! SQLite's schema table and pragmas.

use sqlx::{AssertSqlSafe, Column as _, Executor, SqlSafeStr, Statement};

use super::{Sqlite, to_fault};
use crate::route::{Column, Fold, Kind, Zone};
use crate::sql::Fault;
use crate::sql::catalog::{Cascade, Name, Table};
use crate::sql::dialect::Dialect;
use crate::sql::link::{Described, texts};

/// The triggers of `forebay setup` write to no table of the user's.
const TABLE: &str = "
    SELECT name, type, sql, EXISTS (
        SELECT 1 FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = s.name COLLATE NOCASE
            AND name NOT GLOB 'forebay_*')
    FROM sqlite_schema s WHERE type IN ('table', 'view') AND name = ?1 COLLATE NOCASE";

/// `hidden` is 1 for a virtual table's hidden column, and above that for a generated one.
const COLUMNS: &str = "SELECT name, type, hidden > 1 FROM pragma_table_xinfo(?1) WHERE hidden <> 1";

/// An INTEGER PRIMARY KEY has no index.
const UNIQUE_KEYS: &str = "
    SELECT '', name FROM pragma_table_info(?1) WHERE pk > 0
    UNION ALL SELECT l.name, CASE WHEN NOT l.partial THEN i.name END
    FROM pragma_index_list(?1) l, pragma_index_info(l.name) i WHERE l.`unique` ORDER BY 1";

/// A key that names no columns refers to the primary key.
const CASCADES: &str = "
    SELECT k.id, 'main', s.name, p.name, k.on_delete, k.on_update
    FROM sqlite_schema s, pragma_foreign_key_list(s.name) k, pragma_table_xinfo(?1) p
    WHERE s.type = 'table' AND k.`table` = ?1 COLLATE NOCASE
        AND coalesce(p.name = k.`to` COLLATE NOCASE, p.pk = k.seq + 1)
    ORDER BY s.name, k.id";

pub(super) async fn table(link: &mut Sqlite, name: &Name) -> Result<Option<Table>, Fault> {
    let (schema, name) = name.split();
    let found = texts(link, TABLE, &[name]).await?.pop();
    let is_main = schema.is_empty() || schema.eq_ignore_ascii_case("main");
    let Some([name, ty, definition, triggers]) = found.filter(|_| is_main) else { return Ok(None) };
    let (upper, is_view) = (definition.to_ascii_uppercase(), ty == "view");
    // No pragma gives a column's collation. NOCASE and RTRIM are the ones that there are.
    let fold = if is_view || upper.contains("COLLATE") { Fold::AsciiOnly } else { Fold::Exact };
    let mut table = Table {
        sql_name: Dialect::Sqlite.quote(&name),
        family: name.clone(),
        has_triggers: triggers == "1",
        rewrites_rows: triggers == "1",
        // ON CONFLICT REPLACE, that is.
        replaces_rows: upper
            .split_whitespace()
            .any(|word| word.trim_end_matches([',', ')']) == "REPLACE"),
        view: is_view.then_some(definition),
        ..Table::default()
    };
    for [name, declared, generated] in texts(link, COLUMNS, &[&name]).await? {
        let kind = kind(&declared.to_ascii_uppercase(), fold);
        table.columns.push(Column { name, kind, cast: None, generated: generated == "1" });
    }
    table.set_unique_keys(&texts(link, UNIQUE_KEYS, &[&name]).await?);
    Ok(Some(Table { name, ..table }))
}

/// SQLite's rules of affinity first, then the names that they leave as NUMERIC.
fn kind(declared: &str, fold: Fold) -> Kind {
    let has = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    let mut sizes = declared.split(['(', ',', ')']).skip(1).map_while(|it| it.trim().parse().ok());
    let (size, scale): (Option<u32>, Option<u32>) = (sizes.next(), sizes.next());
    let length = size.map(|length| length as usize);
    match declared.split('(').next().unwrap_or_default().trim() {
        _ if has(&["INTERVAL", "POINT"]) => Kind::Other,
        _ if has(&["INT"]) && has(&["UNSIGNED"]) => Kind::int(63, false),
        _ if has(&["INT"]) => Kind::INT64,
        _ if has(&["CHAR", "CLOB", "TEXT"]) => Kind::Text { fold, max_chars: length, labels: None },
        _ if has(&["BLOB", "BINARY", "BYTEA"]) => Kind::Binary { max_bytes: length },
        _ if has(&["REAL", "FLOA", "DOUB"]) => Kind::Float { single: false },
        _ if has(&["DATETIME", "TIMESTAMP"]) => Kind::Timestamp(Zone::Either),
        "DECIMAL" | "NUMERIC" => {
            Kind::Decimal { digits: size.map(|size| (size.into(), scale.unwrap_or(0).into())) }
        }
        "BOOL" | "BOOLEAN" => Kind::Bool,
        "UUID" => Kind::Uuid,
        "DATE" => Kind::Date,
        "TIME" => Kind::Time { max_hours: 24 },
        "JSON" | "JSONB" => Kind::Json,
        _ => Kind::Other,
    }
}

pub(super) async fn cascades(link: &mut Sqlite, table: &Table) -> Result<Vec<Cascade>, Fault> {
    Ok(Cascade::from_rows(&texts(link, CASCADES, &[&table.name]).await?))
}

pub(super) async fn describe(link: &mut Sqlite, sql: &str) -> Result<Described, Fault> {
    let prepared = link.connection.prepare(AssertSqlSafe(sql).into_sql_str()).await;
    let statement = prepared.map_err(to_fault)?;
    Ok(Described::untyped(statement.columns(), |it| Column::computed(it.name(), Kind::Other)))
}
