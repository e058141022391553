//! What admins do to other users' jobs.

use super::Lab;
use crate::harness::*;

fn changes(user: &Sandbox, id: &str) -> Vec<String> {
    let job = user.status(id);
    let described = |change: &Value| format!("{} {}", change["user"], change["kind"]).replace('"', "");
    job["changes"].as_array().into_iter().flatten().map(described).collect()
}

#[test]
fn all_means_ones_own_even_for_root_and_only_admins_ask_for_more() {
    let lab = require!(Lab::new());
    lab.root.headlet(&["pause"]).ok();
    let ids = [&lab.alice, &lab.bob, &lab.root].map(|user| user.submit(&["--", "true"]));
    let states = || ids.each_ref().map(|id| lab.root.state_of(id));
    for command in ["cancel", "wait", "prune"] {
        lab.bob.headlet(&[command, "--everyone"]).refused(&["only an admin"]);
        lab.bob.headlet(&[command, "--user", "alice"]).refused(&["only an admin"]);
        lab.carol.headlet(&[command, "--user", "alcie"]).refused(&["alcie"]);
    }
    lab.root.shell("! headlet cancel 1 --everyone && ! headlet cancel --user bob --everyone && ! headlet cancel").ok();

    lab.root.shell("headlet cancel --all && ! headlet wait --all").ok();
    assert_eq!(states(), ["pending", "pending", "cancelled"]);
    lab.carol.shell("headlet cancel --user alice && ! headlet wait --user alice --since 1h").ok();
    assert_eq!(states(), ["cancelled", "pending", "cancelled"]);
    lab.carol.shell("headlet cancel --everyone && headlet wait --everyone").ok();

    let left = || column(&lab.root.jobs(), "user");
    lab.root.headlet(&["prune", "--yes"]).ok();
    assert_eq!(left(), ["alice", "bob"]);
    lab.carol.headlet(&["prune", "--yes", "--user", "bob", "--snapshots"]).refused(&["snapshots"]);
    lab.carol.headlet(&["prune", "--yes", "--user", "bob"]).ok();
    assert_eq!(left(), ["alice"]);
    lab.carol.headlet(&["prune", "--yes", "--everyone"]).ok();
    assert!(left().is_empty());

    lab.root.headlet(&["resume"]).ok();
    lab.alice.submit(&["--", "fixture", "linger", "last"]);
    let last = lab.root.process("last");
    lab.root.headlet(&["shutdown", "--cancel"]).ok();
    last.assert_gone();
}

#[test]
fn a_record_says_who_cancelled_it_and_so_does_each_members() {
    let lab = require!(Lab::new());
    let running = lab.alice.submit(&["--", "fixture", "linger", "job"]);
    lab.root.process("job");
    lab.root.headlet(&["pause"]).ok();
    assert_eq!(lab.alice.submit(&["--array", "0-4999", "--", "true"]), "2");

    lab.carol.headlet(&["cancel", &running, "2.1", "2.3-5"]).ok();
    lab.alice.headlet(&["cancel", "2.2"]).ok();
    lab.root.headlet(&["cancel", "2"]).ok();

    assert_eq!(changes(&lab.alice, &running), ["carol cancelled"]);
    assert_contains(&lab.alice.headlet(&["status", &running]).ok(), "by carol");
    assert_eq!(changes(&lab.alice, "2"), ["carol partly_cancelled", "alice partly_cancelled", "root cancelled"]);
    for (member, user) in [("2.1", "carol"), ("2.2", "alice"), ("2.4", "carol"), ("2.4000", "root")] {
        assert_eq!(changes(&lab.alice, member), [format!("{user} cancelled")], "{member}");
    }
}

#[test]
fn an_owner_cannot_undo_what_an_admin_imposed_until_an_admin_has() {
    let lab = require!(Lab::new());
    lab.root.headlet(&["pause"]).ok();
    lab.alice.submit(&["--array", "1-9", "--timeout", "2h", "--cpus", "2", "--", "true"]);
    lab.alice.submit(&["--", "true"]);
    let cases = [
        ("hold 1", "hold 1", "release 1"),
        ("priority 1 -5", "priority 1 -6", "priority 1 0"),
        ("edit 1 --timeout 1h", "edit 1 --timeout 30m", "edit 1 --timeout none"),
        ("edit 1 --max-running 2", "edit 1 --max-running 1", "edit 1 --max-running 0"),
        ("edit 1 --cpus 1", "edit 1 --cpus 0.5", "edit 1 --cpus 2"),
        ("edit 1 --after 2", "hold 1", "edit 1 --after none"),
    ];
    for (imposed, ..) in cases {
        lab.carol.shell(&format!("headlet {imposed}")).ok();
    }
    lab.root.kill_agent();
    lab.root.start_agent(&["--shared"]);
    assert_reason(&lab.alice.status("1"), "held by the admin carol");
    assert_eq!(changes(&lab.alice, "1"), ["carol held", "carol edited"]);

    for (_, stricter, undone) in cases {
        lab.alice.shell(&format!("headlet {stricter}")).ok();
        lab.alice.shell(&format!("headlet {undone}")).refused(&["the admin carol"]);
        lab.root.shell(&format!("headlet {undone}")).ok();
        lab.alice.shell(&format!("headlet {stricter} && headlet {undone}")).ok();
    }
}

#[test]
fn only_an_admin_extends_a_job_beyond_the_cap_and_its_owners_edits_keep_that() {
    let lab = require!(Lab::with(&[("HEADLET_USER_TIMEOUT", "1h")]));
    let id = lab.alice.submit(&["--array", "1-1", "--", "fixture", "linger", "job"]);
    lab.root.process("job");
    lab.alice.headlet(&["edit", &id, "--timeout", "2h"]).refused(&["the cap"]);

    lab.carol.headlet(&["edit", &id, "--timeout", "3h"]).ok();

    lab.alice.headlet(&["edit", &id, "--max-running", "1"]).ok();
    assert_eq!(lab.alice.status(&format!("{id}.1"))["timeout_seconds"], 10_800.0);
    lab.alice.headlet(&["edit", &id, "--timeout", "4h"]).refused(&["the cap"]);
    lab.alice.headlet(&["edit", &id, "--timeout", "2h"]).ok();
}
