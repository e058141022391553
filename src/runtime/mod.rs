//! Putting an agent together, and its threads and listeners. Only this module knows every part.

mod api;
pub mod assembly;
mod builder;
mod events;
mod init;
mod port;
mod prepare;
pub mod rest;
pub mod settings;
mod threads;

pub use self::builder::AgentBuilder;
pub use self::events::Event;
pub use self::init::{init, init_with};
#[cfg(feature = "cli")]
pub use self::threads::check;
