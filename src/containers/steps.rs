//! The steps that start a container, run one of the task's own steps in it, and remove it.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::signal::Signal;

use super::arguments::{self, CONTROL, Setting};
use super::engine::{self, Engine};
use super::{ContainerEngine, signals};
use crate::model::environment::Environment;
use crate::model::error::{Doing, Result, require};
use crate::model::shell;
use crate::model::task_spec::{KillMode, Leftovers};
use crate::model::text::OsText;
use crate::mounts::plan::MountPlan;
use crate::mounts::{close, may_allow_others};
use crate::process::attendant::{self, Attendant};
use crate::process::identity::POLL_WITHOUT_PIDFD;
use crate::process::sys::{self, Signals};
use crate::process::{machine, only_starts_its_work};

const SCRIPTS: [(&str, &str); 4] = [
    ("first_process.sh", include_str!("first_process.sh")),
    ("step.sh", include_str!("step.sh")),
    ("look.sh", include_str!("look.sh")),
    ("sudo", include_str!("sudo.sh")),
];
/// Names the attendant that lasts as long as the container, and passes its output on.
const ATTACHED: &str = "attached";
/// Names the attendant of the step that is running.
const STEP: &str = "step";
const EMPTY_CONTAINER_ENDS: Duration = Duration::from_millis(300);
/// Those that a cancel, a terminal or `--warn` may send.
const PASSED_ON: [Signal; 10] = {
    use Signal::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2, SIGWINCH, SIGXCPU};
    [SIGTERM, SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGXCPU, SIGWINCH]
};

pub fn start() -> Result<i32> {
    let engine = Engine::of_this_attempt()?;
    let Engine { plan, mounts, kind, name } = &engine;
    require(*kind != ContainerEngine::Docker || !mounts.mounts_buckets() || may_allow_others(), || {
        "docker's daemon may not look into a bucket that you mount; add the line user_allow_other to /etc/fuse.conf, \
         or use `mode: COPY`"
            .into()
    })?;
    let image = engine.fetch_image()?;
    let control = engine.control();
    write_scripts(&control).doing(format_args!("write {}", control.display()))?;
    let env: Environment = std::env::vars_os().collect();
    let gpus = arguments::gpus(&env);
    let setting = Setting {
        engine: *kind,
        name,
        directory: &std::env::current_dir().doing("find the job's directory")?,
        control: &control,
        binds: &mounts.prepared()?.binds,
        gpus: &gpus,
        keeps_cgroup: engine.keeps_cgroup(),
        memory: machine::memory().0,
        limits: limits(),
    };
    let failed = || {
        let advice = match (gpus.is_empty(), kind) {
            (true, _) => "",
            (false, ContainerEngine::Podman) => ". For GPUs it needs `nvidia-ctk cdi generate` to have been run",
            (false, ContainerEngine::Docker) => ". For GPUs it needs the NVIDIA Container Toolkit",
        };
        format!("cannot start a container of {image}, which must have `sh`; {kind} says why above{advice}")
    };
    engine.note_use()?;
    let mut create = engine.command(["create"]);
    create.args(arguments::creation(plan, &setting)).args([&image, &format!("{CONTROL}/first_process.sh")]);
    require(create.stdout(Stdio::null()).status().doing(format_args!("run {kind}"))?.success(), failed)?;
    let attached = Attendant::start(Some(&mut engine.command(["start", "--attach", name])));
    let attached = attached.doing(format_args!("run {kind}"))?;
    attached.note_in(&mounts.in_work(ATTACHED)).doing("note the job's container")?;
    require(attached.wait_until(|| control.join("started").exists()), failed).map(|()| 0)
}

fn write_scripts(control: &Path) -> std::io::Result<()> {
    fs::create_dir_all(control)?;
    for (name, script) in SCRIPTS {
        fs::write(control.join(name), script)?;
        fs::set_permissions(control.join(name), Permissions::from_mode(0o755))?;
    }
    Ok(())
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
    while sys::readable([Some(step.ended()), Some(signals.fd())], None) != [true, false] {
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
    let code = step.code();
    if is_last || was_told || code != 0 {
        let waits = match engine.plan.leftovers {
            Leftovers::Auto => is_last && code == 0 && only_starts_its_work(&argv, Path::new("."), None),
            other => is_last && other == Leftovers::Wait,
        };
        end_leftovers(&engine, &signals, was_told, waits);
    }
    Ok(code.into())
}

fn begin_step(engine: &Engine, argv: &[OsText]) -> Result<Attendant> {
    let directory = std::env::current_dir().doing("find the job's directory")?;
    let exports = arguments::exports(&engine.plan, &std::env::vars_os().collect(), &directory);
    for (name, bytes) in [("variables", exports), ("script", shell::script_in(argv).unwrap_or_default())] {
        fs::write(engine.control().join(name), bytes).doing(format_args!("write the step's {name}"))?;
    }
    // By default Ctrl-P Ctrl-Q ends the engine's client, and so the step. Docker cannot be told to have no such keys.
    let detach_keys = match engine.kind {
        ContainerEngine::Podman => "--detach-keys=",
        ContainerEngine::Docker => "--detach-keys=ctrl-^,ctrl-@,ctrl-_,ctrl-^,ctrl-@,ctrl-_",
    };
    let mut exec = engine.command(["exec", "--interactive", detach_keys]);
    let is_terminal = engine.plan.has_terminal && std::io::IsTerminal::is_terminal(&std::io::stdin());
    exec.args(is_terminal.then_some("--tty")).arg("--workdir").arg(arguments::directory_inside(&directory));
    exec.args([&engine.name, "sh", &format!("{CONTROL}/step.sh")]).args(argv.iter().map(OsText::as_os_str));
    let step = Attendant::start(Some(exec.stdin(Stdio::inherit()))).doing(format_args!("run {}", engine.kind))?;
    step.note_in(&engine.mounts.in_work(STEP)).doing("note the job's step").map(|()| step)
}

/// Returns once the container is empty, or its leftovers have had their grace period.
fn end_leftovers(engine: &Engine, signals: &Signals, mut was_told: bool, waits: bool) {
    let Some(attached) = attendant::find(&engine.mounts.in_work(ATTACHED)) else { return };
    // Otherwise the worker keeps the time.
    let deadline = (!was_told && !waits).then(|| Instant::now() + engine.plan.grace);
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
        sys::readable(
            [attached.pidfd(), Some(signals.fd())],
            if attached.pidfd().is_some() { left } else { Some(POLL_WITHOUT_PIDFD) },
        );
        if signals.next() == Some(Signal::SIGTERM) && !std::mem::replace(&mut was_told, true) {
            ask_all_to_end(engine, None);
        }
    }
}

fn ask_all_to_end(engine: &Engine, deadline: Option<Instant>) {
    match engine.plan.kill_mode {
        KillMode::Tree | KillMode::Group => tell_first_process(engine, "TERM"),
        mode => signals::stop_in_turn(engine, mode == KillMode::Main, deadline),
    }
}

/// It fails only if the container has ended.
fn tell_first_process(engine: &Engine, signal: &str) {
    let _ = engine.quietly(["kill", "--signal", signal, &engine.name]);
}

/// Comes before the user's clean-up. If the engine is in trouble, [`close`] goes on trying.
pub fn remove() -> Result<i32> {
    Ok(i32::from(!try_to_remove(4)?))
}

/// The closing step. It returns only once there is no such container, unless it has been cut short.
pub fn close() -> Result<i32> {
    let is_gone = try_to_remove(if close::is_cut_short() { 1 } else { usize::MAX });
    let code = close::run()?;
    Ok(if is_gone? { code } else { 1 })
}

/// It may run after a killed worker, or twice.
fn try_to_remove(tries: usize) -> Result<bool> {
    let note = MountPlan::read()?.in_work(engine::IN_USE);
    if !note.exists() {
        return Ok(true);
    }
    let engine = Engine::of_this_attempt()?;
    // The engine's client would complain in the log that its container has gone.
    attendant::stop(&engine.mounts.in_work(STEP), Duration::from_millis(200));
    for failures in 0..tries {
        let removed = match engine.kind {
            ContainerEngine::Podman => engine.quietly(["rm", "--force", "--volumes", "--time=0", &engine.name]),
            ContainerEngine::Docker => engine.quietly(["rm", "--force", "--volumes", &engine.name]),
        };
        let Some(problem) = removed.err().filter(|problem| !problem.to_lowercase().contains("no such container"))
        else {
            // Its last output may still be on the way.
            if let Some(attached) = attendant::find(&engine.mounts.in_work(ATTACHED)) {
                attached.wait(Some(Instant::now() + Duration::from_secs(5)));
            }
            // A step that never began has left its variables there.
            let _ = fs::remove_dir_all(engine.control());
            let _ = fs::remove_file(note);
            return Ok(true);
        };
        if failures + 1 == tries.min(5) {
            eprintln!("headlet: cannot remove the container {} yet: {problem}", engine.name);
        }
        std::thread::sleep(Duration::from_millis(100 << failures.min(7)));
    }
    Ok(false)
}
