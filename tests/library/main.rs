//! The agent embedded in a program, and the client of one.

mod embedding;
mod fixture;
mod jobs;
mod policy;
mod protocol;
mod services;
mod socket;
