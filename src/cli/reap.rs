//! `headlet reap`, which takes the flags of SkyPilot's `subprocess_daemon.py`.

use std::time::Duration;

use super::output::CommandResult;
use crate::model::error::{Doing, Error};
use crate::model::time::parse_duration;
use crate::process::watch::{self, Watch};

#[derive(clap::Args)]
#[command(
    after_help = "With SKYPILOT_SUBPROCESS_DAEMON_KILL_PG=1, a process that leads its group is ended by group.\n\nExample:\n  python train.py &\n  headlet reap --parent-pid $$ --proc-pid $!"
)]
pub struct Args {
    /// The process whose end also ends the tree
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    parent_pid: i32,
    /// The root of the tree
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(2..))]
    proc_pid: i32,
    /// Descendants that are known already, in case the root ends at once
    #[arg(long, value_name = "PID,PID", default_value = "", hide_default_value = true)]
    initial_children: String,
    /// The time between TERM and KILL
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "30s")]
    grace: Duration,
}

pub fn run(Args { parent_pid, proc_pid, initial_children, grace }: Args) -> CommandResult {
    let pid = |text: &str| {
        text.parse()
            .ok()
            .filter(|&pid| pid > 1)
            .ok_or_else(|| Error::invalid(format_args!("--initial-children: {text:?} is not a child's pid")))
    };
    let known_children = initial_children
        .split(',')
        .map(str::trim)
        .filter(|text| !text.is_empty())
        .map(pid)
        .collect::<Result<_, _>>()?;
    let by_group = std::env::var_os("SKYPILOT_SUBPROCESS_DAEMON_KILL_PG").is_some_and(|value| value == "1");
    watch::start(&Watch { parent: parent_pid, target: proc_pid, known_children, by_group, grace })
        .doing("start watching")?;
    Ok(0)
}
