//! Telling one version of a bucket's file from another.

use std::collections::{BTreeSet, HashSet};
use std::fs::Metadata;
use std::ops::RangeInclusive;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

const SECOND: u64 = 1_000_000_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileVersion {
    pub size: u64,
    /// When it was written, in nanoseconds since 1970. rclone stores that with the file.
    pub time: u64,
    pub hash: Option<String>,
}

pub fn nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

impl FileVersion {
    /// The time is as in RFC 3339.
    pub fn new(size: u64, time: &str, hash: Option<String>) -> Self {
        Self { size, time: parse_time(time).unwrap_or(0), hash: hash.filter(|hash| !hash.is_empty()) }
    }

    pub fn on_disk(found: &Metadata) -> Self {
        Self { size: found.len(), time: found.modified().map_or(0, nanoseconds), hash: None }
    }

    /// rclone writes the size, then the time and the hash if the store has them.
    pub fn of_fingerprint(fingerprint: &str) -> Option<Self> {
        let mut parts = fingerprint.split(',').peekable();
        let size = parts.next()?.parse().ok()?;
        let time = parts.next_if(|part| part.contains(':')).unwrap_or_default();
        Some(Self::new(size, time.trim_end_matches(" +0000 UTC"), parts.next().map(Into::into)))
    }

    /// The times that a store may have rounded to this one.
    fn times(&self) -> RangeInclusive<u64> {
        let step = [SECOND, 1_000_000].into_iter().find(|&step| self.time.is_multiple_of(step)).unwrap_or(1000);
        self.time.saturating_sub(step - 1)..=self.time.saturating_add(step - 1)
    }

    /// Whether this one, which is a store's, is the other.
    pub fn is(&self, other: &Self) -> bool {
        self.size == other.size
            && (self.times().contains(&other.time) || (self.hash.is_some() && self.hash == other.hash))
    }
}

fn parse_time(text: &str) -> Option<u64> {
    let (local, zone) = text.split_at(text.rfind(['+', '-']).filter(|&at| at > 10).unwrap_or(text.len()));
    let local = nanoseconds(humantime::parse_rfc3339_weak(local).ok()?);
    let Some((hours, minutes)) = zone.get(1..).and_then(|zone| zone.split_once(':')) else { return Some(local) };
    let offset = (hours.parse::<u64>().ok()? * 60 + minutes.parse::<u64>().ok()?) * 60 * SECOND;
    if zone.starts_with('+') { local.checked_sub(offset) } else { local.checked_add(offset) }
}

/// Versions under any name, since a rename keeps a file's size, time and hash.
#[derive(Default)]
pub struct FileVersions {
    stamps: BTreeSet<(u64, u64)>,
    hashes: HashSet<String>,
}

impl FileVersions {
    pub fn add(&mut self, version: FileVersion) {
        self.stamps.insert((version.size, version.time));
        self.hashes.extend(version.hash);
    }

    pub fn has(&self, stored: &FileVersion) -> bool {
        let (earliest, latest) = stored.times().into_inner();
        self.stamps.range((stored.size, earliest)..=(stored.size, latest)).next().is_some()
            || stored.hash.as_ref().is_some_and(|hash| self.hashes.contains(hash))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_known_in_any_zone_and_at_any_precision() {
        let cached = FileVersion::of_fingerprint("5,2027-01-02 12:00:00.123456789 +0000 UTC,abc").unwrap();
        let mut sent = FileVersions::default();
        sent.add(cached.clone());
        for (size, time, hash, is_it) in [
            (5, "2027-01-02T12:00:00.123456789Z", None, true),
            (5, "2027-01-02T17:30:00.123+05:30", None, true),
            (5, "2027-01-02T04:00:00-08:00", None, true),
            (5, "2030-01-01T00:00:00Z", Some("abc"), true),
            (5, "2027-01-02T12:00:00.123466789Z", Some("other"), false),
            (6, "2027-01-02T12:00:00.123456789Z", None, false),
        ] {
            let stored = FileVersion::new(size, time, hash.map(Into::into));
            assert_eq!((stored.is(&cached), sent.has(&stored)), (is_it, is_it), "{time}");
        }
        assert_eq!(FileVersion::of_fingerprint("5,abc").unwrap().hash.unwrap(), "abc");
        assert_eq!(FileVersion::of_fingerprint(""), None);
    }
}
