//! `headlet serve` and `headlet pool`.

mod deploy;
mod logs;
mod status;

use std::path::PathBuf;

use clap::Subcommand;

use super::output::{Outcome, note};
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
    #[command(flatten)]
    Either(Either),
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
    #[command(flatten)]
    Either(Either),
}

#[derive(Subcommand)]
pub enum Either {
    /// List them, or show one with its replicas
    Status(status::Args),
    /// Print the replicas' output
    Logs(logs::Args),
    /// End one with all its processes, or end one replica
    #[command(after_help = "Examples:\n  headlet serve down llm\n  headlet serve down llm --replica 2")]
    Down {
        /// The service or pool
        name: String,
        /// End only this replica; another takes its place
        #[arg(long, value_name = "ID", aliases = ["replica-id", "worker"])]
        replica: Option<u32>,
        /// Cancel a pool's unfinished jobs
        #[arg(long, conflicts_with = "replica")]
        cancel: bool,
    },
}

pub async fn serve(session: &Session, command: Serve) -> Outcome {
    match command {
        Serve::Up { file, name, options } => deploy::up(session, &file, name, options).await,
        Serve::Update { name, file, mode, options } => deploy::update(session, &file, &name, mode, options).await,
        Serve::Either(command) => either(session, command, ServiceKind::Service).await,
    }
}

pub async fn pool(session: &Session, command: Pool) -> Outcome {
    match command {
        Pool::Apply { file, name, options } => deploy::apply(session, &file, name, options).await,
        Pool::Either(command) => either(session, command, ServiceKind::Pool).await,
    }
}

async fn either(session: &Session, command: Either, kind: ServiceKind) -> Outcome {
    match command {
        Either::Status(args) => return status::run(session, args, kind).await,
        Either::Logs(args) => return logs::run(session, args).await,
        Either::Down { name, replica: Some(replica), .. } => {
            session.call(async |client| client.end_replica(&name, replica).await).await?;
            note(format_args!("replica {replica} of {name} ends once it has finished what it is doing"));
        }
        Either::Down { name, replica: None, cancel } => {
            session.call(async |client| client.service(&name).await).await?;
            match session.call(async |client| client.take_down(&name, cancel).await).await {
                // The agent was restarted meanwhile, and has finished the work.
                Err(Error::UnknownService { .. }) => {}
                taken_down => taken_down?,
            }
        }
    }
    Ok(0)
}
