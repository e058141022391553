//! Random histories. [`World`] checks each step; the test checks that everything ends.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;
use crate::model::task::{Phase, Progress};

/// Chooses a job, and perhaps one of its members.
type Pick = (Index, Option<Index>);

#[derive(Debug, Clone)]
enum Event {
    Submit(Box<JobSpec>, Vec<(Pick, bool)>),
    /// Its commit fails.
    SubmitAndWithdraw(Box<JobSpec>),
    Launch(Index),
    Begin(Index),
    Host(Index, bool),
    Release(Index),
    HoldAll,
    End(Index, End),
    Cancel(Pick),
    Prioritize(Index, i32),
    Pause(bool),
    Wait(u64),
    Restart,
}

fn spec() -> impl Strategy<Value = JobSpec> {
    let task = (0..=4u32, 0..=6u64, select(&["0", "0", "0.3", "0.5", "1", "2", "T4"][..]), 0..3u32).prop_map(
        |(cpus, memory, gpus, retries)| on_gpus(gpus).cpus(cpus).memory(memory * GIB).retries(retries).tasks.remove(0),
    );
    (vec(task, 4), 0..7, -1..=1, 0..10).prop_map(|(mut tasks, shape, priority, kind)| {
        let layout = match shape {
            0 | 1 => Layout::Single,
            2 => Layout::Array("0-3".parse().unwrap()),
            3 => Layout::Array("0-3%2".parse().unwrap()),
            4 => Layout::Serial,
            _ => Layout::Parallel,
        };
        if shape == 6 {
            tasks[1].auxiliary = Some(Duration::from_secs(2));
        }
        tasks.truncate(if layout.is_pipeline() { 4 } else { 1 });
        let mut spec = JobSpec { tasks, layout, priority, ..job() };
        match kind {
            0 | 1 if shape != 6 => spec = spec.pool("pool"),
            2 if shape != 6 => spec = spec.nodes(2),
            3 => spec.controller.hold = Some("held".into()),
            4 | 5 => {
                spec = JobSpec { tasks: spec.tasks[..1].to_vec(), ..job() }.retries(0);
                spec.controller.is_endless = true;
            }
            6 | 7 if shape != 6 => spec.preemptible = true,
            _ => {}
        }
        spec
    })
}

fn event() -> impl Strategy<Value = Event> {
    let ends = vec![
        End::Exited(0),
        End::Exited(0),
        End::Exited(1),
        End::Rebooted,
        End::NeverStarted { problem: None },
        End::NeverStarted { problem: Some("no memory".into()) },
    ];
    prop_oneof![
        4 => (spec(), vec(any::<(Pick, bool)>(), 0..3)).prop_map(|(spec, after)| Event::Submit(spec.into(), after)),
        1 => spec().prop_map(|spec| Event::SubmitAndWithdraw(spec.into())),
        3 => any::<Index>().prop_map(Event::Launch),
        3 => any::<Index>().prop_map(Event::Begin),
        4 => (any::<Index>(), prop::bool::weighted(0.8)).prop_map(|(which, open)| Event::Host(which, open)),
        1 => any::<Index>().prop_map(Event::Release),
        1 => Just(Event::HoldAll),
        8 => (any::<Index>(), select(ends)).prop_map(|(which, end)| Event::End(which, end)),
        3 => any::<Pick>().prop_map(Event::Cancel),
        1 => (any::<Index>(), -2..=2).prop_map(|(which, priority)| Event::Prioritize(which, priority)),
        1 => prop::bool::weighted(0.3).prop_map(Event::Pause),
        2 => (0..4u64).prop_map(Event::Wait),
        2 => Just(Event::Restart),
    ]
}

impl World {
    /// One of the latest jobs, which are the likeliest to be unfinished.
    fn pick(&self, (job, member): Pick) -> Option<JobRef> {
        let position = self.specs.len().checked_sub(1 + job.index(4))?;
        self.seen.get(&JobId(position as u64 + 1).into())?;
        let member = member.filter(|_| self.specs[position].layout != Layout::Single);
        Some(JobRef { id: JobId(position as u64 + 1), member: member.map(|member| member.index(4) as u32) })
    }

    fn submit_and_withdraw(&mut self, spec: JobSpec) {
        let id = self.submit(spec);
        self.table.withdraw(id, self.now);
        self.flights.retain(|job, _| job.id != id);
        self.seen.retain(|job, _| job.id != id);
        self.stored.retain(|job, _| job.id != id);
        self.advance();
    }

    fn begin(&mut self, target: JobRef) {
        self.launch(target);
        self.table.progress(
            self.flights[&target].attempt,
            Progress { phase: Phase::Run, pid: 1, log_offset: 0, peak_memory: None },
            self.now,
        );
        self.advance();
    }

    fn host(&mut self, job: JobId, open: bool) {
        if self.specs[job.0 as usize - 1].controller.is_endless {
            self.operate(Operation::Host { job, pool: "pool".into(), variables: Environment::default(), open });
        }
    }

    /// Lifts every hold, and lets everything end. A pool's jobs get a host.
    fn run_to_the_end(&mut self) {
        self.pause(false);
        for job in Vec::from_iter(self.table.unfinished()) {
            self.operate(Operation::Release { job });
        }
        for round in 0..2000 {
            match self.flights.keys().next().copied() {
                Some(target) => self.exit(target, 0),
                None if self.table.next_timer().is_some() => self.wait(300),
                None if self.table.unfinished().len() == 0 => break,
                None => {
                    let waiting = self.table.unfinished().next().unwrap();
                    let tasks = &self.specs[waiting.0 as usize - 1].tasks;
                    let mut host = job();
                    host.tasks[0].resources =
                        tasks[fastrand::Rng::with_seed(round).usize(..tasks.len())].resources.clone();
                    host.controller.is_endless = true;
                    let host = self.submit(host);
                    self.begin(host.into());
                    self.host(host, true);
                }
            }
        }
    }

    fn apply(&mut self, event: Event) -> Option<()> {
        let flight = |which: Index| self.flights.keys().nth(which.index(self.flights.len().max(1))).copied();
        match event {
            Event::Submit(mut spec, dependencies) => {
                for (pick, needs_success) in dependencies {
                    (if needs_success { &mut spec.after } else { &mut spec.after_any }).extend(self.pick(pick));
                }
                self.submit(*spec);
            }
            Event::Launch(which) => self.launch(flight(which)?),
            Event::End(which, end) => self.end(flight(which)?, end),
            Event::Cancel(pick) => self.cancel(self.pick(pick)?),
            Event::Prioritize(which, priority) => {
                self.operate(Operation::SetPriority { job: self.pick((which, None))?.id, priority });
            }
            Event::SubmitAndWithdraw(spec) => self.submit_and_withdraw(*spec),
            Event::Begin(which) => self.begin(flight(which)?),
            Event::Host(which, open) => self.host(flight(which)?.id, open),
            Event::Release(which) => self.operate(Operation::Release { job: self.pick((which, None))?.id }),
            Event::HoldAll => {
                self.table.hold_all(&Hold::MayHaveRun, self.now);
                self.advance();
            }
            Event::Pause(paused) => self.pause(paused),
            Event::Wait(seconds) => self.wait(seconds),
            Event::Restart => self.restart(),
        }
        Some(())
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_history_is_sound_and_ends(events in vec((event(), 0..3u32), 1..100), is_shared in any::<bool>()) {
        let mut world = World::with_cluster(4, "0=A100,1=A100,2=T4", true).capped(2, 3);
        for (mut event, uid) in events {
            // Only these kinds always end under a cap, however many of the user's are begun.
            if let Event::Submit(spec, _) | Event::SubmitAndWithdraw(spec) = &mut event
                && is_shared
                && spec.tasks.iter().all(|task| task.auxiliary.is_none() && task.nodes == 1)
                && spec.pool.is_none()
                && !spec.controller.is_endless
            {
                **spec = of(uid, *spec.clone());
            }
            world.apply(event);
        }
        world.run_to_the_end();
        prop_assert_eq!(world.table.unfinished().len(), 0);
        prop_assert!(world.stored.values().all(|row| row.job.state.is_final() && row.run.is_none()));
        prop_assert!(world.table.dependents.is_empty());
        prop_assert_eq!(&world.table.ledger, &Ledger::new(world.capacity.clone()));
    }
}
