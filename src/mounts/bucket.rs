//! Running rclone: to copy from a bucket, to mount one, and to send it what a mount could not.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cache;
use super::plan::{MountPlan, Place, write_json};
use super::remote::{Credentials, Remote, is_web_file, shown};
use crate::model::error::{Doing, Error, Result, require};
use crate::model::storage::StorageMode;
use crate::model::text::{OsText, shell_word, shorten};
use crate::process::attendant::Attendant;
use crate::process::{machine, sys};

/// Listing a large bucket takes long, and being refused does not.
const PROBE_PATIENCE: Duration = Duration::from_secs(40);
/// The user's own variables beat these.
const OPTIONS: [(&str, &str); 9] = [
    ("RCLONE_ASK_PASSWORD", "false"),
    ("RCLONE_CONTIMEOUT", "15s"),
    ("RCLONE_LOW_LEVEL_RETRIES", "3"),
    ("RCLONE_RETRIES_SLEEP", "2s"),
    ("RCLONE_STATS", "30s"),
    ("RCLONE_STATS_ONE_LINE", "true"),
    ("RCLONE_TIMEOUT", "2m"),
    ("RCLONE_VFS_CACHE_MIN_FREE_SPACE", "1G"),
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
}

impl Credentials for MountPlan {
    fn variable(&self, name: &str) -> Option<String> {
        self.tool_variable(name).as_ref().map(OsText::to_string)
    }

    fn file(&self, path: &str) -> Option<String> {
        fs::read_to_string(path).ok()
    }

    fn has_remote(&self, name: &str) -> bool {
        let listed = self.tool("rclone").args(["listremotes", "--ask-password=false"]).output();
        listed.is_ok_and(|listed| {
            String::from_utf8_lossy(&listed.stdout).lines().any(|line| line.trim().strip_suffix(':') == Some(name))
        })
    }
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
        let next = match problem.contains("didn't find backend") {
            true => "make a remote of that name with `rclone config`",
            false => "check its name and your credentials",
        };
        Err(Error::invalid(format_args!(
            "cannot read {}: {problem}; {next}, or map it to a folder with the setting `buckets`",
            shown(url)
        )))
    }

    fn rclone(&self) -> Command {
        let mut command = self.plan.tool("rclone");
        let defaults = self.remote.defaults.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        command.envs(defaults.chain(OPTIONS).filter(|(name, _)| self.plan.tool_variable(name).is_none()));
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
        let mut child = listing.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().doing("run rclone")?;
        let mut said = Vec::new();
        if let Some(mut stderr) = child.stderr.take() {
            if sys::readable([Some(stderr.as_fd())], Some(PROBE_PATIENCE)) == [false] {
                let _ = child.kill();
            }
            let _ = stderr.read_to_end(&mut said);
        }
        let status = child.wait().doing("wait for rclone")?;
        Ok(status.code().filter(|&code| code != 0).map(|_| last_line(&said)))
    }

    /// A file replaces `to`, and a folder is merged into it.
    pub fn copy_to(&self, to: &Path) -> Result<()> {
        let address = &self.remote.url;
        let url = self.plan.masked(shown(address));
        eprintln!("headlet: copying {url}");
        let is_secret = self.plan.has_secret(address);
        let has_login = address.contains('?') || shown(address) != address;
        let is_done = match is_web_file(address) {
            true if is_secret || (has_login && self.plan.has_tool("curl")) => self.download(to)?,
            true => self.with_progress(self.rclone().args(["copyurl", "--quiet", "--", address]).arg(to))?,
            false if is_secret && self.copy_if_file(to)? => true,
            false => self.with_progress(self.name_in(self.rclone().args(["copyto", "--"])).arg(to))?,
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
        self.plan.run_tool(curl.arg("--output").arg(to), &format!("url = \"{quoted}\"\n"))
    }

    /// An alias can stand only for a folder, so a file is picked out of the one that it is in.
    fn copy_if_file(&self, to: &Path) -> Result<bool> {
        let Some((folder, name)) = self.remote.path.rsplit_once('/') else { return Ok(false) };
        let staged = to.with_added_extension("headlet-part");
        let mut copy = self.rclone();
        copy.env(ALIAS_OF, format!("{}{folder}", self.remote.backend));
        copy.args(["copy", "--quiet", "--no-traverse", "--files-from-raw=-", ALIAS]).arg(&staged);
        let is_file = self.plan.run_tool(&mut copy, name)? && staged.join(name).is_file();
        let placed = if is_file { fs::rename(staged.join(name), to) } else { Ok(()) };
        let _ = fs::remove_dir_all(staged);
        placed.map(|()| is_file).doing(format_args!("write {}", to.display()))
    }

    fn with_progress(&self, rclone: &mut Command) -> Result<bool> {
        self.plan.run_tool(rclone.env("RCLONE_STATS_LOG_LEVEL", "NOTICE"), "")
    }

    /// Mounts it within `folder`, until [`close`](super::close).
    pub fn mount(&self, place: &Place, folder: &Path) -> Result<()> {
        let action = format!("mount {}", shown(&self.remote.url));
        eprintln!("headlet: mounting {}", self.plan.masked(shown(&self.remote.url)));
        let is_read_only = place.read_only || self.remote.backend == ":http:";
        let point = folder.join(MOUNT_POINT);
        fs::create_dir_all(&point).doing(&action)?;
        let log = File::create(folder.join(LOG)).doing(&action)?;
        // Every write goes through the disk, where it survives a failed upload.
        let (cached, kept) = if place.mode == StorageMode::Mount { ("writes", "1s") } else { ("full", "24h") };
        let mut mount = self.rclone();
        mount.env("RCLONE_VFS_CACHE_MAX_AGE", kept).env("RCLONE_DIR_CACHE_TIME", "10s");
        // A file that is deleted during its upload stays in the bucket, so lock files must be gone by then.
        mount.env("RCLONE_VFS_WRITE_BACK", "1s");
        // As variables, since an older rclone would refuse a flag that it does not know.
        mount.envs(place.tuning.iter().map(|(name, value)| (format!("RCLONE_{}", name.to_uppercase()), value)));
        mount.args([
            "mount",
            "--vfs-cache-mode",
            cached,
            "--vfs-cache-poll-interval=2s",
            "--file-perms=0777",
            "--cache-dir",
        ]);
        mount.arg(folder.join(CACHE)).args(is_read_only.then_some("--read-only"));
        // Docker's daemon is another user. The folder keeps everyone else out.
        mount.args((self.plan.is_for_container && may_allow_others()).then_some("--allow-other"));
        self.name_in(mount.arg("--")).arg(&point).stdout(Stdio::null()).stderr(log);
        let attendant = Attendant::start(Some(&mut mount)).doing("run rclone")?;
        attendant.note_in(&folder.join(ATTENDANT)).doing(&action)?;
        let device = |path: &Path| fs::metadata(path).map(|about| about.dev()).ok();
        require(attendant.wait_until(|| device(&point).is_some_and(|point| Some(point) != device(folder))), || {
            let problem = last_line(&fs::read(folder.join(LOG)).unwrap_or_default());
            format!("cannot {action}: {problem}; a mount needs a folder and /dev/fuse, and `mode: COPY` needs neither")
        })?;
        // A mount that takes no writes may have no cache.
        let cache_root = match cache::root(&folder.join(CACHE)) {
            Err(_) if is_read_only => return Ok(()),
            root => root.doing(&action)?.into(),
        };
        write_json(
            &folder.join(MOUNTED),
            &Mounted { remote: self.remote.clone(), cache_root, boot: machine::boot_id()? },
        )
    }

    /// Moves the files in `folder` to the bucket, and says whether all arrived.
    pub fn upload(&self, folder: &Path) -> Result<bool> {
        let mut upload = self.rclone();
        upload.args(["move", "--no-traverse", "--ignore-times", "--delete-empty-src-dirs", "--"]);
        self.with_progress(self.name_in(upload.arg(folder)))
    }

    /// What [`upload`](Self::upload) does, for a shell that has the user's credentials.
    pub fn upload_command(&self, folder: &Path) -> String {
        let variables = self.remote.defaults.iter().chain(&self.remote.overrides);
        let variables: String = variables.map(|(name, value)| format!("{name}={} ", shell_word(value))).collect();
        format!("{variables}rclone move {} {}", shell_word(folder.display()), shell_word(self.remote.target()))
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
