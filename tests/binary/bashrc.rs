//! A task file runs whatever `~/.bashrc` does, or fails and names it.

use crate::harness::*;

fn run_after(sandbox: &Sandbox, bashrc: &str, script: &str) -> Finished {
    std::fs::write(sandbox.home().join(".bashrc"), format!("case $- in *i*) ;; *) return ;; esac\n{bashrc}\n"))
        .unwrap();
    sandbox.write("task.yaml", format!("run: {}", json!(script)));
    sandbox.headlet(&["run", "task.yaml"])
}

#[test]
fn the_script_runs_and_gets_the_rest_of_a_bashrc_that_hands_over_or_leaves() {
    let sandbox = Sandbox::new();
    for bashrc in [
        "exec sh",
        "[ -z \"$TMUX\" ] && exec no-such-multiplexer",
        "sh; exit",
        "trap 'exit 0' EXIT",
        "exec >/dev/null 2>&1",
        "read -p 'a question? ' answer",
        "set -euC -o pipefail",
        "[ $(exec echo a; echo b) = a ] && ! (exit 1; true) || return",
    ] {
        let script = "false | true && false; echo >f; echo >f && echo $LATER $unset $-; exec sh -c 'exit 3'";
        let seen = run_after(&sandbox, &format!("{bashrc}\nLATER=seen"), script).exits(3).text();
        assert!(seen.starts_with("seen ") && seen.lines().count() == 1, "{bashrc}: {seen}");
    }
}

#[test]
fn a_bashrc_that_cannot_be_got_past_fails_the_job_by_name() {
    let sandbox = Sandbox::new();
    for bashrc in ["builtin exec sh", "builtin exit 0", "kill -KILL $$", "set -e; false"] {
        let run = run_after(&sandbox, bashrc, "touch ran");
        assert!(!run.status.success() && run.text().contains("~/.bashrc") && !sandbox.exists("ran"), "{bashrc}: {run}");
    }
}

#[test]
fn line_numbers_are_the_scripts() {
    let sandbox = Sandbox::new();
    let seen = run_after(&sandbox, "", "echo $LINENO\n\necho $LINENO\nfi").exits(2).text();
    assert!(seen.starts_with("1\n3\nbash: eval: line 4: syntax error"), "{seen}");
}

#[test]
fn the_callers_active_environment_wins_but_condas_base_is_no_choice() {
    let mut sandbox = Sandbox::new();
    for name in ["rc", "mine"] {
        sandbox.shell(&format!("mkdir -p {name}/bin")).ok();
        sandbox.write_program(
            &format!("{name}/bin/python"),
            &format!("echo {name} ${{VIRTUAL_ENV##*/}} ${{CONDA_PREFIX##*/}}"),
        );
    }
    let (rc, mine) = (sandbox.path("rc").display().to_string(), sandbox.path("mine").display().to_string());
    let bashrc = format!("export VIRTUAL_ENV={rc} PATH={rc}/bin:$PATH");
    let path = sandbox.shell("printf %s $PATH").ok();
    sandbox.set("PATH", format!("{mine}/bin:{path}"));
    assert_eq!(run_after(&sandbox, &bashrc, "python").ok(), "rc rc\n");
    sandbox.set("CONDA_PREFIX", &mine);
    assert_eq!(run_after(&sandbox, &format!("{bashrc} CONDA_PREFIX={rc}"), "python").ok(), "mine mine\n");
    sandbox.set("CONDA_DEFAULT_ENV", "base");
    assert_eq!(run_after(&sandbox, &bashrc, "python").ok(), "rc rc mine\n");
    sandbox.set("VIRTUAL_ENV", &mine);
    assert_eq!(run_after(&sandbox, &bashrc, "python").ok(), "mine mine mine\n");
    assert_eq!(run_after(&sandbox, &bashrc, &format!("PATH={rc}/bin:$PATH; python")).ok(), "rc mine mine\n");
}

#[test]
fn condas_functions_are_loaded_for_the_script_and_those_it_starts() {
    let sandbox = Sandbox::new();
    sandbox.write("conda/etc/profile.d/conda.sh", "conda() { echo function $1; }");
    sandbox.write_program("../bin/conda", &format!("echo {}", sandbox.quoted("conda")));
    assert_eq!(
        run_after(&sandbox, "", "conda activate; bash -c 'conda list'").ok(),
        "function activate\nfunction list\n"
    );
}
