//! Running the clean-up that a dead worker could not, before its attempt counts as over.

use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};
use tokio::task::spawn_blocking;

use super::Supervisor;
use crate::actors::ask;
use crate::actors::requests::NewRequest;
use crate::actors::store::ReadSpec;
use crate::model::error::Error;
use crate::model::ids::AttemptId;
use crate::model::lanes::Lane;
use crate::model::operation::OperationName;
use crate::model::request::RequestFailure;
use crate::model::task::{Outcome, Programs, Work};

const RETRY_AFTER: Duration = Duration::from_secs(1);

impl Supervisor {
    /// If the agent stops first, the next one finds the same dead worker, and starts over.
    pub(super) fn clean_up_after(&mut self, attempt: AttemptId, mut outcome: Outcome, ctx: &mut Context<Self>) {
        let spec = ask(&self.peers.specs, move |reply| ReadSpec { id: attempt.job.id, reply });
        let cleaning = spec.into_actor(self).then(move |spec, supervisor, _| {
            let (work, requests) =
                (spec.ok().and_then(|spec| supervisor.task(attempt, &spec)), supervisor.peers.requests.clone());
            let run = async move {
                let Work::Programs(mut programs) = work?.work else { return None };
                let report = programs.report.take();
                let work = Work::Programs(Programs { steps: Vec::new(), ..programs });
                let request = NewRequest::built_in(OperationName::JobsCleanup, Lane::Long, work).about(attempt.job);
                while let Err(
                    Error::PoolFull { .. }
                    | Error::Unavailable { .. }
                    | Error::Request { failure: RequestFailure::Cancelled, .. },
                ) = request.clone().run(&requests).await
                {
                    tokio::time::sleep(RETRY_AFTER).await;
                }
                let take = move || {
                    let json = std::fs::read(report.as_ref()?.as_path()).ok()?;
                    let _ = std::fs::remove_file(report?.as_path());
                    serde_json::from_slice(&json).ok()
                };
                spawn_blocking(take).await.ok()?
            };
            actix::fut::wrap_future::<_, Self>(run)
        });
        ctx.spawn(cleaning.map(move |report, supervisor, ctx| {
            outcome.report = report;
            supervisor.finish(attempt, &outcome);
            supervisor.step(ctx);
        }));
    }
}
