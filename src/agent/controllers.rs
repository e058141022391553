//! What the handle offers the agent's own controllers, beyond what it offers users.

use actix::Recipient;

use super::Agent;
use crate::actors::ask;
use crate::actors::requests::RequestOrder;
use crate::actors::supervisor::Adjust;
use crate::autostop::AutostopOrder;
use crate::model::calls::Listing;
use crate::model::error::Result;
use crate::model::ids::JobId;
use crate::model::job::Job;
use crate::store::logs::Changes;

impl Agent {
    /// Runs a controller on the edge thread until the agent stops. If it ends first, by error or by
    /// panic, the agent stops: what it controls must not be left half alive.
    pub(crate) fn spawn_controller(&self, controller: impl Future<Output = ()> + Send + 'static) {
        let stop = self.0.life.shutdown_asked.clone().drop_guard();
        self.0.life.edge.spawn(async move {
            let _stop = stop;
            controller.await;
        });
    }

    /// Lets a held job start.
    pub(crate) async fn release(&self, job: JobId) -> Result<()> {
        ask(&self.0.supervisor, |reply| Adjust::Release { job, reply }).await
    }

    /// Shows `visit` each of these jobs, oldest first, holding one page at a time.
    pub(crate) async fn each_job(&self, mut listing: Listing, mut visit: impl FnMut(Job)) -> Result<()> {
        loop {
            let page = self.list(listing.clone()).await?;
            page.jobs.into_iter().for_each(&mut visit);
            listing.after = page.next;
            if listing.after.is_none() {
                return Ok(());
            }
        }
    }

    pub(crate) fn order_autostop(&self, order: AutostopOrder) {
        self.0.autostop.do_send(order);
    }

    pub(crate) fn request_desk(&self) -> Recipient<RequestOrder> {
        self.0.requests.clone().recipient()
    }

    pub(crate) fn changes(&self) -> &Changes {
        &self.0.changes
    }
}
