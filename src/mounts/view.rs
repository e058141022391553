//! A step's own view of the files: a mount namespace in which each source is at its destination.
//!
//! No other process sees these mounts, and they end with the last process that does. A user who is not root gets
//! them through a user namespace, in which no program can gain a right.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::wait::{WaitStatus, waitpid};

use super::claims::is_in_place;
use super::hosts::GROUP_VARIABLE;
use super::plan::{Bind, MountPlan, Prepared, tasks_environment};
use super::points::{is_closed, is_missing, make_one};
use super::showing::outermost;
use crate::model::error::{Doing, Error, Result};
use crate::process::sys::SingleThreaded;

const NONE: Option<&str> = None;

/// Becomes the task's own step.
pub fn run(argv: Vec<OsString>) -> Result<i32> {
    let plan = MountPlan::read()?;
    let mut env = tasks_environment();
    // A clean-up runs even if the mounts were never made.
    let Prepared { mut binds, uses_links } = plan.prepared().unwrap_or_default();
    binds.retain(|bind| !uses_links && (bind.read_only || !is_in_place(bind)));
    if !binds.is_empty() {
        let directory = std::env::current_dir().doing("find the job's directory")?;
        leave_machines_view().doing("give the job mounts of its own")?;
        let limit = getrlimit(Resource::RLIMIT_NOFILE).doing("read the limit on open files")?;
        crate::process::raise_open_files();
        mount_all(&binds, &plan.in_work("view"))?;
        setrlimit(Resource::RLIMIT_NOFILE, limit.0, limit.1).doing("restore the limit on open files")?;
        std::env::set_current_dir(&directory).map_err(|error| {
            let directory = directory.display();
            Error::invalid(format_args!("a mount hides the job's directory, {directory} ({error}); mount it elsewhere"))
        })?;
    }
    // curl, and systemd's resolver for every program, take any such name for this machine.
    if let Some(group) = env.get(GROUP_VARIABLE).filter(|_| uses_links && !plan.hosts.is_empty()) {
        env.set(GROUP_VARIABLE, format!("{}.localhost", group.display()));
    }
    let (program, arguments) = argv.split_first().ok_or_else(|| Error::invalid("the step has no program"))?;
    let error = Command::new(program).args(arguments).env_clear().envs(env.iter()).exec();
    eprintln!("headlet: cannot run {program:?}: {error}");
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

/// Tries it in a child, since there is no way back.
pub fn is_possible() -> io::Result<()> {
    let attempt = || leave_machines_view().map_or_else(|error| error.raw_os_error().unwrap_or(libc::EPERM), |()| 0);
    let child = SingleThreaded::check()?.fork(attempt)?;
    match waitpid(nix::unistd::Pid::from_raw(child), None)? {
        WaitStatus::Exited(_, 0) => Ok(()),
        WaitStatus::Exited(_, code) => Err(io::Error::from_raw_os_error(code)),
        _ => Err(ErrorKind::PermissionDenied.into()),
    }
}

fn leave_machines_view() -> io::Result<()> {
    let (uid, gid) = (nix::unistd::geteuid(), nix::unistd::getegid());
    if unshare(CloneFlags::CLONE_NEWNS).is_err() {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    // The machine's later mounts still arrive here, and none of these goes back.
    Ok(mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?)
}

/// `spare` is a path at which a stand-in for a folder can be put together.
fn mount_all(binds: &[Bind], spare: &Path) -> Result<()> {
    let failed = |bind: &Bind| format!("mount at {}", bind.destination);
    let mut stand_ins = Vec::new();
    for bind in outermost(binds) {
        make_mount_point_anywhere(bind, spare, &mut stand_ins).doing(failed(bind))?;
    }
    // What a job writes beside its mounts must fail as it would have, and not vanish with the view.
    for folder in &stand_ins {
        make_read_only(folder).doing(format_args!("protect {}", folder.display()))?;
    }
    // They are opened first, since a mount may hide the source of another.
    let sources = binds.iter().map(|bind| open_path(bind.source.as_path()).doing(format_args!("open {}", bind.source)));
    for (bind, source) in binds.iter().zip(sources.collect::<Result<Vec<_>>>()?) {
        let (source, destination) = (path_of(&source), bind.destination.as_path());
        make_mount_point(destination, source.is_dir())
            .and_then(|()| cover(destination, &source))
            .and_then(|()| if bind.read_only { make_read_only(destination) } else { Ok(()) })
            .doing(failed(bind))?;
    }
    Ok(())
}

fn make_mount_point_anywhere(bind: &Bind, spare: &Path, stand_ins: &mut Vec<PathBuf>) -> io::Result<()> {
    let (path, is_folder) = (bind.destination.as_path(), bind.source.as_path().is_dir());
    match make_mount_point(path, is_folder) {
        Err(error) if is_closed(&error) => {
            let closed = path.ancestors().find_map(|above| above.canonicalize().ok()).ok_or(error)?;
            put_stand_in_over(&closed, spare)?;
            stand_ins.push(closed);
            make_mount_point(path, is_folder)
        }
        made => made,
    }
}

/// Those on the machine itself have been [made](super::points). This is for those within a mount or a stand-in.
fn make_mount_point(path: &Path, is_folder: bool) -> io::Result<()> {
    if is_missing(path) { make_one(path, is_folder) } else { Ok(()) }
}

/// A file goes over a link itself, so that the job still sees the file that the link led to.
fn cover(destination: &Path, source: &Path) -> io::Result<()> {
    if source.is_dir() || !destination.is_symlink() {
        return bind_mount(source, destination);
    }
    let link = File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(destination)?;
    bind_mount(source, &path_of(&link)).or_else(|_| bind_mount(source, destination))
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Covers a folder that this user may not write with one that they may, and that shows all the same entries.
fn put_stand_in_over(folder: &Path, spare: &Path) -> io::Result<()> {
    fs::create_dir_all(spare)?;
    mount(Some("tmpfs"), spare, Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some("mode=755"))?;
    // Or else the entry that leads to it would take in a copy of it.
    mount(NONE, spare, NONE, MsFlags::MS_UNBINDABLE, NONE)?;
    // One that cannot even be entered, such as /root, has nothing to show.
    let entries = nix::unistd::access(folder, nix::unistd::AccessFlags::X_OK).ok().map(|()| fs::read_dir(folder));
    for entry in entries.transpose()?.into_iter().flatten() {
        let entry = entry?;
        let (copy, kind) = (spare.join(entry.file_name()), entry.file_type()?);
        if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, copy)?;
        } else {
            make_mount_point(&copy, kind.is_dir())?;
            // Another user's FUSE mount, say, was closed to this one anyway.
            let _ = bind_mount(&entry.path(), &copy);
        }
    }
    mount(NONE, spare, NONE, MsFlags::MS_PRIVATE, NONE)?;
    if folder != Path::new("/") {
        return Ok(mount(Some(spare), folder, NONE, MsFlags::MS_MOVE, NONE)?);
    }
    // A mount over the root is not seen. This stacks the old root on the new one, and takes it off.
    std::env::set_current_dir(spare)?;
    nix::unistd::pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    std::env::set_current_dir("/")
}

fn open_path(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH).open(path)
}

fn bind_mount(source: &Path, destination: &Path) -> io::Result<()> {
    Ok(mount(Some(source), destination, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?)
}

/// In a user namespace, a mount's other restrictions cannot be dropped, so they are named again.
fn make_read_only(point: &Path) -> io::Result<()> {
    let had = nix::sys::statvfs::statvfs(point)?.flags().bits();
    let kept = MsFlags::from_bits_truncate(had) & (MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC);
    Ok(mount(NONE, point, NONE, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY | kept, NONE)?)
}
