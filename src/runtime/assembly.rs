//! The actors and their wiring. Nothing here can fail, or touches the machine.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::{AsyncContext, Context, Recipient};
use tokio::sync::{Semaphore, broadcast, watch};

use super::Event;
use super::settings::Settings;
use crate::actors::allowance::Allowance;
use crate::actors::callbacks::Callbacks;
use crate::actors::facade::policy::{PolicySource, Reviewer};
use crate::actors::facade::{Core, Facade, FitMachine, Requester};
use crate::actors::pool::{ExecutorPool, WorkerDied, Workers};
use crate::actors::reaper::ReaperFactory;
use crate::actors::requests::Requests;
use crate::actors::store::{ReadTurns, Store};
use crate::actors::supervisor::{self, Supervisor};
use crate::actors::ticker::Ticker;
use crate::actors::view::View;
use crate::actors::watched;
use crate::agent::info::Info;
use crate::agent::{Agent, DiskCount, Lifecycle, Parts};
use crate::autostop::model::Activity;
use crate::autostop::{self, Autostop, SetByJobs};
use crate::containers::Containers;
use crate::gpus::{Drains, GpuRules, GpuWatch};
use crate::model::caller::Ceiling;
use crate::model::enforcement::Enforcement;
use crate::model::error::Result;
use crate::model::lanes::{Lane, PoolSize};
use crate::model::launch::LaunchExtensions;
use crate::model::limits;
use crate::model::operation::Channel;
use crate::model::shares::Caps;
use crate::mounts::Mounts;
use crate::mounts::folders::Folders;
use crate::process::clock::Clock;
use crate::process::gpu_claims;
use crate::ray::Ray;
use crate::ray::gang::RayLink;
use crate::serve::controller::{self, ServiceController};
use crate::serve::model::Service;
use crate::serve::mutations::JoinPool;
use crate::serve::network::Network;
use crate::snapshot::Snapshots;
use crate::store::home::Home;
use crate::store::logs::Changes;
use crate::store::{Database, Recovered};
use crate::taskfile::script_variables;
use crate::ties::Ties;

/// How far a reader of events may fall behind.
const EVENTS_BUFFERED: usize = 4096;

/// What the last agent left in the database.
pub struct Stored {
    jobs: Recovered,
    autostop: autostop::Saved,
    drains: Drains,
    pub services: Vec<Service>,
}

impl Stored {
    pub fn read(database: &Database) -> Result<Self> {
        let autostop = database.get(autostop::SETTING)?.unwrap_or_default();
        let drains = database.get(Drains::SETTING)?.unwrap_or_default();
        Ok(Self { jobs: database.recover()?, autostop, drains, services: database.named_records()? })
    }
}

/// All that an agent knows when it starts.
pub struct Configuration {
    pub settings: Settings,
    pub policy: Option<PolicySource>,
    pub events: Vec<Event>,
    pub home: Home,
    pub boot: String,
    /// The parts of `info` that never change.
    pub identity: Info,
    pub ceiling: Ceiling,
    pub caps: Caps,
    /// The agent's own uid and name.
    pub own_user: (u32, String),
    pub pool_size: PoolSize,
    pub handlers: BTreeMap<String, Lane>,
    pub ray: Option<RayLink>,
    pub stored: Stored,
}

/// The actors' only ways out. A simulation replaces each.
pub struct Outside<W> {
    pub store: Store,
    /// Starts the [`Workers`], given whom to tell of their deaths.
    pub workers: W,
    pub network: Rc<dyn Network>,
    pub clock: Clock,
}

/// Starts the actors on the current `System`.
pub fn assemble(
    configuration: Configuration,
    outside: Outside<impl FnOnce(Recipient<WorkerDied>) -> Rc<dyn Workers>>,
    lifecycle: Lifecycle,
) -> Agent {
    let Configuration { settings, home, boot, identity, pool_size, stored, .. } = configuration;
    let Outside { store, workers, network, clock } = outside;
    // Their addresses are needed before the actors can be built.
    let pool_context = Context::<ExecutorPool>::new();
    let autostop_context = Context::<Autostop>::new();
    let services_context = Context::<ServiceController>::new();
    let ticker_context = Context::<Ticker>::new();
    let gpus_context = Context::<GpuWatch>::new();
    let gpus = gpus_context.address();
    let ties_context = Context::<Ties>::new();
    let ties = ties_context.address();
    let autostop = autostop_context.address();
    let services = services_context.address();

    let workers = workers(pool_context.address().recipient());
    let pool = watched::start_in(pool_context, ExecutorPool::new(pool_size, Rc::clone(&workers)));
    let reapers = ReaperFactory { pool: pool.clone().recipient(), workers, clock };
    let requests = watched::start(Requests::new(Box::new(reapers.clone()), home.clone(), pool_size, clock));

    let live_services = stored.services.iter().filter(|service| service.is_live()).count();
    let activity = Activity { jobs: stored.jobs.jobs.len(), services: live_services, ..Activity::default() };
    let ray = Arc::new(Ray::new(configuration.ray));
    let enforces = identity.enforcement != Enforcement::Off;
    let folders = Folders::new(settings.storage, &home);
    let mounts = Mounts { folders: folders.clone(), mapped: settings.buckets.unwrap_or_default() };
    let options = settings.container_options.unwrap_or_default();
    let containers = Containers { engine: settings.container_engine, options, enforces };
    let view = Arc::new(View::default());
    let events = broadcast::Sender::new(EVENTS_BUFFERED);
    let weak_events = events.downgrade();
    let mut controllers = vec![autostop.clone().recipient(), services.clone().recipient(), ties.clone().recipient()];
    controllers.extend(
        (!identity.capacity.gpus.is_empty() || identity.capacity.gpu_probe.is_some()).then(|| gpus.clone().recipient()),
    );
    let own_name = configuration.own_user.1.clone();
    let peers = supervisor::Peers {
        store: store.clone(),
        requests: requests.clone().recipient(),
        reapers: Box::new(reapers),
        callbacks: watched::start(Callbacks::new(requests.clone().recipient())).recipient(),
        controllers,
        caps: configuration.caps,
        own_user: configuration.own_user,
        extensions: LaunchExtensions {
            cluster: ray.clone(),
            variables: script_variables,
            rewriters: vec![Arc::new(mounts.clone()), Arc::new(containers.clone())],
            enforces,
        },
        clock,
        view: Arc::clone(&view),
        events,
    };
    let offered = stored.drains.as_faults(identity.capacity.clone());
    let supervisor = watched::start(Supervisor::new(peers, home.clone(), offered, stored.jobs));

    let rules = GpuRules {
        declared: settings.gpus,
        drains: stored.drains,
        claimant: gpu_claims::claimant(&home),
        avoids_busy: settings.avoid_busy_gpus.unwrap_or(true),
        idle_after: settings.gpu_idle_after.unwrap_or(Duration::from_secs(60)),
    };
    let (capacity_changes, capacity) = watch::channel(identity.capacity.clone());
    watched::start_in(gpus_context, GpuWatch::new(rules, capacity_changes, supervisor.clone(), clock));

    let core = Core {
        supervisor: supervisor.clone(),
        requests: requests.clone().recipient(),
        store: store.clone(),
        home: home.clone(),
        clock,
        capacity: capacity.clone(),
        ceiling: configuration.ceiling,
        caps: configuration.caps,
        kill_mode: settings.kill_mode.unwrap_or_default(),
        handlers: configuration.handlers,
        reruns: Allowance::part_of(1),
        extensions: vec![
            Arc::new(SetByJobs(autostop.clone().recipient())),
            Arc::new(JoinPool(services.clone().recipient())),
            Arc::new(FitMachine),
            Arc::new(mounts),
            Arc::new(containers),
            ray,
            Arc::new(Snapshots { keeper: services.clone().recipient() }),
        ],
    };
    let patience = settings.policy_timeout.unwrap_or(Duration::from_secs(10));
    let reviewer = configuration.policy.map(|policy| Reviewer::new(policy, patience, requests.clone().recipient()));
    let facade = watched::start(Facade::new(core, reviewer));

    let peers = autostop::Peers {
        commits: supervisor.clone().recipient(),
        gate: supervisor.clone().recipient(),
        requests: requests.clone().recipient(),
        clock,
    };
    watched::start_in(
        autostop_context,
        Autostop::new(peers, stored.autostop, boot.clone(), settings.stop_command, activity),
    );
    let requester = || Requester { facade: facade.clone(), origin: Channel::Agent.into() };
    watched::start_in(ties_context, Ties::new(requester(), store.clone(), boot.clone()));
    let peers = controller::Peers {
        facade: requester(),
        commits: supervisor.clone().recipient(),
        store: store.clone(),
        autostop: autostop.clone().recipient(),
        network,
        clock,
    };
    watched::start_in(services_context, ServiceController::new(peers, stored.services));

    let most_followers = settings.max_followers.unwrap_or(limits::FOLLOWERS);
    let parts = Parts {
        facade,
        supervisor,
        store,
        pool,
        requests,
        ticker: ticker_context.address(),
        autostop,
        services,
        gpus,
        capacity,
        ties,
        folders,
        disk: DiskCount::default(),
        view,
        events: weak_events,
        home,
        boot,
        own_name,
        identity,
        changes: Changes::default(),
        followers: Semaphore::new(most_followers).into(),
        users_followers: Allowance::part_of(most_followers),
        lifecycle,
    };
    let agent = Agent { parts: Arc::new(parts), origin: Channel::Library.into(), turns: ReadTurns::unlimited() };
    let periodic = configuration.events.into_iter().map(|event| event.bound_to(&agent));
    watched::start_in(ticker_context, Ticker::new(periodic.collect()));
    agent
}
