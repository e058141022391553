//! `headlet serve` and `headlet pool`.

mod deploy;
mod logs;
mod status;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Subcommand;

use super::output::{CommandResult, note};
use super::session::Session;
use crate::{Error, ServiceKind, UpdateMode};

#[derive(Subcommand)]
pub enum Serve {
    /// Start a service, wait until it is ready, and print its endpoint
    #[command(after_help = "Example:\n  headlet serve up service.yaml --name llm")]
    Up {
        /// A SkyPilot task file with `service`
        file: PathBuf,
        /// What to call it [default: the name in the file]
        #[arg(short, long)]
        name: Option<String>,
        /// Where the load balancer listens: a port of loopback, or an address such as 0.0.0.0:8000
        #[arg(long, value_name = "ADDR", alias = "port", value_parser = crate::runtime::settings::socket_address)]
        listen: Option<SocketAddr>,
        #[command(flatten)]
        options: deploy::Options,
    },
    /// Move a service to a new version without losing a request
    #[command(after_help = "Example:\n  headlet serve update llm service.yaml --mode blue_green")]
    Update {
        /// The service
        name: String,
        /// Its new task file
        file: PathBuf,
        /// One replica at a time, or all at once when the new ones are ready
        #[arg(long, value_name = "rolling|blue_green", default_value = "rolling")]
        #[arg(value_parser = |mode: &str| mode.replace('-', "_").parse::<UpdateMode>())]
        mode: UpdateMode,
        #[command(flatten)]
        options: deploy::Options,
    },
    /// Change the number of replicas, and restart none
    #[command(after_help = "Examples:\n  headlet serve scale llm 4\n  headlet serve scale llm --reset")]
    Scale(deploy::Size),
    /// List the services, or show one with its replicas
    #[command(after_help = "Example:\n  headlet serve status llm --json")]
    Status(status::Args),
    /// Print the replicas' output
    #[command(after_help = "Example:\n  headlet serve logs llm --follow --tail 20")]
    Logs(logs::Args),
    /// End a service with all its processes, or end one replica
    #[command(after_help = "Examples:\n  headlet serve down llm\n  headlet serve down llm --replica 2")]
    Down(Target),
}

#[derive(Subcommand)]
pub enum Pool {
    /// Start a pool or update it, and wait until its workers are ready
    #[command(alias = "up", after_help = "Example:\n  headlet pool apply pool.yaml --name gpus")]
    Apply {
        /// A SkyPilot task file with `pool`
        file: PathBuf,
        /// What to call it [default: the name in the file]
        #[arg(short, long, alias = "pool", short_alias = 'p')]
        name: Option<String>,
        #[command(flatten)]
        options: deploy::Options,
    },
    /// Change the number of workers, and restart none
    #[command(after_help = "Example:\n  headlet pool scale gpus 4")]
    Scale(deploy::Size),
    /// List the pools, or show one with its workers
    #[command(after_help = "Example:\n  headlet pool status gpus --json")]
    Status(status::Args),
    /// Print the output of the workers' setup
    #[command(after_help = "Example:\n  headlet pool logs gpus --tail 20")]
    Logs(logs::Args),
    /// End a pool with all its processes, or end one worker
    #[command(after_help = "Examples:\n  headlet pool down gpus --cancel\n  headlet pool down gpus --replica 2")]
    Down {
        #[command(flatten)]
        target: Target,
        /// Cancel its unfinished jobs
        #[arg(long, conflicts_with = "replica")]
        cancel: bool,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// Its name
    name: String,
    /// End only this replica or worker; another takes its place
    #[arg(long, value_name = "ID", aliases = ["replica-id", "worker"])]
    replica: Option<u32>,
}

pub async fn serve(session: &Session, command: Serve) -> CommandResult {
    match command {
        Serve::Up { file, name, listen, options } => deploy::up(session, &file, name, listen, options).await,
        Serve::Update { name, file, mode, options } => deploy::update(session, &file, &name, mode, options).await,
        Serve::Scale(size) => deploy::scale(session, size).await,
        Serve::Status(args) => status::run(session, args, ServiceKind::Service).await,
        Serve::Logs(args) => logs::run(session, args).await,
        Serve::Down(target) => down(session, target, false).await,
    }
}

pub async fn pool(session: &Session, command: Pool) -> CommandResult {
    match command {
        Pool::Apply { file, name, options } => deploy::apply(session, &file, name, options).await,
        Pool::Scale(size) => deploy::scale(session, size).await,
        Pool::Status(args) => status::run(session, args, ServiceKind::Pool).await,
        Pool::Logs(args) => logs::run(session, args).await,
        Pool::Down { target, cancel } => down(session, target, cancel).await,
    }
}

async fn down(session: &Session, Target { name, replica }: Target, cancel_jobs: bool) -> CommandResult {
    if let Some(replica) = replica {
        session.call(async |client| client.end_replica(&name, replica).await).await?;
        note(format_args!("replica {replica} of {name} ends once it has finished what it is doing"));
        return Ok(0);
    }
    session.call(async |client| client.service(&name).await).await?;
    match session.call(async |client| client.take_down(&name, cancel_jobs).await).await {
        // The agent was restarted meanwhile, and has finished the work.
        Ok(()) | Err(Error::UnknownService { .. }) => Ok(0),
        Err(error) => Err(error.into()),
    }
}
