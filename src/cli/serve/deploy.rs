//! Starting, updating or scaling a service, and following it until it has settled.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;

use crate::cli::job_args::{Reservation, Variables, log_limit, wrong_command};
use crate::cli::output::{self, CommandResult, note};
use crate::cli::session::Session;
use crate::model::error::{Error, Result};
use crate::model::time::parse_duration;
use crate::serve::model::STILL_STARTING;
use crate::{LogQuery, ReplicaState, ServiceKind, ServiceSpec, ServiceStatus, TaskFile, UpdateMode};

const LINES_OF_A_FAILURE: u64 = 15;
/// Every server fails its first probes, so they are news only after this long.
const SLOW_START: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(mut_arg("nodes", |nodes| nodes.hide(true)))]
pub struct Options {
    /// Keep exactly this many replicas, whatever the file or an earlier `scale` says
    #[arg(long, value_name = "N", alias = "workers")]
    replicas: Option<u32>,
    /// The time between TERM and KILL for a replica [default: 30s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// Keep only the newest part of each replica's log [default: 100MB]
    #[arg(long, value_name = "SIZE", value_parser = log_limit)]
    log_limit: Option<u64>,
    /// Return at once, without waiting for the replicas
    #[arg(long, alias = "detach")]
    no_wait: bool,
    #[command(flatten)]
    variables: Variables,
    #[command(flatten)]
    reservation: Reservation,
}

#[derive(clap::Args)]
pub struct Size {
    /// Its name
    name: String,
    /// How many to keep, through later updates too
    #[arg(value_name = "N", required_unless_present = "reset")]
    count: Option<u32>,
    /// Go back to the number, or the policy, of its task file
    #[arg(long, conflicts_with = "count")]
    reset: bool,
    /// Return at once, without waiting for that many to be ready
    #[arg(long)]
    no_wait: bool,
}

impl Options {
    fn read(&self, file: &Path, kind: ServiceKind) -> Result<ServiceSpec> {
        let options = self.variables.task_file_options()?;
        let TaskFile { service, notes, .. } = TaskFile::read(file, &options)?;
        for text in &notes {
            note(text);
        }
        let example = if kind == ServiceKind::Pool { "workers: 2" } else { "readiness_probe: /health" };
        let lacking = || {
            Error::invalid(format_args!(
                "{} has no `{kind}` field; add one, such as `{kind}: {{{example}}}`",
                file.display()
            ))
        };
        let mut spec = self.replicas.into_iter().fold(service.ok_or_else(lacking)?, ServiceSpec::replicas);
        if spec.kind != kind {
            return Err(wrong_command(file, spec.kind));
        }
        spec.ends_scale = self.replicas.is_some();
        spec.replica = self
            .reservation
            .apply(spec.replica)
            .cwd(options.base_dir)
            .idempotency_key(uuid::Uuid::now_v7().to_string());
        spec.replica = self.grace.into_iter().fold(spec.replica, crate::JobSpec::grace);
        spec.replica = spec.replica.each_task(|task| task.log_limit = self.log_limit);
        Ok(spec)
    }
}

fn chosen_name(name: Option<String>, spec: &ServiceSpec) -> Result<String> {
    name.or_else(|| spec.replica.name.clone()).ok_or_else(|| Error::invalid("it needs a name; give one with --name"))
}

pub async fn up(
    session: &Session,
    file: &Path,
    name: Option<String>,
    listen: Option<SocketAddr>,
    options: Options,
) -> CommandResult {
    let spec = ServiceSpec { listen, ..options.read(file, ServiceKind::Service)? };
    deploy(session, &chosen_name(name, &spec)?, spec, None, &options).await
}

pub async fn update(session: &Session, file: &Path, name: &str, mode: UpdateMode, options: Options) -> CommandResult {
    deploy(session, name, options.read(file, ServiceKind::Service)?, Some(mode), &options).await
}

pub async fn apply(session: &Session, file: &Path, name: Option<String>, options: Options) -> CommandResult {
    let spec = options.read(file, ServiceKind::Pool)?;
    let name = chosen_name(name, &spec)?;
    let exists = session.call(async |client| client.services().await).await?.iter().any(|known| known.name == name);
    deploy(session, &name, spec, exists.then_some(UpdateMode::Rolling), &options).await
}

async fn deploy(
    session: &Session,
    name: &str,
    mut spec: ServiceSpec,
    mode: Option<UpdateMode>,
    options: &Options,
) -> CommandResult {
    spec.replica.umask = Some(session.umask);
    let begin = async |client: crate::Client| match mode {
        Some(mode) => client.update_service(name, spec.clone(), mode).await,
        None => client.serve(name, spec.clone()).await,
    };
    let status = session.call(begin).await?;
    if let Some(count) = status.scaled_to {
        let command = if status.kind == ServiceKind::Pool { "pool" } else { "serve" };
        note(format_args!("{name} stays scaled to {count}; `headlet {command} scale {name} --reset` goes by the file"));
    }
    conclude(session, status, options.no_wait).await
}

pub async fn scale(session: &Session, Size { name, count, no_wait, .. }: Size) -> CommandResult {
    let status = session.call(async |client| client.scale_service(&name, count).await).await?;
    conclude(session, status, no_wait).await
}

async fn conclude(session: &Session, mut status: ServiceStatus, no_wait: bool) -> CommandResult {
    let version = status.version;
    if !no_wait {
        status = follow(session, status).await?;
    }
    if status.given_up || status.version != version {
        return fail(session, &status, version).await;
    }
    status.endpoint.map_or(Ok(0), output::line)
}

/// Says what happens to each replica, until the version has settled or has been given up.
async fn follow(session: &Session, begun: ServiceStatus) -> Result<ServiceStatus> {
    let noun = if begun.kind == ServiceKind::Pool { "worker" } else { "replica" };
    let earlier = begun
        .replicas
        .iter()
        .filter(|replica| replica.version != begun.version || replica.state != ReplicaState::Pending);
    let (mut shown, mut said): (HashMap<_, _>, _) = (earlier.map(|one| (one.id, (one.state, false))).collect(), None);
    let watch = async |client: crate::Client| {
        let mut changes = pin!(client.watch_service(&begun.name));
        let mut starting: Vec<(u32, String)> = Vec::new();
        let mut slow = HashSet::new();
        loop {
            let Ok(change) = tokio::time::timeout(SLOW_START, changes.try_next()).await else {
                for (id, why) in starting.drain(..).filter(|(id, _)| slow.insert(*id)) {
                    note(format_args!("{noun} {id} is {STILL_STARTING}{}", why.trim_start_matches(STILL_STARTING)));
                    note(format_args!("`headlet serve logs {} --replica {id}` has its output", begun.name));
                }
                continue;
            };
            let status = change?.ok_or_else(|| Error::invalid(format_args!("{} was taken down", begun.name)))?;
            let unready = status.replicas.iter().filter(|replica| replica.state == ReplicaState::Starting);
            starting = unready.filter_map(|replica| Some((replica.id, replica.reason.clone()?))).collect();
            let is_over = status.given_up || status.version != begun.version;
            if !is_over && status.reason != said {
                said.clone_from(&status.reason);
                if let Some(text) = &said {
                    note(text);
                }
            }
            for replica in &status.replicas {
                let reason = replica
                    .reason
                    .as_ref()
                    .filter(|_| ![ReplicaState::Starting, ReplicaState::Stopping].contains(&replica.state));
                let is_news =
                    shown.insert(replica.id, (replica.state, reason.is_some())).is_none_or(|(state, explained)| {
                        state != replica.state || (state == ReplicaState::Pending && !explained && reason.is_some())
                    });
                if is_news && (replica.state != ReplicaState::Pending || reason.is_some()) {
                    let reason = reason.map_or(String::new(), |reason| format!(": {reason}"));
                    note(format_args!(
                        "{noun} {} (version {}): {}{reason}",
                        replica.id, replica.version, replica.state
                    ));
                }
            }
            if is_over || status.settled {
                return Ok(status);
            }
        }
    };
    session.wait(watch).await
}

async fn fail(session: &Session, status: &ServiceStatus, version: u32) -> CommandResult {
    if status.version > version {
        return Err(
            Error::invalid(format_args!("another update, to version {}, has taken over", status.version)).into()
        );
    }
    let last =
        status.replicas.iter().rev().filter(|replica| replica.version == version).find_map(|replica| replica.job);
    if let Some(job) = last {
        let tail = LogQuery { tail: Some(LINES_OF_A_FAILURE), ..LogQuery::default() };
        let log = session.call(async |client| client.log(job, tail).collect_bytes().await).await?;
        for line in String::from_utf8_lossy(&log).lines() {
            note(format_args!("| {line}"));
        }
    }
    Err(Error::invalid(status.reason.as_deref().unwrap_or("it failed")).into())
}
