//! Numbers as text. Exact ones never pass through a float.

use std::fmt::{self, Display, LowerExp};

use super::Cell;

/// PostgreSQL's limit on the digits before the point.
const MAX_EXPONENT: i64 = 131_072;

/// An optional sign and any number of digits, leading zeros included.
#[inline]
pub(super) fn parse_int(text: &[u8]) -> Option<i128> {
    let (negative, digits) = match text {
        [b'-', digits @ ..] => (true, digits),
        [b'+', digits @ ..] | digits => (false, digits),
    };
    let may_overflow = digits.len() > u64::MAX.ilog10() as usize;
    let magnitude = digits.iter().try_fold(0u64, |sum, byte| {
        let digit = u64::from(Some(byte.wrapping_sub(b'0')).filter(|&digit| digit < 10)?);
        if may_overflow { sum.checked_mul(10)?.checked_add(digit) } else { Some(sum * 10 + digit) }
    });
    let magnitude = i128::from(magnitude.filter(|_| !digits.is_empty())?);
    Some(if negative { -magnitude } else { magnitude })
}

/// `digits × 10^exponent`, with no zero at either end of `digits`.
#[derive(Debug, PartialEq, Eq)]
pub struct Decimal {
    negative: bool,
    digits: String,
    exponent: i64,
}

impl Decimal {
    pub fn parse(text: &str) -> Option<Decimal> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let exponent = exponent.parse::<i32>().ok().map(i64::from)?;
        let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let all = [whole, fraction].concat();
        let is_digits = !all.is_empty() && all.bytes().all(|byte| byte.is_ascii_digit());
        if !is_digits || exponent.abs() > MAX_EXPONENT {
            return None;
        }
        let significant = all.trim_end_matches('0');
        let exponent = exponent + whole.len() as i64 - significant.len() as i64;
        Some(match significant.trim_start_matches('0') {
            "" => Decimal { negative: false, digits: String::new(), exponent: 0 },
            digits => Decimal { negative: text.starts_with('-'), digits: digits.into(), exponent },
        })
    }

    /// Whether DECIMAL(precision, scale) holds it with no rounding.
    pub fn fits(&self, precision: i64, scale: i64) -> bool {
        let whole_digits = self.digits.len() as i64 + self.exponent;
        self.digits.is_empty() || -self.exponent <= scale && whole_digits <= precision - scale
    }

    pub fn to_int(&self) -> Option<i128> {
        let scale = 10i128.checked_pow(self.exponent.try_into().ok()?)?;
        let digits = if self.digits.is_empty() { 0 } else { self.digits.parse::<i128>().ok()? };
        Some(digits.checked_mul(scale)? * if self.negative { -1 } else { 1 })
    }
}

impl Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}0{}e{}", if self.negative { "-" } else { "" }, self.digits, self.exponent)
    }
}

impl Cell {
    /// The shortest digits that read back as `float`, laid out as PostgreSQL does.
    pub fn float<F: Display + LowerExp>(float: F) -> Cell {
        let scientific = format!("{float:e}");
        let Some((mantissa, exponent)) = scientific.split_once('e') else {
            return Cell::Text(scientific.replace("inf", "Infinity"));
        };
        let plain_digits = if size_of::<F>() == size_of::<f32>() { 6 } else { 15 };
        Cell::Bare(match exponent.parse::<i32>().unwrap_or_default() {
            exponent if (-4..plain_digits).contains(&exponent) => float.to_string(),
            exponent => format!("{mantissa}e{exponent:+03}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_fits_only_without_rounding() {
        for (text, fits) in
            [("999.99", true), ("1000", false), ("0.001", false), ("1.500", true), ("1e2", true)]
        {
            assert_eq!(Decimal::parse(text).unwrap().fits(5, 2), fits, "{text}");
        }
        for text in ["", ".", "1e", "--1", "1.2.3", "1e9999999", "0x1"] {
            assert_eq!(Decimal::parse(text), None, "{text}");
        }
    }

    #[test]
    fn floats_print_as_on_postgresql() {
        let cells = [0.1, 1.0, 1e15, 1.5e-7, f64::NEG_INFINITY].map(Cell::float);
        let texts = cells.each_ref().map(|cell| cell.text().unwrap());
        assert_eq!(texts, ["0.1", "1", "1e+15", "1.5e-07", "-Infinity"]);
        assert_eq!(Cell::float(0.1f32), Cell::Bare("0.1".into()));
    }
}
