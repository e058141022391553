//! A mixed load under random faults, and then a check of every promise.
//!
//! `HEADLET_FAULT_SEED` replays the same jobs and faults, though not the same timing.
//! `HEADLET_FAULT_KILLS` and `HEADLET_FAULT_JOBS` say how long it goes on.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use headlet::internal::CRASH_POINTS;

use crate::harness::*;
use crate::serve::{http, write_service};

/// Notes which attempt of what is running, and leaves a daemon behind.
const WORK: &str = "echo $HEADLET_JOB_ID.$HEADLET_ARRAY_INDEX$HEADLET_TASK_INDEX/$HEADLET_ATTEMPT >> runs; echo hello";
const LITTER: &str = "(setsid sleep 100 &); sleep 0.05";

struct Dice(u64);

impl Dice {
    /// SplitMix64, so that a seed means the same with every version of every crate.
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }
}

struct Trial<'a> {
    sandbox: &'a Sandbox,
    dice: Dice,
    /// By name, the id that each submit printed.
    acknowledged: HashMap<String, String>,
    cancelled: HashSet<String>,
    jobs: u64,
    /// How many of each fault there have been.
    faults: BTreeMap<String, u64>,
}

impl Trial<'_> {
    fn count(&mut self, fault: &str) {
        *self.faults.entry(fault.into()).or_default() += 1;
    }

    fn start_submit(&mut self, round: u64, elements: u64) -> (String, Running) {
        let (name, littering, array) =
            (format!("r{round}-{}", self.jobs), format!("{WORK}; {LITTER}"), format!("1-{elements}"));
        let (job, count): (&[&str], _) = match self.dice.below(5) {
            0 => (&["-c", &littering], 1),
            1 => (&["--retries", "2", "--retry-delay", "1ms", "-c", &littering], 1),
            2 => (&["pipeline.yaml"], 2),
            _ => (&["--array", &array, "-c", WORK], elements),
        };
        self.jobs += count;
        (name.clone(), self.sandbox.start(&[&["submit", "--name", &name], job].concat()))
    }

    /// One agent's life, which ends in KILL: from outside, or at a named point.
    fn round(&mut self, round: u64, elements: u64) {
        let sandbox = self.sandbox;
        let point = CRASH_POINTS.get(self.dice.below(2 * CRASH_POINTS.len() as u64) as usize);
        let crash_at = point.map_or(String::new(), |point| format!("{point}:{}", 1 + self.dice.below(4)));
        let started = sandbox.spawn(sandbox.command("headlet").arg("agent").env("HEADLET_CRASH_AT", crash_at));
        let agent = started.process();
        eventually("the agent", || !agent.is_alive() || sandbox.headlet(&["info"]).status.success());

        let mut submits: Vec<_> = (0..3).map(|_| self.start_submit(round, elements)).collect();
        let recent = (self.acknowledged.len() as u64).saturating_sub(self.dice.below(3)).max(1).to_string();
        let mut others = vec![sandbox.start(&["logs", &recent, "--follow"])];
        if self.dice.below(3) == 0 {
            others.push(sandbox.start(&["cancel", &recent, "--grace", "100ms"]));
            self.cancelled.insert(recent);
        }
        for _ in 0..2 {
            // The pause is the fault's moment, and not a wait for anything.
            std::thread::sleep(Duration::from_millis(self.dice.below(40)));
            self.strike(agent, &mut submits);
        }
        self.count(point.filter(|_| !agent.is_alive()).map_or("agent killed", |point| point));
        sandbox.kill(agent);
        assert!(!started.stderr().contains("panicked"), "{}", started.stderr());

        // Clients start an agent of their own, which is killed in its turn.
        for (name, submit) in submits {
            self.acknowledged.insert(name, submit.finish().ok().trim_end().into());
        }
        drop(others);
        while let Some(spare) = self.other_agent() {
            sandbox.kill(spare);
            self.count("agent killed");
        }
    }

    fn other_agent(&self) -> Option<Process> {
        self.sandbox.processes().into_iter().find(|process| process.command_line().contains("agent --background"))
    }

    fn strike(&mut self, agent: Process, submits: &mut Vec<(String, Running)>) {
        let (fault, choice) = (self.dice.below(11), self.dice.below(1 << 16) as usize);
        let one_named = |name: &str| {
            let mut found = self.sandbox.processes();
            found.retain(|process| process.stat().is_some_and(|stat| stat.comm == name));
            found.get(choice % found.len().max(1)).copied()
        };
        let worker = one_named("headlet-worker");
        let hang = |process: Process, name| {
            process.signal(Signal::SIGSTOP);
            name
        };
        let kill = |process: Process, name| {
            process.signal(Signal::SIGKILL);
            name
        };
        let freeze = |process: Process, name| {
            process.signal(Signal::SIGSTOP);
            std::thread::sleep(Duration::from_millis(choice as u64 % 30));
            process.signal(Signal::SIGCONT);
            name
        };
        let name = match (fault, worker) {
            (0, Some(worker)) => Some(kill(worker, "worker killed")),
            (1, Some(worker)) => Some(freeze(worker, "worker stopped")),
            (2, _) => Some(freeze(agent, "agent stopped")),
            (3, _) => submits.pop().map(|_| "client killed"),
            (4, _) => submits.last().map(|(_, client)| freeze(client.process(), "client stopped")),
            (5, Some(worker)) => Some(hang(worker, "worker stopped for good")),
            (6, _) => one_named("headlet-balance").map(|balancer| hang(balancer, "balancer stopped for good")),
            (7, _) => self.hold_store(Duration::from_millis(choice as u64 % 300)).map(|()| "store held up"),
            _ => None,
        };
        name.into_iter().for_each(|name| self.count(name));
    }

    /// Another job goes on meanwhile, and a forced cancel ends it though its worker is stopped too.
    fn hang_a_cleanup(&mut self) {
        let sandbox = self.sandbox;
        let submit =
            |name, job: &[&str]| sandbox.submit(&[&["--name", name, "--priority", "1", "-c", WORK], job].concat());
        let hung = submit("hung", &["--cleanup", "trap '' TERM; fixture linger cleanup"]);
        let cleanup = sandbox.process("cleanup");
        assert_eq!(sandbox.wait(&submit("beside", &[]))["state"], "succeeded");
        sandbox.signal(sandbox.worker_of(&hung), Signal::SIGSTOP);
        sandbox.headlet(&["cancel", "--force", &hung]);
        cleanup.assert_gone();
        self.cancelled.insert(hung);
        self.count("clean-up hung");
    }

    /// No commit gets through meanwhile.
    fn hold_store(&self, time: Duration) -> Option<()> {
        let outsider = rusqlite::Connection::open(self.sandbox.state().join("headlet.db")).ok()?;
        outsider.execute_batch("BEGIN IMMEDIATE").ok()?;
        std::thread::sleep(time);
        Some(())
    }

    /// Returns how many jobs and members there were.
    fn check_jobs(&self) -> usize {
        let (all, runs) = (self.sandbox.jobs(), self.sandbox.read("runs"));
        let mut unexplained: HashSet<&str> = runs.lines().collect();
        assert_eq!(unexplained.len(), runs.lines().count(), "an attempt ran twice");
        let jobs: Vec<&Value> = list(&all).iter().filter(|job| job["labels"]["headlet.service"].is_null()).collect();
        let by_name: HashMap<&str, String> =
            jobs.iter().map(|job| (job["name"].as_str().unwrap(), job["id"].to_string())).collect();
        assert_eq!(by_name.len(), jobs.len(), "a submit made two jobs");
        self.acknowledged
            .iter()
            .for_each(|(name, id)| assert_eq!(by_name.get(name.as_str()), Some(id), "{name} was acknowledged"));

        let members = |job: &&Value| {
            if job["members"].is_null() {
                vec![Value::clone(job)]
            } else {
                list(&self.sandbox.members(&job["id"].to_string())).to_vec()
            }
        };
        let members: Vec<Value> = jobs.iter().flat_map(members).collect();
        let was_struck = |job: &Value| job["reason"].as_str().is_some_and(|why| why.contains("its worker"));
        for job in &members {
            let member = job["member"].as_u64().map_or(String::new(), |member| member.to_string());
            for (number, attempt) in (1..).zip(list(&job["attempts"])) {
                let ran = unexplained.remove(format!("{}.{member}/{number}", job["id"]).as_str());
                assert!(ran || attempt["state"] != "succeeded", "it never ran: {job}");
                assert!(
                    number == list(&job["attempts"]).len() || was_struck(attempt),
                    "it was repeated for no reason: {job}"
                );
            }
            let is_true = match job["state"].as_str().unwrap() {
                "succeeded" => true,
                "cancelled" => self.cancelled.contains(&job["id"].to_string()),
                "failed" | "lost" => was_struck(job),
                "skipped" => members.iter().any(|other| other["id"] == job["id"] && was_struck(other)),
                _ => false,
            };
            assert!(is_true, "{job}");
        }
        assert!(unexplained.is_empty(), "these ran, and are on no record: {unexplained:?}");
        let struck =
            members.iter().flat_map(|job| list(&job["attempts"])).filter(|attempt| was_struck(attempt)).count();
        assert!(
            struck as u64 <= self.faults.get("worker killed").copied().unwrap_or(0),
            "{struck} attempts blame a worker"
        );
        members.len()
    }
}

fn the_promises_hold(sandbox: &Sandbox) {
    let seed = setting("HEADLET_FAULT_SEED", 1) + u64::from(sandbox.has_cgroup());
    let (kills, jobs) = (setting("HEADLET_FAULT_KILLS", 25), setting("HEADLET_FAULT_JOBS", 500));
    sandbox.write("pipeline.yaml", format!("run: {WORK}\n---\nrun: {WORK}; {LITTER}\n"));
    let service = write_service(sandbox, "a", "replicas: 1");
    sandbox.headlet(&["serve", "up", &service, "--name", "s"]).ok();
    sandbox.shut_down();

    let (acknowledged, cancelled, faults) = Default::default();
    let mut trial = Trial { sandbox, dice: Dice(seed), acknowledged, cancelled, jobs: 0, faults };
    (0..kills).for_each(|round| trial.round(round, (jobs / kills * 2 / 3).max(2)));
    sandbox.ensure_agent();
    trial.hang_a_cleanup();
    // In steps, since a long trial leaves a long queue.
    while sandbox.shell("timeout 30 headlet wait --all").status.code() == Some(124) {}
    let count = trial.check_jobs();
    eprintln!("seed {seed}: {count} jobs, {:?}", trial.faults);

    // It may rightly have given up, if its replicas were killed often enough.
    let endpoint = sandbox.headlet(&["serve", "update", "s", &service]).ok();
    assert_eq!(http::get(endpoint.trim().trim_start_matches("http://"), "/").status, 200);
    sandbox.headlet(&["serve", "down", "s"]).ok();
    let load = &sandbox.info()["load"];
    assert_eq!([&load["unfinished"], &load["running"], &load["free_cpus"]], [0, 0, 4]);
    let is_headlets = |process: &Process| process.stat().is_none_or(|stat| stat.comm.starts_with("headlet"));
    assert_eq!(sandbox.processes().into_iter().find(|process| !is_headlets(process)).map(Process::command_line), None);
    let children = || sandbox.processes().into_iter().flat_map(Process::children);
    eventually("no zombie", || children().all(Process::is_alive));

    // A new agent buries the workers that died unseen.
    sandbox.shut_down();
    eventually("the workers' end", || sandbox.processes().is_empty());
    sandbox.ensure_agent();
    eventually("no record or socket", || sandbox.shell("ls -A $HEADLET_HOME/workers").ok().is_empty());
    assert_eq!(sandbox.cgroups_within(), 0);
}

#[test]
fn without_cgroups() {
    the_promises_hold(&Sandbox::new());
}

#[test]
fn with_cgroups() {
    the_promises_hold(&require!(Sandbox::new().with_cgroups()));
}
