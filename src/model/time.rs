//! Points in time and durations, as people write and read them.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{ParseError, limits};

/// Wall-clock time, for display only. In JSON it is RFC 3339, in UTC.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(u64);

impl Timestamp {
    /// The end of the year 9999, past which RFC 3339 has no spelling.
    const LATEST: u64 = 253_402_300_799_000_000;

    /// The time this many microseconds after the Unix epoch.
    pub fn from_micros(micros: u64) -> Self {
        Self(micros.min(Self::LATEST))
    }

    /// Microseconds since the Unix epoch.
    pub fn as_micros(self) -> u64 {
        self.0
    }

    /// The time since `earlier`, or zero if the clock was set back in between.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    pub(crate) fn plus(self, duration: Duration) -> Self {
        Self::from_micros(self.0.saturating_add(micros(duration)))
    }

    pub(crate) fn minus(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(micros(duration)))
    }
}

pub(crate) fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(0).plus(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        Self::UNIX_EPOCH + Duration::from_micros(time.0)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis((*self).into()).fmt(f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if out.is_human_readable() { out.collect_str(self) } else { out.serialize_u64(self.0) }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        if !input.is_human_readable() {
            return u64::deserialize(input).map(Self::from_micros);
        }
        humantime::parse_rfc3339(&String::deserialize(input)?).map(Self::from).map_err(serde::de::Error::custom)
    }
}

/// One reading of the machine's clocks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Now {
    pub wall: Timestamp,
    /// Time awake since boot. Every deadline is on this clock.
    pub uptime: Duration,
    /// Time spent suspended since boot.
    pub slept: Duration,
}

/// Reads `500ms`, `90s`, `2h` or `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    let invalid = || match likely_meant(text.trim()) {
        Some(meant) => ParseError::new(text, format!("a duration with units; write {meant}")),
        None => ParseError::new(text, "a duration such as 500ms, 90s, 2h or 1h30m"),
    };
    // `M` would be read as months, which nobody means here.
    if text.contains('M') {
        return Err(invalid());
    }
    let duration = humantime::parse_duration(text.trim()).map_err(|_| invalid())?;
    if duration > limits::LONGEST_DURATION {
        return Err(ParseError::new(text, "a duration of ten years or less"));
    }
    Ok(duration)
}

/// The spellings of what a bare number, or a time in Slurm's style (`1:00:00`, `2-12:00:00`), may mean.
fn likely_meant(text: &str) -> Option<String> {
    let numbers: Vec<u32> = text.split(['-', ':']).map(str::parse).collect::<Result<_, _>>().ok()?;
    let readings: &[&str] = match (text.contains('-'), numbers.len()) {
        (true, 2..=4) => &["dhms"],
        (false, 1) => &["s", "m", "h"],
        (false, 2) => &["hm", "ms"],
        (false, 3) => &["hms"],
        _ => return None,
    };
    let spell = |units: &&str| -> String {
        let parts = numbers.iter().zip(units.chars()).filter(|(number, _)| **number > 0);
        parts.map(|(number, unit)| format!("{number}{unit}")).collect()
    };
    numbers.iter().any(|&number| number > 0).then(|| readings.iter().map(spell).collect::<Vec<_>>().join(" or "))
}

/// Writes a duration in its two largest units: `1h30m`, `42s`, `1.5s`, `250ms`.
pub fn brief(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let pair = |large: u64, large_unit: char, small: u64, small_unit: char| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}{small}{small_unit}"),
    };
    match seconds {
        0 => format!("{}ms", duration.as_millis()),
        1..10 if duration.subsec_millis() >= 100 => format!("{seconds}.{}s", duration.subsec_millis() / 100),
        1..60 => format!("{seconds}s"),
        60..3600 => pair(seconds / 60, 'm', seconds % 60, 's'),
        3600..86_400 => pair(seconds / 3600, 'h', seconds % 3600 / 60, 'm'),
        _ => pair(seconds / 86_400, 'd', seconds % 86_400 / 3600, 'h'),
    }
}

/// Serde for a duration as a number of seconds.
pub(crate) mod seconds {
    use super::*;

    pub fn serialize<S: Serializer>(duration: &Duration, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_f64(duration.as_secs_f64())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
        Duration::try_from_secs_f64(f64::deserialize(input)?).map_err(serde::de::Error::custom)
    }
}

/// Serde for an optional duration as a number of seconds.
pub(crate) mod optional_seconds {
    use super::*;

    pub fn serialize<S: Serializer>(duration: &Option<Duration>, out: S) -> Result<S::Ok, S::Error> {
        duration.map(|duration| duration.as_secs_f64()).serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
        Option::deserialize(input)?.map(Duration::try_from_secs_f64).transpose().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_written() {
        for (text, millis) in [("500ms", 500), ("90s", 90_000), ("1h30m", 5_400_000), ("0", 0), ("1.5s", 1500)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "5", "5M", "-1s", "soon", "99999999999d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_duration_without_units_is_answered_with_what_it_may_mean() {
        let meant = [("1:00:00", "1h"), ("2-12:00:05", "2d12h5s"), ("1:30", "1h30m or 1m30s"), ("5", "5s or 5m or 5h")];
        for (text, spelling) in meant {
            assert!(parse_duration(text).unwrap_err().to_string().ends_with(&format!("write {spelling}")), "{text}");
        }
    }

    #[test]
    fn brief_durations_read_back() {
        for text in ["250ms", "1.5s", "42s", "2m", "1h30m", "3d4h"] {
            assert_eq!(brief(parse_duration(text).unwrap()), text);
        }
    }

    #[test]
    fn a_clock_set_back_gives_no_negative_duration() {
        assert_eq!(Timestamp(5).since(Timestamp(9)), Duration::ZERO);
    }
}
