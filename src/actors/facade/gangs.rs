//! Refusing a gang that the Ray cluster could never place.

use std::time::{Duration, Instant};

use super::Routes;
use crate::actors::requests::NewRequest;
use crate::fit::model::{Cluster, Verdict};
use crate::model::error::{Doing, Error, Result};
use crate::model::gang::{RayLink, WITHOUT_RAY};
use crate::model::lanes::Lane;
use crate::model::operation::OperationName;
use crate::model::spec::{JobSpec, TaskSpec};
use crate::model::task::{Call, Work};

/// A survey takes seconds, so a recent one may accept a gang. Only a new one refuses.
const SURVEY_KEPT: Duration = Duration::from_secs(60);
const SURVEY_TIME_LIMIT: Duration = Duration::from_secs(60);

impl Routes {
    /// Settles each gang on the first of its choices that fits. Returns what the submitter should know.
    pub(super) async fn place_gangs(&self, spec: &mut JobSpec) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        for task in spec.tasks.iter_mut().filter(|task| task.nodes > 1) {
            let link = self
                .ray
                .as_ref()
                .ok_or_else(|| Error::invalid(format_args!("the job needs {} nodes{WITHOUT_RAY}", task.nodes)))?;
            let recent = self.survey.borrow().clone().filter(|(at, _)| at.elapsed() < SURVEY_KEPT);
            let cluster = match recent.filter(|(_, cluster)| cluster.fit(task).verdict == Verdict::FitsNow) {
                Some((_, cluster)) => cluster,
                None => self.survey(link).await?,
            };
            notes.extend(settle(task, &cluster)?);
        }
        Ok(notes)
    }

    async fn survey(&self, link: &RayLink) -> Result<Cluster> {
        let input = serde_json::to_string(link).doing("describe the Ray cluster")?;
        let call = Work::Call(Call { handler: OperationName::RaySurvey.to_string(), input });
        let request = NewRequest::built_in(OperationName::RaySurvey, Lane::Long, call).within(SURVEY_TIME_LIMIT);
        let cluster: Cluster = serde_json::from_str(&request.run(&self.requests).await?).doing("read Ray's answer")?;
        self.survey.replace(Some((Instant::now(), cluster.clone())));
        Ok(cluster)
    }
}

fn settle(task: &mut TaskSpec, cluster: &Cluster) -> Result<Option<String>> {
    let fit = cluster.fit(task);
    if fit.verdict == Verdict::CannotFit {
        let problem = format_args!(
            "the Ray cluster can never run this job: {}; `headlet fit` says why for each node",
            fit.reason
        );
        return Err(Error::invalid(problem));
    }
    // Ray knows a model only by its own spelling.
    let model = cluster.name_for_model(&fit.wanted);
    (task.resources, task.fallbacks) = (fit.wanted.clone(), Vec::new());
    task.resources.gpus = task.resources.gpus.take().map(|gpus| gpus.narrowed_to(model));
    Ok((fit.verdict != Verdict::FitsNow).then_some(fit.reason))
}
