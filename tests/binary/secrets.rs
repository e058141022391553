//! Where the values of variables may and may not appear.

use crate::harness::*;

const SECRET: &str = "swordfish-4242";

#[track_caller]
fn await_erasing(sandbox: &Sandbox, value: &str) {
    eventually(format!("{value} to leave the state directory"), || {
        sandbox.shell(&format!("grep -rl {value} $HEADLET_HOME")).stdout.is_empty()
    });
}

#[test]
fn values_are_never_shown_or_logged() {
    let sandbox = Sandbox::new().with("RUST_LOG", "headlet=trace").with("INHERITED", "swordfish-inherited");
    let secret = format!("TOKEN={SECRET}");
    let id = sandbox.submit(&[
        "--secret",
        &secret,
        "--env",
        "PLAIN=swordfish-plain",
        "-c",
        "echo $TOKEN > seen; fixture await go",
    ]);
    sandbox.await_text("seen", &format!("{SECRET}\n"));
    let mut shown = sandbox
        .shell("set -e; for c in 'status 1' queue info 'requests --all'; do headlet $c; headlet $c --json; done")
        .ok();
    sandbox.release("go");
    sandbox.wait(&id);
    shown += &sandbox.agent_log();
    assert!(!shown.contains("swordfish"), "{shown}");
}

#[test]
fn a_secret_survives_a_restart_and_is_erased_once_the_job_is_final() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["pause"]).ok();
    sandbox.shell(&format!("TOKEN={SECRET} headlet submit --secret TOKEN -c 'echo $TOKEN > seen'")).ok();
    sandbox.kill_agent();
    sandbox.headlet(&["resume"]).ok();
    sandbox.headlet(&["wait", "1"]).ok();
    assert_eq!(sandbox.read("seen").trim(), SECRET);
    await_erasing(&sandbox, SECRET);
}

#[test]
fn a_rerun_needs_its_secrets_again() {
    let sandbox = Sandbox::new();
    sandbox.write("task.yaml", "secrets: {TOKEN: null}\nrun: echo $TOKEN\n");
    sandbox.headlet(&["run", "task.yaml"]).refused(&["TOKEN"]);
    assert_eq!(sandbox.headlet(&["run", "--secret", "TOKEN=first", "task.yaml"]).ok(), "first\n");
    sandbox.headlet(&["rerun", "1"]).refused(&["--secret TOKEN"]);
    sandbox.headlet(&["rerun", "1", "--secret", "TOKEN=second"]).ok();
    assert_eq!(sandbox.headlet(&["logs", "2", "--follow"]).ok(), "second\n");
}

#[test]
fn an_outside_reader_only_puts_off_the_erasing() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--", "true"]).ok();
    let reader = rusqlite::Connection::open(sandbox.state().join("headlet.db")).unwrap();
    reader.execute_batch("BEGIN; SELECT count(*) FROM jobs").unwrap();
    sandbox.headlet(&["run", "--secret", &format!("TOKEN={SECRET}"), "--", "true"]).ok();
    assert!(sandbox.agent_log().contains("erased secrets stay"));
    drop(reader);
    sandbox.headlet(&["run", "--", "true"]).ok();
    assert!(sandbox.shell(&format!("grep -rl {SECRET} $HEADLET_HOME")).stdout.is_empty());
}

#[test]
fn no_process_has_a_secret_in_its_arguments() {
    let sandbox = Sandbox::new();
    sandbox.write("task.yaml", "secrets: {C: null}\nrun: echo $A $B $C; fixture await go");
    let run = sandbox.start(&["run", "--secret", "A=pike=1", "--secret=B=pike2", "--env", "C=pike3", "task.yaml"]);
    run.await_output("pike=1 pike2 pike3\n");
    let lines = Vec::from_iter(sandbox.processes().into_iter().map(Process::command_line)).join("\n");
    assert!(lines.contains("--secret=B") && !lines.contains("pike"), "{lines}");
    sandbox.release("go");
    run.finish().ok();
}

#[test]
fn a_callers_variables_go_with_their_last_job_and_a_rerun_takes_its_own_callers() {
    let sandbox = Sandbox::new();
    let first = "export ODD_NAME=pike-1f7a GONE=pike-9c0e LR=0.01 VIRTUAL_ENV=/venv PATH=/venv/bin:$PATH";
    let submit = "headlet submit -c 'echo $ODD_NAME ${GONE-unset} ${NEW-unset} $LR $VIRTUAL_ENV ${PATH%%:*} >>seen'";
    sandbox.shell(&format!("{first}; headlet pause; {submit}; {submit}; headlet hold 2; headlet resume")).ok();
    sandbox.wait("1");
    sandbox.shut_down();
    sandbox.headlet(&["release", "2"]).ok();
    sandbox.wait("2");
    await_erasing(&sandbox, "pike-");

    let again = sandbox.shell("ODD_NAME=pike-2b8d NEW=x LR=5 headlet rerun 1").exits(0);

    assert_contains(&again.stderr, "without GONE,");
    sandbox.wait("3");
    let firsts = "pike-1f7a pike-9c0e unset 0.01 /venv /venv/bin\n".repeat(2);
    assert_eq!(sandbox.read("seen"), firsts + "pike-2b8d unset unset 0.01 /venv /venv/bin\n");
    sandbox.kill_agent();
    sandbox.ensure_agent();
    await_erasing(&sandbox, "pike-");
}

#[test]
fn a_rerun_has_the_plain_words_that_its_first_run_had() {
    let sandbox = Sandbox::new();
    sandbox.shell("MODEL=vit_large DB_PWD=pike-word headlet run -c 'echo ${MODEL-default}; false'").exits(1);
    await_erasing(&sandbox, "pike-");
    for (shell, id) in [("MODEL=bert", "2"), ("", "3")] {
        sandbox.shell(&format!("{shell} headlet rerun 1 --failed")).ok();
        sandbox.wait(id);
        assert_eq!(sandbox.log(id), "vit_large\n");
    }
}

#[test]
fn secrets_that_are_erased_out_of_order_leave_no_copy_between_rows() {
    let sandbox = Sandbox::new();
    let submit = "headlet submit --secret T=$(printf \"pike-$i-%.0s\" $(seq $((i * 7 % 50 + 9)))) -- true";
    let cancel = "for step in 7 5 3 2; do headlet cancel $(seq $step $step 90); done";
    sandbox.shell(&format!("headlet pause; for i in $(seq 90); do {submit}; done; {cancel}")).ok();
    let left = sandbox.shell("grep -rhaoE 'pike-[0-9]+-' $HEADLET_HOME | tr -dc '0-9\\n' | sort -nu").ok();
    let unfinished = (1..=90).filter(|id| [2, 3, 5, 7].iter().all(|step| id % step != 0));
    assert_eq!(left, unfinished.map(|id| format!("{id}\n")).collect::<String>());
}

#[test]
fn a_secret_in_a_path_is_erased_and_a_rerun_fills_in_the_new_one() {
    let sandbox = Sandbox::new();
    sandbox.shell("mkdir code; echo one >pike-first; echo two >pike-second").ok();
    sandbox.write("task.yaml", "secrets: {T: null}\nworkdir: code\nfile_mounts: {data: ./$T}\nrun: cat data");
    assert_eq!(sandbox.headlet(&["run", "--secret", "T=pike-first", "task.yaml"]).exits(0).text(), "one\n");
    await_erasing(&sandbox, "pike-");
    sandbox.headlet(&["rerun", "1", "--snapshot", "--secret", "T=pike-second"]).exits(0);
    assert_eq!(sandbox.headlet(&["logs", "2", "--follow"]).ok(), "two\n");
    await_erasing(&sandbox, "pike-");
}

#[test]
fn the_environments_of_jobs_that_ended_under_the_first_format_are_erased() {
    let sandbox = Sandbox::new();
    sandbox.shell(&format!("cp -r {}/tests/fixtures/state-1 $HEADLET_HOME", env!("CARGO_MANIFEST_DIR"))).ok();
    let old = rusqlite::Connection::open(sandbox.state().join("headlet.db")).unwrap();
    old.execute("INSERT INTO environments VALUES (99, 0, ?)", [b"PATH=/usr/bin\0OLD=pike-0e1d\0"]).unwrap();
    old.execute("UPDATE specs SET environment = 99 WHERE id = (SELECT id FROM jobs WHERE name = 'done')", []).unwrap();
    drop(old);
    sandbox.ensure_agent();
    await_erasing(&sandbox, "pike-");
    assert_contains(&sandbox.headlet(&["rerun", "done"]).exits(0).stderr, "without OLD,");
}

#[cfg(feature = "dashboard")]
#[test]
fn a_heartbeat_has_no_token() {
    let sandbox = Sandbox::new().with("HEADLET_HTTP", "127.0.0.1:0").with("HEADLET_HEARTBEAT_INTERVAL", "50ms");
    let command = format!("cd {}; env >next; mv next beat", sandbox.quoted(""));
    let sandbox = sandbox.with("HEADLET_HEARTBEAT_COMMAND", command);
    sandbox.ensure_agent();
    sandbox.await_file("beat");
    let (beat, token) = (sandbox.read("beat"), sandbox.read("../state/dashboard.token"));
    assert!(beat.contains("HEADLET_HEARTBEAT={") && !beat.contains(token.trim()), "{beat}");
}

/// Serves the sandbox's files, to those who log in. Each request sends the arguments of all processes at that moment.
fn with_private_site(sandbox: &Sandbox, test: impl FnOnce(&str)) -> String {
    use std::io::{BufRead, BufReader, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, root) = (listener.local_addr().unwrap().to_string(), sandbox.path(""));
    let (note, seen) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let _ = note.send(String::from_iter(Process::all().map(Process::command_line)));
            let path = head[0].split([' ', '?']).nth(1).unwrap().trim_start_matches('/');
            // `tench-4242`, with no password.
            let (status, body) = match std::fs::read(root.join(path)) {
                _ if !head.iter().any(|line| line.ends_with("Basic dGVuY2gtNDI0Mjo=")) => (401, Vec::new()),
                Ok(body) => (200, body),
                Err(_) => (404, Vec::new()),
            };
            let fields =
                format!("WWW-Authenticate: Basic realm=\"x\"\r\nConnection: close\r\nContent-Length: {}", body.len());
            let _ = client.write_all(&[format!("HTTP/1.1 {status} X\r\n{fields}\r\n\r\n").as_bytes(), &body].concat());
        }
    });
    test(&address);
    seen.try_iter().collect()
}

#[test]
fn a_token_in_an_address_is_in_no_argument_and_on_no_disk() {
    let sandbox = Sandbox::new();
    let commit = "git -c user.name=a -c user.email=a@b commit -qm one; git update-server-info";
    sandbox.shell(&format!("git init -q code; cd code; echo cloned >a; git add a; {commit}")).ok();
    sandbox.shell("git config --global credential.helper store; echo fetched >data").ok();
    sandbox.write_program("../bin/rclone", "exit 1");
    let sandbox = sandbox.with("T", "tench-4242");

    let arguments = with_private_site(&sandbox, |site| {
        let run = |file: &str| {
            let workdir = format!("workdir: {{url: 'http://$T@{site}/code/.git'}}");
            let mounts = format!("file_mounts: {{b: 'http://$T:@{site}/{file}'}}");
            sandbox.write("task.yaml", format!("{workdir}\n{mounts}\nrun: cat a b"));
            sandbox.headlet(&["run", "--secret", "T", "task.yaml"])
        };
        assert_contains(&run("data?key=$T").exits(0).text(), "cloned\nfetched\n");
        assert_contains(&run("$T").exits(1).text(), &format!("cannot copy {site}/$T"));
        assert!(!sandbox.headlet(&["check", "--json", "--secret", "T", "task.yaml"]).ok().contains("tench"));
    });

    assert!(arguments.contains("git") && arguments.contains("curl") && !arguments.contains("tench-4242"));
    assert!(!sandbox.home().join(".git-credentials").exists());
    await_erasing(&sandbox, "tench-");
}
