//! PostgreSQL values to cells, and back.

use sqlx::postgres::types::Oid;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{Column as _, Postgres, Row};

use crate::route::{Cell, Column, Kind};
use crate::sql::link::{Param, RowSink, cells};

const BYTEA: Oid = Oid(17);
const BYTEA_ARRAY: Oid = Oid(1001);
/// The name of the first column of [`packed`].
const PACKED: &str = "forebay packed";

/// A parameter is declared as text and cast on the server: the driver would otherwise send text
/// where the server expects another type's binary form. The cast has no length, which would cut.
pub fn input(column: &Column, source: &str) -> String {
    match (&column.cast, &column.kind) {
        (None, _) => source.into(),
        (Some(cast), Kind::Nested) => format!(
            "(SELECT x FROM json_to_record(json_build_object('x', {source}::text::json)) \
             AS r(x {cast}))::{cast}"
        ),
        (Some(cast), _) => format!("({source}::text::{cast})"),
    }
}

/// Kinds whose own text is not the form that routes give.
fn goes_through_json(kind: &Kind) -> bool {
    matches!(kind, Kind::Date | Kind::Timestamp(_) | Kind::Nested | Kind::Other)
}

pub fn output(column: &Column, source: &str) -> String {
    match &column.kind {
        Kind::Binary { .. } => format!("{source}::bytea"),
        kind if goes_through_json(kind) => format!("to_json({source})::text"),
        _ => format!("{source}::text"),
    }
}

pub fn present(kind: &Kind, cell: &mut Cell) {
    let Cell::Text(text) = cell else { return };
    let text = std::mem::take(text);
    *cell = match kind {
        Kind::Int { .. } | Kind::Decimal { .. } | Kind::Float { .. } => Cell::number(text),
        Kind::Bool => Cell::Bare(text),
        _ if goes_through_json(kind) => {
            serde_json::from_str(&text).map_or_else(|_| Cell::Bare(text), Cell::Text)
        }
        _ => Cell::Text(text),
    };
}

pub fn text(cell: &Cell) -> Result<Option<String>, &'static str> {
    match cell {
        Cell::Null => Ok(None),
        Cell::Bare(text) | Cell::Text(text) if text.contains('\0') => {
            Err("must not hold a NUL character on PostgreSQL")
        }
        Cell::Bare(text) | Cell::Text(text) => Ok(Some(text.clone())),
        Cell::Bytes(bytes) => Ok(Some(format!("\\x{}", hex::encode(bytes)))),
    }
}

pub(super) fn attach(
    query: Query<'_, Postgres, PgArguments>,
    param: Param,
) -> Query<'_, Postgres, PgArguments> {
    match param {
        Param::Text(text) => query.bind(text),
        Param::Texts(texts) => query.bind(texts),
        Param::Ints(numbers) => query.bind(numbers),
        other => unreachable!("PostgreSQL is given text, not {other:?}"),
    }
}

/// `query` as one row, with an array for each of its columns. Both the server and the driver spend
/// more on a row's message than on its values.
pub fn packed(query: &str, columns: usize) -> String {
    let names: Vec<_> = (0..columns).map(|index| format!("c{index}")).collect();
    let rest: String = names[1..].iter().map(|name| format!(", array_agg({name})")).collect();
    format!("SELECT array_agg(c0) AS \"{PACKED}\"{rest} FROM ({query}) AS r({})", names.join(", "))
}

pub(super) fn decode(row: &PgRow, each: RowSink) -> sqlx::Result<()> {
    if row.columns().first().is_none_or(|first| first.name() != PACKED) {
        return cells(row, cell).map(each);
    }
    let columns = (0..row.len()).map(|index| Ok(array(row, index)?.into_iter()));
    let mut columns = columns.collect::<sqlx::Result<Vec<_>>>()?;
    for _ in 0..columns[0].len() {
        each(columns.iter_mut().map(|column| column.next().unwrap_or(Cell::Null)).collect());
    }
    Ok(())
}

fn array(row: &PgRow, index: usize) -> sqlx::Result<Vec<Cell>> {
    let is_text = row.column(index).type_info().oid() != Some(BYTEA_ARRAY);
    let cell = |bytes: Vec<u8>| match is_text {
        true => Cell::from_utf8(bytes),
        false => Cell::Bytes(bytes),
    };
    let items: Option<Vec<Option<Vec<u8>>>> = row.try_get_unchecked(index)?;
    Ok(items.unwrap_or_default().into_iter().map(|item| item.map_or(Cell::Null, cell)).collect())
}

/// Only text and bytea are selected, but a `write` may return anything, which nobody reads.
fn cell(row: &PgRow, index: usize) -> sqlx::Result<Cell> {
    let Some(bytes) = row.try_get_raw(index)?.as_bytes().ok() else { return Ok(Cell::Null) };
    let is_text = row.column(index).type_info().oid() != Some(BYTEA);
    Ok(if is_text { Cell::from_utf8(bytes.into()) } else { Cell::Bytes(bytes.into()) })
}
