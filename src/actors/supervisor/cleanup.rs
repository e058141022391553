//! Running the clean-up that a dead worker could not, before its attempt counts as over.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, Context, Recipient, WrapFuture};
use futures::future::{Either, select};
use tokio::task::spawn_blocking;

use super::Supervisor;
use crate::actors::requests::{NewRequest, RequestOrder, was_cut_short};
use crate::actors::view::View;
use crate::model::ids::AttemptId;
use crate::model::lanes::Lane;
use crate::model::operation::OperationName;
use crate::model::task::{Outcome, Programs, StepReport, Task, Work};

const RETRY_AFTER: Duration = Duration::from_secs(1);
const LOOK_FOR_FORCE: Duration = Duration::from_millis(200);
/// The request's worker keeps to a forced cancel's deadlines. This is for a request that has found no worker.
const LONGEST_IF_FORCED: Duration = Duration::from_secs(14);

impl Supervisor {
    /// If the agent stops first, the next one finds the same dead worker, and starts over.
    pub(super) fn clean_up_after(&mut self, attempt: AttemptId, mut outcome: Outcome, ctx: &mut Context<Self>) {
        let spec = self.peers.store.read(move |database| database.spec(attempt.job.id));
        let cleaning = spec.into_actor(self).then(move |spec, supervisor, ctx| {
            let task = spec.and_then(|spec| supervisor.task(attempt, &spec));
            if let Ok(Task { work: Work::Programs(Programs { closing: Some(closing), .. }), .. }) = &task {
                supervisor
                    .table
                    .report(attempt, &StepReport { activity: closing.activity.clone(), ..Default::default() });
                supervisor.step(ctx);
            }
            let (requests, view) = (supervisor.peers.requests.clone(), Arc::clone(&supervisor.peers.view));
            actix::fut::wrap_future::<_, Self>(run_cleanups(attempt, task.ok(), requests, view))
        });
        ctx.spawn(cleaning.map(move |cleaned, supervisor, ctx| {
            outcome.report = cleaned.report;
            outcome.unclosed = cleaned.unclosed;
            supervisor.finish(attempt, &outcome);
            supervisor.step(ctx);
        }));
    }
}

/// What the clean-ups add to an [`Outcome`].
#[derive(Default)]
struct Cleaned {
    report: Option<Box<StepReport>>,
    unclosed: Option<String>,
}

/// Returns once the attempt has had a forced cancel, which may have been before its worker died.
async fn forced(attempt: AttemptId, view: &View) {
    let grace = || view.row(attempt.job)?.run.as_ref()?.cancel?.grace;
    while grace() != Some(Duration::ZERO) {
        tokio::time::sleep(LOOK_FOR_FORCE).await;
    }
}

async fn run_cleanups(
    attempt: AttemptId,
    task: Option<Task>,
    requests: Recipient<RequestOrder>,
    view: Arc<View>,
) -> Cleaned {
    let Some(Task { work: Work::Programs(mut programs), timeout, .. }) = task else { return Cleaned::default() };
    let report_file = programs.report.take();
    let failure = programs.closing.as_ref().and_then(|closing| closing.failure.clone());
    let work = Work::Programs(Programs { steps: Vec::new(), ..programs });
    let request =
        NewRequest { timeout, ..NewRequest::built_in(OperationName::JobsCleanup, Lane::Long, work).about(attempt.job) };
    let cleaning = async {
        loop {
            match request.clone().run_hurried_by(forced(attempt, &view), &requests).await {
                Err(error) if was_cut_short(&error) => tokio::time::sleep(RETRY_AFTER).await,
                result => break result.is_err(),
            }
        }
    };
    let too_late = async {
        forced(attempt, &view).await;
        tokio::time::sleep(LONGEST_IF_FORCED).await;
    };
    let has_failed = !matches!(select(pin!(cleaning), pin!(too_late)).await, Either::Left((false, _)));
    let take_report = move || {
        let report_file = report_file?;
        let json = std::fs::read(report_file.as_path()).ok()?;
        let _ = std::fs::remove_file(report_file.as_path());
        serde_json::from_slice(&json).ok()
    };
    let report: Option<Box<StepReport>> = spawn_blocking(take_report).await.ok().flatten();
    Cleaned { unclosed: failure.filter(|_| has_failed).or_else(|| report.as_ref()?.unclosed.clone()), report }
}
