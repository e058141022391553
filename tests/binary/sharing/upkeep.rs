//! Reloads, backups and reboots of a shared agent.

use super::Lab;
use crate::harness::*;

#[test]
fn a_group_that_is_missing_stops_nothing_and_is_found_by_a_reload() {
    let lab = require!(Lab::with(&[("HEADLET_ADMIN_GROUP", "wardens")]));
    lab.alice.headlet(&["run", "--", "true"]).ok();
    assert_contains(&lab.alice.info()["notices"].to_string(), "only root is an admin");
    lab.root.headlet(&["reload"]).refused(&["there is no group"]);
    lab.carol.headlet(&["reload"]).refused(&["only an admin"]);

    lab.root.shell("echo wardens:x:2102:carol >>/etc/group; headlet reload").ok();
    lab.carol.headlet(&["reload"]).ok();
}

#[test]
fn an_admin_backs_up_with_their_own_rights_and_only_root_restores() {
    let lab = require!(Lab::new());
    lab.root.headlet(&["pause"]).ok();
    let id = lab.alice.submit(&["--", "id", "-un"]);
    lab.carol.shell("headlet backup ~alice/copy").refused(&["Permission denied"]);
    assert_eq!(lab.carol.shell("headlet backup copy && stat -c '%U %a' copy").ok(), "carol 600\n");
    lab.alice.headlet(&["cancel", &id]).ok();
    lab.carol.headlet(&["restore", "copy"]).refused(&["only root"]);
    lab.root.shell("HEADLET_HOME=$PWD/own headlet restore copy").refused(&["a shared agent's backup"]);

    lab.root.shell("headlet restore copy && headlet resume").ok();
    lab.alice.wait(&id);
    assert_eq!(lab.alice.log(&id), "alice\n");
}

#[test]
fn a_secret_keeps_only_its_own_users_variables_out_of_a_backup() {
    let lab = require!(Lab::new());
    lab.root.headlet(&["pause"]).ok();
    lab.alice.shell("STAGE=production MY_TOKEN=alices-own-9f3k headlet submit -c 'echo $MY_TOKEN'").ok();
    lab.bob.shell("headlet submit --secret STAGE=production -- true").ok();
    lab.bob.shell("STAGE=production MY_TOKEN=bobs-own-7d2m headlet submit -- true").ok();
    lab.root.shell("headlet backup copy && ! grep -q bobs-own-7d2m copy && headlet cancel --everyone").ok();

    lab.root.shell("headlet restore copy && headlet resume").ok();

    assert_ended(&lab.alice.wait("1"), "succeeded", 0);
    assert_eq!(lab.alice.log("1"), "alices-own-9f3k\n");
    assert_reason(&lab.bob.wait("3"), "came from a backup");
}

#[test]
fn the_queue_tells_every_user_of_a_planned_pause() {
    let lab = require!(Lab::new());
    lab.carol.headlet(&["pause", "--at", "+1h"]).ok();
    assert_contains(&lab.alice.shell("headlet queue 2>&1").ok(), "the queue pauses at");
}

#[test]
fn after_a_reboot_no_command_starts_a_personal_agent_until_sharing_is_given_up() {
    let private = "mount -t tmpfs none /run && mount -t tmpfs none /var/lib";
    let sandbox = require!(root().and_then(|()| Sandbox::new().without("HEADLET_HOME").with_mounts(private)));
    let agent = sandbox.start_agent(&["--shared"]);
    sandbox.headlet(&["unshare"]).refused(&["is running"]);
    sandbox.headlet(&["shutdown"]).ok();
    agent.await_end();
    sandbox.shell("rm -r /run/headlet").ok();

    sandbox.headlet(&["run", "--", "true"]).refused(&["shared agent is not running"]);

    sandbox.headlet(&["unshare"]).ok();
    sandbox.headlet(&["run", "--", "true"]).ok();
}
