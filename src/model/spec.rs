//! What a user submits.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::array::ArraySpec;
use super::autostop::{AutostopChange, Hook};
use super::caller::{ProcessSettings, TiedTo};
use super::controller::ControllerOptions;
use super::environment::Environment;
use super::fingerprint::Fingerprint;
use super::ids::{JobId, JobRef};
use super::input::Stdin;
use super::resources::{GpuRequest, Resources};
use super::sequel::{Part, Sequel};
use super::storage::Storage;
use super::sweep::{self, Axis, KeptSweep};
use super::task_spec::{Command, KillMode, Mount, TaskSpec, Workdir};
use super::text::OsText;
use super::units::Amount;
use super::user::{Account, Owner};

/// A job: one task, an array of one task, or a pipeline of several.
///
/// The methods that set a task's options apply to every task.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct JobSpec {
    /// A name to show beside the id.
    pub name: Option<String>,
    /// What to run.
    pub tasks: Vec<TaskSpec>,
    /// How the tasks are arranged.
    pub layout: Layout,
    /// The values that an array's indexes stand for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sweep: Vec<Axis>,
    /// Once the job is accepted, this has those values, and `sweep` only their names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) kept_sweep: Option<Arc<KeptSweep>>,
    /// Where to run; by default, the caller's directory.
    pub cwd: Option<OsText>,
    /// The environment to start from; by default, the caller's.
    pub base_env: Option<Environment>,
    /// The file creation mask; by default, the caller's.
    pub umask: Option<u32>,
    /// The caller's limits, niceness and cores, if the caller is another process than the agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) caller: Option<ProcessSettings>,
    /// Whom it runs as, if the agent has several users. It is not on the wire.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) owner: Option<Account>,
    /// Higher starts sooner, among its user's jobs.
    pub priority: i32,
    /// It takes only what no other job wants. When one does, it gets TERM and is queued again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub preemptible: bool,
    /// Jobs that must succeed first.
    pub after: Vec<JobRef>,
    /// Jobs that must end first, in any way.
    pub after_any: Vec<JobRef>,
    /// A second submit with the same key returns the first job and makes no other. One of another job is refused.
    pub idempotency_key: Option<String>,
    /// Tags for the user's own purposes.
    pub labels: BTreeMap<String, String>,
    /// A change to the machine's autostop, made once the job is accepted.
    pub autostop: Option<AutostopChange>,
    /// Hooks that replace the machine's, once the job is accepted.
    pub hooks: Vec<Hook>,
    /// The pool whose workers it runs on, with what they hold.
    pub pool: Option<String>,
    /// What its command reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<Stdin>,
    /// It is cancelled unless a caller [holds on](crate::Agent::tie) to it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub tied: bool,
    /// The process that holds on to it until a caller does, and while there is no agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tied_to: Option<TiedTo>,
    /// Bash to run once the whole job is final, with `HEADLET_STATE` and `HEADLET_EXIT_CODE`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_end: Option<OsText>,
    /// A file to append the log to as well. `{id}` and a sweep's names are filled in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<OsText>,
    /// Its pool's secrets at submit, for the hooks and clean-ups that may outlast that pool.
    #[serde(skip)]
    pub(crate) pool_secrets: Environment,
    /// A client is not to fill in its own environment.
    #[serde(skip)]
    pub(crate) has_clean_env: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rerun_of: Option<JobRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) sequel: Option<Box<Sequel>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) provenance: Option<Box<Provenance>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fingerprint: Option<Fingerprint>,
    /// What each task named, before that was replaced by its snapshot.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) originals: Vec<OriginalFiles>,
    #[serde(rename = "steering", skip_serializing_if = "ControllerOptions::is_unused")]
    pub(crate) controller: ControllerOptions,
}

/// What is noted as a job is accepted, if its tasks have a use for it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// No other job has it, on any machine. It sorts by time.
    pub unique: String,
    pub user: String,
    /// The whole array, of which a rerun may have only some elements.
    pub array: Option<ArraySpec>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OriginalFiles {
    pub workdir: Option<Workdir>,
    pub mounts: Vec<Mount>,
    pub cwd: Option<OsText>,
}

/// How a job's tasks are arranged.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Layout {
    /// One task, run once.
    #[default]
    Single,
    /// One task, run once for each index.
    Array(ArraySpec),
    /// Each task starts when the one before it has succeeded.
    Serial,
    /// All tasks run side by side.
    Parallel,
}

impl JobSpec {
    /// A job that runs a bash script.
    pub fn shell(script: impl Into<OsText>) -> Self {
        Self::running(Command::Shell(script.into()))
    }

    /// A job that runs a program with exactly these arguments.
    pub fn argv(argv: impl IntoIterator<Item = impl Into<OsText>>) -> Self {
        Self::running(Command::Argv(argv.into_iter().map(Into::into).collect()))
    }

    fn running(command: Command) -> Self {
        Self { tasks: vec![TaskSpec { run: Some(command), ..TaskSpec::default() }], ..Self::default() }
    }

    /// Names the job.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Runs in this directory.
    pub fn cwd(self, directory: impl Into<OsText>) -> Self {
        Self { cwd: Some(directory.into()), ..self }
    }

    /// Sets the priority.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Lets it give way to other jobs.
    pub fn preemptible(self) -> Self {
        Self { preemptible: true, ..self }
    }

    /// Runs on a worker of this pool.
    pub fn pool(self, name: impl Into<String>) -> Self {
        Self { pool: Some(name.into()), ..self }
    }

    /// Makes the job an array.
    pub fn array(self, array: ArraySpec) -> Self {
        Self { layout: Layout::Array(array), ..self }
    }

    /// Makes the job an array that runs once for each choice of this axis and of any before it.
    pub fn each(mut self, axis: Axis) -> Self {
        self.sweep.push(axis);
        let cap = if let Layout::Array(array) = &self.layout { array.cap() } else { None };
        let count = sweep::count(&self.sweep).try_into().unwrap_or(u32::MAX);
        self.array(ArraySpec::first(count)).max_running(cap.unwrap_or(0))
    }

    /// Lets only so many of an array's elements run at once. 0 is any number.
    pub fn max_running(self, most: u32) -> Self {
        Self { layout: self.layout.with_cap(Some(most).filter(|&most| most > 0)), ..self }
    }

    /// Gives it a pipe or a terminal to read from.
    pub fn stdin(self, stdin: Stdin) -> Self {
        Self { stdin: Some(stdin), ..self }
    }

    /// Has it cancelled once no caller [holds on](crate::Agent::tie) to it.
    pub fn tied(self) -> Self {
        Self { tied: true, ..self }
    }

    /// Runs this script once the whole job is final.
    pub fn on_end(self, script: impl Into<OsText>) -> Self {
        Self { on_end: Some(script.into()), ..self }
    }

    /// Keeps a copy of the log there.
    pub fn output(self, path: impl Into<OsText>) -> Self {
        Self { output: Some(path.into()), ..self }
    }

    /// Starts from the agent's environment, and not the caller's.
    pub fn clean_env(self) -> Self {
        Self { has_clean_env: true, base_env: None, ..self }
    }

    /// Makes it safe to submit this job again.
    pub fn idempotency_key(self, key: impl Into<String>) -> Self {
        Self { idempotency_key: Some(key.into()), ..self }
    }

    /// Waits for another job to succeed.
    pub fn after(mut self, job: impl Into<JobRef>) -> Self {
        self.after.push(job.into());
        self
    }

    /// Waits for another job to end.
    pub fn after_any(mut self, job: impl Into<JobRef>) -> Self {
        self.after_any.push(job.into());
        self
    }

    /// Changes any option of every task.
    pub fn each_task(mut self, mut change: impl FnMut(&mut TaskSpec)) -> Self {
        for task in &mut self.tasks {
            change(task);
        }
        self
    }

    /// Sets a variable.
    pub fn env(self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.each_task(|task| task.env.set(&name, &value))
    }

    /// Sets a variable whose value is erased from the store once the job is final.
    pub fn secret(self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.each_task(|task| task.secrets.set(&name, &value))
    }

    /// Reserves CPUs.
    pub fn cpus(self, cpus: impl Into<Amount>) -> Self {
        let cpus = cpus.into();
        self.each_choice(|resources| resources.cpus = cpus)
    }

    /// Reserves memory, in bytes.
    pub fn memory(self, bytes: u64) -> Self {
        self.each_choice(|resources| resources.memory = bytes)
    }

    /// Reserves GPUs.
    pub fn gpus(self, gpus: impl Into<GpuRequest>) -> Self {
        let gpus = gpus.into();
        self.each_choice(|resources| resources.gpus = Some(gpus.clone()))
    }

    fn each_choice(self, change: impl Fn(&mut Resources)) -> Self {
        self.each_task(|task| {
            for choice in std::iter::once(&mut task.resources).chain(&mut task.fallbacks) {
                change(choice);
            }
        })
    }

    /// Runs on this many nodes at once.
    pub fn nodes(self, nodes: u32) -> Self {
        self.each_task(|task| task.nodes = nodes)
    }

    /// Limits the time of each attempt.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.each_task(|task| task.timeout = Some(timeout))
    }

    /// Sets the time between TERM and KILL.
    pub fn grace(self, grace: Duration) -> Self {
        self.each_task(|task| task.grace = grace)
    }

    /// Says who gets TERM, whatever the agent's setting is.
    pub fn kill_mode(self, mode: KillMode) -> Self {
        self.each_task(|task| {
            task.kill_mode = mode;
            task.has_chosen_kill_mode = true;
        })
    }

    /// Allows this many more attempts.
    pub fn retries(self, retries: u32) -> Self {
        self.each_task(|task| task.retry.retries = retries)
    }

    /// Runs in a container of this image.
    pub fn image(self, image: impl Into<String>) -> Self {
        let image = image.into();
        self.each_task(|task| task.image = Some(image.clone()))
    }

    /// Gives it a bucket, or a folder that lasts.
    pub fn storage(self, storage: Storage) -> Self {
        self.each_task(|task| task.storage.push(storage.clone()))
    }

    pub(crate) fn note_provenance(&mut self, agents_user: &str, unique: impl FnOnce() -> uuid::Uuid) {
        let earlier = self.provenance.take();
        if self.tasks.iter().any(|task| task.skypilot || task.nodes > 1 || task.has_own_files()) {
            let own_array = if let Layout::Array(array) = &self.layout { Some(array.clone()) } else { None };
            self.provenance = Some(Box::new(Provenance {
                unique: unique().simple().to_string(),
                user: self.owner.as_ref().map_or(agents_user, |owner| &owner.name).into(),
                array: earlier.and_then(|earlier| earlier.array).or(own_array),
            }));
        }
    }

    /// A rerun goes on with the earlier job's.
    pub(crate) fn keep_sweep(&mut self, id: JobId) {
        if self.kept_sweep.is_none() && !self.sweep.is_empty() {
            self.kept_sweep = Some(KeptSweep::take_from(&mut self.sweep, id).into());
        }
    }

    pub(crate) fn part(&self) -> Option<&Part> {
        self.sequel.as_ref()?.part.as_ref()
    }

    /// What the id of the task at this position begins with. Only the reruns that go on with its work have it too.
    pub(crate) fn id_stem(&self, id: JobId, position: usize) -> String {
        // A job that an earlier version accepted keeps its id, which its checkpoints' paths may hold.
        let unique = self.provenance.as_ref().map(|provenance| format!("-{}", provenance.unique)).unwrap_or_default();
        let kept = self.sequel.as_ref().and_then(|sequel| sequel.id_stems.get(position)?.clone());
        kept.unwrap_or_else(|| format!("headlet{unique}_{id}"))
    }

    /// Whether it asks for a change to the whole machine, beside itself.
    pub(crate) fn changes_machine(&self) -> Option<&'static str> {
        (self.autostop.is_some() || !self.hooks.is_empty()).then_some("submit a job that sets autostop or its hooks")
    }

    pub(crate) fn stored_key(&self) -> Option<String> {
        self.idempotency_key.as_ref().map(|key| Account::scoped(self.owner.as_ref(), key))
    }

    pub(crate) fn owners_key(&self) -> Owner {
        self.owner.as_ref().map(Account::key)
    }

    /// Leaves out what was about the moment of its first submit.
    pub(crate) fn without_one_time_parts(self) -> Self {
        Self {
            after: Vec::new(),
            after_any: Vec::new(),
            idempotency_key: None,
            fingerprint: None,
            autostop: None,
            hooks: Vec::new(),
            tied: false,
            tied_to: None,
            sequel: None,
            ..self
        }
    }

    /// The task that the member with this index runs.
    pub(crate) fn task_of(&self, member: Option<u32>) -> Option<&TaskSpec> {
        self.tasks.get(self.layout.task_position(member.unwrap_or(0)))
    }
}

impl Layout {
    pub(crate) fn task_position(&self, index: u32) -> usize {
        if self.is_pipeline() { index as usize } else { 0 }
    }

    pub(crate) fn with_cap(mut self, cap: Option<u32>) -> Self {
        if let Self::Array(array) = &mut self {
            array.set_cap(cap);
        }
        self
    }

    pub(crate) fn is_pipeline(&self) -> bool {
        matches!(self, Self::Serial | Self::Parallel)
    }
}
