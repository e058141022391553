//! `headlet autostop`.

use std::time::Duration;

use super::output::{self, CommandResult, Fields};
use super::session::Session;
use crate::model::time::{brief, parse_duration};
use crate::{AutostopChange, AutostopRule, AutostopStatus, Hook, WaitFor};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet autostop --idle 30m --stop-command 'sudo shutdown -h now'")]
pub struct Args {
    /// Stop the machine once it has been idle this long
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    idle: Option<Duration>,
    /// What counts as busy [default: jobs-and-ssh]
    #[arg(long, value_name = "jobs|jobs-and-ssh|none", requires = "idle")]
    wait_for: Option<WaitFor>,
    /// The machine is deleted, not stopped: hooks and the command see the event `down`
    #[arg(long, requires = "idle")]
    down: bool,
    /// Bash that stops the machine [default: the last one given, or the one in the settings]
    #[arg(long, value_name = "CMD", requires = "idle")]
    stop_command: Option<String>,
    /// Bash to run first; these replace any hooks set before
    #[arg(long, value_name = "SCRIPT", requires = "idle")]
    hook: Vec<String>,
    /// Turn autostop off
    #[arg(long, conflicts_with = "idle")]
    off: bool,
    /// Run the preemption hooks now, as when the provider gives notice
    #[arg(long, conflicts_with_all = ["idle", "off"])]
    preempted: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(
    session: &Session,
    Args { idle, wait_for, down, stop_command, hook, off, preempted, json }: Args,
) -> CommandResult {
    let rule = idle.map(|idle| AutostopRule { idle, wait_for: wait_for.unwrap_or_default(), down, stop_command });
    if let Some(change) = rule.map(AutostopChange::Set).or(off.then_some(AutostopChange::Off)) {
        let hooks = (!hook.is_empty()).then(|| hook.into_iter().map(Hook::new).collect::<Vec<_>>());
        session.call(async |client| client.set_autostop(change.clone(), hooks.clone()).await).await?;
    }
    if preempted {
        session.call(async |client| client.preempted().await).await?;
    }
    let status = session.call(async |client| client.info_without_gpu_use().await).await?.autostop;
    if json {
        return output::json(&status);
    }
    let mut fields = Fields::default();
    fields.add("autostop", summary(&status));
    fields.maybe("command", status.rule.as_ref().and_then(|rule| rule.stop_command.as_ref()));
    for hook in &status.hooks {
        fields.add("hook", hook.run.trim());
    }
    fields.print()
}

pub fn summary(status: &AutostopStatus) -> String {
    let Some(rule) = &status.rule else { return "off".into() };
    let now = match (&status.kept_awake_by, status.stops_in) {
        _ if status.stopping => "stopping now".into(),
        (Some(reason), _) => format!("kept awake by {reason}"),
        (None, left) => format!("{} left", brief(left.unwrap_or(rule.idle))),
    };
    let failure = status
        .last_error
        .as_ref()
        .map(|failure| format!("; the last try failed ({failure}), see `headlet requests --all`"));
    format!(
        "{} after {} idle (waits for {}); {now}{}",
        rule.event(),
        brief(rule.idle),
        rule.wait_for,
        failure.unwrap_or_default()
    )
}
