//! INCRBYFLOAT's arithmetic. Redis adds x87 long doubles and prints 17 places, which is why
//! 0.1 + 0.2 gives it 0.3; an `f64` would give other digits.

use rustc_apfloat::ieee::X87DoubleExtended as Extended;
use rustc_apfloat::{Float, Round, Status};

const MAX_TEXT_BYTES: usize = 5 << 10;
const PLACES: u32 = 17;

#[derive(Clone, Copy, Default)]
pub struct LongDouble(Extended);

impl LongDouble {
    pub fn parse(bytes: &[u8]) -> Option<LongDouble> {
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() < MAX_TEXT_BYTES)?;
        // Rust's grammar is the strict one that is wanted; its precision is not.
        let rough: f64 = text.parse().ok().filter(|rough: &f64| !rough.is_nan())?;
        if text.ends_with(char::is_alphabetic) {
            return Some(LongDouble(if rough < 0.0 {
                -Extended::INFINITY
            } else {
                Extended::INFINITY
            }));
        }
        let parsed = Extended::from_str_r(text, Round::NearestTiesToEven).ok()?;
        let is_lost = parsed.status.contains(Status::OVERFLOW)
            || parsed.status.contains(Status::UNDERFLOW) && parsed.value.is_zero();
        (!is_lost).then_some(LongDouble(parsed.value))
    }

    pub fn is_finite(self) -> bool {
        self.0.is_finite()
    }

    /// `None` if the sum is not finite.
    pub fn sum_as_text(self, other: LongDouble) -> Option<String> {
        let sum = Some((self.0 + other.0).value).filter(|sum| sum.is_finite())?;
        let (mantissa, exponent) =
            (u128::from(sum.to_bits() as u64), (sum.to_bits() >> 64 & 0x7fff) as i32 - 16383 - 63);
        let digits = match u32::try_from(-exponent) {
            Ok(shift @ 1..128) => {
                let scaled = mantissa * 10u128.pow(PLACES);
                let (floor, rest, half) =
                    (scaled >> shift, scaled & ((1 << shift) - 1), 1 << (shift - 1));
                let rounded = floor + u128::from(rest > half || rest == half && floor & 1 == 1);
                let text = format!(
                    "{}.{:017}",
                    rounded / 10u128.pow(PLACES),
                    rounded % 10u128.pow(PLACES)
                );
                text.trim_end_matches('0').trim_end_matches('.').into()
            }
            Ok(128..) => "0".into(),
            _ => doubled(mantissa as u64, exponent.unsigned_abs()),
        };
        Some(if sum.is_negative() && digits != "0" { format!("-{digits}") } else { digits })
    }
}

/// `number × 2^times` in decimal.
fn doubled(number: u64, mut times: u32) -> String {
    const BASE: u128 = 10u128.pow(20);
    let mut limbs = vec![u128::from(number)];
    while times > 0 {
        let (shift, mut carry) = (times.min(32), 0);
        for limb in &mut limbs {
            let value = (*limb << shift) + carry;
            (*limb, carry) = (value % BASE, value / BASE);
        }
        limbs.extend((carry > 0).then_some(carry));
        times -= shift;
    }
    let padded: String = limbs.iter().rev().map(|limb| format!("{limb:020}")).collect();
    padded.trim_start_matches('0').into()
}
