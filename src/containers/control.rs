//! The folder that headlet shares with a container. Through it the container is watched and killed without its engine,
//! which may hang, and although its processes may be root's. `first_process.sh` is the other side.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::stat::Mode;

use crate::process::patience::Patience;

const SCRIPTS: [(&str, &str); 4] = [
    ("first_process.sh", include_str!("first_process.sh")),
    ("step.sh", include_str!("step.sh")),
    ("look.sh", include_str!("look.sh")),
    ("sudo", include_str!("sudo.sh")),
];
/// A named pipe that the first process holds open.
const ALIVE: &str = "alive";
/// A named pipe that wakes the first process when it is opened.
const BELL: &str = "bell";
/// The first process ends when it wakes and finds this gone.
const MAY_LIVE: &str = "may-live";
const DEATH: Patience = Patience::seconds(2, "the container's first process");

pub struct Control(pub PathBuf);

impl Control {
    pub fn create(&self) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        for (name, script) in SCRIPTS {
            fs::write(self.file(name), script)?;
            fs::set_permissions(self.file(name), Permissions::from_mode(0o755))?;
        }
        for name in [ALIVE, BELL] {
            // On a file system that has no named pipes, only the engine can kill the container.
            let _ = nix::unistd::mkfifo(&self.file(name), Mode::S_IRUSR | Mode::S_IWUSR);
        }
        fs::write(self.file(MAY_LIVE), "")
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn has_started(&self) -> bool {
        self.file("started").exists()
    }

    /// Whether something other than headlet sent it TERM, as a daemon does that shuts down.
    pub fn was_stopped(&self) -> bool {
        self.file("stopped").exists()
    }

    /// Whether its first process saw all the others end.
    pub fn has_drained(&self) -> bool {
        self.file("drained").exists()
    }

    pub fn is_alive(&self) -> bool {
        self.watch().is_some()
    }

    /// While it is alive, a file that wakes a poll once it is not.
    pub fn watch(&self) -> Option<File> {
        self.open(ALIVE)
    }

    /// Kills all its processes. Where this fails, the engine's removal does it.
    pub fn kill(&self) {
        // Unlike making a file, this needs no room on the disk.
        let _ = fs::remove_file(self.file(MAY_LIVE));
        let mut waiting = DEATH.progress();
        while self.is_alive() && waiting.note(()).is_ok() {
            self.open(BELL);
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// It fails if the pipe has no reader.
    fn open(&self, pipe: &str) -> Option<File> {
        File::options().write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(self.file(pipe)).ok()
    }
}
