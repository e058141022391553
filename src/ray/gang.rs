//! The steps of a task that takes something from Ray: a gang's nodes, or a local job's GPUs.
//!
//! Each is a run of the driver, which gets its plan through the environment, since the plan holds
//! the job's secrets. Whatever becomes of it, a last step ends what is left and gives all back.

use serde::{Deserialize, Serialize};

use crate::model::environment::Environment;
use crate::model::site::ClusterLaunch;
use crate::model::task::{Closing, Phase, Programs, Step};
use crate::model::task_spec::TaskSpec;
use crate::model::text::OsText;

/// Follows what the job needs.
pub const WITHOUT_RAY: &str =
    "; several nodes need a Ray cluster, so start the agent with `headlet agent --ray ADDRESS`";
/// Linux takes at most 128 KiB in one variable.
const PIECE: usize = 100 * 1024;
/// Spares a job that has cleaned up after itself the start of Python.
const IF_ANYTHING_IS_HELD: &str = r#"[ ! -e "$0" ] || exec "$@""#;

/// How the agent reaches its Ray cluster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RayLink {
    pub address: String,
    pub python: OsText,
    pub driver: OsText,
    /// Where nodes look for `headlet` if it is not on their `PATH`.
    pub program: OsText,
    /// The agent's own, which Ray's Python was installed for.
    pub env: Environment,
}

#[derive(Default, Serialize)]
struct DriverPlan<'a> {
    address: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    report: Option<OsText>,
    state: OsText,
    #[serde(skip_serializing_if = "Option::is_none")]
    log: Option<OsText>,
    grace_ms: u128,
    nodes: u32,
    cpus: f64,
    memory: u64,
    gpus: f64,
    model: Option<&'a str>,
    #[serde(flatten)]
    work: Option<RankWork<'a>>,
}

#[derive(Serialize)]
struct RankWork<'a> {
    program: &'a OsText,
    snapshot: Option<&'a OsText>,
    cwd: OsText,
    umask: u32,
    env: Environment,
    setup: Vec<Vec<OsText>>,
    run: Vec<Vec<OsText>>,
}

impl RayLink {
    pub fn survey(&self) -> Step {
        self.step("survey", Phase::Run, &DriverPlan { address: &self.address, ..DriverPlan::default() })
    }

    /// Turns the programs that would run here into a driver that runs them on each node, in `env`.
    pub fn spread(&self, launch: ClusterLaunch<'_>, env: Environment, snapshot: Option<&OsText>) {
        let ClusterLaunch { task, programs, log } = launch;
        let of =
            |phase| programs.steps.iter().filter(|step| step.phase == phase).map(|step| step.argv.clone()).collect();
        let cwd = programs.cwd.clone();
        let umask = programs.umask.unwrap_or(0o022);
        let setup = of(Phase::Setup);
        let run = of(Phase::Run);
        let work = Some(RankWork { program: &self.program, snapshot, cwd, umask, env, setup, run });
        programs.steps = vec![self.step("run", Phase::Place, &DriverPlan { work, ..self.plan(task, log) })];
        self.settle_with(task, programs, log, 0);
    }

    /// Has the programs wait for their GPUs from Ray.
    pub fn claim(&self, ClusterLaunch { task, programs, log }: ClusterLaunch<'_>) {
        programs.steps.insert(0, self.step("claim", Phase::Place, &self.plan(task, log)));
        self.settle_with(task, programs, log, programs.cleanups.len());
    }

    fn settle_with(&self, task: &TaskSpec, programs: &mut Programs, log: &OsText, position: usize) {
        let plan = self.plan(task, log);
        let mut settle = self.step("settle", Phase::Release, &plan);
        settle.argv.splice(..0, ["sh".into(), "-c".into(), IF_ANYTHING_IS_HELD.into(), plan.state]);
        if task.nodes > 1 && task.has_own_files() {
            // The ranks' own closing steps may take longer than any clean-up can wait.
            let step = Step { phase: Phase::Run, ..settle.clone() };
            programs.closing = Some(Box::new(Closing { step, activity: None, failure: None }));
        }
        programs.cleanups.insert(position, settle);
        programs.report = plan.report;
    }

    fn plan<'a>(&'a self, task: &'a TaskSpec, log: &OsText) -> DriverPlan<'a> {
        let beside_log = |kind| log.as_path().with_extension(kind).into();
        let gpus = task.resources.wanted_gpus();
        DriverPlan {
            address: &self.address,
            report: Some(beside_log("report")),
            state: beside_log("ray"),
            log: Some(log.clone()),
            grace_ms: task.grace.as_millis(),
            nodes: task.nodes,
            cpus: task.resources.cpus.as_f64(),
            memory: task.resources.memory,
            gpus: gpus.map_or(0.0, |gpus| gpus.count().as_f64()),
            model: gpus.and_then(|gpus| gpus.model()),
            work: None,
        }
    }

    fn step(&self, action: &str, phase: Phase, plan: &DriverPlan<'_>) -> Step {
        let json = serde_json::to_string(plan).unwrap_or_default();
        let mut env = self.env.clone();
        let mut rest = json.as_str();
        for number in 0.. {
            let (piece, later) = rest.split_at(rest.floor_char_boundary(PIECE));
            rest = later;
            env.set(format!("HEADLET_PLAN_{number:03}"), piece);
            if rest.is_empty() {
                break;
            }
        }
        Step { phase, argv: vec![self.python.clone(), self.driver.clone(), action.into()], env }
    }
}

/// Picks one rank's lines out of a gang's log, cut anywhere, and takes their marks off.
pub struct RankFilter {
    mark: Vec<u8>,
    /// How much of the mark this line has begun with, or `None` if it is another's.
    matched: Option<usize>,
    /// Whether the last byte was a return that was passed on, so that a newline belongs with it.
    after_return: bool,
}

impl RankFilter {
    pub fn new(rank: u32) -> Self {
        Self { mark: format!("[rank {rank}] ").into(), matched: Some(0), after_return: false }
    }

    pub fn apply(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut kept = Vec::new();
        for &byte in bytes {
            let is_ours = self.matched == Some(self.mark.len());
            if is_ours || (self.after_return && byte == b'\n') {
                kept.push(byte);
            }
            self.after_return = is_ours && byte == b'\r';
            self.matched = match self.matched {
                _ if matches!(byte, b'\n' | b'\r') => Some(0),
                Some(so_far) if !is_ours => (self.mark[so_far] == byte).then_some(so_far + 1),
                unchanged => unchanged,
            };
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_ranks_lines_are_picked_out_wherever_the_log_is_cut() {
        let log = b"[rank 1] a [rank 0] b\n[rank 10] c\r\n[rank 1] 5%\r[rank 1] 9%\r\n[rank 0] d\nplain\n[rank 1] \n";
        for size in 1..log.len() {
            let mut filter = RankFilter::new(1);
            assert_eq!(
                log.chunks(size).flat_map(|piece| filter.apply(piece)).collect::<Vec<_>>(),
                b"a [rank 0] b\n5%\r9%\r\n\n"
            );
        }
    }
}
