//! The bridge: keeps a headlet job for each queued row of `jobs.db`, and carries cancels both ways.
//!
//! It looks when something in SkyPilot's folder is written, when one of its jobs changes,
//! and when an RPC asks. It keeps nothing that the next one cannot read back from those jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;

use super::controller::signs;
use super::files::JobLock;
use super::keeper::is_keeper;
use super::model::job::{SkyJob, Status, Times};
use super::model::reconcile::{Action, Case, GpuUse, Keeper, Turn, decide};
use super::node::times;
use super::placement::{self, Placement, Placer, sky_id};
use super::processes::Driver;
use super::{RETRY_AFTER, Skylet};
use crate::actors::{Reply, ask};
use crate::model::calls::{Filter, Listing};
use crate::model::error::{Error, Result};
use crate::model::ids::JobId;
use crate::model::job::{Job, JobState};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// Python holds a job's lock for milliseconds.
const RETRY_LOCK_AFTER: Duration = Duration::from_millis(20);

/// Which SkyPilot jobs are not over, as of the last look.
#[derive(Debug, Default, PartialEq)]
pub struct OpenJobs {
    pub unfinished: BTreeSet<i64>,
    /// Their keepers run, so their drivers may still write.
    pub kept: BTreeSet<i64>,
}

#[derive(Clone)]
pub struct Bridge {
    requests: mpsc::UnboundedSender<Look>,
    pub open_jobs: watch::Receiver<OpenJobs>,
}

pub struct Inbox(mpsc::UnboundedReceiver<Look>, watch::Sender<OpenJobs>);

struct Look {
    thorough: bool,
    reply: Reply<()>,
}

impl Bridge {
    pub fn new() -> (Self, Inbox) {
        let (requests, looks) = mpsc::unbounded_channel();
        let (publish, open_jobs) = watch::channel(OpenJobs::default());
        (Self { requests, open_jobs }, Inbox(looks, publish))
    }

    /// Returns once all that is in `jobs.db` now has been acted on.
    pub async fn catch_up(&self) -> Result<()> {
        ask(&self.requests, |reply| Look { thorough: false, reply }).await
    }

    /// As [`catch_up`](Self::catch_up), and fails the jobs that were added long ago and never queued.
    pub async fn sweep(&self) -> Result<()> {
        ask(&self.requests, |reply| Look { thorough: true, reply }).await
    }
}

struct BridgeState {
    skylet: Skylet,
    placer: Arc<Mutex<Placer>>,
    open_jobs: watch::Sender<OpenJobs>,
    /// The keeper's job of each row, or `None` if it was refused.
    keepers: BTreeMap<i64, Option<JobId>>,
    released: BTreeSet<i64>,
    gpus: BTreeMap<i64, GpuUse>,
    is_controller: bool,
    managed_jobs: usize,
}

pub async fn run(skylet: Skylet, Inbox(mut looks, open_jobs): Inbox, placer: Placer) {
    let agent = skylet.agent.clone();
    let (mut keepers, mut gpus) = (BTreeMap::new(), BTreeMap::new());
    let is_news = |event: &Result<Job>| std::future::ready(event.as_ref().map_or(true, |job| sky_id(job).is_some()));
    let Ok(events) = agent.events().await else { return };
    let mut events = pin!(events.filter(is_news));
    let mut folder = agent.changes().subscribe(&skylet.node.state);
    let adopt = |job: Job| {
        keepers.extend(sky_id(&job).zip(Some(Some(job.id))));
        gpus.extend(sky_id(&job).zip(placement::native_gpu_use(&job)));
    };
    if let Err(error) = agent.each_job(Listing::of(Filter::Unfinished), adopt).await {
        return tracing::error!(%error, "cannot find the jobs that stand for SkyPilot's");
    }
    let mut state = BridgeState {
        skylet: skylet.clone(),
        placer: Arc::new(Mutex::new(placer)),
        open_jobs,
        keepers,
        released: BTreeSet::new(),
        gpus,
        is_controller: false,
        managed_jobs: 0,
    };
    let mut asked = Vec::<Look>::new();
    let mut thorough = true;
    let mut seen = None;
    let mut evidence = Vec::new();
    let mut due = None;
    loop {
        let before = if thorough { Vec::new() } else { evidence };
        let checked = skylet.blocking(move |Skylet { node, jobs, .. }| {
            let evidence = signs::evidence(node);
            let news = (evidence != before).then(|| (signs::sign(node).is_some(), signs::live_managed_jobs(node)));
            Ok((evidence, news, jobs.version().ok()))
        });
        let Ok((now_evidence, news, version)) = checked.await else { return };
        evidence = now_evidence;
        if let Some(news) = news.filter(|&news| news != (state.is_controller, state.managed_jobs)) {
            (state.is_controller, state.managed_jobs) = news;
            seen = None;
        }
        if version.is_none() || std::mem::replace(&mut seen, version) != version {
            let looked = state.settle(std::mem::take(&mut thorough) || asked.iter().any(|look| look.thorough)).await;
            let failure = looked.as_ref().err().inspect(|error| tracing::warn!(%error, "cannot follow jobs.db"));
            for look in asked.drain(..) {
                let _ = look.reply.send(failure.cloned().map_or(Ok(()), Err));
            }
            due = looked.unwrap_or(Some(RETRY_AFTER)).map(|pause| (tokio::time::Instant::now() + pause, pause));
        }
        tokio::select! {
            () = folder.changed() => continue,
            1.. = looks.recv_many(&mut asked, usize::MAX) => {}
            event = events.next() => if event.is_none() { return },
            Some(pause) = async { let (at, pause) = due?; tokio::time::sleep_until(at).await; Some(pause) } => {
                thorough = pause == SWEEP_EVERY;
            }
        }
        seen = None;
    }
}

impl BridgeState {
    /// Acts until nothing is left to do. Returns when to look again, if nothing prompts it sooner.
    async fn settle(&mut self, thorough: bool) -> Result<Option<Duration>> {
        let mut done = Vec::new();
        let mut was_locked_out = false;
        let cases = loop {
            let cases = self.cases().await?;
            let times = times()?;
            let mut actions = decide(&cases, times, thorough);
            actions.retain(|action| !done.contains(action));
            if actions.is_empty() {
                break cases;
            }
            let turn = Turn::of(&cases);
            for (id, action) in actions {
                if let Ok(found) = cases.binary_search_by_key(&id, |case| case.job.id) {
                    was_locked_out |= !self.act(&cases[found].job, action, &turn, times).await?;
                }
                done.push((id, action));
                // A job that may have GPUs now changes whose turn it is.
                if self.released.contains(&id) && self.gpus.get(&id).is_some_and(|&gpus| gpus != GpuUse::None) {
                    break;
                }
            }
        };
        let ids = |wanted: fn(&Case) -> bool| cases.iter().filter(move |case| wanted(case)).map(|case| case.job.id);
        let open_jobs = OpenJobs {
            unfinished: ids(|case| !case.job.status.is_final()).collect(),
            kept: ids(|case| matches!(case.keeper, Keeper::Running | Keeper::Cancelling)).collect(),
        };
        let unkept = ids(|case| !case.job.status.is_final() && !is_live(case.keeper)).count() + self.managed_jobs;
        self.skylet.agent.count_other_jobs(unkept);
        let live: BTreeSet<i64> = ids(|case| !case.job.status.is_final() || is_live(case.keeper)).collect();
        self.keepers.retain(|id, _| live.contains(id));
        self.released.retain(|id| live.contains(id));
        self.gpus.retain(|id, _| live.contains(id));
        self.open_jobs.send_if_modified(|old| std::mem::replace(old, open_jobs) != *old);
        Ok(if was_locked_out { Some(RETRY_LOCK_AFTER) } else { (unkept > 0).then_some(SWEEP_EVERY) })
    }

    async fn cases(&mut self) -> Result<Vec<Case>> {
        // Keepers come first: one that is seen to have ended has written its row by then.
        let mut keepers = BTreeMap::new();
        for (&id, keeper) in &self.keepers {
            keepers.insert(id, self.standing(id, *keeper).await?);
        }
        let known_gpus = self.gpus.clone();
        let read = move |skylet: &Skylet| {
            skylet.jobs.tidy_queue()?;
            let mut jobs: BTreeMap<_, _> = skylet.jobs.unfinished()?.into_iter().map(|job| (job.id, job)).collect();
            for &id in keepers.keys() {
                if !jobs.contains_key(&id) {
                    jobs.extend(skylet.jobs.job(id)?.map(|job| (id, job)));
                }
            }
            let case = |job: SkyJob| {
                let keeper = keepers.get(&job.id).copied().unwrap_or(Keeper::Absent);
                let on_ray = || placement::gpu_use_on_ray(&skylet.node, &job);
                let driver_lives = Driver::of(&job).is_some();
                // It was meant to run natively, but a driver that had passed the hook got its resources first.
                let is_on_ray = driver_lives && job.status != Status::Pending && !is_keeper(job.pid, job.id);
                let known = known_gpus.get(&job.id).copied().filter(|&gpus| gpus != GpuUse::Native || !is_on_ray);
                let gpus = known.unwrap_or_else(on_ray);
                Case { keeper, driver_lives, gpus, job }
            };
            Ok(jobs.into_values().map(case).collect())
        };
        let cases: Vec<Case> = self.skylet.blocking(read).await?;
        self.gpus
            .extend(cases.iter().filter(|case| case.keeper != Keeper::Absent).map(|case| (case.job.id, case.gpus)));
        Ok(cases)
    }

    async fn standing(&self, id: i64, keeper: Option<JobId>) -> Result<Keeper> {
        let Some(keeper) = keeper else { return Ok(Keeper::Gone) };
        Ok(match self.skylet.agent.record(keeper.into()).await.map(|job| job.state) {
            Ok(JobState::Pending) if self.released.contains(&id) => Keeper::Waiting,
            Ok(JobState::Pending) => Keeper::Held,
            Ok(JobState::SettingUp | JobState::Running) => Keeper::Running,
            Ok(JobState::Cancelling) => Keeper::Cancelling,
            Ok(JobState::Cancelled) => Keeper::Cancelled,
            Ok(_) | Err(Error::UnknownJob { .. }) => Keeper::Gone,
            Err(error) => return Err(error),
        })
    }

    /// Says `false` if someone else holds the job's lock.
    async fn act(&mut self, job: &SkyJob, action: Action, turn: &Turn, times: Times) -> Result<bool> {
        let agent = &self.skylet.agent;
        let id = job.id;
        let end_driver = || {
            if let Some(driver) = Driver::of(job) {
                driver.ask_to_end();
            }
        };
        match (action, self.keepers.get(&id).copied().flatten()) {
            (Action::Submit, _) => self.submit(job, turn).await?,
            (Action::Release, Some(keeper)) => _ = agent.release(keeper).await.map(|()| self.released.insert(id))?,
            (Action::CancelKeeper, Some(keeper)) => match agent.order_cancel(Some(vec![keeper.into()]), None).await {
                // The row is cancelled whatever the admin policy says, and a keeper follows its driver.
                Err(Error::Rejected { .. }) => agent.release(keeper).await.map(|()| end_driver())?,
                ordered => _ = ordered?,
            },
            (Action::Release | Action::CancelKeeper, None) => {}
            (Action::EndDriver, _) => end_driver(),
            (Action::MarkCancelled | Action::Sweep | Action::GiveUp, _) => {
                let end =
                    move |skylet: &Skylet| skylet.jobs.try_lock(id)?.map(|row| end_row(row, action, times)).transpose();
                return Ok(self.skylet.blocking(end).await?.is_some());
            }
        }
        Ok(true)
    }

    async fn submit(&mut self, job: &SkyJob, turn: &Turn) -> Result<()> {
        // Its jobs start controllers, which must not be contained.
        let mut objection = self.is_controller.then(|| "this node is a controller".to_owned());
        let (submitted, gpus, hold) = loop {
            let (placer, row) = (Arc::clone(&self.placer), job.clone());
            let place = move |skylet: &Skylet| {
                Ok(placer.lock().unwrap_or_else(PoisonError::into_inner).place(&skylet.node, &row, objection))
            };
            let Placement { mut spec, gpus, is_native } = self.skylet.blocking(place).await?;
            let hold = turn.hold(job, gpus);
            spec.controller.hold = hold.map(Into::into);
            match self.skylet.agent.submit(spec).await {
                Err(refusal @ (Error::NeverFits { .. } | Error::Invalid { .. })) if is_native => {
                    objection = Some(refusal.to_string());
                }
                submitted => break (submitted, gpus, hold),
            }
        };
        let keeper = match submitted {
            Err(refusal @ (Error::Rejected { .. } | Error::Invalid { .. })) => {
                let log = self.skylet.node.run_log(job);
                let explain = move || writeln!(std::fs::File::options().append(true).open(log)?, "headlet: {refusal}");
                spawn_blocking(explain).await.map(|_| None)?
            }
            submitted => Some(submitted?.id),
        };
        self.keepers.insert(job.id, keeper);
        self.gpus.insert(job.id, gpus);
        self.released.extend(hold.is_none().then_some(job.id));
        Ok(())
    }
}

fn is_live(keeper: Keeper) -> bool {
    matches!(keeper, Keeper::Held | Keeper::Waiting | Keeper::Running | Keeper::Cancelling)
}

/// What was decided without the lock is checked again under it.
fn end_row(mut row: JobLock<'_>, action: Action, times: Times) -> Result<()> {
    let job = &row.job;
    let driver = Driver::of(&row.job);
    match action {
        Action::MarkCancelled if !job.status.is_final() => row.end(Status::Cancelled),
        Action::Sweep if job.is_abandoned(driver.is_some(), times) => row.end(Status::FailedDriver),
        Action::GiveUp if job.awaits_launch() => row.end(Status::FailedDriver),
        _ => Ok(()),
    }
}
