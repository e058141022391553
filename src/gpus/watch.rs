//! The actor that decides when to look at the GPUs.
//!
//! It hears of jobs and of wanted checks by `TableChanged`, and tells the supervisor `GpusChecked`.

use std::collections::BTreeMap;
use std::time::Duration;

use actix::prelude::*;
use nvml_wrapper::Nvml;
use tokio::task::spawn_blocking;

use super::model::{Held, Knowledge};
use super::sample;
use crate::actors::supervisor::{GpusChecked, TableChanged};
use crate::actors::{Inspect, Reply};
use crate::model::info::GpuUse;
use crate::model::resources::Gpu;
use crate::process::clock::Clock;

/// A look this recent serves whoever asks.
const FRESH: Duration = Duration::from_millis(500);
/// While a job waits for a GPU that a stranger has.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(2);
/// Whoever asks gets the last look after this long, since a driver can hang.
const PATIENCE: Duration = Duration::from_secs(3);
/// Jobs then start on what the last look found. A driver that is only asleep takes less.
const HUNG_AFTER: Duration = Duration::from_secs(20);
/// While the driver is open, a card cannot be reset or the driver upgraded.
const CLOSE_AFTER: Duration = Duration::from_secs(10);

pub struct GpuRules {
    pub gpus: Vec<Gpu>,
    pub claimant: String,
    /// Whether a GPU is withheld for a process that no agent has claimed it for.
    pub avoids_busy: bool,
    pub idle_after: Duration,
}

pub struct GpuWatch {
    rules: GpuRules,
    supervisor: Recipient<GpusChecked>,
    clock: Clock,
    knowledge: Knowledge,
    driver: Option<Nvml>,
    is_looking: bool,
    is_hung: bool,
    looked_at: Option<Duration>,
    wanted_check: u64,
    /// What the supervisor was last told.
    told: (u64, BTreeMap<String, String>),
    is_waited_for: bool,
    askers: Vec<Reply<Vec<GpuUse>>>,
    timer: Option<SpawnHandle>,
}

impl Actor for GpuWatch {
    type Context = Context<Self>;
}

impl GpuWatch {
    pub fn new(rules: GpuRules, supervisor: Recipient<GpusChecked>, clock: Clock) -> Self {
        Self {
            rules,
            supervisor,
            clock,
            knowledge: Knowledge::default(),
            driver: None,
            is_looking: false,
            is_hung: false,
            looked_at: None,
            wanted_check: 0,
            told: Default::default(),
            is_waited_for: false,
            askers: Vec::new(),
            timer: None,
        }
    }

    fn is_fresh(&self) -> bool {
        self.looked_at.is_some_and(|at| (self.clock)().uptime < at + FRESH)
    }

    fn look(&mut self, ctx: &mut Context<Self>) {
        if std::mem::replace(&mut self.is_looking, true) {
            return;
        }
        let check = self.wanted_check;
        let mut driver = self.driver.take();
        let workers = self.knowledge.held.values().map(|held| held.worker).collect();
        let claimant = self.rules.claimant.clone();
        let looked = spawn_blocking(move || (sample::look(&mut driver, &workers, &claimant), driver));
        let deadline = ctx.run_later(HUNG_AFTER, |watch, _| {
            tracing::warn!("the GPUs' driver does not answer, so jobs start unchecked; try nvidia-smi");
            watch.is_hung = true;
            watch.tell(watch.wanted_check);
        });
        ctx.spawn(looked.into_actor(self).map(move |looked, watch, ctx| {
            let (seen, driver) = looked.unwrap_or_default();
            let now = (watch.clock)();
            watch.driver = driver;
            watch.is_looking = false;
            watch.is_hung = false;
            ctx.cancel_future(deadline);
            watch.looked_at = Some(now.uptime);
            watch.knowledge.learn(seen, now.wall);
            watch.tell(check.max(watch.told.0));
            watch.answer();
            watch.plan_next_look(ctx);
        }));
    }

    fn tell(&mut self, check: u64) {
        let news = (check, self.knowledge.withheld(&self.rules.gpus, self.rules.avoids_busy));
        if news != self.told {
            self.supervisor.do_send(GpusChecked { check, withheld: news.1.clone() });
            self.told = news;
        }
    }

    fn answer(&mut self) {
        let now = (self.clock)().wall;
        let all: Vec<GpuUse> =
            self.rules.gpus.iter().map(|gpu| self.knowledge.use_of(gpu, self.rules.idle_after, now)).collect();
        for asker in self.askers.drain(..) {
            let _ = asker.send(Ok(all.clone()));
        }
    }

    fn plan_next_look(&mut self, ctx: &mut Context<Self>) {
        if self.wanted_check > self.told.0 {
            return self.look(ctx);
        }
        let pause = if self.is_waited_for { LOOK_AGAIN_AFTER } else { CLOSE_AFTER };
        let next = ctx.run_later(pause, |watch, ctx| match watch.is_waited_for {
            true => watch.look(ctx),
            false => {
                let driver = watch.driver.take();
                spawn_blocking(move || drop(driver));
            }
        });
        if let Some(earlier) = self.timer.replace(next) {
            ctx.cancel_future(earlier);
        }
    }
}

impl Handler<TableChanged> for GpuWatch {
    type Result = ();

    fn handle(&mut self, TableChanged { rows, queue_state, .. }: TableChanged, ctx: &mut Context<Self>) {
        for job in rows.iter().map(|row| &row.job) {
            let holds = job.worker_pid.zip(job.attempts.last()).filter(|_| !job.gpus.is_empty());
            match holds {
                Some((worker, attempt)) => {
                    let held =
                        Held { gpus: job.gpus.clone(), user: job.user.clone(), worker, since: attempt.started_at };
                    self.knowledge.held.insert(job.reference(), held)
                }
                None => self.knowledge.held.remove(&job.reference()),
            };
        }
        self.wanted_check = queue_state.wanted_gpu_check.unwrap_or(self.wanted_check);
        let was_waited_for = std::mem::replace(&mut self.is_waited_for, queue_state.waits_for_withheld);
        let look_is_useless = !self.rules.avoids_busy && self.rules.gpus.iter().all(|gpu| gpu.is_declared);
        if self.is_hung || look_is_useless {
            self.tell(self.wanted_check);
        } else if self.wanted_check > self.told.0 || (self.is_waited_for && !was_waited_for) {
            self.look(ctx);
        }
    }
}

impl Handler<Inspect<Vec<GpuUse>>> for GpuWatch {
    type Result = ();

    fn handle(&mut self, Inspect(reply): Inspect<Vec<GpuUse>>, ctx: &mut Context<Self>) {
        self.askers.push(reply);
        if self.is_fresh() || self.rules.gpus.iter().all(|gpu| gpu.uuid.is_none()) {
            return self.answer();
        }
        self.look(ctx);
        ctx.run_later(PATIENCE, |watch, _| watch.answer());
    }
}
