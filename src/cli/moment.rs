//! A time to come, as people write it.

use std::time::SystemTime;

use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;

use crate::model::ParseError;
use crate::model::time::{Timestamp, parse_duration};
use crate::process::clock;

/// Reads `+3h`, the next `08:00`, or `2027-03-01 08:00`. Without an offset such as `Z`, it is local time.
pub fn parse(text: &str) -> Result<Timestamp, ParseError> {
    match text.strip_prefix('+') {
        Some(duration) => Ok(clock::wall().plus(parse_duration(duration)?)),
        None => on_the_clock(text.trim(), clock::wall(), TimeZone::system())
            .map_err(|_| ParseError::new(text, "a time such as 08:00, '2027-03-01 08:00' or +3h")),
    }
}

fn on_the_clock(text: &str, now: Timestamp, zone: TimeZone) -> Result<Timestamp, jiff::Error> {
    let now = jiff::Timestamp::try_from(SystemTime::from(now))?;
    let instant = |local: DateTime| local.to_zoned_datetime(zone.clone()).map(|zoned| zoned.timestamp());
    let found = if let Ok(exact) = text.parse::<jiff::Timestamp>() {
        exact
    } else if let Ok(local) = text.parse() {
        instant(local)?
    } else {
        let today = zone.to_datetime(now).date().to_datetime(Time::strptime("%H:%M", text)?);
        if instant(today)? > now { instant(today)? } else { instant(today.tomorrow()?)? }
    };
    Ok(SystemTime::try_from(found)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_day_is_the_next_one_on_the_local_clock() {
        // The clocks there go forward in the night that follows.
        let now = humantime::parse_rfc3339("2027-03-27T12:00:00Z").unwrap().into();
        let read = |text| on_the_clock(text, now, TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap());
        for (text, meant) in [
            ("14:30", "2027-03-27T13:30"),
            ("8:00", "2027-03-28T06:00"),
            ("2027-04-01 08:00", "2027-04-01T06:00"),
            ("2027-04-01T08:00Z", "2027-04-01T08:00"),
        ] {
            assert_eq!(read(text).unwrap().to_string(), format!("{meant}:00.000Z"));
        }
        assert!(["", "8", "3h", "25:00", "2027-02-30 08:00"].into_iter().all(|text| read(text).is_err()));
    }
}
