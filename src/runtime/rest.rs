//! Giving memory back when there is nothing to do. The next call then takes about a millisecond longer.

use futures::FutureExt;
use tokio::sync::Notify;

use crate::agent::Agent;
use crate::process::{REST_AFTER, sys};

static ACTIVITY: Notify = Notify::const_new();

/// An agent's runtimes call this whenever they wake.
pub(super) fn note_activity() {
    ACTIVITY.notify_one();
}

/// Only for a process that is nothing but an agent, and on a runtime that is not the agent's.
pub async fn whenever_idle(agent: Agent) {
    loop {
        ACTIVITY.notified().await;
        tokio::time::sleep(REST_AFTER).await;
        while ACTIVITY.notified().now_or_never().is_some() {
            tokio::time::sleep(REST_AFTER).await;
        }
        if agent.parts.view.is_empty() {
            sys::release_memory();
        }
    }
}
