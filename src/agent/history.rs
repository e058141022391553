//! Looking back: what jobs have reserved, and which of their failures have been reported.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Agent;
use crate::model::calls::Listing;
use crate::model::error::{Error, Result};
use crate::model::ids::JobId;
use crate::model::job::{Job, JobKind};
use crate::model::time::Timestamp;
use crate::model::usage::UsageTotal;
use crate::process::clock;

impl Agent {
    /// Notes that the caller knows of the failures up to this id, which `headlet wait --all` then leaves out. Returns
    /// the highest id so noted, so 0 only asks. Each user has a mark of their own.
    pub async fn mark_reported(&self, up_to: JobId) -> Result<JobId> {
        let uid = self.askers_uid().unwrap_or(0);
        self.parts.store.write(move |database| database.mark_reported(uid, up_to)).await
    }

    /// The time that the jobs on record have held CPUs and GPUs, within the last `since` if that is given.
    pub async fn usage(&self, since: Option<Duration>) -> Result<Vec<UsageTotal>> {
        let now = clock::wall();
        let from = since.map_or_else(Timestamp::default, |since| now.minus(since));
        let mut totals: BTreeMap<_, UsageTotal> = BTreeMap::new();
        let mut with_members = Vec::new();
        self.each_job(Listing::default(), |job| {
            if job.started_at.is_some() && job.ended_at.is_none_or(|end| end >= from) {
                let key = (job.user.clone(), job.name.clone());
                with_members.extend((job.kind != JobKind::Single).then(|| (job.id, job.labels.clone(), key.clone())));
                let total = totals.entry(key).or_default();
                total.jobs += 1;
                total.add(&job, from, now);
            }
        })
        .await?;
        for (id, labels, key) in with_members {
            let total = totals.entry(key).or_default();
            let add = |mut member: Job| {
                // What a rerun left as it was counts for the job that ran it.
                if member.id == id {
                    member.labels.clone_from(&labels);
                    total.add(&member, from, now);
                }
            };
            match self.each_job(Listing::members(id), add).await {
                // It has been pruned meanwhile.
                Err(Error::UnknownJob { .. }) => {}
                added => added?,
            }
        }
        Ok(totals.into_iter().map(|((user, name), total)| UsageTotal { user, name, ..total }).collect())
    }
}
