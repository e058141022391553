//! The agent is a good guest in its host.

use std::process::Command;

use headlet::{Agent, Error, JobSpec, JobState, LogQuery, block_on};

use crate::fixture::{Embedded, builder, in_time};

#[test]
fn it_works_without_a_runtime() {
    assert_eq!(block_on(Embedded::start().output_of(JobSpec::shell("echo hello"))), b"hello\n");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn clones_of_the_handle_work_in_the_tasks_of_a_multi_threaded_runtime() {
    let embedded = Embedded::start();
    let tasks = (0..8).map(|code| {
        let agent = embedded.agent.clone();
        tokio::spawn(async move {
            let id = agent.submit(JobSpec::shell(format!("exit {code}"))).await.unwrap().id;
            assert_eq!(agent.wait(id).await.unwrap().exit_code, Some(code));
        })
    });
    in_time(futures::future::try_join_all(tasks)).await.unwrap();
}

#[tokio::test]
async fn two_agents_in_one_process_are_independent() {
    let (first, second) = (Embedded::start(), Embedded::start());
    let held = second.hold_job().await;
    assert_eq!(in_time(first.output_of(JobSpec::shell("echo first"))).await, b"first\n");
    in_time(first.shutdown()).await.unwrap();
    second.let_go();
    assert_eq!(in_time(second.wait(held)).await.unwrap().state, JobState::Succeeded);
}

#[test]
fn a_state_directory_has_one_agent() {
    let first = Embedded::start();
    assert!(matches!(builder(&first.home()).start(), Err(Error::AlreadyRunning { .. })));
}

#[tokio::test]
async fn the_hosts_children_and_signals_are_left_alone() {
    // The C library takes real-time signals for its own threads, so only the standard ones count.
    let dispositions = || {
        let status = procfs::process::Process::myself().unwrap().status().unwrap();
        [status.sigign, status.sigcgt].map(|mask| mask & 0x7fff_ffff)
    };
    let before = dispositions();
    let mut finished = Command::new("sh").args(["-c", "exit 7"]).spawn().unwrap();
    let mut running = Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();

    let agent = Embedded::start();
    in_time(agent.cancel(agent.hold_job().await)).await.unwrap();
    assert_eq!(dispositions(), before);
    assert!(!nix::sys::prctl::get_child_subreaper().unwrap());
    in_time(agent.shutdown()).await.unwrap();

    assert_eq!(finished.wait().unwrap().code(), Some(7));
    assert_eq!(running.try_wait().unwrap(), None);
    assert!(running.wait().unwrap().success());
}

#[test]
fn forgetting_init_is_a_clear_error() {
    let home = tempfile::tempdir().unwrap();
    assert_eq!(Agent::builder().home(home.path()).start().unwrap_err(), Error::NotInitialized);
}

#[tokio::test]
async fn the_next_agent_adopts_what_runs_at_shutdown() {
    let mut embedded = Embedded::start();
    let id = embedded.hold_job().await;
    in_time(embedded.shutdown()).await.unwrap();
    assert!(matches!(in_time(embedded.submit(JobSpec::shell("true"))).await, Err(Error::Unavailable { .. })));

    embedded.agent = builder(&embedded.home()).start().unwrap();
    embedded.let_go();
    let job = in_time(embedded.wait(id)).await.unwrap();
    assert_eq!((job.state, job.attempts.len()), (JobState::Succeeded, 1));
    assert_eq!(embedded.log(id, LogQuery::default()).collect_bytes().await.unwrap(), b"before\nafter\n");
}
