//! `headlet storage`. The folders are the caller's own, so this process reads and deletes them itself.

use std::path::PathBuf;

use super::output::{self, CommandResult, note, when};
use super::session::Session;
use super::table::TextTable;
use crate::model::error::{Doing, Error, Result, require};
use crate::model::units::format_size;
use crate::mounts::folders;

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "Examples:\n  headlet storage\n  headlet storage delete checkpoints"
)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    listing: Listing,
}

#[derive(clap::Args)]
struct Listing {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the folders, with their sizes
    #[command(alias = "ls", after_help = "Example:\n  headlet storage list --json")]
    List(Listing),
    /// Delete folders, with all that is in them
    #[command(alias = "rm", after_help = "Example:\n  headlet storage delete checkpoints")]
    Delete {
        /// As listed
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

pub async fn run(session: &Session, Args { action, listing }: Args) -> CommandResult {
    let root = root(session).await?;
    let json = match action.unwrap_or(Action::List(listing)) {
        Action::List(Listing { json }) => json,
        Action::Delete { mut names } => {
            names.sort();
            names.dedup();
            // A wrong name deletes nothing.
            let taken = names.iter().map(|name| folders::take(&root, name)).collect::<Result<Vec<_>>>()?;
            for (path, _lock) in taken {
                crate::snapshot::remove(&path).doing(format_args!("delete {}", path.display()))?;
                note(format_args!("deleted {}", path.display()));
            }
            return Ok(0);
        }
    };
    let folders = folders::list(&root)?;
    if json {
        return output::json(&folders);
    }
    if folders.is_empty() {
        note(format_args!(
            "there is no storage in {} yet; a task file's `volumes` or `file_mounts` makes some",
            root.display()
        ));
        return Ok(0);
    }
    let mut table = TextTable::new(["NAME", "SIZE", "CHANGED", "STATE", "PATH"]);
    for folder in &folders {
        let state = if folder.in_use {
            "in use"
        } else if folder.unsent {
            "not uploaded"
        } else {
            "-"
        };
        table.row([&folder.name, &format_size(folder.bytes), &when(folder.changed_at), &state, &folder.path]);
    }
    table.print()
}

async fn root(session: &Session) -> Result<PathBuf> {
    let info = session.call(async |client| client.info_without_gpu_use().await).await?;
    let root = info.storage.ok_or_else(|| Error::invalid(crate::client::TOO_OLD))?;
    require(session.remote.is_none(), || format!("the storage is in {root} on the agent's machine; run this there"))?;
    Ok(root.as_path().into())
}
