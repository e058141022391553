//! `headlet skylet --give-back`.

use crate::cli::control;
use crate::cli::output::{CommandResult, note};
use crate::cli::session::Session;
use crate::model::error::{Error, Result};
use crate::model::text::counted;
use crate::skypilot::node::Node;
use crate::skypilot::{self, LABEL, hook, native, takeover};
use crate::{AutostopChange, Client, Filter, JobState, Listing};

pub async fn run(node: &Node, session: &Session) -> CommandResult {
    let _turn = takeover::await_turn(node)?;
    native::check_hook_may_go(node)?;
    let was_standing_in = takeover::is_standing_in(node);
    if was_standing_in {
        let elsewhere =
            |_| Error::invalid("the stand-in has another state directory; set HEADLET_HOME as it was started");
        control::stop_agent(session, session.running().await.map_err(elsewhere)?).await?;
    }
    // One may have started meanwhile. The hook then stays, and keeps Ray waiting for it.
    let unhooked = native::check_hook_may_go(node).and_then(|()| hook::remove(node));
    takeover::let_go(node)?;
    // The node must have a skylet again even if there is no agent to be had.
    let started = takeover::start_python_skylet(node);
    let had_agent = !was_standing_in && session.running().await.is_ok();
    let client = session.client().await?;
    let Remaining { own, keepers } = withdraw(node, &client).await?;
    if own + keepers == 0
        && !had_agent
        && client.services().await?.is_empty()
        && client.info_without_gpu_use().await?.autostop.rule.is_none()
    {
        control::stop_agent(session, client).await?;
    }
    started.and(unhooked)?;
    note("Python's skylet has the node again");
    if own > 0 {
        note(format_args!("headlet goes on with {}, which SkyPilot's autostop does not count", counted(own, "job")));
    }
    Ok(0)
}

/// The jobs that are not over.
#[derive(Default)]
struct Remaining {
    own: usize,
    keepers: usize,
}

/// Leaves to Python the jobs that have not started, and the stop.
async fn withdraw(node: &Node, client: &Client) -> Result<Remaining> {
    let info = client.info_without_gpu_use().await?;
    if info.autostop.rule.is_some_and(|rule| rule.stop_command == Some(skypilot::stop_command(node))) {
        client.set_autostop(AutostopChange::Off, None).await?;
    }
    // A keeper that started between the listing and the cancel would take its SkyPilot job with it.
    client.set_paused(true).await?;
    let remaining = cancel_waiting_keepers(client).await;
    match info.load.pause_at {
        Some(at) => client.pause_at(at).await?,
        None => client.set_paused(info.load.paused).await?,
    }
    remaining
}

async fn cancel_waiting_keepers(client: &Client) -> Result<Remaining> {
    let mut listing = Some(Listing::of(Filter::Unfinished));
    let mut waiting = Vec::new();
    let mut remaining = Remaining::default();
    while let Some(asked) = listing {
        let page = client.list(asked.clone()).await?;
        for job in page.jobs {
            match job.state {
                _ if !job.labels.contains_key(LABEL) => remaining.own += 1,
                JobState::Pending => waiting.push(job.reference()),
                _ => remaining.keepers += 1,
            }
        }
        listing = page.next.map(|after| Listing { after: Some(after), ..asked });
    }
    if !waiting.is_empty() {
        client.cancel_many(waiting, None).await?;
    }
    Ok(remaining)
}
