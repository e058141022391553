//! What jobs have reserved, by user and name.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Agent;
use crate::model::calls::Listing;
use crate::model::error::{Error, Result};
use crate::model::job::{Job, JobKind};
use crate::model::time::Timestamp;
use crate::model::usage::UsageTotal;
use crate::process::clock;

impl Agent {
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
                member.labels.clone_from(&labels);
                total.add(&member, from, now);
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
