//! Whether a task can ever be placed: on this machine, on Ray's nodes, or on Kubernetes'.

#[cfg(feature = "cli")]
pub mod kubernetes;
pub mod model;
