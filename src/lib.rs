//! A job agent.
#![allow(dead_code)]
pub mod error;
#[doc(hidden)]
pub mod model;
