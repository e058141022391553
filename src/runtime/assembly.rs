//! Putting an agent together: first whatever can fail, then the actors and their wiring.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use actix::{AsyncContext, Context};
use tokio::sync::{Semaphore, broadcast};

use super::settings::Settings;
use super::{AgentBuilder, events, init};
use crate::actors::callbacks::Callbacks;
use crate::actors::facade::policy::Reviewer;
use crate::actors::facade::{Facade, Routes};
use crate::actors::pool::{ExecutorPool, Launched, Nursery, Recipe};
use crate::actors::reaper::ReaperKit;
use crate::actors::requests::Requests;
use crate::actors::store::Store;
use crate::actors::supervisor::{self, Supervisor};
use crate::actors::ticker::Ticker;
use crate::actors::view::View;
use crate::actors::watched;
use crate::agent::{Agent, Life, Parts};
use crate::autostop::{self, Autostop, Saved};
use crate::model::autostop::Activity;
use crate::model::error::{Error, Result};
use crate::model::gang::RayLink;
use crate::model::info::{Containment, Info, RayCluster};
use crate::model::lanes::{LaneSize, PoolSize};
use crate::model::limits;
use crate::model::operation::OperationName;
use crate::model::resources::Capacity;
use crate::model::units::MIB;
use crate::process::protocol::{Recycling, SpawnerSetup};
use crate::process::{clock, inheritance, machine};
use crate::ray;
use crate::serve::controller::{self, ServiceController};
use crate::serve::model::Service;
use crate::store::home::Home;
use crate::store::{Database, Recovered, Setting};

/// How far a reader of events may fall behind.
const EVENTS_BUFFERED: usize = 4096;

pub struct Materials {
    builder: AgentBuilder,
    home: Home,
    database: Database,
    recovered: Recovered,
    services: Vec<Service>,
    autostop: Saved,
    capacity: Capacity,
    ray: Option<RayLink>,
    pool_size: PoolSize,
    recipe: Recipe,
    spawner: Launched,
}

impl Materials {
    /// The caller holds the state directory's lock.
    pub fn gather(builder: AgentBuilder, home: Home) -> Result<Self> {
        let settings = &builder.settings;
        // Through /proc, this is the running program even after an upgrade has replaced its file.
        let own_program = || init::was_called().then(|| "/proc/self/exe".into());
        let program = builder.worker_program.clone().or_else(own_program).ok_or(Error::NotInitialized)?;
        let database = Database::open(&home)?;
        let (recovered, autostop) = (database.recover()?, database.get(Setting::Autostop)?.unwrap_or_default());
        let services = database.services()?;
        let (capacity, (_, free_memory)) = (settings.capacity(), machine::memory());
        let ray = settings
            .ray
            .as_ref()
            .map(|address| ray::link(address, settings.ray_python.as_deref(), &home))
            .transpose()?;
        let pool_size = pool_size(
            settings,
            PoolSize::for_machine(settings.pool_profile.unwrap_or_default(), capacity.cpus, free_memory),
        )?;
        let recycling = Recycling {
            tasks: settings.recycle_after.unwrap_or(10_000) as u64,
            memory: settings.recycle_memory.unwrap_or(256 * MIB),
        };
        let (boot, cgroups) = (machine::boot_id()?, settings.cgroups.unwrap_or(true));
        let setup =
            SpawnerSetup { home: home.path().into(), boot, cgroups, open_files: builder.job_open_files, recycling };
        let recipe = Recipe { program, setup };
        let spawner = recipe.launch()?;
        // Requests end with their agent, so these logs belong to none.
        let _ = std::fs::remove_dir_all(home.request_logs());
        Ok(Self { builder, home, database, recovered, services, autostop, capacity, ray, pool_size, recipe, spawner })
    }

    /// Starts the actors on the current `System`. The receiver disconnects once the store is closed.
    pub fn assemble(self, life: Life, [api_url, dashboard_url]: [Option<String>; 2]) -> (Agent, mpsc::Receiver<()>) {
        let Self {
            builder,
            home,
            database,
            recovered,
            services,
            autostop: saved,
            capacity,
            ray,
            pool_size,
            recipe,
            spawner,
        } = self;
        let (settings, boot) = (builder.settings, recipe.setup.boot.clone());
        let identity = Info {
            pid: std::process::id() as i32,
            version: env!("CARGO_PKG_VERSION").into(),
            home: home.path().into(),
            started_at: clock::wall(),
            containment: if spawner.cgroups { Containment::Cgroup } else { Containment::Subreaper },
            capacity: capacity.clone(),
            ray: ray.clone().map(|RayLink { address, python, .. }| RayCluster { address, python }),
            api_url,
            dashboard_url,
            notices: database.loss.iter().inspect(|loss| tracing::error!("{loss}")).cloned().collect(),
            ..Info::default()
        };
        let handlers =
            spawner.handlers.iter().filter(|(name, _)| name.parse::<OperationName>().is_err()).cloned().collect();

        let (store, store_closed) = Store::start(database);
        let pool_context = Context::<ExecutorPool>::new();
        let nursery = Nursery::start(recipe, spawner, pool_context.address().recipient());
        let pool = watched::start_in(pool_context, ExecutorPool::new(pool_size, nursery));
        let reapers = ReaperKit { pool: pool.clone().recipient(), home: home.clone(), boot: boot.clone() };
        let requests = watched::start(Requests::new(Box::new(reapers.clone()), home.clone(), pool_size));

        let (autostop_context, view, events) =
            (Context::<Autostop>::new(), Arc::new(View::default()), broadcast::Sender::new(EVENTS_BUFFERED));
        let live_services = services.iter().filter(|service| service.is_live()).count();
        let activity = Activity { jobs: recovered.jobs.len(), services: live_services, ..Activity::default() };
        let weak_events = events.downgrade();
        let peers = supervisor::Peers {
            store: store.clone().recipient(),
            history: store.clone().recipient(),
            specs: store.clone().recipient(),
            requests: requests.clone().recipient(),
            reapers: Box::new(reapers),
            ray: ray.clone(),
            callbacks: watched::start(Callbacks::new(requests.clone().recipient())).recipient(),
            activity: autostop_context.address().recipient(),
            view: Arc::clone(&view),
            events,
        };
        let supervisor = watched::start(Supervisor::new(peers, home.clone(), capacity.clone(), recovered));
        let peers = autostop::Peers {
            store: store.clone().recipient(),
            gate: supervisor.clone().recipient(),
            requests: requests.clone().recipient(),
        };
        let autostop = watched::start_in(
            autostop_context,
            Autostop::new(peers, saved, boot.clone(), settings.stop_command.clone(), activity),
        );
        let peers = controller::Peers {
            store: store.clone(),
            supervisor: supervisor.clone(),
            autostop: autostop.clone().recipient(),
            view: Arc::clone(&view),
        };
        let services = watched::start(ServiceController::new(peers, services));

        let reviewer =
            builder.policy.map(Reviewer::Embedded).or_else(|| settings.policy.clone().map(Reviewer::Program));
        let facade = watched::start(Facade::new(Routes {
            submit: supervisor.clone().recipient(),
            cancel: supervisor.clone().recipient(),
            adjust: supervisor.clone().recipient(),
            requests: requests.clone().recipient(),
            autostop: autostop.clone().recipient(),
            services: services.clone().recipient(),
            history: store.clone().recipient(),
            members: store.clone().recipient(),
            specs: store.clone().recipient(),
            keys: store.clone().recipient(),
            view: Arc::clone(&view),
            home: home.clone(),
            capacity,
            ceiling: inheritance::ceiling(),
            kill_mode: settings.kill_mode.unwrap_or_default(),
            ray,
            survey: Default::default(),
            handlers,
            reviewer: reviewer.map(|reviewer| (reviewer, settings.policy_timeout.unwrap_or(Duration::from_secs(10)))),
        }));

        let ticker_context = Context::<Ticker>::new();
        let (ticker, changes) = (ticker_context.address(), Default::default());
        let parts = Parts {
            facade,
            supervisor,
            store,
            pool,
            requests,
            ticker,
            autostop,
            services,
            view,
            events: weak_events,
            home,
            boot,
            identity,
            changes,
            followers: Semaphore::new(settings.max_followers.unwrap_or(limits::FOLLOWERS)).into(),
            life,
        };
        let agent = Agent(Arc::new(parts));
        let periodic =
            events::built_in(&settings).into_iter().chain(builder.events).map(|event| event.bound_to(&agent));
        watched::start_in(ticker_context, Ticker::new(periodic.collect()));
        (agent, store_closed)
    }
}

fn pool_size(settings: &Settings, detected: PoolSize) -> Result<PoolSize> {
    let lane = |name: &str, detected: LaneSize, guaranteed: Option<usize>, burst: Option<usize>| {
        let (guaranteed, burst) = (guaranteed.unwrap_or(detected.guaranteed), burst.unwrap_or(detected.burst));
        match (guaranteed, burst) {
            (0, 0) => Err(Error::invalid(format_args!(
                "the {name} lane has no workers; raise {name}_workers or {name}_burst"
            ))),
            _ => Ok(LaneSize { guaranteed, burst, queue: settings.lane_queue.unwrap_or(detected.queue) }),
        }
    };
    Ok(PoolSize {
        long: lane("long", detected.long, settings.long_workers, settings.long_burst)?,
        short: lane("short", detected.short, settings.short_workers, settings.short_burst)?,
        ..detected
    })
}
