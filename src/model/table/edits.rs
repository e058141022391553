//! Users' second thoughts about unfinished jobs: edits and holds.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::live::LiveJob;
use super::{Effect, Table};
use crate::model::error::{Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::JobState;
use crate::model::oversight::{Aspect, ChangeKind, Shift};
use crate::model::plan::{Dependency, Hold, Plan};
use crate::model::time::Now;
use crate::model::user::User;

#[derive(Debug)]
pub struct PlanEdit {
    pub job: JobId,
    /// The plan that the edit was worked out from.
    pub before: Arc<Plan>,
    pub plan: Arc<Plan>,
    pub blocked_by: Option<Vec<Dependency>>,
    pub by: Option<User>,
}

impl LiveJob {
    fn is_in_flight(&self) -> bool {
        self.members.values().any(|member| member.run.is_some())
    }
}

fn refuse<T>(job: JobId, problem: &str) -> Result<T> {
    Err(Error::WrongState { job: job.into(), problem: problem.into() })
}

impl Table {
    fn open_to_change(&self, id: JobId) -> Result<&LiveJob> {
        match self.jobs.get(&id) {
            None => refuse(id, "is over; `headlet rerun` runs it again, and takes changes"),
            Some(live) if live.whole.job.state == JobState::Cancelling => refuse(id, "is being cancelled"),
            Some(live) if live.plan.is_endless => refuse(id, "is kept running by its controller; update that instead"),
            Some(live) => Ok(live),
        }
    }

    /// What is running goes on.
    pub fn set_held(&mut self, id: JobId, is_held: bool, by: Option<&User>, now: Now) -> Result<()> {
        let live = self.open_to_change(id)?;
        if is_held && live.is_single() && live.is_in_flight() {
            return refuse(id, "has started already; `headlet cancel` ends it");
        }
        if is_held && live.must_finish() {
            return refuse(
                id,
                "has begun, and its auxiliary tasks would keep what they reserve; `headlet cancel` ends it",
            );
        }
        if let Some(other @ Hold::ByController(_)) = &live.whole.hold {
            return refuse(id, &format!("is held for another reason: {other}"));
        }
        let kind = if is_held { ChangeKind::Held } else { ChangeKind::Released };
        self.change_as(by, id, (kind, &[Shift::of_waiting(Aspect::Hold, is_held)]), now, |table| {
            table.edit(id, now, |row| row.hold = is_held.then_some(Hold::ByUser));
            Ok(())
        })
    }

    /// `ended` gives the state of each new dependency that is over already.
    pub fn replan(&mut self, edit: PlanEdit, ended: &BTreeMap<JobRef, JobState>, now: Now) -> Result<()> {
        self.check_edit(&edit)?;
        let by = edit.by.clone();
        let is_admin = by.as_ref().is_some_and(|by| by.is_admin);
        let mut shifts = Shift::between(&edit.before, &edit.plan);
        // Any list of the owner's would replace the admin's.
        let waits = edit.blocked_by.as_ref().map(|others| is_admin && !others.is_empty());
        shifts.extend(waits.map(|waits| Shift::of_waiting(Aspect::Dependencies, waits)));
        self.change_as(by.as_ref(), edit.job, (ChangeKind::Edited, &shifts), now, |table| {
            table.carry_out(edit, ended, now)
        })
    }

    fn carry_out(&mut self, edit: PlanEdit, ended: &BTreeMap<JobRef, JobState>, now: Now) -> Result<()> {
        let PlanEdit { job: id, before, plan, blocked_by, .. } = edit;
        // Its line goes by what it asks for.
        self.requeue(id, None);
        let Some(live) = self.jobs.get_mut(&id) else { return Ok(()) };
        live.plan = Arc::clone(&plan);
        live.whole_mut().plan = Some(Arc::clone(&plan));
        live.whole_mut().job.timeout = plan.task(0).timeout;
        if !live.is_single() || live.members.is_empty() {
            live.whole_mut().job.resources = plan.task(0).resources.clone();
        }
        for index in Vec::from_iter(live.members.keys().copied()) {
            let task = plan.task(index);
            let mut running = None;
            self.change(id, index, true, |member| {
                member.job.timeout = task.timeout;
                match member.run {
                    Some(_) => running = Some(member.attempt_id()),
                    None => member.job.resources = task.resources.clone(),
                }
            });
            let has_new_limit = task.longest != before.task(index).longest;
            let takes_it =
                self.member(id, index).and_then(|member| member.run.as_ref()).is_some_and(|run| run.takes_time_limit);
            let told = running.filter(|_| has_new_limit && takes_it);
            self.effects.extend(told.map(|attempt| Effect::SetTimeLimit(attempt, task.timeout)));
        }
        if let Some((blocked_by, live)) = blocked_by.zip(self.jobs.get_mut(&id)) {
            live.whole_mut().blocked_by = blocked_by;
            let whole = live.whole.clone();
            self.watch_dependencies(&whole, ended);
            self.settle(id, ended, true, now);
        }
        self.edit(id, now, |_| {});
        Ok(())
    }

    fn check_edit(&self, edit: &PlanEdit) -> Result<()> {
        let PlanEdit { job: id, before, plan, blocked_by, .. } = edit;
        let live = self.open_to_change(*id)?;
        let tasks = || before.tasks.iter().zip(&plan.tasks);
        let changes_resources = tasks().any(|(old, new)| old.resources != new.resources);
        let changes_limit = tasks().any(|(old, new)| old.longest != new.longest);
        let has_old_worker = live.members.values().flat_map(|member| &member.run).any(|run| !run.takes_time_limit);
        let problem = match blocked_by {
            _ if live.plan != *before => "was edited meanwhile; try again",
            _ if changes_resources && live.is_single() && live.is_in_flight() => {
                "has started, so only its time limit can change; cancel it, and `headlet rerun` it with more"
            }
            _ if changes_resources && live.has_auxiliaries => "has auxiliary tasks, so its resources cannot change",
            _ if changes_limit && has_old_worker => "was started before the upgrade, so its time limit cannot change",
            _ if self.planned_pause.forbids_edit(live, edit) => {
                "could then run into the planned pause, which `headlet info` shows; ask for less, or have that moved"
            }
            Some(_) if live.is_in_flight() || live.whole.job.started_at.is_some() => {
                "has started, so it can wait for no other job; `headlet hold` keeps the rest of an array back"
            }
            Some(others) if self.leads_to(others, *id) => "would then wait for itself; name other jobs",
            _ => return Ok(()),
        };
        refuse(*id, problem)
    }

    fn leads_to(&self, dependencies: &[Dependency], target: JobId) -> bool {
        let mut seen = HashSet::new();
        let mut open = dependencies.to_vec();
        while let Some(Dependency { on, .. }) = open.pop() {
            if seen.insert(on.id) {
                open.extend(self.jobs.get(&on.id).into_iter().flat_map(|live| &live.whole.blocked_by));
            }
        }
        seen.contains(&target)
    }
}
