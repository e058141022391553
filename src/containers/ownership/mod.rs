//! Giving the user the files that their container made. Docker's root is the machine's, and under either engine a
//! program such as `tar` gives files to other users. Only the engine has the right to change those.

mod claim;

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use nix::unistd::geteuid;

use self::claim::{Claim, Facts, Writer};
use super::ContainerEngine;
use super::arguments::{self, CONTROL, Groups};
use super::engine::{Engine, NOTED};
use crate::model::text::counted;

const SCRIPT: &str = "give-back.sh";
/// Where a container that changes owners has this machine's folders.
const HOST: &str = "/.headlet-host";
/// For one call of the engine, if no cancel is in a hurry.
const SECONDS: u64 = 600;
/// So many of the longest paths fit in a command's arguments.
const PATHS_TO_A_LINE: usize = 256;
/// NFS, Lustre, GPFS, BeeGFS, Ceph and SMB, as `statfs` names them.
const REMOTE_FILE_SYSTEMS: [u32; 6] = [0x6969, 0x0bd0_0bd0, 0x4750_4653, 0x1983_0326, 0x00c3_6400, 0xfe53_4d42];

struct Found {
    path: PathBuf,
    gid: u32,
    claim: Claim,
}

/// A folder that is yet to be read.
struct Folder {
    path: PathBuf,
    claim: Claim,
    device: u64,
}

struct Search<'a> {
    engine: &'a Engine,
    writer: Writer,
    since: SystemTime,
    deadline: Option<Instant>,
    /// Mounts may be within each other.
    seen: HashSet<(u64, u64)>,
    found: Vec<Found>,
    /// The job's folders that the user can read only once they are the user's.
    closed: Vec<Folder>,
}

/// For a container that has ended.
pub fn give_back(engine: &Engine, limit: Option<Duration>) -> io::Result<()> {
    let since = fs::metadata(engine.mounts.in_work(NOTED)).and_then(|about| about.modified());
    let Some(since) = since.ok().filter(|_| !geteuid().is_root() && engine.control.has_started()) else {
        return Ok(());
    };
    let traits = &engine.noted.traits;
    let subordinate_uids = (engine.kind == ContainerEngine::Podman).then(|| traits.subordinate_uids.clone());
    let writer = Writer { uid: geteuid().as_raw(), gid: Groups::of_user().own, subordinate_uids };
    let deadline = limit.map(|limit| Instant::now() + limit);
    Search { engine, writer, since, deadline, seen: HashSet::new(), found: Vec::new(), closed: Vec::new() }.run()
}

impl Search<'_> {
    fn run(&mut self) -> io::Result<()> {
        let tops = self.engine.noted.writable.iter().map(|top| top.as_path());
        // A search is slow there, and a server lets a rootless engine make only the user's files.
        let tops = tops.filter(|top| !(self.engine.noted.traits.is_rootless && is_remote(top)));
        let start =
            |top: &Path| Some(Folder { path: top.into(), claim: Claim::None, device: top.metadata().ok()?.dev() });
        let mut folders: Vec<Folder> = tops.filter_map(start).collect();
        while !folders.is_empty() {
            // What has been found is worth half of the time.
            let until = self.deadline.map(|end| end - end.saturating_duration_since(Instant::now()) / 2);
            while let Some(folder) = folders.pop_if(|_| until.is_none_or(|until| Instant::now() < until)) {
                self.read(folder, &mut folders);
            }
            self.give()?;
            if !folders.is_empty() {
                return Err(io::Error::other("there was no time to look for them all"));
            }
            folders = std::mem::take(&mut self.closed);
            folders.retain(|folder| fs::read_dir(&folder.path).is_ok());
        }
        Ok(())
    }

    fn facts(&self, about: &Metadata) -> Facts {
        let is_backdated = about.modified().is_ok_and(|time| time < self.since);
        // Some file systems keep no time of birth.
        let is_new = about.created().map_or(!is_backdated && about.gid() == self.writer.gid, |born| born >= self.since);
        Facts { uid: about.uid(), gid: about.gid(), mode: about.mode(), is_new, is_backdated }
    }

    /// Only a folder that has changed can have new files, so a data set costs its folders and not its files.
    fn read(&mut self, folder: Folder, folders: &mut Vec<Folder>) {
        let Ok(about) = fs::metadata(&folder.path) else { return };
        let changed = SystemTime::UNIX_EPOCH + Duration::new(about.ctime().unsigned_abs(), about.ctime_nsec() as u32);
        let has_changed = changed >= self.since;
        let has_no_folders = about.nlink() == 2;
        // Such as /proc, or a mounted bucket.
        let is_unlike_a_disk = about.dev() != folder.device && about.created().is_err();
        if (!has_changed && has_no_folders) || is_unlike_a_disk || self.holds_images(&folder.path) {
            return;
        }
        let entries = match fs::read_dir(&folder.path) {
            Ok(entries) if self.seen.insert((about.dev(), about.ino())) => entries,
            Err(error) if error.kind() == ErrorKind::PermissionDenied && folder.claim != Claim::None => {
                return self.closed.push(folder);
            }
            _ => return,
        };
        let is_in_storage = folder.path.starts_with(self.engine.mounts.root.as_path());
        for entry in entries.flatten() {
            let Ok(kind) = entry.file_type() else { continue };
            let is_device = kind.is_block_device() || kind.is_char_device();
            let mut claim = Claim::None;
            if let Some(file) = (has_changed && !is_device).then(|| entry.metadata().ok()).flatten() {
                claim = self.writer.claim(self.facts(&file), self.facts(&about), folder.claim, is_in_storage);
                self.found.extend((claim != Claim::None).then(|| Found { path: entry.path(), gid: file.gid(), claim }));
            }
            folders.extend(kind.is_dir().then(|| Folder { path: entry.path(), claim, device: about.dev() }));
        }
    }

    /// A job's directory may be the home. The owners of an image's files are part of the image.
    fn holds_images(&self, folder: &Path) -> bool {
        self.engine.noted.traits.store.as_deref() == Some(folder)
            || [".local/share/containers", ".local/share/docker"].iter().any(|store| folder.ends_with(store))
    }

    fn seconds(&self) -> u64 {
        self.deadline.map_or(SECONDS, |end| end.saturating_duration_since(Instant::now()).as_secs().max(1))
    }

    fn give(&mut self) -> io::Result<()> {
        let mut found = std::mem::take(&mut self.found);
        if found.iter().any(|file| file.claim == Claim::Likely) {
            let (others, all) = (self.folders_of_other_containers()?, found.len());
            found.retain(|file| file.claim == Claim::Sure || !others.iter().any(|other| file.path.starts_with(other)));
            if found.len() < all {
                let left = counted(all - found.len(), "new file");
                eprintln!("headlet: left {left} to other owners, since another container has the same folder");
            }
        }
        if found.is_empty() {
            return Ok(());
        }
        let Engine { control, kind, noted, .. } = self.engine;
        // The container could have put a link there.
        let _ = fs::remove_file(control.file(SCRIPT));
        fs::write(control.file(SCRIPT), self.script(&found))?;
        let mut command;
        if *kind == ContainerEngine::Podman {
            command = self.engine.command(["unshare", "sh"]);
            command.arg(control.file(SCRIPT)).arg("/");
        } else {
            command = self.engine.command(["run", "--rm", "--pull=never", "--network=none", "--log-driver=none"]);
            command.args(["--user=0:0", "--entrypoint=sh", "--no-healthcheck", "--security-opt=label=disable"]);
            command.arg("--env=NVIDIA_VISIBLE_DEVICES=void");
            command.arg(arguments::bind(&control.0, Path::new(CONTROL), true));
            for folder in noted.writable.iter().map(|folder| folder.as_path()).filter(|folder| folder.exists()) {
                let inside = OsString::from_iter([HOST.as_ref(), folder.as_os_str()]);
                command.arg(arguments::bind(folder, inside.as_ref(), false));
            }
            command.args([&noted.image, &format!("{CONTROL}/{SCRIPT}"), HOST]);
        }
        let done = self.engine.ask(self.seconds(), &mut command);
        // It also fails for a file that has gone meanwhile.
        let is_left = |file: &Found| fs::symlink_metadata(&file.path).is_ok_and(|about| about.uid() != self.writer.uid);
        done.map(drop).or_else(|error| if found.iter().any(is_left) { Err(error) } else { Ok(()) })
    }

    /// A database or another job may be making files there, which must keep their owners.
    fn folders_of_other_containers(&self) -> io::Result<Vec<PathBuf>> {
        let ids = self.engine.ask(self.seconds(), &mut self.engine.command(["ps", "--quiet"]))?;
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let format = r#"--format={{range .Mounts}}{{if .RW}}{{.Source}}{{"\n"}}{{end}}{{end}}"#;
        let mut inspect = self.engine.command(["container", "inspect", format]);
        // It fails if one has ended since, and still describes the rest.
        let output = self.engine.patience(self.seconds()).output(inspect.args(ids.split_whitespace()))?;
        let sources = String::from_utf8_lossy(&output.stdout);
        Ok(sources.lines().filter_map(|source| fs::canonicalize(source).ok()).collect())
    }

    /// It takes the folder where this machine's paths begin. A file keeps its group if that is one of the user's.
    fn script(&self, found: &[Found]) -> Vec<u8> {
        let groups = Groups::of_user();
        let (uid, gid) = if self.engine.noted.traits.is_rootless { (0, 0) } else { (self.writer.uid, groups.own) };
        let (kept, changed): (Vec<_>, Vec<_>) = found.iter().partition(|file| groups.others.contains(&file.gid));
        let mut script = b"cd \"$1\" || exit\n".to_vec();
        for (owner, files) in [(uid.to_string(), kept), (format!("{uid}:{gid}"), changed)] {
            for line in files.chunks(PATHS_TO_A_LINE) {
                script.extend(format!("chown -h {owner}").bytes());
                for file in line {
                    script.extend([b" .", &arguments::quoted(file.path.as_os_str().as_bytes())[..]].concat());
                }
                script.extend(b" || failed=1\n");
            }
        }
        [script, b"exit ${failed:-0}\n".to_vec()].concat()
    }
}

fn is_remote(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|found| REMOTE_FILE_SYSTEMS.contains(&(found.f_type as u32)))
}
