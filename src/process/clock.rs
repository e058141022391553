//! The machine's clocks.

use std::time::{Duration, SystemTime};

use nix::time::{ClockId, clock_gettime};

use crate::model::time::{Now, Timestamp};

pub fn wall() -> Timestamp {
    SystemTime::now().into()
}

pub fn uptime() -> Duration {
    read(ClockId::CLOCK_MONOTONIC)
}

pub fn now() -> Now {
    let uptime = uptime();
    Now { wall: wall(), uptime, slept: read(ClockId::CLOCK_BOOTTIME).saturating_sub(uptime) }
}

fn read(clock: ClockId) -> Duration {
    // It fails only for a clock that Linux lacks, and Linux has both.
    clock_gettime(clock).map(Duration::from).unwrap_or_default()
}

/// Where an actor gets the time. A simulation gives its own, and pauses tokio's timers to match.
pub type Clock = fn() -> Now;
