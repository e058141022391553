//! A job agent.
#![allow(dead_code)]
mod clock;
pub mod error;
mod home;
mod machine;
#[doc(hidden)]
pub mod model;
mod process;
mod random;
mod store;
