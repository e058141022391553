//! How a feature sets up what a task sees, and takes it down again: it adds steps that run headlet's own program.

use std::fmt::Debug;

use super::environment::Environment;
use super::ids::AttemptId;
use super::spec::JobSpec;
use super::task::{LastSteps, Phase, Programs, Step};
use super::task_spec::TaskSpec;
use super::text::OsText;

/// The first argument of such a step. The second names it.
pub const FLAG: &str = "--headlet-step";
/// The task's GPUs, for steps that come before those which may see them.
pub const ASSIGNED_GPUS: &str = "HEADLET_ASSIGNED_GPUS";
/// On a cluster's node, headlet's program there.
pub const PROGRAM: &str = "HEADLET_PROGRAM";

pub trait StepRewriter: Debug + Send + Sync {
    fn rewrite(&self, launching: &mut Launching<'_>);
}

pub struct Launching<'a> {
    pub spec: &'a JobSpec,
    pub task: &'a TaskSpec,
    pub id: AttemptId,
    pub snapshot: Option<&'a OsText>,
    /// What the task and headlet set, as opposed to what comes from the caller.
    pub own_env: Environment,
    /// All that its setup has.
    pub env: &'a Environment,
    /// It has no steps for the task's mounts.
    pub programs: &'a mut Programs,
    /// For every step. A plan goes here, since anyone can read a process's arguments.
    pub added_env: Environment,
}

impl Launching<'_> {
    /// The command for the step of this name.
    pub fn own_command(&self, name: &str) -> Vec<OsText> {
        let on_a_node = format!(r#"exec "${PROGRAM}" "$@""#);
        // A step begins as a copy of its worker, so this is the worker's version even after an upgrade.
        let program = if self.task.nodes == 1 { vec!["/proc/self/exe"] } else { vec!["sh", "-c", &on_a_node, "sh"] };
        program.into_iter().chain([FLAG, name]).map(Into::into).collect()
    }

    pub fn own_step(&self, phase: Phase, name: &str) -> Step {
        Step { phase, argv: self.own_command(name), env: self.env.clone() }
    }

    /// Gives each step the added variables. Returns those that a cluster's nodes need.
    pub(super) fn finish(self) -> Environment {
        let Self { task, programs, mut added_env, .. } = self;
        if task.nodes > 1 {
            let cleanups = programs.cleanups.extract_if(.., |step| step.phase.must_complete()).collect();
            let mut last = LastSteps { cleanups, closing: programs.closing.take() };
            for step in last.cleanups.iter_mut().chain(last.closing.iter_mut().map(|closing| &mut closing.step)) {
                step.env = Environment::default();
            }
            added_env.set(LastSteps::VARIABLE, serde_json::to_string(&last).unwrap_or_default());
            return added_env;
        }
        let closing = programs.closing.iter_mut().map(|closing| &mut closing.step);
        for step in programs.steps.iter_mut().chain(&mut programs.cleanups).chain(closing) {
            step.env = step.env.overlaid(&added_env);
        }
        added_env
    }
}
