//! The actor that decides when to look at the GPUs.
//!
//! It hears of jobs and of wanted checks by `TableChanged`, and tells the supervisor `GpusChecked`.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::drains::{DrainOrder, Drains};
use super::model::{Held, Knowledge, Seen};
use super::sample;
use crate::actors::supervisor::{Acknowledgement, Commit, GpusChecked, Supervisor, TableChanged};
use crate::actors::{Inspect, Reply};
use crate::model::error::Doing;
use crate::model::gpu_choice::{Chosen, Driver, choose};
use crate::model::info::GpuUse;
use crate::model::plan::Row;
use crate::model::resources::{Capacity, Gpu};
use crate::process::clock::Clock;
use crate::process::machine;
use crate::process::machine::probe::{self, DRIVER, Probe};
use crate::store::{RecordKey, encode};

/// A look this recent serves whoever asks.
const FRESH: Duration = Duration::from_millis(500);
/// While a job waits for a GPU that a stranger has.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(2);
/// Whoever asks gets the last look after this long, since a driver can hang.
const ANSWER_WITHIN: Duration = Duration::from_secs(3);
/// While a card is missing, the pauses between looks double up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// While the driver is open, a card cannot be reset or the driver upgraded.
const CLOSE_AFTER: Duration = Duration::from_secs(10);

pub struct GpuRules {
    pub declared: Option<Vec<Gpu>>,
    pub claimant: String,
    /// Whether a GPU is withheld for a process that no agent has claimed it for.
    pub avoids_busy: bool,
    pub idle_after: Duration,
    pub drains: Drains,
}

pub struct GpuWatch {
    rules: GpuRules,
    supervisor: Addr<Supervisor>,
    clock: Clock,
    knowledge: Knowledge,
    /// For those who admit jobs, or describe the agent.
    capacity: watch::Sender<Capacity>,
    probe: Probe,
    /// Until the next look for a missing card.
    pause: Duration,
    is_looking: bool,
    is_hung: bool,
    looked_at: Option<Duration>,
    wanted_check: u64,
    /// What the supervisor was last told.
    told: GpusChecked,
    is_waited_for: bool,
    askers: Vec<Reply<Vec<GpuUse>>>,
    timer: Option<SpawnHandle>,
}

impl Actor for GpuWatch {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.tell(0, self.found());
        if !self.told.capacity.gpu_problems.is_empty() {
            self.look(ctx);
        }
    }
}

impl GpuWatch {
    pub fn new(rules: GpuRules, capacity: watch::Sender<Capacity>, supervisor: Addr<Supervisor>, clock: Clock) -> Self {
        let told = GpusChecked { check: 0, capacity: capacity.borrow().clone(), withheld: BTreeMap::new() };
        Self {
            rules,
            supervisor,
            clock,
            knowledge: Knowledge::new(clock().wall),
            capacity,
            probe: Probe::default(),
            pause: LOOK_AGAIN_AFTER,
            is_looking: false,
            is_hung: false,
            looked_at: None,
            wanted_check: 0,
            told,
            is_waited_for: false,
            askers: Vec::new(),
            timer: None,
        }
    }

    fn is_fresh(&self) -> bool {
        self.looked_at.is_some_and(|at| (self.clock)().uptime < at + FRESH)
    }

    /// One at a time, however long it takes: a second would only hang beside the first.
    fn look(&mut self, ctx: &mut Context<Self>) {
        let Some(program) = self.told.capacity.gpu_probe.clone() else { return };
        if std::mem::replace(&mut self.is_looking, true) {
            return;
        }
        let check = self.wanted_check;
        let mut probe = std::mem::take(&mut self.probe);
        let asked = async move { (probe.look(&program).await, probe) };
        let deadline = ctx.run_later(DRIVER.limit, |watch, _| {
            watch.is_hung = true;
            watch.learn(&probe::silence(), HashMap::new(), watch.wanted_check);
        });
        let looked = asked.into_actor(self).then(move |(driver, probe), watch, ctx| {
            ctx.cancel_future(deadline);
            watch.probe = probe;
            let occupants = watch.knowledge.occupants(&watch.told.capacity.gpus);
            let claimant = watch.rules.claimant.clone();
            spawn_blocking(move || (sample::look(&driver, &occupants, &claimant), driver)).into_actor(watch)
        });
        ctx.spawn(looked.map(move |looked, watch, ctx| {
            watch.is_looking = false;
            watch.is_hung = false;
            if let Ok((seen, driver)) = looked {
                watch.learn(&driver, seen, check.max(watch.told.check));
            }
            watch.plan_next_look(ctx);
        }));
    }

    fn learn(&mut self, driver: &Driver, seen: HashMap<String, Seen>, check: u64) {
        let now = (self.clock)();
        self.looked_at = Some(now.uptime);
        self.knowledge.learn(seen, now.wall);
        let earlier = self.found();
        let Chosen { gpus, problems } =
            choose(self.rules.declared.as_deref(), &machine::environment(), driver).after(&earlier.gpus, driver);
        if problems != earlier.gpu_problems {
            self.pause = LOOK_AGAIN_AFTER;
        }
        for problem in problems.iter().filter(|problem| !earlier.gpu_problems.contains(problem)) {
            tracing::error!("{problem}");
        }
        self.tell(check, Capacity { gpus, gpu_problems: problems, ..earlier });
        self.answer();
    }

    /// The GPUs as the driver has them. To the supervisor, one that is drained has a fault too.
    fn found(&self) -> Capacity {
        self.capacity.borrow().clone()
    }

    fn tell(&mut self, check: u64, found: Capacity) {
        let capacity = self.rules.drains.as_faults(found.clone());
        self.capacity.send_replace(found);
        let withheld = self.knowledge.withheld(&capacity.gpus, self.rules.avoids_busy);
        let news = GpusChecked { check, capacity, withheld };
        if news != self.told {
            self.supervisor.do_send(news.clone());
            self.told = news;
        }
    }

    fn answer(&mut self) {
        let now = (self.clock)().wall;
        let gpus = self.told.capacity.gpus.iter();
        let all: Vec<GpuUse> = gpus.map(|gpu| self.knowledge.use_of(gpu, self.rules.idle_after, now)).collect();
        for asker in self.askers.drain(..) {
            let _ = asker.send(Ok(all.clone()));
        }
    }

    fn plan_next_look(&mut self, ctx: &mut Context<Self>) {
        let has_problems = !self.told.capacity.gpu_problems.is_empty();
        if has_problems {
            // The admin's reset needs the driver closed, and a card that is back shows only to a new opening.
            self.probe = Probe::default();
        }
        if self.wanted_check > self.told.check {
            return self.look(ctx);
        }
        let faults = self.told.capacity.gpus.iter().filter(|gpu| gpu.fault.is_some()).count();
        let next = if self.is_waited_for && self.told.withheld.len() > faults {
            ctx.run_later(LOOK_AGAIN_AFTER, Self::look)
        } else if has_problems {
            ctx.run_later(self.pause, |watch, ctx| {
                watch.pause = LONGEST_PAUSE.min(2 * watch.pause);
                watch.look(ctx);
            })
        } else {
            ctx.run_later(CLOSE_AFTER, |watch, _| watch.probe = Probe::default())
        };
        if let Some(earlier) = self.timer.replace(next) {
            ctx.cancel_future(earlier);
        }
    }
}

impl Handler<TableChanged> for GpuWatch {
    type Result = ();

    fn handle(&mut self, TableChanged { rows, queue_state, .. }: TableChanged, ctx: &mut Context<Self>) {
        for Row { job, run, .. } in rows.iter().map(AsRef::as_ref) {
            // One that waits in a lease has a worker, whose processes are another's.
            let is_following = run.as_ref().is_some_and(|run| run.is_following);
            let holds = job.worker_pid.zip(job.attempts.last()).filter(|_| !is_following);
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
        if self.is_hung && self.wanted_check > self.told.check {
            self.tell(self.wanted_check, self.found());
        } else if self.wanted_check > self.told.check || (self.is_waited_for && !was_waited_for) {
            self.look(ctx);
        }
    }
}

impl Handler<DrainOrder> for GpuWatch {
    type Result = ();

    fn handle(&mut self, DrainOrder { gpu, by, reason, reply }: DrainOrder, _: &mut Context<Self>) {
        let changed = self.rules.drains.change(&self.told.capacity.gpus, &gpu, by, reason);
        match changed.and_then(|()| encode(&self.rules.drains).doing("store the drain")) {
            Ok(value) => {
                self.tell(self.told.check, self.found());
                let record = Some((RecordKey::Setting(Drains::SETTING), Some(value)));
                self.supervisor.do_send(Commit { record, acknowledgement: Acknowledgement::new(reply, ()) });
            }
            Err(error) => drop(reply.send(Err(error))),
        }
    }
}

impl Handler<Inspect<Vec<GpuUse>>> for GpuWatch {
    type Result = ();

    fn handle(&mut self, Inspect(reply): Inspect<Vec<GpuUse>>, ctx: &mut Context<Self>) {
        self.askers.push(reply);
        if self.is_fresh() || self.is_hung || self.told.capacity.gpu_probe.is_none() {
            return self.answer();
        }
        self.look(ctx);
        ctx.run_later(ANSWER_WITHIN, |watch, _| watch.answer());
    }
}
