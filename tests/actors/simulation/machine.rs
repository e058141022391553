//! Fake workers, which keep to the worker protocol, and a fake network. Nothing here moves by itself.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::time::Duration;

use actix::Recipient;
use async_trait::async_trait;
use headlet::internal::actors::pool::{LinkCommand, Sighting, Worker, WorkerDied, WorkerEvent, Workers};
use headlet::internal::model::ids::{AttemptId, ProcessId, TaskId, WorkerId, WorkerName};
use headlet::internal::model::task::{End, Outcome, Phase, Progress, Stop, Survivor, Task, Work};
use headlet::internal::protocol::{FromWorker, ToWorker};
use headlet::internal::serve::balancer::keeper::BalancerNews;
use headlet::internal::serve::balancer::protocol::{Routes, Traffic};
use headlet::internal::serve::network::{Endpoint, Network};
use headlet::internal::{HeldLease, Record};
use headlet::{JobId, JobRef, Probe, Timestamp};
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::watch;

/// A fault that breaks a promise, to show that the checks notice.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sabotage {
    StartIsNotRecorded,
    LeftoversSurvive,
    KillIsIgnored,
    FailureReadsAsSuccess,
    DiskForgets,
    FollowerIsNotRecorded,
    HungWorkerSurvives,
}

/// How a worker fails to answer.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Hang {
    /// Until it is continued.
    Stopped,
    /// Until it is killed.
    Stuck,
}

/// A task's processes. They outlive a worker that is killed.
pub struct Tree {
    pub task: Box<Task>,
    pub was_told_to_end: bool,
    /// Its clean-up goes on until a forced cancel.
    pub never_ends: bool,
    pub was_forced: bool,
}

impl Tree {
    pub fn job(&self) -> Option<JobRef> {
        if let TaskId::Job(attempt) = self.task.id { Some(attempt.job) } else { None }
    }

    /// The job that cannot end before this tree does: its own, or the one whose worker's death it cleans up after.
    pub fn holds_up(&self) -> Option<JobId> {
        let Work::Programs(programs) = &self.task.work else { return None };
        let cleanup = programs.cleanups.first().filter(|_| programs.steps.is_empty());
        let cleaned = cleanup.and_then(|step| step.env.get("HEADLET_JOB_ID")?.to_str()?.parse().ok());
        self.job().map(|job| job.id).or(cleaned.map(JobId))
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        let Work::Programs(programs) = &self.task.work else { return None };
        Some(programs.steps.last()?.env.get(name)?.display().to_string())
    }
}

struct Link {
    orders: UnboundedReceiver<LinkCommand>,
    holder: Option<Recipient<WorkerEvent>>,
    unsent: VecDeque<FromWorker>,
}

pub struct FakeWorker {
    record: Record,
    /// What a power cut may leave of it.
    older_record: Record,
    pub lease: HeldLease,
    pub is_alive: bool,
    pub hang: Option<Hang>,
    pub tree: Option<Tree>,
    link: Option<Link>,
}

type Tell = Rc<dyn Fn(BalancerNews)>;

#[derive(Default)]
pub struct Machine {
    pub sabotage: Option<Sabotage>,
    pub boot: u32,
    /// By pid, for as long as they have files or processes.
    pub workers: BTreeMap<i32, FakeWorker>,
    last_pid: i32,
    pub deaths: Option<Recipient<WorkerDied>>,
    pub cannot_fork: bool,
    pub probes_fail: bool,
    pub has_no_descriptors: bool,
    /// By service. A balancer outlives its agent, but then has no one to tell.
    pub balancers: BTreeMap<String, Option<Tell>>,
    /// The services whose balancers answer nothing until they are replaced.
    pub stopped_balancers: BTreeSet<String>,
    pub cleanups_hang: bool,
    pub started: BTreeSet<AttemptId>,
    pub succeeded: BTreeSet<JobRef>,
    pub followers_started: usize,
}

fn began(pid: i32) -> FromWorker {
    FromWorker::Began(Progress { phase: Phase::Run, pid, log_offset: 0, peak_memory: None })
}

impl FakeWorker {
    fn connect(&mut self) -> Worker {
        let (link, orders) = unbounded_channel();
        self.link = Some(Link { orders, holder: None, unsent: VecDeque::new() });
        self.tell_of_its_task();
        Worker { id: self.record.worker.clone(), link, unrecorded: None }
    }

    fn tell(&mut self, task: TaskId, news: Option<FromWorker>) {
        if let Some(link) = &mut self.link {
            link.unsent.extend(self.lease.take_news(task).chain(news));
        }
    }

    /// As when its task has taken a while.
    pub fn tell_of_its_task(&mut self) {
        if let Some(task) = self.tree.as_ref().map(|tree| tree.task.id).filter(|_| self.is_alive) {
            self.tell(task, Some(began(self.record.worker.process.pid)));
        }
    }

    pub fn give_back(&mut self) {
        self.lease.give_back();
        if self.lease.must_tell() {
            self.tell_of_its_task();
        }
    }

    fn begin(&mut self, task: Task, started: &mut BTreeSet<AttemptId>, is_recorded: bool) {
        assert!(self.tree.is_none(), "a worker was given a second task");
        if let TaskId::Job(attempt) = task.id {
            assert!(started.insert(attempt), "{attempt:?} ran twice");
            self.older_record = self.record.clone();
            self.record.task = if is_recorded { Some(task.id) } else { self.record.task };
            self.record.outcome = None;
            self.record.has_followers = self.lease.has_followers();
        }
        self.tree = Some(Tree { task: task.into(), was_told_to_end: false, never_ends: false, was_forced: false });
    }

    /// A request ends with its agent, and a worker with nothing to do exits.
    fn lose_agent(&mut self) {
        self.link = None;
        self.lease.lose_agent();
        if self.is_alive {
            self.tree.take_if(|tree| tree.job().is_none());
            self.is_alive = self.tree.is_some();
        }
    }
}

impl Machine {
    pub fn trees(&self) -> impl Iterator<Item = (i32, &Tree)> {
        self.workers.iter().filter_map(|(&pid, worker)| Some((pid, worker.tree.as_ref()?)))
    }

    /// Those whose workers live, and so can tell of their end.
    pub fn watched_trees(&self) -> impl Iterator<Item = (i32, &Tree)> {
        self.trees().filter(|(pid, _)| self.workers[pid].is_alive)
    }

    /// The jobs that only a forced cancel can end.
    pub fn hung_jobs(&self) -> BTreeSet<JobId> {
        let hung = self.watched_trees().filter(|(pid, tree)| tree.never_ends || self.workers[pid].hang.is_some());
        hung.filter_map(|(_, tree)| tree.holds_up()).collect()
    }

    /// Only one that has a job, since nothing else can be cancelled by force.
    pub fn hang(&mut self, pid: i32, hang: Hang) -> bool {
        let can_hang = |worker: &&mut FakeWorker| worker.is_alive && worker.tree.as_ref().and_then(Tree::job).is_some();
        self.workers.get_mut(&pid).filter(can_hang).map(|worker| worker.hang = Some(hang)).is_some()
    }

    /// Has the worker take one order. Says whether there was one.
    pub fn take_order(&mut self, pid: i32) -> bool {
        let Some(worker) = self.workers.get_mut(&pid).filter(|worker| worker.hang.is_none()) else { return false };
        let Some(link) = &mut worker.link else { return false };
        let is_recorded = self.sabotage != Some(Sabotage::StartIsNotRecorded);
        match link.orders.try_recv() {
            Err(TryRecvError::Empty) => return false,
            Err(TryRecvError::Disconnected) => worker.lose_agent(),
            Ok(LinkCommand::Attach(holder)) => link.holder = Some(holder),
            Ok(LinkCommand::Send(_)) if !worker.is_alive => {}
            Ok(LinkCommand::Send(ToWorker::Run(task))) => {
                worker.begin(*task, &mut self.started, is_recorded);
                if let Some(tree) = &mut worker.tree {
                    let cleans_up =
                        matches!(&tree.task.work, Work::Programs(programs) if !programs.cleanups.is_empty());
                    tree.never_ends = self.cleanups_hang && cleans_up;
                }
                worker.tell_of_its_task();
            }
            Ok(LinkCommand::Send(ToWorker::RunLease(task, followers))) => {
                worker.lease = HeldLease::new(followers);
                worker.begin(*task, &mut self.started, is_recorded);
            }
            Ok(LinkCommand::Send(ToWorker::Kill { task, grace })) => {
                if let Some(tree) = worker.tree.as_mut().filter(|tree| tree.task.id == task) {
                    tree.was_told_to_end = self.sabotage != Some(Sabotage::KillIsIgnored);
                    tree.was_forced |= grace == Some(Duration::ZERO);
                }
                worker.give_back();
            }
            Ok(LinkCommand::Send(ToWorker::Recall)) => worker.give_back(),
            Ok(LinkCommand::Send(ToWorker::Exit)) if worker.tree.is_none() => _ = self.workers.remove(&pid),
            Ok(LinkCommand::Send(other)) => panic!("worker {pid} did not expect {other:?}"),
        }
        true
    }

    /// Has the agent hear one thing from the worker, or of its death. Says whether there was anything.
    pub fn send_news(&mut self, pid: i32) -> bool {
        // The agent's end of the link takes what the actors have said before it reads.
        if self.workers.get(&pid).is_some_and(|worker| !worker.is_alive) {
            while self.take_order(pid) {}
        }
        let Some(worker) = self.workers.get_mut(&pid) else { return false };
        let Some(Link { holder: Some(holder), unsent, .. }) = &mut worker.link else { return false };
        match unsent.pop_front() {
            Some(news) => holder.do_send(WorkerEvent::Said(news)),
            None if worker.is_alive => return false,
            None => {
                holder.do_send(WorkerEvent::Lost);
                worker.link = None;
            }
        }
        true
    }

    pub fn exit(&mut self, pid: i32, code: i32, now: Timestamp) {
        let Some(worker) = self.workers.get_mut(&pid).filter(|worker| worker.is_alive) else { return };
        let can_end = worker.hang.is_none();
        let Some(tree) = worker.tree.take_if(|tree| can_end && (tree.was_forced || !tree.never_ends)) else { return };
        self.succeeded.extend(tree.job().filter(|_| code == 0));
        let code = if self.sabotage == Some(Sabotage::FailureReadsAsSuccess) { 0 } else { code };
        // A cancel does not count against clean-ups, which it only hurries.
        let only_cleans_up = tree.job().is_none() && tree.holds_up().is_some();
        let stop = (tree.was_told_to_end && !only_cleans_up).then_some(Stop::Cancelled);
        let outcome = Outcome { stop, started_at: Some(now), ..Outcome::new(End::Exited(code), now) };
        if let Some(next) = worker.lease.move_on(tree.task.id, &outcome, || true) {
            self.followers_started += 1;
            worker.record.earlier.push((tree.task.id, outcome));
            return worker.begin(next, &mut self.started, self.sabotage != Some(Sabotage::FollowerIsNotRecorded));
        }
        if tree.job().is_some() {
            worker.record.task = Some(tree.task.id);
            worker.record.outcome = Some(outcome.clone());
            worker.record.has_followers = false;
        }
        worker.tell(tree.task.id, Some(FromWorker::TreeEmpty(outcome)));
        worker.lease = HeldLease::default();
        if worker.link.is_none() {
            worker.lose_agent();
        }
    }

    /// A spawner that is alive ends what the worker left, and says so.
    pub fn kill_worker(&mut self, pid: i32, has_spawner: bool) {
        let Some(worker) = self.workers.get_mut(&pid).filter(|worker| worker.is_alive) else { return };
        worker.is_alive = false;
        worker.hang = None;
        if has_spawner {
            worker.tree = None;
            if let Some(deaths) = &self.deaths {
                deaths.do_send(WorkerDied { worker: worker.record.worker.name, signal: Some(9) });
            }
        }
    }

    pub fn lose_agent(&mut self) {
        self.deaths = None;
        for tell in self.balancers.values_mut() {
            *tell = None;
        }
        for worker in self.workers.values_mut() {
            worker.lose_agent();
            // Nothing is stored of a request, so if its worker and spawner died too, no agent can end it.
            worker.tree.take_if(|tree| tree.job().is_none());
        }
    }

    /// A record is not synced at a task's start, so a power cut may leave an earlier one.
    pub fn reboot(&mut self) {
        self.boot += 1;
        for (&pid, worker) in &mut self.workers {
            match (worker.tree.take(), (pid as u32 + self.boot) % 3) {
                (Some(_), 0) => worker.record.task = None,
                (Some(_), 1) => worker.record = worker.older_record.clone(),
                (Some(_), _) => worker.record.earlier.clear(),
                (None, _) => {}
            }
            worker.is_alive = false;
            worker.hang = None;
        }
    }
}

#[derive(Clone, Default)]
pub struct SharedMachine(pub Rc<RefCell<Machine>>);

#[async_trait(?Send)]
impl Workers for SharedMachine {
    async fn start(&self, name: WorkerName) -> io::Result<Worker> {
        let mut machine = self.0.borrow_mut();
        if machine.cannot_fork {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        machine.last_pid += 1;
        let process = ProcessId { pid: machine.last_pid, start_ticks: 0 };
        let worker = WorkerId { name, boot: machine.boot.to_string(), process, cgroup: None };
        let record = Record::of(worker, None);
        let (older_record, lease) = (record.clone(), HeldLease::default());
        let fake = FakeWorker { record, older_record, lease, is_alive: true, hang: None, tree: None, link: None };
        Ok(machine.workers.entry(process.pid).or_insert(fake).connect())
    }

    async fn look_for(&self, id: &WorkerId) -> Sighting {
        // It takes the call, and never greets.
        while self.0.borrow().workers.get(&id.process.pid).is_some_and(|worker| worker.hang.is_some()) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let mut machine = self.0.borrow_mut();
        let has_rebooted = id.boot != machine.boot.to_string();
        match machine.workers.get_mut(&id.process.pid) {
            Some(worker) if worker.is_alive => Sighting::Connected(worker.connect()),
            Some(worker) => Sighting::Gone { record: Ok(worker.record.clone()), has_rebooted },
            None => Sighting::Gone { record: Err("it is missing".into()), has_rebooted },
        }
    }

    fn is_gone(&self, id: &WorkerId) -> bool {
        self.0.borrow().workers.get(&id.process.pid).is_none_or(|worker| !worker.is_alive)
    }

    fn wake(&self, id: &WorkerId) {
        if let Some(worker) = self.0.borrow_mut().workers.get_mut(&id.process.pid) {
            worker.hang.take_if(|hang| *hang == Hang::Stopped);
        }
    }

    fn kill(&self, id: &WorkerId) {
        let mut machine = self.0.borrow_mut();
        if machine.sabotage != Some(Sabotage::HungWorkerSurvives) {
            machine.kill_worker(id.process.pid, true);
        }
    }

    async fn end_processes(&self, id: &WorkerId, _: Option<i32>) -> headlet::Result<Vec<Survivor>> {
        let mut machine = self.0.borrow_mut();
        if machine.sabotage != Some(Sabotage::LeftoversSurvive)
            && let Some(worker) = machine.workers.get_mut(&id.process.pid)
        {
            worker.tree = None;
        }
        Ok(Vec::new())
    }

    fn remove_files(&self, id: WorkerId) {
        self.0.borrow_mut().workers.retain(|&pid, worker| pid != id.process.pid || worker.tree.is_some());
    }
}

#[async_trait(?Send)]
impl Network for SharedMachine {
    fn listen(&self, at: SocketAddr, _: &[u16]) -> io::Result<(SocketAddr, Option<TcpListener>)> {
        Ok((at, None))
    }

    async fn balance(
        &self,
        endpoint: Endpoint,
        mut routes: watch::Receiver<Option<Routes>>,
        tell: Box<dyn Fn(BalancerNews)>,
    ) {
        let tell = Tell::from(tell);
        self.0.borrow_mut().balancers.insert(endpoint.service.clone(), Some(Rc::clone(&tell)));
        tell(BalancerNews::Running(0));
        while let Some(Routes { draining, serial, .. }) = { routes.borrow_and_update().clone() } {
            if self.0.borrow_mut().stopped_balancers.remove(&endpoint.service) {
                tell(BalancerNews::Problem("it does not answer".into()));
                let _ = tokio::time::timeout(Duration::from_secs(7), routes.wait_for(Option::is_none)).await;
                tell(BalancerNews::Running(0));
                continue;
            }
            tell(BalancerNews::Traffic(Traffic { drained: draining, serial: Some(serial), ..Traffic::default() }));
            routes.changed().await.unwrap();
        }
        self.0.borrow_mut().balancers.remove(&endpoint.service);
    }

    fn port_for_replica(&self, _: Option<u16>, promised: &[u16]) -> io::Result<u16> {
        if self.0.borrow().has_no_descriptors {
            return Err(nix::errno::Errno::EMFILE.into());
        }
        Ok(promised.iter().max().map_or(1, |highest| highest + 1))
    }

    async fn probe(&self, port: u16, _: Option<i32>, _: &Probe) -> Option<Result<(), String>> {
        let machine = self.0.borrow();
        let listens = machine.trees().any(|(_, tree)| tree.variable("HEADLET_PORT") == Some(port.to_string()));
        let answer = if listens && !machine.probes_fail { Ok(()) } else { Err("refused".into()) };
        (!machine.has_no_descriptors).then_some(answer)
    }
}
