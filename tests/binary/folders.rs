//! Lasting folders, and the paths at which a task sees them. Buckets and containers are in `tests/mounts/`.

use crate::harness::*;

/// As a user who is not root, on a machine that allows user namespaces.
pub fn with_views() -> Result<Sandbox, String> {
    let sandbox = Sandbox::new().unprivileged();
    sandbox
        .shell("unshare --map-root-user --mount true")
        .status
        .success()
        .then_some(sandbox)
        .ok_or("user namespaces".into())
}

/// The same on a machine that does not: a namespace's own limit on further ones is 0.
pub fn without_views() -> Result<Sandbox, String> {
    let mut sandbox = with_views()?;
    let forbid = "echo 0 > /proc/sys/user/max_mnt_namespaces && exec fixture linger limited";
    let holder = sandbox.keep(sandbox.spawn(sandbox.command("unshare").args(["--map-root-user", "sh", "-c", forbid])));
    sandbox.process("limited");
    sandbox.wrap(["nsenter", "--target", &holder.pid.to_string(), "--user", "--preserve-credentials"]);
    Ok(sandbox)
}

fn run(sandbox: &Sandbox, flags: &[&str], yaml: &str) -> String {
    sandbox.write("task.yaml", yaml);
    sandbox.headlet(&[&["run"], flags, &["task.yaml"]].concat()).ok()
}

#[test]
fn a_checkpoint_survives_a_retry_the_next_job_and_a_prune_until_it_is_deleted() {
    let sandbox = require!(with_views());
    sandbox.shell("mkdir seed && echo seeded > seed/log").ok();
    let first = "file_mounts: {/headlet-test/ckpt: {name: runs, source: seed}}\n\
                 run: echo $HEADLET_ATTEMPT >> /headlet-test/ckpt/log; [ $HEADLET_ATTEMPT = 2 ]";
    run(&sandbox, &["--retries", "1", "--retry-delay", "0s"], first);
    sandbox.headlet(&["prune", "--snapshots", "--yes"]).ok();
    assert_eq!(
        run(&sandbox, &[], "volumes: {/v: runs}\nrun: cat /v/log; ! mkdir /beside 2>/dev/null"),
        "seeded\n1\n2\n"
    );
    assert!(!std::path::Path::new("/headlet-test").exists());
    assert_eq!(sandbox.read("seed/log"), "seeded\n");

    let listed = sandbox.headlet(&["storage", "--json"]).json();
    assert!(column(&listed, "name") == ["runs"] && listed[0]["bytes"] == 11, "{listed}");
    sandbox.headlet(&["storage", "delete", "runs", "other"]).refused(&["other", "headlet storage"]);
    sandbox.headlet(&["storage", "delete", ".."]).refused(&["cannot name storage"]);
    sandbox.write("task.yaml", "volumes: {/v: runs}\nrun: echo up; fixture await go");
    let job = sandbox.submit(&["task.yaml"]);
    sandbox.await_log(&job, "up\n");
    sandbox.headlet(&["storage", "delete", "runs"]).refused(&["a running job uses runs"]);
    sandbox.release("go");
    sandbox.wait(&job);
    sandbox.headlet(&["storage", "delete", "runs"]).ok();
    assert_eq!(sandbox.headlet(&["storage", "list", "--json"]).ok().trim(), "[]");
}

#[test]
fn settings_say_where_folders_are_and_which_stand_for_buckets() {
    let mut sandbox = require!(with_views());
    sandbox.shell("mkdir -p mirror/set && echo local > mirror/set/file").ok();
    sandbox.set("HEADLET_STORAGE", sandbox.path("elsewhere"));
    sandbox.set("HEADLET_BUCKETS", format!("gs://data={}", sandbox.path("mirror").display()));
    let yaml = "file_mounts:\n  ~/in: {source: 'gs://data/set', config: {mount: {read_only: true}}}\n  copy: gs://data/set/file\n\
                volumes: {/v: {name: kept, sub_path: a/b}, /own: {size: 1Gi}}\n\
                run: cat ~/in/file copy > /v/out; touch /own/x; ! touch ~/in/new 2>/dev/null";
    run(&sandbox, &[], yaml);
    assert_eq!(sandbox.read("elsewhere/kept/a/b/out"), "local\nlocal\n");
    assert_eq!(list(&sandbox.headlet(&["storage", "--json"]).json()).len(), 2);
}

#[test]
fn a_read_only_folder_is_never_shown_through_a_link() {
    for (sandbox, has_views) in [(require!(with_views()), true), (require!(without_views()), false)] {
        run(&sandbox, &[], "volumes: {~/data: set}\nrun: echo kept > ~/data/file");
        // To name ssh is to ask for links.
        let mount = "file_mounts: {~/data: {name: set, config: {mount: {read_only: true}}}}";
        sandbox.write("task.yaml", format!("{mount}\nrun: echo ssh; ! rm ~/data/file"));
        let job = sandbox.submit(&["task.yaml"]);
        assert_eq!(sandbox.wait(&job)["state"], if has_views { "succeeded" } else { "failed_setup" });
        assert_contains(&sandbox.log(&job), "data read-only");
        assert_eq!(sandbox.shell("cat $HEADLET_HOME/storage/set/file").ok(), "kept\n");
    }
}

#[test]
fn each_element_of_a_sweep_has_its_own_folders() {
    let sandbox = require!(with_views());
    let yaml =
        "envs: {lr: }\nvolumes: {/named: 'run-${lr}', /own: {size: 1Gi}}\nrun: ls /own > /named/$lr; touch /own/x";
    run(&sandbox, &["--each", "lr=1,2", "--max-running", "1"], yaml);
    assert_eq!(sandbox.shell("cd $HEADLET_HOME/storage && wc -c run-*/*").ok(), "0 run-1/1\n0 run-2/2\n0 total\n");
    sandbox.write("task.yaml", "volumes: {/named: run-$lr}\nrun: x");
    sandbox.headlet(&["submit", "task.yaml"]).refused(&["$lr", "--env lr=VALUE"]);
}

#[test]
fn a_file_is_mounted_where_its_user_may_not_write() {
    let sandbox = require!(with_views());
    sandbox.write("settings", "mine\n");
    assert_eq!(run(&sandbox, &[], "file_mounts: {/root/in/a: settings}\nrun: cat /root/in/a"), "mine\n");
    assert_eq!(
        run(&sandbox, &[], "file_mounts: {/etc/headlet-test/a: settings}\nrun: cat /etc/headlet-test/a"),
        "mine\n"
    );
}

#[test]
fn two_jobs_use_one_mount_point_side_by_side_or_else_in_turn() {
    for (sandbox, has_views) in [(require!(with_views()), true), (require!(without_views()), false)] {
        let start = |name: &str| {
            let script = format!("echo up; fixture await {name}; touch ~/point/{name}");
            sandbox
                .write("task.yaml", format!("volumes: {{~/point: {name}}}\nresources: {{cpus: 0.1}}\nrun: {script}"));
            sandbox.submit(&["task.yaml"])
        };
        let first = start("one");
        sandbox.await_log(&first, "up\n");
        let second = start("two");
        let expected = if has_views { "up" } else { "waiting for another job" };
        eventually(expected, || sandbox.log(&second).contains(expected));
        for (job, name) in [(first, "one"), (second, "two")] {
            sandbox.release(name);
            assert_ended(&sandbox.wait(&job), "succeeded", 0);
            assert_eq!(sandbox.shell(&format!("ls $HEADLET_HOME/storage/{name}")).ok(), format!("{name}\n"));
        }
        assert!(!sandbox.home().join("point").is_symlink());
    }
}

#[test]
fn a_task_that_uses_sudo_stays_out_of_a_user_namespace_if_it_can() {
    let sandbox = require!(with_views());
    let own = sandbox.shell("readlink /proc/self/ns/user").ok();
    let yaml = "volumes: {~/point: kept}\nrun: echo sudo > ~/point/x; readlink /proc/self/ns/user";
    assert_eq!(run(&sandbox, &[], yaml), own);
    assert_contains(&run(&sandbox, &[], &yaml.replace("~/point", "/point")), "sudo may not work");
}

#[test]
fn parallel_tasks_reach_each_other_by_name() {
    let sandbox = require!(with_views());
    let yaml = "name: pair\nexecution: parallel\n---\nname: server\nrun: 'true'\n---\nname: client\n\
                run: getent ahostsv4 server-0.${SKYPILOT_JOBGROUP_NAME} | head -1";
    let found = run(&sandbox, &[], yaml);
    assert!(found.contains("127.0.0.1") && found.contains("server-0.pair"), "{found}");
}

#[test]
fn a_pools_jobs_see_what_its_setup_put_in_storage() {
    let sandbox = require!(with_views());
    sandbox.write("settings", "mounted\n");
    let files = "volumes: {/models: {size: 1Gi}}\nfile_mounts: {/settings: settings}\n";
    sandbox.write("pool.yaml", format!("pool: {{workers: 1}}\n{files}setup: echo fetched > /models/m"));
    sandbox.headlet(&["pool", "apply", "--name", "p", "--image", "x", "pool.yaml"]).refused(&["--image none"]);
    sandbox.headlet(&["pool", "apply", "--name", "p", "pool.yaml"]).ok();
    assert_eq!(
        sandbox.headlet(&["run", "--pool", "p", "--", "cat", "/models/m", "/settings"]).ok(),
        "fetched\nmounted\n"
    );
    sandbox.headlet(&["pool", "down", "p"]).ok();
}

#[test]
fn a_task_is_refused_at_submit_if_its_program_is_missing() {
    let sandbox = Sandbox::new();
    sandbox.ensure_agent();
    let submit = |yaml: &str| {
        sandbox.write("task.yaml", yaml);
        sandbox.shell("PATH=$(dirname $(command -v headlet)) headlet submit task.yaml")
    };
    submit("file_mounts: {/data: 's3://bucket'}\nrun: x").refused(&["s3://bucket needs rclone", "install"]);
    submit("resources: {image_id: 'docker:ubuntu'}\nrun: x").refused(&["podman or docker", "install", "--image none"]);
    sandbox.write_program("../bin/rclone", "");
    submit("file_mounts: {/data: {source: 's3://bucket'}}\nrun: x").refused(&["fusermount3", "mode: COPY"]);
    assert!(list(&sandbox.jobs()).is_empty());
}
