//! The messages that describe what is submitted.

use std::mem::take;

use super::convert::{Wire, message, values};
use super::proto;
use super::proto::job_spec::Layout as WireLayout;
use crate::model::autostop::{AutostopChange, AutostopRule, Hook};
use crate::model::caller::{Limit, ProcessSettings, TiedTo};
use crate::model::edit::{Dependencies, Edit};
use crate::model::error::{Error, Result, at_most};
use crate::model::ids::ProcessId;
use crate::model::input::{Input, Screen, Stdin, WindowSize};
use crate::model::limits;
use crate::model::rerun::Rerun;
use crate::model::resources::Resources;
use crate::model::spec::{JobSpec, Layout};
use crate::model::storage::Storage;
use crate::model::sweep::Axis;
use crate::model::task_spec::{Command, Mount, TaskSpec, Workdir};
use crate::serve::model::{Probe, Scaling, ServiceSpec};

message! {
    JobSpec as JobSpec = Self::default();
    name, tasks, cwd, base_env, umask, priority, after, after_any, idempotency_key, labels, autostop, hooks, pool, caller,
    preemptible, sweep, stdin, tied, tied_to, on_end, output;
    with encode_layout, decode_layout
}
message! {
    TaskSpec as TaskSpec = Self::default();
    name, setup, cleanup, event_callback, skypilot, strict, mounts, cwd, warn, log_limit, timeout_us: timeout,
    auxiliary_us: auxiliary, retries: retry.retries, retry_only_on: retry.only_on, retry_always_on: retry.always_on,
    retry_only_on_timeout: retry.only_on_timeout, start_within_us: start_within, storage, image;
    optional env, secrets, nodes, leftovers, grace_us: grace, retry_delay_us: retry.delay;
    with encode_choices, decode_choices
}
message!(Axis as Axis = Self::default(); names, values);
message!(Input as Input = Self::default(); data, is_last, size, number);
message!(Screen as Screen = Self::default(); drawing, log_offset);
message!(Edit as Edit = Self::default(); cpus, memory, gpus, timeout_us: timeout, max_running, dependencies);
message!(Dependencies as Dependencies = Self::default(); after, after_any);
message! {
    Rerun as RerunRequest = Self::default();
    failed_only, name, priority, retries, grace_us: grace, base_env, fresh_snapshot;
    optional secrets, edit, env;
    with without_job, ignore_job
}
message!(Mount as Mount = Self::new("", ""); source, destination);
message!(Storage as Storage = Self::default(); source, destination, read_only, tuning; optional mode);
message!(Resources as Resources = Self::default(); memory, gpus; optional cpus);
message!(ProcessSettings as ProcessSettings = Self::default(); niceness, limits, cores);
message! {
    TiedTo as TiedTo = Self { process: ProcessId { pid: 0, start_ticks: 0 }, scope: String::new() };
    pid: process.pid, start_ticks: process.start_ticks, scope
}
message!(Limit as Limit = Self { soft: 0, hard: 0 }; soft, hard);
message!(AutostopRule as AutostopRule = Self::default(); idle_us: idle, down, stop_command; optional wait_for);
message!(Hook as Hook = Self::new(""); run; optional timeout_us: timeout; with encode_events, decode_events);
message! {
    ServiceSpec as ServiceSpec = Self::default();
    fixed_port, listen, ends_scale;
    optional kind, replica, scaling, probe, balancing, drain_us: drain, start_wait_us: start_wait
}
message! {
    Scaling as Scaling = Self::default();
    min, spare, target_per_replica;
    optional upscale_delay_us: upscale_delay, downscale_delay_us: downscale_delay;
    with encode_max, decode_max
}
message! {
    Probe as Probe = Self::default();
    body, headers, patience_us: patience;
    optional path, initial_delay_us: initial_delay, timeout_us: timeout, interval_us: interval
}
values! {
    WindowSize as proto::WindowSize:
        |size| proto::WindowSize { rows: size.rows.into(), columns: size.columns.into() },
        |wire| Ok(Self { rows: wire.rows.try_into().unwrap_or(u16::MAX), columns: wire.columns.try_into().unwrap_or(u16::MAX) });
    Stdin as proto::Stdin:
        |stdin| proto::Stdin { terminal: if let Self::Terminal(size) = stdin { Some(size.encode()) } else { None } },
        |wire| Ok(Option::decode(wire.terminal)?.map_or(Self::Pipe, Self::Terminal));
    AutostopChange as proto::AutostopChange:
        |change| proto::AutostopChange { rule: if let Self::Set(rule) = change { Some(rule.encode()) } else { None } },
        |wire| Ok(Option::decode(wire.rule)?.map_or(Self::Off, Self::Set));
}

fn encode_layout(spec: &mut JobSpec) -> proto::JobSpec {
    let layout = match take(&mut spec.layout) {
        Layout::Single => None,
        Layout::Array(array) => Some(WireLayout::Array(array.encode())),
        Layout::Serial => Some(WireLayout::Serial(proto::Empty {})),
        Layout::Parallel => Some(WireLayout::Parallel(proto::Empty {})),
    };
    proto::JobSpec { layout, ..Default::default() }
}

fn decode_layout(wire: &mut proto::JobSpec, spec: &mut JobSpec) -> Result<()> {
    // Before they are converted, since a few bytes make a task.
    at_most("the number of tasks", wire.tasks.len(), limits::PIPELINE_TASKS)?;
    spec.layout = match wire.layout.take() {
        None => Layout::Single,
        Some(WireLayout::Array(array)) => Layout::Array(Wire::decode(array)?),
        Some(WireLayout::Serial(_)) => Layout::Serial,
        Some(WireLayout::Parallel(_)) => Layout::Parallel,
    };
    Ok(())
}

fn encode_choices(task: &mut TaskSpec) -> proto::TaskSpec {
    let mut wire = proto::TaskSpec { kill_mode: task.chosen_kill_mode().encode(), ..Default::default() };
    match task.run.take() {
        Some(Command::Shell(script)) => wire.shell = Some(script.encode()),
        Some(Command::Argv(argv)) => wire.argv = argv.encode(),
        None => {}
    }
    match task.workdir.take() {
        Some(Workdir::Path(path)) => wire.workdir = Some(path.encode()),
        Some(Workdir::Git { url, reference }) => {
            wire.workdir_git_url = Some(url);
            wire.workdir_git_ref = reference;
        }
        None => {}
    }
    wire.resources =
        [take(&mut task.resources)].into_iter().chain(take(&mut task.fallbacks)).map(Wire::encode).collect();
    wire
}

fn decode_choices(wire: &mut proto::TaskSpec, task: &mut TaskSpec) -> Result<()> {
    task.run = match (wire.shell.take(), take(&mut wire.argv)) {
        (script, argv) if argv.is_empty() => Option::decode(script)?.map(Command::Shell),
        (None, argv) => Some(Command::Argv(Wire::decode(argv)?)),
        (Some(_), _) => return Err(Error::invalid("a task has both `shell` and `argv`; give one")),
    };
    task.workdir = match (wire.workdir.take(), wire.workdir_git_url.take()) {
        (None, url) => url.map(|url| Workdir::Git { url, reference: wire.workdir_git_ref.take() }),
        (Some(path), None) => Some(Workdir::Path(Wire::decode(path)?)),
        (Some(_), Some(_)) => return Err(Error::invalid("a task has both `workdir` and `workdir_git_url`; give one")),
    };
    let mut choices = Vec::decode(take(&mut wire.resources))?.into_iter();
    task.resources = choices.next().unwrap_or_default();
    task.fallbacks = choices.collect();
    task.has_chosen_kill_mode = wire.kill_mode.is_some();
    task.kill_mode = Option::decode(wire.kill_mode.take())?.unwrap_or_default();
    Ok(())
}

fn encode_events(hook: &mut Hook) -> proto::Hook {
    proto::Hook { events: take(&mut hook.events).encode(), ..Default::default() }
}

/// An empty list means every event.
fn decode_events(wire: &mut proto::Hook, hook: &mut Hook) -> Result<()> {
    if !wire.events.is_empty() {
        hook.events = Wire::decode(take(&mut wire.events))?;
    }
    Ok(())
}

fn encode_max(scaling: &mut Scaling) -> proto::Scaling {
    proto::Scaling { max: Some(scaling.max), ..Default::default() }
}

fn decode_max(wire: &mut proto::Scaling, scaling: &mut Scaling) -> Result<()> {
    scaling.max = wire.max.unwrap_or(wire.min);
    Ok(())
}

/// The job is named beside how to run it again.
fn without_job(_: &mut Rerun) -> proto::RerunRequest {
    proto::RerunRequest::default()
}

fn ignore_job(_: &mut proto::RerunRequest, _: &mut Rerun) -> Result<()> {
    Ok(())
}
