//! Stopping the machine once it has been idle for long enough.

mod actor;
mod messages;
pub mod model;
mod mutations;
mod ssh;
pub mod teardown;

pub use self::actor::{Autostop, Peers, SETTING, Saved};
pub use self::messages::*;
pub use self::model::AutostopStatus;
pub use self::mutations::{ChangeAutostop, SetByJobs};
