//! The state directory: where each file lives, the lock, and sockets at any path length.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::room::reserve;
use crate::model::error::{Doing, Error, Result, require};
use crate::model::ids::{JobId, JobRef, RequestId, WorkerName};

/// What fits in `sockaddr_un`.
const LONGEST_SOCKET_PATH: usize = 107;
const JOBS_PER_FOLDER: u64 = 1000;

/// What every user of a shared agent may see: its socket, and a link to its state directory.
const SHARED_FOLDER: &str = "/run/headlet";
const SHARED_HOME: &str = "/var/lib/headlet";
/// A link to the state directory. `/run` is empty after a reboot, and this says that a shared agent is on its way.
const SHARED_MARK: &str = "/var/lib/headlet-shared";
/// It has a name of its own, so that no agent which is not shared, of any version, runs those jobs as itself.
const SHARED_DATABASE: &str = "shared.db";
const PERSONAL_DATABASE: &str = "headlet.db";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Home {
    path: PathBuf,
    is_shared: bool,
}

/// The directory is locked because the file may be deleted. The file is locked because NFS cannot
/// lock a directory, and because the first release looks only there.
pub struct HomeLock {
    pub file: File,
    pub directory: File,
    /// A machine has one shared agent, whatever its state directory.
    machine: Option<File>,
}

impl HomeLock {
    /// Closing the files is not enough while a child that another thread is starting has copies of them.
    pub fn release(self) {
        for file in [self.directory, self.file].into_iter().chain(self.machine) {
            let _ = file.unlock();
        }
    }
}

impl Home {
    pub fn at(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        Self { is_shared: path.join(SHARED_DATABASE).exists(), path }
    }

    /// Where an agent that is to be shared keeps its state.
    pub fn for_sharing() -> Result<Self> {
        let home = Self::at(&env_path("HEADLET_HOME").unwrap_or_else(|| SHARED_HOME.into()));
        require(!home.path.join(PERSONAL_DATABASE).exists(), || {
            format!("{} holds a personal agent's state; give the shared one another HEADLET_HOME", home.path.display())
        })?;
        Ok(Self { is_shared: true, ..home })
    }

    /// The machine's shared agent if it has one, unless `HEADLET_HOME` names another.
    pub fn for_clients() -> Result<Self> {
        let folder = Path::new(SHARED_FOLDER);
        if env_path("HEADLET_HOME").is_some() {
            return Self::from_env();
        }
        if !folder.join("agent.sock").exists() {
            return fs::read_link(SHARED_MARK)
                .map_or_else(|_| Self::from_env(), |path| Ok(Self { path, is_shared: true }));
        }
        Ok(Self { path: fs::read_link(folder.join("home")).unwrap_or_else(|_| SHARED_HOME.into()), is_shared: true })
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    pub fn from_env() -> Result<Self> {
        let path = (env_path("HEADLET_HOME").or_else(|| Some(env_path("XDG_STATE_HOME")?.join("headlet"))))
            .or_else(|| Some(std::env::home_dir()?.join(".local/state/headlet")));
        path.map(|path| Self::at(&path)).ok_or_else(|| Error::invalid("there is no home directory; set HEADLET_HOME"))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the directory if need be, and keeps other users out of it.
    pub fn create(&self) -> Result<()> {
        let action = format!("use the state directory {} (HEADLET_HOME chooses another)", self.path.display());
        create_private(&self.path).doing(&action)?;
        let metadata = fs::metadata(&self.path).doing(&action)?;
        if metadata.uid() != nix::unistd::geteuid().as_raw() {
            return Err(format!("it belongs to the user with uid {}", metadata.uid())).doing(&action);
        }
        // Setting it every time would make a directory that its owner had closed writable again.
        if metadata.mode() & 0o077 != 0 {
            fs::set_permissions(&self.path, fs::Permissions::from_mode(metadata.mode() & 0o700)).doing(&action)?;
        }
        create_private(&self.workers()).doing(&action)
    }

    /// The agent's lock. The kernel lets go of it however its holder ends.
    pub fn lock(&self) -> Result<HomeLock> {
        let mut lock = self.open_lock()?;
        // When a command needs it to start the next agent, the disk may be full.
        let _ = self.open_private("start.lock");
        lock.machine = self.is_shared.then(lock_shared_folder).transpose()?;
        let taken = || Error::AlreadyRunning { home: self.path.display().to_string() };
        match lock.file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(taken()),
            Err(TryLockError::Error(error)) => Err(error).doing(format_args!("lock {}", self.path.display())),
            Ok(()) if matches!(lock.directory.try_lock(), Err(TryLockError::WouldBlock)) => Err(taken()),
            Ok(()) => Ok(lock),
        }
    }

    /// Whether the directory at this path is still the one that was locked.
    pub fn is_held_by(&self, lock: &HomeLock) -> bool {
        let both = fs::metadata(&self.path).ok().zip(lock.directory.metadata().ok());
        both.is_some_and(|(found, held)| (found.dev(), found.ino()) == (held.dev(), held.ino()))
    }

    /// The files of the lock, not yet locked.
    pub fn open_lock(&self) -> Result<HomeLock> {
        let directory = File::open(&self.path).doing(format_args!("open {}", self.path.display()))?;
        Ok(HomeLock { file: self.open_private("agent.lock")?, directory, machine: None })
    }

    /// Opens a file of this directory for appending.
    pub fn open_private(&self, name: &str) -> Result<File> {
        let path = self.path.join(name);
        reserve::drawn_on(self, || File::options().create(true).append(true).mode(0o600).open(&path))
            .doing(format_args!("write {}", path.display()))
    }

    pub fn socket(&self) -> PathBuf {
        if self.is_shared { Path::new(SHARED_FOLDER) } else { &self.path }.join("agent.sock")
    }

    /// Makes the agent's socket. Anyone may connect to a shared one.
    pub fn listen(&self) -> io::Result<UnixListener> {
        if !self.is_shared {
            return listen(&self.socket()).or_else(|error| match reserve::is_lack_of_room(&error) {
                true => UnixListener::bind_addr(&SocketAddr::from_abstract_name(self.name_without_file()?)?)
                    .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
                    .map_err(|_| error),
                false => Err(error),
            });
        }
        create_shared_folder()?;
        // Both are renamed into place, since a command that finds no socket starts a personal agent.
        let mut listener = None;
        let bind = |fresh: &Path| {
            listener = Some(listen(fresh)?);
            fs::set_permissions(fresh, fs::Permissions::from_mode(0o666))
        };
        replace(&Path::new(SHARED_FOLDER).join("home"), |fresh| std::os::unix::fs::symlink(&self.path, fresh))
            .and_then(|()| replace(&self.socket(), bind))
            .map_err(io::Error::other)?;
        listener.ok_or(io::ErrorKind::NotFound.into())
    }

    /// Keeps commands from starting personal agents after a reboot too, until [`stop_sharing`].
    pub fn mark_as_the_machines(&self) -> Result<()> {
        replace(Path::new(SHARED_MARK), |fresh| std::os::unix::fs::symlink(&self.path, fresh))
    }

    /// Connects to the agent.
    pub fn connect(&self) -> io::Result<UnixStream> {
        connect(&self.socket()).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound if !self.is_shared => self.connect_without_file().ok_or(error),
            _ => Err(error),
        })
    }

    /// Anyone may listen at that address, so this waits for nobody, and talks only to the directory's owner.
    fn connect_without_file(&self) -> Option<UnixStream> {
        let name = SocketAddrUnix::new_abstract_name(self.name_without_file().ok()?.as_bytes()).ok()?;
        let socket = unconnected().ok()?;
        rustix::net::connect(&socket, &name).ok()?;
        let listener = rustix::net::sockopt::socket_peercred(&socket).ok()?.uid.as_raw();
        (listener == self.path.metadata().ok()?.uid()).then(|| socket.into())
    }

    /// The abstract address at which the agent listens for as long as the disk has no room for its socket.
    fn name_without_file(&self) -> io::Result<String> {
        let directory = self.path.metadata()?;
        Ok(format!("headlet/{}/{}", directory.dev(), directory.ino()))
    }

    pub fn database(&self) -> PathBuf {
        self.path.join(if self.is_shared { SHARED_DATABASE } else { PERSONAL_DATABASE })
    }

    pub fn database_log(&self) -> PathBuf {
        self.database().with_extension("db-wal")
    }

    pub fn commits(&self) -> PathBuf {
        self.path.join("commits")
    }

    pub fn snapshots(&self) -> PathBuf {
        self.path.join("snapshots")
    }

    pub fn workers(&self) -> PathBuf {
        self.path.join("workers")
    }

    pub fn worker_record(&self, name: WorkerName) -> PathBuf {
        self.workers().join(name.to_string())
    }

    pub fn worker_socket(&self, name: WorkerName) -> PathBuf {
        self.worker_record(name).with_extension("sock")
    }

    /// Where a worker takes its task's input, while it has a task that reads any.
    pub fn input_socket(&self, name: WorkerName) -> PathBuf {
        self.workers().join(format!("{name}.in"))
    }

    pub fn remove_worker_files(&self, name: WorkerName) {
        let _ = fs::remove_file(self.worker_socket(name));
        let _ = fs::remove_file(self.input_socket(name));
        let _ = fs::remove_file(self.worker_record(name));
    }

    pub fn request_logs(&self) -> PathBuf {
        self.path.join("requests")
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

    pub fn logs(&self) -> PathBuf {
        self.path.join("logs")
    }

    pub fn member_logs(&self, id: JobId) -> PathBuf {
        self.logs().join(format!("{}/{id}", id.0 / JOBS_PER_FOLDER))
    }
}

/// Removes what leads commands to the shared agent.
pub fn stop_sharing() -> io::Result<()> {
    for path in [SHARED_MARK.into(), Path::new(SHARED_FOLDER).join("agent.sock")] {
        if path.symlink_metadata().is_ok() {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

fn create_shared_folder() -> io::Result<()> {
    fs::create_dir_all(SHARED_FOLDER)?;
    fs::set_permissions(SHARED_FOLDER, fs::Permissions::from_mode(0o755))
}

/// A file that only root can open, since any user could lock the folder itself.
fn lock_shared_folder() -> Result<File> {
    let open = |()| File::options().create(true).append(true).mode(0o600).open(Path::new(SHARED_FOLDER).join("lock"));
    let file = create_shared_folder().and_then(open).doing(format_args!("use {SHARED_FOLDER}"))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::AlreadyRunning { home: SHARED_FOLDER.into() }),
        locked => locked.map(|()| file).doing(format_args!("lock {SHARED_FOLDER}")),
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

/// It fails where [`connect`] would wait for a listener that is far behind, and gives a socket that never blocks.
pub fn connect_at_once(path: &Path) -> io::Result<UnixStream> {
    let socket = unconnected()?;
    by_short_path(path, |path| Ok(rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?))?;
    Ok(socket.into())
}

fn unconnected() -> io::Result<OwnedFd> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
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
