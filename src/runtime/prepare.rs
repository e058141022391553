//! Whatever can fail as an agent starts: the database, finding out about the machine, and the spawner.

use std::rc::Rc;
use std::sync::mpsc;

use super::assembly::{Configuration, Outside, Stored, assemble};
use super::settings::Settings;
use super::{AgentBuilder, events, init};
use crate::actors::facade::policy::PolicySource;
use crate::actors::pool::{LaunchedSpawner, SpawnedWorkers, SpawnerCommand};
use crate::actors::store::Store;
use crate::agent::info::{API_LEVEL, Containment, Info, RayCluster};
use crate::agent::{Agent, Lifecycle};
use crate::model::enforcement::Enforcement;
use crate::model::error::{Error, Result};
use crate::model::lanes::{LaneSize, PoolSize};
use crate::model::operation::OperationName;
use crate::model::shares::Caps;
use crate::model::units::MIB;
use crate::process::protocol::{Recycling, SpawnerSetup};
use crate::process::{clock, inheritance, machine, users};
use crate::ray;
use crate::ray::gang::RayLink;
use crate::serve::network::RealNetwork;
use crate::store::Database;
use crate::store::home::Home;

pub struct Prepared {
    pub configuration: Configuration,
    pub database: Database,
    spawner_command: SpawnerCommand,
    spawner: LaunchedSpawner,
    network: RealNetwork,
}

impl Prepared {
    /// The caller holds the state directory's lock.
    pub fn new(builder: AgentBuilder, home: Home) -> Result<Self> {
        let settings = builder.settings;
        let own_program = || init::was_called().then(|| machine::probe::OWN_PROGRAM.into());
        let program = builder.worker_program.or_else(own_program).ok_or(Error::NotInitialized)?;
        let database = Database::open(&home)?;
        let stored = Stored::read(&database)?;
        let capacity = settings.capacity(&program);
        let link = |address| ray::link(address, settings.ray_python.as_deref(), &home);
        let ray = settings.ray.as_deref().map(link).transpose()?;
        let (_, free_memory) = machine::memory();
        let detected = PoolSize::for_machine(settings.pool_profile.unwrap_or_default(), capacity.cpus, free_memory);
        let pool_size = pool_size(&settings, detected)?;
        let boot = machine::boot_id()?;
        let enforces = settings.enforce.unwrap_or(home.is_shared());
        let setup = SpawnerSetup {
            home: home.path().into(),
            boot: boot.clone(),
            cgroups: settings.cgroups.unwrap_or(true),
            enforces,
            open_files: builder.job_open_files,
            recycling: Recycling {
                tasks: settings.recycle_after.unwrap_or(10_000) as u64,
                memory: settings.recycle_memory.unwrap_or(256 * MIB),
            },
        };
        let network = RealNetwork::new(program.clone(), home.clone(), &stored.services);
        let spawner_command = SpawnerCommand { program, setup };
        let spawner = spawner_command.launch()?;
        // Requests end with their agent, so these logs belong to none.
        let _ = std::fs::remove_dir_all(home.request_logs());
        let notices: Vec<String> = database.loss.iter().cloned().collect();
        for notice in notices.iter().chain(&capacity.gpu_problems) {
            tracing::error!("{notice}");
        }
        let identity = Info {
            pid: std::process::id() as i32,
            version: env!("CARGO_PKG_VERSION").into(),
            boot_id: boot.clone(),
            api_level: API_LEVEL,
            home: home.path().into(),
            started_at: clock::wall(),
            containment: if spawner.cgroups { Containment::Cgroup } else { Containment::Subreaper },
            enforcement: match enforces {
                true if spawner.has_controllers => Enforcement::Cgroup,
                true => Enforcement::Watch,
                false => Enforcement::Off,
            },
            capacity,
            ray: ray.clone().map(|RayLink { address, python, .. }| RayCluster { address, python }),
            notices,
            ..Info::default()
        };
        let users_handlers = spawner.handlers.iter().filter(|(name, _)| name.parse::<OperationName>().is_err());
        let uid = nix::unistd::geteuid().as_raw();
        let configuration = Configuration {
            policy: builder.policy.map(PolicySource::Embedded).or(settings.policy.clone().map(PolicySource::Program)),
            events: events::built_in(&settings)
                .into_iter()
                .chain(home.is_shared().then(events::metering))
                .chain(builder.events)
                .collect(),
            ceiling: inheritance::ceiling(home.is_shared()),
            caps: caps(&settings, &home),
            own_user: (uid, users::name_of(uid)),
            handlers: users_handlers.cloned().collect(),
            settings,
            home,
            boot,
            identity,
            pool_size,
            ray,
            stored,
        };
        Ok(Self { configuration, database, spawner_command, spawner, network })
    }

    /// Starts the actors on the current `System`. The receiver disconnects once the store is closed.
    pub fn start(mut self, lifecycle: Lifecycle) -> (Agent, mpsc::Receiver<()>) {
        self.database.when_gone = lifecycle.shutdown_asked.clone();
        let (store, store_closed) = Store::start(self.database);
        let workers = |deaths| Rc::new(SpawnedWorkers::start(self.spawner_command, self.spawner, deaths)) as _;
        let outside = Outside { store, workers, network: Rc::new(self.network), clock: clock::now };
        (assemble(self.configuration, outside, lifecycle), store_closed)
    }
}

/// Only jobs that have an owner are held to these.
fn caps(settings: &Settings, home: &Home) -> Caps {
    let disk = rustix::fs::statvfs(home.path()).map_or(0, |disk| disk.f_blocks.saturating_mul(disk.f_frsize));
    Caps {
        gpus: settings.user_gpus,
        jobs: settings.user_jobs.map(|jobs| jobs as u64),
        timeout: settings.user_timeout,
        unfinished: Some(settings.user_queue.unwrap_or(10_000) as u64),
        // Some file systems have no size.
        disk: settings.user_disk.or((disk > 0).then_some(disk / 10)),
    }
}

fn pool_size(settings: &Settings, detected: PoolSize) -> Result<PoolSize> {
    let lane = |name: &str, detected: LaneSize, guaranteed: Option<usize>, burst: Option<usize>| {
        let guaranteed = guaranteed.unwrap_or(detected.guaranteed);
        let burst = burst.unwrap_or(detected.burst);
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
