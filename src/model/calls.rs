//! What the calls about jobs take and give.

use std::time::Duration;

use serde::Serialize;

use super::error::{Result, require};
use super::ids::{JobId, JobRef};
use super::job::{Job, JobState};
use super::named_enum;

/// The answer to a submit.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Submitted {
    /// The job's id.
    pub id: JobId,
    /// What the submitter should know, such as where the outputs will be.
    pub notes: Vec<String>,
}

/// Which jobs to list. They come in order of id.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// Which jobs.
    pub filter: Filter,
    /// Lists the members of this job instead of whole jobs.
    pub members_of: Option<JobId>,
    /// Only those of the user with this name.
    pub user: Option<String>,
    /// Only those in one of these states, unless it is empty.
    pub states: Vec<JobState>,
    /// Only those with this name.
    pub name: Option<String>,
    /// Only those that were submitted at most this long ago.
    pub since: Option<Duration>,
    /// Begins so many matches before the end. It is for whole jobs, and `after` takes its place.
    pub last: Option<usize>,
    /// Continues after this one.
    pub after: Option<JobRef>,
    /// The size of the page; 0 for the largest allowed.
    pub limit: usize,
}

impl Listing {
    /// The first page of these jobs.
    pub fn of(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// The narrowest filter that lets every wanted job pass.
    pub(crate) fn narrowest_filter(&self) -> Filter {
        let covers =
            |filter: &Filter| !self.states.is_empty() && self.states.iter().all(|&state| filter.accepts(state));
        let narrower = [Filter::Unfinished, Filter::Unsuccessful].into_iter().find(covers);
        narrower.filter(|_| self.filter == Filter::All).unwrap_or(self.filter)
    }

    /// What is left to check of a job that the store has found.
    pub(crate) fn accepts(&self, state: JobState, user: Option<&String>) -> bool {
        self.filter.accepts(state)
            && (self.states.is_empty() || self.states.contains(&state))
            && (self.user.is_none() || self.user.as_ref() == user)
    }

    /// The first page of an array's elements or a pipeline's tasks.
    pub fn members(job: JobId) -> Self {
        Self { members_of: Some(job), ..Self::default() }
    }
}

named_enum! {
    /// A choice among jobs by state.
    #[derive(Default)]
    Filter, "a filter" {
        /// All of them.
        #[default]
        All = "all",
        /// Those that are not final.
        Unfinished = "unfinished",
        /// Those that ended in any way but success.
        Unsuccessful = "unsuccessful",
    }
}

impl Filter {
    pub(crate) fn accepts(self, state: JobState) -> bool {
        match self {
            Self::All => true,
            Self::Unfinished => !state.is_final(),
            Self::Unsuccessful => state.is_final() && state != JobState::Succeeded,
        }
    }
}

/// One page of jobs.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Page {
    /// The jobs.
    pub jobs: Vec<Job>,
    /// What to pass as [`Listing::after`] for the next page, if there may be one.
    pub next: Option<JobRef>,
}

/// Whose jobs "all" means on a shared agent. Only admins may ask for others'.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Whose {
    /// The caller's, root's too. An agent that is not shared has no others.
    #[default]
    Own,
    /// Those of the user with this name.
    User(String),
    /// Every user's.
    Everyone,
}

/// Which finished jobs to remove. The default names none, and is refused.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prune {
    /// Only those that ended at least this long ago.
    pub older_than: Duration,
    /// Also deletes snapshots that no remaining job uses, with the outputs in them.
    pub snapshots: bool,
    /// Removes nothing, and says what it would.
    pub dry_run: bool,
    /// Says that every finished job is meant, where neither an age nor a list of jobs is given.
    pub all: bool,
}

impl Prune {
    /// Every finished job, with its log.
    pub fn all() -> Self {
        Self { all: true, ..Self::default() }
    }

    /// For one that has no list of jobs.
    pub(crate) fn check_scope(&self) -> Result<()> {
        require(self.all || self.dry_run || !self.older_than.is_zero(), || {
            "this prune does not say which jobs to remove; give `older_than` or some jobs, or set `all`".into()
        })
    }
}

/// What a prune removed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// Jobs, with their logs.
    pub jobs: u64,
    /// Snapshots.
    pub snapshots: u64,
    /// Snapshots that no job uses any more, and that were kept.
    pub snapshots_kept: u64,
}
