//! The first step: fetches and mounts each source, and settles how the task will see it at its destination.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::bucket::{Bucket, MOUNT_POINT};
use super::copies::JobsCopy;
use super::folders::name_after;
use super::plan::{Bind, MountPlan, PREPARED, Place, Source, write_json};
use super::remote::is_web_file;
use super::showing::{Means, Showing};
use super::trees::{self, Placing};
use super::{hosts, locks};
use crate::model::error::{Doing, Error, Result, require};
use crate::model::storage::StorageMode;
use crate::model::task_spec::Mount;
use crate::model::text::OsText;
use crate::process::attendant::Attendant;
use crate::store::home::create_private;

/// Names the attendant that holds the attempt's locks.
pub const HOLDER: &str = "holder";
pub const HOSTS: &str = "/etc/hosts";

pub fn folder_of(place: usize, plan: &MountPlan) -> PathBuf {
    plan.in_work(place.to_string())
}

struct Preparation<'a> {
    plan: &'a MountPlan,
    showing: Showing<'a>,
    binds: Vec<Bind>,
    ingredients: Vec<Ingredient>,
}

/// Files that the task gets a copy of.
struct Ingredient {
    source: PathBuf,
    destination: PathBuf,
    how: Placing,
    /// Where that copy is, unless it is part of one around it.
    folder: PathBuf,
}

pub fn run() -> Result<i32> {
    let plan = &MountPlan::read()?;
    create_work_folder(plan)?;
    // Each destination has a lock.
    crate::process::raise_open_files();
    let directory = std::env::current_dir().doing("find the job's directory")?;
    let showing = Showing { plan, means: Means::of(plan), directory, locks: Vec::new() };
    let mut preparation = Preparation { plan, showing, binds: Vec::new(), ingredients: Vec::new() };
    let mut mounts: Vec<&Mount> = plan.copies.iter().collect();
    // Inner ones first, so that each takes the files that go into it.
    let mut places: Vec<_> = plan.places.iter().enumerate().collect();
    places.sort_by_key(|(_, place)| std::cmp::Reverse(place.destination.as_path()));
    for (number, place) in places {
        preparation.provide(number, place, &mut mounts)?;
    }
    for mount in mounts {
        preparation.add_mount(mount)?;
    }
    let copies = preparation.make_copies()?;
    let Preparation { binds, mut showing, .. } = preparation;
    let mut prepared = showing.settle(binds, &copies)?;
    if !plan.hosts.is_empty() {
        let file = plan.in_work("hosts");
        fs::write(&file, hosts::file_with(&plan.hosts)).doing(format_args!("write {}", file.display()))?;
        prepared.binds.push(Bind { source: file.into(), destination: HOSTS.into(), read_only: false });
    }
    if !showing.locks.is_empty() {
        Attendant::start(None)
            .and_then(|holder| holder.note_in(&plan.in_work(HOLDER)))
            .doing("hold the job's storage")?;
    }
    write_json(&plan.in_work(PREPARED), &prepared).map(|()| 0)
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
    fn provide(&mut self, number: usize, place: &Place, copies: &mut Vec<&Mount>) -> Result<()> {
        let folder = &folder_of(number, self.plan);
        let source = match &place.source {
            Source::Folder { top, within, is_lasting } => self.open_folder(top.as_path(), within, *is_lasting)?,
            Source::Remote(url) => {
                let bucket = Bucket::reach(url, self.plan)?;
                if place.mode == StorageMode::Copy || is_web_file(url) {
                    fs::create_dir_all(folder).doing(format_args!("create {}", folder.display()))?;
                    bucket.copy_to(&folder.join("copy"))?;
                    self.add_storage(folder.join("copy"), Path::new(url), &place.destination, Placing::Moving);
                    return Ok(());
                }
                bucket.mount(number, place)?;
                folder.join(MOUNT_POINT)
            }
        };
        let inside =
            |copy: &Mount| Some(copy.destination.as_path().strip_prefix(place.destination.as_path()).ok()?.to_owned());
        for copy in copies.extract_if(.., |copy| inside(copy).is_some()) {
            self.seed(&copy.source, &source, &inside(copy).unwrap_or_default())?;
        }
        if place.mode == StorageMode::Copy {
            self.add_storage(source.clone(), &source, &place.destination, Placing::Adding);
        } else {
            let destination = self.in_full(&place.destination).into();
            self.binds.push(Bind { source: source.into(), destination, read_only: place.read_only });
        }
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
            let _ = locks::TIDYING.lock_by(|| lock.try_lock_shared());
            self.showing.locks.push(lock);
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
            trees::place(files.as_path(), &to, storage, Placing::Replacing)
                .doing(format_args!("copy files to {}", to.display()))?;
            mark.set_len(1).doing(&action)?;
        }
        Ok(())
    }

    fn in_full(&self, destination: &OsText) -> PathBuf {
        self.showing.directory.join(destination.as_path()).components().collect()
    }

    /// Ends the name of a copy. An array's elements each have their own, unless they would have to take turns for it.
    fn elements_mark(&self) -> String {
        let index = self.plan.element.filter(|_| !self.showing.means.may_be_links());
        index.map(|index| format!(".{index}")).unwrap_or_default()
    }

    /// Its copy is beside its source in the snapshot, where the job's other outputs are.
    fn add_mount(&mut self, mount: &Mount) -> Result<()> {
        let is_pools = self.plan.copies.iter().take(self.plan.pools_copies).any(|pools| pools == mount);
        let mark = if is_pools { String::new() } else { self.elements_mark() };
        let source = mount.source.as_path().to_owned();
        let mut folder = source.with_extension(format!("at-{}{mark}", digest(mount.destination.as_path())));
        let destination = self.in_full(&mount.destination);
        // A new version starts while the old one still has its link, so where their files are the same, they share it.
        if self.plan.is_standing && matches!(self.showing.means, Means::Links(_)) {
            let files = trees::fingerprint(&source).doing(format_args!("read {}", source.display()))?;
            folder = self.plan.root.as_path().join(format!("copy-{files:016x}{}{mark}", digest(&destination)));
        }
        self.ingredients.push(Ingredient { source, destination, how: Placing::Adding, folder });
        Ok(())
    }

    /// Its job may have no snapshot, so the copy is a lasting folder.
    fn add_storage(&mut self, source: PathBuf, origin: &Path, destination: &OsText, how: Placing) {
        let destination = self.in_full(destination);
        let name = format!("copy-{}{}", digest(origin), digest(&destination));
        let name =
            if self.plan.is_standing { name } else { format!("{}-{name}{}", self.plan.job, self.elements_mark()) };
        self.ingredients.push(Ingredient { source, destination, how, folder: self.plan.root.as_path().join(name) });
    }

    /// What is within another's destination goes into that one's copy, and beats its files.
    fn make_copies(&mut self) -> Result<Vec<JobsCopy>> {
        let mut ingredients = std::mem::take(&mut self.ingredients);
        ingredients.sort_by(|one, other| one.destination.cmp(&other.destination));
        let (mut copies, mut rest) = (Vec::new(), &ingredients[..]);
        while let Some(outer) = rest.first() {
            // Storage in between would hide it.
            let joins = |inner: &&Ingredient| {
                let is_between = |bind: &Bind| {
                    let storage = bind.destination.as_path();
                    inner.destination.starts_with(storage) && !outer.destination.starts_with(storage)
                };
                inner.destination.starts_with(&outer.destination) && !self.binds.iter().any(is_between)
            };
            let (parts, after) = rest.split_at(rest.iter().take_while(joins).count());
            let (mut copy, lock) = JobsCopy::open(&folder_for(parts), &outer.destination, copies.len())?;
            self.showing.locks.push(lock);
            for Ingredient { source, destination, how, .. } in parts.iter().rev() {
                let within = destination.strip_prefix(&outer.destination).unwrap_or(Path::new(""));
                copy.fill(source, within, *how, self.plan)?;
            }
            copies.push(copy);
            rest = after;
        }
        Ok(copies)
    }
}

/// Tasks share a copy only if all that goes into it is the same. The first part is the outermost.
fn folder_for(parts: &[Ingredient]) -> PathBuf {
    let names = parts.iter().filter_map(|part| part.folder.file_name());
    let mut folder = parts.first().map(|outer| outer.folder.clone()).unwrap_or_default();
    if parts.len() > 1 {
        folder.as_mut_os_string().push(format!("-{}", digest(&names.collect::<PathBuf>())));
    }
    folder
}

/// A path may hold a secret, so none of it goes into the name of what is kept.
fn digest(path: &Path) -> String {
    format!("{:08x}", crc32fast::hash(path.as_os_str().as_encoded_bytes()))
}
