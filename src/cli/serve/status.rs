//! `headlet serve status` and `headlet pool status`.

use crate::cli::output::{self, CommandResult, Fields, elapsed, note, when};
use crate::cli::session::Session;
use crate::cli::table::TextTable;
use crate::{ServiceKind, ServiceStatus};

#[derive(clap::Args)]
pub struct Args {
    /// The service or pool [default: all]
    name: Option<String>,
    /// Print a JSON object, or an array of them
    #[arg(long)]
    json: bool,
}

pub async fn run(session: &Session, Args { name, json }: Args, kind: ServiceKind) -> CommandResult {
    if let Some(name) = name {
        let status = session.call(async |client| client.service(&name).await).await?;
        return if json { output::json(&status) } else { show(&status) };
    }
    let mut all = session.call(async |client| client.services().await).await?;
    all.retain(|status| status.kind == kind);
    if json {
        return output::json(&all);
    }
    if all.is_empty() {
        note(format_args!("there is no {kind}"));
        return Ok(0);
    }
    let mut table = TextTable::new(["NAME", "STATE", "READY", "VERSION", "ENDPOINT", "REASON"]);
    for status in &all {
        let ready = format!("{}/{}", status.ready, status.target);
        table.row([
            &status.name,
            &status.state,
            &ready,
            &status.version,
            &text(&status.endpoint),
            &text(&status.reason),
        ]);
    }
    table.print()
}

fn text(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

fn show(status: &ServiceStatus) -> CommandResult {
    let mut fields = Fields::default();
    let scaling = &status.scaling;
    let is_pool = status.kind == ServiceKind::Pool;
    fields.add(status.kind.as_str(), &status.name);
    fields.add("state", status.state);
    fields.maybe("reason", status.reason.as_ref());
    fields.maybe("endpoint", status.endpoint.as_ref());
    fields.add("version", status.version);
    fields.add("ready", format_args!("{} of {}, each with {}", status.ready, status.target, status.resources));
    fields.maybe("scales", (scaling.min < scaling.max).then(|| format!("from {} to {}", scaling.min, scaling.max)));
    fields.maybe("scaled", status.scaled_to.map(|count| format!("to {count}, which updates keep")));
    fields.add("created", when(status.created_at));
    fields.print()?;
    output::line("")?;
    let [id, place] = if is_pool { ["WORKER", "RUNS"] } else { ["REPLICA", "PORT"] };
    let mut table = TextTable::new([id, "VERSION", "STATE", "JOB", place, "AGE", "REASON"]);
    for replica in &status.replicas {
        let place = if is_pool { text(&replica.used_by) } else { text(&replica.port) };
        let age = text(&elapsed(Some(replica.launched_at), None));
        table.row([
            &replica.id,
            &replica.version,
            &replica.state,
            &text(&replica.job),
            &place,
            &age,
            &text(&replica.reason),
        ]);
    }
    table.print()
}
