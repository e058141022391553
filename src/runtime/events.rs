//! Periodic events: the type that embedders use, and the agent's own.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::settings::Settings;
use crate::actors::requests::NewRequest;
use crate::actors::supervisor::{Commit, Upkeep};
use crate::actors::ticker::{EventBody, Periodic};
use crate::agent::Agent;
use crate::autostop::AutostopOrder;
use crate::model::calls::Prune;
use crate::model::error::{Doing, Result};
use crate::model::lanes::Lane;
use crate::model::launch;
use crate::model::operation::{Channel, OperationName};
use crate::process::sweep;

type Body = Arc<dyn Fn(&Agent) -> Result<(), String> + Send + Sync>;

/// Something to do every so often. Each run has a thread of its own, so it may block; one that
/// fails, panics or hangs delays no other event, and never overlaps itself.
#[must_use]
pub struct Event {
    name: String,
    interval: Duration,
    start: Option<Body>,
    run: Body,
}

impl Event {
    /// An event that first runs one `interval` after the agent starts.
    pub fn every<E: Display>(
        interval: Duration,
        name: &str,
        run: impl AsyncFn(&Agent) -> Result<(), E> + Send + Sync + 'static,
    ) -> Self {
        let interval = interval.clamp(Duration::from_millis(1), crate::model::limits::LONGEST_DURATION);
        Self { name: name.into(), interval, start: None, run: body(run) }
    }

    /// Runs `start` once when the agent starts, and never beside the event itself.
    pub fn on_start<E: Display>(self, start: impl AsyncFn(&Agent) -> Result<(), E> + Send + Sync + 'static) -> Self {
        Self { start: Some(body(start)), ..self }
    }

    pub(super) fn bound_to(self, agent: &Agent) -> Periodic {
        let bind = |body: Body| -> EventBody {
            let agent = agent.clone();
            Arc::new(move || body(&agent))
        };
        Periodic { name: self.name, interval: self.interval, start: self.start.map(bind), run: bind(self.run) }
    }
}

impl std::fmt::Debug for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Event").field("name", &self.name).field("interval", &self.interval).finish_non_exhaustive()
    }
}

fn body<E: Display>(run: impl AsyncFn(&Agent) -> Result<(), E> + Send + Sync + 'static) -> Body {
    Arc::new(move |agent| agent.parts.lifecycle.api_runtime.block_on(run(agent)).map_err(|error| error.to_string()))
}

pub(super) fn built_in(settings: &Settings) -> Vec<Event> {
    const MINUTE: Duration = Duration::from_secs(60);
    let older_than = settings.keep_finished.unwrap_or(30 * 24 * 60 * MINUTE);
    let command = settings.heartbeat_command.clone();
    let heartbeat_interval = settings.heartbeat_interval.unwrap_or(10 * MINUTE);
    vec![
        // Autostop keeps its own timer. This only makes it notice a resume while it has none due.
        Event::every(5 * MINUTE, "autostop", async |agent| -> Result<()> {
            agent.parts.autostop.do_send(AutostopOrder::Reconsider);
            Ok(())
        }),
        Event::every(5 * MINUTE, "sweep", reconcile).on_start(reconcile),
        Event::every(older_than.clamp(Duration::from_secs(1), 60 * MINUTE), "retention", async move |agent| {
            agent.on_behalf_of(Channel::Agent.into()).prune(Prune { older_than, ..Prune::all() }).await.map(drop)
        }),
        Event::every(heartbeat_interval, "heartbeat", async move |agent| heartbeat(agent, command.as_deref()).await),
    ]
}

/// For a shared agent's fair shares.
pub(super) fn metering() -> Event {
    Event::every(Duration::from_secs(5), "metering", async |agent| agent.read_meters().await)
}

async fn reconcile(agent: &Agent) -> Result<()> {
    let parts = &agent.parts;
    // While the store cannot be written, dead workers' records may hold the only copy of outcomes.
    crate::actors::ask(&parts.supervisor, Commit::all).await?;
    parts.supervisor.do_send(Upkeep::CheckWorkers);
    sweep::remove_forgotten(&parts.home, &parts.boot, |worker| parts.view.names_worker(worker))
        .doing("list the workers")
}

async fn heartbeat(agent: &Agent, command: Option<&str>) -> Result<()> {
    let mut info = if command.is_some() { agent.info().await? } else { agent.info_without_gpu_use().await? };
    // It holds the token, and a heartbeat is made to be sent elsewhere.
    info.dashboard_url = None;
    let load = &info.load;
    let operation = OperationName::Heartbeat;
    tracing::info!(%operation, load.unfinished, load.running, free_cpus = %load.free_cpus, load.free_memory, free_gpus = %load.free_gpus, "heartbeat");
    let Some(command) = command else { return Ok(()) };
    let mut env = crate::process::machine::environment();
    env.set("HEADLET_HEARTBEAT", serde_json::to_string(&info).doing("encode the heartbeat")?);
    let request = NewRequest::built_in(operation, Lane::Short, launch::script(command.into(), "/".into(), env));
    request.within(Duration::from_secs(60)).run(&agent.request_queue()).await.map(drop)
}
