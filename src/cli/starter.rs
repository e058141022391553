//! Keeping an agent, and so other commands' jobs, free of the command that happened to start it.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;

use crate::Settings;
use crate::model::environment::Environment;
use crate::model::lasting_env::is_among;
use crate::process::{identity, inheritance};

/// What the agent itself needs to find its files, its tools, the GPUs' driver, systemd, Ray and the network.
const FOR_THE_AGENT: &str = "HEADLET_HOME HEADLET_CONFIG HEADLET_BOOT_ID HEADLET_CRASH_AT RUST_LOG RUST_BACKTRACE HOME \
    USER LOGNAME PATH LANG LC_ALL TZ XDG_* DBUS_SESSION_BUS_ADDRESS LD_LIBRARY_PATH LD_PRELOAD CUDA_VISIBLE_DEVICES \
    RAY_* TMPDIR PYTHONPATH PYTHONHOME VIRTUAL_ENV CONDA_PREFIX http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY \
    NVIDIA_* HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES NO_PROXY SSL_CERT_*";

/// The part of a command's environment that an agent in the background gets.
pub fn agents_part(environment: &Environment) -> Environment {
    let is_setting = |name: &OsStr| {
        let key = name.to_str().and_then(|name| name.strip_prefix("HEADLET_"));
        key.is_some_and(|key| Settings::KEYS.iter().any(|known| known.eq_ignore_ascii_case(key)))
    };
    let mut part = environment.without(|name| !is_among(name, FOR_THE_AGENT) && !is_setting(name));
    // A command in another directory may start the next agent with these.
    for name in ["HEADLET_HOME", "HEADLET_CONFIG"] {
        if let Some(Ok(path)) = environment.get(name).map(std::path::absolute) {
            part.set(name, path);
        }
    }
    part
}

/// Whether a command left this agent with hard limits or a niceness that it cannot undo, and one that this command
/// started would be better off in some way and worse off in none.
pub fn could_do_better_than(agent: i32) -> bool {
    inheritance::has_more_room_than(agent) && was_started_by_a_command(agent) && is_like_this_process(agent)
}

/// The variables that it was started with, since they hold its settings.
pub fn environment_of(agent: i32) -> Environment {
    identity::environment(agent)
}

/// One that runs in the foreground has its limits on purpose.
fn was_started_by_a_command(agent: i32) -> bool {
    std::fs::read(format!("/proc/{agent}/cmdline")).is_ok_and(|words| words.ends_with(b"\0agent\0--background\0"))
}

/// The same program and user, with the same view of the machine.
fn is_like_this_process(agent: i32) -> bool {
    ["exe", "ns/mnt", "ns/net", "ns/pid", "ns/user"].iter().all(|part| {
        let file = |pid: &str| std::fs::metadata(format!("/proc/{pid}/{part}")).ok().map(|it| (it.dev(), it.ino()));
        file(&agent.to_string()).is_some_and(|theirs| Some(theirs) == file("self"))
    })
}
