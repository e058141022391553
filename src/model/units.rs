//! Amounts of CPUs and GPUs, and sizes of memory.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::ParseError;

/// A number of CPUs or GPUs, kept in thousandths so that ten tenths are exactly one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Amount(u64);

impl Amount {
    /// None at all.
    pub const ZERO: Self = Self(0);
    /// One whole CPU or GPU.
    pub const ONE: Self = Self(1000);

    /// This many thousandths.
    pub const fn from_millis(millis: u64) -> Self {
        Self(millis)
    }

    /// The amount in thousandths.
    pub const fn millis(self) -> u64 {
        self.0
    }

    /// The amount as a number.
    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    pub(crate) fn from_f64(number: f64) -> Option<Self> {
        let millis = (number * 1000.0).round();
        // A request must not round down to nothing.
        let valid = (0.0..=1e12).contains(&number) && (millis > 0.0 || number == 0.0);
        valid.then_some(Self(millis as u64))
    }
}

impl From<u32> for Amount {
    fn from(whole: u32) -> Self {
        Self(u64::from(whole) * 1000)
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_f64().fmt(f)
    }
}

const AN_AMOUNT: &str = "an amount such as 2 or 0.5 (the smallest is 0.001)";

impl FromStr for Amount {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let number = text.trim().parse().ok();
        number.and_then(Self::from_f64).ok_or_else(|| ParseError::new(text, AN_AMOUNT))
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if self.0.is_multiple_of(1000) { out.serialize_u64(self.0 / 1000) } else { out.serialize_f64(self.as_f64()) }
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let number = f64::deserialize(input)?;
        Self::from_f64(number).ok_or_else(|| serde::de::Error::custom(format_args!("{number} is not {AN_AMOUNT}")))
    }
}

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Reads a size in bytes. Units are powers of 1024 and a bare number is GiB.
pub fn parse_size(text: &str) -> Result<u64, ParseError> {
    let invalid = || ParseError::new(text, "a size such as 512MB or 16GB");
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(lower.len()));
    let number: f64 = number.trim().parse().map_err(|_| invalid())?;
    let power = match unit.as_bytes() {
        [] => 3,
        b"b" => 0,
        [prefix] | [prefix, b'b' | b'i'] | [prefix, b'i', b'b'] => {
            1 + b"kmgtp".iter().position(|known| known == prefix).ok_or_else(invalid)?
        }
        _ => return Err(invalid()),
    };
    let bytes = number * (1u64 << (10 * power)) as f64;
    if (0.0..=1e18).contains(&bytes) { Ok(bytes.round() as u64) } else { Err(invalid()) }
}

/// Writes a size with at most one decimal: `512 MiB`, `1.5 GiB`.
pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = (bytes as f64 / (1u64 << (10 * power)) as f64 * 10.0).round() / 10.0;
    format!("{number} {}", ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_1024() {
        for text in ["16", "16GB", "16gb", "16Gi", "16 GB", "16G", "16GiB", "16384MB"] {
            assert_eq!(parse_size(text), Ok(16 * GIB), "{text}");
        }
        assert_eq!(format_size(parse_size("1.5GB").unwrap()), "1.5 GiB");
        for text in ["", "GB", "-1GB", "1XB", "1e400", "nan", "1,5GB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn amounts_are_exact_and_never_vanish() {
        assert_eq!("0.1".parse::<Amount>().unwrap().millis() * 10, Amount::ONE.millis());
        for text in ["0.0001", "-1", "inf", "NaN", "two"] {
            assert!(text.parse::<Amount>().is_err(), "{text}");
        }
    }
}
