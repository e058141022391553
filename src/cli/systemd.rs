//! systemd, where it runs the agent or the user's logins.

use std::fmt;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::process::Command;

use nix::unistd::{User, getuid};
use serde::{Deserialize, Serialize};

use crate::process::identity;
use crate::process::patience::Patience;
use crate::store::home::env_path;

/// Longer than the 90 s that systemd gives a unit to start.
const SYSTEMD: Patience = Patience::seconds(100, "systemd");

/// A unit that runs an agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    name: String,
    /// Whether the user's own manager has it, and not the system's.
    is_users: bool,
}

impl Unit {
    /// The unit whose main process this is.
    pub fn of_this_process() -> Option<Self> {
        env_path("NOTIFY_SOCKET")?;
        identity::ancestors().nth(1).filter(|parent| parent.comm == "systemd")?;
        let cgroup = cgroup_of(std::process::id() as i32)?;
        let name = cgroup.rsplit('/').find(|part| part.ends_with(".service"))?;
        Some(Self { name: name.into(), is_users: is_under_a_users_manager(&cgroup) })
    }

    /// Returns once its agent takes clients, or says why systemd could not start it.
    pub fn start(&self) -> Result<(), String> {
        // systemd refuses a unit that has been started a few times in a few seconds.
        let _ = self.control(&["reset-failed"]);
        self.control(&["start"]).map(drop)
    }

    /// Whether it has an agent, or is about to. A user may ask this of a unit that only root may start.
    pub fn is_in_use(&self) -> bool {
        let state = self.control(&["show", "--value", "--property=ActiveState"]);
        state.is_ok_and(|state| ["active", "activating", "deactivating"].contains(&state.as_str()))
    }

    fn control(&self, words: &[&str]) -> Result<String, String> {
        let mut command = Command::new("systemctl");
        command.arg(if self.is_users { "--user" } else { "--system" }).arg("--no-ask-password");
        // Under cron, `su` or `env -i` nothing else says where the user's manager is.
        command.env("XDG_RUNTIME_DIR", format!("/run/user/{}", getuid()));
        answer(command.args(words).args(["--", &self.name]))
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "systemd's {}", self.name)
    }
}

/// Why a process would end when its user logs out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogoutRisk {
    /// It is part of a login, and logind's `KillUserProcesses` is on.
    EndsWithItsLogin,
    /// It is under the user's manager, which does not linger.
    EndsWithTheLastLogin,
}

pub fn logout_risk(pid: i32) -> Option<LogoutRisk> {
    let cgroup = cgroup_of(pid)?;
    if is_under_a_users_manager(&cgroup) {
        let user = User::from_uid(getuid()).ok()??;
        let lingers = Path::new("/var/lib/systemd/linger").join(user.name).exists();
        return (!lingers).then_some(LogoutRisk::EndsWithTheLastLogin);
    }
    // logind spares root unless it is told otherwise.
    let is_in_a_login = cgroup.contains("/session-") && !getuid().is_root();
    let kills = || answer(Command::new("loginctl").args(["show-session", "--value", "--property=KillUserProcesses"]));
    (is_in_a_login && kills().is_ok_and(|kills| kills == "yes")).then_some(LogoutRisk::EndsWithItsLogin)
}

/// Tells systemd that the agent takes clients, if systemd started it.
pub fn notify_ready() {
    let Some(socket) = env_path("NOTIFY_SOCKET") else { return };
    let address = match socket.as_os_str().as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&socket),
    };
    if let Err(error) = address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address)) {
        tracing::warn!(%error, "cannot tell systemd that the agent is ready");
    }
}

/// Where systemd has put the process.
fn cgroup_of(pid: i32) -> Option<String> {
    let groups = procfs::process::Process::new(pid).ok()?.cgroups().ok()?;
    let is_systemds = |controllers: &[String]| controllers.iter().all(|name| name == "name=systemd");
    groups.into_iter().find(|group| is_systemds(&group.controllers)).map(|group| group.pathname)
}

fn is_under_a_users_manager(cgroup: &str) -> bool {
    cgroup.contains("/user@")
}

/// What the command printed, or the first line of its complaint.
fn answer(command: &mut Command) -> Result<String, String> {
    let output = SYSTEMD.output(command).map_err(|error| error.to_string())?;
    let first_line = |bytes: &[u8]| String::from_utf8_lossy(bytes).lines().next().unwrap_or_default().to_owned();
    if output.status.success() { Ok(first_line(&output.stdout)) } else { Err(first_line(&output.stderr)) }
}
