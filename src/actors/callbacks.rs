//! Runs `event_callback` and `on_end` scripts as requests, one at a time for each job, so that they see
//! its states in order. A failed one is logged, and changes nothing for its job.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, Recipient, WrapFuture};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Reply;
use super::allowance::Allowance;
use super::requests::{NewRequest, RequestOrder, was_cut_short};
use crate::model::bar::Bar;
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::JobRef;
use crate::model::lanes::Lane;
use crate::model::operation::OperationName;
use crate::model::task::Work;
use crate::model::user::{Account, allowed};
use crate::process::users::{self, DIRECTORY};

const TIME_LIMIT: Duration = Duration::from_secs(300);
/// The others wait here, and leave the lane's queue to users' requests.
const IN_THE_LANE: usize = 64;
/// Each user's waiting callbacks may take a part of this much memory. Further ones are left out.
const WAITING_BYTES: usize = 512 << 20;
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// While its user cannot be found, a callback asks this often, and this many times, in case the directory is only down.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);
const MOST_ASKS: u32 = 360;

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct RunCallback {
    pub job: JobRef,
    pub work: Work,
    /// For a job's `on_end`: told once that has run, and not if a shutdown cuts it short.
    pub done: Option<Reply<()>>,
}

struct Accepted {
    work: Work,
    done: Option<Reply<()>>,
    bytes: Option<OwnedSemaphorePermit>,
}

pub struct Callbacks {
    requests: Recipient<RequestOrder>,
    /// Each job with a callback running, and those that wait behind it.
    waiting: HashMap<JobRef, VecDeque<Accepted>>,
    room: Arc<Semaphore>,
    /// In place of that, for jobs that have an owner.
    users_room: Allowance,
    users_bytes: Allowance,
}

impl Actor for Callbacks {
    type Context = Context<Self>;
}

impl Callbacks {
    pub fn new(requests: Recipient<RequestOrder>) -> Self {
        Self {
            requests,
            waiting: HashMap::new(),
            room: Semaphore::new(IN_THE_LANE).into(),
            users_room: Allowance::part_of(IN_THE_LANE),
            users_bytes: Allowance::part_of(WAITING_BYTES),
        }
    }

    fn run(&mut self, job: JobRef, Accepted { work, done, bytes }: Accepted, ctx: &mut Context<Self>) {
        let name = if done.is_some() { OperationName::JobsOnEnd } else { OperationName::JobsCallback };
        let request = NewRequest::built_in(name, Lane::Long, work).about(job).within(TIME_LIMIT);
        let requests = self.requests.clone();
        let room = request.work.account().map_or_else(|| Arc::clone(&self.room), |owner| self.users_room.of(owner.uid));
        let run = async move {
            if let Some(owner) = request.work.account() {
                check_account(owner).await?;
            }
            let _held = (bytes, room.acquire().await);
            loop {
                match request.clone().run(&requests).await {
                    Err(Error::PoolFull { .. }) => tokio::time::sleep(RETRY_AFTER).await,
                    result => return result,
                }
            }
        };
        ctx.spawn(run.into_actor(self).map(move |result, callbacks, ctx| {
            if let Err(error) = &result {
                tracing::warn!(%job, %error, "an event callback failed");
            }
            if let Some(done) = done.filter(|_| !result.is_err_and(|error| was_cut_short(&error))) {
                let _ = done.send(Ok(()));
            }
            match callbacks.waiting.get_mut(&job).and_then(VecDeque::pop_front) {
                Some(next) => callbacks.run(job, next, ctx),
                None => _ = callbacks.waiting.remove(&job),
            }
        }));
    }
}

async fn check_account(owner: &Account) -> Result<()> {
    let mut asks = 1;
    loop {
        let (uid, name) = (owner.uid, owner.name.clone());
        match DIRECTORY.blocking(move || users::bar_on(uid, &name)).await.flatten() {
            Ok(Some(Bar::Unlisted)) | Err(_) if asks < MOST_ASKS => asks += 1,
            found => {
                let bar = found.doing("look up its user")?;
                return allowed(bar.is_none(), || format!("the account {} is locked, expired or gone", owner.name));
            }
        }
        tokio::time::sleep(ASK_AGAIN_AFTER).await;
    }
}

impl Handler<RunCallback> for Callbacks {
    type Result = ();

    fn handle(&mut self, RunCallback { job, work, done }: RunCallback, ctx: &mut Context<Self>) {
        let size = || rmp_serde::to_vec_named(&work).map_or(0, |bytes| bytes.len() as u32);
        let taken = work.account().map(|owner| self.users_bytes.of(owner.uid).try_acquire_many_owned(size()));
        let Ok(bytes) = taken.transpose() else {
            return tracing::warn!(%job, "an event callback is left out, since too many of its user's are waiting");
        };
        let accepted = Accepted { work, done, bytes };
        match self.waiting.get_mut(&job) {
            Some(waiting) => waiting.push_back(accepted),
            None => {
                self.waiting.insert(job, VecDeque::new());
                self.run(job, accepted, ctx);
            }
        }
    }
}
