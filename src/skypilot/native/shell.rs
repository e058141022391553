//! The shells of a native job: starting each as Ray's worker would, logging it, and ending what it leaves.

use std::collections::HashSet;
use std::ffi::CString;
use std::io::{PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;

use super::{ADDRESS_VARIABLE, Ending, PRELUDE_VARIABLE};
use crate::model::caller::LimitName;
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::ProcessId;
use crate::model::task::{Phase, Step};
use crate::model::text::shell_word;
use crate::model::units::Amount;
use crate::model::verdict;
use crate::process::guests::Guests;
use crate::process::identity::{self, Process};
use crate::process::inheritance::{self, ChildSettings};
use crate::process::output::BoundedLog;
use crate::process::outsiders::Outsiders;
use crate::process::program::{self, Start};
use crate::process::sys::{self, Reaped, Signals, SingleThreaded, Status};
use crate::process::tree::Tree;
use crate::process::{MARKER, machine};
use crate::skypilot::files::open_shared;
use crate::skypilot::model::job::SkyJob;
use crate::skypilot::model::lines::{Lines, Logged};
use crate::skypilot::node::Node;
use crate::skypilot::processes::KILL_PATIENCE;

/// As often as SkyPilot's own clean-up lists a shell's descendants.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// What Ray gives its workers.
const NICENESS: i32 = 15;
const READ_AT_ONCE: u64 = 64 << 10;

pub struct Script<'a> {
    pub text: String,
    /// In each line's prefix.
    pub label: &'a str,
    pub log: PathBuf,
    pub is_setup: bool,
}

pub enum Ended {
    /// Negative for a signal, as in Python.
    With(i32),
    Cancelled,
}

pub struct Shells {
    alone: SingleThreaded,
    signals: Signals,
    ending: Ending,
    home: PathBuf,
    script_file: PathBuf,
    env: Environment,
    job_log: BoundedLog,
    output: Option<Output>,
    shell: Option<i32>,
    code: i32,
    is_setting_up: bool,
    /// How often TERM has come.
    times_told: u32,
}

/// The current shell's, until all that can write to it have gone.
struct Output {
    pipe: PipeReader,
    lines: Lines,
    log: BoundedLog,
}

impl Shells {
    /// From here on, TERM is a cancel, and nothing that is started can leave this process's tree.
    pub fn new(node: &Node, job: &SkyJob, cpus: Amount, ending: Ending) -> Result<Self> {
        let alone = SingleThreaded::check().doing("start the job")?;
        alone.reset_signals();
        nix::sys::prctl::set_child_subreaper(true).doing("become a subreaper")?;
        let as_under_ray = [("OMP_NUM_THREADS", (cpus.millis() / 1000).max(1).to_string())];
        let given = machine::environment().without(|name| name == PRELUDE_VARIABLE || name == ADDRESS_VARIABLE);
        Ok(Self {
            alone,
            signals: Signals::take(&[Signal::SIGTERM, Signal::SIGCHLD]).doing("handle signals")?,
            ending,
            home: node.home.clone(),
            script_file: node.program(job.id).with_extension("sh"),
            env: Environment::from_iter(as_under_ray).overlaid(&given),
            job_log: BoundedLog::new(open_shared(&node.run_log(job))?, None),
            output: None,
            shell: None,
            code: 0,
            is_setting_up: false,
            times_told: 0,
        })
    }

    pub fn times_told(&self) -> u32 {
        self.times_told
    }

    fn is_cancelled(&self) -> bool {
        self.times_told > 0
    }

    /// Adds a line of SkyPilot's own to the job's log.
    pub fn say(&mut self, line: &str) {
        self.job_log.append(line.as_bytes(), line.len() as u64);
    }

    /// Returns once the shell has exited and its output has ended, or at a cancel.
    ///
    /// As under skylet, what was still the shell's descendant ends with it, and what had detached lives on.
    pub fn run(&mut self, script: Script<'_>) -> Result<Ended> {
        self.attend(Some(Duration::ZERO));
        if !self.is_cancelled() {
            self.start(&script)?;
        }
        // SkyPilot may miss what is younger than one look, and setups that end in `nohup … &` count on that.
        let (mut attached, mut last_seen) = (HashSet::new(), HashSet::new());
        let mut look_at = Instant::now() + LOOK_EVERY;
        while let Some(shell) = self.shell.filter(|_| !self.is_cancelled()) {
            if look_at <= Instant::now() {
                let seen: HashSet<_> = descendants(&Tree::now(), shell).collect();
                // A shell that is exiting has handed its children on already.
                if identity::stat(shell).is_some_and(|stat| identity::is_live(&stat)) {
                    attached = &seen & &last_seen;
                    last_seen = seen;
                }
                look_at = Instant::now() + LOOK_EVERY;
            }
            self.attend(Some(look_at.saturating_duration_since(Instant::now())));
        }
        // To a shell that still runs, this makes the next TERM a cancel.
        let _ = std::fs::remove_file(&self.script_file);
        let ends_all = self.ending.ends_detached && !script.is_setup;
        self.end(|shells, process| !shells.is_cancelled() && (ends_all || attached.contains(process)));
        while self.output.is_some() && !self.is_cancelled() {
            self.attend(None);
        }
        Ok(if self.is_cancelled() { Ended::Cancelled } else { Ended::With(self.code) })
    }

    pub fn end_everything(&mut self) {
        if self.is_setting_up {
            // A setup runs in a second interactive shell, which would ignore TERM and go on.
            let tree = Guests::of_the_parent().tree_without_them(&[]);
            let shells = descendants(&tree, me()).filter(|process| identity::is_marked(process.pid, "/bin/bash\0-i\0"));
            for shell in shells.filter_map(Process::open) {
                shell.signal(Signal::SIGKILL);
            }
        }
        self.end(|_, _| true);
        self.pass_output_on();
        self.close_output();
    }

    fn start(&mut self, script: &Script<'_>) -> Result<()> {
        let path = &self.script_file;
        let file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        file.and_then(|mut file| file.write_all(script.text.as_bytes()))
            .doing(format_args!("write {}", path.display()))?;
        let log = BoundedLog::new(open_shared(&script.log)?, None);
        let (pipe, writer) = std::io::pipe().doing("make a pipe")?;
        let argv = ["/bin/sh", "-c", &format!("/bin/bash -i {}", shell_word(path.display()))];
        let step = Step { phase: Phase::Run, argv: argv.map(Into::into).into(), env: self.env.clone() };
        let marker = format!("{MARKER}={}", std::env::var(MARKER).unwrap_or_default());
        let with = Start {
            alone: self.alone,
            cgroup: None,
            input: None,
            cwd: &self.home,
            marker: &CString::new(marker).unwrap_or_default(),
            output: Some(writer.as_fd()),
            settings: &settings_as_under_ray(),
        };
        self.shell =
            Some(program::start(&step, &with, &[]).map_err(|end| Error::invalid(verdict::describe(&end)))?.pid);
        self.output = Some(Output { pipe, lines: Lines::new(script.label, std::process::id()), log });
        self.is_setting_up = script.is_setup;
        Ok(())
    }

    /// Waits for output, a child's end or a cancel, and takes in all that has happened.
    fn attend(&mut self, timeout: Option<Duration>) {
        let pipe = self.output.as_ref().map(|output| output.pipe.as_fd());
        let [has_signals, has_output] = sys::readable([Some(self.signals.fd()), pipe], timeout);
        if has_output && self.pass_output_on() == 0 {
            self.close_output();
        }
        while let Some(signal) = has_signals.then(|| self.signals.next()).flatten() {
            self.times_told += u32::from(signal == Signal::SIGTERM);
        }
        while let Some(Reaped::Child { pid, status, .. }) = has_signals.then(sys::reap) {
            if self.shell.take_if(|shell| *shell == pid).is_some() {
                self.code = match status {
                    Status::Exited(code) => code,
                    Status::Signaled(signal) => -signal,
                };
            }
        }
    }

    /// Logs what is in the pipe now, and says how much that was.
    fn pass_output_on(&mut self) -> u64 {
        let Some(output) = &mut self.output else { return 0 };
        let waiting = rustix::io::ioctl_fionread(&output.pipe).unwrap_or(0);
        let mut pipe = (&output.pipe).take(waiting);
        let mut bytes = Vec::new();
        while (&mut pipe).take(READ_AT_ONCE).read_to_end(&mut bytes).is_ok_and(|read| read > 0) {
            write(output.lines.push(&bytes), &mut output.log, &mut self.job_log);
            bytes.clear();
        }
        waiting
    }

    fn close_output(&mut self) {
        if let Some(mut output) = self.output.take() {
            write(output.lines.finish(), &mut output.log, &mut self.job_log);
            output.log.close_gap();
            self.job_log.close_gap();
        }
    }

    /// Ends the chosen descendants, and logs what they say meanwhile. An agent that the job started is none of them.
    fn end(&mut self, is_chosen: impl Fn(&Self, &ProcessId) -> bool) {
        let mut guests = Guests::of_the_parent();
        Outsiders { grace: self.ending.grace, asks_latecomers: false, patience: KILL_PATIENCE }.end(|_| {
            self.attend(Some(Duration::ZERO));
            descendants(&guests.tree_without_them(&[]), me()).filter(|process| is_chosen(self, process)).collect()
        });
    }
}

fn write(Logged { plain, prefixed }: Logged, own_log: &mut BoundedLog, job_log: &mut BoundedLog) {
    own_log.append(plain.as_bytes(), plain.len() as u64);
    job_log.append(prefixed.as_bytes(), prefixed.len() as u64);
}

fn me() -> i32 {
    std::process::id() as i32
}

fn descendants(tree: &Tree, root: i32) -> impl Iterator<Item = ProcessId> + use<> {
    let stats = tree.descendants(root).into_iter().filter_map(|process| identity::stat(process.pid));
    stats.filter(identity::is_live).map(|stat| identity::id_of(&stat))
}

/// SkyPilot raises Ray's limit on open files, and Ray lowers its workers' priority.
fn settings_as_under_ray() -> ChildSettings {
    let own = inheritance::current();
    let mut wanted = own.clone();
    wanted.niceness = own.niceness.max(NICENESS);
    wanted.limits.entry(LimitName::OpenFiles).and_modify(|limit| limit.soft = limit.hard.min(1 << 20));
    let umask = Mode::from_bits_truncate(inheritance::current_umask().unwrap_or(0o022));
    ChildSettings::new(umask, Some(&wanted), &own)
}
