//! The copy of a mount's source that a job reads and writes. Once the job is over, only what it wrote stays.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::locks;
use super::plan::{MountPlan, read_json, write_json};
use super::trees::{self, FileStamp, PARTIAL, Placing};
use crate::model::error::{Doing, Result};
use crate::model::text::{OsText, counted};

/// The folder, within an attempt's, that has a record of each of its copies.
const RECORDS: &str = "copies";
const LOCK: &str = ".headlet-lock";

#[derive(Serialize, Deserialize)]
pub struct JobsCopy {
    /// It is alone in its folder, but for the lock that its users share.
    pub path: OsText,
    pub destination: OsText,
    /// Each file that a source gave it, by its path within the copy.
    given: Vec<(OsText, FileStamp)>,
    number: usize,
}

impl JobsCopy {
    /// A retry, or another task of the job, finds there what was written before.
    pub fn open(folder: &Path, destination: &Path, number: usize) -> Result<(Self, File)> {
        let lock = locks::share(&folder.join(LOCK)).doing(format_args!("create {}", folder.display()))?;
        let path = folder.join(destination.file_name().unwrap_or("files".as_ref())).into();
        Ok((Self { path, destination: destination.into(), given: Vec::new(), number }, lock))
    }

    /// Adds those of the source's files that it lacks.
    pub fn fill(&mut self, source: &Path, within: &Path, how: Placing, plan: &MountPlan) -> Result<()> {
        let action = format!("copy the files for {}", self.destination);
        let listing = trees::walk(&source.canonicalize().doing(&action)?, |path, found| {
            self.given.extend((!found.is_dir()).then(|| (trees::below(within, path).into(), FileStamp::of(found))));
            Ok(())
        });
        listing.and_then(|()| fs::create_dir_all(plan.in_work(RECORDS))).doing(&action)?;
        // It comes first, so that a copy which is cut short is removed too.
        write_json(&plan.in_work(RECORDS).join(self.number.to_string()), self)?;
        trees::place(source, &trees::below(self.path.as_path(), within), self.folder(), how).doing(&action)
    }

    /// The same for two copies that were given the same names, and whose mount points so look alike.
    pub fn outline(&self) -> u32 {
        self.given.iter().map(|(path, _)| crc32fast::hash(path.as_bytes())).fold(0, u32::wrapping_add)
    }

    fn folder(&self) -> &Path {
        self.path.as_path().parent().unwrap_or(self.path.as_path())
    }

    /// Removes what is as its source gave it, and returns how many other files there are.
    fn keep_only_writes(&self) -> io::Result<usize> {
        // Where two sources have one path, the first gave the file.
        let given: HashMap<&Path, FileStamp> =
            self.given.iter().rev().map(|(path, stamp)| (path.as_path(), *stamp)).collect();
        let (mut folders, mut written) = (Vec::<PathBuf>::new(), 0);
        trees::walk(self.path.as_path(), |within, found| {
            let path = trees::below(self.path.as_path(), within);
            if found.is_dir() {
                trees::make_writable(&path);
                folders.push(path);
            } else if given.get(within) == Some(&FileStamp::of(found)) {
                fs::remove_file(path)?;
            } else {
                written += 1;
            }
            Ok(())
        })?;
        for folder in folders.iter().rev() {
            let _ = fs::remove_dir(folder);
        }
        Ok(written)
    }

    fn close(&self, plan: &MountPlan) {
        let folder = self.folder();
        let Some(_alone) = locks::try_alone(&folder.join(LOCK)) else { return };
        let destination = plan.masked(&self.destination.to_string());
        match self.keep_only_writes() {
            Ok(0) => {}
            Ok(count) => {
                let files = counted(count, "file");
                eprintln!("headlet: what the job wrote at {destination} is kept at {} ({files})", self.path);
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => eprintln!("headlet: the job's {destination} is kept whole at {}: {error}", self.path),
        }
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(PARTIAL.as_bytes()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        let _ = fs::remove_file(folder.join(LOCK));
        let _ = fs::remove_dir(folder);
    }
}

/// Tidies each of the attempt's copies that no other uses. This attempt's own locks must be closed.
pub fn close_all(plan: &MountPlan) {
    for record in fs::read_dir(plan.in_work(RECORDS)).into_iter().flatten().flatten() {
        if let Ok(copy) = read_json::<JobsCopy>(&record.path()) {
            copy.close(plan);
        }
    }
}
