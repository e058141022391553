//! Ray's part in the table and in admission, where a gang that it could never place is refused.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::gang::{RayLink, WITHOUT_RAY};
use crate::actors::facade::{Admission, Core, Extension, NewJob};
use crate::actors::requests::NewRequest;
use crate::fit::model::{Cluster, Fit, Verdict};
use crate::model::calls::Submitted;
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result};
use crate::model::gpu_names::Card;
use crate::model::lanes::Lane;
use crate::model::operation::OperationName;
use crate::model::plan::TaskPlan;
use crate::model::site::{ClusterLaunch, ClusterScheduler};
use crate::model::task_spec::TaskSpec;
use crate::model::text::{OsText, counted};
use crate::model::user::allowed;

/// A survey takes seconds, so a recent one may accept a gang. Only a new one refuses.
const SURVEY_KEPT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Ray {
    link: Option<RayLink>,
    /// What the cluster last said that it has, and when.
    last_survey: Mutex<Option<(Instant, Cluster)>>,
}

impl Ray {
    pub fn new(link: Option<RayLink>) -> Self {
        Self { link, last_survey: Mutex::default() }
    }

    async fn survey(&self, task: &TaskSpec, core: &Core) -> Result<Cluster> {
        let unlinked = || Error::invalid(format_args!("the job needs {} nodes{WITHOUT_RAY}", task.nodes));
        let link = self.link.as_ref().ok_or_else(unlinked)?;
        let last_survey = || self.last_survey.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((at, cluster)) = &*last_survey()
            && at.elapsed() < SURVEY_KEPT
            && cluster.fit(task).verdict == Verdict::FitsNow
        {
            return Ok(cluster.clone());
        }
        let request = NewRequest::calling(OperationName::RaySurvey, Lane::Long, link)?.within(super::SURVEY.limit);
        let cluster: Cluster = serde_json::from_str(&request.run(&core.requests).await?).doing("read Ray's answer")?;
        *last_survey() = Some((Instant::now(), cluster.clone()));
        Ok(cluster)
    }
}

#[async_trait(?Send)]
impl Extension for Ray {
    async fn admit(&self, mut job: NewJob, rest: Admission<'_>) -> Result<Submitted> {
        allowed(job.spec.owner.is_none() || job.spec.tasks.iter().all(|task| task.nodes == 1), || {
            "a shared agent runs no job on several nodes, since Ray would run it as Ray's user and not as you; \
             start an agent of your own for it, with HEADLET_HOME and --ray"
                .into()
        })?;
        for task in job.spec.tasks.iter_mut().filter(|task| task.nodes > 1) {
            let cluster = self.survey(task, rest.core).await?;
            job.notes.extend(choose_resources(task, &cluster)?);
        }
        rest.admit(job).await
    }
}

impl ClusterScheduler for Ray {
    fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    fn why_queued(&self) -> &'static str {
        match self.link {
            Some(_) => "waiting for an earlier gang to get its nodes",
            None => {
                "it is a gang; several nodes need a Ray cluster, so start the agent with `headlet agent --ray ADDRESS`"
            }
        }
    }

    fn why_unplaced(&self, task: &TaskPlan) -> String {
        match task.resources.wanted_gpus().filter(|_| task.nodes == 1) {
            Some(gpus) => format!("waiting for Ray to free {} of this machine", gpus.described()),
            None => format!("waiting for Ray to free {} with {}", counted(task.nodes, "node"), task.resources),
        }
    }

    fn spread(&self, launch: ClusterLaunch<'_>, env: Environment, snapshot: Option<&OsText>) -> Result<()> {
        let link = self.link.as_ref().ok_or_else(|| Error::invalid(format_args!("the job is a gang{WITHOUT_RAY}")))?;
        link.spread(launch, env, snapshot);
        Ok(())
    }

    fn claim(&self, launch: ClusterLaunch<'_>) {
        if let Some(link) = &self.link {
            link.claim(launch);
        }
    }
}

/// Settles a gang on the first of its choices that fits. Returns what the submitter should know.
fn choose_resources(task: &mut TaskSpec, cluster: &Cluster) -> Result<Option<String>> {
    let fit = cluster.fit(task);
    if fit.verdict == Verdict::CannotFit {
        let problem = format_args!(
            "the Ray cluster can never run this job: {}; `headlet fit` says why for each node",
            fit.reason
        );
        return Err(Error::invalid(problem));
    }
    let model = type_to_ask_for(&fit);
    task.resources = fit.wanted.clone();
    task.fallbacks = Vec::new();
    task.resources.gpus = task.resources.gpus.take().map(|gpus| gpus.narrowed_to(model.as_deref()));
    Ok(match model.filter(|_| fit.verdict == Verdict::Unknown) {
        Some(model) => Some(format!("{}; the gang takes any GPUs that Ray calls {model}", fit.reason)),
        None => (fit.verdict != Verdict::FitsNow).then_some(fit.reason),
    })
}

/// Ray knows a model only by its own spelling. If no node shows that yet, it will be the bare model, as in `A100`.
fn type_to_ask_for(fit: &Fit) -> Option<String> {
    let bare = || Card::named(fit.wanted.wanted_gpus()?.model()?).model().map(str::to_ascii_uppercase);
    fit.gpu_type.clone().or_else(bare)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fit::model::{Growth, parse_shape};

    #[test]
    fn a_model_that_no_node_has_yet_is_asked_for_as_ray_will_name_it() {
        let mut task = TaskSpec { resources: parse_shape("1CPU--1GB--a100-80gb:8").unwrap(), ..TaskSpec::default() };
        choose_resources(&mut task, &Cluster { nodes: Vec::new(), growth: Growth::Opaque("it".into()) }).unwrap();
        assert_eq!(task.resources.gpus.unwrap().to_string(), "A100:8");
    }
}
