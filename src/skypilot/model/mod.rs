//! The adapter's values and decisions. As in the core's model, nothing here does I/O.

pub mod job;
pub mod managed;
pub mod reconcile;
pub mod transcript;
