//! On a shared agent: who has changed a job, and what an admin has imposed on it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::error::Result;
use super::job::Job;
use super::named_enum;
use super::plan::{Plan, TaskPlan};
use super::spec::Layout;
use super::time::{Timestamp, micros};
use super::user::{Owner, User, UserKey, allowed};

named_enum! {
    /// What someone did to a job.
    ChangeKind, "a kind of change" {
        /// Cancelled it.
        Cancelled = "cancelled",
        /// Cancelled some of its members.
        PartlyCancelled = "partly_cancelled",
        /// Held it.
        Held = "held",
        /// Released it.
        Released = "released",
        /// Edited it, or changed its priority.
        Edited = "edited",
    }
}

/// The last time that one user did one thing to a job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobChange {
    /// What they did.
    pub kind: ChangeKind,
    /// Their name.
    pub user: String,
    /// When.
    pub at: Timestamp,
}

impl Job {
    /// A repeat replaces its earlier entry, so the list stays short and nobody can push another's entry out.
    pub(crate) fn note(&mut self, kind: ChangeKind, by: &User, at: Timestamp) {
        self.changes.retain(|earlier| earlier.kind != kind || earlier.user != by.name);
        self.changes.push(JobChange { kind, user: by.name.clone(), at });
    }

    /// What holds for a cancelled member that has no row of its own.
    pub(crate) fn cancels(&self, is_in_range: bool) -> Vec<JobChange> {
        let kind = if is_in_range { ChangeKind::PartlyCancelled } else { ChangeKind::Cancelled };
        let found = self.changes.iter().filter(|change| change.kind == kind);
        found.map(|change| JobChange { kind: ChangeKind::Cancelled, ..change.clone() }).collect()
    }
}

/// Something of a job's that an admin can cut down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Aspect {
    Hold,
    Dependencies,
    Priority,
    TimeLimit,
    MaxRunning,
    Cpus,
    Memory,
    Gpus,
}

impl Aspect {
    fn cut(self) -> &'static str {
        match self {
            Self::Hold => "held it",
            Self::Dependencies => "chose what it waits for",
            Self::Priority => "lowered its priority",
            Self::TimeLimit => "shortened its time limit",
            Self::MaxRunning => "limited how many of it run at once",
            Self::Cpus => "limited its CPUs",
            Self::Memory => "limited its memory",
            Self::Gpus => "limited its GPUs",
        }
    }
}

/// A change of one aspect, on a scale on which more is better for the job.
#[derive(Debug, Clone, Copy)]
pub struct Shift {
    pub aspect: Aspect,
    pub from: i64,
    pub to: i64,
}

impl Shift {
    /// For an aspect that either keeps the job waiting or does not.
    pub fn of_waiting(aspect: Aspect, is_to_wait: bool) -> Self {
        Self { aspect, from: is_to_wait.into(), to: (!is_to_wait).into() }
    }

    pub fn between(before: &Plan, after: &Plan) -> Vec<Self> {
        let both = measures(before).into_iter().zip(measures(after));
        both.map(|((aspect, from), (_, to))| Self { aspect, from, to }).collect()
    }
}

fn measures(plan: &Plan) -> [(Aspect, i64); 5] {
    let scaled = |limit: Option<u64>| limit.and_then(|limit| limit.try_into().ok()).unwrap_or(i64::MAX);
    let most = |of: fn(&TaskPlan) -> Option<u64>| plan.tasks.iter().map(of).map(scaled).max().unwrap_or(0);
    let at_once = if let Layout::Array(array) = &plan.layout { array.cap().map(u64::from) } else { None };
    [
        (Aspect::TimeLimit, most(|task| task.timeout.map(micros))),
        (Aspect::MaxRunning, scaled(at_once)),
        (Aspect::Cpus, most(|task| Some(task.resources.cpus.millis()))),
        (Aspect::Memory, most(|task| Some(task.resources.memory).filter(|&bytes| bytes > 0))),
        (Aspect::Gpus, most(|task| Some(task.resources.wanted_gpus().map_or(0, |gpus| gpus.count().millis())))),
    ]
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Bound {
    most: i64,
    /// What the job had before. An admin who gives that back lifts the bound.
    was: i64,
    admin: String,
}

/// What admins have taken from a job, and its owner may not take back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Imposed(BTreeMap<Aspect, Bound>);

impl Imposed {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn admin_behind(&self, aspect: Aspect) -> Option<&str> {
        self.0.get(&aspect).map(|bound| bound.admin.as_str())
    }

    /// What is imposed once `by` has made these changes to a job of `owner`'s, if they may.
    pub fn after(&self, shifts: &[Shift], by: &User, owner: Owner) -> Result<Self> {
        let mut bounds = self.0.clone();
        for &Shift { aspect, from, to } in shifts.iter().filter(|shift| shift.from != shift.to) {
            if by.is_admin {
                let was = bounds.remove(&aspect).map_or(from, |bound| bound.was);
                if to < was && owner != Some(UserKey::of(by.uid, &by.name)) {
                    bounds.insert(aspect, Bound { most: to, was, admin: by.name.clone() });
                }
            } else if let Some(Bound { most, admin, .. }) = bounds.get(&aspect) {
                allowed(to <= *most, || {
                    format!("that job's owner cannot undo this: the admin {admin} {}; ask an admin", aspect.cut())
                })?;
            }
        }
        Ok(Self(bounds))
    }
}
