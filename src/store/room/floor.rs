//! How much of the state directory's disk each kind of work leaves free.

use rustix::fs::StatVfs;

use crate::model::units::MIB;

/// A log up to this size may use most of the room that is kept from larger ones.
const SMALL_LOG: u64 = 64 << 10;
/// A job's log and its worker's files, with some to spare.
const FILES_TO_KEEP: u64 = 16;

/// In the order in which they give way as a disk fills.
#[derive(Debug, Clone, Copy)]
pub enum Need {
    GrowLargeLog,
    /// Before starts, so that a queue cannot take the room that it needs to run.
    Submit,
    /// Before small logs, so that a job waits where it would lose its output.
    Start,
    GrowSmallLog,
}

fn room_to_keep(need: Need, disk_size: u64) -> u64 {
    let eighths = match need {
        Need::GrowLargeLog => 8,
        Need::Submit => 5,
        Need::Start => 4,
        Need::GrowSmallLog => 2,
    };
    (disk_size / 4).min(64 * MIB) / 8 * eighths
}

pub fn room_for_log_to_keep(disk_size: u64, log_size: u64, is_dropping: bool) -> u64 {
    let room = room_to_keep(if log_size <= SMALL_LOG { Need::GrowSmallLog } else { Need::GrowLargeLog }, disk_size);
    // A gap ends only once there is room to spare, or the log would fill with marks.
    if is_dropping { room + room / 4 } else { room }
}

/// Some file systems have no size, and some no count of files.
pub fn has_room_to(need: Need, disk: &StatVfs) -> bool {
    let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
    bytes(disk.f_bavail) >= room_to_keep(need, bytes(disk.f_blocks)) && !lacks_files(disk)
}

pub fn lacks_files(disk: &StatVfs) -> bool {
    disk.f_files > 0 && disk.f_favail < FILES_TO_KEEP
}
