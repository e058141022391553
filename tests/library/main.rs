//! The agent embedded in a program, and the client of one.

mod conversions;
mod embedding;
mod fixture;
mod jobs;
mod layout;
mod policy;
mod protocol;
mod services;
mod socket;
