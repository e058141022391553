//! Finding, running and waiting for programs.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::{Result, ensure};

/// How long anything that should happen soon may take.
pub const PATIENCE: Duration = Duration::from_secs(60);

// Whole paths, so that no queue pays for a search that another is spared.
pub const TRUE: &[&str] = &["/bin/true"];
pub const SLEEP: &[&str] = &["/bin/sleep", "600"];

pub fn find(program: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|directory| directory.join(program)).find(|file| file.is_file());
    Ok(std::path::absolute(found.ok_or_else(|| format!("`{program}` is not on the PATH"))?)?)
}

pub fn is_installed(program: &str) -> bool {
    find(program).is_ok()
}

/// Polls, spending at most a fifth of the time on it.
pub fn until(what: &str, mut has_happened: impl FnMut() -> Result<bool>) -> Result {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if has_happened()? {
            return Ok(());
        }
        ensure(start.elapsed() < PATIENCE, format_args!("gave up waiting until {what}"))?;
        std::thread::sleep((asked.elapsed() * 4).clamp(Duration::from_micros(200), Duration::from_millis(500)));
    }
}

/// Lets work that was just started or finished die down.
pub fn settle() {
    std::thread::sleep(Duration::from_millis(200));
}

pub trait Run {
    /// Runs to the end, which must be a success.
    fn succeed(&mut self) -> Result;
    /// As `succeed`, returning what was printed.
    fn text(&mut self) -> Result<String>;
    fn background(&mut self) -> Result<Background>;
}

impl Run for Command {
    fn succeed(&mut self) -> Result {
        let status = self.status()?;
        ensure(status.success(), format_args!("{self:?}: {status}"))
    }

    fn text(&mut self) -> Result<String> {
        let output = self.stdout(Stdio::piped()).stderr(Stdio::piped()).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure(output.status.success(), format_args!("{self:?}: {}: {complaint}", output.status))?;
        Ok(String::from_utf8(output.stdout)?)
    }

    fn background(&mut self) -> Result<Background> {
        Ok(Background(self.spawn()?))
    }
}

/// A child that is killed when this is dropped.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
