//! Running a finished job again.

use tokio::sync::OwnedSemaphorePermit;

use super::{Core, Mutation};
use crate::model::calls::Submitted;
use crate::model::edit::Dependencies;
use crate::model::error::{Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::{Job, JobKind, JobState};
use crate::model::limits;
use crate::model::operation::Operation;
use crate::model::rerun::{Earlier, Rerun, complete_environment, copy_afresh, past_runs, respec};
use crate::model::sequel::Sequel;
use crate::model::spec::{JobSpec, Layout};
use crate::model::text::OsText;
use crate::model::user::{Account, Asker};

pub struct Resubmit {
    job: JobRef,
    how: Rerun,
    /// Its owner as they are now, if it is they who ask.
    owner: Option<Account>,
    decided: Decided,
}

/// What `describe` leaves for `perform`, out of the policy's reach.
#[derive(Default)]
struct Decided {
    sequel: Sequel,
    members: (Layout, usize),
    snapshot: Option<OsText>,
    notes: Vec<String>,
    /// Two reruns at once could both take over one job.
    _turn: Option<OwnedSemaphorePermit>,
}

impl Resubmit {
    pub fn new(job: JobRef, how: Rerun) -> Self {
        Self { job, how, owner: None, decided: Decided::default() }
    }

    /// The job to repeat. Some of a job's members are repeated as its latest rerun left them.
    async fn find(&self, named: Job, core: &Core) -> Result<Earlier> {
        let JobRef { id, member } = self.job;
        let latest = core.store.read(move |database| database.latest(id)).await?;
        let goes_on = if member.is_some() { latest.state.is_final() } else { self.how.failed_only };
        let whole = if goes_on { latest.clone() } else { named };
        let (target, last) = (JobRef { id: whole.id, member }, latest.clone());
        let (record, was_taken_over) =
            core.store.read(move |database| Ok((database.job(target)?, database.was_taken_over(&last)?))).await?;
        let problem = match record.state {
            state if !state.is_final() => "is not over; wait for it, or cancel it first",
            JobState::Succeeded if self.how.failed_only => {
                "succeeded, so there is nothing to rerun; leave out --failed"
            }
            _ => return Ok(Earlier { whole, latest, was_taken_over, chosen: None }),
        };
        let which = if target.id == id { String::new() } else { format!("was rerun as job {target}, which ") };
        Err(Error::WrongState { job: self.job, problem: which + problem })
    }

    /// The members to run, each with how it ended, unless the whole job is asked for.
    async fn choose(&self, whole: &Job, spec: &JobSpec, core: &Core) -> Result<Option<Vec<(u32, JobState)>>> {
        let (id, member) = (whole.id, self.job.member);
        if whole.kind == JobKind::Single || (member.is_none() && !self.how.failed_only) {
            return Ok(None);
        }
        let is_wanted = |index: u32, state: JobState| {
            // A task that serves the others is needed again, however it ended.
            spec.task_of(Some(index)).is_some_and(|task| task.auxiliary.is_some())
                || member.map_or(state != JobState::Succeeded, |member| member == index)
        };
        let element = member.filter(|_| whole.kind == JobKind::Array);
        let limit = if element.is_some() { 1 } else { limits::PAGE_JOBS };
        let mut chosen = Vec::new();
        let mut next = Some(element.unwrap_or(0));
        while let Some(from) = next {
            let page = core.store.read(move |database| database.members(id, from, limit)).await?;
            next = page.last().filter(|_| element.is_none()).and_then(|last| last.member?.checked_add(1));
            let ends = page.iter().filter_map(|job| Some((job.member?, job.state)));
            chosen.extend(ends.filter(|&(index, state)| is_wanted(index, state)));
        }
        Ok(Some(chosen))
    }
}

impl Mutation for Resubmit {
    type Answer = Submitted;

    /// Whoever asks, it runs as its owner.
    async fn permit(&mut self, asker: &Asker, core: &Core) -> Result<()> {
        let owner = core.check_owner(asker, self.job.id).await?;
        self.owner = Some(asker.account.clone()).filter(|account| owner == Some(account.key()));
        Ok(())
    }

    async fn describe(&mut self, core: &Core) -> Result<Operation> {
        let id = self.job.id;
        let named = core.store.read(move |database| database.job(id.into())).await?;
        let turn = core.reruns.of(named.uid.unwrap_or(0)).acquire_owned().await.ok();
        let mut earlier = self.find(named, core).await?;
        self.job.id = earlier.whole.id;
        let (mut spec, _) = core.current_spec(self.job.id).await?;
        earlier.chosen = self.choose(&earlier.whole, &spec, core).await?;
        if earlier.whole.state == JobState::Skipped && self.how.edit.dependencies.is_none() {
            self.how.edit.dependencies = Some(still_awaited(self.job.id, core).await?);
        }
        let (mut sequel, mut notes) = earlier.follow(&mut spec, self.how.fresh_snapshot)?;
        let directories = earlier.directories_at_risk(&spec, &self.how);
        if !directories.is_empty() {
            let job = self.job;
            let runs = core.store.read(move |database| database.runs_behind(job)).await?;
            sequel.spares = Some(past_runs(directories, &runs));
        }
        if spec.owner.is_some() && self.owner.is_none() {
            // An admin's variables are not for another user's job.
            self.how.base_env = None;
        }
        spec.owner = self.owner.take().or(spec.owner);
        let mut spec = respec(spec, self.job, &self.how)?;
        notes.extend(complete_environment(&mut spec, &self.how));
        let snapshot = earlier.whole.snapshot;
        if self.how.fresh_snapshot {
            copy_afresh(&mut spec, self.job, snapshot.is_some())?;
        }
        self.decided = Decided { sequel, members: members_of(&spec), snapshot, notes, _turn: turn };
        Ok(core.describe_launch(spec))
    }

    async fn perform(self, mut approved: Operation, core: &Core) -> Result<Submitted> {
        let Decided { sequel, members, snapshot, notes, _turn } = self.decided;
        if let Operation::Launch { job } = &mut approved {
            if sequel.part.is_some() && members_of(job) != members {
                let problem = "would get other members from the admin policy; rerun all of it".into();
                return Err(Error::WrongState { job: self.job, problem });
            }
            job.rerun_of = Some(self.job);
            job.sequel = Some(sequel.into());
            let spec = std::mem::take(job);
            *job = core.store.read(move |database| database.with_own_values(spec)).await?;
        }
        let mut submitted = core.launch(approved, snapshot).await?;
        submitted.notes.extend(notes);
        Ok(submitted)
    }
}

fn members_of(spec: &JobSpec) -> (Layout, usize) {
    (spec.layout.clone().with_cap(None), spec.tasks.len())
}

/// A skipped job must not start while what it was to follow is under way.
async fn still_awaited(skipped: JobId, core: &Core) -> Result<Dependencies> {
    let mut awaited = core.store.read(move |database| database.awaited_by(skipped)).await?;
    awaited.retain(|(_, job)| job.as_ref().is_some_and(|job| !job.state.is_final()));
    Ok(Dependencies::of(awaited.into_iter().map(|(dependency, _)| dependency)))
}
