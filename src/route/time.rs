//! Written dates and times. Databases drop an offset or a time of day in silence, so they are
//! checked here first.

use jiff::civil::Time;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;

use super::{Cell, Kind, Zone};
use crate::clock::Moment;

/// Values that only one database has, and that it judges itself.
fn is_special(text: &str) -> bool {
    matches!(text, "infinity" | "-infinity") || text.starts_with("0000-00-00")
}

fn pieces(text: &str) -> Option<Pieces<'_>> {
    // jiff also reads 20240101, which is more likely a number.
    Pieces::parse(text).ok().filter(|_| text.as_bytes().get(4) == Some(&b'-'))
}

pub(super) fn date(text: &str) -> Option<String> {
    if is_special(text) {
        return Some(text.into());
    }
    let pieces = pieces(text)?;
    let is_whole_day = pieces.time().is_none_or(|time| time == Time::MIN);
    (is_whole_day && pieces.offset().is_none()).then(|| pieces.date().to_string())
}

pub(super) fn timestamp(text: &str, zone: Zone) -> Option<String> {
    if is_special(text) {
        return Some(text.into());
    }
    let pieces = pieces(text)?;
    let civil = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    match (zone, pieces.to_numeric_offset()) {
        (Zone::None, None) => Some(civil.to_string()),
        (Zone::None, Some(_)) => None,
        (Zone::Utc, offset) => {
            let instant = offset.unwrap_or(Offset::UTC).to_timestamp(civil).ok()?;
            Some(format!("{}+00:00", Offset::UTC.to_datetime(instant)))
        }
        // With a space, as SQLite's own functions write it, so that text comparisons hold.
        (Zone::Either, _) => Some(text.replacen('T', " ", 1)),
    }
}

/// `[-]h:mm[:ss[.f]]` as nanoseconds.
pub(super) fn nanos(text: &str) -> Option<i128> {
    let (hours, rest) = text.strip_prefix('-').unwrap_or(text).split_once(':')?;
    let within_hour = Time::strptime(
        if rest.contains(':') { "%H:%M:%S%.f" } else { "%H:%M" },
        format!("00:{rest}"),
    );
    let nanos = i128::from(hours.parse::<u16>().ok()?) * NANOS_PER_HOUR
        + within_hour.ok()?.duration_since(Time::MIN).as_nanos();
    Some(if text.starts_with('-') { -nanos } else { nanos })
}

const NANOS_PER_HOUR: i128 = 3_600_000_000_000;

/// Only a type that goes past 24 hours is a span, which can be negative.
pub(super) fn is_time(text: &str, max_hours: u16) -> bool {
    let limit = i128::from(max_hours) * NANOS_PER_HOUR;
    nanos(text).is_some_and(|nanos| nanos.abs() <= limit && (nanos >= 0 || max_hours > 24))
}

/// An `expires` column's time: UTC unless it says otherwise, or a number of seconds since 1970.
pub(super) fn moment(cell: &Cell) -> Option<Moment> {
    let millis = match cell {
        Cell::Null => return Some(Moment::NEVER),
        Cell::Text(text) if text == "infinity" => return Some(Moment::NEVER),
        Cell::Text(text) if is_special(text) => 0,
        Cell::Text(text) => {
            timestamp(text, Zone::Utc)?.parse::<jiff::Timestamp>().ok()?.as_millisecond()
        }
        Cell::Bare(seconds) => (seconds.parse::<f64>().ok()? * 1000.0) as i64,
        Cell::Bytes(_) => return None,
    };
    Some(Moment(millis.max(1) as u64))
}

pub(super) fn cell(moment: Moment, kind: &Kind) -> Option<Cell> {
    // A MySQL TIMESTAMP starts one second after the epoch.
    let instant = jiff::Timestamp::from_millisecond(moment.0.max(1000).try_into().ok()?).ok()?;
    let text = match kind {
        Kind::Int { .. } => instant.as_second().to_string(),
        _ => Offset::UTC.to_datetime(instant).to_string().replace('T', " "),
    };
    kind.accept(text.as_bytes()).ok()
}
