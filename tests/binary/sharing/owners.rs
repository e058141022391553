//! What is a user's stays theirs, and what becomes of it when their account changes.

use super::Lab;
use crate::harness::*;

const SECRET: &str = "hunter2";

/// In place, since the lists are mounted as single files.
fn rewrite(lab: &Lab, list: &str, script: &str) {
    lab.root.shell(&format!("sed '{script}' ../{list} >../new && cat ../new >../{list}")).ok();
}

fn set_shadow(lab: &Lab, password: &str, expiry: &str) {
    lab.root.write("../shadow", format!("alice:{password}:20000:0:99999:7::{expiry}:\n"));
}

#[track_caller]
fn await_reason(lab: &Lab, id: &str, part: &str) {
    lab.root.await_job(id, |job| job["reason"].as_str().is_some_and(|reason| reason.contains(part)));
}

#[test]
fn a_sweeps_values_show_in_no_record_directory_or_reason_of_anothers() {
    let lab = require!(Lab::new());
    let sweep = format!("--each KEY={SECRET},{SECRET}b --cwd '/{{KEY}}' -- '/{{KEY}}/tool'");
    lab.alice.shell(&format!("headlet submit {sweep}")).ok();
    lab.alice.wait("1");
    for call in ["queue --all", "queue 1", "status 1", "status 1.0", "wait 1", "wait 1.0"] {
        let said = lab.bob.shell(&format!("headlet {call} 2>&1; headlet {call} --json 2>&1; true")).ok();
        assert!(said.contains("failed") && !said.contains(SECRET), "{call}: {said}");
    }
    for reader in [&lab.alice, &lab.carol] {
        assert_eq!(reader.status("1.0")["values"]["KEY"], SECRET);
        assert_reason(&reader.status("1"), SECRET);
    }
}

#[cfg(feature = "dashboard")]
#[tokio::test]
async fn nor_in_events_or_on_the_dashboard() {
    use futures::StreamExt;

    let lab = require!(super::permissions::lab());
    let bob = super::permissions::client_of(&lab.bob).await;
    let mut events = std::pin::pin!(bob.events().await.unwrap());
    lab.alice.submit(&["--each", &format!("KEY={SECRET},{SECRET}b"), "--", "/{KEY}/tool"]);
    loop {
        let job = tokio::time::timeout(PATIENCE, events.next()).await.unwrap().unwrap().unwrap();
        assert!(!format!("{job:?}").contains(SECRET), "{job:?}");
        if job.member.is_none() && job.state.is_final() {
            break;
        }
    }
    for (user, may_see) in [(&lab.bob, false), (&lab.alice, true)] {
        let url = user.info()["dashboard_url"].as_str().unwrap().replace("http://", "");
        let (host, token) = url.split_once("/?token=").unwrap();
        for path in ["/api/jobs", "/api/jobs?text=1.0", "/api/jobs/1", "/api/jobs/1.0"] {
            let mut connection = crate::serve::http::Connection::to(host);
            connection.send(format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {token}\r\n\r\n"));
            assert_eq!(connection.answer().body.contains(SECRET), may_see, "{path}");
        }
    }
}

#[test]
fn an_admin_reads_a_terminals_log_and_cannot_attach() {
    let lab = require!(Lab::new());
    let id = lab.alice.submit(&["--tty", "-c", "echo shown; fixture linger job"]);
    for admin in [&lab.carol, &lab.root] {
        eventually("the log", || admin.log(&id).contains("shown"));
        let mut terminal = crate::interactive::Terminal::running(admin, &format!("headlet attach {id}"));
        terminal.expect("only its owner");
        assert_ne!(terminal.finish(), 0);
    }
}

#[test]
fn a_new_account_with_an_old_uid_has_nothing_of_the_old_ones() {
    let lab = require!(Lab::with(&[("HEADLET_USER_QUEUE", "2")]));
    let keyed = ["--name", "train", "--key", "k", "--", "echo", "private"];
    lab.alice.wait(&lab.alice.submit(&keyed));
    lab.root.headlet(&["pause"]).ok();
    let queued = [(); 2].map(|()| lab.alice.submit(&["--", "true"]));
    let dave = lab.root.as_user("2001").with("HOME", lab.root.home().join("alice"));
    rewrite(&lab, "passwd", "s/^alice:/dave:/");
    await_reason(&lab, &queued[0], "removed or renamed");
    lab.root.headlet(&["resume"]).ok();

    for call in ["logs", "rerun", "prune"] {
        dave.headlet(&[call, "1"]).refused(&["belongs to alice, an earlier account"]);
    }
    dave.headlet(&["status", "train"]).refused(&["no job"]);
    assert_eq!(dave.submit(&keyed), "4");
    assert_ended(&dave.wait("4"), "succeeded", 0);
    dave.shell("headlet cancel --all && headlet wait --all && headlet prune --yes").ok();
    assert_eq!(column(&dave.jobs(), "state"), ["succeeded", "pending", "pending"]);

    rewrite(&lab, "passwd", "s/^dave:/alice:/");
    assert_ended(&lab.alice.wait(&queued[1]), "succeeded", 0);
    assert_eq!(lab.alice.submit(&keyed), "1");
    assert_eq!(lab.alice.log("train"), "private\n");
}

#[test]
fn a_locked_account_starts_nothing_even_under_the_next_agent() {
    let lab = require!(Lab::with(&[("HEADLET_LISTEN", "127.0.0.1:0")]));
    let token = lab.alice.headlet(&["token"]).ok();
    let with_token = || {
        let url = &lab.root.info()["api_url"];
        lab.bob.shell(&format!("HEADLET_URL={url} HEADLET_TOKEN={} headlet queue", token.trim()))
    };
    let running = lab.alice.submit(&["--on-end", "touch hook", "--", "fixture", "await", "go"]);
    let queued = lab.alice.submit(&["--after", &running, "--", "true"]);
    lab.alice.await_state(&running, "running");

    set_shadow(&lab, "$6$salt$hash", "1");
    await_reason(&lab, &queued, "has expired");
    set_shadow(&lab, "!$6$salt$hash", "");
    await_reason(&lab, &queued, "is locked");
    with_token().refused(&["locked"]);
    lab.root.kill_agent();
    let agent = lab.root.start(&["agent", "--shared"]);
    eventually("the agent", || lab.root.headlet(&["info"]).status.success());
    lab.root.release("go");
    assert_ended(&lab.root.wait(&running), "succeeded", 0);
    eventually("the hook to be left out", || agent.stderr().contains("locked, expired or gone"));
    lab.root.keep(agent);
    lab.bob.headlet(&["run", "--", "true"]).ok();
    await_reason(&lab, &queued, "is locked");
    assert!(!lab.root.exists("hook"));

    set_shadow(&lab, "!", "");
    assert_ended(&lab.root.wait(&queued), "succeeded", 0);
    with_token().ok();
}

#[test]
fn a_locked_accounts_replica_is_not_replaced_until_it_is_unlocked() {
    let lab = require!(Lab::new());
    let address = super::serving::up(&lab, "cpus: 1");
    let witness = lab.alice.submit(&["--after", "1", "--", "true"]);
    set_shadow(&lab, "!$6$salt$hash", "");
    await_reason(&lab, &witness, "is locked");
    lab.root.kill(lab.root.process("replica-1"));
    eventually("a replacement", || list(&lab.root.jobs()).len() == 3);
    await_reason(&lab, "3", "is locked");

    set_shadow(&lab, "*", "");
    eventually("its answer", || crate::serve::http::get(&address, "/").body == "a 2");
    lab.alice.headlet(&["serve", "down", "s"]).ok();
}
