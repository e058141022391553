//! Running a task's setup and command in one container, through podman or docker.
//!
//! The engine is run as the job's user. Its processes stay below [attendants](crate::process::attendant), so a signal
//! reaches only headlet's own step, which passes it on once. A clean-up that no cancel skips removes the container.

mod admission;
mod arguments;
mod choice;
mod control;
mod engine;
mod gpus;
mod images;
mod names;
pub mod output;
mod ownership;
pub mod removal;
mod signals;
pub mod steps;

use serde::{Deserialize, Serialize};

use crate::model::enforcement::Reserved;
use crate::model::input::Stdin;
use crate::model::launch::RUNTIME_VARIABLES;
use crate::model::named_enum;
use crate::model::rewriting::{Launching, StepRewriter};
use crate::model::task::Phase;
use crate::model::task_spec::{KillMode, Leftovers};
use crate::model::text::OsText;
use crate::model::time::Timestamp;

pub const START: &str = "container-start";
pub const RUN: &str = "container-run";
pub const RUN_LAST: &str = "container-run-last";
pub const OUTPUT: &str = "container-output";
pub const REMOVE: &str = "container-remove";
pub const CLOSE: &str = "container-close";
const PLAN: &str = "HEADLET_CONTAINER_PLAN";

named_enum! {
    /// A program that runs containers.
    ContainerEngine, "a container engine" {
        /// `podman`.
        Podman = "podman",
        /// `docker`.
        Docker = "docker",
    }
}

/// The agent's settings for containers.
#[derive(Debug, Clone, Default)]
pub struct Containers {
    pub engine: Option<ContainerEngine>,
    pub options: Vec<String>,
    pub enforces: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct ContainerPlan {
    image: String,
    /// A `latest` that has been pulled since then is current enough.
    #[serde(default)]
    submitted: Option<Timestamp>,
    /// In order of preference.
    engines: Vec<ContainerEngine>,
    options: Vec<String>,
    /// The variables that go in. The rest are the caller's, and describe this machine.
    variables: Vec<OsText>,
    home: Option<OsText>,
    /// If they are limits.
    reserved: Option<Reserved>,
    has_terminal: bool,
    kill_mode: KillMode,
    leftovers: Leftovers,
    grace: std::time::Duration,
}

impl Containers {
    fn engines(&self) -> Vec<ContainerEngine> {
        self.engine.map_or_else(|| ContainerEngine::ALL.into(), |chosen| vec![chosen])
    }
}

fn time_of(unique: &str) -> Option<Timestamp> {
    let (seconds, nanos) = uuid::Uuid::parse_str(unique).ok()?.get_timestamp()?.to_unix();
    Some(Timestamp::from_micros(seconds * 1_000_000 + u64::from(nanos / 1000)))
}

impl StepRewriter for Containers {
    /// The task's steps follow the one that prepares its mounts.
    fn rewrite(&self, launching: &mut Launching<'_>) {
        let Launching { spec, task, .. } = *launching;
        let Some(image) = task.image.clone() else { return };
        let (run, run_last) = (launching.own_command(RUN), launching.own_command(RUN_LAST));
        let (start, remove) = (launching.own_step(Phase::Setup, START), launching.own_step(Phase::Release, REMOVE));
        let steps = &mut launching.programs.steps;
        let last = steps.len().saturating_sub(1);
        for (position, step) in steps.iter_mut().enumerate().skip(1) {
            step.argv.splice(..0, if position == last { run_last.clone() } else { run.clone() });
        }
        steps.insert(steps.len().min(1), start);
        launching.programs.cleanups.insert(0, remove);
        let close = launching.own_command(CLOSE);
        if let Some(closing) = &mut launching.programs.closing {
            closing.step.argv = close;
            let upload = closing.failure.take().map(|failure| format!("{failure}; or else ")).unwrap_or_default();
            closing.failure = Some(format!("{upload}its container could not be removed"));
        }

        let has_terminal = matches!(spec.stdin, Some(Stdin::Terminal(_)));
        let others = RUNTIME_VARIABLES.into_iter().chain(has_terminal.then_some("TERM")).map(OsText::from);
        let plan = ContainerPlan {
            image,
            submitted: spec.provenance.as_ref().and_then(|provenance| time_of(&provenance.unique)),
            engines: self.engines(),
            options: self.options.clone(),
            variables: launching.own_env.iter().map(|(name, _)| name.into()).chain(others).collect(),
            home: spec.base_env.as_ref().and_then(|env| env.get("HOME")).map(Into::into),
            reserved: Reserved::of(&task.resources, true).filter(|_| self.enforces),
            has_terminal,
            kill_mode: task.kill_mode,
            leftovers: task.leftovers,
            grace: task.grace,
        };
        launching.added_env.set(PLAN, serde_json::to_string(&plan).unwrap_or_default());
    }
}
