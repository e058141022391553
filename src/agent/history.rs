//! Looking back: what jobs have reserved, and which of their failures have been reported.

use std::sync::Arc;
use std::time::Duration;

use super::Agent;
use crate::model::error::Result;
use crate::model::ids::JobId;
use crate::model::job::Job;
use crate::model::time::Timestamp;
use crate::model::usage::{UsageTotal, UsageTotals};
use crate::process::clock;

impl Agent {
    /// Notes that the caller knows of the failures up to this id, which `headlet wait --all` then leaves out. Returns
    /// the highest id so noted, so 0 only asks. Each user has a mark of their own.
    pub async fn mark_reported(&self, up_to: JobId) -> Result<JobId> {
        let user = self.askers_key().unwrap_or_default();
        self.parts.store.write(move |database| database.mark_reported(user, up_to)).await
    }

    /// The time that jobs have held CPUs and GPUs, pruned ones too, within the last `since` if that is given.
    pub async fn usage(&self, since: Option<Duration>) -> Result<Vec<UsageTotal>> {
        let now = clock::wall();
        let mut from = since.map_or_else(Timestamp::default, |since| now.minus(since));
        let mut totals = UsageTotals::since(from);
        let begun = self.parts.view.begun();
        let cpu_times = self.cpu_times_so_far(&begun).await?;
        let begun: Arc<[_]> = begun.iter().map(Job::reference).zip(cpu_times).collect();
        loop {
            let begun = Arc::clone(&begun);
            let step = self.read(move |database| {
                let next = database.add_ended_usage(&mut totals, from)?;
                // In the same read as the newest totals, so that an attempt that ends meanwhile is in just one of them.
                if next.is_none() {
                    database.add_ongoing_usage(&mut totals, &begun, now)?;
                }
                Ok((totals, next))
            });
            match step.await? {
                (all, None) => return Ok(all.into_list()),
                (so_far, Some(next)) => {
                    totals = so_far;
                    from = next;
                }
            }
        }
    }
}
