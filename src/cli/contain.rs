//! `headlet contain`.

use std::ffi::OsString;
use std::time::Duration;

use super::output::{CommandResult, note};
use crate::model::environment::Environment;
use crate::model::error::{Doing, Result};
use crate::model::gpu_choice::variables::VISIBLE_GPUS;
use crate::model::ids::{RequestId, TaskId};
use crate::model::rewriting::{ASSIGNED_GPUS, PROGRAM};
use crate::model::task::{End, LastSteps, Phase, Programs, Step, Survivor, Task, Work};
use crate::model::task_spec::Leftovers;
use crate::model::text::some_of;
use crate::model::time::parse_duration;
use crate::model::verdict::{describe, judge};
use crate::process::contain;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet contain -- torchrun --nproc-per-node 8 train.py")]
pub struct Args {
    /// The time between TERM and KILL
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "30s")]
    grace: Duration,
    /// A program and its exact arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    argv: Vec<OsString>,
}

pub fn run(Args { grace, argv }: Args) -> CommandResult {
    let mut env: Environment = std::env::vars_os().collect();
    let LastSteps { mut cleanups, mut closing } = take_last_steps(&mut env)?;
    for step in cleanups.iter_mut().chain(closing.iter_mut().map(|closing| &mut closing.step)) {
        step.env = env.clone();
    }
    let step = Step { phase: Phase::Run, argv: argv.into_iter().map(Into::into).collect(), env };
    let work = Work::Programs(Programs { cleanups, closing, ..Programs::of_one(step, ".".into()) });
    let id = TaskId::Request(RequestId::from_random(fastrand::u64(..)));
    let task = Task { leftovers: Leftovers::Kill, ..Task::new(id, work, grace) };
    let name_them = |survivors: &[Survivor]| note(format_args!("KILL has not ended {}", some_of(survivors.iter())));
    let outcome = contain::run(task, name_them).doing("contain the program")?;
    if let Some((file, failure)) = std::env::var_os(LastSteps::FAILURE_FILE).zip(outcome.unclosed.as_ref()) {
        std::fs::write(file, failure).doing("report the job's failure")?;
    }
    if !matches!(outcome.end, End::Exited(_) | End::Signaled { .. }) {
        note(describe(&outcome.end));
    }
    Ok(judge(&outcome).exit_code.map_or(1, |code| code as u8))
}

/// A gang's rank has them if it has mounts or a container, and its steps then need to know this node.
fn take_last_steps(env: &mut Environment) -> Result<LastSteps> {
    let Some(json) = env.get(LastSteps::VARIABLE) else { return Ok(LastSteps::default()) };
    let steps = serde_json::from_slice(json.as_encoded_bytes()).doing("read the job's last steps")?;
    *env = env.without(|name| name == LastSteps::VARIABLE);
    env.set(PROGRAM, std::env::current_exe().doing("find this program")?);
    env.set(ASSIGNED_GPUS, std::env::var_os(VISIBLE_GPUS).unwrap_or_default());
    Ok(steps)
}
