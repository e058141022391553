//! An admin's calls: reading the settings again, a backup, and taking a GPU out of use.

use std::io::Read;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::Stream;
use tokio::sync::{mpsc, oneshot, watch};

use super::Agent;
use crate::actors::Reply;
use crate::gpus::DrainGpu;
use crate::model::error::{Doing, Error, Result};
use crate::model::operation::Operation;
use crate::serve::model::Service;

const PIECE_BYTES: u64 = 256 * 1024;

/// What the agents of one process share with the loop that starts each in turn.
#[derive(Default)]
pub struct Reloads {
    /// Set if there is such a loop.
    pub(crate) orders: OnceLock<mpsc::UnboundedSender<ReloadOrder>>,
    /// Why the last one changed nothing.
    pub(crate) problem: watch::Sender<Option<String>>,
    /// A shutdown that comes during a reload must not be followed by a start.
    pub(crate) is_last: AtomicBool,
}

pub(crate) struct ReloadOrder {
    pub keeps_settings: bool,
    /// It comes just before the agent stops, with what the admin should know.
    pub reply: Reply<Vec<String>>,
}

impl Reloads {
    pub(crate) fn end(&self) {
        self.is_last.store(true, Ordering::Relaxed);
    }
}

impl Agent {
    /// Gives no more jobs this GPU, by its id or UUID. Those that have it go on.
    pub async fn drain_gpu(&self, gpu: &str, reason: &str) -> Result<()> {
        self.change_drain(Operation::DrainGpu { gpu: gpu.into(), drained: true, reason: reason.into() }).await
    }

    /// Hands out a drained GPU again.
    pub async fn resume_gpu(&self, gpu: &str) -> Result<()> {
        self.change_drain(Operation::DrainGpu { gpu: gpu.into(), drained: false, reason: String::new() }).await
    }

    async fn change_drain(&self, operation: Operation) -> Result<()> {
        let by = match self.asker() {
            Some(asker) => asker.account.name.clone(),
            None => self.parts.own_name.clone(),
        };
        self.perform(DrainGpu { watch: self.parts.gpus.clone().recipient(), operation, by }).await
    }

    /// Returns once the settings are found good, and the agent is about to stop and start with them.
    pub(crate) async fn begin_reload(&self, keeps_settings: bool) -> Result<Vec<String>> {
        self.asker().map_or(Ok(()), |asker| asker.check_admin("reload the settings"))?;
        let orders = self.parts.lifecycle.reloads.orders.get().ok_or_else(|| {
            Error::invalid("only `headlet agent` can start again by itself; stop this one with `headlet shutdown`")
        })?;
        let (reply, answer) = oneshot::channel();
        let _ = orders.send(ReloadOrder { keeps_settings, reply });
        answer.await.unwrap_or_else(|_| Err(Error::stopped()))
    }

    /// The pieces of a backup. Whoever asked writes the file, so no path of theirs is opened here.
    pub(crate) async fn backup(&self) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        self.asker().map_or(Ok(()), |asker| asker.check_admin("make a backup"))?;
        let owner_if_kept = |record: &[u8]| {
            let service = rmp_serde::from_slice::<Service>(record).ok().filter(|service| !service.has_secrets())?;
            Some(service.spec().replica.owners_key())
        };
        let file = self.read(move |database| database.back_up(owner_if_kept)).await?;
        Ok(futures::stream::try_unfold(file, async |file| {
            let read = move || {
                let mut piece = Vec::new();
                (&file).take(PIECE_BYTES).read_to_end(&mut piece).map(|count| (count > 0).then_some((piece, file)))
            };
            tokio::task::spawn_blocking(read).await?.doing("read the backup")
        }))
    }
}
