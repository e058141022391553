//! `headlet requests`.

use super::output::{self, CommandResult, elapsed, note};
use super::session::Session;
use super::table::TextTable;
use crate::model::error::Error;
use crate::{Client, LogPart, LogQuery, Request, RequestId, RequestState};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, after_help = "Example:\n  headlet requests --all")]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// List the latest finished requests too
    #[arg(short, long)]
    all: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Call a handler of the program that embeds the agent, and print its value as JSON
    #[command(after_help = "Example:\n  headlet requests call resize '{\"width\": 64}'")]
    Call {
        /// The handler
        name: String,
        /// Its input, as JSON
        #[arg(default_value = "null")]
        input: String,
    },
    /// Print what a request's handler printed
    #[command(after_help = "Example:\n  headlet requests logs 5f3a9c2e1b7d4a60 --follow")]
    Logs {
        /// The request
        id: RequestId,
        /// Go on until the request is over
        #[arg(short, long)]
        follow: bool,
    },
    /// End a request, and wait until it is over
    #[command(after_help = "Example:\n  headlet requests cancel 5f3a9c2e1b7d4a60")]
    Cancel {
        /// The request
        id: RequestId,
    },
}

/// Requests end with their agent, so no call here is repeated on another.
pub async fn run(session: &Session, Args { action, all, json }: Args) -> CommandResult {
    let client = session.client().await?;
    match action {
        None => list(&client, all, json).await,
        Some(Action::Call { name, input }) => {
            let input: serde_json::Value =
                input.parse().map_err(|error| Error::invalid(format_args!("the input is not JSON: {error}")))?;
            output::line(client.request::<serde_json::Value>(&name, &input).await?.await?)
        }
        Some(Action::Logs { id, follow }) => {
            let mut log = client.request_log(id, LogQuery { follow, ..LogQuery::default() });
            while let Some(LogPart::Bytes { data, .. }) = log.next().await.transpose()? {
                super::user_terminal::show_log(&data)?;
            }
            Ok(0)
        }
        Some(Action::Cancel { id }) => {
            let request = client.cancel_request(id).await?;
            if request.state != RequestState::Cancelled {
                note(format_args!("request {id} had already ended: {}", request.state));
            }
            Ok(0)
        }
    }
}

async fn list(client: &Client, all: bool, json: bool) -> CommandResult {
    let mut requests = client.requests().await?;
    requests.retain(|request| all || !request.state.is_final());
    if json {
        return output::json(&requests);
    }
    let mut table = TextTable::new(["ID", "NAME", "LANE", "STATE", "TIME", "DETAIL"]);
    for Request { id, name, subject, lane, state, failure, started_at, ended_at, .. } in requests {
        let detail = failure.map(|failure| failure.to_string()).or(subject).unwrap_or_default();
        table.row([&id, &name, &lane, &state, &elapsed(started_at, ended_at).unwrap_or_default(), &detail]);
    }
    table.print()
}
