//! Turns a spec into the exact programs and environments that a worker runs.

use std::ffi::OsStr;

use super::environment::Environment;
use super::gang::RayLink;
use super::ids::{AttemptId, JobRef, TaskId};
use super::job::Job;
use super::resources::GpuRequest;
use super::spec::{Command, JobSpec, Layout, Mount, TaskSpec};
use super::task::{Phase, Programs, Step, Task, Work};
use super::text::OsText;

const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";

/// Runs `$1` after `~/.bashrc`, which only an interactive bash reads to its end.
///
/// An interactive bash ignores TERM and chatters about job control, so it is silenced and the
/// script runs in a subshell, which does neither. A TERM that came while `.bashrc` was being read
/// ended only the outer shell, so the subshell checks for that before it starts.
/// It then restores what `.bashrc` may not change: the directory, and each `HEADLET_KEPT_` variable.
const WITH_BASHRC: &str = r#"bash -i -c '(
kill -0 $PPID 2>/dev/null || exit 143
for kept in ${!HEADLET_KEPT_@}; do export "${kept#HEADLET_KEPT_}=${!kept}"; unset $kept; done; unset kept
builtin cd -- "$PWD" && eval "set --; $1"
) 2>&1' bash "$1" 2>/dev/null; exit $?"#;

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
    steps.extend(task.setup.as_ref().map(|script| setting_up(shell(task, script))));
    steps.extend(task.run.as_ref().map(|command| match command {
        Command::Argv(argv) => running(argv.clone()),
        Command::Shell(script) => running(shell(task, script)),
    }));
    let cleanups = task.cleanup.iter().map(|script| running(bash(script.clone()))).collect();
    let mut programs = Programs { cwd: directory(spec, task), umask: spec.umask, steps, cleanups, report: None };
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
    Some(script(task.event_callback.clone()?, directory(spec, task), env))
}

/// Gives a step other GPUs than the scheduler chose, unless it is one that sees none.
pub fn reassign_gpus(step: &mut Step, gpus: &[String]) {
    for name in [VISIBLE_GPUS.into(), format!("HEADLET_KEPT_{VISIBLE_GPUS}")] {
        if step.phase == Phase::Run && step.env.get(&name).is_some() {
            step.env.set(name, gpus.join(","));
        }
    }
}

/// One bash script, as work for a request.
pub fn script(script: OsText, cwd: OsText, env: Environment) -> Work {
    Work::Programs(Programs::of_one(Step { phase: Phase::Run, argv: bash(script), env }, cwd))
}

/// Adds a copy of each variable that the task or headlet set, for [`WITH_BASHRC`] to restore.
fn kept_from_bashrc(task: &TaskSpec, env: &Environment) -> Environment {
    if !task.skypilot {
        return env.clone();
    }
    let names =
        task.env.iter().chain(task.secrets.iter()).map(|(name, _)| name).chain(["PWD", VISIBLE_GPUS].map(OsStr::new));
    env.overlaid(&names.filter_map(|name| Some((format!("HEADLET_KEPT_{}", name.display()), env.get(name)?))).collect())
}

fn directory(spec: &JobSpec, task: &TaskSpec) -> OsText {
    task.cwd.clone().or_else(|| spec.cwd.clone()).unwrap_or_else(|| "/".into())
}

fn bash(script: OsText) -> Vec<OsText> {
    vec!["bash".into(), "-c".into(), script]
}

fn shell(task: &TaskSpec, script: &OsText) -> Vec<OsText> {
    let preamble: &[u8] = if task.strict { b"set -euo pipefail; " } else { b"" };
    let script = OsText::from_bytes([preamble, script.as_bytes()].concat());
    if task.skypilot { [bash(WITH_BASHRC.into()), vec!["bash".into(), script]].concat() } else { bash(script) }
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
    // A job submitted from inside another must not inherit that one's place.
    let stale =
        |name: &OsStr| [VISIBLE_GPUS, "HEADLET_ARRAY_INDEX", "HEADLET_TASK_INDEX"].iter().any(|ours| name == *ours);
    spec.base_env.clone().unwrap_or_default().without(stale).overlaid(&top)
}

fn skypilot_variables(spec: &JobSpec, job: JobRef, nodes: u32, gpu_count: usize) -> Vec<(&'static str, String)> {
    let task_id = |index: usize| format!("headlet_{}-{index}", job.id);
    vec![
        ("PYTHONUNBUFFERED", "1".into()),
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
