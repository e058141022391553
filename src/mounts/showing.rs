//! Settles how a task will see each source at its destination: in a view of its own, or else through links.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::claims::{self, Wanted};
use super::copies::JobsCopy;
use super::plan::{Bind, MountPlan, Prepared};
use super::points::MountPoints;
use super::{merging, trees, view};
use crate::model::error::{Doing, Error, Result};

pub enum Means<'a> {
    Container,
    View,
    /// This program of the task's does not work in a user namespace.
    LinksIfFree(&'a str),
    /// The machine gives no view, for this reason.
    Links(io::Error),
}

impl<'a> Means<'a> {
    pub fn of(plan: &'a MountPlan) -> Self {
        if plan.is_for_container {
            return Self::Container;
        }
        let unfit = plan.needs_machines_users.as_deref().filter(|_| !nix::unistd::geteuid().is_root());
        view::is_possible().map_or_else(Self::Links, |()| unfit.map_or(Self::View, Self::LinksIfFree))
    }

    pub fn may_be_links(&self) -> bool {
        matches!(self, Self::Links(_) | Self::LinksIfFree(_))
    }
}

pub struct Showing<'a> {
    pub plan: &'a MountPlan,
    pub means: Means<'a>,
    /// The job's.
    pub directory: PathBuf,
    /// To be held while the task runs.
    pub locks: Vec<File>,
}

impl Showing<'_> {
    /// `binds` are those of storage, which hides whatever is at its path.
    pub fn settle(&mut self, mut binds: Vec<Bind>, copies: &[JobsCopy]) -> Result<Prepared> {
        let destinations =
            binds.iter().map(|bind| &bind.destination).chain(copies.iter().map(|copy| &copy.destination));
        for destination in destinations.filter(|path| self.is_machines(path.as_path())) {
            claims::wait_for_links_above(self.plan, destination.as_path())
                .doing(format_args!("claim {destination}"))?;
        }
        let of_copies = self.binds_for(copies, &binds)?;
        let is_hidden = |copy: &Bind| binds.iter().any(|storage| storage.destination == copy.destination);
        let of_copies: Vec<Bind> = of_copies.into_iter().filter(|bind| !is_hidden(bind)).collect();
        binds.extend(of_copies);
        binds.sort_by(|one, other| one.destination.as_path().cmp(other.destination.as_path()));
        let uses_links = self.link(&binds)?;
        if !uses_links {
            let on_machine: Vec<Bind> =
                binds.iter().filter(|bind| self.is_machines(bind.destination.as_path())).cloned().collect();
            self.locks
                .extend(claims::take_all(self.plan, &on_machine, Wanted::MountPoint).doing("claim a mount point")?);
            self.make_points(
                outermost(&on_machine).map(|bind| (bind.destination.as_path(), bind.source.as_path().is_dir())),
            )?;
        }
        Ok(Prepared { binds, uses_links })
    }

    /// Of the machine's paths, a container has only the job's directory.
    fn is_machines(&self, path: &Path) -> bool {
        !matches!(self.means, Means::Container) || path.starts_with(&self.directory)
    }

    fn binds_for(&mut self, copies: &[JobsCopy], storage: &[Bind]) -> Result<Vec<Bind>> {
        let (mut binds, mut merged) = (Vec::new(), Vec::new());
        // What never ends would never give up its turn, nor would a task that needs another of its group to run.
        let takes_turns = !self.plan.is_standing && !self.plan.is_in_group;
        let points = MountPoints::lock(self.plan).doing("list the mount points")?;
        for copy in copies {
            let (source, destination) = (copy.path.as_path(), copy.destination.as_path());
            let is_in_storage = storage.iter().any(|outer| destination.starts_with(outer.destination.as_path()));
            if is_in_storage || !self.is_machines(destination) {
                binds.push(Bind { source: source.into(), destination: destination.into(), read_only: false });
                continue;
            }
            let parts = merging::binds_for(source, destination, &self.directory, &points, self.plan)?;
            if parts.first().is_some_and(|part| part.destination.as_path() != destination) && takes_turns {
                merged.push((destination.to_owned(), copy.outline()));
            }
            binds.extend(parts);
        }
        drop(points);
        merged.sort();
        self.locks.extend(claims::take_turns(self.plan, &merged).doing("take a turn at a folder")?);
        Ok(binds)
    }

    /// Says whether links take the place of a view, and makes them if so.
    fn link(&mut self, binds: &[Bind]) -> Result<bool> {
        if !self.means.may_be_links() {
            return Ok(false);
        }
        if let Some(Bind { destination, .. }) = binds.iter().find(|bind| self.needs_protection(bind)) {
            return match &self.means {
                Means::Links(why) => Err(Error::invalid(format_args!(
                    "cannot make {destination} read-only. This machine gives a job no mounts of its own ({why}); \
                     use `mode: COPY`, leave out `read_only`, or allow user namespaces"
                ))),
                Means::LinksIfFree(program) => {
                    eprintln!(
                        "headlet: {program} may not work in this job, which needs mounts of its own to make {destination} read-only"
                    );
                    Ok(false)
                }
                Means::Container | Means::View => Ok(false),
            };
        }
        // A file of the user's own that holds the same need not give way.
        let is_there = |Bind { source, destination, .. }: &&Bind| {
            !claims::is_link(self.plan, destination.as_path())
                && trees::are_alike(source.as_path(), destination.as_path())
        };
        let binds: Vec<Bind> = binds.iter().filter(|bind| !is_there(bind)).cloned().collect();
        self.make_points(outermost(&binds).filter_map(|bind| Some((bind.destination.as_path().parent()?, true))))?;
        if let Means::LinksIfFree(program) = self.means {
            let taken = claims::take_all(self.plan, &binds, Wanted::LinkAtOnce).inspect_err(|error| {
                eprintln!(
                    "headlet: {program} may not work in this job, which needs mounts of its own for {error}; \
                     to have both, choose a free path in your home"
                );
            });
            return Ok(taken.map(|locks| self.locks.extend(locks)).is_ok());
        }
        let Means::Links(why) = &self.means else { return Ok(false) };
        self.locks.extend(claims::take_all(self.plan, &binds, Wanted::Link).map_err(|error| {
            Error::invalid(format_args!(
                "cannot mount at {error}. This machine gives a job no mounts of its own ({why}), so the path must be \
                 free, and one that you may create; choose a new one in your home, or allow user namespaces"
            ))
        })?);
        if !self.plan.hosts.is_empty() {
            eprintln!("headlet: this machine gives a job no /etc/hosts of its own ({why}), so names end in .localhost");
        }
        Ok(true)
    }

    /// Whether a link would let the task write to what is read-only. A bucket's own mount refuses writes.
    fn needs_protection(&self, Bind { source, read_only, .. }: &Bind) -> bool {
        let source = source.as_path();
        *read_only && !source.starts_with(self.plan.work.as_path()) && access(source, AccessFlags::W_OK).is_ok()
    }

    fn make_points<'a>(&self, wanted: impl Iterator<Item = (&'a Path, bool)>) -> Result<()> {
        let wanted: Vec<_> = wanted.collect();
        MountPoints::lock(self.plan).and_then(|points| points.make(&wanted)).doing("make a mount point")
    }
}

/// Those of these sorted mounts that are within no other.
pub fn outermost(binds: &[Bind]) -> impl Iterator<Item = &Bind> {
    let mut outer: Option<&Path> = None;
    binds.iter().filter(move |bind| {
        let is_within = outer.is_some_and(|outer| bind.destination.as_path().starts_with(outer));
        outer = if is_within { outer } else { Some(bind.destination.as_path()) };
        !is_within
    })
}
