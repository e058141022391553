//! Services and pools: jobs that are meant to keep running, behind a load balancer or as prepared workers.

pub mod balancer;
pub mod controller;
pub mod model;
pub mod mutations;
pub mod network;
