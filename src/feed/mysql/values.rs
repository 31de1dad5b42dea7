//! Values as the binlog stores them, to the cells that a query would give. Only the catalog knows
//! whether a number is signed, what an enum's index means, and which bytes are text.

use jiff::tz::Offset;
use mysql_async::Value;
use mysql_async::binlog::events::TableMapEvent;
use mysql_async::binlog::value::BinlogValue;
use mysql_async::consts::ColumnType::{self, *};
use mysql_common::io::ParseBuf;
use smallvec::SmallVec;

use crate::route::{Cell, Kind};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Utf8,
    /// It agrees with UTF-8 on ASCII only.
    Legacy,
    Wide,
}

/// One column's type, as a table map gives it.
pub struct Stored {
    ty: ColumnType,
    metadata: SmallVec<[u8; 4]>,
}

impl Encoding {
    pub fn of(charset: &str) -> Encoding {
        match charset {
            "ucs2" | "utf16" | "utf16le" | "utf32" | "swe7" => Encoding::Wide,
            _ if charset.starts_with("utf8") => Encoding::Utf8,
            _ => Encoding::Legacy,
        }
    }
}

fn big_endian(bytes: &[u8]) -> i128 {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | i128::from(byte))
}

fn little_endian(bytes: &[u8]) -> i128 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | i128::from(byte))
}

/// TIME is one biased number: hours, minutes and seconds in 3 bytes, and then the fraction.
fn time(bytes: &[u8]) -> Option<String> {
    let fraction_bytes = bytes.len().checked_sub(3)?;
    let signed = big_endian(bytes) - (1 << (8 * bytes.len() - 1));
    let (whole, fraction) =
        (signed.abs() >> (8 * fraction_bytes), signed.abs() % (1 << (8 * fraction_bytes)));
    let fraction = format!(".{fraction:0width$}", width = 2 * fraction_bytes);
    let (sign, fraction) =
        (if signed < 0 { "-" } else { "" }, fraction.trim_end_matches(['0', '.']));
    Some(format!("{sign}{:02}:{:02}:{:02}{fraction}", whole >> 12, whole >> 6 & 63, whole & 63))
}

impl Stored {
    /// `None` for the old time types, whose length depends on a precision that is not logged.
    pub fn of(map: &TableMapEvent, index: usize) -> Option<Stored> {
        let (ty, metadata) =
            (map.get_column_type(index).ok()??, map.get_column_metadata(index)?.into());
        let is_old = matches!(ty, MYSQL_TYPE_TIME | MYSQL_TYPE_DATETIME | MYSQL_TYPE_TIMESTAMP);
        (!is_old).then_some(Stored { ty, metadata })
    }

    pub fn is_json(&self) -> bool {
        self.ty == MYSQL_TYPE_JSON
    }

    fn parse<'a>(&'a self, data: &mut ParseBuf<'a>) -> Option<BinlogValue<'a>> {
        data.parse((self.ty, &self.metadata[..], false, false)).ok()
    }

    /// Takes one value's bytes. Large ones are passed over without a copy.
    pub fn take<'a>(&self, data: &mut ParseBuf<'a>) -> Option<&'a [u8]> {
        let length = match self.ty {
            MYSQL_TYPE_BLOB | MYSQL_TYPE_GEOMETRY | MYSQL_TYPE_JSON | MYSQL_TYPE_VECTOR => {
                let head = usize::from(*self.metadata.first()?);
                head + little_endian(data.0.get(..head)?) as usize
            }
            MYSQL_TYPE_TIME2 => 3 + usize::from(*self.metadata.first()?).div_ceil(2),
            _ => {
                let mut rest = ParseBuf(data.0);
                self.parse(&mut rest)?;
                data.len() - rest.len()
            }
        };
        data.checked_eat(length)
    }

    /// `bytes` is `None` for NULL. Returns `None` if the value cannot be told.
    pub fn cell(&self, bytes: Option<&[u8]>, kind: &Kind, encoding: Encoding) -> Option<Cell> {
        let Some(bytes) = bytes else { return Some(Cell::Null) };
        let text = match (self.ty, kind) {
            (MYSQL_TYPE_BIT, _) => return Some(Cell::integer(big_endian(bytes))),
            (
                MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG
                | MYSQL_TYPE_LONGLONG,
                Kind::Int { min, .. },
            ) => {
                let unused_bits = if *min < 0 { 128 - 8 * bytes.len() } else { 0 };
                return Some(Cell::integer(little_endian(bytes) << unused_bits >> unused_bits));
            }
            (MYSQL_TYPE_ENUM, Kind::Text { labels: Some(labels), .. }) => {
                return labels
                    .get((little_endian(bytes) as usize).checked_sub(1)?)
                    .cloned()
                    .map(Cell::Text);
            }
            (MYSQL_TYPE_TIME2, _) => time(bytes)?,
            (MYSQL_TYPE_TIMESTAMP2, _) => {
                let (seconds, fraction) = bytes.split_at_checked(4)?;
                let nanos = big_endian(fraction) * 10i128.pow(9 - 2 * fraction.len() as u32);
                let instant =
                    jiff::Timestamp::new(big_endian(seconds) as i64, nanos.try_into().ok()?).ok();
                Offset::UTC.to_datetime(instant.filter(|it| !it.is_zero())?).to_string()
            }
            (MYSQL_TYPE_SET | MYSQL_TYPE_JSON, _) => return None,
            _ => match self.parse(&mut ParseBuf(bytes))? {
                BinlogValue::Value(Value::Bytes(content)) => {
                    return self.content(content, kind, encoding);
                }
                BinlogValue::Value(Value::Date(year, month, day, hour, minute, second, micros)) => {
                    let time = format!("T{hour:02}:{minute:02}:{second:02}.{micros:06}");
                    format!(
                        "{year:04}-{month:02}-{day:02}{}",
                        if *kind == Kind::Date { "" } else { &time }
                    )
                }
                _ => return None,
            },
        };
        kind.accept(text.as_bytes()).ok().filter(|_| !text.starts_with("0000"))
    }

    fn content(&self, mut bytes: Vec<u8>, kind: &Kind, encoding: Encoding) -> Option<Cell> {
        // A column of fixed length is logged without its padding.
        let is_fixed = self.ty == MYSQL_TYPE_STRING;
        match kind {
            Kind::Binary { max_bytes } => {
                bytes.resize(max_bytes.filter(|_| is_fixed).unwrap_or(bytes.len()), 0);
                Some(Cell::Bytes(bytes))
            }
            Kind::Uuid => {
                bytes.resize(16, 0);
                let groups =
                    [0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex::encode(&bytes[range]));
                Some(Cell::Text(groups.join("-")))
            }
            Kind::Text { .. }
                if encoding == Encoding::Utf8
                    || encoding == Encoding::Legacy && bytes.is_ascii() =>
            {
                String::from_utf8(bytes).ok().map(Cell::Text)
            }
            Kind::Int { .. } | Kind::Decimal { .. } => kind.accept(&bytes).ok(),
            _ => None,
        }
    }
}
