use std::time::Duration;

use super::*;
use crate::model::autostop::{AutostopChange, AutostopRule, HookEvent, WaitFor};
use crate::model::spec::Layout;
use crate::model::task_spec::{Command, Mount, TaskSpec, Workdir};
use crate::model::units::{GIB, MIB};

fn options() -> TaskFileOptions {
    TaskFileOptions { base_dir: "/base".into(), home_dir: Some("/home/u".into()), ..TaskFileOptions::default() }
}

fn file(yaml: impl AsRef<[u8]>) -> TaskFile {
    TaskFile::parse(yaml, "t.yaml", &options()).unwrap()
}

fn task(yaml: &str) -> TaskSpec {
    file(yaml).spec.tasks.remove(0)
}

fn error(yaml: impl AsRef<[u8]>) -> String {
    let message = TaskFile::parse(yaml, "t.yaml", &options()).unwrap_err().to_string();
    assert!(!message.contains('\n') && message.contains("; "), "{message}");
    message
}

fn choices(resources: &str) -> Vec<String> {
    let task = task(&format!("resources:\n  {resources}"));
    std::iter::once(&task.resources).chain(&task.fallbacks).map(ToString::to_string).collect()
}

fn pairs(variables: &Environment) -> Vec<String> {
    variables.iter().map(|(name, value)| format!("{}={}", name.display(), value.display())).collect()
}

#[test]
fn a_plain_task() {
    let TaskFile { spec, notes, .. } =
        file("name: train\nsetup: make\nrun: |\n  a\n  b\nevent_callback: c\nnum_nodes: 1");
    let expected = TaskSpec {
        name: Some("train".into()),
        setup: Some("make".into()),
        run: Some(Command::Shell("a\nb\n".into())),
        event_callback: Some("c".into()),
        skypilot: true,
        ..TaskSpec::default()
    };
    assert_eq!(spec, JobSpec { tasks: vec![expected], ..JobSpec::default() }.name("train"));
    assert!(notes.is_empty());
    assert_eq!(task("---\nsetup: make\nrun:\n---\n").run, None);
}

#[test]
fn encodings_change_nothing() {
    let clean = "name: é\nrun: |\n  echo 😀\n  echo b\n";
    for text in [clean.into(), clean.replace('\n', "\r\n"), format!("\u{feff}{}", clean.replace('\n', "\r\n"))] {
        assert_eq!(file(&text), file(clean));
    }
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let marked: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(order).collect();
        assert_eq!(file(&marked), file(clean));
        assert!(error(&marked[2..]).ends_with("save the file as UTF-8"));
    }
    assert!(error(b"name: a\nrun: caf\xe9").starts_with("t.yaml:2: this is not text"));
}

#[test]
fn what_came_with_pasting_is_named() {
    for (yaml, line, words) in [
        ("resources:\n\u{a0}\u{a0}cpus: 2\nrun: x", 2, "no-break space"),
        ("name:\u{a0}a\nrun: x", 1, "no-break space"),
        ("run: |\n  echo '\u{a0}'\n\u{a0} echo b", 3, "no-break space"),
        ("run: \u{a0}|\n  echo", 1, "no-break space"),
        ("envs:\n  A: 1\u{a0}# one", 2, "no-break space"),
        ("file_mounts:\n  \u{3000}/a: b", 2, "typographic space"),
        ("name: a\nr\u{200b}un: x", 2, "zero-width space (U+200B)"),
        ("envs:\n  A: “b”", 2, "curly quote"),
        ("name: a\nrun：x", 2, "full-width colon"),
        ("```yaml\nrun: x\n```", 1, "Markdown code fence"),
        ("Here it is:\n\n```\nrun: x\n```", 3, "Markdown code fence"),
        ("run: |\n  x\n```", 3, "Markdown code fence"),
        ("run: |\n  ```\n  “a”\u{a0}\nnmae: a", 4, "did you mean `name`?"),
    ] {
        let message = error(yaml);
        assert!(message.starts_with(&format!("t.yaml:{line}: ")) && message.contains(words), "{yaml}: {message}");
    }
}

#[test]
fn scripts_and_quoted_values_keep_every_character() {
    let yaml = "#\u{a0}\nenvs: {A: '\u{a0}', B: it’s}\nsetup: echo a\u{a0}b\nrun: |\n  ```\n  \u{a0}x";
    assert_eq!(pairs(&task(yaml).env), ["A=\u{a0}", "B=it’s"]);
    assert_eq!(task(yaml).setup, Some("echo a\u{a0}b".into()));
    assert!(task(yaml).run.unwrap().to_string().contains("```\n\u{a0}x"));
    assert!(file(yaml).notes[0].starts_with("line 2 of `run` begins with a no-break space"));
}

#[test]
fn a_script_may_fill_its_file() {
    let lines = FILE_BYTES / 16 - 1;
    let yaml = format!("run: |\n{}", "  echo 12345678\n".repeat(lines));
    let run = interpret(&yaml, &options()).unwrap().spec.tasks.remove(0).run;
    assert!(run == Some(Command::Shell("echo 12345678\n".repeat(lines).into())));
}

#[test]
fn sky_workdir_is_the_tasks_directory() {
    let destinations = |yaml| Vec::from_iter(task(yaml).mounts.iter().map(|mount| mount.destination.to_string()));
    let mounts = "workdir: .\nfile_mounts:\n  ~/sky_workdir/a: s\n  $HOME/sky_workdir/b/c: s\n  ${HOME}/sky_workdir: s\n  \
                  ~/sky_workdir2: s\nrun: |\n  # in ~/sky_workdir\n  ls ~/sky_workdir2";
    assert_eq!(destinations(mounts), ["a", "b/c", ".", "/home/u/sky_workdir2"]);
    assert!(file(mounts).notes.is_empty());
    assert_eq!(task("file_mounts: {~/sky_workdir: code}").workdir, Some(Workdir::Path("/base/code".into())));
    assert_eq!(destinations("file_mounts: {~/sky_workdir/a: s}\nrun: cat a"), ["a"]);
    assert_eq!(destinations("file_mounts: {~/sky_workdir/a: s}\nrun: cat ~/sky_workdir/a"), ["/home/u/sky_workdir/a"]);

    let notes = file("envs: {D: $HOME/sky_workdir/d}\nrun: cd ~/sky_workdir").notes;
    assert!(notes[0].starts_with("`run` (line 2) names ~/sky_workdir") && notes[1].starts_with("`D` (line 1)"));
}

#[test]
fn values_stay_as_written() {
    let task = task("envs: {A: 3.10, B: 010, C: true, D: 'true', E: '', F: no, G: $A, H: !!str null}");
    assert_eq!(pairs(&task.env), ["A=3.10", "B=010", "C=True", "D=true", "E=", "F=no", "G=$A", "H=null"]);
}

#[test]
fn missing_values_are_named_and_flags_fill_them() {
    let yaml = "envs:\n  P: \"a\\\"b\\n\"\n  T:\n  O: old\nsecrets:\n  S:\n  K: old\n---\nrun: x";
    let message = error(yaml);
    assert!(message.starts_with("t.yaml:3:") && message.ends_with("--env T=VALUE --secret S=VALUE"), "{message}");
    let checked = TaskFile::parse(yaml, "t", &TaskFileOptions { check_only: true, ..options() }).unwrap();
    assert!(checked.notes[0].contains("--env T"));

    let env = [("T", "t"), ("O", "new"), ("K", "new")].into_iter().collect();
    let options = TaskFileOptions { env, secrets: [("S", "s")].into_iter().collect(), ..options() };
    let tasks = TaskFile::parse(yaml, "t", &options).unwrap().spec.tasks;
    assert_eq!(pairs(&tasks[0].env), ["P=a\"b\n", "T=t", "O=new"]);
    assert_eq!(pairs(&tasks[0].secrets), ["K=new", "S=s"]);
    assert_eq!((&tasks[1].env, &tasks[1].secrets), (&options.env, &options.secrets));
}

#[test]
fn messages_show_no_values() {
    for yaml in ["secrets: {T=hunter2}", "secrets: {T: [hunter2]}", "secrets: hunter2", "secrets: {T: !hunter2 }"] {
        assert!(!error(yaml).contains("hunter2"), "{yaml}");
    }
}

#[test]
fn paths_are_filled_in_and_resolved() {
    let task = task(
        "envs: {D: 'a\"$E', E: e}\nsecrets: {S: s}\nworkdir: ./$E/\n\
         file_mounts:\n  ~/${E}x: $D\n  rel/$S: ~/$UNKNOWN\n  /abs: /${E:-d}/$",
    );
    assert_eq!(task.workdir, Some(Workdir::Path("/base/e".into())));
    let mount = |to: &str, from: &str| Mount { source: from.into(), destination: to.into() };
    let expected =
        [mount("/home/u/ex", "/base/a\"$E"), mount("rel/s", "/home/u/$UNKNOWN"), mount("/abs", "/${E:-d}/$")];
    assert_eq!(task.mounts, expected);
    let git = self::task("envs: {R: v1}\nworkdir: {url: /repo.git, ref: $R}").workdir;
    assert_eq!(git, Some(Workdir::Git { url: "/repo.git".into(), reference: Some("v1".into()) }));
}

#[test]
fn resources_in_every_spelling() {
    for (text, bytes) in [("16", 16 * GIB), ("16gb+", 16 * GIB), ("512MB", 512 * MIB), ("4x", 8 * GIB)] {
        assert_eq!(task(&format!("resources: {{cpus: 2+, memory: {text}}}")).resources.memory, bytes);
    }
    assert_eq!(choices("accelerators: A100"), ["1 CPU, 1 A100 GPU"]);
    assert_eq!(choices("gpus: {A100: 4}"), ["1 CPU, 4 A100 GPUs"]);
    assert_eq!(choices("accelerators: NVIDIA:80GB+:8"), ["1 CPU, 8 80GB+ GPUs"]);
    for text in ["{L4:1, T4:0.5}", "['L4:1', T4:0.5]", "{L4, T4: 0.5}"] {
        assert_eq!(choices(&format!("accelerators: {text}")), ["1 CPU, 1 L4 GPU", "1 CPU, 0.5 T4 GPUs"]);
    }
    let ordered = "cpus: 2\n  gpus: L4\n  ordered: [{infra: a}, {infra: b}, {accelerators: T4, cpus: 4}, {gpus: null}]";
    assert_eq!(choices(ordered), ["2 CPUs, 1 L4 GPU", "4 CPUs, 1 T4 GPU", "2 CPUs"]);
}

#[test]
fn settings_kept_among_resources() {
    let recovery = "{strategy: failover, max_restarts_on_errors: 3, recover_on_exit_codes: [33, 34]}";
    let spec = file(format!("resources: {{priority: -5, labels: {{team: a}}, job_recovery: {recovery}}}")).spec;
    assert_eq!((spec.priority, spec.labels["team"].as_str()), (-5, "a"));
    assert_eq!((spec.tasks[0].retry.retries, &spec.tasks[0].retry.always_on[..]), (3, &[33, 34][..]));
    assert_eq!(task("resources: {job_recovery: {recover_on_exit_codes: 9}}").retry.always_on, [9]);
}

#[test]
fn autostop_and_hooks() {
    let spec = |autostop: &str| file(format!("resources: {{autostop: {autostop}}}")).spec;
    let after = |minutes: u64| AutostopRule::after(Duration::from_secs(60 * minutes));
    assert_eq!(spec("False").autostop, Some(AutostopChange::Off));
    for (text, minutes) in [("true", 0), ("10", 10), ("2h", 120), ("1w", 10_080)] {
        assert_eq!(spec(text).autostop, Some(AutostopChange::Set(after(minutes))));
    }
    let full = spec("{idle_minutes: 5, down: true, wait_for: none, hook: sync, hook_timeout: 9}");
    let rule = AutostopRule { down: true, wait_for: WaitFor::Nothing, ..after(5) };
    assert_eq!(full.autostop, Some(AutostopChange::Set(rule)));
    assert_eq!((&full.hooks[0].events[..], full.hooks[0].timeout.as_secs()), (&[HookEvent::Down][..], 9));
    let hooks = file("config:\n  hooks:\n  - run: a\n  - {run: b, events: [stop]}").spec.hooks;
    assert_eq!((&hooks[0].events[..], &hooks[1].events[..]), (HookEvent::ALL, &[HookEvent::Stop][..]));
}

#[test]
fn documents_make_pipelines() {
    let serial = file("name: p\n---\nname: a\nrun: x\n---\nname: b\nrun: y").spec;
    assert_eq!((serial.name.as_deref(), serial.layout, serial.tasks.len()), (Some("p"), Layout::Serial, 2));
    assert_eq!(file("name: a\nrun: x\n---\nrun: y").spec.tasks.len(), 2);
    let group = file(
        "execution: parallel\nprimary_tasks: [a]\ntermination_delay: {default: 30, c: 1m}\n\
         ---\nname: a\n---\nname: b\n---\nname: c",
    );
    let delays: Vec<_> = group.spec.tasks.iter().map(|task| task.auxiliary.map(|delay| delay.as_secs())).collect();
    assert_eq!((group.spec.layout, delays), (Layout::Parallel, vec![None, Some(30), Some(60)]));
}

#[test]
fn anchors_and_merges() {
    let task = task("envs: &e {A: 1, B: &b 2}\nsecrets:\n  B: 3\n  <<: [*e, {A: 9, C: *b}]");
    assert_eq!(pairs(&task.secrets), ["A=1", "C=2", "B=3"]);
}

#[test]
fn cloud_fields_give_one_note() {
    let notes = file("resources: {infra: aws, image_id: ami-1}\nconfig: {gcp: {}}\n---\nresources: {infra: gcp}").notes;
    assert_eq!(notes, ["ignoring what only matters to a cloud: config.gcp, image_id, infra"]);
}

#[test]
fn an_image_is_found_however_it_is_spelled() {
    for (resources, image) in [
        ("{image_id: 'docker:a/b:1'}", Some("a/b:1")),
        ("{image_id: {us-west-2: ami-1, docker: 'a:1'}}", Some("a:1")),
        ("{image_id: {us-west-2: 'docker:a'}}", Some("a")),
        ("{infra: k8s/lab, image_id: 'r.example/a'}", Some("r.example/a")),
        ("{image_id: 'docker:a', any_of: [{cpus: 1}]}", Some("a")),
        ("{image_id: 'docker:a', any_of: [{image_id: null}]}", None),
        ("{infra: aws, image_id: ami-1}", None),
    ] {
        assert_eq!(file(format!("resources: {resources}")).spec.tasks[0].image.as_deref(), image, "{resources}");
    }
}

#[test]
fn storage_and_volumes_come_to_one_list() {
    let yaml = "envs: {B: b}\nfile_mounts:\n  /a: s3://$B/x\n  /b: {source: 'gs://${B}', mode: mount_cached}\n  \
                /c: {name: c, source: [/in/one, /in/two/]}\nvolumes: {/d: d, /e: {size: 1Gi}}\n\
                volume_mounts: [{path: /f, volume_name: f, sub_path: p}]\nresources: {volumes: [{path: /g, name: g}]}";
    let task = file(yaml).spec.tasks.remove(0);
    let storage = task.storage.iter().map(|one| format!("{}={} {}", one.destination, one.source, one.mode));
    let expected =
        "/a=s3://b/x copy, /b=gs://b mount_cached, /c=c mount, /d=d mount, /e= mount, /f=f/p mount, /g=g mount";
    assert_eq!(Vec::from_iter(storage).join(", "), expected);
    assert_eq!(Vec::from_iter(task.mounts.iter().map(|mount| mount.destination.to_string())), ["/c/one", "/c/two"]);
}

#[test]
fn refusals_come_together() {
    let message = error(
        "num_nodes: 2\nresources: {any_of: [{volumes: [{path: /v}]}]}\n\
         service: {tls: {keyfile: k}}\nsecrets: ['secrets:X']\nenvs: {T: }",
    );
    for name in ["volumes", "tls", "secrets"] {
        assert!(message.contains(&format!("`{name}`")), "{name}: {message}");
    }
}

#[test]
fn mistakes_get_their_line() {
    for (yaml, line, words) in [
        ("run: x\nresources:\n  acelerators: L4", 3, "did you mean `accelerators`?"),
        ("name: a\nsetpu: x\n---\nrun: y", 2, "did you mean `setup`?"),
        ("name: a\nexecutoin: parallel\n---\nrun: y", 2, "did you mean `execution`?"),
        ("config:\n  hook: []", 2, "did you mean `hooks`?"),
        ("run: a\nrun: b", 2, "given twice"),
        ("run: a\n  b: c", 2, "not valid YAML"),
        ("run: [a]", 1, "a script"),
        ("# nothing", 1, "no task"),
        ("echo hello", 1, "not a task"),
        ("resources:\n  cpus: 0", 2, "above 0"),
        ("resources:\n  priority: 1001", 2, "-1000 to 1000"),
        ("resources:\n  any_of: []\n  ordered: []", 3, "keep one"),
        ("execution: parallel\nprimary_tasks: [z]\n---\nname: a", 2, "no task is named"),
        ("envs: &a {X: *a}", 1, "its own anchor"),
    ] {
        let message = error(yaml);
        assert!(message.starts_with(&format!("t.yaml:{line}: ")) && message.contains(words), "{message}");
    }
}

#[test]
fn size_is_bounded() {
    assert!(error(vec![b'#'; FILE_BYTES + 1]).contains("1 MiB"));
    assert!(error(format!("run: {}{}", "[".repeat(100), "]".repeat(100))).contains("nested"));
    let level = |n: usize| format!("k{n}: &k{n} [{}]\n", format!("*k{},", n - 1).repeat(10));
    assert!(error(format!("k0: &k0 x\n{}", (1..12).map(level).collect::<String>())).contains("aliases"));
}

/// Checks a folder of real files, when `HEADLET_TASK_FILES` names one.
#[test]
fn real_files_are_understood_or_refused_for_a_reason() {
    let Some(folder) = std::env::var_os("HEADLET_TASK_FILES") else { return };
    let options = TaskFileOptions { check_only: true, ..options() };
    let mut understood = 0;
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_none_or(|extension| extension != "yaml") {
            continue;
        }
        match TaskFile::read(&path, &options).map_err(|error| error.to_string()) {
            Ok(_) => understood += 1,
            Err(message) => {
                println!("{message}");
                assert!(message.contains("not supported by this headlet") || message.contains("not valid YAML"));
            }
        }
    }
    assert!(understood > 0);
}

#[test]
fn awkward_values_reach_a_probes_body_exactly() {
    let yaml = "envs: {P: \"a\\\"b\\n\"}\nservice: {readiness_probe: {path: /, post_data: {q: $P}}}\nrun: x\n";
    assert_eq!(file(yaml).service.unwrap().probe.body.as_deref(), Some(r#"{"q":"a\"b\n"}"#));
}
