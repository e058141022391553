//! Noticing that some of a job's output has not arrived, so that no command passes a part off as the whole.

use std::sync::atomic::{AtomicBool, Ordering};

use super::output::note;
use crate::model::units::format_size;
use crate::{Job, JobRef};

/// Like stdout itself these are the whole command's, however many logs it reads and whatever shows them.
static WAS_TRIMMED: AtomicBool = AtomicBool::new(false);
static WAS_LOST: AtomicBool = AtomicBool::new(false);

/// Whether a log that was read lacks output that no log limit was meant to drop.
pub fn any_lost() -> bool {
    WAS_LOST.load(Ordering::Relaxed)
}

/// Whether a log that was read lacks any output at all.
pub fn any_missing() -> bool {
    any_lost() || WAS_TRIMMED.load(Ordering::Relaxed)
}

/// Counts the bytes of one log as they arrive.
pub struct Arrivals {
    job: JobRef,
    /// Where the next part should begin, once that is known.
    expected: Option<u64>,
    /// Received, or dropped by the log limit.
    accounted_for: u64,
}

impl Arrivals {
    pub fn new(job: JobRef, start: Option<u64>) -> Self {
        Self { job, expected: start, accounted_for: 0 }
    }

    pub fn add(&mut self, offset: u64, bytes: u64) {
        let skipped = self.expected.map_or(0, |expected| offset.saturating_sub(expected));
        if skipped > 0 {
            note(format_args!("the log limit of job {} has dropped {} here", self.job, format_size(skipped)));
            WAS_TRIMMED.store(true, Ordering::Relaxed);
        }
        self.expected = Some(offset + bytes);
        self.accounted_for += skipped + bytes;
    }

    /// For a log that was read from its start. The record is final, or from before the reading.
    pub fn compare_with(&self, job: &Job) {
        if job.output_bytes.dropped > 0 {
            lose(dropped(job));
        }
        if let Some(missing @ 1..) = job.output_bytes.logged.checked_sub(self.accounted_for) {
            let missing = format_size(missing);
            lose(format!("{missing} of the output of job {} is missing: its log was deleted or cut short", self.job));
        }
    }
}

pub fn lose(why: String) {
    note(why);
    WAS_LOST.store(true, Ordering::Relaxed);
}

fn dropped(job: &Job) -> String {
    let size = format_size(job.output_bytes.dropped);
    format!("{size} of the output of job {} is missing: the disk of the state directory was full", job.reference())
}

/// Says so, if its `--output` is not whole.
pub fn note_a_broken_copy(job: &Job) -> bool {
    let is_broken = job.output_bytes.uncopied > 0;
    if is_broken {
        let size = format_size(job.output_bytes.uncopied);
        note(format_args!("{size} is missing from the --output of job {}; its log says why", job.reference()));
    }
    is_broken
}

/// For a command that does not read the log.
pub fn note_losses(job: &Job) {
    if job.output_bytes.dropped > 0 {
        note(dropped(job));
    }
    note_a_broken_copy(job);
}
