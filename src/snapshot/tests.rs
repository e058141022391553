use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use super::*;
use crate::model::spec::JobSpec;
use crate::model::task_spec::{Mount, TaskSpec};

fn task(workdir: Option<&Path>, mounts: &[(&str, &Path)]) -> TaskSpec {
    TaskSpec {
        workdir: workdir.map(|path| Workdir::Path(path.into())),
        mounts: mounts.iter().map(|&(to, from)| Mount { source: from.into(), destination: to.into() }).collect(),
        ..TaskSpec::default()
    }
}

fn plan(spec: &JobSpec, root: &Path) -> Option<(JobSpec, Snapshot)> {
    layout::plan(spec, root, &mut |path| path.canonicalize().ok())
}

fn planned(tasks: Vec<TaskSpec>) -> Option<(JobSpec, Snapshot)> {
    plan(&JobSpec { tasks, ..JobSpec::default() }.cwd("/cwd"), Path::new("/r"))
}

struct Scene {
    directory: tempfile::TempDir,
    source: PathBuf,
    root: PathBuf,
}

impl Scene {
    fn with(files: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let source = directory.path().join("source");
        let root = directory.path().join("state/snapshots/1");
        let scene = Self { directory, source, root };
        for name in files.iter() {
            scene.write(name, name);
        }
        scene
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.source.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn take(&self, task: TaskSpec) -> Result<PathBuf> {
        let (_, snapshot) = plan(&JobSpec { tasks: vec![task], ..JobSpec::default() }, &self.root).unwrap();
        take(serde_json::from_str(&serde_json::to_string(&snapshot).unwrap()).unwrap())?;
        Ok(self.root.join("workdir"))
    }

    fn notes(&self, task: TaskSpec) -> String {
        take(plan(&JobSpec { tasks: vec![task], ..JobSpec::default() }, &self.root).unwrap().1).unwrap().join("\n")
    }

    fn copy(&self) -> PathBuf {
        self.take(task(Some(&self.source), &[])).unwrap()
    }
}

/// Runs commands that are separated by commas, and returns what the last one printed.
fn git(directory: &Path, commands: &str) -> String {
    let mut printed = Vec::new();
    for arguments in commands.split(", ") {
        let mut git = Command::new("git");
        git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir(directory);
        git.args(["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]);
        let output = git.args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        printed = output.stdout;
    }
    String::from_utf8(printed).unwrap()
}

fn lacks_git() -> bool {
    Command::new("git").arg("--version").output().is_err()
}

fn visible(top: &Path) -> Vec<String> {
    listing(top, false).into_iter().filter(|path| !path.starts_with('.') && !path.contains("/.")).collect()
}

/// Everything under `top`, where `directories` says whether to list those too.
fn listing(top: &Path, directories: bool) -> Vec<String> {
    let mut found = Vec::new();
    let mut waiting = vec![top.to_owned()];
    while let Some(directory) = waiting.pop() {
        for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
            let is_directory = entry.file_type().unwrap().is_dir();
            waiting.extend(is_directory.then(|| entry.path()));
            if directories || !is_directory {
                found.push(entry.path().strip_prefix(top).unwrap().display().to_string());
            }
        }
    }
    found.sort();
    found
}

#[test]
fn tasks_share_the_copy_of_a_workdir() {
    assert_eq!(planned(vec![task(None, &[])]), None);
    let cwds = |paths: &[Option<&str>]| {
        let (spec, _) = planned(paths.iter().map(|path| task(path.map(Path::new), &[])).collect()).unwrap();
        assert!(spec.tasks.iter().all(|task| task.workdir.is_none()));
        spec.tasks.into_iter().map(|task| task.cwd.unwrap_or_default().to_string()).collect::<Vec<_>>()
    };
    assert_eq!(cwds(&[Some("/cwd/"), None, Some(".")]), ["/r/workdir", "", "/r/workdir"]);
    assert_eq!(cwds(&[Some("/a"), Some("/b"), Some("/a")]), ["/r/workdir-0", "/r/workdir-1", "/r/workdir-0"]);
}

#[test]
fn mounts_are_copied_in_staged_or_dropped() {
    let [w, a, b, here] = ["/w", "/a", "/b", "/cwd/here"].map(Path::new);
    let (spec, snapshot) = planned(vec![
        task(Some(w), &[("./in", a), ("/out", b), ("/a", a), ("../up", b)]),
        task(None, &[("relative", a), ("here", here)]),
    ])
    .unwrap();
    let [first, second] = ["/r/mounts/0", "/r/mounts/1"].map(Path::new);
    assert_eq!(spec.tasks[0].mounts, task(None, &[("/out", first), ("../up", first)]).mounts);
    assert_eq!(spec.tasks[1].mounts, task(None, &[("relative", second)]).mounts);
    let copies = [(a, Path::new("/r/workdir/in")), (b, first), (a, second)];
    assert_eq!(snapshot.mounts, copies.map(|(from, to)| (from.into(), to.into())));

    let (rivals, _) = planned(vec![task(Some(w), &[("config", a)]), task(Some(w), &[("config", b)])]).unwrap();
    assert!(rivals.tasks.iter().all(|task| task.mounts.len() == 1));
}

#[test]
fn modes_times_and_links_are_kept() {
    let scene = Scene::with(&["bin/tool"]);
    for name in ["bin/tool", "bin"] {
        let file = File::open(scene.source.join(name)).unwrap();
        file.set_permissions(fs::Permissions::from_mode(0o750)).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1000)).unwrap();
    }
    symlink("nowhere", scene.source.join("link")).unwrap();
    nix::unistd::mkfifo(&scene.source.join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(scene.source.join("socket")).unwrap();
    let copy = scene.copy();
    scene.write("bin/tool", "edited");
    assert_eq!(listing(&copy, false), ["bin/tool", "link"]);
    assert_eq!(fs::read_to_string(copy.join("bin/tool")).unwrap(), "bin/tool");
    assert_eq!(fs::read_link(copy.join("link")).unwrap(), Path::new("nowhere"));
    for found in ["bin/tool", "bin"].map(|name| fs::metadata(copy.join(name)).unwrap()) {
        assert_eq!((found.mode() & 0o7777, found.mtime()), (0o750, 1000));
    }
}

#[test]
fn the_state_directory_is_left_out() {
    let scene = Scene::with(&["a"]);
    let copy = scene.take(task(Some(scene.directory.path()), &[])).unwrap();
    assert_eq!(listing(&copy, true), ["source", "source/a"]);
}

#[test]
fn skyignore_replaces_gitignore() {
    let scene = Scene::with(&["a.log", "keep.log", "b", "c", "x/d/e", "x/f", "f"]);
    scene.write(".gitignore", "\u{feff}*.log\r\n!keep.log\r\n# c\nd/e\n.git*\nb");
    scene.write("x/.gitignore", "/f");
    assert_eq!(listing(&scene.copy(), false), ["c", "f", "keep.log", "x/d/e"]);
    fs::remove_dir_all(&scene.root).unwrap();
    scene.write(".skyignore", "x/\n.*");
    assert_eq!(listing(&scene.copy(), false), ["a.log", "b", "c", "f", "keep.log"]);
}

#[test]
fn patterns_mean_what_they_do_to_rsync() {
    if Command::new("rsync").arg("--version").output().is_err() {
        return;
    }
    let scene =
        Scene::with(&["a/b", "a/a/b", "a/c/b/d", "x/a/b", "b", "c", "1.py", "a/2.pyc", "!b", "*", "b ", "]", "\\b"]);
    let patterns = r"b,/b,b/,a/b,/a/b,a/*,*/b,**/b,/**/b,a/**,a/**/b,a**b,c/***,*.py[cod],?.py,[!a-b],[]],[[:digit:]]*,[a,!b,!,\*,\b,b ,*,/,- b,;b,**/a/,/*/b";
    let ours = scene.directory.path().join("ours");
    let theirs = scene.directory.path().join("theirs");
    for (pattern, file) in patterns.split(',').flat_map(|one| [(one, ".skyignore"), (one, "a/.skyignore")]) {
        scene.write(".skyignore", "");
        scene.write(file, pattern);
        Copier::new(&scene.root, &CopyProgress::default()).workdir(&scene.source, &ours).unwrap();
        let mut rsync = Command::new("rsync");
        rsync.args(["-a", "--filter=dir-merge,- .skyignore"]).arg(scene.source.join("")).arg(&theirs);
        assert!(rsync.status().unwrap().success());
        assert_eq!(listing(&ours, true), listing(&theirs, true), "{pattern} in {file}");
        fs::remove_file(scene.source.join(file)).unwrap();
        for copy in [&ours, &theirs].into_iter() {
            fs::remove_dir_all(copy).unwrap();
        }
    }
}

#[test]
fn gitignore_means_what_it_does_to_git() {
    if lacks_git() {
        return;
    }
    let scene = Scene::with(&["a/b", "a/a/b", "a/c/b/d", "x/a/b", "b", "c", "1.py", "a/2.pyc", "!b", "{b,c}", "b "]);
    git(&scene.source, "init");
    let patterns =
        r"b;/b;b/;a/b;a/*;*/b;**/b;a/**;a/**/b;*.py[cod];[!a-b];[a;\!b;b ;b\ ;{b,c};{;*|!b;*|!*/|!b;a|!a/b;a/*|!a/b";
    for (pattern, file) in patterns.split(';').flat_map(|one| [(one, ".gitignore"), (one, "a/.gitignore")]) {
        scene.write(file, &pattern.replace('|', "\n"));
        let theirs = git(&scene.source, "ls-files --others --exclude-standard --exclude=.gitignore");
        let ours = scene.directory.path().join("ours");
        Copier::new(&scene.root, &CopyProgress::default()).workdir(&scene.source, &ours).unwrap();
        assert_eq!(visible(&ours), Vec::from_iter(theirs.lines()), "{pattern} in {file}");
        fs::remove_file(scene.source.join(file)).unwrap();
        remove(&ours).unwrap();
    }
}

#[test]
fn tracked_files_and_the_repository_are_copied_whatever_is_ignored() {
    if lacks_git() {
        return;
    }
    let scene = Scene::with(&["data/in/kept", "data/in/big", "local", "__pycache__/a", ".venv/bin/python", "key"]);
    scene.write(".gitignore", "data\nlogs\nobjects\n.git*\n__pycache__\nkey");
    scene.write(".venv/.gitignore", "*");
    git(&scene.source, "init, add -f data/in/kept, commit -m one");
    scene.write(".git/info/exclude", "local");
    let notes = scene.notes(task(Some(&scene.source), &[("key", &scene.source.join("key"))]));
    assert!(notes.contains("git ignores: .gitignore, .venv, local, data/in/big;"), "{notes}");
    let copy = scene.root.join("workdir");
    assert_eq!(visible(&copy), ["data/in/kept", "key"]);
    assert_eq!(git(&copy, "fsck, diff HEAD"), "");
}

#[test]
fn the_rules_above_a_folder_hold_unless_it_is_ignored_or_mounted() {
    if lacks_git() {
        return;
    }
    let scene = Scene::with(&["app/a.log", "app/kept.log", "app/b", "app/c", "scratch/a.log"]);
    scene.write(".gitignore", "*.log\n/app/b\n/c\nscratch");
    git(&scene.source, "init, add -f app/kept.log");
    let [app, scratch] = ["app", "scratch"].map(|name| scene.source.join(name));
    assert!(scene.notes(task(Some(&app), &[("/x", &app), ("s", &scratch)])).contains("one folder of"));
    assert_eq!(visible(&scene.root.join("workdir")), ["c", "kept.log", "s/a.log"]);
    assert_eq!(visible(&scene.root.join("mounts/0")), ["a.log", "b", "c", "kept.log"]);
    remove(&scene.root).unwrap();
    assert_eq!(visible(&scene.take(task(Some(&scratch), &[])).unwrap()), ["a.log"]);
}

#[test]
fn git_in_the_copy_of_a_worktree_or_submodule_leaves_the_original_alone() {
    if lacks_git() {
        return;
    }
    let scene = Scene::with(&["file"]);
    let library = Scene::with(&["table.bin"]);
    git(&library.source, "init, add ., commit -m one");
    scene.write(".gitignore", "*.bin");
    git(&scene.source, &format!("init, submodule add {} lib, add ., commit -m one", library.source.display()));
    git(&scene.source, "worktree add ../side, -C ../side submodule update --init, worktree add inner");
    let side = scene.directory.path().join("side");
    for (source, inner, file) in [
        (&side, "", "file"),
        (&side, "lib", "table.bin"),
        (&scene.source, "lib", "table.bin"),
        (&scene.source, "inner", "file"),
        (&scene.source.join("lib"), "", "table.bin"),
    ] {
        let state = || git(&source.join(inner), "status --porcelain=2 --branch");
        let before = state();
        let copy = scene.take(task(Some(source), &[])).unwrap().join(inner);
        assert_eq!(git(&copy, "status --porcelain=2 --branch"), before);
        git(&copy, &format!("rm {file}, commit -m two"));
        assert!(!copy.join(file).exists());
        assert_eq!(state(), before);
        remove(&scene.root).unwrap();
    }
}

#[test]
fn links_lead_where_they_did_and_stay_in_the_copy_if_they_can() {
    let scene = Scene::with(&["app/deep/file", "app/ignored", "datasets/file"]);
    scene.write("app/.gitignore", "ignored");
    let top = scene.source.canonicalize().unwrap();
    let links = [
        ("data", "../datasets".into(), top.join("datasets")),
        ("deep/later", "../../outputs".into(), top.join("outputs")),
        ("deep/inner", "../deep/file".into(), "../deep/file".into()),
        ("around", "../app/deep".into(), "deep".into()),
        ("deep/full", top.join("app"), "..".into()),
        ("left", top.join("app/ignored"), top.join("app/ignored")),
    ];
    for (name, original, _) in &links {
        symlink(original, top.join("app").join(name)).unwrap();
    }
    let alias = scene.directory.path().join("alias");
    symlink("source/app", &alias).unwrap();
    let copy = scene.take(task(Some(&alias), &[])).unwrap();
    for (name, _, expected) in links {
        assert_eq!(fs::read_link(copy.join(name)).unwrap(), expected, "{name}");
    }
}

#[test]
fn a_named_file_is_copied_even_if_ignored() {
    let scene = Scene::with(&["key", "data/one"]);
    scene.write(".skyignore", "key\ndata\n.skyignore");
    let key = scene.source.join("key");
    let data = scene.source.join("data");
    scene.take(task(Some(&scene.source), &[("deep/key", &key), (".", &data), ("/elsewhere", &key)])).unwrap();
    assert_eq!(listing(&scene.root, false), ["mounts/0", "submitted", "workdir/deep/key", "workdir/one"]);
}

#[test]
fn a_link_to_what_was_left_out_leads_to_the_original() {
    let scene = Scene::with(&["cache/data"]);
    scene.write(".gitignore", "cache");
    symlink("cache/data", scene.source.join("link")).unwrap();
    assert_eq!(fs::read_to_string(scene.copy().join("link")).unwrap(), "cache/data");
}

#[test]
fn mounts_never_write_through_links() {
    let scene = Scene::with(&["real/file", "new"]);
    symlink(scene.source.join("real"), scene.source.join("directory")).unwrap();
    symlink(scene.source.join("real/file"), scene.source.join("file")).unwrap();
    let mount = |at| scene.take(task(Some(&scene.source), &[(at, &scene.source.join("new"))]));
    assert!(mount("directory/file").is_err());
    assert_eq!(fs::read_to_string(mount("file").unwrap().join("file")).unwrap(), "new");
    assert_eq!(fs::read_to_string(scene.source.join("real/file")).unwrap(), "real/file");
}

#[test]
fn a_refusal_leaves_nothing() {
    let scene = Scene::with(&["file"]);
    let file = scene.source.join("file");
    let gone = scene.source.join("gone");
    for (task, words) in [
        (task(Some(&file), &[]), "is not a directory"),
        (task(Some(&gone), &[]), "does not exist"),
        (task(Some(&scene.source), &[("/x", &gone)]), "does not exist"),
        (task(Some(&scene.source), &[(".", &file)]), "would replace a directory"),
    ] {
        assert!(scene.take(task).unwrap_err().to_string().contains(words), "{words}");
        assert!(!scene.root.exists());
    }
    let outputs = scene.copy();
    assert!(scene.take(task(Some(&gone), &[])).is_err() && outputs.exists());
}

#[test]
fn git_workdirs_are_cloned_at_their_ref() {
    let scene = Scene::with(&["old"]);
    git(&scene.source, "init -b main, add ., commit -m one, tag v1, branch side, mv old new, commit -m two");
    let clone = |reference: Option<&str>| {
        let workdir = Workdir::Git { url: scene.source.display().to_string(), reference: reference.map(Into::into) };
        scene.take(TaskSpec { workdir: Some(workdir), ..TaskSpec::default() })
    };
    for (reference, file) in [(None, "new"), (Some("main"), "new"), (Some("v1"), "old"), (Some("side"), "old")] {
        assert!(clone(reference).unwrap().join(file).exists(), "{reference:?}");
        fs::remove_dir_all(&scene.root).unwrap();
    }
    assert!(clone(Some("missing")).is_err() && clone(Some("--force")).is_err() && !scene.root.exists());
    assert_eq!(git::credentials("https://me:token@example.com/a@b"), Some("me:token@"));
    assert_eq!(git::credentials("https://example.com/a@b"), None);
}

#[test]
fn only_a_slow_copy_reports() {
    let mut out = Vec::new();
    progress::reporting(&mut out, STANDING_STILL, CopyProgress::add_file).unwrap();
    assert!(out.is_empty());
    let (reader, writer) = std::io::pipe().unwrap();
    let copy = |progress: &CopyProgress| {
        progress.add_file();
        progress.add_bytes(2048);
        std::io::BufRead::lines(std::io::BufReader::new(reader)).next()
    };
    let line = progress::reporting(writer, STANDING_STILL, copy).unwrap();
    assert!(line.unwrap().unwrap().starts_with("copying the job's files: 1 file, 2 KiB"));
}

#[test]
fn a_copy_that_stands_still_is_given_up_with_its_process() {
    let (_thaw, thawed) = std::sync::mpsc::channel::<()>();
    let given_up = progress::reporting(Vec::new(), Patience::seconds(0, "it"), move |_| thawed.recv());
    assert_eq!(given_up.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
    assert!(crate::process::handlers::is_process_retired());
}
