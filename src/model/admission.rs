//! Whether a job makes sense, and whether this machine could ever run it.

use std::collections::HashSet;

use super::caller::{LimitName, UNLIMITED};
use super::environment::Environment;
use super::error::{Error, at_most, require};
use super::ids::JobRef;
use super::ledger::Ledger;
use super::resources::Capacity;
use super::shares::{Capped, Caps};
use super::spec::{JobSpec, Layout};
use super::task_spec::{Command, KillMode, TaskSpec};
use super::text::{OsText, counted};
use super::time::brief;
use super::units::Amount;
use super::{limits, shell, sweep};

/// Checks what can be checked without a machine.
pub fn validate(spec: &JobSpec) -> Result<(), Error> {
    require(!spec.tasks.is_empty(), || "the job has nothing to run".into())?;
    require(spec.tasks.len() == 1 || spec.layout.is_pipeline(), || {
        "several tasks make a pipeline, which cannot also be an array; submit them as separate jobs".into()
    })?;
    at_most("the number of tasks", spec.tasks.len(), limits::PIPELINE_TASKS)?;
    at_most("the number of dependencies", spec.after.len() + spec.after_any.len(), limits::DEPENDENCIES)?;
    at_most("the number of hooks", spec.hooks.len(), limits::HOOKS)?;
    let choices = spec.tasks.iter().map(|task| task.fallbacks.len()).sum();
    at_most("the number of fallback resources", choices, limits::FALLBACKS)?;
    at_most("the number of labels", spec.labels.len(), 64)?;
    let labels = spec.labels.iter().flat_map(|(name, value)| [name, value]);
    let names = spec.tasks.iter().filter_map(|task| task.name.as_ref()).chain(&spec.name);
    for name in names.chain(&spec.idempotency_key).chain(labels) {
        at_most("the length of a name, key or label", name.len(), limits::NAME_BYTES)?;
    }
    spec.cwd.iter().try_for_each(path)?;
    spec.base_env.iter().try_for_each(environment)?;
    let helpers = spec.tasks.iter().filter(|task| task.auxiliary.is_some()).count();
    require(helpers == 0 || (spec.layout == Layout::Parallel && helpers < spec.tasks.len()), || {
        "auxiliary tasks need a parallel pipeline with at least one primary task".into()
    })?;
    let stands_alone = helpers == 0 && spec.pool.is_none() && spec.tasks.iter().all(|task| task.nodes == 1);
    require(!spec.preemptible || stands_alone, || {
        "a job in a pool, on several nodes or with auxiliary tasks cannot give way; leave out --preemptible".into()
    })?;
    whole_job_options(spec)?;
    let base = spec.base_env.as_ref().map_or(0, |base| base.block().len());
    spec.tasks.iter().try_for_each(|spec| task(spec, base))?;
    let inherited = spec.base_env.as_ref().map_or(0, |base| size_in_exec(base, ""));
    spec.tasks.iter().try_for_each(|task| room_to_start(task, spec, inherited))
}

fn whole_job_options(spec: &JobSpec) -> Result<(), Error> {
    // Values that are kept were checked when they came.
    if !spec.sweep.is_empty() && spec.kept_sweep.is_none() {
        sweep::validate(&spec.sweep)?;
        let beyond = sweep::count(&spec.sweep) as u32;
        require(matches!(&spec.layout, Layout::Array(array) if array.first_from(beyond).is_none()), || {
            format!("a sweep is an array, with indexes below its {beyond} choices")
        })?;
    }
    if !spec.sweep.is_empty() {
        sweep::check_placeholders(spec)?;
    }
    let runs_once = |task: &TaskSpec| task.nodes == 1 && task.retry.retries == 0 && task.retry.always_on.is_empty();
    let is_plain = spec.layout == Layout::Single && !spec.preemptible && spec.tasks.iter().all(runs_once);
    require(spec.stdin.is_none() || is_plain, || {
        "input can be read only once, so a job with --tty or --stdin is one task on one node, and is neither retried \
         nor preemptible"
            .into()
    })?;
    for text in spec.on_end.iter().chain(&spec.output).map(OsText::as_bytes) {
        at_most("the length of --on-end or --output", text.len(), limits::ARGUMENT_BYTES)?;
        require(!text.is_empty() && !text.contains(&0), || {
            "--on-end and --output cannot be empty, or hold a NUL".into()
        })?;
    }
    let Some(path) = &spec.output else { return Ok(()) };
    at_most("the length of a path", path.as_bytes().len(), 4096)?;
    require(!path.as_bytes().ends_with(b"/"), || format!("--output names a file, such as {path}{{id}}.log"))
}

fn size_in_exec(variables: &Environment, prefix: &str) -> usize {
    variables.entries().map(|entry| entry.len() + prefix.len() + size_of::<usize>()).sum()
}

/// Linux starts no program whose arguments and variables take more than a quarter of its stack.
fn room_to_start(task: &TaskSpec, spec: &JobSpec, inherited: usize) -> Result<(), Error> {
    const ADDED_BY_HEADLET: usize = 8 << 10;
    let stack = spec.caller.as_ref().and_then(|caller| caller.limits.get(&LimitName::Stack));
    // Where the limit is not known, only what no limit would allow is refused.
    let room = (stack.map_or(UNLIMITED, |stack| stack.soft) / 4).clamp(128 << 10, 6 << 20) as usize;
    let own = |prefix| size_in_exec(&task.env, prefix) + size_in_exec(&task.secrets, prefix);
    let kept_from_bashrc = if task.reads_bashrc() { own(shell::KEPT_PREFIX) } else { 0 };
    let run = match &task.run {
        Some(Command::Argv(argv)) => argv.iter().map(|word| word.as_bytes().len() + 1 + size_of::<usize>()).sum(),
        Some(Command::Shell(script)) => script.as_bytes().len(),
        None => 0,
    };
    let command = run.max(task.setup.as_ref().map_or(0, |setup| setup.as_bytes().len()));
    let needed = inherited + own("") + kept_from_bashrc + command + ADDED_BY_HEADLET;
    require(needed <= room, || {
        format!(
            "the command and its variables need {needed} bytes, and Linux gives a program {room}; \
             pass the largest in a file, or raise `ulimit -s`"
        )
    })
}

fn task(task: &TaskSpec, base_env_bytes: usize) -> Result<(), Error> {
    // The setup, the run, the clean-up and the steps that mount are each sent to the worker with their environment.
    let env_bytes = base_env_bytes + 2 * (task.env.block().len() + task.secrets.block().len()) + limits::STEP_BYTES;
    at_most(
        "the environment's size times the number of steps",
        if task.has_own_files() { 7 * env_bytes } else { 3 * env_bytes },
        limits::TASK_BYTES,
    )?;
    let (argv, script) = match &task.run {
        Some(Command::Argv(argv)) => {
            require(!argv.is_empty(), || "the command is empty; give a program to run".into())?;
            (argv.as_slice(), None)
        }
        Some(Command::Shell(script)) => (&[][..], Some(script)),
        None => (&[][..], None),
    };
    require(argv.iter().all(|argument| argument.as_bytes().len() <= limits::ARGUMENT_BYTES), || {
        format!("an argument is over {} bytes, which Linux does not take; pass it in a file", limits::ARGUMENT_BYTES)
    })?;
    let texts = || argv.iter().chain(script).chain(&task.setup).chain(&task.cleanup).chain(&task.event_callback);
    at_most("the size of the commands", texts().map(|text| text.as_bytes().len() + 1).sum(), limits::COMMAND_BYTES)?;
    require(texts().all(|text| !text.as_bytes().contains(&0)), || {
        "a command holds a NUL byte, which no program can be given".into()
    })?;
    task.cwd.iter().try_for_each(path)?;
    [&task.env, &task.secrets].into_iter().try_for_each(environment)?;
    task.check_options()
}

fn environment(variables: &Environment) -> Result<(), Error> {
    at_most("the environment's size", variables.block().len(), limits::ENVIRONMENT_BYTES)?;
    variables.iter().try_for_each(|(name, value)| {
        require(name.len() + value.len() <= limits::ARGUMENT_BYTES, || {
            format!("the variable {} is over {} bytes; pass it in a file", name.display(), limits::ARGUMENT_BYTES)
        })
    })
}

fn path(path: &OsText) -> Result<(), Error> {
    at_most("the length of a path", path.as_bytes().len(), 4096)?;
    require(path.as_path().is_absolute(), || format!("the directory {path:?} must be an absolute path"))
}

/// Settles each task on the first of its choices that this machine could hold.
pub fn choose_resources(spec: &mut JobSpec, capacity: &Capacity) -> Result<(), Error> {
    for task in spec.tasks.iter_mut().filter(|task| task.nodes == 1) {
        let choices = || std::iter::once(&task.resources).chain(&task.fallbacks);
        task.resources = choices().find(|choice| capacity.could_hold(choice)).cloned().ok_or_else(|| {
            let wanted = choices().map(ToString::to_string).collect::<Vec<_>>().join(", or ");
            Error::NeverFits { wanted, capacity: capacity.described_for(&task.resources) }
        })?;
        task.fallbacks.clear();
    }
    room_beside_auxiliaries(spec, capacity)
}

/// Auxiliary tasks end only after the primary ones, so each of those must fit beside them all.
fn room_beside_auxiliaries(spec: &JobSpec, capacity: &Capacity) -> Result<(), Error> {
    let (helpers, primaries): (Vec<_>, Vec<_>) =
        spec.tasks.iter().filter(|task| task.nodes == 1).partition(|task| task.auxiliary.is_some());
    if helpers.is_empty() {
        return Ok(());
    }
    // The rest of such a pipeline goes before all other jobs, so among several users it gets only one turn.
    let at_once = if spec.owner.is_some() { primaries.len().max(1) } else { 1 };
    primaries.chunks(at_once).try_for_each(|primaries| {
        let mut ledger = Ledger::new(capacity.clone());
        let together = || helpers.iter().chain(primaries);
        let fit =
            together().try_for_each(|task| ledger.offer(&task.resources, |_| true).map(|grant| ledger.hold(&grant)));
        fit.ok_or_else(|| {
            let wanted = together().map(|task| task.resources.to_string()).collect::<Vec<_>>().join(" beside ");
            Error::NeverFits { wanted, capacity: capacity.to_string() }
        })
    })
}

/// Holds a job that has an owner to what each user may have. Returns what its submitter should know.
///
/// `copies` is how many of it must be able to run at once, for one that is meant to keep running.
pub fn apply_caps(spec: &mut JobSpec, caps: &Caps, copies: Option<u32>) -> Result<Option<String>, Error> {
    if spec.owner.is_none() {
        return Ok(None);
    }
    require(spec.labels.keys().all(|name| !name.starts_with("headlet.")), || {
        "on a shared agent, labels that begin with `headlet.` are its own; choose another name".into()
    })?;
    require(spec.tasks.iter().all(|task| task.grace <= limits::LONGEST_SHARED_GRACE), || {
        format!("on a shared agent, --grace is at most {}", brief(limits::LONGEST_SHARED_GRACE))
    })?;
    let mounts = spec.tasks.iter().map(|task| task.mounts.len()).sum();
    at_most("the number of a job's mounts on a shared agent", mounts, limits::SHARED_LIST)?;
    if spec.preemptible {
        return Ok(None);
    }
    let could_give_way = copies.is_none() && spec.pool.is_none();
    let beyond = |needs: String, capped: Capped| {
        Err(Error::invalid(format_args!("it needs {needs}, and {capped}{}", capped.way_around(could_give_way))))
    };
    let mut note = None;
    for task in &mut spec.tasks {
        require(task.auxiliary.is_none() || (caps.gpus.is_none() && caps.jobs.is_none()), || {
            "this machine caps each user's GPUs or jobs, so auxiliary tasks could keep their own primary ones from \
             starting; submit them as jobs of their own"
                .into()
        })?;
        let together = u64::from(copies.unwrap_or(1));
        let gpus = task.resources.wanted_gpus().map_or(0, |request| request.count().millis()) * together;
        if let Some(most) = caps.gpus.filter(|most| gpus > most.millis()) {
            return beyond(counted(Amount::from_millis(gpus), "GPU"), Capped::Gpus(most));
        }
        if let Some(most) = caps.jobs.filter(|&most| together > most) {
            return beyond(counted(together, "running job"), Capped::Jobs(most));
        }
        let Some(most) = caps.timeout.filter(|_| copies.is_none()) else { continue };
        require(task.timeout <= Some(most), || {
            let way_around = if could_give_way { ", or go beyond it with --preemptible" } else { "" };
            format!("the cap on a time limit is {}; ask for less{way_around}", brief(most))
        })?;
        if task.timeout.is_none() {
            task.timeout = Some(most);
            note = Some(format!("its time limit is {}, the most that this machine allows", brief(most)));
        }
    }
    Ok(note)
}

/// Gives the agent's kill mode to each task that chose none. One on several nodes has no choice.
pub fn apply_kill_mode(spec: &mut JobSpec, setting: KillMode) {
    for task in spec.tasks.iter_mut().filter(|task| task.nodes == 1) {
        task.kill_mode = task.chosen_kill_mode().unwrap_or(setting);
    }
}

/// Keeps secrets out of the parts of a job that are stored for good.
pub fn separate_secrets(spec: &mut JobSpec) {
    let names: HashSet<_> = spec.tasks.iter().flat_map(|task| task.secrets.iter()).map(|(name, _)| name).collect();
    if !names.is_empty() {
        spec.base_env = spec.base_env.take().map(|base| base.without(|name| names.contains(name)));
    }
    for task in spec.tasks.iter_mut().filter(|task| !task.secrets.is_empty()) {
        task.env = task.env.without_those_of(&task.secrets);
    }
}

/// What the submitter may not expect.
pub fn notes(spec: &JobSpec, capacity: &Capacity) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(name) = spec.name.as_deref().filter(|name| name.parse::<JobRef>().is_ok()) {
        notes.push(format!(
            "the name {name} reads as a job id, so `headlet cancel {name}` would not mean this job; \
             use this job's id, or a name with a letter in it"
        ));
    }
    notes.extend(sweep::note(spec));
    if !capacity.gpus.is_empty()
        && spec.pool.is_none()
        && spec.tasks.iter().all(|task| task.resources.gpus.is_none() && task.nodes == 1)
    {
        notes.push(format!(
            "this job sees none of the machine's {}; ask with --gpus 1, or say --gpus 0",
            counted(capacity.gpus.len(), "GPU")
        ));
    }
    notes
}
