//! Running rclone: to copy from a bucket, to mount one, and to send it what a mount could not.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use serde::{Deserialize, Serialize};

use super::admission::require_new_rclone;
use super::control::RemoteControl;
use super::plan::{MountPlan, Place, write_json};
use super::prepare::folder_of;
use super::remote::{Credentials, Remote, is_web_file, shown};
use super::watching::watch;
use super::{cache, courier, journal, renames, versions};
use crate::model::error::{Doing, Error, Result, require};
use crate::model::storage::StorageMode;
use crate::model::text::{OsText, shell_word, shorten};
use crate::process::attendant::Attendant;
use crate::process::machine;
use crate::process::patience::Patience;

/// Listing a large bucket takes long, and being refused does not.
const ENOUGH_LISTING: Duration = Duration::from_secs(40);
/// To say what it is and has, or to start.
pub const RCLONE: Patience = Patience::seconds(60, "rclone");
/// rclone gives up a connection after this long without data, and tries another.
const TIMEOUT: (&str, &str) = ("RCLONE_TIMEOUT", "2m");
/// The user's own variables beat these.
const OPTIONS: [(&str, &str); 8] = [
    ("RCLONE_ASK_PASSWORD", "false"),
    ("RCLONE_CONTIMEOUT", "15s"),
    ("RCLONE_LOW_LEVEL_RETRIES", "3"),
    ("RCLONE_RETRIES_SLEEP", "2s"),
    ("RCLONE_STATS", "30s"),
    ("RCLONE_STATS_ONE_LINE", "true"),
    TIMEOUT,
    ("RCLONE_VFS_LINKS", "true"),
];

const ALIAS: &str = ":alias:";
const ALIAS_OF: &str = "RCLONE_ALIAS_REMOTE";

/// The files of one mounted bucket, within its folder.
pub const MOUNT_POINT: &str = "mount";
pub const CACHE: &str = "cache";
pub const LOG: &str = "rclone.log";
pub const MOUNTED: &str = "mounted.json";
pub const ATTENDANT: &str = "attendant";

pub struct Bucket<'a> {
    pub plan: &'a MountPlan,
    pub remote: Remote,
}

/// What the closing step needs of a mount that the task may have written to.
#[derive(Serialize, Deserialize)]
pub struct Mounted {
    pub remote: Remote,
    pub cache_root: OsText,
    pub boot: String,
    /// When it began, in nanoseconds since 1970.
    #[serde(default = "never")]
    pub at: u64,
    #[serde(default)]
    pub journal_length: u64,
}

/// Without a start, no file can be called newer.
fn never() -> u64 {
    u64::MAX
}

/// As rclone reads it, where a bare number is seconds.
pub fn duration(text: &str) -> Option<Duration> {
    humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s"))).ok()
}

/// These are parts of rclone's own timeout, so that one variable suits them all to a slow store.
fn share_of_timeout(plan: &MountPlan, quarters: u32) -> Patience {
    let given = plan.variable(TIMEOUT.0).and_then(|text| duration(&text)).filter(|time| !time.is_zero());
    let timeout = given.or(duration(TIMEOUT.1)).unwrap_or_default().min(courier::NEVER);
    Patience { what: "the bucket", limit: timeout * quarters / 4 }
}

/// For a listing or a look at one file.
pub fn answer_patience(plan: &MountPlan) -> Patience {
    share_of_timeout(plan, 1)
}

/// For an upload that stands still. Giving up loses nothing, and frees the job's resources.
pub fn upload_patience(plan: &MountPlan) -> Patience {
    share_of_timeout(plan, 2)
}

/// For a download that stands still, in which time rclone has tried again twice.
fn copy_patience(plan: &MountPlan) -> Patience {
    share_of_timeout(plan, 10)
}

impl Credentials for MountPlan {
    fn variable(&self, name: &str) -> Option<String> {
        self.tool_variable(name).as_ref().map(OsText::to_string)
    }

    fn file(&self, path: &str) -> Option<String> {
        fs::read_to_string(path).ok()
    }

    fn has_remote(&self, name: &str) -> Result<bool> {
        let listed = RCLONE.output(self.tool("rclone").args(LIST_REMOTES)).doing("list rclone's remotes")?;
        Ok(lists_remote(&String::from_utf8_lossy(&listed.stdout), name))
    }
}

pub const LIST_REMOTES: [&str; 2] = ["listremotes", "--ask-password=false"];

pub fn lists_remote(listed: &str, name: &str) -> bool {
    listed.lines().any(|line| line.trim().strip_suffix(':') == Some(name))
}

impl<'a> Bucket<'a> {
    /// Checks that it answers: to the user's credentials, or else to none.
    pub fn reach(url: &str, plan: &'a MountPlan) -> Result<Self> {
        let mut bucket = Self { plan, remote: Remote::of(url, plan)? };
        if is_web_file(url) {
            return Ok(bucket);
        }
        let Some(problem) = bucket.probe()? else { return Ok(bucket) };
        let anonymous = std::mem::take(&mut bucket.remote.anonymous);
        let could_be_public = !anonymous.is_empty();
        bucket.remote.overrides.extend(anonymous);
        if could_be_public && bucket.probe()?.is_none() {
            eprintln!("headlet: using {} without credentials, since none of yours open it", plan.masked(shown(url)));
            return Ok(bucket);
        }
        Err(Error::invalid(format_args!(
            "cannot read {}: {problem}; check its name and your credentials, or map it to a folder with the setting \
             `buckets`",
            shown(url)
        )))
    }

    fn rclone(&self) -> Command {
        let mut command = self.plan.tool("rclone");
        let defaults = self.remote.defaults.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        command.envs(defaults.chain(OPTIONS).filter(|(name, _)| self.plan.tool_variable(name).is_none()));
        for (name, other) in &self.remote.borrowed {
            command.envs(self.plan.tool_variable(other).map(|value| (name, value.as_os_str().to_owned())));
        }
        if self.remote.backend.starts_with(':') {
            // It would otherwise say each time that there is none.
            command.env("RCLONE_CONFIG", "/dev/null");
        }
        for (name, value) in &self.remote.overrides {
            if value.is_empty() {
                command.env_remove(name)
            } else {
                command.env(name, value)
            };
        }
        command
    }

    /// Adds the bucket as an argument. If its address holds a secret, that goes by way of a variable.
    fn name_in<'c>(&self, rclone: &'c mut Command) -> &'c mut Command {
        match self.remote.target() {
            target if self.plan.has_secret(&self.remote.url) => rclone.env(ALIAS_OF, target).arg(ALIAS),
            target => rclone.arg(target),
        }
    }

    /// Returns why it cannot be listed.
    fn probe(&self) -> Result<Option<String>> {
        let mut listing = self.rclone();
        self.name_in(listing.args(["lsf", "--quiet", "--retries=1", "--low-level-retries=2", "--"]));
        let child = listing.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().doing("run rclone")?;
        let mut said = Vec::new();
        let hear = |line: &[u8]| said.extend([line, b"\n"].concat());
        let status = watch(child, answer_patience(self.plan), Some(ENOUGH_LISTING), hear);
        let status = status.doing(format_args!("read {}", shown(&self.remote.url)))?;
        Ok(status.filter(|status| !status.success()).map(|_| last_line(&said)))
    }

    /// A file replaces `to`, and a folder is merged into it.
    pub fn copy_to(&self, to: &Path) -> Result<()> {
        let address = &self.remote.url;
        let url = self.plan.masked(shown(address));
        eprintln!("headlet: copying {url}");
        let is_secret = self.plan.has_secret(address);
        let has_login = address.contains('?') || shown(address) != address;
        let copy = |rclone: &mut Command| self.with_progress(rclone, copy_patience(self.plan));
        let is_done = match is_web_file(address) {
            true if is_secret || (has_login && self.plan.has_tool("curl")) => self.download(to)?,
            true => copy(self.rclone().args(["copyurl", "--quiet", "--", address]).arg(to))?,
            false if is_secret && self.copy_if_file(to)? => true,
            false => copy(self.name_in(self.rclone().args(["copyto", "--"])).arg(to))?,
        };
        require(is_done, || format!("cannot copy {url}; the reason is above"))?;
        // A bucket has no folders, so a wrong path in it looks like an empty one.
        require(to.exists() || !self.remote.path.contains('/'), || {
            format!("there is nothing at {url}; check its path")
        })?;
        if to.exists() { Ok(()) } else { fs::create_dir_all(to).doing(format_args!("create {}", to.display())) }
    }

    /// rclone takes such an address only as an argument, and curl reads it from stdin.
    fn download(&self, to: &Path) -> Result<bool> {
        require(self.plan.has_tool("curl"), || "an address with a secret in it needs curl; install that".into())?;
        let mut curl = self.plan.tool("curl");
        curl.args("--config - --globoff --fail --location --retry 3 --silent --show-error --create-dirs".split(' '));
        let quoted =
            self.remote.url.replace('\\', r"\\").replace('"', r#"\""#).replace(' ', "%20").replace(['\r', '\n'], "");
        self.plan.run_tool(curl.arg("--output").arg(to), &format!("url = \"{quoted}\"\n"), copy_patience(self.plan))
    }

    /// An alias can stand only for a folder, so a file is picked out of the one that it is in.
    fn copy_if_file(&self, to: &Path) -> Result<bool> {
        let Some((folder, name)) = self.remote.path.rsplit_once('/') else { return Ok(false) };
        let staged = to.with_added_extension("headlet-part");
        let mut copy = self.rclone();
        copy.env(ALIAS_OF, format!("{}{folder}", self.remote.backend));
        copy.args(["copy", "--quiet", "--no-traverse", "--files-from-raw=-", ALIAS]).arg(&staged);
        let is_file = self.plan.run_tool(&mut copy, name, copy_patience(self.plan))? && staged.join(name).is_file();
        let placed = if is_file { fs::rename(staged.join(name), to) } else { Ok(()) };
        let _ = fs::remove_dir_all(staged);
        placed.map(|()| is_file).doing(format_args!("write {}", to.display()))
    }

    fn with_progress(&self, rclone: &mut Command, patience: Patience) -> Result<bool> {
        self.plan.run_tool(rclone.env("RCLONE_STATS_LOG_LEVEL", "NOTICE"), "", patience)
    }

    /// Mounts it within the folder of the place that has this number, until [`close`](super::close).
    pub fn mount(&self, number: usize, place: &Place) -> Result<()> {
        let action = format!("mount {}", shown(&self.remote.url));
        eprintln!("headlet: mounting {}", self.plan.masked(shown(&self.remote.url)));
        let folder = &folder_of(number, self.plan);
        fs::create_dir_all(folder.join(MOUNT_POINT)).doing(&action)?;
        let mut mount = self.mount_command(place, folder).doing(&action)?;
        if place.read_only || self.remote.backend == ":http:" {
            return self.start(mount.arg("--read-only"), folder, || true);
        }
        courier::delay_of(place)?;
        // The attendants inherit it.
        let journal = journal::hold(self.plan).doing(&action)?;
        let (at, journal_length) = (versions::nanoseconds(SystemTime::now()), journal.metadata().doing(&action)?.len());
        let control = RemoteControl::of(folder, answer_patience(self.plan)).doing(&action)?;
        control.add_to(mount.arg("--rc")).doing(&action)?;
        renames::have_logged(&mut mount);
        // A gang's node may have another rclone than the one that was asked at submit.
        self.start(&mut mount, folder, || control.queue().is_ok()).or_else(|error| {
            let version = RCLONE.output(self.plan.tool("rclone").arg("version")).map(|said| said.stdout);
            require_new_rclone(&String::from_utf8_lossy(&version.unwrap_or_default()), &action, "").and(Err(error))
        })?;
        let cache_root = cache::root(&folder.join(CACHE)).doing(&action)?.into();
        let (remote, boot) = (self.remote.clone(), machine::boot_id()?);
        write_json(&folder.join(MOUNTED), &Mounted { remote, cache_root, boot, at, journal_length })?;
        courier::start(self.plan, number).doing(&action)
    }

    fn mount_command(&self, place: &Place, folder: &Path) -> io::Result<Command> {
        // Every write goes through the disk, where it survives a failed upload.
        let (cached, kept) = if place.mode == StorageMode::Mount { ("writes", "1s") } else { ("full", "24h") };
        let mut mount = self.rclone();
        mount.env("RCLONE_VFS_CACHE_MAX_AGE", kept).env("RCLONE_DIR_CACHE_TIME", "10s");
        let disk = rustix::fs::statvfs(folder)?;
        let (most, spared) = cache::limits(disk.f_bavail.saturating_mul(disk.f_frsize));
        for (name, bytes) in [("RCLONE_VFS_CACHE_MAX_SIZE", most), ("RCLONE_VFS_CACHE_MIN_FREE_SPACE", spared)] {
            mount.env(name, self.plan.variable(name).unwrap_or(format!("{bytes}B")));
        }
        // As variables, since an older rclone would refuse a flag that it does not know.
        mount.envs(place.tuning.iter().map(|(name, value)| (format!("RCLONE_{}", name.to_uppercase()), value)));
        mount.env("RCLONE_VFS_WRITE_BACK", format!("{}s", courier::NEVER.as_secs()));
        mount.args(["mount", "--vfs-cache-mode", cached, "--vfs-cache-poll-interval=1s", "--file-perms=0777"]);
        mount.arg("--cache-dir").arg(folder.join(CACHE));
        // Docker's daemon is another user. The folder keeps everyone else out.
        mount.args((self.plan.is_for_container && may_allow_others()).then_some("--allow-other"));
        Ok(mount)
    }

    fn start(&self, mount: &mut Command, folder: &Path, answers: impl Fn() -> bool) -> Result<()> {
        let action = format!("mount {}", shown(&self.remote.url));
        let point = folder.join(MOUNT_POINT);
        let log = File::options().append(true).create(true).open(folder.join(LOG)).doing(&action)?;
        self.name_in(mount.arg("--")).arg(&point).stdout(Stdio::null()).stderr(log);
        let attendant = Attendant::start(Some(mount)).doing("run rclone")?;
        attendant.note_in(&folder.join(ATTENDANT)).doing(&action)?;
        // A plain stat would wait for rclone.
        let device = |path: &Path| {
            let found = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty()).ok()?;
            Some((found.stx_dev_major, found.stx_dev_minor))
        };
        let is_up = || device(&point).is_some_and(|point| Some(point) != device(folder)) && answers();
        let deadline = Instant::now() + RCLONE.limit;
        require(attendant.wait_until(|| is_up() || Instant::now() > deadline), || {
            let problem = last_line(&fs::read(folder.join(LOG)).unwrap_or_default());
            format!("cannot {action}: {problem}; a mount needs a folder and /dev/fuse, and `mode: COPY` needs neither")
        })?;
        if is_up() { Ok(()) } else { Err(RCLONE.ran_out()).doing(&action) }
    }

    /// Runs `work` beside an rclone that mounts nothing, and only answers in `folder`.
    pub fn with_control<T>(&self, folder: &Path, work: impl FnOnce(RemoteControl) -> io::Result<T>) -> io::Result<T> {
        let control = RemoteControl::of(folder, answer_patience(self.plan))?;
        let mut rclone = self.rclone();
        control.add_to(rclone.arg("rcd"))?;
        let mut server = rclone.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let mut starting = RCLONE.progress();
        while control.work_done().is_err() && matches!(server.try_wait(), Ok(None)) && starting.note(()).is_ok() {
            std::thread::sleep(Duration::from_millis(10));
        }
        let done = work(control);
        let _ = Patience { limit: Duration::ZERO, ..RCLONE }.wait(server);
        done
    }

    /// Moves the files in `folder` to the bucket, and leaves those that do not arrive.
    pub fn upload(&self, folder: &Path) -> Result<()> {
        let mut upload = self.rclone();
        upload.args(["move", "--no-traverse", "--ignore-times", "--delete-empty-src-dirs", "--"]);
        self.with_progress(self.name_in(upload.arg(folder)), upload_patience(self.plan)).map(drop)
    }

    /// What [`upload`](Self::upload) does, for a shell that has the user's credentials. The bucket may have changed by
    /// then, so what it replaces stays under another name.
    pub fn upload_command(&self, folder: &Path) -> String {
        let variables = self.remote.defaults.iter().chain(&self.remote.overrides);
        let given = variables.map(|(name, value)| format!("{name}={} ", shell_word(value)));
        let borrowed = self.remote.borrowed.iter().map(|(name, other)| format!("{name}=\"${other}\" "));
        let variables: String = given.chain(borrowed).collect();
        let (from, to) = (shell_word(folder.display()), shell_word(self.remote.target()));
        format!("{variables}rclone move --suffix .replaced {from} {to}")
    }
}

pub fn may_allow_others() -> bool {
    let config = fs::read_to_string("/etc/fuse.conf").unwrap_or_default();
    nix::unistd::geteuid().is_root() || config.lines().any(|line| line.trim() == "user_allow_other")
}

/// Without the date and the level that rclone puts before it.
fn last_line(log: &[u8]) -> String {
    let log = String::from_utf8_lossy(log);
    let line = log.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("rclone gave no reason");
    let is_dated = line.starts_with(|c: char| c.is_ascii_digit());
    shorten(line.split_once(": ").filter(|_| is_dated).map_or(line, |(_, rest)| rest), 600).into()
}
