//! SQLite values to cells, and back. Any column can hold any storage class.

use sqlx::query::Query;
use sqlx::sqlite::{SqliteArguments, SqliteRow};
use sqlx::{Row, Sqlite, TypeInfo, ValueRef};

use crate::route::{Cell, Decimal, Kind};
use crate::sql::link::{Param, RowSink, cells};

pub fn bind(kind: &Kind, cell: &Cell) -> Result<Param, &'static str> {
    match (kind, cell) {
        (_, Cell::Null) => Ok(Param::Text(None)),
        (_, Cell::Bytes(bytes)) => Ok(Param::Bytes(bytes.clone())),
        (Kind::Float { .. }, Cell::Bare(text) | Cell::Text(text)) => {
            let float = text.parse::<f64>().ok().filter(|float| !float.is_nan());
            float.map(Param::Float).ok_or("must not be NaN, which SQLite stores as NULL")
        }
        (Kind::Decimal { .. }, Cell::Text(_)) => Err("must be a finite number on SQLite"),
        (Kind::Json, Cell::Bare(text)) | (_, Cell::Text(text)) => {
            Ok(Param::Text(Some(text.clone())))
        }
        (_, Cell::Bare(text)) if text == "true" || text == "false" => {
            Ok(Param::Int((text == "true").into()))
        }
        (_, Cell::Bare(text)) => {
            exact_number(text).ok_or("has more digits than SQLite keeps; a TEXT column holds them")
        }
    }
}

fn exact_number(text: &str) -> Option<Param> {
    let number = Decimal::parse(text)?;
    if let Some(integer) = number.to_int().and_then(|integer| integer.try_into().ok()) {
        return Some(Param::Int(integer));
    }
    let float = text.parse::<f64>().ok()?;
    (Decimal::parse(&format!("{float:e}"))? == number).then_some(Param::Float(float))
}

pub fn present(kind: &Kind, cell: &mut Cell) {
    match (kind, &mut *cell) {
        (Kind::Bool, Cell::Bare(digit)) if digit == "0" || digit == "1" => {
            *digit = (digit == "1").to_string();
        }
        (Kind::Timestamp(_), Cell::Text(text)) if text.as_bytes().get(10) == Some(&b' ') => {
            text.replace_range(10..11, "T");
        }
        (Kind::Binary { .. }, Cell::Text(text)) => *cell = Cell::Bytes(text.as_bytes().into()),
        _ => {}
    }
}

pub(super) fn attach(
    query: Query<'_, Sqlite, SqliteArguments>,
    param: Param,
) -> Query<'_, Sqlite, SqliteArguments> {
    match param {
        Param::Text(text) => query.bind(text),
        Param::Int(number) => query.bind(number),
        Param::Float(number) => query.bind(number),
        Param::Bytes(bytes) => query.bind(bytes),
        other => unreachable!("SQLite has no type for {other:?}"),
    }
}

pub(super) fn decode(row: &SqliteRow, each: RowSink) -> sqlx::Result<()> {
    cells(row, cell).map(each)
}

fn cell(row: &SqliteRow, index: usize) -> sqlx::Result<Cell> {
    let value = row.try_get_raw(index)?;
    if value.is_null() {
        return Ok(Cell::Null);
    }
    Ok(match value.type_info().name() {
        "INTEGER" => Cell::integer(row.try_get_unchecked::<i64, _>(index)?),
        "REAL" => Cell::float(row.try_get_unchecked::<f64, _>(index)?),
        "TEXT" => Cell::from_utf8(row.try_get_unchecked(index)?),
        _ => Cell::Bytes(row.try_get_unchecked(index)?),
    })
}
