//! A worker: a subreaper that runs one task at a time, and outlives the agent while a job runs.

use std::ffi::CString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};

use super::handlers::Handlers;
use super::input::Feed;
use super::lease::HeldLease;
use super::protocol::{self, FromWorker, Recycling, ToWorker};
use super::record::{Record, RecordFile};
use super::run::{OomCounter, RunningTask, WorkerContext};
use super::runner::Runner;
use super::sys::{self, Reaped, Signals, SingleThreaded};
use super::{MARKER, cgroup, controllers, identity, inheritance, program};
use crate::model::caller::TiedTo;
use crate::model::ids::{ProcessId, TaskId, WorkerId, WorkerName};
use crate::model::task::{Call, End, Outcome, Stop, Task, Work};
use crate::store::home::{self, Home};
use crate::store::room::reserve::is_lack_of_room;

/// Tells a worker to make its socket again, should someone have deleted it.
pub const REBIND: Signal = Signal::SIGHUP;

/// A forced cancel, for a worker that has no agent, as on another node.
const FORCE: Signal = Signal::SIGUSR2;

/// News is held back this long, so that a short task wakes the agent once and not twice.
const NEWS_DELAY: Duration = Duration::from_millis(3);

/// The same within a lease, whose tasks are meant to wake it once in all.
const NEWS_DELAY_IN_A_LEASE: Duration = Duration::from_millis(25);

/// What a worker starts with.
pub struct WorkerSetup<'a> {
    pub alone: SingleThreaded,
    pub name: WorkerName,
    pub boot: &'a str,
    pub cgroup: Option<PathBuf>,
    pub has_controllers: bool,
    /// Without one, the worker keeps no files and cannot be adopted.
    pub home: Option<&'a Home>,
    pub handlers: &'a Handlers,
    pub recycling: Recycling,
}

struct Files<'a> {
    home: &'a Home,
    record: RecordFile,
    listener: UnixListener,
}

struct WorkerProcess<'a> {
    id: WorkerId,
    context: WorkerContext,
    signals: Signals,
    files: Option<Files<'a>>,
    unrecorded: Option<String>,
    agent: Option<UnixStream>,
    run: Option<RunningTask>,
    lease: HeldLease,
    /// What an adopting agent must be told of the current task.
    told: Vec<FromWorker>,
    news_due: Option<Instant>,
    runner: Option<Runner>,
    handlers: &'a Handlers,
    recycling: Recycling,
    /// Whether the record holds an outcome that the agent may not have stored.
    has_outcome: bool,
    leaving: bool,
}

/// The worker's whole life. Returns its exit code.
pub fn serve(setup: WorkerSetup<'_>, agent: UnixStream) -> i32 {
    let home = setup.home;
    let name = setup.name;
    match WorkerProcess::set_up(setup) {
        Ok(mut worker) => {
            worker.greet(agent);
            worker.work();
            drop(worker);
            // Only guests and stuck helpers can be left. A worker that has a home has a spawner above it, which would kill them.
            while home.is_some() && nix::sys::wait::wait() != Err(nix::errno::Errno::ECHILD) {}
        }
        Err(error) => {
            if let Some(home) = home {
                home.remove_worker_files(name);
            }
            let _ = protocol::send(&agent, &FromWorker::SetupFailed { problem: error.to_string() });
        }
    }
    0
}

impl<'a> WorkerProcess<'a> {
    fn set_up(setup: WorkerSetup<'a>) -> io::Result<Self> {
        let WorkerSetup { alone, name, home, handlers, recycling, .. } = setup;
        nix::unistd::setsid()?;
        nix::sys::prctl::set_child_subreaper(true)?;
        nix::sys::prctl::set_name(c"headlet-worker")?;
        let signals = Signals::take(&[
            Signal::SIGCHLD,
            Signal::SIGTERM,
            Signal::SIGINT,
            Signal::SIGQUIT,
            Signal::SIGUSR1,
            FORCE,
            REBIND,
        ])?;
        let cgroup = setup.cgroup.filter(|cgroup| cgroup::create_and_join(cgroup).is_ok());
        let has_controllers =
            setup.has_controllers && cgroup.as_deref().is_some_and(|cgroup| controllers::divide(cgroup).is_ok());
        let me = identity::stat(std::process::id() as i32).ok_or_else(|| io::Error::other("/proc is not mounted"))?;
        let id = WorkerId { name, boot: setup.boot.into(), process: identity::id_of(&me), cgroup: cgroup.clone() };
        let umask = umask(Mode::from_bits_truncate(0o077));
        let files = home.map(|home| -> io::Result<_> {
            let record = RecordFile::create(&home.worker_record(name))?;
            record.write(&Record::of(id.clone(), None))?;
            Ok(Files { home, record, listener: home::listen(&home.worker_socket(name))? })
        });
        // The way out of a full disk may take a request: the admin policy's, or a shared agent's look at a user's files.
        let (files, unrecorded) = match (files.transpose(), home) {
            (Err(error), Some(home)) if is_lack_of_room(&error) => {
                home.remove_worker_files(name);
                (None, Some(error.to_string()))
            }
            (files, _) => (files?, None),
        };
        let marker = CString::new(format!("{MARKER}={name}"))?;
        Ok(Self {
            id,
            context: WorkerContext {
                alone,
                marker,
                input_socket: home.map(|home| home.input_socket(name)),
                claimant: home.map(super::gpu_claims::claimant).unwrap_or_default(),
                cgroup,
                has_controllers,
                umask,
                settings: inheritance::current(),
                oom: OomCounter::default(),
            },
            signals,
            files,
            unrecorded,
            agent: None,
            run: None,
            lease: HeldLease::default(),
            told: Vec::new(),
            news_due: None,
            runner: None,
            handlers,
            recycling,
            has_outcome: false,
            leaving: false,
        })
    }

    fn work(&mut self) {
        while self.run.is_some() || (self.agent.is_some() && !self.leaving) {
            let feed = self.run.as_ref().and_then(RunningTask::feed);
            let due = self
                .run
                .as_ref()
                .and_then(RunningTask::due)
                .into_iter()
                .chain(feed.and_then(Feed::due))
                .chain(self.news_due)
                .chain(self.lease.due())
                .chain(self.unwatched_caller().map(|_| Instant::now() + TiedTo::LOOK_EVERY))
                .min();
            let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
            let listener = self.files.as_ref().map(|files| files.listener.as_fd());
            let reading = |fd| (fd, PollFlags::POLLIN);
            let sources = [
                self.agent.as_ref().map(AsFd::as_fd).map(reading),
                self.runner.as_ref().map(Runner::fd).map(reading),
                Some(reading(self.signals.fd())),
                listener.map(reading),
                self.run.as_ref().and_then(RunningTask::output).map(reading),
                feed.map(Feed::listener).map(reading),
                feed.and_then(Feed::awaited).map(|fd| (fd, PollFlags::POLLOUT)),
            ];
            let [ordered, answered, signalled, called, printed, fed, _] = match &self.run {
                Some(run) => sys::ready_or(sources, run.awaited(), timeout),
                None => sys::rest_until_ready(sources),
            };
            if fed && let Some(run) = &mut self.run {
                run.receive_input();
            }
            if printed && let Some(run) = &mut self.run {
                run.pass_output_on();
            }
            if answered {
                self.take_answer();
            }
            if signalled {
                self.take_signal();
            }
            // All of the last agent's orders are read first, so that the next one is told of a task that they started.
            if ordered {
                self.take_order();
            } else if called {
                self.take_call();
            }
            self.advance();
            if let Some(run) = &mut self.run {
                run.pass_input_on();
            }
        }
        self.end_runner();
        if let Some(files) = &self.files {
            let _ = std::fs::remove_file(files.home.worker_socket(self.id.name));
            if self.has_outcome {
                let _ = files.record.sync();
            }
        }
    }

    fn greet(&mut self, agent: UnixStream) {
        let hello = FromWorker::Hello {
            version: protocol::VERSION,
            worker: self.id.clone(),
            unrecorded: self.unrecorded.clone(),
        };
        let lease = self.run.as_ref().map(|run| self.lease.take_news(run.task.id));
        let mut all = std::iter::once(hello).chain(lease.into_iter().flatten()).chain(self.told.iter().cloned());
        let greeted = all.try_for_each(|message| protocol::send(&agent, &message));
        self.agent = greeted.is_ok().then_some(agent);
    }

    fn take_call(&mut self) {
        let Some(Ok((caller, _))) = self.files.as_ref().map(|files| files.listener.accept()) else { return };
        if !rustix::net::sockopt::socket_peercred(&caller).is_ok_and(|peer| home::may_connect(peer.uid.as_raw())) {
            return;
        }
        // Only one agent holds the lock, so the last one is gone even if its socket is not.
        self.lose_agent();
        if self.run.as_ref().is_some_and(|run| run.task.is_durable()) {
            self.greet(caller);
        }
    }

    fn lose_agent(&mut self) {
        self.agent = None;
        self.lease.lose_agent();
        if let Some(run) = self.run.as_mut().filter(|run| !run.task.is_durable()) {
            run.stop(Stop::Cancelled, None);
        }
    }

    /// The process that the job is tied to, while no agent is there to notice its end.
    fn unwatched_caller(&self) -> Option<&TiedTo> {
        let run = self.run.as_ref().filter(|run| self.agent.is_none() && !run.was_stopped)?;
        let Work::Programs(programs) = &run.task.work else { return None };
        programs.tied_to.as_deref().filter(|caller| caller.is_in_sight(&self.id.boot))
    }

    fn take_order(&mut self) {
        let Some(Ok(order)) = self.agent.as_ref().map(protocol::receive) else { return self.lose_agent() };
        if matches!(order, ToWorker::Kill { .. } | ToWorker::Recall) {
            self.lease.give_back();
        }
        match (order, &mut self.run) {
            (ToWorker::Run(task), None) if !self.leaving => self.begin(*task),
            (ToWorker::RunLease(task, followers), None) if !self.leaving => {
                self.lease = HeldLease::new(followers);
                if let Some(files) = &mut self.files {
                    files.record.begin_lease();
                }
                self.begin(*task);
            }
            (ToWorker::Kill { task, grace }, Some(run)) if run.task.id == task => run.stop(Stop::Cancelled, grace),
            (ToWorker::SetTimeLimit { task, limit }, Some(run)) if run.task.id == task => run.set_time_limit(limit),
            (ToWorker::Signal(signal), Some(run)) => {
                if let Ok(signal) = Signal::try_from(signal) {
                    run.signal(signal);
                }
            }
            (ToWorker::Exit, None) => {
                if let Some(files) = self.files.take() {
                    files.home.remove_worker_files(self.id.name);
                }
                self.leaving = true;
            }
            _ => {}
        }
    }

    fn take_signal(&mut self) {
        match (self.signals.next(), &mut self.files) {
            (Some(REBIND), Some(files)) => {
                if let Ok(listener) = home::listen(&files.home.worker_socket(self.id.name)) {
                    files.listener = listener;
                }
            }
            (Some(signal @ (Signal::SIGTERM | Signal::SIGINT | Signal::SIGQUIT)), _) => {
                self.leaving = true;
                self.lease.give_back();
                let grace = (signal == Signal::SIGQUIT).then_some(Duration::ZERO);
                if let Some(run) = &mut self.run {
                    run.stop(Stop::WorkerStopped, grace);
                }
            }
            (Some(FORCE), _) => {
                self.lease.give_back();
                if let Some(run) = &mut self.run {
                    run.stop(Stop::Cancelled, Some(Duration::ZERO));
                }
            }
            (Some(Signal::SIGUSR1), _) => {
                if let Some(run) = &mut self.run {
                    run.read_report();
                }
            }
            _ => {}
        }
    }

    fn take_answer(&mut self) {
        let answer = self.runner.as_ref().and_then(|runner| runner.answer().ok());
        let Some(run) = &mut self.run else { return self.end_runner() };
        let runner_exits = answer.as_ref().is_none_or(|answer| answer.is_last);
        if runner_exits {
            self.runner = None;
        }
        if let Some(outcome) = answer.and_then(|answer| run.answered(answer.reply, runner_exits)) {
            self.finish(outcome);
        }
    }

    fn begin(&mut self, task: Task) {
        self.has_outcome = false;
        self.context.oom.note();
        let mut run = RunningTask::new(task);
        match (self.record(&run.task, None, None), &run.task.work) {
            (Err(error), _) => run.fail(program::cannot("write the worker's record", &error, 1)),
            (Ok(()), Work::Programs(_)) => {
                // Only with no other child does `ECHILD` prove that the task has left nothing.
                self.end_runner();
                run.start_programs(&self.context);
            }
            (Ok(()), Work::Call(call)) => match self.call(call, &run.task) {
                Ok(pid) => run.follow(pid),
                Err(error) => run.fail(program::cannot("start the handler", &error, 1)),
            },
        }
        self.run = Some(run);
    }

    fn call(&mut self, call: &Call, task: &Task) -> io::Result<i32> {
        if let Some(runner) = self.runner.as_ref().filter(|runner| runner.call(call, task.log.as_ref()).is_ok()) {
            return Ok(runner.pid);
        }
        self.end_runner();
        let runner =
            self.runner.insert(Runner::start(self.context.alone, self.handlers, self.recycling, self.context.umask)?);
        runner.call(call, task.log.as_ref()).map(|()| runner.pid)
    }

    /// An idle runner has no children, so it alone needs ending.
    fn end_runner(&mut self) {
        if let Some(runner) = self.runner.take() {
            let pid = nix::unistd::Pid::from_raw(runner.pid);
            let _ = nix::sys::signal::kill(pid, Signal::SIGKILL);
            let _ = nix::sys::wait::waitpid(pid, None);
        }
    }

    fn advance(&mut self) {
        if self.unwatched_caller().is_some_and(TiedTo::has_ended)
            && let Some(run) = &mut self.run
        {
            run.stop(Stop::Cancelled, None);
        }
        if self.lease.due().is_some_and(|due| due <= Instant::now()) {
            self.lease.give_back();
        }
        let Some(run) = &mut self.run else {
            // A runner that died while idle is reaped with `end_runner`, which still owns its pid.
            while self.runner.is_none() && matches!(sys::reap(), Reaped::Child { .. }) {}
            return;
        };
        if let Some(mut outcome) = run.advance(&mut self.context) {
            // The tree is empty, so a runner has been reaped with the rest, perhaps with its answer unread.
            if let Some(Ok(answer)) = self.runner.take().map(|runner| runner.answer()) {
                outcome.end = End::Replied(answer.reply);
            }
            self.finish(outcome);
            // A follower that could not start has no process whose end would wake this one.
            if self.run.is_some() {
                self.advance();
            }
            return;
        }
        let now = Instant::now();
        let delay =
            if self.lease.has_followers() || self.lease.has_moved_on() { NEWS_DELAY_IN_A_LEASE } else { NEWS_DELAY };
        if !self.lease.must_tell() && (run.news.is_empty() || *self.news_due.get_or_insert(now + delay) > now) {
            return;
        }
        let (id, news) = (run.task.id, std::mem::take(&mut run.news));
        for news in &news {
            if let FromWorker::Began(progress) = news {
                self.record_leader(progress.pid);
            }
        }
        self.tell(id, &news);
        for news in news {
            self.told.retain(|old| std::mem::discriminant(old) != std::mem::discriminant(&news));
            self.told.push(news);
        }
    }

    fn finish(&mut self, outcome: Outcome) {
        let Some(mut run) = self.run.take() else { return };
        self.told.clear();
        let keep = || self.files.as_mut().is_some_and(|files| files.record.add_earlier(run.task.id, &outcome).is_ok());
        if let Some(next) = self.lease.move_on(run.task.id, &outcome, keep) {
            self.news_due = None;
            drop(run);
            return self.begin(next);
        }
        self.has_outcome = run.task.is_durable() && self.record(&run.task, Some(outcome.clone()), None).is_ok();
        run.news.push(FromWorker::TreeEmpty(outcome));
        self.tell(run.task.id, &run.news);
        self.lease = HeldLease::default();
    }

    /// For an agent that finds this worker and its spawner dead, and must end the task itself.
    fn record_leader(&self, pid: i32) {
        let leader = identity::stat(pid).filter(|stat| stat.ppid == self.id.process.pid);
        if let Some((run, leader)) = self.run.as_ref().zip(leader) {
            let _ = self.record(&run.task, None, Some(identity::id_of(&leader)));
        }
    }

    fn record(&self, task: &Task, outcome: Option<Outcome>, leader: Option<ProcessId>) -> io::Result<()> {
        let Some(files) = self.files.as_ref().filter(|_| task.is_durable()) else { return Ok(()) };
        let has_followers = self.lease.has_followers();
        files.record.write(&Record { outcome, leader, has_followers, ..Record::of(self.id.clone(), Some(task.id)) })
    }

    /// A failure means that the agent has gone, which the next read shows.
    fn tell(&mut self, current: TaskId, news: &[FromWorker]) {
        self.news_due = None;
        let first = Vec::from_iter(self.lease.take_news(current));
        let frames: Vec<u8> = first.iter().chain(news).flat_map(protocol::frame).collect::<Vec<_>>().concat();
        let _ = self.agent.as_mut().map(|agent| agent.write_all(&frames));
    }
}
