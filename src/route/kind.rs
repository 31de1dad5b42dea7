//! Column types, and which written values fit them.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;

use super::number::{Decimal, parse_int};
use super::part::parse_uuid;
use super::{Cell, time};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    /// The type's name in SQL, where parameters must be cast to it.
    pub cast: Option<String>,
    /// The database computes it from other columns.
    pub generated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Int {
        min: i128,
        max: i128,
    },
    Decimal {
        digits: Option<(i64, i64)>,
    },
    Float {
        single: bool,
    },
    Bool,
    Text {
        fold: Fold,
        max_chars: Option<usize>,
        labels: Option<Arc<[String]>>,
    },
    Binary {
        max_bytes: Option<usize>,
    },
    Uuid,
    Date,
    Time {
        max_hours: u16,
    },
    Timestamp(Zone),
    Json,
    /// An array or a composite, which travels as JSON.
    Nested,
    /// A type that only the database can judge, or no type.
    Other,
}

/// Which different texts a column holds to be equal. Later variants fold more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fold {
    Exact,
    /// Trailing spaces do not count.
    Padded,
    /// Nor does the case of ASCII letters.
    AsciiOnly,
    /// The same for printable ASCII. Any other text is irregular: `é` may equal `e`.
    Ascii,
    /// All text is irregular.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    None,
    Utc,
    /// SQLite stores what it is given: a time with or without an offset, or a number.
    Either,
}

impl Column {
    pub fn computed(name: &str, kind: Kind) -> Column {
        Column { name: name.into(), kind, cast: None, generated: false }
    }
}

impl Kind {
    pub const INT64: Kind = Kind::int(64, true);

    pub const fn int(bits: u32, signed: bool) -> Kind {
        match signed {
            true => Kind::Int { min: -(1 << (bits - 1)), max: (1 << (bits - 1)) - 1 },
            false => Kind::Int { min: 0, max: (1 << bits) - 1 },
        }
    }

    pub const fn text(fold: Fold) -> Kind {
        Kind::Text { fold, max_chars: None, labels: None }
    }

    /// Completes "it must be ...".
    pub fn wanted(&self) -> String {
        match self {
            Kind::Int { min, max } => format!("an integer from {min} to {max}"),
            Kind::Decimal { digits: Some((all, scale)) } => {
                format!("a number of at most {all} digits, {scale} of them after the point")
            }
            Kind::Decimal { .. } | Kind::Float { .. } => "a number within the type's range".into(),
            Kind::Bool => "true or false".into(),
            Kind::Text { labels: Some(labels), .. } => format!("one of {}", labels.join(", ")),
            Kind::Text { max_chars: Some(max), .. } => format!("text of at most {max} characters"),
            Kind::Text { .. } | Kind::Other => "UTF-8 text".into(),
            Kind::Binary { max_bytes: Some(max) } => format!("at most {max} bytes, base64 in JSON"),
            Kind::Binary { .. } => "bytes, base64 in JSON".into(),
            Kind::Uuid => "a UUID".into(),
            Kind::Date => "a date like 2024-01-31".into(),
            Kind::Time { .. } => "a time like 23:59:00".into(),
            Kind::Timestamp(Zone::None) => "a time like 2024-01-31T23:59:00, with no offset".into(),
            Kind::Timestamp(_) => "a time like 2024-01-31T23:59:00+00:00".into(),
            Kind::Json | Kind::Nested => "JSON".into(),
        }
    }

    /// Reads a column's own bytes. The error is [`Self::wanted`].
    pub fn accept(&self, bytes: &[u8]) -> Result<Cell, String> {
        let cell = match self {
            Kind::Binary { max_bytes } => {
                max_bytes.is_none_or(|max| bytes.len() <= max).then(|| Cell::Bytes(bytes.to_vec()))
            }
            _ => str::from_utf8(bytes).ok().and_then(|text| self.accept_text(text)),
        };
        cell.ok_or_else(|| self.wanted())
    }

    /// Reads one valid JSON value.
    pub fn accept_json(&self, json: &str) -> Result<Cell, String> {
        match (self, json.as_bytes()) {
            (_, b"null") => Ok(Cell::Null),
            (Kind::Json | Kind::Nested, _) => Ok(Cell::Bare(json.into())),
            (_, [b'"', ..]) => {
                let text: String = serde_json::from_str(json).map_err(|_| self.wanted())?;
                match self {
                    Kind::Binary { .. } => {
                        self.accept(&BASE64_STANDARD.decode(text).map_err(|_| self.wanted())?)
                    }
                    _ => self.accept(text.as_bytes()),
                }
            }
            (Kind::Binary { .. }, _) | (_, [b'{' | b'[', ..]) => Err(self.wanted()),
            (Kind::Other, _) => Ok(Cell::Bare(json.into())),
            _ => self.accept(json.as_bytes()),
        }
    }

    fn accept_text(&self, text: &str) -> Option<Cell> {
        let as_text = |fits: bool| fits.then(|| Cell::Text(text.into()));
        let as_bare = |fits: bool| fits.then(|| Cell::Bare(text.into()));
        let is_unbounded = matches!(text, "NaN" | "Infinity" | "-Infinity");
        match self {
            Kind::Int { min, max } => (parse_int(text.as_bytes()))
                .or_else(|| Decimal::parse(text)?.to_int())
                // MySQL's BOOLEAN is a TINYINT.
                .or_else(|| parse_bool(text).filter(|_| *max < 256).map(i128::from))
                .filter(|number| (min..=max).contains(&number))
                .map(Cell::integer),
            Kind::Decimal { .. } | Kind::Float { .. } if is_unbounded => as_text(true),
            Kind::Decimal { digits } => {
                let number = Decimal::parse(text)?;
                as_bare(digits.is_none_or(|(precision, scale)| number.fits(precision, scale)))
            }
            Kind::Float { single: true } => as_bare(text.parse::<f32>().ok()?.is_finite()),
            Kind::Float { single: false } => as_bare(text.parse::<f64>().ok()?.is_finite()),
            Kind::Bool => parse_bool(text).map(|flag| Cell::Bare(flag.to_string())),
            Kind::Text { labels: Some(labels), .. } => as_text(labels.iter().any(|l| l == text)),
            Kind::Text { max_chars, .. } => as_text(
                max_chars.is_none_or(|max| text.len() <= max || text.chars().count() <= max),
            ),
            Kind::Uuid => as_text(parse_uuid(text.as_bytes()).is_some()),
            Kind::Date => time::date(text).map(Cell::Text),
            Kind::Time { max_hours } => as_text(time::is_time(text, *max_hours)),
            Kind::Timestamp(zone) => (time::timestamp(text, *zone).map(Cell::Text))
                .or_else(|| as_bare(*zone == Zone::Either && Decimal::parse(text).is_some())),
            Kind::Json | Kind::Nested => as_bare(serde_json::from_str::<IgnoredAny>(text).is_ok()),
            Kind::Other | Kind::Binary { .. } => as_text(true),
        }
    }
}

fn parse_bool(text: &str) -> Option<bool> {
    let is_any = |words: [&str; 3]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let truth = is_any(["true", "t", "1"]);
    (truth || is_any(["false", "f", "0"])).then_some(truth)
}
