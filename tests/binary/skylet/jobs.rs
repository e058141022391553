use headlet::internal::skypilot::jobs::*;
use headlet::internal::skypilot::managed::{self, cancel_jobs_request::CancellationCriteria};

use super::node::{MARK, Node, foreign_driver};
use crate::harness::*;

#[test]
fn a_job_runs_once_and_its_native_job_ends_as_it_did() {
    let node = Node::taken_over(Sandbox::new());
    let id = node.launch("echo ran >> runs; echo hello; fixture await go");
    node.await_text("runs", "ran\n");
    node.queue(id, "echo again >> runs");
    node.database().execute("UPDATE jobs SET status = 'FAILED', exit_codes = '0,7'", []).unwrap();
    node.release("go");
    assert_ended(&node.wait(&node.native(id)), "failed", 7);
    node.queue(id, "echo again >> runs");
    assert_eq!((node.row_status(id), node.read("runs")), ("FAILED".into(), "ran\n".into()));
    assert_eq!(node.log(&node.native(id)), "hello\n");
}

#[test]
fn drivers_start_in_turn_and_a_crash_moves_the_queue_on() {
    let node = Node::taken_over(Sandbox::new());
    let [first, second, third] = ["a", "b", "c"].map(|name| node.launch(&format!("exec fixture linger {name}")));
    node.process("a");
    assert_reason(&node.status(&node.native(second)), "earlier SkyPilot job");
    node.write_status(first, "RUNNING");
    let driver = node.process("b");
    assert_eq!(node.state_of(&node.native(third)), "pending");
    node.kill(driver);
    node.await_status(second, "FAILED_DRIVER");
    node.process("c");
    assert_eq!(node.row_status(first), "RUNNING");
}

#[test]
fn a_cancel_ends_what_carries_the_jobs_id_and_nothing_else() {
    let node = Node::taken_over(Sandbox::new());
    let id = node.launch("exec fixture linger driver");
    // As Ray's workers start them: below no driver.
    let start = |id, command| node.shell(&format!("(SKYPILOT_INTERNAL_JOB_ID={id} setsid bash -c '{command}' &)")).ok();
    start(id, "trap \"\" TERM; env -u SKYPILOT_INTERNAL_JOB_ID fixture linger child & exec fixture linger stray");
    start(id + 10, "exec fixture linger other");
    start(id, "exec -a raylet\\ /tmp/ray_skypilot/raylet fixture linger ray");
    let native =
        node.submit(&["--env", &format!("SKYPILOT_INTERNAL_JOB_ID={id}"), "--", "fixture", "linger", "native"]);
    let [ours, others] =
        [["driver", "stray", "child"], ["other", "ray", "native"]].map(|all| all.map(|it| node.process(it)));

    assert_eq!(node.cancel(id), [id]);
    assert_eq!(node.wait(&node.native(id))["state"], "cancelled");
    ours.into_iter().for_each(Process::assert_gone);
    assert!(others.iter().all(|process| process.is_alive()) && node.state_of(&native) == "running");
    assert_eq!((node.row_status(id), node.cancel(id)), ("CANCELLED".into(), vec![]));
    others.into_iter().for_each(|process| node.kill(process));
}

#[test]
fn a_cancel_outlasts_a_dying_drivers_last_write() {
    let node = Node::taken_over(Sandbox::new());
    let id = node.launch("trap 'touch told; fixture await go; exit' TERM; fixture linger driver & wait");
    node.process("driver");
    let cancel = node.start(&["cancel", &node.native(id)]);
    node.await_file("told");
    node.write_status(id, "RUNNING");
    node.release("go");
    cancel.finish().ok();
    node.await_status(id, "CANCELLED");
}

#[test]
fn a_forced_cancel_reaches_a_driver_that_python_launched() {
    let node = Node::taken_over(Sandbox::new());
    node.shell(&foreign_driver(1, "driver")).ok();
    node.record_foreign(1, node.process("driver"));
    node.await_job(&node.native(1), |job| job["pid"].is_number());
    node.headlet(&["cancel", "--force", &node.native(1)]).ok();
    node.process("driver").assert_gone();
    node.await_status(1, "CANCELLED");
}

#[test]
fn a_stopped_keeper_and_driver_hold_up_no_cancel() {
    let node = Node::taken_over(Sandbox::new());
    for (name, is_forced) in [("asked", false), ("forced", true)] {
        let id = node.launch(&format!("exec fixture linger {name}"));
        let driver = node.process(name);
        node.write_status(id, "RUNNING");
        let job = node.await_job(&node.native(id), |job| job["pid"].is_number());
        for process in [Process::find(job["pid"].as_i64().unwrap() as i32).unwrap(), driver] {
            node.signal(process, Signal::SIGSTOP);
        }
        match is_forced {
            true => drop(node.headlet(&["cancel", "--force", &node.native(id)]).ok()),
            false => assert_eq!(node.cancel(id), [id]),
        }
        assert_eq!(node.wait(&node.native(id))["state"], "cancelled");
        driver.assert_gone();
        node.await_status(id, "CANCELLED");
    }
}

fn a_driver_that_another_started_outlives_it(sandbox: Sandbox) {
    let node = Node::taken_over(sandbox);
    let first =
        node.launch(&format!("{}; (setsid fixture linger own &); fixture await go", foreign_driver(2, "guest")));
    let (guest, own, worker) = (node.process("guest"), node.process("own"), node.worker_of(&node.native(first)));
    node.record_foreign(2, guest);
    node.headlet(&["cancel", "--force", &node.native(first)]).ok();
    own.assert_gone();
    // No later job may get the worker that holds the guest.
    node.headlet(&["run", "--array", "1-4", "--", "true"]).ok();
    assert!(guest.is_alive());

    node.write_status(2, "SUCCEEDED");
    node.release("guest");
    assert_ended(&node.wait(&node.native(2)), "succeeded", 0);
    worker.await_end();
}

#[test]
fn a_guest_is_spared_without_cgroups() {
    a_driver_that_another_started_outlives_it(Sandbox::new());
}

#[test]
fn a_guest_is_spared_with_cgroups() {
    a_driver_that_another_started_outlives_it(require!(Sandbox::new().with_cgroups()));
}

#[test]
fn a_job_that_left_a_guest_while_no_agent_ran_is_concluded() {
    let node = Node::taken_over(Sandbox::new());
    let id = node.launch(&format!("{}; fixture await go", foreign_driver(2, "guest")));
    let (guest, native) = (node.process("guest"), node.native(id));
    let keeper = Process::find(node.await_job(&native, |job| job["pid"].is_number())["pid"].as_i64().unwrap() as i32);
    node.kill_agent();
    node.write_status(id, "SUCCEEDED");
    node.release("go");
    keeper.unwrap().await_end();
    node.take_over();
    assert_ended(&node.wait(&native), "succeeded", 0);
    assert!(guest.is_alive());
    node.release("guest");
}

#[test]
fn followers_get_text_from_the_mark_on_and_hold_nothing_up() {
    let node = Node::taken_over(Sandbox::new());
    let id = node.launch(&format!(r"printf 'noise\n{MARK}\n\xff 1\r2\r\n3\n'; touch said; fixture await go; echo 4"));
    node.await_file("said");
    let streams: Vec<_> = (0..100).map(|_| node.tail(TailLogsRequest { follow: true, ..Default::default() })).collect();
    let tail = |tail, tail_offset| node.drain(node.tail(TailLogsRequest { tail, tail_offset, ..Default::default() }));
    assert_eq!(tail(2, 0), ("2\r\n3\n".into(), 0));
    assert_eq!(tail(1, 2), ("\u{fffd} 1\r".into(), 0));
    assert_eq!(tail(0, 0).0, format!("{MARK}\n\u{fffd} 1\n2\n3\n"));

    let streams: Vec<_> =
        streams.into_iter().map(|mut one| (node.block_on(one.message()).unwrap().unwrap(), one)).collect();
    node.write_status(id, "FAILED");
    node.release("go");
    for (first, rest) in streams {
        let (text, code) = node.drain(rest);
        assert!((first.log_line + &text).starts_with(&format!("{MARK}\n\u{fffd} 1\r2\r\n3\n4\n")), "{text}");
        assert_contains(&text, "Job finished (status: FAILED).");
        assert_eq!(code, 100);
    }
}

#[test]
fn native_jobs_are_listed_followed_and_cancelled_as_managed_ones() {
    let node = Node::taken_over(Sandbox::new());
    node.launch("fixture await never");
    node.write("two.yaml", "name: two\n---\nname: a\nrun: echo first\n---\nname: b\nrun: fixture linger b\n");
    let id: i64 = node.submit(&["two.yaml"]).parse().unwrap();
    node.process("b");
    let table = node.call(node.managed_service().get_job_table(managed::GetJobTableRequest::default()));
    let rows: Vec<_> = table.jobs.iter().map(|row| (row.job_id, row.task_name.as_str(), row.status())).collect();
    assert_eq!(rows, [(id, "a", managed::ManagedJobStatus::Succeeded), (id, "b", managed::ManagedJobStatus::Running)]);

    let follow = managed::StreamLogsRequest { job_name: Some("two".into()), follow: true, ..Default::default() };
    let mut log = node.call(node.managed_service().stream_logs(follow));
    assert_eq!(node.block_on(log.message()).unwrap().unwrap().log_line, "first\n");
    let by_name = Some(CancellationCriteria::JobName("two".into()));
    let cancel = managed::CancelJobsRequest { cancellation_criteria: by_name, ..Default::default() };
    assert_contains(&node.call(node.managed_service().cancel_jobs(cancel)).message, "scheduled to be cancelled");
    let last = std::iter::from_fn(|| node.block_on(log.message()).unwrap()).last().unwrap();
    assert_eq!(last.exit_code, Some(103));
    node.process("b").assert_gone();
}
