//! SkyPilot's autostop: has the agent follow the rule in `skylet_config.db`, whoever wrote it there, and
//! stops the machine in SkyPilot's way when the agent says that the time is up.

use std::io::Write;
use std::time::Duration;

use tokio::sync::mpsc;

use super::controller::signs::live_managed_jobs;
use super::files::{AutostopConfig, LOCK, open_shared};
use super::node::{Node, boot_time};
use super::{RETRY_AFTER, Skylet};
use crate::autostop::{ToOwner, teardown};
use crate::model::autostop::{Hook, HookEvent, WaitFor};
use crate::model::error::{Doing, Error, Result};
use crate::model::text::shell_word;

/// `_stop_cluster` is private, but the only code that knows how each cloud is stopped. It runs the
/// hooks too, unless they have been claimed.
const ENTRY_POINT: &str = "\
import os
from sky.skylet import autostop_lib, events
config = autostop_lib.get_autostop_config()
config.backend, config.down = \"cloudvmray\", os.environ[\"SKYPILOT_HOOK_EVENT\"] == \"down\"
(getattr(events, \"StopEvent\", None) or events.AutostopEvent)()._stop_cluster(config)";

/// Over SSH, Python stores the rule first and its hooks after, and a rule of no minutes fires in between.
const HOOKS_PATIENCE: Duration = Duration::from_secs(2);

/// Bash that stops or deletes this cluster, as `SKYPILOT_HOOK_EVENT` says.
pub fn stop_command(node: &Node) -> String {
    format!("{} -c {}", node.python_words(), shell_word(ENTRY_POINT))
}

pub(super) async fn run(skylet: Skylet) {
    let mut folder = skylet.agent.changes().subscribe(&skylet.node.state);
    // No rule is in force before the jobs that keep the machine awake have been counted.
    while skylet.bridge.catch_up().await.is_err() {
        tokio::time::sleep(RETRY_AFTER).await;
    }
    let (owner, mut calls) = mpsc::unbounded_channel();
    let mut followed = Ok((None, Vec::new()));
    let mut was_stopping = false;
    loop {
        let stored = skylet.blocking(|skylet| skylet.config.autostop()).await;
        let config = stored.clone().ok().and_then(|(config, _)| config);
        // The entry point itself restarts the idle clock, which must not start another stop.
        let only_the_clock = followed.as_ref().is_ok_and(|(followed, _)| *followed == config);
        if stored != followed && !(std::mem::take(&mut was_stopping) && only_the_clock) {
            stored.as_ref().err().inspect(|error| tracing::error!(%error, "SkyPilot's autostop is off"));
            let rule = config.as_ref().zip(boot_time().ok()).and_then(|(config, boot)| config.rule(boot));
            skylet.agent.delegate_autostop(rule, owner.clone());
        }
        followed = stored;
        was_stopping = false;
        tokio::select! {
            () = folder.changed() => {}
            () = tokio::time::sleep(RETRY_AFTER), if followed.is_err() => {}
            Some(call) = calls.recv() => match (call, config) {
                (ToOwner::Stop(reply), Some(config)) => {
                    was_stopping = true;
                    let _ = reply.send(stop(&skylet, config).await);
                }
                (ToOwner::Overruled, Some(config)) => {
                    let off = AutostopConfig { idle_minutes: -1, ..config };
                    let written = skylet.blocking(move |skylet| skylet.config.set_autostop(&off, None)).await;
                    written.err().inspect(|error| tracing::error!(%error, "SkyPilot's autostop is still set"));
                }
                (_, None) => {}
            }
        }
    }
}

async fn stop(skylet: &Skylet, config: AutostopConfig) -> Result<()> {
    if config.idle_minutes == 0 {
        tokio::time::sleep(HOOKS_PATIENCE).await;
    }
    let event = if config.down { HookEvent::Down } else { HookEvent::Stop };
    let begin = move |skylet: &Skylet| {
        // Python may have written something a moment ago that the agent has not heard of.
        let has_jobs = !skylet.jobs.unfinished()?.is_empty() || live_managed_jobs(&skylet.node) > 0;
        if has_jobs && config.wait_for != WaitFor::Nothing {
            return Err(Error::invalid("a SkyPilot job has just been added"));
        }
        if skylet.config.autostop()?.0.is_none_or(|stored| stored != config) {
            return Err(Error::invalid("SkyPilot's autostop has just been changed"));
        }
        skylet.config.mark_stopping()
    };
    skylet.blocking(begin).await?;
    run_hooks(skylet, event).await;
    teardown::run_stop_command(&skylet.agent.request_queue(), stop_command(&skylet.node), event).await
}

/// Runs SkyPilot's preemption hooks and the agent's own, unless a stop has run them.
pub async fn preempted(skylet: &Skylet) {
    run_hooks(skylet, HookEvent::Preemption).await;
    let _ = skylet.agent.preempted().await;
}

/// A failure here must not keep the machine up.
async fn run_hooks(skylet: &Skylet, event: HookEvent) {
    match skylet.blocking(move |skylet| claim_hooks(skylet, event)).await {
        Ok(hooks) => _ = teardown::run_hooks(&skylet.agent.request_queue(), hooks, event).await,
        Err(error) => tracing::warn!(%error, "SkyPilot's hooks were not run"),
    }
}

/// `sky stop` and `sky down` run hooks too. Whoever first writes the claim runs them, once.
fn claim_hooks(skylet: &Skylet, event: HookEvent) -> Result<Vec<Hook>> {
    let (mut claim, action) = (open_shared(&skylet.node.teardown_claim())?, "claim the hooks");
    LOCK.lock(&claim).doing(action)?;
    if claim.metadata().doing(action)?.len() > 0 {
        return Ok(Vec::new());
    }
    claim.write_all(event.as_str().as_bytes()).doing(action)?;
    let log = skylet.node.fixed(&format!("hooks/{event}.log"));
    let _ = std::fs::remove_file(&log);
    let logged = |hook: Hook| Hook { run: format!("exec >>{} 2>&1; {}", shell_word(log.display()), hook.run), ..hook };
    Ok(skylet.config.hooks()?.into_iter().map(logged).collect())
}
