//! The steps that start a container, and run one of the task's own steps in it.

use std::ffi::OsString;
use std::fs;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::signal::Signal;

use super::arguments::{self, CONTROL, Groups, Setting};
use super::choice::{self, Choice};
use super::engine::Engine;
use super::gpus::ContainerGpus;
use super::images::WantedImage;
use super::output::ATTACHED;
use super::{ContainerEngine, ContainerPlan, OUTPUT, PLAN, removal, signals};
use crate::model::error::{Doing, Result, require};
use crate::model::task_spec::{KillMode, Leftovers};
use crate::model::text::OsText;
use crate::model::{rewriting, shell};
use crate::mounts::may_allow_others;
use crate::mounts::plan::{MountPlan, from_variable};
use crate::process::attendant::{self, Attendant};
use crate::process::identity::POLL_WITHOUT_PIDFD;
use crate::process::patience::Patience;
use crate::process::sys::{self, Signals};
use crate::process::{machine, only_starts_its_work};

/// Names the attendant of the step that is running.
pub const STEP: &str = "step";
/// Each of creating and starting may have to copy the whole image.
const START_SECONDS: u64 = 600;
/// Docker never ends a step whose monitor was killed.
const LAST_NEWS: Patience = Patience::seconds(10, "its container has died, and the engine");
const EMPTY_CONTAINER_ENDS: Duration = Duration::from_millis(300);
/// Those that a cancel, a terminal or `--warn` may send.
const PASSED_ON: [Signal; 10] = {
    use Signal::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2, SIGWINCH, SIGXCPU};
    [SIGTERM, SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGXCPU, SIGWINCH]
};

/// An engine can seem to work and still fail, as podman does with a CDI file or a crun of another age. Then the next tries.
pub fn start() -> Result<i32> {
    let gpus = ContainerGpus::of_this_step();
    let (mut plan, mounts): (ContainerPlan, _) = (from_variable(PLAN)?, MountPlan::read()?);
    let (mut failure, mut may_pull) = (None, true);
    loop {
        let wanted = WantedImage::in_turn(&plan, &mounts)?;
        let Choice { mut engine, image } =
            match (choice::choose(&plan, &mounts, &wanted.name, gpus.are_nvidias()), failure) {
                (choice, None) => choice?,
                (Ok(choice), Some(failure)) if choice.image.is_some() || may_pull => {
                    eprintln!("headlet: {}; trying {}", mounts.masked(&format!("{failure}")), choice.engine.kind);
                    choice
                }
                (_, Some(failure)) => return Err(failure),
            };
        let fetched = wanted.fetch(&mut engine, image);
        // The registry's image of that name may be a stranger's.
        may_pull = !matches!(fetched, Ok(false));
        let Err(error) = fetched.and_then(|_| start_with(&mut engine, &gpus)) else { return Ok(0) };
        plan.engines.retain(|&kind| kind != engine.kind && mounts.has_tool(kind.as_str()));
        if plan.engines.is_empty() || removal::remove()? != 0 {
            return Err(error);
        }
        failure = Some(error);
    }
}

fn start_with(engine: &mut Engine, gpus: &ContainerGpus) -> Result<()> {
    let directory = std::env::current_dir().doing("find the job's directory")?;
    let binds = engine.mounts.prepared()?.binds;
    // Buckets are mounted in the work folder, and their files have no owners.
    let written =
        binds.iter().filter(|bind| !bind.read_only && !bind.source.as_path().starts_with(engine.mounts.work.as_path()));
    let written = written.filter_map(|bind| bind.source.as_path().canonicalize().ok());
    engine.noted.writable = written.chain([directory.clone()]).filter(|path| path.is_dir()).map(Into::into).collect();
    let engine = &*engine;
    let Engine { plan, mounts, kind, name, control, noted } = engine;
    require(*kind != ContainerEngine::Docker || !mounts.mounts_buckets() || may_allow_others(), || {
        "docker's daemon may not look into a bucket that you mount; add the line user_allow_other to /etc/fuse.conf, \
         or use `mode: COPY`"
            .into()
    })?;
    control.create().doing(format_args!("write {}", control.0.display()))?;
    let setting = Setting {
        engine: *kind,
        name,
        directory: &directory,
        control: &control.0,
        binds: &binds,
        gpus,
        traits: &noted.traits,
        groups: Groups::unless_root(),
        memory: machine::memory().0,
        limits: limits(),
    };
    let failed = || {
        let advice = gpus.advice(*kind);
        let cure = choice::shortcoming(engine, gpus.are_nvidias()).map(|why| format!(". {why}")).unwrap_or_default();
        format!(
            "cannot start a container of {}, which must have `sh`; {kind} says why above{advice}{cure}",
            noted.image
        )
    };
    engine.note_use()?;
    let patience = engine.patience(START_SECONDS);
    let mut create = engine.command(["create"]);
    create.args(arguments::creation(plan, &setting)).args([&noted.image, &format!("{CONTROL}/first_process.sh")]);
    require(patience.status(create.stdout(Stdio::null())).doing("create the job's container")?.success(), failed)?;
    let mut relay = Command::new("/proc/self/exe");
    let attached = Attendant::start(Some(relay.args([rewriting::FLAG, OUTPUT]).current_dir("/")));
    let attached = attached.doing(format_args!("run {kind}"))?;
    attached.note_in(&mounts.in_work(ATTACHED)).doing("note the job's container")?;
    let deadline = Instant::now() + patience.limit;
    require(attached.wait_until(|| control.has_started() || Instant::now() > deadline), failed)?;
    control.has_started().then_some(()).ok_or(patience.ran_out()).doing("start the job's container")
}

/// The job's own, which an engine would replace with its defaults.
fn limits() -> Vec<String> {
    let number = |limit| if limit == RLIM_INFINITY { "-1".into() } else { format!("{limit}") };
    let names =
        [("nofile", Resource::RLIMIT_NOFILE), ("nproc", Resource::RLIMIT_NPROC), ("memlock", Resource::RLIMIT_MEMLOCK)];
    let known = names.into_iter().filter_map(|(name, resource)| Some((name, getrlimit(resource).ok()?)));
    known.map(|(name, (soft, hard))| format!("{name}={}:{}", number(soft), number(hard))).collect()
}

/// Stands in for the step on this machine: it takes the step's signals, and ends with its code.
pub fn run(argv: Vec<OsString>, is_last: bool) -> Result<i32> {
    let signals = Signals::take(&PASSED_ON).doing("take signals")?;
    let engine = Engine::of_this_attempt()?;
    let argv: Vec<OsText> = argv.into_iter().map(Into::into).collect();
    let mut step = begin_step(&engine, &argv)?;
    let is_lone_shell = matches!(&argv[..], [only] if only.as_path().file_name().is_some_and(|name| shell::SHELLS.iter().any(|shell| name == *shell)));
    let mut was_told = false;
    let watch = engine.control.watch();
    let news = [Some(signals.fd()), Some(step.ended()), watch.as_ref().map(AsFd::as_fd)];
    while !matches!(sys::readable(news, None), [false, true, _] | [false, _, true]) {
        match signals.next() {
            Some(Signal::SIGWINCH) => step.process.signal(Signal::SIGWINCH),
            Some(Signal::SIGTERM) if !std::mem::replace(&mut was_told, true) => {
                // An interactive shell ignores TERM.
                if is_lone_shell && engine.plan.has_terminal {
                    signals::to_first(&engine, Signal::SIGHUP);
                }
                match engine.plan.kill_mode {
                    KillMode::Group => signals::to_group(&engine, Signal::SIGTERM),
                    _ => ask_all_to_end(&engine, None),
                }
            }
            Some(Signal::SIGTERM) | None => {}
            Some(signal) => signals::to_programs(&engine, signal),
        }
    }
    if sys::readable([Some(step.ended())], Some(LAST_NEWS.limit)) == [false] {
        return Err(LAST_NEWS.ran_out()).doing("learn how the job ended");
    }
    let code = step.code();
    let mut has_lost_work = false;
    if is_last || was_told || code != 0 {
        let waits = match engine.plan.leftovers {
            Leftovers::Auto => is_last && code == 0 && only_starts_its_work(&argv, Path::new(".")),
            other => is_last && other == Leftovers::Wait,
        };
        was_told |= end_leftovers(&engine, &signals, was_told, waits) && waits;
        has_lost_work = waits && !engine.control.has_drained();
    }
    // A program that saves its state on TERM may well exit with 0.
    if !was_told && (engine.control.was_stopped() || has_lost_work) {
        eprintln!("headlet: the job's container was stopped from outside, as when {} restarts", engine.kind);
        return Ok(if code == 0 { 128 + Signal::SIGTERM as i32 } else { code.into() });
    }
    if let Some(why) = choice::shortcoming(&engine, false).filter(|_| code != 0 && !was_told) {
        eprintln!("headlet: note: {why}");
    }
    Ok(code.into())
}

fn begin_step(engine: &Engine, argv: &[OsText]) -> Result<Attendant> {
    let directory = std::env::current_dir().doing("find the job's directory")?;
    let exports = arguments::exports(&engine.plan, &std::env::vars_os().collect(), &directory);
    for (name, bytes) in [("variables", exports), ("script", shell::script_in(argv).unwrap_or_default())] {
        fs::write(engine.control.file(name), bytes).doing(format_args!("write the step's {name}"))?;
    }
    // By default Ctrl-P Ctrl-Q ends the engine's client, and so the step. Docker cannot be told to have no such keys, so
    // it gets some that no input has. It holds the first of them back until the next key comes.
    let detach_keys = match engine.kind {
        ContainerEngine::Podman => "--detach-keys=".into(),
        ContainerEngine::Docker => {
            (0..24).fold(String::from("--detach-keys=ctrl-^"), |keys, _| format!("{keys},{}", fastrand::alphanumeric()))
        }
    };
    let mut exec = engine.command(["exec", "--interactive", &detach_keys]);
    let is_terminal = engine.plan.has_terminal && std::io::IsTerminal::is_terminal(&std::io::stdin());
    exec.args(is_terminal.then_some("--tty")).arg("--workdir").arg(arguments::directory_inside(&directory));
    exec.args([&engine.name, "sh", &format!("{CONTROL}/step.sh")]).args(argv.iter().map(OsText::as_os_str));
    let step = Attendant::start(Some(exec.stdin(Stdio::inherit()))).doing(format_args!("run {}", engine.kind))?;
    step.note_in(&engine.mounts.in_work(STEP)).doing("note the job's step").map(|()| step)
}

/// Returns once the container is empty, or its leftovers have had their grace period. Says whether they were told to end.
fn end_leftovers(engine: &Engine, signals: &Signals, mut was_told: bool, waits: bool) -> bool {
    let Some(attached) = attendant::find(&engine.mounts.in_work(ATTACHED)) else { return was_told };
    // Otherwise the worker keeps the time.
    let deadline = (!was_told && !waits).then(|| Instant::now() + engine.plan.grace);
    let watch = engine.control.watch();
    tell_first_process(engine, "HUP");
    if deadline.is_some() {
        // Most steps leave nothing, and the container then ends before a look would have begun.
        attached.wait(Some(Instant::now() + EMPTY_CONTAINER_ENDS));
        if attached.is_alive() {
            ask_all_to_end(engine, deadline);
        }
        was_told = true;
    }
    while attached.is_alive() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let [_, _, has_died] = sys::readable(
            [attached.pidfd(), Some(signals.fd()), watch.as_ref().map(AsFd::as_fd)],
            if attached.pidfd().is_some() { left } else { Some(POLL_WITHOUT_PIDFD) },
        );
        if has_died {
            attached.wait(Some(Instant::now() + LAST_NEWS.limit));
            break;
        }
        if signals.next() == Some(Signal::SIGTERM) && !std::mem::replace(&mut was_told, true) {
            ask_all_to_end(engine, None);
        }
    }
    was_told
}

fn ask_all_to_end(engine: &Engine, deadline: Option<Instant>) {
    match engine.plan.kill_mode {
        KillMode::Tree | KillMode::Group => tell_first_process(engine, "USR1"),
        mode => signals::stop_in_turn(engine, mode == KillMode::Main, deadline),
    }
}

/// If it fails, the container has ended, or is killed when the grace period is over.
fn tell_first_process(engine: &Engine, signal: &str) {
    let _ = engine.ask(signals::SECONDS, &mut engine.command(["kill", "--signal", signal, &engine.name]));
}
