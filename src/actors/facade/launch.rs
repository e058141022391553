//! A job's way in: policy, checks, a copy of its files, then the supervisor.

use tokio::task::spawn_blocking;

use super::Routes;
use crate::actors::ask;
use crate::actors::requests::NewRequest;
use crate::actors::store::{FindKey, ReadJob, ReadMembers, ReadSpec};
use crate::actors::supervisor::{CancelJob, SubmitJob};
use crate::autostop::AutostopOrder;
use crate::model::calls::Submitted;
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::{JobKind, JobState};
use crate::model::lanes::Lane;
use crate::model::operation::{Operation, OperationName};
use crate::model::rerun::{Rerun, respec};
use crate::model::spec::JobSpec;
use crate::model::task::{Call, Work};
use crate::model::text::OsText;
use crate::model::{admission, limits};
use crate::serve::controller::ServiceOrder;
use crate::snapshot;

impl Routes {
    /// `inherited` is the snapshot of the job that this one repeats.
    pub(super) async fn launch(&self, spec: JobSpec, inherited: Option<OsText>) -> Result<Submitted> {
        let mut spec = self.vet(spec).await?;
        let pool = spec.pool.clone();
        if let Some(pool) = pool.clone() {
            self.join_pool(&mut spec, pool).await?;
        }
        admission::choose_resources(&mut spec, &self.capacity)?;
        let (autostop, hooks) =
            (spec.autostop.take(), Some(std::mem::take(&mut spec.hooks)).filter(|hooks| !hooks.is_empty()));
        if let Some(change) = autostop.clone() {
            ask(&self.autostop, |reply| AutostopOrder::Check { change, reply }).await?;
        }
        let mut notes = self.place_gangs(&mut spec).await?;
        notes.extend(admission::notes(&spec, &self.capacity));
        notes.extend(spec.caller.iter().flat_map(|caller| caller.shortfalls(&self.ceiling)));

        let mut copied = None;
        let has_files = spec.tasks.iter().any(|task| task.workdir.is_some() || !task.mounts.is_empty());
        if has_files && inherited.is_none() {
            // A retry must not copy everything again only to find that it is one.
            if let Some(key) = spec.idempotency_key.clone()
                && let Some(id) = ask(&self.keys, |reply| FindKey { key, reply }).await?
            {
                return Ok(Submitted { id, notes });
            }
            (spec, copied) = self.copy_files(spec, &mut notes).await?;
        }
        let snapshot = copied.clone().or(inherited);
        let mut directories: Vec<_> = spec.tasks.iter().filter_map(|task| task.cwd.as_ref()).collect();
        directories.dedup();
        directories.retain(|cwd| snapshot.as_ref().is_some_and(|root| cwd.as_path().starts_with(root.as_path())));
        notes.extend(directories.iter().map(|cwd| format!("it runs in a copy, and its outputs stay there: {cwd}")));

        let submitted = ask(&self.submit, |reply| SubmitJob { spec, snapshot, reply }).await;
        if let (Err(_), Some(root)) = (&submitted, copied) {
            let _ = spawn_blocking(move || snapshot::remove(root.as_path())).await;
        }
        let id = submitted?;
        // A pool that was taken down meanwhile did not know of this job, which would wait forever.
        if let Some(name) = pool
            && let Err(gone @ Error::Invalid { .. }) =
                ask(&self.services, |reply| ServiceOrder::Pool { name, reply }).await
        {
            ask(&self.cancel, |reply| CancelJob { jobs: Some(vec![id.into()]), cancel: Default::default(), reply })
                .await?;
            return Err(gone);
        }
        if (autostop.is_some() || hooks.is_some())
            && let Err(error) =
                ask(&self.autostop, |reply| AutostopOrder::Change { change: autostop, hooks, reply }).await
        {
            notes.push(format!("the job is queued, but its autostop is not set: {error}"));
        }
        Ok(Submitted { id, notes })
    }

    pub(super) async fn vet(&self, mut spec: JobSpec) -> Result<JobSpec> {
        admission::separate_secrets(&mut spec);
        if spec.steering.is_unused() {
            admission::apply_kill_mode(&mut spec, self.kill_mode);
        }
        // These are no part of what a user asks for, so they are not the policy's to change.
        let (steering, caller) = (std::mem::take(&mut spec.steering), spec.caller.take());
        let spec = JobSpec { steering, caller, ..self.review_job(spec).await? };
        admission::validate(&spec).map(|()| spec)
    }

    /// The policy sees the names of secrets, and not their values.
    async fn review_job(&self, mut spec: JobSpec) -> Result<JobSpec> {
        if self.reviewer.is_none() {
            return Ok(spec);
        }
        let withheld: Vec<_> = spec.tasks.iter().map(|task| task.secrets.clone()).collect();
        spec = spec.each_task(|task| task.secrets = task.secrets.blanked());
        let Operation::Launch { job: mut spec } = self.review(Operation::Launch { job: spec }).await? else {
            return Err(Error::stopped());
        };
        for (task, values) in spec.tasks.iter_mut().zip(withheld) {
            task.secrets = task
                .secrets
                .overlaid(&values.without(|name| task.secrets.get(name).is_none_or(|value| !value.is_empty())));
        }
        Ok(spec)
    }

    pub(super) async fn copy_files(&self, spec: JobSpec, notes: &mut Vec<String>) -> Result<(JobSpec, Option<OsText>)> {
        let root = self.home.snapshots().join(uuid::Uuid::now_v7().to_string());
        let (wanted, place) = (spec.clone(), root.clone());
        let planned = spawn_blocking(move || snapshot::plan(&wanted, &place)).await?;
        let Some((copied, snapshot)) = planned else { return Ok((spec, None)) };
        let input = serde_json::to_string(&snapshot).doing("describe the files to copy")?;
        let call = Work::Call(Call { handler: OperationName::JobsSnapshot.to_string(), input });
        // The key lets a client find this request, and show its progress.
        let request = NewRequest {
            subject: spec.idempotency_key,
            ..NewRequest::built_in(OperationName::JobsSnapshot, Lane::Long, call)
        };
        match request.run(&self.requests).await {
            // A worker of an older version has no notes to give.
            Ok(reply) => notes.extend(serde_json::from_str::<Vec<String>>(&reply).unwrap_or_default()),
            Err(error) => {
                let _ = spawn_blocking(move || snapshot::remove(&root)).await;
                return Err(error);
            }
        }
        Ok((copied, Some(root.into())))
    }

    pub(super) async fn rerun(&self, target: JobRef, how: Rerun) -> Result<Submitted> {
        let job = ask(&self.history, |reply| ReadJob { job: target, reply }).await?;
        if !job.state.is_final() {
            return Err(Error::WrongState {
                job: target,
                problem: "is not over; wait for it, or cancel it first".into(),
            });
        }
        let succeeded = job.state == JobState::Succeeded;
        let members = match (target.member, job.kind) {
            _ if succeeded && how.failed_only => Some(Vec::new()),
            (Some(member), _) => Some(vec![member]),
            (None, kind) if how.failed_only && kind != JobKind::Single => {
                Some(self.unsuccessful_members(target.id).await?)
            }
            (None, _) => None,
        };
        let spec = ask(&self.specs, |reply| ReadSpec { id: target.id, reply }).await?;
        self.launch(respec(spec, target, members, &how.secrets)?, job.snapshot).await
    }

    async fn unsuccessful_members(&self, id: JobId) -> Result<Vec<u32>> {
        let (mut found, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let page = ask(&self.members, |reply| ReadMembers { id, from, limit: limits::PAGE_JOBS, reply }).await?;
            next = page.last().and_then(|last| last.member?.checked_add(1));
            found.extend(
                page.iter().filter(|member| member.state != JobState::Succeeded).filter_map(|member| member.member),
            );
        }
        Ok(found)
    }
}
