//! `contain` and `reap`, which need no agent.

use crate::harness::*;

const TREE: &str = "(setsid fixture linger orphan &); (trap '' TERM; fixture linger deaf) & fixture linger main";

fn tree(sandbox: &Sandbox) -> [Process; 3] {
    ["orphan", "deaf", "main"].map(|name| sandbox.process(name))
}

/// A shell that stays the parent of `contain`.
fn start_caller(sandbox: &Sandbox) -> Running {
    sandbox.start_shell(&format!("headlet contain --grace 50ms -- bash -c \"{TREE}\"; :"))
}

#[test]
fn contain_passes_stdio_and_the_exit_code_through() {
    let sandbox = Sandbox::new();
    let run = sandbox.shell("echo in | headlet contain -- bash -c 'cat; echo err >&2; exit 9'").exits(9);
    assert_eq!([run.text(), run.stderr], ["in\n", "err\n"]);
    sandbox.shell("headlet contain -- bash -c 'kill -KILL $$'; exit $?").exits(137);
    assert_contains(&sandbox.headlet(&["contain", "--", "no-such-program"]).exits(127).stderr, "no-such-program");
    assert!(!sandbox.state().exists());
}

#[test]
fn contain_ends_the_tree_when_the_program_ends() {
    let sandbox = Sandbox::new().unprivileged();
    let script = format!("(trap '' TERM; fixture chain chain); {TREE} & fixture await go");
    let contain = sandbox.start(&["contain", "--grace", "50ms", "--", "bash", "-c", &script]);
    let tree = tree(&sandbox);
    sandbox.await_file("chain.pid");
    sandbox.release("go");
    contain.finish().ok();
    assert!(!sandbox.chain_is_alive("chain"));
    tree.into_iter().for_each(Process::assert_gone);
}

#[test]
fn contain_ends_the_tree_when_it_is_told_to_stop() {
    let sandbox = Sandbox::new();
    let contain = sandbox.start(&["contain", "--grace", "50ms", "--", "bash", "-c", TREE]);
    let tree = tree(&sandbox);
    contain.signal(Signal::SIGTERM);
    assert!(!contain.finish().status.success());
    tree.into_iter().for_each(Process::await_end);
}

#[test]
fn contain_ends_the_tree_when_its_caller_dies() {
    let sandbox = Sandbox::new();
    let caller = start_caller(&sandbox);
    let tree = tree(&sandbox);
    caller.signal(Signal::SIGKILL);
    tree.into_iter().for_each(Process::await_end);
}

#[test]
fn contain_ends_the_tree_when_its_callers_group_is_killed() {
    let sandbox = Sandbox::new();
    let caller = start_caller(&sandbox);
    let tree = tree(&sandbox);
    caller.signal_group(Signal::SIGKILL);
    tree.into_iter().for_each(Process::await_end);
}

#[test]
fn contain_ends_the_tree_when_its_callers_descendants_are_all_killed() {
    let sandbox = Sandbox::new();
    let caller = start_caller(&sandbox);
    let tree = tree(&sandbox);
    let mut family = vec![caller.process()];
    let mut visited = 0;
    while let Some(&member) = family.get(visited) {
        sandbox.signal(member, Signal::SIGSTOP);
        family.extend(member.children());
        visited += 1;
    }
    // Sparing the program's own processes shows that something outside the family ends them.
    family.into_iter().filter(|member| !tree.contains(member)).for_each(|member| sandbox.kill(member));
    tree.into_iter().for_each(Process::await_end);
}

/// A parent and a target for `reap` to watch.
struct Watched {
    parent: Running,
    target: Running,
}

impl Watched {
    fn start(sandbox: &Sandbox, script: &str) -> Self {
        Self { parent: sandbox.start_shell("exec fixture linger parent"), target: sandbox.start_shell(script) }
    }

    /// Returns once the reaper has detached.
    fn reap(&self, sandbox: &Sandbox, target: Process, options: &[&str]) {
        let [parent, target] = [self.parent.process(), target].map(|process| process.pid.to_string());
        sandbox.headlet(&[&["reap", "--parent-pid", &parent, "--proc-pid", &target], options].concat()).ok();
    }
}

#[test]
fn reap_ends_the_target_when_the_parent_dies_and_leaves_without_sitting_out_the_grace() {
    let sandbox = Sandbox::new();
    let watched = Watched::start(&sandbox, "setsid fixture linger child & wait");
    let child = sandbox.process("child");
    watched.reap(&sandbox, watched.target.process(), &["--grace", "1h"]);
    assert!(child.is_alive());
    watched.parent.signal(Signal::SIGKILL);
    eventually("the target, its child and the reaper to be gone", || sandbox.processes().is_empty());
}

#[test]
fn reap_kills_the_children_that_it_was_told_of_when_the_target_exits() {
    let sandbox = Sandbox::new();
    let watched = Watched::start(&sandbox, "(trap '' TERM; setsid fixture linger orphan &); fixture await go");
    let orphan = sandbox.process("orphan");
    watched.reap(
        &sandbox,
        watched.target.process(),
        &["--grace", "50ms", "--initial-children", &orphan.pid.to_string()],
    );
    sandbox.release("go");
    orphan.await_end();
    assert!(watched.parent.process().is_alive());
}

#[test]
fn reap_kills_the_group_of_a_target_that_leads_it() {
    let sandbox = Sandbox::new().with("SKYPILOT_SUBPROCESS_DAEMON_KILL_PG", "1");
    let watched = Watched::start(&sandbox, "(fixture linger orphan &); exec fixture linger main");
    let group = ["orphan", "main"].map(|name| sandbox.process(name));
    watched.reap(&sandbox, watched.target.process(), &[]);
    watched.parent.signal(Signal::SIGKILL);
    group.into_iter().for_each(Process::await_end);
}

#[test]
fn reap_spares_the_group_of_a_target_that_does_not_lead_it() {
    let sandbox = Sandbox::new().with("SKYPILOT_SUBPROCESS_DAEMON_KILL_PG", "1");
    let watched = Watched::start(&sandbox, "fixture linger member & exec fixture linger leader");
    let [member, leader] = ["member", "leader"].map(|name| sandbox.process(name));
    watched.reap(&sandbox, member, &["--initial-children", ""]);
    watched.parent.signal(Signal::SIGKILL);
    eventually("only the leader to be left", || sandbox.processes() == [leader]);
}

#[test]
fn reap_ends_more_processes_than_it_has_descriptors() {
    let sandbox = Sandbox::new();
    let watched = Watched::start(&sandbox, "for _ in $(seq 60); do sleep 1000 & done; touch forked; wait");
    sandbox.await_file("forked");
    let [parent, target] = [&watched.parent, &watched.target].map(|running| running.process().pid);
    sandbox.shell(&format!("ulimit -n 20; headlet reap --parent-pid {parent} --proc-pid {target}")).ok();
    watched.parent.signal(Signal::SIGKILL);
    eventually("all to be gone", || sandbox.processes().is_empty());
}
