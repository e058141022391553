//! The manual's commands. `sh` blocks are run, in order for each page. Of `console` blocks, which
//! need a cluster or never end, headlet's flags are checked.

use crate::harness::*;

fn blocks(page: &str, kind: &str) -> String {
    let text = std::fs::read_to_string(format!("{}/{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    text.split("```").filter_map(|block| block.strip_prefix(kind)?.strip_prefix('\n')).collect()
}

fn commands_work(page: &str) {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0,1,2,3");
    if blocks(page, "sh").contains("serve up") {
        require!(sandbox.shell("command -v python3").status.success().then_some(()).ok_or("python3"));
    }
    // The reader's own programs. One seed fails, so that there is something to retry.
    let stand_in = r#"[ "$HEADLET_ARRAY_INDEX" != 3 ]"#;
    ["python", "torchrun"].iter().for_each(|name| drop(sandbox.write_program(&format!("../bin/{name}"), stand_in)));
    let setup = format!(
        "cp -r {}/examples . && cp examples/pool.yaml . && cp examples/service.yaml llm.yaml && echo 'run: python train.py' > task.yaml",
        env!("CARGO_MANIFEST_DIR")
    );
    sandbox.shell(&format!("set -e; {setup}\n{}", blocks(page, "sh"))).ok();

    // `--help` is acted on once the words before it have been accepted.
    let checks = r#"headlet() { local words=(); for word; do [ "$word" = -- ] && break; words+=("$word"); done; command headlet "${words[@]}" --help; }"#;
    for line in blocks(page, "console").replace("\\\n", "").lines().filter(|line| line.starts_with("headlet ")) {
        assert_contains(&sandbox.shell(&format!("{checks}\n{line}\nwait")).ok(), "Usage:");
    }
}

macro_rules! pages {
    ($($name:ident: $page:literal,)+) => {$(
        #[test]
        fn $name() {
            commands_work($page);
        }
    )+};
}

pages! {
    readme: "README.md",
    admin: "docs/admin.md",
    autostop: "docs/autostop.md",
    clusters: "docs/clusters.md",
    containers: "docs/containers.md",
    history: "docs/history.md",
    interactive: "docs/interactive.md",
    operations: "docs/operations.md",
    pytorch: "docs/pytorch.md",
    queue: "docs/queue.md",
    reliability: "docs/reliability.md",
    reruns: "docs/reruns.md",
    services: "docs/services.md",
    settings: "docs/settings.md",
    sharing: "docs/sharing.md",
    skypilot: "docs/skypilot.md",
    storage: "docs/storage.md",
    task_files: "docs/task-files.md",
}
