//! Turns a spec into the exact programs and environments that a worker runs.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::enforcement::Reserved;
use super::environment::Environment;
use super::error::{Error, Result};
use super::gpu_choice::variables::{self, GPU_LISTS, GPU_ORDER};
use super::ids::{AttemptId, JobRef, TaskId};
use super::job::Job;
use super::redirects;
use super::resources::{Gpu, GpuRequest};
use super::rewriting::{ASSIGNED_GPUS, Launching, StepRewriter};
use super::shell;
use super::site::{ClusterLaunch, ClusterScheduler};
use super::spec::{JobSpec, Layout};
use super::sweep::{self, Values};
use super::task::{Phase, Programs, Step, Task, Work};
use super::task_spec::{Command, Leftovers, Mount, TaskSpec, WorkerOptions};
use super::text::OsText;

const THREADS: &str = "OMP_NUM_THREADS";
const PORT: &str = "HEADLET_PORT";
/// torchrun takes its `--master-port` from here.
const TORCHRUN_PORT: &str = "PET_MASTER_PORT";
/// What headlet may set in a step, beside the variables of [`Launching::own_env`].
pub const RUNTIME_VARIABLES: [&str; 5] = [GPU_ORDER, THREADS, PORT, TORCHRUN_PORT, "PYTHONUNBUFFERED"];
/// Each names a folder that often ends with the caller's shell or login.
const TEMPORARY_FOLDERS: [&str; 5] = ["TMPDIR", "TMP", "TEMP", "TEMPDIR", "XDG_RUNTIME_DIR"];

/// Where the scheduler put an attempt.
#[derive(Debug, Clone, Copy, Default)]
pub struct Placement<'a> {
    pub gpus: &'a [String],
    /// All that the machine has.
    pub machines_gpus: &'a [Gpu],
    /// The pool's worker that it runs on.
    pub host: Option<&'a Job>,
    pub snapshot: Option<&'a OsText>,
    /// Those of a sweep's element.
    pub values: Option<&'a Values>,
    pub host_variables: Option<&'a Environment>,
    pub pool_variables: Option<&'a PoolVariables>,
    /// Its record, if edits have made its resources and its time limit differ from the spec's.
    pub edited: Option<&'a Job>,
    /// The most of its log that its user's cap lets it keep.
    pub most_log: Option<u64>,
}

impl Placement<'_> {
    fn claims(&self) -> Vec<String> {
        self.machines_gpus
            .iter()
            .filter(|gpu| !gpu.is_declared && self.gpus.contains(&gpu.id))
            .filter_map(|gpu| gpu.uuid.clone())
            .collect()
    }
}

/// What a pool gives to its jobs. They get it as they start, so that an update reaches those that wait.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PoolVariables {
    env: Environment,
    #[serde(skip)]
    secrets: Environment,
    /// Without those that went into its storage.
    #[serde(skip)]
    mounts: Vec<Mount>,
}

impl PoolVariables {
    pub(crate) fn of(host: &TaskSpec) -> Self {
        let mounts = host.mounts.iter().filter(|mount| !host.has_storage_around(mount)).cloned().collect();
        Self { env: host.env.clone(), secrets: host.secrets.clone(), mounts }
    }
}

/// Further variables for a task that has this many GPUs.
pub type ExtraVariables = fn(&JobSpec, &TaskSpec, JobRef, usize) -> Vec<(&'static str, String)>;

/// What features add to a launch.
#[derive(Debug, Clone)]
pub struct LaunchExtensions {
    pub cluster: Arc<dyn ClusterScheduler>,
    pub variables: ExtraVariables,
    /// In order, for a task that [has files of its own](TaskSpec::has_own_files).
    pub rewriters: Vec<Arc<dyn StepRewriter>>,
    /// Whether reservations are limits.
    pub enforces: bool,
}

/// The task for one attempt.
pub fn attempt(
    spec: &JobSpec,
    id: AttemptId,
    placement: Placement<'_>,
    log: OsText,
    extensions: &LaunchExtensions,
) -> Result<Task> {
    let task = spec.task_of(id.job.member).ok_or(Error::UnknownJob { job: id.job })?;
    let snapshot = placement.snapshot;
    let values = placement.values.cloned().unwrap_or_default();
    let task = &*with_values(placed(task, placement), spec, &values);
    let gpu_count = task.resources.wanted_gpus().map_or(0, GpuRequest::devices);
    let own_env = own_environment(spec, task, id, gpu_count, extensions);
    let setup_env = base_environment(spec, task, extensions).overlaid(&own_env);
    let visible = variables::list_of(placement.gpus, placement.machines_gpus);
    // Only the nodes that it runs on know whose cards they have.
    let mut run_env =
        variables::confined(&setup_env, &visible, if task.nodes == 1 { placement.machines_gpus } else { &[] });
    if gpu_count > 0 {
        // The indexes are NVML's, which go by bus. In any other order they would name other cards.
        run_env.set(GPU_ORDER, "PCI_BUS_ID");
    }

    let setting_up = |argv| Step { phase: Phase::Setup, argv, env: kept_from_bashrc(task, &setup_env) };
    let running = |argv| Step { phase: Phase::Run, argv, env: kept_from_bashrc(task, &run_env) };
    let mut steps = Vec::from_iter(task.setup.as_ref().map(|script| setting_up(bash(task, script))));
    steps.extend(task.run.as_ref().map(|command| match command {
        Command::Argv(argv) => running(argv.clone()),
        // The worker cannot wait for processes that are elsewhere.
        Command::Shell(script) if task.leftovers == Leftovers::Auto && (task.nodes > 1 || task.image.is_some()) => {
            running(bash(task, &shell::waiting_for_its_work(script)))
        }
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
        closing: None,
        report: None,
        account: spec.owner.clone(),
        caller: spec.caller.clone(),
        tied_to: spec.tied_to.clone().filter(|_| spec.tied).map(Box::new),
        port_variables: [PORT, TORCHRUN_PORT].into_iter().filter(needs_port).map(Into::into).collect(),
        folder_variables: TEMPORARY_FOLDERS.into_iter().filter(is_callers).map(Into::into).collect(),
    };
    let mut added_env = Environment::default();
    if task.has_own_files() {
        let (env, programs) = (&setup_env, &mut programs);
        let mut launching = Launching { spec, task, id, snapshot, own_env, env, programs, added_env };
        if gpu_count > 0 {
            launching.added_env.set(ASSIGNED_GPUS, &visible);
        }
        for rewriter in &extensions.rewriters {
            rewriter.rewrite(&mut launching);
        }
        added_env = launching.finish();
    }
    let launch = ClusterLaunch { task, programs: &mut programs, log: &log };
    if task.nodes > 1 {
        extensions.cluster.spread(launch, kept_from_bashrc(task, &run_env).overlaid(&added_env), snapshot)?;
    } else if gpu_count > 0 && spec.pool.is_none() {
        extensions.cluster.claim(launch);
    }
    Ok(Task {
        id: TaskId::Job(id),
        work: Work::Programs(programs),
        log: Some(log),
        timeout: task.timeout,
        grace: task.grace,
        kill_mode: task.kill_mode,
        leftovers: task.leftovers,
        log_target: spec.controller.log.clone(),
        guest_mark: spec.controller.guest_mark.clone(),
        spares_leftovers: spec.controller.spares_leftovers,
        options: WorkerOptions {
            log_limit: task.log_limit.into_iter().chain(placement.most_log).min(),
            gpu_claims: placement.claims(),
            stdin: spec.stdin,
            values_bytes: values.iter().map(|(name, value)| (name.len() + value.len()) as u64).sum(),
            output: spec.output.as_ref().map(|path| output_path(path, id.job, values)),
            ..task.worker_options(extensions.enforces)
        },
    })
}

/// The task of one element of a sweep.
fn with_values<'a>(mut task: Cow<'a, TaskSpec>, spec: &JobSpec, values: &Values) -> Cow<'a, TaskSpec> {
    if !values.is_empty() {
        let task = task.to_mut();
        task.cwd = Some(directory(spec, task));
        sweep::fill_task(task, values);
    }
    task
}

/// Members must not share a file, so one whose path names nothing of theirs gets their index too.
fn output_path(path: &OsText, job: JobRef, mut values: Values) -> OsText {
    values.entry("id".into()).or_insert_with(|| job.to_string());
    match (sweep::filled(path, &values), job.member) {
        (same, Some(index)) if same == *path => {
            OsText::from_bytes([same.as_bytes(), format!(".{index}").as_bytes()].concat())
        }
        (filled, _) => filled,
    }
}

/// The task with its edits, and what its pool and its host add. Its own variables beat the pool's.
fn placed<'a>(task: &'a TaskSpec, placement: Placement<'_>) -> Cow<'a, TaskSpec> {
    let mut task = redirects::applied(Cow::Borrowed(task));
    if let Some(edited) = placement.edited {
        let task = task.to_mut();
        task.resources = edited.resources.clone();
        task.timeout = edited.timeout;
    }
    if let Some(pool) = placement.pool_variables {
        let task = task.to_mut();
        task.secrets = pool.secrets.without_those_of(&task.env).overlaid(&task.secrets);
        task.env = pool.env.overlaid(&task.env);
        let is_wanted = |mount: &&Mount| {
            let is_replaced = task.mounts.iter().any(|own| own.destination == mount.destination);
            let is_in_reach = mount.destination.as_path().is_absolute() || task.cwd.is_none();
            is_in_reach && !is_replaced && !task.has_storage_around(mount)
        };
        task.mounts = pool.mounts.iter().filter(is_wanted).chain(&task.mounts).cloned().collect();
    }
    if let Some(host) = placement.host {
        let task = task.to_mut();
        task.resources = host.resources.clone();
        // A pool that has a workdir has prepared it for its jobs, so they run there unless they bring their own.
        task.cwd = task.cwd.take().or_else(|| host.snapshot.as_ref().map(|_| host.cwd.clone()));
        task.env = task.env.overlaid(&placement.host_variables.cloned().unwrap_or_default());
    }
    task
}

/// A task's `event_callback` for one change of state, if it has one.
pub fn callback(
    spec: &JobSpec,
    id: AttemptId,
    status: &str,
    placement: Placement<'_>,
    extensions: &LaunchExtensions,
) -> Option<Work> {
    let task = placed(spec.task_of(id.job.member)?, placement);
    let task = &*with_values(task, spec, &placement.values.cloned().unwrap_or_default());
    let event = [
        ("JOB_ID", id.job.id.to_string()),
        ("JOB_STATUS", status.into()),
        ("TASK_ID", id.job.member.unwrap_or(0).to_string()),
        ("TASK_NAME", task.name.clone().or_else(|| spec.name.clone()).unwrap_or_default()),
        ("CLUSTER_NAME", "headlet".into()),
        ("EVENT_TYPE", "Spot".into()),
    ];
    let env = environment_beside_job(spec, task, id, extensions).overlaid(&event.into_iter().collect());
    Some(beside_job(spec, task, task.event_callback.as_ref()?, env))
}

/// The `on_end` of a job that is final, if it has one.
pub fn on_end(spec: &JobSpec, job: &Job, extensions: &LaunchExtensions) -> Option<Work> {
    let task = spec.tasks.first()?;
    let end = [
        ("HEADLET_STATE", job.state.to_string()),
        ("HEADLET_EXIT_CODE", job.shell_code().to_string()),
        ("HEADLET_JOB_NAME", job.name.clone().unwrap_or_default()),
        ("HEADLET_REASON", job.reason.clone().unwrap_or_default()),
    ];
    let id = AttemptId { job: job.reference(), number: job.attempts.len() as u32 };
    let env = environment_beside_job(spec, task, id, extensions).overlaid(&end.into_iter().collect());
    Some(beside_job(spec, task, spec.on_end.as_ref()?, env))
}

/// A script that runs where and as the job does.
fn beside_job(spec: &JobSpec, task: &TaskSpec, script: &OsText, env: Environment) -> Work {
    let programs = Programs::of_one(Step { phase: Phase::Run, argv: shell::plain(script), env }, directory(spec, task));
    Work::Programs(Programs { umask: spec.umask, caller: spec.caller.clone(), account: spec.owner.clone(), ..programs })
}

/// Gives a step other GPUs than the scheduler chose, unless it is one that sees none.
pub fn reassign_gpus(step: &mut Step, gpus: &[String]) {
    for name in GPU_LISTS.into_iter().flat_map(|name| [name.into(), format!("{}{name}", shell::KEPT_PREFIX)]) {
        if step.phase == Phase::Run && step.env.get(&name).is_some() {
            step.env.set(name, gpus.join(","));
        }
    }
    if step.env.get(ASSIGNED_GPUS).is_some() {
        step.env.set(ASSIGNED_GPUS, gpus.join(","));
    }
}

/// One bash script, as work for a request.
pub fn script(script: OsText, cwd: OsText, env: Environment) -> Work {
    Work::Programs(Programs::of_one(Step { phase: Phase::Run, argv: shell::plain(&script), env }, cwd))
}

/// `~/.bashrc` may change no variable that the task or headlet set.
fn kept_from_bashrc(task: &TaskSpec, env: &Environment) -> Environment {
    if !task.reads_bashrc() {
        return env.clone();
    }
    let names = task
        .env
        .iter()
        .chain(task.secrets.iter())
        .map(|(name, _)| name)
        .chain(["PWD", GPU_ORDER].into_iter().chain(GPU_LISTS).map(OsStr::new));
    task.redirects.kept_from_bashrc(&shell::guarded_from_bashrc(env, names))
}

fn directory(spec: &JobSpec, task: &TaskSpec) -> OsText {
    task.cwd.clone().or_else(|| spec.cwd.clone()).unwrap_or_else(|| "/".into())
}

fn bash(task: &TaskSpec, script: &OsText) -> Vec<OsText> {
    let preamble: &[u8] = if task.strict { b"set -euo pipefail; " } else { b"" };
    let script = OsText::from_bytes([preamble, script.as_bytes()].concat());
    if task.reads_bashrc() { shell::after_bashrc(&script) } else { shell::plain(&script) }
}

/// What the task and headlet set, as opposed to what comes from the caller.
fn own_environment(
    spec: &JobSpec,
    task: &TaskSpec,
    id: AttemptId,
    gpu_count: usize,
    extensions: &LaunchExtensions,
) -> Environment {
    let mut ours = vec![("HEADLET_JOB_ID", id.job.id.to_string()), ("HEADLET_ATTEMPT", id.number.to_string())];
    match (&spec.layout, id.job.member) {
        (Layout::Array(_), Some(index)) => ours.push(("HEADLET_ARRAY_INDEX", index.to_string())),
        (_, Some(position)) => ours.push(("HEADLET_TASK_INDEX", position.to_string())),
        (_, None) => {}
    }
    ours.extend((extensions.variables)(spec, task, id.job, gpu_count));
    let directory = Environment::from_iter([("PWD", directory(spec, task).as_os_str())]);
    directory.overlaid(&task.env).overlaid(&task.secrets).overlaid(&ours.into_iter().collect())
}

fn environment_beside_job(
    spec: &JobSpec,
    task: &TaskSpec,
    id: AttemptId,
    extensions: &LaunchExtensions,
) -> Environment {
    base_environment(spec, task, extensions).overlaid(&own_environment(spec, task, id, 0, extensions))
}

fn base_environment(spec: &JobSpec, task: &TaskSpec, extensions: &LaunchExtensions) -> Environment {
    let caller = spec.base_env.clone().unwrap_or_default();
    let mut base = task.redirects.inherited(inherited(&caller)).overlaid(&spec.pool_secrets);
    // Otherwise numerical libraries start a thread for each core of the machine. Inside a job, the caller's is that job's.
    let is_chosen = caller.get(THREADS).is_some() && caller.get("HEADLET_JOB_ID").is_none();
    if let Some(reserved) = Reserved::of(&task.resources, true).filter(|_| extensions.enforces && !is_chosen) {
        base.set(THREADS, reserved.threads().to_string());
    }
    base
}

/// The part of the caller's environment that a job starts from.
fn inherited(caller: &Environment) -> Environment {
    // A job submitted from inside another must not inherit that one's place, its clean-up's hurry, or its ports.
    let mut stale =
        [&GPU_LISTS[..], &["HEADLET_ARRAY_INDEX", "HEADLET_TASK_INDEX", Step::FORCED, Step::SECONDS_LEFT]].concat();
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
