//! `headlet fit`.

use std::path::{Path, PathBuf};

use super::daemon::Flags;
use super::job_args::Reservation;
use super::output::{self, CommandResult};
use super::session::Session;
use super::table::TextTable;
use crate::fit::kubernetes::{Autoscaler, Kubernetes};
use crate::fit::model::{Cluster, Fit, Verdict, parse_shape};
use crate::model::error::{Doing, Error, Result};
use crate::model::text::printable;
use crate::process::machine::probe::OWN_PROGRAM;
use crate::ray::gang::WITHOUT_RAY;
use crate::{Info, JobSpec, TaskFile, TaskFileOptions, ray};

#[derive(clap::Args)]
#[command(
    after_help = "It exits with 0 if it fits, now or after scaling, 1 if it cannot, and 3 if that cannot be determined.\n\n\
    Examples:\n  headlet fit task.yaml\n  headlet fit --nodes 4 --gpus A100:8\n  headlet fit 4CPU--16GB--V100:1 --kubernetes --autoscaler gke"
)]
pub struct Args {
    /// A task file, or a shape such as 4CPU--16GB--V100:1
    #[arg(value_name = "FILE|SHAPE")]
    task: Option<String>,
    #[command(flatten)]
    reservation: Reservation,
    /// Ask about a Ray cluster: the agent's, or this one. A task with several nodes does by default
    #[arg(long, value_name = "ADDR", num_args = 0..=1, default_missing_value = "", help_heading = "Where")]
    #[arg(conflicts_with_all = ["kubernetes", "context", "nodes_file", "autoscaler", "pools_file"])]
    ray: Option<String>,
    /// Ask about kubectl's current context
    #[arg(long, alias = "k8s", help_heading = "Where")]
    kubernetes: bool,
    /// Ask about this Kubernetes context
    #[arg(long, value_name = "NAME", help_heading = "Where")]
    context: Option<String>,
    /// What `kubectl get nodes -o json` printed, instead of running it
    #[arg(long, value_name = "FILE", help_heading = "Where")]
    nodes_file: Option<PathBuf>,
    /// What adds nodes to that cluster: gke, karpenter, coreweave, nebius or generic
    #[arg(long, value_name = "NAME", help_heading = "Where")]
    autoscaler: Option<Autoscaler>,
    /// What `gcloud container node-pools list --format json` printed, instead of running it
    #[arg(long, value_name = "FILE", help_heading = "Where")]
    pools_file: Option<PathBuf>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(session: &Session, args: Args) -> CommandResult {
    let spec = args.reservation.apply(match args.task.as_deref() {
        Some(file) if Path::new(file).exists() || file.ends_with(".yaml") || file.ends_with(".yml") => {
            TaskFile::read(file.as_ref(), &TaskFileOptions { check_only: true, ..TaskFileOptions::default() })?.spec
        }
        shape => {
            let resources = shape.map(parse_shape).transpose().map_err(Error::from)?.unwrap_or_default();
            JobSpec::shell("").each_task(|task| task.resources = resources.clone())
        }
    });
    let Args { ray, kubernetes, context, nodes_file, autoscaler, pools_file, json, .. } = args;
    let cluster = Kubernetes { context, nodes_file, autoscaler, pools_file };
    let is_named = cluster.context.is_some() || cluster.nodes_file.is_some() || cluster.pools_file.is_some();
    let mut fits = Vec::new();
    if kubernetes || is_named || cluster.autoscaler.is_some() {
        let found = cluster.survey()?;
        fits.extend(spec.tasks.iter().map(|task| judge(task, &found)));
    } else {
        let (on_ray, here): (Vec<_>, Vec<_>) = spec.tasks.iter().partition(|task| task.nodes > 1 || ray.is_some());
        let info = session.info_if_running().await?;
        for (tasks, on_ray) in [(here, false), (on_ray, true)].into_iter().filter(|(tasks, _)| !tasks.is_empty()) {
            let (found, note) = survey(session, info.clone(), ray.clone().or(on_ray.then(String::new)))?;
            fits.extend(
                tasks.into_iter().map(|task| judge(task, &found)).map(|fit| Fit { reason: fit.reason + note, ..fit }),
            );
        }
    }
    // A pipeline fits only as well as its worst task.
    let fit = fits.into_iter().rev().max_by_key(|fit| fit.verdict).ok_or("it has no task").doing("judge the file")?;
    if json { output::json(&fit) } else { show(&fit) }?;
    Ok(match fit.verdict {
        Verdict::FitsNow | Verdict::FitsAfterScaling => 0,
        Verdict::CannotFit => 1,
        Verdict::Unknown => 3,
    })
}

fn judge(task: &crate::TaskSpec, cluster: &Result<Cluster, String>) -> Fit {
    cluster.as_ref().map_or_else(|why| Fit::unknown(task, why.clone()), |cluster| cluster.fit(task))
}

/// This machine, or a Ray cluster, whose address is the agent's if it is empty. With no agent
/// running, the answer is the one that the next agent would give.
fn survey(
    session: &Session,
    info: Option<Info>,
    ray: Option<String>,
) -> Result<(Result<Cluster, String>, &'static str)> {
    let mut settings = Flags::remembered(&session.home).settings()?;
    let (capacity, agents) = match info {
        Some(info) => (info.capacity, info.ray),
        None => (settings.capacity(OWN_PROGRAM.as_ref()), None),
    };
    settings.ray_python = agents.as_ref().map(|ray| ray.python.as_path().into()).or(settings.ray_python);
    let address = ray.as_ref().map(|given| {
        Some(given.clone()).filter(|given| !given.is_empty()).or(agents.map(|ray| ray.address)).or(settings.ray.clone())
    });
    Ok(match address {
        None => (Ok(Cluster::of_one(capacity)), ""),
        Some(None) => (Ok(Cluster::of_one(capacity)), WITHOUT_RAY),
        Some(Some(address)) => (
            ray::survey(ray::link(&address, settings.ray_python.as_deref(), &session.home)?)
                .map_err(|why| why.to_string()),
            "",
        ),
    })
}

fn show(fit: &Fit) -> CommandResult {
    let words = |verdict| match verdict {
        Verdict::FitsNow => "fits now",
        Verdict::FitsAfterScaling => "fits once the autoscaler adds a node",
        Verdict::CannotFit => "cannot fit",
        Verdict::Unknown => "cannot be determined",
    };
    output::line(format_args!("{}: {}", words(fit.verdict), printable(&fit.reason)))?;
    if fit.places.is_empty() {
        return Ok(0);
    }
    let mut table = TextTable::new(["NAME", "KIND", "FITS", "REASON"]);
    for place in &fit.places {
        let fits = match place.verdict {
            Verdict::FitsNow | Verdict::FitsAfterScaling => "yes",
            Verdict::CannotFit => "no",
            Verdict::Unknown => "unknown",
        };
        table.row([&place.name, &place.kind, &fits, &place.reason]);
    }
    output::line("").and_then(|_| table.print())
}
