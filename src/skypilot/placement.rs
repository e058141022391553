//! Whether a job runs natively or on Ray, and the headlet job that keeps it either way.

use std::path::PathBuf;
use std::time::Duration;

use super::model::job::{DRIVER_MARK, SkyJob, Status, driver_mark};
use super::model::program::{self, Program};
use super::model::reconcile::GpuUse;
use super::node::Node;
use super::raylet::Raylet;
use super::{hook, native};
use crate::model::controller::ControllerOptions;
use crate::model::gpu_choice::variables::GPU_LISTS;
use crate::model::job::Job;
use crate::model::resources::GpuRequest;
use crate::model::spec::JobSpec;
use crate::model::summary::ALIAS;
use crate::model::task_spec::KillMode;
use crate::model::text::{shell_word, shorten};

/// On a keeper's job: the id of the SkyPilot job that it keeps.
pub const LABEL: &str = "skypilot.job_id";
/// `headlet` or `ray`.
const RUNS_ON: &str = "skypilot.runs_on";
const WHY_RAY: &str = "skypilot.why_ray";
/// What a keeper has beyond its job's grace period, to reach other nodes, send KILL and write the row.
const KEEPERS_MARGIN: Duration = Duration::from_secs(30);
/// A native job never asks for one of these.
const HIDE_ACCELERATORS: &str =
    "export TPU_VISIBLE_CHIPS= NEURON_RT_VISIBLE_CORES= HABANA_VISIBLE_MODULES= ASCEND_VISIBLE_DEVICES=";
const COMMAND_KEPT: usize = 1000;

/// How to start keepers.
pub struct KeeperRecipe {
    pub program: PathBuf,
    pub grace: Duration,
    pub ends_detached: bool,
}

pub struct Placement {
    pub spec: JobSpec,
    pub gpus: GpuUse,
    pub is_native: bool,
}

pub fn sky_id(job: &Job) -> Option<i64> {
    job.labels.get(LABEL)?.parse().ok()
}

/// `None` for a job on Ray.
pub fn native_gpu_use(job: &Job) -> Option<GpuUse> {
    let is_native = job.labels.get(RUNS_ON).is_some_and(|runner| runner == "headlet");
    is_native.then(|| if job.resources.wanted_gpus().is_some() { GpuUse::Native } else { GpuUse::None })
}

/// Its program may be any, so GPUs are ruled out only by two signs that agree.
pub fn gpu_use_on_ray(node: &Node, job: &SkyJob) -> GpuUse {
    let names_none = || native::source(node, job.id).is_ok_and(|source| !source.contains("num_gpus="));
    if job.asks_only_for_cpus() && names_none() { GpuUse::None } else { GpuUse::Ray }
}

/// Decides where jobs run. All of this blocks.
pub struct Placer {
    recipe: KeeperRecipe,
    raylet: Option<Raylet>,
}

impl Placer {
    pub fn new(recipe: KeeperRecipe) -> Self {
        Self { recipe, raylet: None }
    }

    /// `objection` is a reason for Ray that the caller knows of.
    pub fn place(&mut self, node: &Node, job: &SkyJob, objection: Option<String>) -> Placement {
        let source = native::source(node, job.id).map_err(|error| format!("its program cannot be read: {error}"));
        let recognised = source.as_ref().map_err(String::clone).and_then(|source| program::recognise(source, job.id));
        let native = recognised.and_then(|program| match objection.or_else(|| obstacle(node, job)) {
            None => self.natively(node, job, &program),
            Some(objection) => Err(objection),
        });
        native.unwrap_or_else(|why| self.on_ray(node, job, source.ok().as_deref().and_then(program::find_command), why))
    }

    fn natively(&mut self, node: &Node, job: &SkyJob, program: &Program) -> Result<Placement, String> {
        let prelude = match program.prelude(&node.runtime.constants)? {
            lines if node.runtime.hides_accelerators => format!("{HIDE_ACCELERATORS}\n{lines}"),
            lines if program.whole_gpus() == 0 => format!("unset {}\n{lines}", GPU_LISTS.join(" ")),
            lines => lines,
        };
        // Python's sweep and cancel know a job's process by the mark.
        let mut words = vec!["--native".into(), driver_mark(job.id)];
        words.extend(self.recipe.ends_detached.then(|| "--end-detached".into()));
        let mut spec = self.keeper(node, job, words, "headlet").cpus(program.cpus);
        spec = spec.gpus(program.gpus.to_string().parse::<GpuRequest>().map_err(|error| error.to_string())?);
        self.raylet = self.raylet.take().filter(|raylet| raylet.process.is_alive()).or_else(Raylet::find);
        spec.base_env = self.raylet.as_ref().map(Raylet::workers_environment);
        let address = self.raylet.as_ref().and_then(Raylet::address).unwrap_or(&program.address);
        spec = spec.env(native::PRELUDE_VARIABLE, prelude).env(native::ADDRESS_VARIABLE, address);
        spec.controller.spares_leftovers = !self.recipe.ends_detached;
        spec.controller.shown_command = Some(shorten(program.users_command(), COMMAND_KEPT).into());
        // Clients show nothing of a log until it has this line.
        let _ = std::fs::write(node.run_log(job), native::WAITING);
        Ok(Placement {
            spec,
            gpus: if program.whole_gpus() > 0 { GpuUse::Native } else { GpuUse::None },
            is_native: true,
        })
    }

    /// It reserves nothing, since Ray counts CPUs and GPUs.
    fn on_ray(&self, node: &Node, job: &SkyJob, command: Option<String>, why: String) -> Placement {
        let cleanup = self.words(node, job).iter().map(shell_word).collect::<Vec<_>>().join(" ") + " --clean-up";
        let mut spec = self.keeper(node, job, Vec::new(), "ray").cpus(0u32).gpus(0u32);
        spec = spec.each_task(|task| task.cleanup = Some(cleanup.as_str().into()));
        spec.labels.insert(WHY_RAY.into(), shorten(&why, 200).into());
        let command = command.unwrap_or_else(|| format!("python {}", node.program(job.id).display()));
        spec.controller.shown_command = Some(shorten(&command, COMMAND_KEPT).into());
        Placement { spec, gpus: gpu_use_on_ray(node, job), is_native: false }
    }

    fn words(&self, node: &Node, job: &SkyJob) -> [String; 5] {
        // If the file has been deleted, this process still has it.
        let running = PathBuf::from(format!("/proc/{}/exe", std::process::id()));
        let program = if self.recipe.program.exists() { &self.recipe.program } else { &running };
        let [program, state] = [program, &node.state].map(|path| path.display().to_string());
        [program, "skypilot-job".into(), job.id.to_string(), "--state".into(), state]
    }

    fn keeper(&self, node: &Node, job: &SkyJob, more_words: Vec<String>, runner: &str) -> JobSpec {
        let grace = ["--grace".into(), format!("{}ms", self.recipe.grace.as_millis())];
        let argv = self.words(node, job).into_iter().chain(grace).chain(more_words);
        let mut spec = JobSpec::argv(argv).name(shorten(&job.name, 60)).cwd(node.home.clone());
        spec = spec.grace(self.recipe.grace + KEEPERS_MARGIN).kill_mode(KillMode::Group);
        let labels = [(LABEL, job.id.to_string()), (ALIAS, format!("sky {}", job.id)), (RUNS_ON, runner.into())];
        spec.labels.extend(labels.map(|(name, value)| (name.into(), value)));
        spec.controller = ControllerOptions {
            log: Some(node.run_log(job).into()),
            guest_mark: Some(DRIVER_MARK.into()),
            ..ControllerOptions::default()
        };
        spec
    }
}

/// What keeps a job with a known program on Ray.
fn obstacle(node: &Node, job: &SkyJob) -> Option<String> {
    let runs_its_program = job.queued.as_ref().is_some_and(|queued| queued.runs_program_of(job.id));
    Some(Into::into(if job.status != Status::Pending {
        "it was on Ray before headlet saw it"
    } else if !hook::is_in_place(node) {
        "headlet's hook is not in SkyPilot's Python, so Ray could be given the same GPUs"
    } else if !runs_its_program {
        "its command is not the usual one"
    } else {
        return None;
    }))
}
