//! MySQL values to cells, and back. Rows are decoded from the binary protocol's own bytes, since
//! the driver's types would round decimals and read zero dates as NULL.

use sqlx::mysql::{MySqlArguments, MySqlRow};
use sqlx::query::Query;
use sqlx::{Column, MySql, Row, Type, TypeInfo};

use crate::route::{Cell, Kind, Zone};
use crate::sql::link::{Param, RowSink, cells};

pub fn bind(kind: &Kind, cell: &Cell) -> Result<Param, &'static str> {
    let text = match cell {
        Cell::Null => return Ok(Param::Text(None)),
        Cell::Bytes(bytes) => return Ok(Param::Bytes(bytes.clone())),
        Cell::Bare(text) | Cell::Text(text) => text,
    };
    let as_text = |text: &str| Param::Text(Some(text.into()));
    let as_integer = || text.parse().map(Param::Int).or(text.parse().map(Param::Unsigned));
    Ok(match (kind, cell) {
        (Kind::Decimal { .. } | Kind::Float { .. }, Cell::Text(_)) => {
            return Err("must be a finite number on MySQL");
        }
        // As a string it would be compared as a float.
        (Kind::Int { .. } | Kind::Other, Cell::Bare(_)) => as_integer().unwrap_or(as_text(text)),
        (Kind::Float { single: true }, _) => {
            text.parse::<f32>().map_or(as_text(text), |float| Param::Float(float.into()))
        }
        (Kind::Timestamp(Zone::Utc), _) => as_text(text.trim_end_matches("+00:00")),
        _ => as_text(text),
    })
}

pub(super) fn attach(
    query: Query<'_, MySql, MySqlArguments>,
    param: Param,
) -> Query<'_, MySql, MySqlArguments> {
    match param {
        Param::Text(text) => query.bind(text),
        Param::Int(number) => query.bind(number),
        Param::Unsigned(number) => query.bind(number),
        Param::Float(number) => query.bind(number),
        Param::Bytes(bytes) => query.bind(bytes),
        other => unreachable!("MySQL has no arrays: {other:?}"),
    }
}

pub(super) fn decode(row: &MySqlRow, each: RowSink) -> sqlx::Result<()> {
    cells(row, cell).map(each)
}

fn cell(row: &MySqlRow, index: usize) -> sqlx::Result<Cell> {
    let Ok(bytes) = row.try_get_unchecked::<&[u8], _>(index) else { return Ok(Cell::Null) };
    let info = row.column(index).type_info();
    let text = || String::from_utf8_lossy(bytes).into_owned();
    Ok(match info.name() {
        // TINYINT(1), which can hold any small number.
        "BOOLEAN" if <u8 as Type<MySql>>::compatible(info) => Cell::integer(little_endian(bytes)),
        "BOOLEAN" | "TINYINT" | "SMALLINT" | "MEDIUMINT" | "INT" | "BIGINT" => {
            let unused_bits = 64 - 8 * bytes.len().clamp(1, 8);
            Cell::integer((little_endian(bytes) as i64) << unused_bits >> unused_bits)
        }
        name if name == "YEAR" || name.ends_with(" UNSIGNED") => {
            Cell::integer(little_endian(bytes))
        }
        "BIT" => Cell::integer(bytes.iter().fold(0, |sum: u64, &byte| sum << 8 | u64::from(byte))),
        "FLOAT" => Cell::float(f32::from_bits(little_endian(bytes) as u32)),
        "DOUBLE" => Cell::float(f64::from_bits(little_endian(bytes))),
        "DECIMAL" => Cell::Bare(without_zero_fill(&text()).into()),
        "DATE" => Cell::Text(date(&padded(bytes))),
        "DATETIME" => Cell::Text(date_time(&padded(bytes))),
        "TIMESTAMP" => Cell::Text(date_time(&padded(bytes)) + "+00:00"),
        "TIME" => Cell::Text(span(&padded(bytes))),
        "JSON" | "SET" => Cell::Text(text()),
        // Text with a `_bin` collation is flagged as binary too; only the character set tells.
        _ if <str as Type<MySql>>::compatible(info) => Cell::Text(text()),
        _ => Cell::Bytes(bytes.into()),
    })
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

fn without_zero_fill(digits: &str) -> &str {
    let zeros = digits.len() - digits.trim_start_matches('0').len();
    let keeps_one = !digits[zeros..].starts_with(|next: char| next.is_ascii_digit());
    &digits[zeros.saturating_sub(keeps_one.into())..]
}

/// A time follows a length byte, and leaves out the zeros at its end.
fn padded(bytes: &[u8]) -> [u8; 12] {
    std::array::from_fn(|index| bytes.get(index + 1).copied().unwrap_or_default())
}

fn date(fields: &[u8; 12]) -> String {
    format!("{:04}-{:02}-{:02}", little_endian(&fields[..2]), fields[2], fields[3])
}

fn date_time(fields: &[u8; 12]) -> String {
    format!("{}T{}", date(fields), clock(fields[4].into(), &fields[5..11]))
}

fn span(fields: &[u8; 12]) -> String {
    let hours = little_endian(&fields[1..5]) * 24 + u64::from(fields[5]);
    format!("{}{}", if fields[0] == 1 { "-" } else { "" }, clock(hours, &fields[6..]))
}

/// `rest` holds minutes, seconds and microseconds.
fn clock(hours: u64, rest: &[u8]) -> String {
    let fraction = format!(".{:06}", little_endian(&rest[2..]));
    format!("{hours:02}:{:02}:{:02}{}", rest[0], rest[1], fraction.trim_end_matches(['0', '.']))
}
