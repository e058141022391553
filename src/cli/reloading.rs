//! How `headlet agent` takes new settings: it stops its agent and starts another, so none can be left unapplied.
//!
//! The process stays. Jobs, ties and waiting commands go through it as through any restart.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::daemon::{Daemon, Event};
use super::session::TURN;
use crate::agent::{ReloadOrder, Reloads};
use crate::model::error::{Doing, Error, Result};
use crate::process::patience::Patience;
use crate::{Agent, AgentBuilder, LaneStatus, Settings, runtime};

/// How a notice begins that says why a reload changed nothing.
pub const NOT_RELOADED: &str = "the settings were not reloaded, and the earlier ones hold";
const READING: Patience = Patience::seconds(30, "the settings' file system");
const LULL: Patience = Patience::seconds(30, "a hook, a callback or a copy that is under way (see `headlet requests`)");
const LULL_POLL: Duration = Duration::from_millis(20);

/// Reads the settings, and says which lines of their file have no effect.
pub type ReadSettings = Arc<dyn Fn() -> Result<(Settings, Vec<String>)> + Send + Sync>;

pub struct Reloader<B> {
    builder: B,
    read: ReadSettings,
    settings: Settings,
    reloads: Arc<Reloads>,
    orders: mpsc::UnboundedReceiver<ReloadOrder>,
    daemon: Daemon,
}

impl<B: Fn() -> AgentBuilder> Reloader<B> {
    pub fn start(builder: B, read: ReadSettings) -> Result<Self> {
        let (settings, notes) = read()?;
        let (sender, orders) = mpsc::unbounded_channel();
        let reloads = Arc::new(Reloads { orders: sender.into(), ..Reloads::default() });
        let daemon = Daemon::start(builder().reloads(&reloads), settings.clone())?;
        for note in notes {
            tracing::info!("{note}");
        }
        Ok(Self { builder, read, settings, reloads, orders, daemon })
    }

    /// Until the agent stops for good.
    pub async fn serve(mut self) -> Result<()> {
        loop {
            let order = tokio::select! {
                Some(order) = self.orders.recv() => order,
                event = self.daemon.next_event() => match event {
                    Event::HangUp => ReloadOrder { keeps_settings: false, reply: oneshot::channel().0 },
                    Event::Stop(_) => return self.daemon.agent.shutdown().await,
                },
            };
            let kept = order.keeps_settings.then(|| self.settings.clone());
            let prepared = prepare(self.daemon.agent.clone(), Arc::clone(&self.read), kept);
            let prepared = tokio::select! {
                prepared = prepared => prepared,
                _ = self.daemon.stop_asked() => return self.daemon.agent.shutdown().await,
            };
            match prepared {
                Ok((settings, notes)) => {
                    for note in &notes {
                        tracing::info!("{note}");
                    }
                    if !order.keeps_settings {
                        self.reloads.problem.send_replace(None);
                    }
                    let _ = order.reply.send(Ok(notes));
                    self.restart(settings).await?;
                }
                Err(error) if order.keeps_settings => drop(order.reply.send(Err(error))),
                Err(error) => drop(order.reply.send(Err(Error::invalid(self.report(&error))))),
            }
        }
    }

    async fn restart(&mut self, settings: Settings) -> Result<()> {
        // Commands that find no agent wait for this lock, where they would start another.
        let turn = self.daemon.agent.parts.home.open_private("start.lock")?;
        // `headlet restore` holds it, and lets go when it is done with the database.
        let _ = turn.try_lock();
        self.daemon.agent.parts.lifecycle.shutdown_asked.cancel();
        self.daemon.agent.stopped().await?;
        while TURN.lock(&turn).is_err_and(|error| error.kind() == std::io::ErrorKind::TimedOut) {
            tracing::warn!("the agent starts again once the command that holds start.lock is done");
        }
        if self.reloads.is_last.load(Ordering::Relaxed) {
            return Ok(());
        }
        let builder = || (self.builder)().reloads(&self.reloads);
        match self.daemon.start_again(builder(), settings.clone()) {
            Ok(()) => self.settings = settings,
            Err(error) => {
                self.report(&error);
                self.daemon.start_again(builder(), self.settings.clone())?;
            }
        }
        Ok(())
    }

    fn report(&self, error: &Error) -> String {
        let problem = format!("{NOT_RELOADED}: {error}");
        tracing::error!("{problem}");
        self.reloads.problem.send_replace(Some(problem.clone()));
        problem
    }
}

/// All that can be checked while the agent runs. Then it waits until a stop would cut no request short.
async fn prepare(agent: Agent, read: ReadSettings, kept: Option<Settings>) -> Result<(Settings, Vec<String>)> {
    let home = agent.parts.home.clone();
    let checked = move || read().and_then(|found| runtime::check(&found.0, &home).map(|()| found));
    let found = match kept {
        Some(settings) => (settings, Vec::new()),
        None => READING.blocking(checked).await.doing("read the settings")??,
    };
    let is_busy = |LaneStatus { using, .. }: &LaneStatus| using.busy + using.bursting + using.waiting > 0;
    let lull = async {
        while agent.info_without_gpu_use().await?.executor.lanes.iter().any(is_busy) {
            tokio::time::sleep(LULL_POLL).await;
        }
        Ok(found)
    };
    LULL.on(lull).await.doing("stop the agent without harm")?
}
