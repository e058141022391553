//! GPUs that an admin has taken out of use.

use actix::{Message, Recipient};
use serde::{Deserialize, Serialize};

use crate::actors::facade::{Core, Mutation};
use crate::actors::{Reply, ask};
use crate::model::error::{Error, Result, at_most};
use crate::model::operation::Operation;
use crate::model::resources::{Capacity, Gpu};
use crate::model::text::{printable, some_of};
use crate::model::user::Asker;
use crate::store::Setting;

const LONGEST_REASON: usize = 200;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Drains(Vec<Drained>);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Drained {
    id: String,
    /// Ids shift when a card drops out, and a faulty one is likely to.
    uuid: Option<String>,
    by: String,
    reason: String,
}

impl Drained {
    fn is(&self, gpu: &Gpu) -> bool {
        self.uuid.as_ref().zip(gpu.uuid.as_ref()).map_or(self.id == gpu.id, |(ours, theirs)| ours == theirs)
    }
}

impl Drains {
    pub const SETTING: Setting = Setting("drained_gpus");

    /// Completes "GPU 1 is ...".
    pub fn why(&self, gpu: &Gpu) -> Option<String> {
        let Drained { by, reason, .. } = self.0.iter().find(|drained| drained.is(gpu))?;
        Some(if reason.is_empty() { format!("drained by {by}") } else { format!("drained by {by} ({reason})") })
    }

    /// For a new table, which may start jobs before it hears what is withheld.
    pub fn as_faults(&self, mut capacity: Capacity) -> Capacity {
        for gpu in &mut capacity.gpus {
            gpu.fault = self.why(gpu).or(gpu.fault.take());
        }
        capacity
    }

    /// `name` is an id or a UUID. With no `reason`, the GPU is put back.
    pub fn change(&mut self, gpus: &[Gpu], name: &str, by: String, reason: Option<String>) -> Result<()> {
        let Some(gpu) = gpus.iter().find(|gpu| gpu.id == name || gpu.uuid.as_deref() == Some(name)) else {
            let known = if gpus.is_empty() { "none".into() } else { some_of(gpus.iter().map(|gpu| &gpu.id)) };
            return Err(Error::invalid(format_args!("there is no GPU {name:?}; the agent has {known}")));
        };
        self.0.retain(|drained| !drained.is(gpu));
        self.0.extend(reason.map(|reason| Drained { id: gpu.id.clone(), uuid: gpu.uuid.clone(), by, reason }));
        Ok(())
    }
}

/// It is answered once it is stored.
#[derive(Message)]
#[rtype(result = "()")]
pub struct DrainOrder {
    pub gpu: String,
    pub by: String,
    pub reason: Option<String>,
    pub reply: Reply<()>,
}

pub struct DrainGpu {
    pub watch: Recipient<DrainOrder>,
    pub operation: Operation,
    pub by: String,
}

impl Mutation for DrainGpu {
    type Answer = ();

    async fn permit(&mut self, asker: &Asker, _: &Core) -> Result<()> {
        asker.check_admin("drain or resume a GPU")
    }

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(self.operation.clone())
    }

    async fn perform(self, approved: Operation, _: &Core) -> Result<()> {
        let Operation::DrainGpu { gpu, drained, reason } = approved else { return Err(approved.misdirected()) };
        at_most("the length of the reason", reason.chars().count(), LONGEST_REASON)?;
        let reason = drained.then(|| printable(reason.trim()).into_owned());
        ask(&self.watch, |reply| DrainOrder { gpu, by: self.by, reason, reply }).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_follows_its_card_when_ids_shift() {
        let card = |id: &str, uuid: &str| Gpu { uuid: Some(uuid.into()), ..Gpu::new(id) };
        let mut drains = Drains::default();
        drains.change(&[card("0", "a"), card("1", "b")], "1", "carol".into(), Some("ECC".into())).unwrap();
        assert_eq!(drains.why(&card("0", "b")).unwrap(), "drained by carol (ECC)");
        assert_eq!(drains.why(&card("1", "c")), None);
    }
}
