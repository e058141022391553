//! Copied files, buckets, lasting folders, and whatever else a task expects at a path of its own.
//!
//! Three steps do the work, each as the job's user. [`prepare`] fetches and mounts into a work folder, [`view`] wraps
//! the task's own steps so that they see those at their destinations, and [`close`] delivers writes and tidies up.
//! Beside each bucket that takes writes, a [`courier`] runs meanwhile.

mod admission;
mod bucket;
mod cache;
mod claims;
pub mod close;
mod conflicts;
mod control;
mod copies;
pub mod courier;
mod discreet;
pub mod folders;
pub mod hosts;
mod journal;
mod locks;
mod merging;
pub mod plan;
mod points;
pub mod prepare;
mod remote;
mod renames;
mod showing;
mod stores;
mod strays;
mod trees;
mod versions;
pub mod view;
mod watching;

use std::path::PathBuf;

pub use self::bucket::may_allow_others;
use self::folders::Folders;
use self::plan::MountPlan;
use crate::model::rewriting::{Launching, StepRewriter};
use crate::model::task::{Closing, Phase};

pub const PREPARE: &str = "mount";
pub const ENTER: &str = "enter";
pub const DELIVER: &str = "deliver";
pub const CLOSE: &str = "unmount";

/// The agent's settings for storage.
#[derive(Debug, Clone)]
pub struct Mounts {
    pub folders: Folders,
    /// Sources that stand for a folder of this machine.
    pub mapped: Vec<(String, PathBuf)>,
}

impl StepRewriter for Mounts {
    fn rewrite(&self, launching: &mut Launching<'_>) {
        let plan = MountPlan::of(launching, self);
        if !plan.is_for_container {
            let enter = launching.own_command(ENTER);
            let programs = &mut *launching.programs;
            // A gang's clean-up runs on the head alone, which has no mounts.
            let cleanups = programs.cleanups.iter_mut().filter(|_| launching.task.nodes == 1);
            for step in programs.steps.iter_mut().chain(cleanups) {
                step.argv.splice(..0, enter.iter().cloned());
            }
        }
        let prepare = launching.own_step(Phase::Setup, PREPARE);
        launching.programs.steps.insert(0, prepare);
        let buckets = plan.written_buckets();
        launching.programs.closing = Some(Box::new(Closing {
            step: launching.own_step(Phase::Run, CLOSE),
            activity: buckets.as_ref().map(|buckets| format!("uploading its writes to {buckets}")),
            failure: buckets.map(|buckets| {
                format!(
                    "its upload to {buckets} failed; the data is kept in {}, where {} says what to do",
                    plan.work,
                    close::INSTRUCTIONS
                )
            }),
        }));
        plan.write_to(&mut launching.added_env);
    }
}
