//! The first step: fetches and mounts each source, and settles how the task will see it at its destination.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::bucket::{Bucket, MOUNT_POINT};
use super::claims::{self, Wanted};
use super::folders::name_after;
use super::plan::{Bind, MountPlan, PREPARED, Place, Prepared, Source, write_json};
use super::remote::is_web_file;
use super::{hosts, view};
use crate::model::error::{Doing, Error, Result, require};
use crate::model::launch::placing;
use crate::model::storage::StorageMode;
use crate::model::task_spec::Mount;
use crate::model::text::OsText;
use crate::process::attendant::Attendant;
use crate::snapshot::cannot_write;
use crate::store::home::create_private;

/// Names the attendant that holds the attempt's locks.
pub const HOLDER: &str = "holder";
pub const HOSTS: &str = "/etc/hosts";

pub fn folder_of(place: usize, plan: &MountPlan) -> PathBuf {
    plan.in_work(place.to_string())
}

struct Preparation<'a> {
    plan: &'a MountPlan,
    directory: PathBuf,
    binds: Vec<Bind>,
    locks: Vec<File>,
}

pub fn run() -> Result<i32> {
    let plan = &MountPlan::read()?;
    create_work_folder(plan)?;
    let directory = std::env::current_dir().doing("find the job's directory")?;
    let mut preparation = Preparation { plan, directory, binds: Vec::new(), locks: Vec::new() };
    let mut copies: Vec<&Mount> = plan.copies.iter().collect();
    // Inner ones first, so that each takes the files that go into it.
    let mut places: Vec<_> = plan.places.iter().enumerate().collect();
    places.sort_by_key(|(_, place)| std::cmp::Reverse(place.destination.as_path()));
    for (number, place) in places {
        preparation.provide(place, &folder_of(number, plan), &mut copies)?;
    }
    for (number, copy) in copies.into_iter().enumerate() {
        preparation.copy(copy, &folder_of(plan.places.len() + number, plan))?;
    }
    let Preparation { mut binds, mut locks, .. } = preparation;
    binds.sort_by(|one, other| one.destination.as_path().cmp(other.destination.as_path()));
    let uses_links = !plan.is_for_container && choose_links(plan, &binds, &mut locks)?;
    if !plan.hosts.is_empty() {
        let file = plan.in_work("hosts");
        fs::write(&file, hosts::file_with(&plan.hosts)).doing(format_args!("write {}", file.display()))?;
        binds.push(Bind { source: file.into(), destination: HOSTS.into(), read_only: false });
    }
    if !locks.is_empty() {
        Attendant::start(None)
            .and_then(|holder| holder.note_in(&plan.in_work(HOLDER)))
            .doing("hold the job's storage")?;
    }
    write_json(&plan.in_work(PREPARED), &Prepared { binds, uses_links }).map(|()| 0)
}

fn create_work_folder(plan: &MountPlan) -> Result<()> {
    let root = plan.root.as_path();
    create_private(root).map_err(|error| {
        Error::invalid(format_args!(
            "cannot create {}: {error}; choose another folder with the setting `storage`",
            plan.root
        ))
    })?;
    let is_own =
        fs::symlink_metadata(root).is_ok_and(|about| [nix::unistd::geteuid().as_raw(), 0].contains(&about.uid()));
    require(is_own || !plan.is_root_public, || {
        format!("{} is another user's; ask an admin to give it to you", plan.root)
    })?;
    create_private(plan.work.as_path()).doing(format_args!("create {}", plan.work))
}

impl Preparation<'_> {
    /// Takes from `copies` those that go into this place.
    fn provide(&mut self, place: &Place, folder: &Path, copies: &mut Vec<&Mount>) -> Result<()> {
        let source = match &place.source {
            Source::Folder { top, within, is_lasting } => self.open_folder(top.as_path(), within, *is_lasting)?,
            Source::Remote(url) => {
                let bucket = Bucket::reach(url, self.plan)?;
                if place.mode == StorageMode::Copy || is_web_file(url) {
                    return self.fetch(&place.destination, folder, |to| bucket.copy_to(to));
                }
                bucket.mount(place, folder)?;
                folder.join(MOUNT_POINT)
            }
        };
        let inside =
            |copy: &Mount| Some(copy.destination.as_path().strip_prefix(place.destination.as_path()).ok()?.to_owned());
        for copy in copies.extract_if(.., |copy| inside(copy).is_some()) {
            self.seed(&copy.source, &source, &inside(copy).unwrap_or_default())?;
        }
        if place.mode == StorageMode::Copy {
            return self.fetch(&place.destination, folder, |to| place_copy(&source, to));
        }
        self.bind(&source, &place.destination, place.read_only);
        Ok(())
    }

    fn open_folder(&mut self, top: &Path, within: &str, is_lasting: bool) -> Result<PathBuf> {
        let path: PathBuf = top.join(within).components().collect();
        let action = format!("open {}", path.display());
        require(is_lasting || top.exists(), || {
            format!(
                "{}, which the setting `buckets` names, is not there; create it, or correct the setting",
                top.display()
            )
        })?;
        if !path.exists() {
            fs::create_dir_all(&path).doing(&action)?;
        }
        if is_lasting {
            let lock = File::open(top).doing(&action)?;
            // It only keeps `storage delete` away, and not every file system has locks.
            let _ = lock.lock_shared();
            self.locks.push(lock);
        }
        Ok(path)
    }

    /// Once for each job, so that a retry keeps what the last attempt made of those files.
    fn seed(&self, files: &OsText, storage: &Path, within: &Path) -> Result<()> {
        let is_whole_storage = within.as_os_str().is_empty();
        let to: PathBuf = match files.as_path().is_dir() || !is_whole_storage {
            true => storage.join(within).components().collect(),
            false => return Err(Error::invalid("a storage's `source` is a folder; for single files, write a list")),
        };
        let mark = files.as_path().with_extension(format!("{}-{}", self.plan.job, name_after(&to)));
        let action = format!("write {}", mark.display());
        let mark = File::options().append(true).create(true).open(&mark).doing(&action)?;
        let _ = mark.lock();
        if mark.metadata().doing(&action)?.len() == 0 {
            place_copy(files.as_path(), &to)?;
            mark.set_len(1).doing(&action)?;
        }
        Ok(())
    }

    /// Whether the task would not see what is written at this path of the machine.
    fn is_hidden(&self, destination: &Path) -> bool {
        let is_over_it = |place: &Place| {
            place.mode != StorageMode::Copy
                && place.destination.as_path() != destination
                && destination.starts_with(place.destination.as_path())
        };
        (self.plan.is_for_container && destination.is_absolute()) || self.plan.places.iter().any(is_over_it)
    }

    /// Has `write` put a copy at the destination itself, or else in `folder`.
    fn fetch(&mut self, to: &OsText, folder: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let destination = self.directory.join(to.as_path());
        if !self.is_hidden(to.as_path()) && !cannot_write(&destination) {
            return write(&destination);
        }
        fs::create_dir_all(folder).doing(format_args!("create {}", folder.display()))?;
        write(&folder.join("copy"))?;
        self.bind(&folder.join("copy"), to, false);
        Ok(())
    }

    fn copy(&mut self, Mount { source, destination }: &Mount, folder: &Path) -> Result<()> {
        let full = self.directory.join(destination.as_path());
        // What exists is merged into, though its top may be closed.
        if !self.is_hidden(destination.as_path()) && full.exists() {
            return place_copy(source.as_path(), &full);
        }
        self.fetch(destination, folder, |to| place_copy(source.as_path(), to))
    }

    fn bind(&mut self, source: &Path, destination: &OsText, read_only: bool) {
        let destination: PathBuf = self.directory.join(destination.as_path()).components().collect();
        self.binds.push(Bind { source: source.into(), destination: destination.into(), read_only });
    }
}

fn place_copy(source: &Path, destination: &Path) -> Result<()> {
    let argv = placing(&Mount::new(source, destination));
    let mut copy = std::process::Command::new("/bin/sh");
    copy.args(argv.iter().skip(1).map(OsText::as_os_str)).env("PATH", crate::process::program::DEFAULT_PATH);
    require(copy.status().doing("run sh")?.success(), || format!("cannot copy files to {}", destination.display()))
}

/// Says whether links take the place of a view, and makes them if so.
fn choose_links(plan: &MountPlan, binds: &[Bind], locks: &mut Vec<File>) -> Result<bool> {
    if binds.is_empty() && plan.hosts.is_empty() {
        return Ok(false);
    }
    if let Err(why) = view::is_possible() {
        locks.extend(claims::take_all(plan, binds, Wanted::Link).map_err(|error| {
            Error::invalid(format_args!(
                "cannot put storage at {error}. This machine gives a job no mounts of its own ({why}), so the path \
                 must be free, and one that you may create; choose one in your home, or allow user namespaces"
            ))
        })?);
        if !plan.hosts.is_empty() {
            eprintln!("headlet: this machine gives a job no /etc/hosts of its own ({why}), so names end in .localhost");
        }
        return Ok(true);
    }
    if let Some(program) = plan.needs_machines_users.as_ref().filter(|_| !nix::unistd::geteuid().is_root()) {
        match claims::take_all(plan, binds, Wanted::LinkAtOnce) {
            Ok(taken) => {
                locks.extend(taken);
                return Ok(true);
            }
            Err(error) => eprintln!(
                "headlet: {program} may not work in this job, which needs mounts of its own for {error}; \
                 to have both, choose a path in your home"
            ),
        }
    }
    locks.extend(claims::take_all(plan, binds, Wanted::MountPoint).doing("claim a mount point")?);
    Ok(false)
}
