//! How a rerun follows on from the job that it repeats.
//!
//! A rerun of some members is still the whole job. It runs those, and for each other member it shows the earlier job's
//! record, so whatever reads the newest job gets every member's latest result.

use serde::{Deserialize, Serialize};

use super::array::ArraySpec;
use super::ids::JobId;
use super::job::{Counts, JobState};
use super::text::OsText;
use super::time::Timestamp;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sequel {
    /// The job whose work it takes over. A job has at most one such successor.
    pub continues: Option<JobId>,
    pub part: Option<Part>,
    /// It runs in the earlier job's snapshot, and not in a new one.
    pub is_in_place: bool,
    /// A new snapshot has the files as they are now, and not as they were at the first submit.
    pub has_fresh_files: bool,
    /// A new snapshot also has what the earlier job made.
    pub has_outputs: bool,
    /// By position, the stem that each task's id keeps, since the paths of its checkpoints may hold it.
    pub id_stems: Vec<Option<String>>,
    /// What they wrote is copied before it is queued.
    #[serde(skip)]
    pub spares: Option<PastRuns>,
}

/// Runs that succeeded in the user's own directories.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PastRuns {
    pub directories: Vec<OsText>,
    /// When each started and ended.
    pub times: Vec<(Timestamp, Timestamp)>,
}

/// The members that a job runs, if they are not all that its layout has.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub own: ArraySpec,
    /// Without this, the job has no other members.
    pub rest: Option<Rest>,
}

/// The members that a job leaves as they ended.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Rest {
    /// It has their records, or in turn knows which job has.
    pub job: JobId,
    pub counts: Counts,
}

impl Rest {
    /// How the whole job ends, and why, if these members keep it from succeeding.
    pub fn verdict(&self) -> Option<(JobState, String)> {
        let state = match self.counts {
            Counts { failed: 1.., .. } => JobState::Failed,
            Counts { cancelled: 1.., .. } => JobState::Cancelled,
            Counts { skipped: 1.., .. } => JobState::Skipped,
            _ => return None,
        };
        let left = self.counts.total() - self.counts.succeeded;
        Some((
            state,
            format!("what was rerun succeeded, and {left} more did not before; `rerun --failed` runs the rest"),
        ))
    }
}
