//! Running a job's `on_end`. That it is due is stored with the job's end, and erased once it has run,
//! with the job's secrets.

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};

use super::{Acknowledgement, Supervisor};
use crate::actors::ask;
use crate::actors::callbacks::RunCallback;
use crate::model::error::{Error, Result};
use crate::model::ids::JobId;
use crate::model::launch;
use crate::store::RecordKey;

impl Supervisor {
    pub(super) fn tell_end(&mut self, id: JobId, ctx: &mut Context<Self>) {
        let found =
            self.peers.store.read(move |database| Ok((database.job(id.into())?, database.spec_for_on_end(id)?)));
        let (callbacks, extensions) = (self.peers.callbacks.clone(), self.peers.extensions.clone());
        let told = async move {
            let (job, Some(spec)) = found.await? else {
                tracing::warn!(job = %id, "its --on-end is not run again, since its secrets are gone");
                return Ok(());
            };
            match launch::on_end(&spec, &job, &extensions).filter(|_| job.state.is_final()) {
                Some(work) => ask(&callbacks, |done| RunCallback { job: id.into(), work, done: Some(done) }).await,
                None => Ok(()),
            }
        };
        ctx.spawn(told.into_actor(self).map(move |told: Result<()>, supervisor, ctx| {
            supervisor.ends_to_tell.remove(&id);
            supervisor.outbox.acknowledgements.push(Acknowledgement::unwanted());
            if matches!(told, Ok(()) | Err(Error::UnknownJob { .. })) {
                supervisor.outbox.records.insert(RecordKey::EndToTell(id), None);
            }
            supervisor.commit_soon(ctx);
        }));
    }
}
