//! The `information_schema` of MySQL and MariaDB.

use sqlparser::tokenizer::{Token, Tokenizer};
use sqlx::{AssertSqlSafe, Column as _, Executor, SqlSafeStr, Statement};

use super::{MySql, to_fault};
use crate::route::{Column, Fold, Kind, Zone};
use crate::sql::Fault;
use crate::sql::catalog::{Cascade, Name, Routine, Table};
use crate::sql::dialect::Dialect;
use crate::sql::link::{Described, texts};

const TABLE: &str = "
    SELECT table_schema, table_name, table_type, e.transactions
    FROM information_schema.tables t LEFT JOIN information_schema.engines e ON e.engine = t.engine
    WHERE table_schema = ? AND table_name = ?";

const COLUMNS: &str = "
    SELECT column_name, data_type, column_type, character_maximum_length, numeric_precision,
        numeric_scale, collation_name, extra
    FROM information_schema.columns WHERE table_schema = ? AND table_name = ?
    ORDER BY ordinal_position";

/// A unique prefix makes the whole column unique, but rows can collide on it without being equal.
const UNIQUE_KEYS: &str = "
    SELECT index_name, column_name, sub_part FROM information_schema.statistics
    WHERE table_schema = ? AND table_name = ? AND non_unique = 0 ORDER BY index_name, seq_in_index";

const VIEW: &str = "
    SELECT view_definition FROM information_schema.views WHERE table_schema = ? AND table_name = ?";

const TRIGGERS: &str = "
    SELECT trigger_name FROM information_schema.triggers
    WHERE event_object_schema = ? AND event_object_table = ?";

/// A user who may only read the child can see its foreign key but not the key's rules.
const CASCADES: &str = "
    SELECT k.constraint_name, k.{other}table_schema, k.{other}table_name, k.referenced_column_name,
        r.delete_rule, r.update_rule
    FROM information_schema.key_column_usage k
    LEFT JOIN information_schema.referential_constraints r
        ON r.constraint_schema = k.constraint_schema AND r.constraint_name = k.constraint_name
        AND r.table_name = k.table_name
    WHERE k.{own}table_schema = ? AND k.{own}table_name = ? AND k.referenced_table_name IS NOT NULL
    ORDER BY 2, 3, 1";

const ROUTINE: &str = "
    SELECT is_deterministic = 'NO' AND sql_data_access IN ('CONTAINS SQL', 'MODIFIES SQL DATA')
    FROM information_schema.routines WHERE routine_name = ? AND routine_schema <> 'sys'";

pub(super) async fn table(link: &mut MySql, name: &Name) -> Result<Option<Table>, Fault> {
    let [current] = texts(link, "SELECT DATABASE()", &[]).await?.pop().unwrap_or_default();
    let (schema, name) = name.split();
    let schema = if schema.is_empty() { &current } else { schema };
    let found = texts(link, TABLE, &[schema, name]).await?.pop();
    let Some([schema, name, table_type, transactions]) = found else {
        return Ok(None);
    };
    let id = [schema.as_str(), &name];
    let sql_name = id.map(|part| Dialect::MySql.quote(part)).join(".");
    let has_triggers = !texts::<1>(link, TRIGGERS, &id).await?.is_empty();
    let mut table = Table { has_triggers, rewrites_rows: has_triggers, ..Table::default() };
    let mut definition = String::new();
    if table_type == "VIEW" {
        let [query] = texts(link, VIEW, &id).await?.pop().unwrap_or_default();
        table.view = Some(query);
    } else if let Ok(mut shown) = texts(link, &format!("SHOW CREATE TABLE {sql_name}"), &[]).await {
        [_, definition] = shown.pop().unwrap_or_default();
    }
    for [name, ty, spelled, length, precision, scale, collation, extra] in
        texts(link, COLUMNS, &id).await?
    {
        // MariaDB's JSON is text with a check.
        let is_json =
            definition.contains(&format!("(json_valid({}))", Dialect::MySql.quote(&name)));
        let ty = if is_json { "json" } else { &ty };
        let kind =
            kind(ty, &spelled, [&length, &precision, &scale].map(|it| it.parse().ok()), &collation);
        let generated = extra.contains("VIRTUAL GENERATED") || extra.contains("STORED GENERATED");
        if extra.contains("auto_increment") {
            table.auto_increment = Some(name.clone());
        }
        table.rewrites_rows |= extra.contains("on update");
        table.columns.push(Column { name, kind, cast: None, generated });
    }
    let keys: Vec<[String; 3]> = texts(link, UNIQUE_KEYS, &id).await?;
    table.has_other_unique = keys.iter().any(|[.., prefix]| !prefix.is_empty());
    table.set_unique_keys(
        &keys.into_iter().map(|[key, column, _]| [key, column]).collect::<Vec<_>>(),
    );
    let (family, cannot_roll_back) = (sql_name.clone(), transactions == "NO");
    Ok(Some(Table { schema, name, sql_name, family, cannot_roll_back, ..table }))
}

fn kind(ty: &str, spelled: &str, sizes: [Option<i64>; 3], collation: &str) -> Kind {
    let [length, precision, scale] = sizes;
    let int = |bits| Kind::int(bits, !spelled.contains("unsigned"));
    let (fold, length) = (fold(collation), length.map(|length| length as usize));
    match ty {
        "tinyint" => int(8),
        "smallint" => int(16),
        "mediumint" => int(24),
        "int" => int(32),
        "bigint" => int(64),
        "bit" => Kind::int(precision.unwrap_or(64) as u32, false),
        // The server would read 24 as 2024.
        "year" => Kind::Int { min: 1901, max: 2155 },
        "decimal" => Kind::Decimal { digits: precision.zip(scale) },
        "float" | "double" => Kind::Float { single: ty == "float" },
        "enum" => Kind::Text { fold, max_chars: None, labels: Some(labels(spelled).into()) },
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" | "set" => {
            Kind::Text { fold, max_chars: length, labels: None }
        }
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" | "geometry"
        | "point" | "linestring" | "polygon" | "vector" => Kind::Binary { max_bytes: length },
        "uuid" => Kind::Uuid,
        "date" => Kind::Date,
        "time" => Kind::Time { max_hours: 839 },
        "datetime" => Kind::Timestamp(Zone::None),
        "timestamp" => Kind::Timestamp(Zone::Utc),
        "json" => Kind::Json,
        _ => Kind::Other,
    }
}

/// A collation for one language can equate even ASCII letters, such as `i` and `j`.
fn fold(collation: &str) -> Fold {
    let words: Vec<&str> = collation.split('_').skip(1).collect();
    let is_neutral = |word: &&str| {
        ["general", "unicode", "swedish", "520", "0900", "uca1400", "nopad"].contains(word)
            || ["ai", "as", "ci", "cs"].contains(word)
    };
    match words.last() {
        Some(&"bin") => Fold::Padded,
        Some(_) if words.iter().all(is_neutral) => Fold::Ascii,
        _ => Fold::Unknown,
    }
}

/// The labels in `enum('a','b')`.
fn labels(spelled: &str) -> Vec<String> {
    let tokens = Tokenizer::new(Dialect::MySql.grammar(), spelled).tokenize().unwrap_or_default();
    let label =
        |token| if let Token::SingleQuotedString(label) = token { Some(label) } else { None };
    tokens.into_iter().filter_map(label).collect()
}

/// The keys that refer to `table`, or with `upward` its own.
pub(super) async fn cascades(
    link: &mut MySql,
    table: &Table,
    upward: bool,
) -> Result<Vec<Cascade>, Fault> {
    let (own, other) = if upward { ("", "referenced_") } else { ("referenced_", "") };
    let sql = CASCADES.replace("{own}", own).replace("{other}", other);
    Ok(Cascade::from_rows(&texts(link, &sql, &[&table.schema, &table.name]).await?))
}

pub(super) async fn routine(link: &mut MySql, name: &str) -> Result<Option<Routine>, Fault> {
    let found = texts(link, ROUTINE, &[name]).await?;
    let may_write = found.iter().any(|[may_write]| may_write == "1");
    Ok((!found.is_empty()).then_some(Routine { may_write }))
}

pub(super) async fn describe(link: &mut MySql, sql: &str) -> Result<Described, Fault> {
    let prepared = link.connection.prepare(AssertSqlSafe(sql).into_sql_str()).await;
    let column = |column: &sqlx::mysql::MySqlColumn| {
        let is_json = sqlx::TypeInfo::name(column.type_info()) == "JSON";
        Column::computed(column.name(), if is_json { Kind::Json } else { Kind::Other })
    };
    let statement = prepared.map_err(to_fault)?;
    Ok(Described::untyped(statement.columns(), column))
}
