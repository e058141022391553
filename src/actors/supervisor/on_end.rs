//! Running a job's `on_end`. That it is due is stored with the job's end, and erased once it has run.

use std::sync::Arc;

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};

use super::{Acknowledgement, Supervisor};
use crate::actors::ask;
use crate::actors::callbacks::RunCallback;
use crate::model::error::{Error, Result};
use crate::model::ids::JobId;
use crate::model::launch;
use crate::model::spec::JobSpec;
use crate::store::RecordKey;

impl Supervisor {
    /// `spec` is as it was before the job's end erased its secrets, if that is known.
    pub(super) fn tell_end(&mut self, id: JobId, spec: Option<Arc<JobSpec>>, ctx: &mut Context<Self>) {
        let found = self.peers.store.read(move |database| {
            Ok((database.job(id.into())?, spec.map_or_else(|| database.spec(id).map(Arc::new), Ok)?))
        });
        let (callbacks, extensions) = (self.peers.callbacks.clone(), self.peers.extensions.clone());
        let told = async move {
            let (job, spec) = found.await?;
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
