//! `headlet skylet` without SkyPilot. `tests/interop` plays it against the real one.

mod autostop;
mod jobs;
mod node;
mod takeover;
