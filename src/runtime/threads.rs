//! An agent's threads, from its start to its end: one for the actors, one for the store, and one
//! for the API and the logs, so that a flood of either cannot delay a cancel.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use actix::System;
use tokio::sync::watch;
use tokio::time::timeout;

use super::AgentBuilder;
use super::api::{self, Listeners};
use super::port::Port;
use super::prepare::Prepared;
use super::settings::Settings;
use crate::actors::facade::Drain;
use crate::actors::requests::RequestOrder;
use crate::actors::supervisor::{Commit, Upkeep};
use crate::actors::{ask, watched};
use crate::agent::{Agent, Lifecycle};
use crate::model::error::{Doing, Error, Result, require};
use crate::model::limits;
use crate::sharing::Callers;
use crate::store::home::Home;
use crate::wire::net::Token;

const BLOCKING_THREADS: usize = 64;
/// These two bound a shutdown.
const REQUESTS_END_WITHIN: Duration = Duration::from_secs(3);
const LAST_COMMIT_WITHIN: Duration = Duration::from_secs(1);

pub fn start(builder: AgentBuilder) -> Result<Agent> {
    let (started, result) = mpsc::channel();
    let thread = move || {
        let (ended, watching) = watch::channel(None);
        let result = run(builder, watching, &started);
        if let Err(error) = &result {
            let _ = started.send(Err(error.clone()));
        }
        ended.send_replace(Some(result));
    };
    std::thread::Builder::new().name("headlet-actors".into()).spawn(thread).doing("start a thread")?;
    result.recv().unwrap_or_else(|_| Err(Error::stopped()))
}

/// Its blocking threads never exit, and the first starts now. If the user later runs out of processes,
/// tokio then queues blocking work for them, where with none it would panic.
fn runtime() -> Result<tokio::runtime::Runtime> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.thread_name("headlet-blocking").max_blocking_threads(BLOCKING_THREADS).thread_keep_alive(Duration::MAX);
    builder.on_thread_unpark(super::rest::note_activity);
    let runtime = builder.enable_all().build().doing("start a runtime")?;
    runtime.spawn_blocking(|| {});
    Ok(runtime)
}

/// The API's port and the dashboard's. Each has a token of its own, since the dashboard's is in a URL.
fn open_ports(settings: &Settings, home: &Home) -> Result<(Option<Port>, Option<Port>)> {
    if settings.http.is_some() && cfg!(not(feature = "dashboard")) {
        return Err(Error::invalid(
            "this headlet was built without its dashboard; build it with the `dashboard` feature",
        ));
    }
    let open = |address, protocol, token: PathBuf| Port::open(address, protocol, Token::kept_in(&token)?, settings);
    let token = settings.token_file.clone().unwrap_or_else(|| home.path().join("token"));
    let api = settings.listen.map(|address| open(address, b"h2", token)).transpose()?;
    Ok((api, settings.http.map(|address| open(address, b"http/1.1", home.path().join("dashboard.token"))).transpose()?))
}

/// What can be found wrong with new settings while the old ones are in use.
#[cfg(feature = "cli")]
pub fn check(settings: &Settings, home: &Home) -> Result<()> {
    callers(home, settings.admin_group.as_deref(), limits::CONNECTIONS).map(drop)
}

fn callers(home: &Home, admin_group: Option<&str>, most_connections: usize) -> Result<Callers> {
    match home.is_shared() {
        true => Callers::of_a_shared_agent(home, admin_group, most_connections),
        false => Ok(Callers::default()),
    }
}

fn choose_home(builder: &AgentBuilder) -> Result<Home> {
    if builder.is_shared {
        require(nix::unistd::geteuid().is_root(), || {
            "a shared agent runs each job as its user, so it needs root; use sudo".into()
        })?;
        require(builder.settings.ray.is_none(), || {
            "a shared agent cannot use Ray, which would run everyone's work as its own user; remove `ray` from the settings".into()
        })?;
        return Home::for_sharing();
    }
    let home = builder.home.as_deref().map_or_else(Home::from_env, |path| Ok(Home::at(path)))?;
    require(!home.is_shared(), || {
        format!("{} is a shared agent's; start that with `headlet agent --shared`", home.path().display())
    })?;
    Ok(home)
}

fn run(
    builder: AgentBuilder,
    ended: watch::Receiver<Option<Result<()>>>,
    started: &mpsc::Sender<Result<Agent>>,
) -> Result<()> {
    let home = choose_home(&builder)?;
    home.create()?;
    let lock = home.lock()?;
    let (port, dashboard) = open_ports(&builder.settings, &home)?;
    let most_connections = builder.settings.max_connections.unwrap_or(limits::CONNECTIONS);
    // The server that lists groups may be down, and everyone's jobs must not wait for it.
    let (callers, without_admins) = match callers(&home, builder.settings.admin_group.as_deref(), most_connections) {
        Ok(callers) => (callers, None),
        Err(error) => (callers(&home, None, most_connections)?, Some(error)),
    };
    let reloads = Arc::clone(&builder.reloads);
    let mut prepared = Prepared::new(builder, home.clone())?;
    let identity = &mut prepared.configuration.identity;
    if let Some(error) = without_admins {
        let notice = format!("only root is an admin until `sudo headlet reload`: {error}");
        tracing::error!("{notice}");
        identity.notices.push(notice);
    }
    identity.api_url = port.as_ref().map(|port| port.url.clone());
    identity.dashboard_url = dashboard.as_ref().map(|port| format!("{}/?token={}", port.url, port.token.reveal()));
    let socket = home.listen().doing(format_args!("listen on {}", home.socket().display()))?;
    let listeners = Listeners {
        socket,
        database: prepared.database.files.clone(),
        port,
        most_connections,
        callers: callers.clone(),
    };
    let actors_runtime = Arc::new(runtime()?);
    let api_runtime = runtime()?;
    let lifecycle = Lifecycle {
        api_runtime: api_runtime.handle().clone(),
        shutdown_asked: Default::default(),
        actors_stopped: Default::default(),
        ended,
        reloads,
    };

    let system = System::with_tokio_rt(|| Arc::clone(&actors_runtime));
    let (agent, store_closed) = system.block_on(async {
        let (agent, store_closed) = prepared.start(lifecycle.clone());
        // Once this is answered, the view holds every job that was recovered.
        let _ = ask(&agent.parts.supervisor, Commit::all).await;
        watched::spawn("shutdown", shut_down_when_asked(agent.clone()));
        (agent, store_closed)
    });
    #[cfg(feature = "dashboard")]
    if let Some(port) = dashboard {
        use crate::services::dashboard::{Dashboard, serve_connection};
        let dashboard = Dashboard::new(agent.clone(), callers);
        let serving = port.serve(move |socket, access| serve_connection(socket, access, dashboard.clone()));
        agent.spawn_controller(async { serving.await.unwrap_or_else(|error| tracing::error!(%error)) });
    }
    let served = agent.clone();
    let serve = move || {
        // An agent that cannot be reached must not stay half alive, whether by error or by panic.
        let _stop = served.parts.lifecycle.shutdown_asked.clone().drop_guard();
        let result = api_runtime.block_on(api::serve(served, listeners));
        api_runtime.shutdown_background();
        result
    };
    let api_thread = std::thread::Builder::new().name("headlet-api".into()).spawn(serve).doing("start a thread")?;
    tracing::info!(home = %home.path().display(), capacity = %agent.parts.identity.capacity, "the agent is running");
    let _ = started.send(Ok(agent));

    let (actors, stop) = system.into_parts();
    let code = actors.block_on(stop).unwrap_or(watched::PANICKED);
    if code == 0 && home.is_held_by(&lock) && !home.is_shared() {
        // A socket that is left tells clients that the agent crashed. A shared one keeps them from starting their own.
        let _ = std::fs::remove_file(home.socket());
    }
    lifecycle.actors_stopped.cancel();
    drop(actors);
    if let Some(runtime) = Arc::into_inner(actors_runtime) {
        // Blocking work, on a hung mount say, must not keep the lock from the next agent.
        runtime.shutdown_background();
    }
    let _ = store_closed.recv();
    let served = api_thread.join().unwrap_or_else(|_| Err("it panicked").doing("serve the API"));
    tracing::info!("the agent has stopped");
    lock.release();
    if code == 0 {
        served
    } else {
        Err("an actor panicked; running jobs go on, and the next agent adopts them").doing("go on")
    }
}

async fn shut_down_when_asked(agent: Agent) {
    let parts = &agent.parts;
    parts.lifecycle.shutdown_asked.cancelled().await;
    let operations = ask(&parts.facade, Drain);
    let requests = ask(&parts.requests, |reply| RequestOrder::Drain { reply });
    let _ = timeout(REQUESTS_END_WITHIN, futures::future::join(operations, requests)).await;
    parts.supervisor.do_send(Upkeep::StopStarting);
    let _ = timeout(LAST_COMMIT_WITHIN, ask(&parts.supervisor, Commit::all)).await;
    System::current().stop();
}
