//! Tied jobs: each is cancelled once no caller holds on to it.
//!
//! Until a first call holds on, the process that submitted the job does, if the agent can see it.

use std::collections::HashMap;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, SpawnHandle};
use tokio::time::sleep;

use crate::actors::facade::Requester;
use crate::actors::store::Store;
use crate::actors::supervisor::TableChanged;
use crate::model::caller::TiedTo;
use crate::model::ids::JobId;
use crate::model::operation::Operation;

/// How long an unseen caller has to take hold: after its submit, after an agent's start, and after its network has failed.
pub const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum TieOrder {
    Hold(JobId),
    /// With the time that it has to come back.
    LetGo(JobId, Duration),
}

#[derive(Default)]
struct Tie {
    holders: usize,
    /// Set while it has none.
    cancel: Option<SpawnHandle>,
}

pub struct Ties {
    facade: Requester,
    store: Store,
    boot: String,
    by_job: HashMap<JobId, Tie>,
}

impl Actor for Ties {
    type Context = Context<Self>;
}

impl Ties {
    pub fn new(facade: Requester, store: Store, boot: String) -> Self {
        Self { facade, store, boot, by_job: HashMap::new() }
    }
}

fn cancel_after(job: JobId, wait: impl Future<Output = ()> + 'static, ctx: &mut Context<Ties>) -> Option<SpawnHandle> {
    Some(ctx.spawn(actix::fut::wrap_future(wait).map(move |(), ties: &mut Ties, _| {
        if ties.by_job.remove(&job).is_some() {
            tracing::info!(%job, "cancelling a tied job, whose caller has gone");
            drop(ties.facade.perform(Operation::Retire { job }));
        }
    })))
}

/// Returns when the job's submitter has ended, or has had its time to take hold.
async fn submitter_gone(job: JobId, store: Store, boot: String) {
    let tied_to = store.read(move |database| Ok(database.spec(job)?.tied_to)).await.ok().flatten();
    let Some(submitter) = tied_to.filter(|submitter| submitter.is_in_sight(&boot)) else {
        return sleep(PATIENCE).await;
    };
    while !submitter.has_ended() {
        sleep(TiedTo::LOOK_EVERY).await;
    }
}

impl Handler<TableChanged> for Ties {
    type Result = ();

    fn handle(&mut self, TableChanged { rows, .. }: TableChanged, ctx: &mut Context<Self>) {
        for job in rows.iter().map(|row| &row.job).filter(|job| job.tied) {
            if job.state.is_final() {
                self.by_job.remove(&job.id);
            } else {
                self.by_job.entry(job.id).or_insert_with(|| {
                    let gone = submitter_gone(job.id, self.store.clone(), self.boot.clone());
                    Tie { holders: 0, cancel: cancel_after(job.id, gone, ctx) }
                });
            }
        }
    }
}

impl Handler<TieOrder> for Ties {
    type Result = ();

    fn handle(&mut self, order: TieOrder, ctx: &mut Context<Self>) {
        match order {
            // It may come before a new agent's first news of the job.
            TieOrder::Hold(job) => {
                let tie = self.by_job.entry(job).or_default();
                tie.holders += 1;
                if let Some(cancel) = tie.cancel.take() {
                    ctx.cancel_future(cancel);
                }
            }
            TieOrder::LetGo(job, patience) => {
                let Some(tie) = self.by_job.get_mut(&job) else { return };
                tie.holders = tie.holders.saturating_sub(1);
                if tie.holders == 0 {
                    tie.cancel = cancel_after(job, sleep(patience), ctx);
                }
            }
        }
    }
}
