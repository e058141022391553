//! `headlet info`.

use super::autostop;
use super::output::{self, CommandResult, Fields, when};
use super::session::Session;
use crate::model::text::counted;
use crate::model::time::brief;
use crate::model::units::format_size;
use crate::{Containment, LaneStatus};
use crate::{DiskUse, Info};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet info --json")]
pub struct Args {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct WithDisk<'a> {
    #[serde(flatten)]
    info: &'a Info,
    disk: DiskUse,
}

pub async fn run(session: &Session, Args { json }: Args) -> CommandResult {
    let client = session.running().await?;
    let info = client.info().await?;
    let disk = if info.api_level > 0 { client.disk_use().await? } else { DiskUse::default() };
    if json {
        return output::json(&WithDisk { info: &info, disk });
    }
    let mut fields = Fields::default();
    let load = &info.load;
    fields.add("pid", info.pid);
    fields.add("version", &info.version);
    fields.add("home", &info.home);
    fields.maybe(
        "shared",
        info.caller
            .as_ref()
            .map(|user| format!("you are {}{}", user.name, if user.is_admin { ", an admin" } else { "" })),
    );
    let parts = [(disk.logs, "logs"), (disk.snapshots, "snapshots")];
    fields
        .list("disk", parts.into_iter().filter_map(|(bytes, what)| Some(format!("{} of {what}", format_size(bytes?)))));
    fields.add("started", when(info.started_at));
    fields.add(
        "containment",
        if info.containment == Containment::Cgroup { "subreaper and cgroup" } else { "subreaper, without cgroups" },
    );
    fields.maybe("enforcement", Some(info.enforcement).filter(|&how| how != crate::Enforcement::Off));
    fields.add("capacity", &info.capacity);
    fields.list("gpus", info.capacity.gpus.iter().map(|gpu| &gpu.id));
    for gpu in &info.gpu_use {
        fields.add(&format!("gpu {}", gpu.id), gpu.described());
    }
    fields.add(
        "free",
        format_args!(
            "{}, {}, {}",
            counted(load.free_cpus, "CPU"),
            format_size(load.free_memory),
            counted(load.free_gpus, "GPU")
        ),
    );
    fields.add(
        "jobs",
        format_args!(
            "{} unfinished, {} running{}",
            load.unfinished,
            load.running,
            if load.paused { "; paused" } else { "" }
        ),
    );
    fields.maybe("pauses at", load.pause_at.map(output::planned_pause));
    fields.maybe("storage", load.storage_problem.as_ref());
    for LaneStatus { lane, size, using } in &info.executor.lanes {
        let using = format!("{} idle, {} busy, {} waiting", using.idle, using.busy + using.bursting, using.waiting);
        fields.add(
            &format!("{lane} lane"),
            format_args!("{using} (of {} guaranteed, {} burst)", size.guaranteed, size.burst),
        );
    }
    fields.maybe("ray", info.ray.as_ref().map(|ray| format!("{}, through {}", ray.address, ray.python)));
    fields.maybe("api_url", info.api_url.as_ref());
    fields.maybe("dashboard_url", info.dashboard_url.as_ref());
    fields.list("notices", &info.notices);
    fields.add("autostop", autostop::summary(&info.autostop));
    for event in &info.events {
        let last = match (event.last_run_at, &event.last_error) {
            (None, _) => "not run yet".into(),
            (Some(at), None) => format!("ok at {}", when(at)),
            (Some(at), Some(error)) => format!("failed at {}: {error}", when(at)),
        };
        fields.add(
            "event",
            format_args!(
                "{}, every {}: {}{last}",
                event.name,
                brief(event.interval),
                if event.running { "running; " } else { "" }
            ),
        );
    }
    fields.print()
}
