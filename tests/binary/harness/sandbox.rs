//! A temporary world for one test.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use serde_json::Value;
use tempfile::TempDir;

use super::{Cgroup, Finished, Process, Running, Signal, awaited, eventually, poll};

pub const NOBODY: u32 = 65534;

static FIXTURE: LazyLock<PathBuf> = LazyLock::new(|| super::compiled("harness/fixture.c"));

/// A state directory, a home and a working directory, with `headlet` and `fixture` on the `PATH`.
///
/// Its agent has 4 CPUs, 8 GB and no GPUs, whatever the machine has. Dropping it shuts the agent
/// down, and fails the test if any process is left.
pub struct Sandbox {
    env: BTreeMap<String, OsString>,
    /// What each command is run through.
    wrapper: Vec<OsString>,
    /// Processes that last as long as the sandbox, such as foreground agents.
    kept: Mutex<Vec<Running>>,
    cgroup: Option<Cgroup>,
    root: PathBuf,
    /// `None` in another user's view of a sandbox.
    directory: Option<TempDir>,
}

/// Setting up.
impl Sandbox {
    pub fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("headlet-").tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        for name in ["bin", "home", "no-driver", "output", "work"] {
            fs::create_dir(root.join(name)).unwrap();
        }
        symlink(env!("CARGO_BIN_EXE_headlet"), root.join("bin/headlet")).unwrap();
        symlink(&*FIXTURE, root.join("bin/fixture")).unwrap();
        // A library that cannot be loaded hides the machine's own, which would leave out the GPUs that a test declares.
        fs::write(root.join("no-driver/libnvidia-ml.so.1"), "").unwrap();
        let env = [
            ("PATH", format!("{}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", root.display()).into()),
            ("HOME", root.join("home").into()),
            ("HEADLET_HOME", root.join("state").into()),
            ("HEADLET_CPUS", "4".into()),
            ("HEADLET_MEMORY", "8GB".into()),
            ("HEADLET_GPUS", "none".into()),
            ("HEADLET_CGROUPS", "false".into()),
            ("LD_LIBRARY_PATH", root.join("no-driver").into()),
        ];
        let env = env.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Self { env, wrapper: Vec::new(), kept: Mutex::default(), cgroup: None, root, directory: Some(directory) }
    }

    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.set(name, value);
        self
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.env.insert(name.into(), value.as_ref().into());
    }

    pub fn without(mut self, name: &str) -> Self {
        self.env.remove(name);
        self
    }

    /// Runs everything in a cgroup that the agent may divide.
    pub fn with_cgroups(self) -> Result<Self, String> {
        let cgroup = Cgroup::unified(self.name())?;
        let sandbox = self.inside(cgroup).without("HEADLET_CGROUPS");
        let can_join = sandbox.shell("true").status.success();
        if can_join { Ok(sandbox) } else { Err("a cgroup that it may join".into()) }
    }

    pub fn with_memory_limit(self, bytes: u64) -> Result<Self, String> {
        let cgroup = Cgroup::limiting_memory(self.name(), bytes)?;
        Ok(self.inside(cgroup))
    }

    /// Runs everything as [`NOBODY`], if the tests run as root.
    pub fn unprivileged(mut self) -> Self {
        if super::root().is_err() {
            return self;
        }
        self.copy_programs();
        let mut chown = Command::new("chown");
        chown.arg("-R").arg(format!("{NOBODY}:{NOBODY}")).arg(&self.root);
        self.spawn(chown.args(self.cgroup.iter().map(|cgroup| &cgroup.path))).finish().ok();
        self.wrap(["fixture", "become", &NOBODY.to_string()]);
        self
    }

    /// The build directory may be closed to other users. `cp` does the writing because a file that this process has open
    /// while another thread forks cannot be executed.
    pub fn copy_programs(&self) {
        self.shell("cd ../bin && for p in *; do cp --remove-destination \"$(readlink $p)\" $p; done").ok();
    }

    /// The same sandbox, with commands run as a user whom its `/etc/passwd` lists, and who knows no state directory.
    pub fn as_user(&self, name: &str) -> Self {
        let (env, wrapper, root) = (self.env.clone(), self.wrapper.clone(), self.root.clone());
        let mut view = Self { env, wrapper, kept: Mutex::default(), cgroup: None, root, directory: None };
        view.wrap(["setpriv", "--reuid", name, "--regid", name, "--init-groups"]);
        view.without("HEADLET_HOME").with("HOME", self.home().join(name))
    }

    /// Puts the state directory on a disk of this size, in a mount namespace of its own.
    pub fn with_small_disk(self, size: &str) -> Result<Self, String> {
        self.with_mounts(&format!("mkdir $HEADLET_HOME && mount -t tmpfs -o size={size},mode=700 tmpfs $HEADLET_HOME"))
    }

    /// Runs everything in a mount namespace of its own, which this script prepares.
    pub fn with_mounts(mut self, script: &str) -> Result<Self, String> {
        super::namespaces(&["--mount"])?;
        let mount = format!("{script} && exec fixture linger mounts");
        let holder = self.keep(self.spawn(self.command("unshare").args(["--mount", "sh", "-c", &mount])));
        self.process("mounts");
        self.wrap(["nsenter", "--target", &holder.pid.to_string(), "--mount", "--wd"]);
        Ok(self)
    }

    /// Runs all later commands through this one.
    pub fn wrap(&mut self, words: impl IntoIterator<Item = impl Into<OsString>>) {
        self.wrapper.extend(words.into_iter().map(Into::into));
    }

    fn inside(mut self, cgroup: Cgroup) -> Self {
        self.wrap([OsString::from("fixture"), "join".into(), cgroup.path.join("cgroup.procs").into()]);
        self.cgroup = Some(cgroup);
        self
    }

    fn name(&self) -> &str {
        self.root.file_name().and_then(OsStr::to_str).unwrap()
    }

    /// How many cgroups there are beneath its own.
    pub fn cgroups_within(&self) -> usize {
        let entries = self.cgroup.iter().flat_map(|cgroup| fs::read_dir(&cgroup.path).unwrap().flatten());
        entries.filter(|entry| entry.path().is_dir()).count()
    }

    pub fn has_cgroup(&self) -> bool {
        self.cgroup.is_some()
    }
}

/// Files. Names are relative to the working directory.
impl Sandbox {
    pub fn state(&self) -> PathBuf {
        self.env.get("HEADLET_HOME").map_or_else(|| self.root.join("state"), PathBuf::from)
    }

    pub fn home(&self) -> PathBuf {
        self.root.join("home")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join("work").join(name)
    }

    /// A file's absolute path, for a script that runs elsewhere.
    pub fn quoted(&self, name: &str) -> String {
        format!("'{}'", self.path(name).display())
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn write_program(&self, name: &str, script: &str) -> PathBuf {
        let install = r#"printf '#!/bin/bash\n%s\n' "$2" > "$1" && chmod +x "$1""#;
        self.spawn(self.command("bash").args(["-c", install, "bash", name, script])).finish().ok();
        self.path(name)
    }

    /// Lets `fixture await NAME` end.
    pub fn release(&self, name: &str) {
        self.write(name, "");
    }

    /// The file's text, or nothing if it is missing.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn exists(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    #[track_caller]
    pub fn await_file(&self, name: &str) {
        eventually(name, || self.exists(name));
    }

    /// Waits until the file holds exactly this.
    #[track_caller]
    pub fn await_text(&self, name: &str, expected: &str) {
        poll(|| (self.read(name).len() >= expected.len()).then_some(()));
        assert_eq!(self.read(name), expected, "in {name}");
    }

    pub fn agent_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.state().join("agent.log")).unwrap_or_default()).into()
    }
}

/// Commands.
impl Sandbox {
    pub fn command(&self, program: &str) -> Command {
        let mut words = self.wrapper.iter().map(OsString::as_os_str).chain([OsStr::new(program)]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).env_clear().envs(&self.env).current_dir(self.root.join("work"));
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        Running::start(command, &self.root.join("output"))
    }

    pub fn start(&self, arguments: &[&str]) -> Running {
        self.spawn(self.command("headlet").args(arguments))
    }

    pub fn start_shell(&self, script: &str) -> Running {
        self.spawn(self.command("bash").args(["-c", script]))
    }

    #[track_caller]
    pub fn headlet(&self, arguments: &[&str]) -> Finished {
        self.start(arguments).finish()
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> Finished {
        self.start_shell(script).finish()
    }

    /// Returns the job's id.
    #[track_caller]
    pub fn submit(&self, job: &[&str]) -> String {
        let printed = self.headlet(&[&["submit"], job].concat()).ok();
        assert!(printed.trim_end().parse::<u64>().is_ok(), "submit printed {printed:?}");
        printed.trim_end().into()
    }

    #[track_caller]
    pub fn status(&self, id: &str) -> Value {
        self.headlet(&["status", id, "--json"]).json()
    }

    #[track_caller]
    pub fn state_of(&self, id: &str) -> String {
        self.status(id)["state"].as_str().unwrap().into()
    }

    /// The job, once it is final.
    #[track_caller]
    pub fn wait(&self, id: &str) -> Value {
        self.headlet(&["wait", id]);
        self.status(id)
    }

    #[track_caller]
    pub fn await_job(&self, id: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let found = poll(|| Some(self.status(id)).filter(&holds));
        let Some(job) = found else { panic!("gave up waiting for a change in {}", self.status(id)) };
        job
    }

    #[track_caller]
    pub fn await_state(&self, id: &str, state: &str) -> Value {
        self.await_job(id, |job| job["state"] == state)
    }

    #[track_caller]
    pub fn log(&self, id: &str) -> String {
        self.headlet(&["logs", id]).ok()
    }

    /// Waits until the log is exactly this. A running job's output takes a moment to get there.
    #[track_caller]
    pub fn await_log(&self, id: &str, expected: &str) {
        poll(|| (self.log(id).len() >= expected.len()).then_some(()));
        assert_eq!(self.log(id), expected);
    }

    #[track_caller]
    pub fn jobs(&self) -> Value {
        self.headlet(&["queue", "--all", "--json"]).json()
    }

    #[track_caller]
    pub fn members(&self, id: &str) -> Value {
        self.headlet(&["queue", id, "--all", "--json"]).json()
    }

    #[track_caller]
    pub fn info(&self) -> Value {
        self.headlet(&["info", "--json"]).json()
    }

    /// Has a client start an agent in the background, unless one is running.
    #[track_caller]
    pub fn ensure_agent(&self) {
        self.headlet(&["queue"]).ok();
    }

    /// Starts an agent in the foreground.
    #[track_caller]
    pub fn start_agent(&self, flags: &[&str]) -> Process {
        let agent = self.start(&[&["agent"], flags].concat());
        eventually("the agent", || {
            assert!(agent.process().is_alive(), "the agent exited: {}", agent.stderr());
            self.headlet(&["info"]).status.success()
        });
        self.keep(agent)
    }

    /// Leaves the command running until the agent has been shut down.
    pub fn keep(&self, running: Running) -> Process {
        let process = running.process();
        self.kept.lock().unwrap().push(running);
        process
    }

    #[track_caller]
    pub fn shut_down(&self) {
        let agent = self.agent();
        self.headlet(&["shutdown"]).ok();
        agent.await_end();
    }
}

/// Processes.
impl Sandbox {
    #[track_caller]
    pub fn agent(&self) -> Process {
        living(&self.info()["pid"])
    }

    #[track_caller]
    pub fn worker_of(&self, id: &str) -> Process {
        living(&self.await_job(id, |job| job["worker_pid"].is_number())["worker_pid"])
    }

    /// The process that wrote `NAME.pid`, as `fixture linger NAME` does.
    #[track_caller]
    pub fn process(&self, name: &str) -> Process {
        let file = format!("{name}.pid");
        let pid = awaited(&file, || self.read(&file).strip_suffix('\n')?.parse().ok());
        // One that has gone already gets a start time that nothing has.
        Process::find(pid).unwrap_or(Process { pid, start_ticks: u64::MAX })
    }

    /// Whether any generation of `fixture chain NAME` is alive.
    pub fn chain_is_alive(&self, name: &str) -> bool {
        File::open(self.path(&format!("{name}.lock"))).unwrap().try_lock().is_err()
    }

    /// Every living process that was started in the sandbox.
    pub fn processes(&self) -> Vec<Process> {
        Process::all().filter(|process| process.mentions(&self.root) && process.is_alive()).collect()
    }

    #[track_caller]
    pub fn signal(&self, process: Process, signal: Signal) {
        // One that is on its way out has no memory left to be known by.
        let is_ending = || process.stat().is_none_or(|stat| stat.vsize == 0);
        assert!(process.mentions(&self.root) || is_ending(), "{process:?} is not this test's");
        process.signal(signal);
    }

    #[track_caller]
    pub fn kill(&self, process: Process) {
        self.signal(process, Signal::SIGKILL);
        process.await_end();
    }

    #[track_caller]
    pub fn kill_agent(&self) {
        self.kill(self.agent());
    }

    /// Ends everything at once, so that nothing can record what happened.
    pub fn cut_power(&self) {
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            self.processes().into_iter().for_each(|process| process.signal(signal));
        }
        poll(|| {
            let left = self.processes();
            left.iter().for_each(|process| process.signal(Signal::SIGKILL));
            left.is_empty().then_some(())
        });
    }

    pub fn reboot(&mut self) {
        let agent = self.agent();
        self.cut_power();
        agent.await_end();
        self.set("HEADLET_BOOT_ID", "another-boot");
        self.ensure_agent();
    }
}

#[track_caller]
fn living(pid: &Value) -> Process {
    Process::find(pid.as_i64().expect("a pid") as i32).expect("a living process")
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if self.directory.is_none() {
            return;
        }
        let failed = std::thread::panicking();
        let mut log = String::new();
        if !failed {
            self.start(&["shutdown", "--cancel"]).await_status();
        }
        for kept in self.kept.get_mut().unwrap().drain(..) {
            log += &kept.stderr();
        }
        if !failed {
            poll(|| self.processes().is_empty().then_some(()));
        }
        let survivors: Vec<_> = self.processes().into_iter().map(Process::command_line).collect();
        self.cut_power();
        log += &self.agent_log();
        if failed {
            eprintln!("--- the agent's log\n{log:.6000}");
        } else {
            assert!(survivors.is_empty(), "these outlived the shutdown: {survivors:#?}\n{log}");
            assert!(!log.contains("panicked at"), "the agent panicked:\n{log}");
        }
    }
}
