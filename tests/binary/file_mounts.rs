//! Files that a task has copied to a path: no other job sees them there, and the user's own stay as they were.

use crate::folders::{with_views, without_views};
use crate::harness::*;

/// As root, as another user, and where links stand in for mounts. Each says whether its jobs have views.
fn machines() -> Result<[(Sandbox, bool); 3], String> {
    Ok([(Sandbox::new(), true), (with_views()?, true), (without_views()?, false)])
}

fn submit(sandbox: &Sandbox, flags: &[&str], mounts: &str, script: &str) -> String {
    sandbox.write("task.yaml", format!("resources: {{cpus: 0.1}}\nfile_mounts: {{{mounts}}}\nrun: |\n  {script}\n"));
    sandbox.submit(&[flags, &["task.yaml"]].concat())
}

fn log_of_success(sandbox: &Sandbox, job: &str) -> String {
    assert_eq!(sandbox.wait(job)["state"], "succeeded", "{}", sandbox.log(job));
    sandbox.log(job)
}

fn everything_in(sandbox: &Sandbox, folder: &str) -> String {
    sandbox.shell(&format!("cd {folder} && find . -mindepth 1 | sort | xargs")).ok()
}

/// The path that the last line of a log gives for what was written.
fn kept(log: &str) -> &str {
    let (_, rest) = log.rsplit_once(" is kept at ").unwrap_or_else(|| panic!("{log}"));
    rest.rsplit_once(" (").unwrap().0
}

#[test]
fn a_file_of_the_users_is_hidden_from_the_job_or_else_the_job_is_refused() {
    for (sandbox, has_views) in require!(machines()) {
        sandbox.shell("echo mine | tee ~/.netrc > config; echo given > example; ln -s $PWD/config ~/link").ok();
        let mounts = "~/.netrc: example, config: example, ~/link: example";
        let job = submit(&sandbox, &[], mounts, "cat ~/.netrc config ~/link; echo more >> ~/.netrc");
        if has_views {
            let log = log_of_success(&sandbox, &job);
            assert!(log.starts_with("given\ngiven\ngiven\nheadlet: what the job wrote at"), "{log}");
            assert_eq!(std::fs::read_to_string(kept(&log)).unwrap(), "given\nmore\n");
        } else {
            assert_eq!(sandbox.wait(&job)["state"], "failed_setup");
            assert_contains(&sandbox.log(&job), ".netrc: it would replace what is there");
        }
        assert_eq!(sandbox.shell("cat ~/.netrc config ~/link").ok(), "mine\nmine\nmine\n");

        sandbox.shell("echo mine > example").ok();
        assert_eq!(log_of_success(&sandbox, &submit(&sandbox, &[], "~/.netrc: example", "cat ~/.netrc")), "mine\n");
    }
}

#[test]
fn two_jobs_each_read_their_own_and_leave_nothing_at_the_destination() {
    for (sandbox, has_views) in require!(machines()) {
        let before = everything_in(&sandbox, "~");
        let jobs = ["one", "two"].map(|name| {
            sandbox.shell(&format!("mkdir from-{name}; echo {name} > from-{name}/{name}")).ok();
            let mounts = format!("~/new/folder: from-{name}, ~/new/file: from-{name}/{name}");
            let job = submit(
                &sandbox,
                &[],
                &mounts,
                &format!("echo up; fixture await {name}; cat ~/new/f*[e] ~/new/folder/*"),
            );
            let expected = if has_views || name == "one" { "up" } else { "waiting for another job" };
            eventually(expected, || sandbox.log(&job).contains(expected));
            (job, name)
        });
        for (job, name) in jobs {
            sandbox.release(name);
            let log = log_of_success(&sandbox, &job);
            assert!(log.ends_with(&format!("up\n{name}\n{name}\n")), "{log}");
        }
        assert_eq!(everything_in(&sandbox, "~"), before);
        let copies = "ls $HEADLET_HOME/snapshots/*/mounts $HEADLET_HOME/storage/.work/.locks | grep -v '[:]$' | xargs";
        assert_eq!(sandbox.shell(copies).ok(), "0 1 0 1\n");
    }
}

#[test]
fn a_folder_is_merged_with_the_users_and_outputs_go_there() {
    for (sandbox, _) in require!(machines()) {
        sandbox.shell("mkdir -p ~/data/in a/in b; echo mine > ~/data/in/mine; echo a > a/in/a; echo b > b/b").ok();
        let script = "echo up; fixture await go; cd ~/data; cat in/*; echo out > tmp; mv tmp out; echo out > ~/beside";
        let first = submit(&sandbox, &[], "~/data: a", script);
        sandbox.await_log(&first, "up\n");
        let second = submit(&sandbox, &[], "~/data: b", "cd ~/data; echo * in/*");
        eventually("it waits", || sandbox.log(&second).contains("waiting for another job"));
        sandbox.release("go");
        assert_eq!(log_of_success(&sandbox, &first), "up\na\nmine\n");
        assert_contains(&log_of_success(&sandbox, &second), "\nb in out in/mine\n");
        assert_eq!(everything_in(&sandbox, "~/data"), "./in ./in/mine ./out\n");
        assert_eq!(sandbox.shell("cat ~/data/out ~/beside").ok(), "out\nout\n");
    }
}

#[test]
fn tasks_that_need_each_other_take_no_turns_at_a_folder() {
    for (sandbox, _) in require!(machines()) {
        sandbox.shell("mkdir ~/data a b; echo mine > ~/data/mine; echo a > a/a; echo b > b/b").ok();
        let task = |own: &str, other: &str| {
            let script = format!("cp ~/data/{own} ~/{own}; until [ -e ~/{other} ]; do sleep 0.01; done");
            format!("---\nname: {own}\nresources: {{cpus: 0.1}}\nfile_mounts: {{~/data: {own}}}\nrun: {script}\n")
        };
        sandbox.write("task.yaml", format!("name: both\nexecution: parallel\n{}{}", task("a", "b"), task("b", "a")));
        log_of_success(&sandbox, &sandbox.submit(&["task.yaml"]));
        assert_eq!(sandbox.shell("cat ~/a ~/b; ls ~/data").ok(), "a\nb\nmine\n");
    }
}

#[test]
fn what_a_job_writes_in_its_copy_reaches_its_retry_and_its_next_task_and_is_kept() {
    for (sandbox, _) in require!(machines()) {
        sandbox.shell("mkdir -p code/deep; echo given | tee code/log code/deep/same > extra").ok();
        let task = "file_mounts: {~/code: code, ~/code/deep/extra: extra}\nrun: cd ~/code; ";
        let first = "echo $HEADLET_ATTEMPT >> log; touch new; [ $HEADLET_ATTEMPT = 2 ]";
        sandbox.write("task.yaml", format!("{task}{first}\n---\n{task}cat log deep/* | xargs"));
        let log = log_of_success(&sandbox, &sandbox.submit(&["--retries", "1", "--retry-delay", "0s", "task.yaml"]));
        assert_contains(&log, "\ngiven 1 2 given given\n");
        assert_eq!(everything_in(&sandbox, kept(&log)), "./log ./new\n");
        assert_eq!(sandbox.shell("cat code/log; ls ~/code 2>/dev/null; :").ok(), "given\n");
    }
}

#[test]
fn each_element_has_a_copy_of_its_own_at_its_own_path() {
    let sandbox = require!(with_views());
    sandbox.shell("mkdir code; echo given > config").ok();
    let script =
        "echo {x} >> ~/config; touch ~/{x}; until [ -e ~/a -a -e ~/b ]; do sleep 0.01; done; cat ~/config in-*";
    let mounts = "file_mounts: {~/config: config, 'in-{x}': config}";
    sandbox.write(
        "task.yaml",
        format!("workdir: code\nresources: {{cpus: 0.1}}\n{mounts}\nrun: {}", script.replace('*', "{x}")),
    );
    let job = sandbox.submit(&["--each", "x=a,b", "task.yaml"]);
    log_of_success(&sandbox, &job);
    for (index, value) in [(0, "a"), (1, "b")] {
        let log = sandbox.log(&format!("{job}.{index}"));
        assert!(log.starts_with(&format!("given\n{value}\ngiven\n")), "{log}");
    }
}

#[test]
fn a_cancel_or_a_killed_worker_leaves_no_mount_point() {
    let sandbox = require!(with_views());
    sandbox.write("config", "given\n");
    for kills_worker in [false, true] {
        let job = submit(&sandbox, &[], "~/a/b: config, here: config", "echo up; fixture await never");
        sandbox.await_log(&job, "up\n");
        assert_eq!(sandbox.shell("cat ~/a/b here").ok(), "");
        match kills_worker {
            true => sandbox.shell(&format!("kill -KILL {}", sandbox.status(&job)["worker_pid"])).ok(),
            false => sandbox.headlet(&["cancel", &job]).ok(),
        };
        sandbox.wait(&job);
        assert!(!sandbox.home().join("a").exists() && !sandbox.exists("here"), "{}", sandbox.log(&job));
    }
}

#[test]
fn a_pools_jobs_see_its_files_as_its_setup_left_them() {
    for (sandbox, _) in require!(machines()) {
        sandbox.shell("mkdir code; echo given > code/main").ok();
        sandbox.write("pool.yaml", "pool: {workers: 1}\nfile_mounts: {~/code: code}\nsetup: echo built > ~/code/out");
        sandbox.headlet(&["pool", "apply", "--name", "p", "pool.yaml"]).ok();
        let ran = sandbox.headlet(&["run", "--pool", "p", "--array", "1-2", "-c", "cat ~/code/*"]);
        assert_eq!(ran.ok(), "given\nbuilt\n".repeat(2));
        sandbox.write("pool.yaml", sandbox.read("pool.yaml").replace("built", "again"));
        sandbox.headlet(&["pool", "apply", "--name", "p", "pool.yaml"]).ok();
        let output = || sandbox.headlet(&["run", "--pool", "p", "-c", "cat ~/code/out"]).text();
        eventually("the new worker's setup has run", || output() == "again\n");
        sandbox.headlet(&["pool", "down", "p"]).ok();
    }
}
