//! Refusing a task that has an image where nothing could run it.

use async_trait::async_trait;

use super::Containers;
use crate::actors::facade::{Admission, Core, Extension, NewJob};
use crate::model::calls::Submitted;
use crate::model::error::{Result, require};
use crate::model::spec::JobSpec;
use crate::snapshot::FileWork;

pub struct CheckImage(pub Containers);

#[async_trait(?Send)]
impl Extension for CheckImage {
    async fn admit(&self, job: NewJob, rest: Admission<'_>) -> Result<Submitted> {
        check(&job.spec, &self.0, rest.core).await?;
        rest.admit(job).await
    }
}

pub async fn check(spec: &JobSpec, settings: &Containers, core: &Core) -> Result<()> {
    let Some(image) = spec.tasks.iter().find_map(|task| task.image.as_ref()) else { return Ok(()) };
    let engines: Vec<&str> = settings.engines().iter().map(|engine| engine.as_str()).collect();
    let found = FileWork::find_programs(&engines, spec, core).await?;
    require(!found.is_empty(), || {
        let package = if engines.contains(&"podman") { "podman" } else { "docker.io" };
        format!(
            "the image {image} needs {}, which is not on the job's PATH; install it with `sudo apt install {package}`, \
             or run on this machine itself with --image none",
            engines.join(" or ")
        )
    })
}
