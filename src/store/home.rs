//! The state directory: where each file lives, the lock, and sockets at any path length.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use crate::model::error::{Doing, Error, Result};
use crate::model::ids::{JobId, JobRef, RequestId, WorkerName};

/// What fits in `sockaddr_un`.
const LONGEST_SOCKET_PATH: usize = 107;
const JOBS_PER_FOLDER: u64 = 1000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Home(PathBuf);

/// The directory is locked because the file may be deleted. The file is locked because NFS cannot
/// lock a directory, and because the first release looks only there.
pub struct HomeLock {
    pub file: File,
    pub directory: File,
}

impl Home {
    pub fn at(path: &Path) -> Self {
        Self(std::path::absolute(path).unwrap_or_else(|_| path.into()))
    }

    pub fn from_env() -> Result<Self> {
        let path = (env_path("HEADLET_HOME").or_else(|| Some(env_path("XDG_STATE_HOME")?.join("headlet"))))
            .or_else(|| Some(std::env::home_dir()?.join(".local/state/headlet")));
        path.map(|path| Self::at(&path)).ok_or_else(|| Error::invalid("there is no home directory; set HEADLET_HOME"))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes the directory if need be, and keeps other users out of it.
    pub fn create(&self) -> Result<()> {
        let action = format!("use the state directory {} (HEADLET_HOME chooses another)", self.0.display());
        create_private(&self.0).doing(&action)?;
        let metadata = fs::metadata(&self.0).doing(&action)?;
        if metadata.uid() != nix::unistd::geteuid().as_raw() {
            return Err(format!("it belongs to the user with uid {}", metadata.uid())).doing(&action);
        }
        // Setting it every time would make a directory that its owner had closed writable again.
        if metadata.mode() & 0o077 != 0 {
            fs::set_permissions(&self.0, fs::Permissions::from_mode(metadata.mode() & 0o700)).doing(&action)?;
        }
        create_private(&self.workers()).doing(&action)
    }

    /// The agent's lock. The kernel lets go of it however its holder ends.
    pub fn lock(&self) -> Result<HomeLock> {
        let lock = self.open_lock()?;
        let taken = || Error::AlreadyRunning { home: self.0.display().to_string() };
        match lock.file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(taken()),
            Err(TryLockError::Error(error)) => Err(error).doing(format_args!("lock {}", self.0.display())),
            Ok(()) if matches!(lock.directory.try_lock(), Err(TryLockError::WouldBlock)) => Err(taken()),
            Ok(()) => Ok(lock),
        }
    }

    /// Whether the directory at this path is still the one that was locked.
    pub fn is_held_by(&self, lock: &HomeLock) -> bool {
        let both = fs::metadata(&self.0).ok().zip(lock.directory.metadata().ok());
        both.is_some_and(|(found, held)| (found.dev(), found.ino()) == (held.dev(), held.ino()))
    }

    /// The files of the lock, not yet locked.
    pub fn open_lock(&self) -> Result<HomeLock> {
        let directory = File::open(&self.0).doing(format_args!("open {}", self.0.display()))?;
        Ok(HomeLock { file: self.open_private("agent.lock")?, directory })
    }

    /// Opens a file of this directory for appending.
    pub fn open_private(&self, name: &str) -> Result<File> {
        let path = self.0.join(name);
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .doing(format_args!("write {}", path.display()))
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("agent.sock")
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("headlet.db")
    }

    pub fn snapshots(&self) -> PathBuf {
        self.0.join("snapshots")
    }

    pub fn workers(&self) -> PathBuf {
        self.0.join("workers")
    }

    pub fn worker_record(&self, name: WorkerName) -> PathBuf {
        self.workers().join(name.to_string())
    }

    pub fn worker_socket(&self, name: WorkerName) -> PathBuf {
        self.worker_record(name).with_extension("sock")
    }

    pub fn remove_worker_files(&self, name: WorkerName) {
        let _ = fs::remove_file(self.worker_socket(name));
        let _ = fs::remove_file(self.worker_record(name));
    }

    pub fn request_logs(&self) -> PathBuf {
        self.0.join("requests")
    }

    pub fn request_log(&self, id: RequestId) -> PathBuf {
        self.request_logs().join(format!("{id}.log"))
    }

    pub fn job_log(&self, job: JobRef) -> PathBuf {
        match job.member {
            Some(member) => self.member_logs(job.id).join(format!("{member}.log")),
            None => self.member_logs(job.id).with_extension("log"),
        }
    }

    pub fn member_logs(&self, id: JobId) -> PathBuf {
        self.0.join(format!("logs/{}/{id}", id.0 / JOBS_PER_FOLDER))
    }
}

pub fn env_path(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub fn create_private(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// Has `create` make a file beside `path`, and renames it, so that no reader ever finds half of one.
pub fn replace(path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let fresh = path.with_extension(format!("new{}", std::process::id()));
    let replaced = create(&fresh).and_then(|()| fs::rename(&fresh, path));
    replaced.inspect_err(|_| _ = fs::remove_file(&fresh)).doing(format_args!("write {}", path.display()))
}

/// Replaces a file with one that only this user can read, and that is whole after a power cut.
pub fn write_private(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, |fresh| {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(fresh)?;
        file.write_all(bytes).and_then(|()| file.sync_data())
    })
}

/// Only the agent's own user and root may talk to it or to its workers.
pub fn may_connect(uid: u32) -> bool {
    uid == 0 || uid == nix::unistd::geteuid().as_raw()
}

/// Listens at `path`, replacing whatever was there. The listener does not block.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener = by_short_path(path, |path| UnixListener::bind(path))?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub fn connect(path: &Path) -> io::Result<UnixStream> {
    by_short_path(path, |path| UnixStream::connect(path))
}

/// A path too long for a socket address is reached through a descriptor of its directory.
fn by_short_path<T>(path: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(directory), Some(name)) if path.as_os_str().len() > LONGEST_SOCKET_PATH => {
            let directory = File::open(directory)?;
            open(&Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name))
        }
        _ => open(path),
    }
}

pub fn is_on_nfs(path: &Path) -> bool {
    nix::sys::statfs::statfs(path).is_ok_and(|found| found.filesystem_type() == nix::sys::statfs::NFS_SUPER_MAGIC)
}
