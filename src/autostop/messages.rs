//! What autostop receives, and what it asks of the owner of a rule that it follows.

use actix::Message;
use tokio::sync::mpsc;

use crate::actors::Reply;
use crate::model::autostop::{AutostopChange, AutostopRule, Hook};

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum AutostopOrder {
    /// Says whether `Change` would be accepted.
    Check {
        change: AutostopChange,
        reply: Reply<()>,
    },
    /// `hooks`, if given, replace the present ones.
    Change {
        change: Option<AutostopChange>,
        hooks: Option<Vec<Hook>>,
        reply: Reply<()>,
    },
    /// Runs the preemption hooks, unless hooks have run already.
    Preempted {
        reply: Reply<()>,
    },
    Reconsider,
    /// Puts a rule that is kept elsewhere in force, and starts the countdown afresh; or takes it back.
    Delegate(Option<Delegation>),
    /// How many jobs that the supervisor does not know of keep the machine awake.
    OtherJobs(usize),
    /// How many services and pools do, whether or not they have a replica just now.
    Services(usize),
}

/// A rule that stands in front of the agent's own. It is not stored, so it ends with this agent.
#[derive(Debug)]
pub struct Delegation {
    pub rule: AutostopRule,
    pub owner: mpsc::UnboundedSender<ToOwner>,
}

#[derive(Debug)]
pub enum ToOwner {
    /// The time is up, and the owner is to stop the machine.
    Stop(Reply<()>),
    /// A user has changed autostop, which ends the delegation.
    Overruled,
}
