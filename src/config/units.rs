//! Durations, sizes and bounded numbers.

use std::time::Duration;

use bytesize::ByteSize;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use toml::Value;

fn parse_duration<E: Error>(value: &Value) -> Result<Duration, E> {
    let span = value.as_str().and_then(|text| text.trim().parse::<jiff::Span>().ok());
    span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok())
        .and_then(|signed| Duration::try_from(signed).ok())
        .ok_or_else(|| E::custom(format!(r#"{value} is not a duration like "500ms" or "5m""#)))
}

pub(super) fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    parse_duration(&Value::deserialize(from)?)
}

/// From `MIN_MS` up to an hour.
pub(super) fn wait<'de, const MIN_MS: u64, D: Deserializer<'de>>(
    from: D,
) -> Result<Duration, D::Error> {
    Some(duration(from)?)
        .filter(|span| (Duration::from_millis(MIN_MS)..=Duration::from_secs(3600)).contains(span))
        .ok_or_else(|| Error::custom(format!("this must be between {MIN_MS}ms and 1h")))
}

/// `"never"` is the longest duration.
pub(super) fn lifetime<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let value = Value::deserialize(from)?;
    if value.as_str() == Some("never") { Ok(Duration::MAX) } else { parse_duration(&value) }
}

pub(super) fn size<'de, const MIN: usize, const MAX: usize, D: Deserializer<'de>>(
    from: D,
) -> Result<usize, D::Error> {
    let value = Value::deserialize(from)?;
    let bytes = match &value {
        Value::Integer(bytes) => u64::try_from(*bytes).ok(),
        other => other.as_str().and_then(|text| text.trim().parse().ok()).map(|ByteSize(n)| n),
    };
    match bytes.and_then(|bytes| usize::try_from(bytes).ok()) {
        None => Err(Error::custom(format!(r#"{value} is not a size like "256MiB""#))),
        Some(bytes) => bounded(bytes, MIN, MAX, |bound| ByteSize(bound as u64).to_string()),
    }
}

pub(super) fn within<'de, const MIN: usize, const MAX: usize, D: Deserializer<'de>>(
    from: D,
) -> Result<usize, D::Error> {
    bounded(usize::deserialize(from)?, MIN, MAX, |bound| bound.to_string())
}

fn bounded<E: Error>(
    number: usize,
    min: usize,
    max: usize,
    show: fn(usize) -> String,
) -> Result<usize, E> {
    match number {
        _ if number < min => Err(E::custom(format!("this must be at least {}", show(min)))),
        _ if number > max => Err(E::custom(format!("this must be at most {}", show(max)))),
        _ => Ok(number),
    }
}

pub(super) fn fraction<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    Some(f64::deserialize(from)?)
        .filter(|fraction| (0.0..=1.0).contains(fraction))
        .ok_or_else(|| Error::custom("this must be between 0 and 1"))
}
