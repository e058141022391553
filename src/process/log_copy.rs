//! The copy of a log that `--output` asks for. Its path is the user's, so it is opened and written with their rights.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::sys::stat::{Mode, umask};

use super::users::acting_as;
use crate::model::user::Account;

pub struct LogCopy {
    file: File,
    owner: Option<Account>,
}

impl LogCopy {
    /// It appends, so that a mistaken path destroys nothing.
    pub fn open(cwd: &Path, path: &Path, mask: Mode, owner: Option<&Account>) -> io::Result<Self> {
        let own_mask = umask(mask);
        let opened = acting_as(owner, || {
            // A mistyped directory must not be made here.
            fs::metadata(cwd)?;
            let path = cwd.join(path);
            path.parent().map(fs::create_dir_all).transpose()?;
            // Opening a named pipe would wait for its reader.
            File::options().append(true).create(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
        });
        umask(own_mask);
        let file = opened?;
        let disk = rustix::fs::fstatfs(&file)?;
        // In /proc, a process may write to its own files whoever it acts as.
        match file.metadata()?.is_file() && disk.f_type != rustix::fs::PROC_SUPER_MAGIC {
            true => Ok(Self { file, owner: owner.cloned() }),
            false => Err(io::Error::other("it is not a plain file")),
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        acting_as(self.owner.as_ref(), || self.file.write_all(bytes))
    }
}
