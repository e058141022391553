//! Space that is given back when the disk fills, so that outcomes, cancels and prunes still fit.

use std::path::PathBuf;

use super::home::Home;

const BYTES: usize = 256 * 1024;

pub struct Reserve {
    path: PathBuf,
    is_held: bool,
}

impl Reserve {
    /// SQLite makes files as it opens, and on a full disk only the reserve leaves room for them.
    pub fn before_opening(home: &Home) -> Self {
        let mut reserve = Self { path: home.path().join("reserve"), is_held: false };
        if rustix::fs::statvfs(home.path()).is_ok_and(|disk| disk.f_bavail * disk.f_frsize < BYTES as u64) {
            reserve.give_up();
        }
        reserve
    }

    /// For a database that has no files.
    pub fn unneeded() -> Self {
        Self { path: PathBuf::new(), is_held: true }
    }

    /// Says whether there is room on the disk for more than the bare necessities.
    pub fn take(&mut self) -> bool {
        if !self.fill() {
            self.give_up();
        }
        self.is_held
    }

    pub fn give_up(&mut self) {
        let _ = std::fs::remove_file(&self.path);
        self.is_held = false;
    }

    fn fill(&mut self) -> bool {
        let is_there = || std::fs::metadata(&self.path).is_ok_and(|file| file.len() == BYTES as u64);
        self.is_held = self.is_held || is_there() || std::fs::write(&self.path, vec![0; BYTES]).is_ok();
        self.is_held
    }
}

impl Drop for Reserve {
    /// SQLite deletes files as it closes. What they held is kept for the next agent, even if it is only a part.
    fn drop(&mut self) {
        self.fill();
    }
}
