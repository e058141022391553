//! Getting a task's image: pulling one that is missing, and keeping `latest` current.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::engine::Engine;
use super::{ContainerEngine, ContainerPlan, choice, names};
use crate::model::error::{Error, Result};
use crate::model::time::Timestamp;
use crate::mounts::plan::{MountPlan, read_json, write_json};
use crate::process::clock;
use crate::process::identity::Process;
use crate::process::patience::Patience;
use crate::process::tree;

/// How long a pull may stand still. There is less to lose where an older image is at hand.
const FIRST_PULL: Patience = Patience::seconds(600, "the registry");
const REFRESH: Patience = Patience::seconds(15, "the registry");
const OTHERS_PULL: Patience = Patience::seconds(30, "another job's pull");
/// In the work folder, a link to the folder for podman's downloads.
const DOWNLOADS: &str = "downloads";
const INSPECT_SECONDS: u64 = 300;
const TICK: Duration = Duration::from_millis(500);
/// Go's runtime reads a few bytes in each tick even when it idles.
const IDLE_BYTES: u64 = 100;
/// More in a tick than a machine that downloads nothing receives.
const DOWNLOAD_BYTES: u64 = 100_000;

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct LocalImage {
    id: String,
    /// Each as `NAME@DIGEST`. podman, and Docker with containerd's store, also give them to an image that was built here.
    repo_digests: Option<Vec<String>>,
}

impl LocalImage {
    /// The same in both engines.
    fn id(&self) -> &str {
        self.id.trim_start_matches("sha256:")
    }
}

/// The last time that one of the user's jobs asked the registry for a name.
#[derive(Default, Serialize, Deserialize)]
struct Check {
    name: String,
    began: Option<Timestamp>,
    /// The image that had the name afterwards.
    id: String,
    /// Whether that image is known to be the registry's.
    was_pulled: bool,
}

/// An engine that does not work seems to have no image.
pub fn inspect(engine: &Engine, image: &str, seconds: u64) -> io::Result<Option<LocalImage>> {
    match engine.ask(seconds, &mut engine.command(["image", "inspect", image])) {
        Ok(json) => Ok(Some(serde_json::from_str(&json).map(|[image]: [_; 1]| image).unwrap_or_default())),
        Err(error) if error.kind() == ErrorKind::TimedOut => Err(error),
        Err(_) => Ok(None),
    }
}

/// For what is remembered from one job to the next. Losing it costs only time.
pub fn note_file(mounts: &MountPlan, kind: &str, key: &[u8]) -> PathBuf {
    let folder = mounts.root.as_path().join(".images");
    let _ = fs::create_dir(&folder);
    folder.join(format!("{kind}-{:08x}", crc32fast::hash(key)))
}

/// A task's image, and its turn to pull that. A sweep's elements start together, and one pull serves them all.
pub struct WantedImage {
    pub name: String,
    /// Holds a [`Check`].
    file: PathBuf,
    turn: Option<File>,
}

impl WantedImage {
    pub fn in_turn(plan: &ContainerPlan, mounts: &MountPlan) -> Result<Self> {
        let name = names::on_server(&plan.image, &given(mounts, "SERVER").unwrap_or_default())?;
        let file = note_file(mounts, "image", name.as_bytes());
        let turn = File::options().append(true).create(true).open(&file).ok().inspect(wait_for_turn);
        Ok(Self { name, file, turn })
    }

    /// Sees that the engine has it, and says whether it is known to be the registry's.
    pub fn fetch(self, engine: &mut Engine, image: Option<LocalImage>) -> Result<bool> {
        let Self { name, file, turn } = self;
        let is_current = |last: &Check| last.name == name && image.as_ref().is_some_and(|image| image.id() == last.id);
        let last = read_json(&file).ok().filter(is_current).unwrap_or_default();
        let in_full = names::with_registry(&name);
        engine.noted.image = if image.is_some() { name.clone() } else { in_full.clone() };
        let began = Some(clock::wall());
        let mut puller = Puller { engine, name: &in_full, login: None, turn };
        let was_pulled = match image {
            None => puller.pull(&in_full, None).map(|()| true).map_err(|error| {
                let cure = choice::shortcoming(engine, false).map(|why| format!("{why}. ")).unwrap_or_default();
                Error::invalid(format_args!(
                    "cannot pull {in_full}: {error}. {cure}--image none runs the job on this machine itself"
                ))
            })?,
            Some(image) if names::is_moving(&name) && (last.began.is_none() || last.began < engine.plan.submitted) => {
                puller.refresh(&image, last.was_pulled)
            }
            Some(_) => return Ok(last.was_pulled),
        };
        if let Ok(Some(image)) = inspect(engine, &engine.noted.image, INSPECT_SECONDS) {
            let _ = write_json(&file, &Check { name, began, id: image.id().into(), was_pulled });
        }
        Ok(was_pulled)
    }
}

/// The job that has the lock touches the file while it pulls. If it does not, this one goes on without the lock.
fn wait_for_turn(file: &File) {
    let mut others = OTHERS_PULL.progress();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock))
        && others.note(file.metadata().and_then(|about| about.modified()).ok()).is_ok()
    {
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// One of SkyPilot's variables for a private registry.
fn given(mounts: &MountPlan, name: &str) -> Option<String> {
    mounts.tool_variable(&format!("SKYPILOT_DOCKER_{name}")).map(|value| value.to_string())
}

type Variables = Vec<(&'static str, OsString)>;

struct Puller<'a> {
    engine: &'a Engine,
    /// With its registry.
    name: &'a str,
    /// What leads to this job's own login, once it has been made.
    login: Option<Variables>,
    turn: Option<File>,
}

impl Puller<'_> {
    /// Pulls again, unless the image here is not the registry's: anyone may own its name there. Says whether it is.
    fn refresh(&mut self, image: &LocalImage, was_pulled: bool) -> bool {
        let said = self.engine.mounts.in_work("pull.log");
        let is_registrys = if was_pulled { Ok(true) } else { self.registry_has(image, &said) };
        let pulled =
            is_registrys.and_then(|is| if is { self.pull(self.name, Some(&said)).map(|()| true) } else { Ok(is) });
        pulled.unwrap_or_else(|error| {
            eprintln!("headlet: using the {} that is here, since a newer one cannot be pulled: {error}", self.name);
            was_pulled
        })
    }

    /// Pulling an image by its digest downloads nothing if it is here, and succeeds only if the registry has it too.
    fn registry_has(&mut self, image: &LocalImage, said: &Path) -> io::Result<bool> {
        let Some(digests) = &image.repo_digests else { return Ok(image.id.is_empty()) };
        for pinned in digests.iter().filter(|pinned| names::is_of_repository(pinned, self.name)) {
            match self.pull(&names::with_registry(pinned), Some(said)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                other => return other.map(|()| true),
            }
        }
        Ok(false)
    }

    /// With a file for what the engine says, it is a refresh, which leaves the job's log alone.
    fn pull(&mut self, image: &str, said: Option<&Path>) -> io::Result<()> {
        let patience = if said.is_some() { REFRESH } else { FIRST_PULL };
        if self.login.is_none() {
            self.login = Some(self.log_in(patience.limit.as_secs().min(60))?);
        }
        let mut pull = self.engine.command(["pull", image]);
        pull.envs(self.login.iter().flatten().cloned());
        pull.envs(self.downloads().map(|folder| ("TMPDIR", folder)));
        if let Some(said) = said {
            pull.stdout(Stdio::null()).stderr(File::create(said)?);
        }
        if self.follow(pull.spawn()?, patience, said.is_none())? {
            return Ok(());
        }
        let Some(said) = said else { return Err(io::Error::other(format!("{} says why above", self.engine.kind))) };
        let said = String::from_utf8_lossy(&fs::read(said)?).into_owned();
        let is_refusal = ["unknown", "not found", "denied"].iter().any(|word| said.contains(word));
        let kind = if is_refusal { ErrorKind::NotFound } else { ErrorKind::Other };
        Err(io::Error::new(kind, said.trim().lines().last().unwrap_or("the pull failed")))
    }

    /// A folder of the job's own for podman's downloads, which it leaves behind when it is cut short.
    fn downloads(&self) -> Option<PathBuf> {
        let Engine { mounts, noted, name, .. } = self.engine;
        // Without that one, a rootless podman looks for its sockets in `TMPDIR` too.
        mounts.tool_variable("XDG_RUNTIME_DIR")?;
        let folder = noted.traits.downloads.as_ref()?.join(name);
        if !mounts.in_work(DOWNLOADS).exists() {
            fs::DirBuilder::new().mode(0o700).create(&folder).ok()?;
            symlink(&folder, mounts.in_work(DOWNLOADS)).ok()?;
        }
        Some(folder)
    }

    /// Waits for a pull for as long as it moves, and says whether it succeeded.
    ///
    /// Neither engine prints while a layer comes, but podman reads the layer and docker its daemon's news of it. Docker
    /// also queues a pull behind others, so one that the job cannot do without goes on while the machine downloads.
    fn follow(&self, mut pull: Child, patience: Patience, is_needed: bool) -> io::Result<bool> {
        let process = Process::open_if(pull.id() as i32, |_| true);
        let (mut progress, mut moves, mut read, mut received) = (patience.progress(), 0u64, None, 0);
        loop {
            if let Some(process) = &process {
                process.wait(Some(Instant::now() + TICK));
            }
            if let Some(status) = pull.try_wait()? {
                return Ok(status.success());
            }
            let _ = self.turn.as_ref().map(|turn| turn.set_modified(SystemTime::now()));
            let before = std::mem::replace(
                &mut read,
                tree::traffic(pull.id() as i32).map(|io| Some(io?.rchar)).sum::<Option<u64>>(),
            );
            moves += u64::from(before.zip(read).is_none_or(|(before, now)| before.abs_diff(now) > IDLE_BYTES));
            let before = std::mem::replace(&mut received, bytes_received());
            moves += u64::from(is_needed && before.abs_diff(received) > DOWNLOAD_BYTES);
            if let Err(error) = progress.note(moves) {
                let _ = self.engine.patience(0).wait(pull);
                return Err(error);
            }
        }
    }

    fn log_in(&self, seconds: u64) -> io::Result<Variables> {
        let Engine { mounts, kind, .. } = self.engine;
        let host = names::host_of(self.name);
        // A password goes only to the server that it is for.
        let is_for_it =
            given(mounts, "SERVER").is_none_or(|server| names::host_of(names::server_prefix(&server)) == host);
        let Some((user, password)) = given(mounts, "USERNAME").zip(given(mounts, "PASSWORD")).filter(|_| is_for_it)
        else {
            return Ok(Vec::new());
        };
        let login: Variables = match kind {
            ContainerEngine::Podman => vec![("REGISTRY_AUTH_FILE", mounts.in_work("login.json").into())],
            ContainerEngine::Docker => {
                // Another folder of settings would forget which daemon is the user's.
                let mut context = self.engine.command(["context", "inspect", "--format={{.Endpoints.docker.Host}}"]);
                let daemon = self.engine.ask(seconds, &mut context).unwrap_or_default();
                vec![("DOCKER_CONFIG", mounts.in_work("login").into()), ("DOCKER_HOST", daemon.into())]
            }
        };
        let mut command = self.engine.command(["login", "--password-stdin", "--username", &user, "--", host]);
        command.envs(login.clone()).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(password.as_bytes()));
        let output = Patience::seconds(seconds, "the registry").wait(child)?;
        if output.status.success() {
            return Ok(login);
        }
        Err(io::Error::other(format!(
            "cannot log in to {host} ({}); check SKYPILOT_DOCKER_USERNAME and SKYPILOT_DOCKER_PASSWORD",
            String::from_utf8_lossy(&output.stderr).trim()
        )))
    }
}

impl Drop for Puller<'_> {
    fn drop(&mut self) {
        tidy_up(&self.engine.mounts);
    }
}

/// Removes a pull's login and downloads. The work folder may be kept.
pub fn tidy_up(mounts: &MountPlan) {
    let _ = fs::remove_file(mounts.in_work("login.json"));
    let _ = fs::remove_dir_all(mounts.in_work("login"));
    let _ = fs::read_link(mounts.in_work(DOWNLOADS)).and_then(fs::remove_dir_all);
    let _ = fs::remove_file(mounts.in_work(DOWNLOADS));
}

fn bytes_received() -> u64 {
    procfs::net::dev_status().unwrap_or_default().values().map(|device| device.recv_bytes).sum()
}
