//! Refusing a task that has an image where nothing could run it.

use async_trait::async_trait;

use super::Containers;
use super::choice::{TOO_OLD_FOR_CDI, is_too_old_for_cdi};
use crate::actors::facade::{Core, Extension};
use crate::model::environment::Environment;
use crate::model::error::{Result, require};
use crate::model::spec::JobSpec;
use crate::model::task_spec::TaskSpec;
use crate::snapshot::FileWork;

#[async_trait(?Send)]
impl Extension for Containers {
    async fn check(&self, spec: &mut JobSpec, core: &Core) -> Result<Option<String>> {
        require_engine(spec, self, core).await.map(|()| None)
    }
}

async fn require_engine(spec: &JobSpec, settings: &Containers, core: &Core) -> Result<()> {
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
    })?;
    // A gang's containers are on other machines.
    let has_gpus = |task: &TaskSpec| task.image.is_some() && task.nodes == 1 && task.resources.gpus.is_some();
    // AMD's cards are plain devices.
    let needs_cdi = !core.capacity.borrow().gpus.iter().any(|gpu| gpu.is_amd);
    if found == ["podman"] && spec.tasks.iter().any(has_gpus) && needs_cdi {
        let said = FileWork::ask("podman", &["--version"], &Environment::default(), spec, core).await?;
        let version = said.split_whitespace().last().unwrap_or_default();
        require(!is_too_old_for_cdi(version), || format!("{TOO_OLD_FOR_CDI}. This one is {version}"))?;
    }
    Ok(())
}
