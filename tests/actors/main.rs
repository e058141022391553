//! The actors, driven directly, with stand-ins for those they talk to.

mod cascade;
mod commits;
mod gate;
mod panics;
mod reads;
mod rig;
mod simulation;
mod stand_in;
mod ticker;
