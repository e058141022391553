use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::seen::{PipeEnd, Reaction};
use super::{Family, Seen, Sequence};
use crate::model::ids::ProcessId;
use crate::process::identity;

fn process(pid: i32, parent: i32, reaction: Reaction, command: &str) -> Seen {
    let program = command.split(' ').next().unwrap();
    Seen {
        id: ProcessId { pid, start_ticks: 0 },
        parent,
        reaction,
        handles_user_signal: false,
        is_shell: program == "bash",
        is_in_background: false,
        is_fork: false,
        has_term_pending: false,
        file: Some(program.rsplit('/').next().unwrap().into()),
        words: command.split(' ').map(Into::into).collect(),
        pipes: Vec::new(),
        has_socket: false,
        only_waits: false,
    }
}

fn with_pipe(mut seen: Seen, descriptor: i32, pipe: u64, reads: bool) -> Seen {
    seen.pipes.push(PipeEnd { descriptor, pipe, reads });
    seen
}

struct Play {
    sequence: Sequence,
    all: Vec<Seen>,
    now: Instant,
}

impl Play {
    fn new(all: Vec<Seen>) -> Self {
        let now = Instant::now();
        Self { sequence: Sequence::new(false, now + Duration::from_secs(15), &[]), all, now }
    }

    /// Who is stopped and who gets TERM, once these have ended and this many seconds have passed.
    fn after(&mut self, ended: &[i32], seconds: u64) -> (Vec<i32>, Vec<i32>) {
        self.all.retain(|seen| !ended.contains(&seen.id.pid));
        self.now += Duration::from_secs(seconds);
        let round = self.sequence.next(&Family::of(&self.all), self.now);
        let pids = |ids: Vec<ProcessId>| ids.into_iter().map(|id| id.pid).collect();
        (pids(round.stop), pids(round.term))
    }
}

#[test]
fn a_launcher_is_known_by_the_command_that_it_was_given() {
    let was_given =
        |parent, child| process(1, 0, Reaction::Dies, parent).was_given(&process(2, 1, Reaction::Dies, child));
    assert!(was_given("uv run python train.py --lr 1", "/venv/bin/python3 train.py --lr 1"));
    assert!(was_given("uv run train", "/venv/bin/python /venv/bin/train"));
    assert!(was_given("python /bin/torchrun --nproc 2 -m pkg.train", "python -u -m pkg.train"));
    assert!(was_given("python /bin/deepspeed train.py a", "python -u train.py --local_rank=0 a"));
    assert!(was_given("timeout 1h ./train", "./train"));
    let mut script = process(1, 0, Reaction::Handles, "script -qec _ /dev/null");
    script.words[2] = "python train.py".into();
    assert!(script.was_given(&process(2, 1, Reaction::Handles, "python train.py")));
    assert!(!was_given("python train.py --devices 2", "python /work/train.py --devices 2"));
    assert!(!was_given("python train.py --logdir runs", "python /bin/tensorboard --logdir runs"));
    assert!(!was_given("python train.py --out runs", "rsync -a runs host:"));
}

#[test]
fn a_stack_of_launchers_ends_from_the_trainer_outwards() {
    let mut play = Play::new(vec![
        process(1, 0, Reaction::Dies, "bash job.sh"),
        with_pipe(with_pipe(process(2, 1, Reaction::Dies, "conda run uv run t.py"), 3, 70, true), 1, 80, false),
        with_pipe(process(3, 1, Reaction::Dies, "tee log"), 0, 80, true),
        process(4, 2, Reaction::Dies, "bash /tmp/x"),
        Seen { has_socket: true, ..process(5, 4, Reaction::Handles, "uv run t.py") },
        with_pipe(with_pipe(process(6, 5, Reaction::Handles, "python t.py"), 1, 70, false), 2, 70, false),
        Seen { is_fork: true, ..process(7, 6, Reaction::Handles, "python t.py") },
    ]);
    assert_eq!(play.after(&[], 0), (vec![1, 4], vec![6]));
    assert_eq!(play.after(&[], 20), (vec![], vec![]));
    assert_eq!(play.after(&[6, 7], 0), (vec![], vec![5]));
    assert_eq!(play.after(&[5], 0), (vec![], vec![4]));
    assert_eq!(play.after(&[4, 2], 0), (vec![], vec![]));
    assert_eq!(play.after(&[3], 0), (vec![], vec![1]));
}

#[test]
fn a_filter_that_does_not_end_by_itself_gets_term_after_all() {
    let mut play = Play::new(vec![
        process(1, 0, Reaction::Dies, "bash job.sh"),
        with_pipe(process(2, 1, Reaction::Handles, "feed"), 1, 80, false),
        with_pipe(process(3, 1, Reaction::Handles, "train"), 0, 80, true),
    ]);
    assert_eq!(play.after(&[], 0), (vec![1], vec![2]));
    assert_eq!(play.after(&[2], 0), (vec![], vec![]));
    assert_eq!(play.after(&[], 2), (vec![], vec![3]));
    assert_eq!(play.after(&[3], 0), (vec![], vec![1]));
}

#[test]
fn a_ward_gets_term_only_if_its_parent_has_not_passed_one_on() {
    let family = || vec![process(1, 0, Reaction::Handles, "driver"), process(2, 1, Reaction::Handles, "train")];
    for (is_passed_on, ended, seconds, told) in
        [(true, &[1][..], 20, vec![]), (false, &[1], 0, vec![2]), (false, &[], 15, vec![2]), (false, &[], 5, vec![])]
    {
        let mut play = Play::new(family());
        assert_eq!(play.after(&[], 0), (vec![2], vec![1]));
        play.all[1].has_term_pending = is_passed_on;
        assert_eq!(play.after(&[], 1), (vec![], vec![]));
        assert_eq!(play.after(ended, seconds).1, told);
    }
}

#[test]
fn what_a_program_may_be_waiting_for_gets_term_halfway() {
    let mut play = Play::new(vec![
        process(1, 0, Reaction::Dies, "bash job.sh"),
        with_pipe(process(2, 1, Reaction::Dies, "feed"), 1, 80, false),
        with_pipe(with_pipe(process(3, 1, Reaction::Handles, "train"), 0, 80, true), 1, 90, false),
        with_pipe(process(4, 3, Reaction::Dies, "convert"), 0, 80, true),
        Seen { is_fork: true, ..process(5, 3, Reaction::Dies, "train") },
        Seen { handles_user_signal: true, ..process(6, 3, Reaction::Dies, "saver") },
        Seen { has_socket: true, ..process(9, 3, Reaction::Dies, "store") },
        with_pipe(process(7, 3, Reaction::Dies, "tee log"), 0, 90, true),
    ]);
    assert_eq!(play.after(&[], 0), (vec![1], vec![3]));
    play.all.push(process(8, 3, Reaction::Dies, "upload"));
    assert_eq!(play.after(&[], 14), (vec![], vec![]));
    assert_eq!(play.after(&[], 1), (vec![], vec![2]));
    assert_eq!(play.after(&[2], 0), (vec![], vec![4]));
    assert_eq!(play.after(&[], 1), (vec![], vec![]));
}

#[test]
fn a_parent_that_replaces_its_children_is_not_waited_on_for_ever() {
    let worker = |pid| Seen { is_fork: true, ..process(pid, 1, Reaction::Handles, "pool") };
    let mut play = Play::new(vec![with_pipe(process(1, 0, Reaction::Dies, "pool"), 3, 70, true), worker(2)]);
    assert_eq!(play.after(&[], 0), (vec![], vec![2]));
    play.all.push(worker(3));
    assert_eq!(play.after(&[2], 0), (vec![], vec![1, 3]));
}

#[test]
fn a_driver_that_only_waits_for_its_forks_is_paused_though_it_has_pipes() {
    let driver = with_pipe(Seen { only_waits: true, ..process(1, 0, Reaction::Dies, "pool") }, 3, 70, true);
    let mut play = Play::new(vec![driver, Seen { is_fork: true, ..process(2, 1, Reaction::Handles, "pool") }]);
    assert_eq!(play.after(&[], 0), (vec![1], vec![2]));
    assert_eq!(play.after(&[2], 0), (vec![], vec![1]));
}

#[test]
fn a_shells_child_has_no_trap_on_the_way_to_its_command() {
    let reaction = |state: char, faults_of_its_children: u64| {
        let mut stat = identity::stat(std::process::id() as i32).unwrap();
        (stat.comm, stat.state, stat.cminflt) = ("bash".into(), state, faults_of_its_children);
        stat.flags = procfs::process::StatFlags::PF_FORKNOEXEC.bits();
        (stat.sigcatch, stat.sigignore) = (1 << (Signal::SIGUSR1 as u64 - 1), 0);
        Seen::new(&stat, None, Signal::SIGUSR1).reaction
    };
    assert_eq!(reaction('R', 0), Reaction::Dies);
    assert_eq!([reaction('S', 0), reaction('R', 100)], [Reaction::Handles; 2]);
}
