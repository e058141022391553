//! A folder that is mounted where the user has one. Its entries are mounted one by one, so the user's others stay in
//! sight, and what the job makes beside them is made in the user's folder.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::Path;

use super::claims;
use super::plan::{Bind, MountPlan};
use super::points::{MountPoints, is_missing};
use crate::model::error::{Doing, Result, require};

/// A folder with more entries than this is mounted whole, if that hides nothing.
const MANY: usize = 1000;
/// Linux gives a namespace 100,000 mounts, and each makes every later one slower.
const MOST: usize = 20_000;

/// The mounts that show the copy at its destination.
pub fn binds_for(
    copy: &Path,
    destination: &Path,
    directory: &Path,
    points: &MountPoints<'_>,
    plan: &MountPlan,
) -> Result<Vec<Bind>> {
    let mut binds = Vec::new();
    let mut waiting = vec![(copy.to_owned(), destination.to_owned())];
    while let Some((source, destination)) = waiting.pop() {
        let shown = destination.display();
        let is_users =
            !is_missing(&destination) && !points.is_one(&destination) && !claims::is_link(plan, &destination);
        let is_on_folder = is_users && destination.is_dir();
        require(source.is_dir() || !is_on_folder, || {
            format!("a file cannot replace the folder {shown}; mount it at the path of a file")
        })?;
        require(!source.is_dir() || is_on_folder || !is_users, || {
            format!("a folder cannot replace the file {shown}; mount it at the path of a folder")
        })?;
        if is_on_folder && !source.is_symlink() {
            let names = names_in(&source).doing(format_args!("read {}", source.display()))?;
            let hides_nothing = || {
                let theirs = names_in(&destination);
                !directory.starts_with(&destination)
                    && theirs.is_ok_and(|names| names.iter().all(|name| source.join(name).is_file()))
            };
            if names.len() <= MANY || !hides_nothing() {
                let pairs = names.iter().map(|name| (source.join(name), destination.join(name)));
                // A link that leads nowhere cannot be mounted.
                waiting.extend(pairs.filter(|(source, _)| source.exists()));
                require(binds.len() + waiting.len() <= MOST, || {
                    format!("over {MOST} files cannot be merged with those in {shown}; mount them at a new path")
                })?;
                continue;
            }
        }
        binds.push(Bind { source: source.into(), destination: destination.into(), read_only: false });
    }
    Ok(binds)
}

fn names_in(folder: &Path) -> io::Result<Vec<OsString>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
}
