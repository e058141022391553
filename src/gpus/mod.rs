//! Who really uses the GPUs: for the scheduler before it hands one out, and for whoever asks.
//!
//! The driver is asked only then, and again every few seconds while a job waits for a GPU that a stranger has.

mod model;
mod sample;
mod watch;

pub use self::watch::{GpuRules, GpuWatch};
