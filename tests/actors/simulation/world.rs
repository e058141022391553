//! One agent after another on one fake machine, and the promises that must hold at every moment.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use actix::{Actor, Context, Handler, System};
use futures::FutureExt;
use headlet::internal::actors::store::{Query, Store};
use headlet::internal::assembly::{Configuration, Outside, Stored, assemble};
use headlet::internal::model::lanes::PoolSize;
use headlet::internal::model::resources::parse_gpus;
use headlet::internal::model::time::Now;
use headlet::internal::{Database, Home, Lifecycle};
use headlet::{Agent, Error, Info, Job, JobRef, Profile, Result, Timestamp};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::machine::{Machine, Sabotage, SharedMachine};

thread_local! {
    /// The uptime at which this thread's agent started, and that moment on its paused clock.
    static STARTED: Cell<Option<(Duration, Instant)>> = const { Cell::new(None) };
}

fn at(uptime: Duration) -> Now {
    Now { wall: Timestamp::from_micros(uptime.as_micros() as u64), uptime, slept: Duration::ZERO }
}

fn clock() -> Now {
    let (uptime, instant) = STARTED.get().unwrap();
    at(uptime + instant.elapsed())
}

/// Keeps each query until the test serves or fails it.
struct StalledStore(Rc<RefCell<VecDeque<Query>>>);

impl Actor for StalledStore {
    type Context = Context<Self>;
}

impl Handler<Query> for StalledStore {
    type Result = ();

    fn handle(&mut self, query: Query, _: &mut Context<Self>) {
        self.0.borrow_mut().push_back(query);
    }
}

/// Dropping it is `kill -9`.
struct RunningAgent {
    handle: Agent,
    runtime: actix_rt::Runtime,
    panicked: actix_rt::SystemStop,
}

pub struct World {
    machine: SharedMachine,
    pub database: Database,
    queries: Rc<RefCell<VecDeque<Query>>>,
    agent: Option<RunningAgent>,
    uptime: Duration,
    cpus: u32,
}

fn home() -> Home {
    Home::at("/nowhere".as_ref())
}

impl World {
    pub fn new(cpus: u32) -> Self {
        let database = Database::in_memory(&home()).unwrap();
        let uptime = Duration::from_secs(1000);
        let mut world =
            Self { machine: SharedMachine::default(), database, queries: Rc::default(), agent: None, uptime, cpus };
        world.start_agent();
        world
    }

    pub fn machine(&self) -> RefMut<'_, Machine> {
        self.machine.0.borrow_mut()
    }

    pub fn start_agent(&mut self) {
        let mut identity = Info::default();
        identity.capacity.cpus = self.cpus.into();
        identity.capacity.gpus = parse_gpus("0,1").unwrap();
        let mut pool_size = PoolSize::for_machine(Profile::Deploy, 1.into(), 1 << 40);
        pool_size.long.guaranteed = 1;
        pool_size.long.burst = 1;
        pool_size.long.queue = 1;
        let configuration = Configuration {
            caps: Default::default(),
            own_user: Default::default(),
            settings: Default::default(),
            policy: None,
            events: Vec::new(),
            home: home(),
            boot: self.machine().boot.to_string(),
            identity,
            ceiling: Default::default(),
            pool_size,
            handlers: [("work".into(), headlet::Lane::Long)].into(),
            ray: None,
            stored: Stored::read(&self.database).unwrap(),
        };
        let paused = || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let system = System::with_tokio_rt(paused);
        let handle = system.block_on(async {
            STARTED.set(Some((self.uptime, Instant::now())));
            let workers = |deaths| {
                self.machine().deaths = Some(deaths);
                Rc::new(self.machine.clone()) as _
            };
            let store = Store(StalledStore(Rc::clone(&self.queries)).start().recipient());
            let lifecycle = Lifecycle {
                api_runtime: tokio::runtime::Handle::current(),
                shutdown_asked: Default::default(),
                actors_stopped: Default::default(),
                ended: tokio::sync::watch::channel(None).1,
                reloads: Default::default(),
            };
            assemble(
                configuration,
                Outside { store, workers, network: Rc::new(self.machine.clone()), clock },
                lifecycle,
            )
        });
        let (runtime, panicked) = system.into_parts();
        self.agent = Some(RunningAgent { handle, runtime, panicked });
        // As in a real agent, no client gets in before the first commit.
        self.think();
        while self.serve_query() {
            self.think();
        }
    }

    pub fn kill_agent(&mut self) {
        self.machine().lose_agent();
        self.agent = None;
        self.queries.borrow_mut().clear();
        if self.machine().sabotage == Some(Sabotage::DiskForgets) {
            self.database = Database::in_memory(&home()).unwrap();
        }
    }

    /// Begins a call of the handle. It is answered as the test lets things happen.
    pub fn call<T: 'static>(&self, call: impl AsyncFnOnce(Agent) -> T + 'static) -> oneshot::Receiver<T> {
        let agent = self.agent.as_ref().unwrap();
        let (reply, answer) = oneshot::channel();
        let handle = agent.handle.clone();
        agent.runtime.spawn(async move { _ = reply.send(call(handle).await) });
        answer
    }

    /// Makes a call, and lets everything happen that it waits for.
    pub fn ask<T: 'static>(&mut self, call: impl AsyncFnOnce(Agent) -> Result<T> + 'static) -> Result<T> {
        let mut answer = self.call(call);
        self.settle();
        answer.try_recv().expect("the call was not answered")
    }

    /// Lets the actors do all that they can without the store, the workers or the passing of time.
    pub fn think(&mut self) {
        self.wait(Duration::from_millis(1));
    }

    pub fn wait(&mut self, time: Duration) {
        let agent = self.agent.as_mut().unwrap();
        self.uptime = agent.runtime.block_on(async {
            tokio::time::sleep(time).await;
            clock().uptime
        });
        assert!((&mut agent.panicked).now_or_never().is_none(), "an actor panicked");
    }

    pub fn serve_query(&mut self) -> bool {
        let query = self.queries.borrow_mut().pop_front();
        query.map(|query| (query.serve)(Ok(&mut self.database))).is_some()
    }

    pub fn fail_query(&mut self) -> bool {
        let query = self.queries.borrow_mut().pop_front();
        let full = Error::System { action: "write".into(), cause: "the disk is full".into() };
        query.map(|query| (query.serve)(Err(full))).is_some()
    }

    /// Carries every order to its worker and all news to the agent. Says whether there was any.
    pub fn deliver(&mut self) -> bool {
        let mut machine = self.machine();
        let mut has_moved = false;
        for pid in Vec::from_iter(machine.workers.keys().copied()) {
            while machine.take_order(pid) || machine.send_news(pid) {
                has_moved = true;
            }
        }
        has_moved
    }

    /// Lets everything happen but for exits, and the passing of more than moments.
    pub fn settle(&mut self) {
        for _ in 0..10_000 {
            self.think();
            if !(self.serve_query() | self.deliver()) {
                return self.check();
            }
        }
        panic!("the agent never comes to rest");
    }

    pub fn exit(&mut self, pid: i32, code: i32) {
        self.machine().exit(pid, code, at(self.uptime).wall);
    }

    /// Lets the tasks exit that were told to.
    pub fn obey(&mut self) {
        let told = Vec::from_iter(self.machine().trees().filter(|(_, tree)| tree.was_told_to_end).map(|(pid, _)| pid));
        for pid in told {
            self.exit(pid, 143);
        }
    }

    pub fn stored(&self, job: impl Into<JobRef>) -> Job {
        self.database.job(job.into()).unwrap()
    }

    pub fn check(&self) {
        let (mut running, mut gpus, mut cpus) = (BTreeSet::new(), BTreeSet::new(), 0.0);
        for (_, tree) in self.machine().trees() {
            let Some(target) = tree.job() else { continue };
            assert!(running.insert(target), "{target} runs twice at once");
            let job = self.database.job(target).unwrap_or_else(|_| panic!("{target} runs, and is not stored"));
            assert!(job.worker_pid.is_some() && !job.state.is_final(), "{target} is {} and has processes", job.state);
            if job.pool().is_none() {
                cpus += job.resources.cpus.as_f64();
                let visible = tree.variable("CUDA_VISIBLE_DEVICES").unwrap();
                assert!(visible.split_terminator(',').all(|gpu| gpus.insert(gpu.to_owned())), "two jobs share a GPU");
            }
        }
        assert!(cpus <= self.cpus.into(), "{cpus} CPUs are in use");
    }
}
