//! The adapter's values and decisions. As in the core's model, nothing here does I/O.

pub mod job;
pub mod lines;
mod literal;
pub mod managed;
pub mod program;
pub mod reconcile;
pub mod transcript;
