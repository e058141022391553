//! One task inside a worker, from its first process until its tree is empty.

mod cleanups;
mod copying;
mod forced;
mod leftovers;
mod oom;
mod overlooked;
mod reservation;
mod streams;
mod warning;

use std::collections::VecDeque;
use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;

use self::forced::Forced;
use self::leftovers::Background;
pub use self::leftovers::only_starts_its_work;
pub use self::oom::OomCounter;
use super::controllers::TaskGroup;
use super::ending::{Ending, JobGroup};
use super::guests::Guests;
use super::helpers::Helpers;
use super::identity::Group;
use super::inheritance::ChildSettings;
use super::input::Feed;
use super::log_copy::LogCopy;
use super::memory::MemoryWatch;
use super::output::Output;
use super::port::ReservedPort;
use super::program::{self, Start, Started};
use super::protocol::FromWorker;
use super::stopping::Ranks;
use super::sys::{self, Reaped, SingleThreaded, Status};
use super::{cgroup, clock, patience};
use crate::model::caller::ProcessSettings;
use crate::model::environment::Environment;
use crate::model::ids::ProcessId;
use crate::model::job::Usage;
use crate::model::launch;
use crate::model::limits::CLEANUP_LIMIT;
use crate::model::task::{
    Closing, End, HandlerReply, Outcome, Phase, Programs, Progress, Step, StepReport, Stop, Task, Work,
};
use crate::model::text::OsText;
use crate::model::warning::Warning;

/// About what the store keeps of an attempt, beside its directory.
const ROW_BYTES: u64 = 1024;
const CLEANUP_WAS_CUT: &str = "the forced cancel cut a clean-up short, so something of it may be left";

/// What every task of one worker shares.
pub struct WorkerContext {
    pub alone: SingleThreaded,
    pub marker: CString,
    pub input_socket: Option<PathBuf>,
    /// Its agent, in claims on GPUs.
    pub claimant: String,
    pub cgroup: Option<PathBuf>,
    /// Whether that can give each task limits of its own.
    pub has_controllers: bool,
    /// For a task that has no caller's.
    pub umask: Mode,
    pub settings: ProcessSettings,
    pub oom: OomCounter,
}

impl WorkerContext {
    fn umask_of(&self, programs: &Programs) -> Mode {
        programs.umask.map_or(self.umask, Mode::from_bits_truncate)
    }
}

pub struct RunningTask {
    pub task: Task,
    steps: VecDeque<Step>,
    cleanups: VecDeque<Step>,
    /// The clean-up that is running.
    cleaning: Option<Step>,
    /// Until it starts.
    closing: Option<Closing>,
    is_closing: bool,
    /// It must then run once more, to take down what it can at once.
    closing_was_cut: bool,
    /// The CPU time of the closing step's first run.
    closing_progress: Option<patience::Progress<u64>>,
    /// By a forced cancel, and for good.
    cleanup_was_cut: bool,
    /// When the current clean-up began, or the wait for the last of its `--output`.
    stage_began: Instant,
    /// At any stage, unlike [`Outcome::stop`].
    pub was_stopped: bool,
    forced: Option<Forced>,
    spares_attendants: bool,
    has_attendants: bool,
    gave_up_on_attendants: bool,
    helpers: Helpers,
    output: Output,
    feed: Option<Feed>,
    /// What earlier attempts' output takes.
    disk_before: u64,
    port: Option<ReservedPort>,
    gpu_claims: Vec<UnixDatagram>,
    cgroup: Option<TaskGroup>,
    memory: Option<MemoryWatch>,
    /// The peak that the agent has heard of.
    told_memory: Option<u64>,
    job: JobGroup,
    /// Each step leads one.
    sessions: Vec<i32>,
    guests: Guests,
    /// The current step's first process, until it is reaped.
    main: Option<i32>,
    started: Option<Started>,
    /// Known once the last step is over, though its leftovers may not be.
    end: Option<End>,
    outcome: Outcome,
    /// The warning, until it has been sent.
    warning: Option<Warning>,
    warned_ranks: Ranks,
    /// Those whose warning was a TERM.
    had_term: Vec<ProcessId>,
    background: Background,
    /// When its time limit began to count.
    timed_from: Instant,
    deadline: Option<Instant>,
    ending: Option<Ending>,
    /// Messages for the agent that have not been sent yet.
    pub news: Vec<FromWorker>,
}

impl RunningTask {
    pub fn new(task: Task) -> Self {
        Self {
            deadline: task.timeout.map(|timeout| Instant::now() + timeout),
            guests: Guests::marked(task.guest_mark.clone()),
            sessions: Vec::new(),
            warning: task.options.warn,
            warned_ranks: Ranks::default(),
            had_term: Vec::new(),
            background: Background::default(),
            task,
            steps: VecDeque::new(),
            cleanups: VecDeque::new(),
            cleaning: None,
            closing: None,
            is_closing: false,
            closing_was_cut: false,
            spares_attendants: false,
            has_attendants: false,
            gave_up_on_attendants: false,
            helpers: Helpers::default(),
            closing_progress: None,
            cleanup_was_cut: false,
            stage_began: Instant::now(),
            was_stopped: false,
            forced: None,
            output: Output::Inherited,
            feed: None,
            timed_from: Instant::now(),
            disk_before: 0,
            port: None,
            gpu_claims: Vec::new(),
            cgroup: None,
            memory: None,
            told_memory: None,
            job: JobGroup { group: None, leader_alive: false },
            main: None,
            started: None,
            end: None,
            outcome: Outcome { started_at: Some(clock::wall()), ..Outcome::new(End::Exited(0), Default::default()) },
            ending: None,
            news: Vec::new(),
        }
    }

    /// Starts the task's first program.
    pub fn start_programs(&mut self, context: &WorkerContext) {
        match self
            .claim_gpus(context)
            .and_then(|()| self.open_streams(context))
            .and_then(|()| self.prepare_steps())
            .and_then(|()| self.set_limits(context))
            .and_then(|()| self.open_copy(context))
        {
            Ok(()) if self.is_opening_copy() => {}
            Ok(()) => self.next_step(context),
            Err(end) => self.fail(end),
        }
    }

    /// Takes the steps, and gives them what can be settled only now that they start.
    fn prepare_steps(&mut self) -> Result<(), End> {
        let Work::Programs(programs) = &mut self.task.work else { return Ok(()) };
        let mut ports = Environment::default();
        if !programs.port_variables.is_empty() {
            let port = ReservedPort::reserve().map_err(|error| program::cannot("find a free port", &error, 1))?;
            ports = programs.port_variables.iter().map(|name| (name, port.number.to_string())).collect();
            self.port = Some(port);
        }
        for step in programs.steps.iter_mut().chain(&mut programs.cleanups) {
            step.env = step.env.overlaid(&ports);
        }
        self.steps = std::mem::take(&mut programs.steps).into();
        self.cleanups = std::mem::take(&mut programs.cleanups).into();
        self.closing = programs.closing.take().map(|closing| *closing);
        self.spares_attendants = self.closing.is_some();
        Ok(())
    }

    /// Takes a process that is already running the task as its main one.
    pub fn follow(&mut self, pid: i32) {
        self.main = Some(pid);
        self.job = JobGroup { group: Group::led_by(pid), leader_alive: true };
        self.sessions.push(pid);
        self.announce();
    }

    fn announce(&mut self) {
        if let Some(pid) = self.main.filter(|_| self.cleaning.is_none()) {
            self.announce_as(pid);
        }
    }

    fn announce_as(&mut self, pid: i32) {
        let (phase, log_offset) = (self.outcome.phase, self.outcome.log_offset.unwrap_or(0));
        self.news.push(FromWorker::Began(Progress { phase, pid, log_offset, peak_memory: self.told_memory }));
    }

    fn enter(&mut self, phase: Phase) {
        if !phase.counts_towards_time_limit() {
            self.deadline = None;
        } else if !self.outcome.phase.counts_towards_time_limit() {
            self.timed_from = Instant::now();
            self.deadline = self.task.timeout.map(|timeout| self.timed_from + timeout);
        }
        self.outcome.phase = phase;
    }

    pub fn set_time_limit(&mut self, limit: Option<Duration>) {
        let is_ahead =
            |warning: &Warning| limit.is_some_and(|limit| limit > self.timed_from.elapsed() + warning.before);
        self.warning = self.warning.or(self.task.options.warn.filter(is_ahead));
        self.task.timeout = limit;
        if self.cleaning.is_none() && self.outcome.phase.counts_towards_time_limit() {
            self.deadline = limit.map(|limit| self.timed_from + limit);
        }
    }

    fn report_file(&self) -> Option<&Path> {
        if let Work::Programs(programs) = &self.task.work {
            programs.report.as_ref().map(OsText::as_path)
        } else {
            None
        }
    }

    /// Takes in what the current step has reported.
    pub fn read_report(&mut self) {
        let json = self.report_file().and_then(|file| std::fs::read(file).ok());
        let Some(report) = json.and_then(|json| serde_json::from_slice::<Box<StepReport>>(&json).ok()) else { return };
        if self.outcome.report.as_ref() == Some(&report) {
            return;
        }
        if let Some(gpus) = &report.gpus {
            for step in self.steps.iter_mut().chain(&mut self.cleanups) {
                launch::reassign_gpus(step, gpus);
            }
        }
        if let Some(phase) = report.phase.filter(|&phase| phase.counts_towards_time_limit() && self.cleaning.is_none())
        {
            self.enter(phase);
            self.announce();
        }
        self.news.push(FromWorker::Reported(report.clone()));
        self.outcome.report = Some(report);
    }

    pub fn fail(&mut self, end: End) {
        let ran_something = self.job.group.is_some();
        self.end = Some(match end {
            End::NeverStarted { problem } if ran_something => {
                End::CannotStart { code: 126, problem: problem.unwrap_or_default() }
            }
            end => end,
        });
        self.cleanups.retain(|_| ran_something);
        self.closing.take_if(|_| !ran_something);
    }

    /// The handler has answered. Says whether the task is over, though its runner lives on.
    pub fn answered(&mut self, reply: HandlerReply, runner_exits: bool) -> Option<Outcome> {
        self.end = Some(End::Replied(reply));
        (!runner_exits && self.ending.is_none() && self.close_copy()).then(|| self.conclude())
    }

    fn next_step(&mut self, context: &WorkerContext) {
        let Some(step) = self.steps.pop_front() else { return self.end = Some(End::Exited(0)) };
        self.enter(step.phase);
        self.note_command(&step);
        if let Err(end) = self.spawn(&step, context) {
            self.fail(end);
        }
    }

    fn spawn(&mut self, step: &Step, context: &WorkerContext) -> Result<(), End> {
        let Work::Programs(programs) = &self.task.work else { return Ok(()) };
        let umask = context.umask_of(programs);
        // The task may have deleted its directory.
        let must_start = self.is_closing || step.phase.must_complete();
        let with = Start {
            alone: context.alone,
            cwd: if must_start { Path::new("/") } else { programs.cwd.as_path() },
            marker: &context.marker,
            input: self
                .feed
                .as_ref()
                .filter(|_| step.phase == Phase::Run && self.cleaning.is_none())
                .map(|feed| feed.theirs.as_fd()),
            output: self.output.for_task(),
            cgroup: self.cgroup.as_ref().map(TaskGroup::entrance),
            settings: &ChildSettings::new(umask, programs.caller.as_ref(), &context.settings),
        };
        let started = match &programs.account {
            Some(account) => program::start_as(account, step, &with, &programs.folder_variables)?,
            None => program::start(step, &with, &programs.folder_variables)?,
        };
        self.follow(started.pid);
        self.started = Some(started);
        Ok(())
    }

    /// Cuts the task short. `grace` replaces its own, and a cancel with none at all is a forced one.
    pub fn stop(&mut self, why: Stop, grace: Option<Duration>) {
        self.was_stopped = true;
        if why == Stop::Cancelled && grace == Some(Duration::ZERO) && self.forced.is_none() {
            self.force();
        }
        if self.ending.is_none() {
            self.wake_attendants();
        }
        let goes_on = self.outlasts(why) || self.is_closing_copy();
        let grace = grace.unwrap_or(self.task.grace);
        match &mut self.ending {
            // Either it is being stopped already, or it is over and only leftovers remain.
            Some(ending) => ending.shorten_grace(grace),
            None if goes_on => {}
            None => {
                self.outcome.stop = self.outcome.stop.or(Some(why).filter(|_| self.cleaning.is_none()));
                self.thaw_terminal();
                let tree = self.tree();
                self.ending = Some(Ending::begin_after(&self.had_term, &tree, self.job, self.task.kill_mode, grace));
            }
        }
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(group) = self.job.group.filter(|_| self.job.leader_alive) {
            group.signal(signal);
        }
    }

    /// When `advance` must be called even if no child ends.
    pub fn due(&self) -> Option<Instant> {
        if self.is_opening_copy() || self.is_closing_copy() {
            return self.copy_due().into_iter().chain(self.deadline.filter(|_| self.is_opening_copy())).min();
        }
        let step = self.ending.as_ref().map(Ending::due).or(self.warning_due()).or(self.deadline);
        let memory = self.memory.as_ref().map(|watch| watch.due);
        [step, memory, self.hang_up_due(), self.copy_due(), self.reader_due(), self.closing_due()]
            .into_iter()
            .flatten()
            .min()
    }

    /// It must also be called when one of these is readable.
    pub fn awaited(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let copy = self.output.copy().and_then(LogCopy::fd);
        self.ending.iter().flat_map(Ending::pidfds).chain(self.warned_ranks.pidfds()).chain(copy)
    }

    /// Reaps what has ended and acts on the rest. Returns the outcome once the tree is empty.
    pub fn advance(&mut self, context: &mut WorkerContext) -> Option<Outcome> {
        self.warned_ranks.check();
        if self.is_opening_copy() {
            self.keep_time();
        }
        self.advance_copy(context);
        if self.is_opening_copy() {
            return None;
        }
        self.give_up_on_a_late_reader();
        while self.reap(context) && self.reader_due().is_none() {
            let needed_kill = self.ending.take().is_some_and(|ending| ending.needed_kill());
            self.outcome.needed_kill |= needed_kill;
            if !self.start_next_cleanup(needed_kill, context) {
                return self.close_copy().then(|| self.conclude());
            }
        }
        self.watch_memory();
        if self.ending.is_none() && self.main.is_none() {
            self.see_to_leftovers(context.alone);
        }
        if self.warning_due().is_some_and(|due| due <= Instant::now()) {
            self.warn();
        }
        self.keep_time();
        if self.ending.as_mut()?.only_waits() && self.hang_up_due().is_none() {
            return None;
        }
        self.escalate(context);
        None
    }

    fn keep_time(&mut self) {
        let is_late = self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        if self.ending.is_none() && (is_late || self.closing_stands_still()) {
            self.note_lateness();
            self.stop(Stop::TimedOut(self.task.timeout.unwrap_or(CLEANUP_LIMIT)), None);
        }
    }

    fn escalate(&mut self, context: &WorkerContext) {
        let tree = self.tree();
        self.hang_up_on_a_lone_shell(&tree);
        let group = self.cgroup.as_ref().map(|group| group.path.as_path()).or(context.cgroup.as_deref());
        let group = group.filter(|_| !self.overlooks_any());
        let Some(ending) = &mut self.ending else { return };
        if let Some(own) = group.filter(|_| ending.needed_kill() && self.cgroup.is_none()) {
            for &helper in self.helpers.pids() {
                let _ = cgroup::move_out(own, helper);
            }
        }
        if self.forced.is_some_and(Forced::is_overdue) {
            ending.note_overdue();
        }
        let (survivors, killing_for) = (ending.escalate(&tree, self.job, group), ending.killing_for());
        if !self.suspect_attendants(killing_for) {
            self.news.extend(survivors.map(FromWorker::Stalled));
        }
    }

    /// Says whether the tree is empty, guests, attendants and helpers aside.
    fn reap(&mut self, context: &mut WorkerContext) -> bool {
        loop {
            let (pid, status, usage) = match sys::reap() {
                Reaped::Child { pid, status, usage } => (pid, status, usage),
                Reaped::Running => {
                    let is_empty = self.main.is_none() && self.has_only_overlooked();
                    self.outcome.has_guests = is_empty && self.guests.any();
                    return is_empty;
                }
                Reaped::Empty => {
                    self.outcome.has_guests = false;
                    self.has_attendants = false;
                    return true;
                }
            };
            self.outcome.usage.add(usage);
            if let Some(ending) = &mut self.ending {
                ending.forget(pid);
            }
            if self.main.take_if(|main| *main == pid).is_some() {
                self.job.leader_alive = false;
                self.read_report();
                self.main_ended(status, context);
            } else if self.helpers.forget(pid) {
                self.helper_ended(pid, status);
            } else {
                self.orphan_ended(pid, status, context.alone);
            }
        }
    }

    fn main_ended(&mut self, status: Status, context: &mut WorkerContext) {
        const KILL: i32 = Signal::SIGKILL as i32;
        const KILLED_BELOW_A_SHELL: i32 = 128 + KILL;
        let unprovoked = self.ending.is_none();
        if self.end.is_none() {
            self.note_overrun();
        }
        if self.is_closing && status == Status::Exited(0) {
            self.outcome.unclosed = None;
        }
        self.closing_was_cut = self.is_closing_patiently() && (!unprovoked || matches!(status, Status::Signaled(_)));
        if self.task.spares_leftovers && unprovoked && matches!(status, Status::Exited(_)) {
            self.guests.admit_all();
        }
        let never_began = self.started.take().and_then(Started::failure);
        match status {
            _ if self.end.is_some() => {}
            _ if let Some(end) = never_began => self.fail(end),
            Status::Exited(0) if unprovoked && matches!(self.task.work, Work::Programs(_)) => self.next_step(context),
            Status::Signaled(KILL) | Status::Exited(KILLED_BELOW_A_SHELL) if unprovoked && context.oom.has_risen() => {
                self.end = Some(End::Signaled { signal: KILL, out_of_memory: true });
            }
            Status::Exited(code) if matches!(self.task.work, Work::Call(_)) => {
                self.end = Some(End::Unknown {
                    problem: format!("its process exited with code {code} before the handler returned"),
                });
            }
            Status::Exited(code) => self.end = Some(End::Exited(code)),
            Status::Signaled(signal) => self.end = Some(End::Signaled { signal, out_of_memory: false }),
        }
    }

    fn conclude(&mut self) -> Outcome {
        let _ = self.report_file().map(std::fs::remove_file);
        if let Some(relay) = self.output.relay() {
            relay.finish(&mut self.outcome);
        }
        if let Work::Programs(Programs { account: Some(_), cwd, .. }) = &self.task.work {
            let row = ROW_BYTES + cwd.as_bytes().len() as u64 + self.task.options.values_bytes;
            self.outcome.usage.disk_bytes = row + self.output.disk_taken().saturating_sub(self.disk_before);
        }
        self.outcome.has_guests |= self.helpers.dismiss();
        if self.cleanup_was_cut {
            let warning = &mut self.outcome.report.get_or_insert_default().warning;
            *warning = Some(Vec::from_iter(warning.as_deref().into_iter().chain([CLEANUP_WAS_CUT])).join("; "));
        }
        // The next job may start as soon as the agent hears of this.
        self.feed = None;
        self.port = None;
        self.gpu_claims.clear();
        self.cgroup = None;
        let peak_memory = self.memory.take().map_or(0, |watch| watch.peak);
        self.outcome.usage.add(Usage { peak_memory, ..Usage::default() });
        let end = self.end.take().unwrap_or_else(|| End::Unknown { problem: "its exit status was lost".into() });
        let reported = self.outcome.report.as_ref().and_then(|report| report.unclosed.clone());
        self.outcome.unclosed = self.outcome.unclosed.take().or(reported);
        Outcome { end, ended_at: clock::wall(), ..self.outcome.clone() }
    }
}
