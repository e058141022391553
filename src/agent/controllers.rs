//! What the handle offers the agent's own controllers, beyond what it offers users.

use actix::Recipient;
use tokio::sync::mpsc::UnboundedSender;

use super::Agent;
use crate::actors::requests::RequestOrder;
use crate::autostop::{AutostopOrder, ToOwner};
use crate::model::autostop::AutostopRule;
use crate::model::calls::Listing;
use crate::model::error::Result;
use crate::model::ids::JobId;
use crate::model::job::Job;
use crate::model::operation::{Channel, Operation};
use crate::store::logs::Changes;

impl Agent {
    /// Runs a controller on the API thread until the agent stops. If it ends first, by error or by
    /// panic, the agent stops: what it controls must not be left half alive.
    pub(crate) fn spawn_controller(&self, controller: impl Future<Output = ()> + Send + 'static) {
        let stop = self.parts.lifecycle.shutdown_asked.clone().drop_guard();
        self.parts.lifecycle.api_runtime.spawn(async move {
            let _stop = stop;
            controller.await;
        });
    }

    /// Lets a held job start.
    pub(crate) async fn release(&self, job: JobId) -> Result<()> {
        self.on_behalf_of(Channel::Agent.into()).perform(Operation::Release { job }).await.map(drop)
    }

    /// Shows `visit` each of these jobs, oldest first, holding one page at a time.
    pub(crate) async fn each_job(&self, mut listing: Listing, mut visit: impl FnMut(Job)) -> Result<()> {
        loop {
            let page = self.list(listing.clone()).await?;
            for job in page.jobs {
                visit(job);
            }
            listing.after = page.next;
            if listing.after.is_none() {
                return Ok(());
            }
        }
    }

    /// Has autostop follow a rule that `owner` keeps, or its own again.
    pub(crate) fn delegate_autostop(&self, rule: Option<AutostopRule>, owner: UnboundedSender<ToOwner>) {
        drop(self.on_behalf_of(Channel::Agent.into()).change_autostop(Operation::Delegate { rule }, Some(owner)));
    }

    /// Tells autostop how many jobs keep the machine awake that the supervisor does not know of.
    pub(crate) fn count_other_jobs(&self, count: usize) {
        self.parts.autostop.do_send(AutostopOrder::OtherJobs(count));
    }

    pub(crate) fn request_queue(&self) -> Recipient<RequestOrder> {
        self.parts.requests.clone().recipient()
    }

    pub(crate) fn changes(&self) -> &Changes {
        &self.parts.changes
    }
}
