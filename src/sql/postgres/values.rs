//! PostgreSQL values to cells, and back.

use std::fmt::Write;

use sqlx::postgres::types::Oid;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{Column as _, Postgres, Row};

use crate::route::{Cell, Column, Kind};
use crate::sql::link::Param;

const BYTEA: Oid = Oid(17);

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
        Cell::Bytes(bytes) => Ok(Some(bytes.iter().fold(String::from("\\x"), |mut hex, byte| {
            _ = write!(hex, "{byte:02x}");
            hex
        }))),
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

/// Only text and bytea are selected, but a `write` may return anything, which nobody reads.
pub(super) fn decode(row: &PgRow, index: usize) -> sqlx::Result<Cell> {
    let Some(bytes) = row.try_get_raw(index)?.as_bytes().ok() else { return Ok(Cell::Null) };
    let is_text = row.column(index).type_info().oid() != Some(BYTEA);
    Ok(match is_text.then(|| str::from_utf8(bytes)) {
        Some(Ok(text)) => Cell::Text(text.into()),
        _ => Cell::Bytes(bytes.into()),
    })
}
