//! Running the hooks and the stop command, each as a request with a time limit.

use std::time::Duration;

use actix::Recipient;

use crate::actors::requests::{NewRequest, RequestOrder};
use crate::model::autostop::{Hook, HookEvent};
use crate::model::environment::Environment;
use crate::model::error::Result;
use crate::model::lanes::Lane;
use crate::model::launch;
use crate::model::operation::OperationName;

const STOP_TIME_LIMIT: Duration = Duration::from_secs(600);

/// One after another. The rest go on after one that fails, and the first failure is returned.
pub async fn run_hooks(requests: &Recipient<RequestOrder>, hooks: Vec<Hook>, event: HookEvent) -> Result<()> {
    let mut outcome = Ok(());
    for hook in hooks.into_iter().filter(|hook| hook.events.contains(&event)) {
        if let Err(error) =
            script(OperationName::AutostopHook, hook.run, event).within(hook.timeout).run(requests).await
        {
            tracing::warn!(%event, %error, "a hook failed");
            outcome = outcome.and(Err(error));
        }
    }
    outcome
}

pub async fn run_stop_command(requests: &Recipient<RequestOrder>, command: String, event: HookEvent) -> Result<()> {
    script(OperationName::AutostopStop, command, event).within(STOP_TIME_LIMIT).run(requests).await.map(drop)
}

fn script(name: OperationName, script: String, event: HookEvent) -> NewRequest {
    let event_names =
        Environment::from_iter([("HEADLET_HOOK_EVENT", event.as_str()), ("SKYPILOT_HOOK_EVENT", event.as_str())]);
    let env = crate::process::machine::environment().overlaid(&event_names);
    let cwd = std::env::home_dir().filter(|home| home.is_dir()).unwrap_or_else(|| "/".into());
    // Slow requests may fill the long lane; a stop must not wait for them.
    NewRequest::built_in(name, Lane::Short, launch::script(script.into(), cwd.into(), env)).about(event)
}
