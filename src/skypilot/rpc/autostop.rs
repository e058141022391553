//! `autostop.v1.AutostopService`.

use std::time::Duration;

use tonic::Request;

use super::answer;
use super::proto::autostop::autostop_service_server::AutostopService;
use super::proto::autostop::{self as wire, AutostopWaitFor, Event};
use crate::model::autostop::{Hook, HookEvent, WaitFor};
use crate::model::error::{Error, Result};
use crate::skypilot::Skylet;
use crate::skypilot::files::AutostopConfig;
use crate::skypilot::node::boot_time;
use crate::wire::Answer;

#[tonic::async_trait]
impl AutostopService for Skylet {
    async fn set_autostop(&self, request: Request<wire::SetAutostopRequest>) -> Answer<wire::SetAutostopResponse> {
        let request = request.into_inner();
        let set = move |skylet: &Self| skylet.config.set_autostop(&config(&request)?, hooks(&request).as_deref());
        answer(self.blocking(set).await.map(|()| wire::SetAutostopResponse {}))
    }

    async fn is_autostopping(&self, _: Request<wire::IsAutostoppingRequest>) -> Answer<wire::IsAutostoppingResponse> {
        let stopping = self.blocking(|skylet| skylet.config.is_stopping()).await;
        answer(stopping.map(|is_autostopping| wire::IsAutostoppingResponse { is_autostopping }))
    }
}

fn config(request: &wire::SetAutostopRequest) -> Result<AutostopConfig> {
    let wait_for = match AutostopWaitFor::try_from(request.wait_for) {
        Ok(AutostopWaitFor::Unspecified | AutostopWaitFor::JobsAndSsh) => WaitFor::JobsAndSsh,
        Ok(AutostopWaitFor::Jobs) => WaitFor::Jobs,
        Ok(AutostopWaitFor::None) => WaitFor::Nothing,
        Err(_) => return Err(Error::invalid(format_args!("{} is not a value of wait_for", request.wait_for))),
    };
    let idle_minutes = request.idle_minutes.into();
    let backend = request.backend.clone();
    let down = request.down;
    Ok(AutostopConfig { idle_minutes, boot: boot_time()? as f64, backend, wait_for, down })
}

/// `None` keeps the stored ones.
fn hooks(request: &wire::SetAutostopRequest) -> Option<Vec<Hook>> {
    let hook = |run: &str, events: Vec<HookEvent>, timeout: i32| {
        let usual = Hook::new(run);
        let timeout = if timeout > 0 { Duration::from_secs(timeout as u64) } else { usual.timeout };
        Hook { timeout, events: if events.is_empty() { usual.events } else { events }, run: usual.run }
    };
    let event = |event| match event {
        Event::Unspecified => None,
        Event::Stop => Some(HookEvent::Stop),
        Event::Preemption => Some(HookEvent::Preemption),
        Event::Down => Some(HookEvent::Down),
    };
    let listed = request.hooks.iter().map(|one| hook(&one.run, one.events().filter_map(event).collect(), one.timeout));
    let legacy_event = if request.down { HookEvent::Down } else { HookEvent::Stop };
    match request.hook() {
        _ if request.clear_hooks => Some(Vec::new()),
        _ if !request.hooks.is_empty() => Some(listed.collect()),
        "" => None,
        legacy => Some(vec![hook(legacy, vec![legacy_event], request.hook_timeout())]),
    }
}
