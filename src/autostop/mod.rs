//! Stopping the machine once it has been idle for long enough.

mod actor;
mod messages;
pub mod ssh;
pub mod teardown;

pub use self::actor::{Autostop, Peers, Saved};
pub use self::messages::*;
