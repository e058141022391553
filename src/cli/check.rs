//! `headlet check`.

use std::path::PathBuf;

use super::job_args::Variables;
use super::output::{self, CommandResult, Fields, note};
use crate::model::admission;
use crate::model::storage::{Storage, is_url};
use crate::model::text::counted;
use crate::model::time::brief;
use crate::{
    AutostopChange, JobSpec, Layout, Probe, ServiceKind, ServiceSpec, TaskFile, TaskFileOptions, TaskSpec, Workdir,
    snapshot,
};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet check task.yaml")]
pub struct Args {
    /// A SkyPilot task file
    file: PathBuf,
    #[command(flatten)]
    variables: Variables,
    /// Print the job as JSON, without the values of secrets
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Understood<'a> {
    #[serde(flatten)]
    job: &'a JobSpec,
    service: Option<serde_json::Value>,
}

pub fn run(Args { file, variables, json }: Args) -> CommandResult {
    let TaskFile { mut spec, service, notes } =
        TaskFile::read(&file, &TaskFileOptions { check_only: true, ..variables.task_file_options()? })?;
    admission::validate(&spec)?;
    for text in &notes {
        note(text);
    }
    for text in service.iter().filter_map(|service| service.validate().err()) {
        note(text);
    }
    crate::model::secrets::show_by_name(&mut spec);
    let spec = spec.each_task(hide_secrets);
    if json {
        return output::json(&Understood { job: &spec, service: service.as_ref().map(shown) });
    }
    let mut fields = Fields::default();
    fields.maybe("name", spec.name.as_ref());
    match spec.layout {
        Layout::Serial => fields.add("pipeline", format_args!("{} tasks, in order", spec.tasks.len())),
        Layout::Parallel => fields.add("pipeline", format_args!("{} tasks, side by side", spec.tasks.len())),
        _ => {}
    }
    if let Some(service) = &service {
        describe_service(service, &mut fields);
    }
    fields.maybe("priority", Some(spec.priority).filter(|&priority| priority != 0));
    fields.list("labels", spec.labels.iter().map(|(name, value)| format!("{name}={value}")));
    match &spec.autostop {
        Some(AutostopChange::Set(rule)) => fields.add(
            "autostop",
            format_args!("{} after {} idle (waits for {})", rule.event(), brief(rule.idle), rule.wait_for),
        ),
        Some(AutostopChange::Off) => fields.add("autostop", "off"),
        None => {}
    }
    for hook in &spec.hooks {
        fields.add("hook", hook.run.trim());
    }
    for (position, task) in spec.tasks.iter().enumerate() {
        if spec.layout.is_pipeline() {
            fields.add(&format!("task {position}"), task.name.as_deref().unwrap_or("-"));
        }
        describe(task, &mut fields);
    }
    fields.print()
}

fn hide_secrets(task: &mut TaskSpec) {
    task.secrets = task.secrets.blanked();
    if let Some(Workdir::Git { url, .. }) = &mut task.workdir
        && let Some(credentials) = snapshot::credentials(url)
    {
        *url = url.replacen(credentials, "", 1);
    }
}

/// The file was read with `check_only`, so no secret has been filled into the probe.
fn shown(ServiceSpec { kind, scaling, fixed_port, balancing, probe, .. }: &ServiceSpec) -> serde_json::Value {
    let probe =
        (*kind == ServiceKind::Service).then(|| Probe { patience: Some(probe.patience_or_default()), ..probe.clone() });
    serde_json::json!({"kind": kind, "scaling": scaling, "fixed_port": fixed_port, "balancing": balancing, "probe": probe})
}

fn describe_service(
    ServiceSpec { kind, scaling, probe, fixed_port, balancing, .. }: &ServiceSpec,
    fields: &mut Fields,
) {
    let noun = if *kind == ServiceKind::Pool { "worker" } else { "replica" };
    let least = if scaling.min < scaling.max { format!("{} to ", scaling.min) } else { String::new() };
    fields.add(kind.as_str(), format_args!("{least}{}", counted(scaling.max, noun)));
    if *kind == ServiceKind::Service {
        fields.add("port", fixed_port.map_or("its own, in HEADLET_PORT".into(), |port| port.to_string()));
        fields
            .add("probe", format_args!("every {}; ready within {}", brief(probe.interval), brief(probe.initial_delay)));
        fields.add("balancing", balancing);
    }
}

fn describe(task: &TaskSpec, fields: &mut Fields) {
    fields.add("reserves", &task.resources);
    fields.maybe("nodes", Some(task.nodes).filter(|&nodes| nodes > 1));
    for fallback in &task.fallbacks {
        fields.add("or else", fallback);
    }
    match &task.workdir {
        Some(Workdir::Path(path)) => fields.add("workdir", format_args!("a copy of {path}")),
        Some(Workdir::Git { url, reference }) => {
            fields.add("workdir", format_args!("a clone of {url} at {}", reference.as_deref().unwrap_or("HEAD")))
        }
        None => {}
    }
    for mount in &task.mounts {
        fields.add("mount", format_args!("{} at {}", mount.source, mount.destination));
    }
    for Storage { source, destination, mode, read_only, .. } in &task.storage {
        let source = match source.as_str() {
            "" => "a new folder".into(),
            url if is_url(url) => url.into(),
            name => format!("the folder {name}"),
        };
        fields.add(
            "storage",
            format_args!("{source} at {destination} ({mode}{})", if *read_only { ", read-only" } else { "" }),
        );
    }
    fields.maybe("image", task.image.as_ref());
    fields.list("envs", task.env.iter().map(|(name, _)| name.display()));
    fields.list("secrets", task.secrets.iter().map(|(name, _)| name.display()));
    fields.maybe("retries", Some(task.retry.retries).filter(|&retries| retries > 0));
    fields.list("recovers on", &task.retry.always_on);
    fields.maybe("auxiliary", task.auxiliary.map(|delay| format!("ended {} after the primary tasks", brief(delay))));
    let scripts = [
        ("setup", task.setup.as_ref().map(ToString::to_string)),
        ("run", task.run.as_ref().map(ToString::to_string)),
        ("callback", task.event_callback.as_ref().map(ToString::to_string)),
    ];
    for (name, script) in scripts {
        for (number, line) in script.unwrap_or_default().trim().lines().enumerate() {
            fields.add(if number == 0 { name } else { "" }, line);
        }
    }
}
