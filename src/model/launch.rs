//! Turns a spec into the exact programs and environments that a worker runs.

use std::ffi::OsStr;

use super::environment::Environment;
use super::gang::RayLink;
use super::ids::{AttemptId, JobRef, TaskId};
use super::job::Job;
use super::resources::GpuRequest;
use super::shell;
use super::spec::{Command, JobSpec, Layout, Mount, TaskSpec};
use super::task::{Phase, Programs, Step, Task, Work};
use super::text::OsText;

const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";

const PORT: &str = "HEADLET_PORT";
/// torchrun takes its `--master-port` from here.
const TORCHRUN_PORT: &str = "PET_MASTER_PORT";
/// Each names a folder that often ends with the caller's shell or login.
const TEMPORARY_FOLDERS: [&str; 5] = ["TMPDIR", "TMP", "TEMP", "TEMPDIR", "XDG_RUNTIME_DIR"];

/// Copies `$1` to `$2`, merging directories. Ray's driver knows this step by its `$0`.
const PLACE_MOUNT: &str = include_str!("place_mount.sh");

/// Where the scheduler put an attempt.
#[derive(Debug, Clone, Copy, Default)]
pub struct Placement<'a> {
    pub gpus: &'a [String],
    /// The pool's worker that it runs on.
    pub host: Option<&'a Job>,
    pub snapshot: Option<&'a OsText>,
    pub ray: Option<&'a RayLink>,
}

/// The task for one attempt. `None` if the spec has no such member, or is a gang and has no Ray.
pub fn attempt(
    spec: &JobSpec,
    id: AttemptId,
    Placement { gpus, host, snapshot, ray }: Placement<'_>,
    log: OsText,
) -> Option<Task> {
    let task = spec.task_of(id.job.member)?;
    let hosted = host.map(|host| on_worker(task, host));
    let task = hosted.as_ref().unwrap_or(task);
    let gpu_count = task.resources.wanted_gpus().map_or(0, GpuRequest::devices);
    let setup_env = environment(spec, task, id, gpu_count);
    let mut visible = vec![(VISIBLE_GPUS, gpus.join(","))];
    if gpu_count > 0 && setup_env.get("CUDA_DEVICE_ORDER").is_none() {
        // NVML numbers GPUs by bus; CUDA would put the fastest first.
        visible.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
    }
    let run_env = setup_env.overlaid(&visible.into_iter().collect());

    let setting_up = |argv| Step { phase: Phase::Setup, argv, env: kept_from_bashrc(task, &setup_env) };
    let running = |argv| Step { phase: Phase::Run, argv, env: kept_from_bashrc(task, &run_env) };
    let place = |Mount { source, destination }: &Mount| {
        vec!["sh".into(), "-c".into(), PLACE_MOUNT.into(), "file_mounts".into(), source.clone(), destination.clone()]
    };
    let mut steps: Vec<Step> = task.mounts.iter().map(place).map(setting_up).collect();
    steps.extend(task.setup.as_ref().map(|script| setting_up(bash(task, script))));
    steps.extend(task.run.as_ref().map(|command| match command {
        Command::Argv(argv) => running(argv.clone()),
        Command::Shell(script) => running(bash(task, script)),
    }));
    let cleanups = task.cleanup.iter().map(|script| running(shell::plain(script))).collect();
    let needs_port = |name: &&str| gpu_count > 0 && task.nodes == 1 && run_env.get(name).is_none();
    let is_callers = |name: &&str| run_env.get(name).is_some() && task.env.get(name).is_none();
    let mut programs = Programs {
        cwd: directory(spec, task),
        umask: spec.umask,
        steps,
        cleanups,
        report: None,
        caller: spec.caller.clone(),
        port_variables: [PORT, TORCHRUN_PORT].into_iter().filter(needs_port).map(Into::into).collect(),
        folder_variables: TEMPORARY_FOLDERS.into_iter().filter(is_callers).map(Into::into).collect(),
    };
    match ray {
        _ if task.nodes > 1 => ray?.spread(task, &mut programs, kept_from_bashrc(task, &run_env), snapshot, &log),
        Some(ray) if gpu_count > 0 && spec.pool.is_none() => ray.claim(task, &mut programs, &log),
        _ => {}
    }
    Some(Task {
        id: TaskId::Job(id),
        work: Work::Programs(programs),
        log: Some(log),
        timeout: task.timeout,
        grace: task.grace,
        kill_mode: task.kill_mode,
        leftovers: task.leftovers,
        log_target: spec.steering.log.clone(),
        guest_mark: spec.steering.guest_mark.clone(),
        warn: task.warn,
        log_limit: task.log_limit,
    })
}

/// A pool that has a workdir has prepared it for its jobs, so they run there unless they bring their own.
fn on_worker(task: &TaskSpec, worker: &Job) -> TaskSpec {
    let mut task = task.clone();
    task.cwd = task.cwd.or_else(|| worker.snapshot.as_ref().map(|_| worker.cwd.clone()));
    let id = worker.name.as_deref().and_then(|name| name.rsplit('-').next());
    task.env.set("HEADLET_POOL", worker.service().unwrap_or_default());
    task.env.set("HEADLET_REPLICA_ID", id.unwrap_or_default());
    task
}

/// A task's `event_callback` for one change of state, if it has one.
pub fn callback(spec: &JobSpec, id: AttemptId, status: &str) -> Option<Work> {
    let task = spec.task_of(id.job.member)?;
    let event = [
        ("JOB_ID", id.job.id.to_string()),
        ("JOB_STATUS", status.into()),
        ("TASK_ID", id.job.member.unwrap_or(0).to_string()),
        ("TASK_NAME", task.name.clone().or_else(|| spec.name.clone()).unwrap_or_default()),
        ("CLUSTER_NAME", "headlet".into()),
        ("EVENT_TYPE", "Spot".into()),
    ];
    let env = environment(spec, task, id, 0).overlaid(&event.into_iter().collect());
    let step = Step { phase: Phase::Run, argv: shell::plain(task.event_callback.as_ref()?), env };
    let programs = Programs::of_one(step, directory(spec, task));
    Some(Work::Programs(Programs { umask: spec.umask, caller: spec.caller.clone(), ..programs }))
}

/// Gives a step other GPUs than the scheduler chose, unless it is one that sees none.
pub fn reassign_gpus(step: &mut Step, gpus: &[String]) {
    for name in [VISIBLE_GPUS.into(), format!("{}{VISIBLE_GPUS}", shell::KEPT_PREFIX)] {
        if step.phase == Phase::Run && step.env.get(&name).is_some() {
            step.env.set(name, gpus.join(","));
        }
    }
}

/// One bash script, as work for a request.
pub fn script(script: OsText, cwd: OsText, env: Environment) -> Work {
    Work::Programs(Programs::of_one(Step { phase: Phase::Run, argv: shell::plain(&script), env }, cwd))
}

/// `~/.bashrc` may change no variable that the task or headlet set.
fn kept_from_bashrc(task: &TaskSpec, env: &Environment) -> Environment {
    if !task.skypilot {
        return env.clone();
    }
    let names =
        task.env.iter().chain(task.secrets.iter()).map(|(name, _)| name).chain(["PWD", VISIBLE_GPUS].map(OsStr::new));
    shell::guarded_from_bashrc(env, names)
}

fn directory(spec: &JobSpec, task: &TaskSpec) -> OsText {
    task.cwd.clone().or_else(|| spec.cwd.clone()).unwrap_or_else(|| "/".into())
}

fn bash(task: &TaskSpec, script: &OsText) -> Vec<OsText> {
    let preamble: &[u8] = if task.strict { b"set -euo pipefail; " } else { b"" };
    let script = OsText::from_bytes([preamble, script.as_bytes()].concat());
    if task.skypilot { shell::after_bashrc(&script) } else { shell::plain(&script) }
}

fn environment(spec: &JobSpec, task: &TaskSpec, id: AttemptId, gpu_count: usize) -> Environment {
    let mut ours = vec![("HEADLET_JOB_ID", id.job.id.to_string()), ("HEADLET_ATTEMPT", id.number.to_string())];
    match (&spec.layout, id.job.member) {
        (Layout::Array(_), Some(index)) => ours.push(("HEADLET_ARRAY_INDEX", index.to_string())),
        (_, Some(position)) => ours.push(("HEADLET_TASK_INDEX", position.to_string())),
        (_, None) => {}
    }
    if task.skypilot || task.nodes > 1 {
        ours.extend(skypilot_variables(spec, id.job, task.nodes, gpu_count));
    }
    let directory = Environment::from_iter([("PWD", directory(spec, task).as_os_str())]);
    let top = directory.overlaid(&task.env).overlaid(&task.secrets).overlaid(&ours.into_iter().collect());
    inherited(&spec.base_env.clone().unwrap_or_default()).overlaid(&top)
}

/// The part of the caller's environment that a job starts from.
fn inherited(caller: &Environment) -> Environment {
    // A job submitted from inside another must not inherit that one's place, nor its ports.
    let mut stale = vec![VISIBLE_GPUS, "HEADLET_ARRAY_INDEX", "HEADLET_TASK_INDEX"];
    if caller.get("HEADLET_JOB_ID").is_some() {
        stale.extend([PORT, TORCHRUN_PORT]);
    }
    let mut kept = caller.without(|name| stale.iter().any(|stale| name == *stale));
    // Python holds back what it writes to a pipe, and loses it when it is ended.
    if kept.get("PYTHONUNBUFFERED").is_none() {
        kept.set("PYTHONUNBUFFERED", "1");
    }
    kept
}

fn skypilot_variables(spec: &JobSpec, job: JobRef, nodes: u32, gpu_count: usize) -> Vec<(&'static str, String)> {
    let task_id = |index: usize| format!("headlet_{}-{index}", job.id);
    vec![
        ("SKYPILOT_NODE_RANK", "0".into()),
        ("SKYPILOT_NODE_IPS", "127.0.0.1".into()),
        ("SKYPILOT_NUM_NODES", nodes.to_string()),
        ("SKYPILOT_NUM_GPUS_PER_NODE", gpu_count.to_string()),
        ("SKYPILOT_SETUP_NODE_RANK", "0".into()),
        ("SKYPILOT_SETUP_NODE_IPS", "127.0.0.1".into()),
        ("SKYPILOT_SETUP_NUM_GPUS_PER_NODE", gpu_count.to_string()),
        ("SKYPILOT_TASK_ID", task_id(job.member.unwrap_or(0) as usize)),
        ("SKYPILOT_TASK_IDS", (0..spec.tasks.len()).map(task_id).collect::<Vec<_>>().join("\n")),
        ("SKYPILOT_INTERNAL_JOB_ID", job.id.to_string()),
        ("SKYPILOT_MANAGED_JOB_ID", job.id.to_string()),
    ]
}
