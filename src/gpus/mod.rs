//! Which GPUs work, and who really uses them: for the scheduler before it hands one out, and for whoever asks.
//!
//! The driver is asked only then, and again from time to time while a job waits for a stranger's GPU or a card is missing.

mod drains;
mod model;
mod sample;
mod watch;

pub use self::drains::{DrainGpu, Drains};
pub use self::watch::{GpuRules, GpuWatch};
