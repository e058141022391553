//! Whether a service fits this machine, and a job its pool.

use super::ServiceSpec;
use crate::model::admission::separate_secrets;
use crate::model::error::{Error, require};
use crate::model::ledger::Ledger;
use crate::model::resources::{Capacity, GpuRequest, Resources};
use crate::model::spec::JobSpec;
use crate::model::task_spec::TaskSpec;
use crate::model::units::Amount;

/// A service whose fewest replicas never fit together would never be ready.
pub fn room_for_replicas(spec: &ServiceSpec, capacity: &Capacity) -> Result<(), Error> {
    let mut ledger = Ledger::new(capacity.clone());
    let fewest = spec.scaling.min + spec.scaling.spare;
    spec.replica.tasks.iter().try_for_each(|task| {
        let fit =
            (0..fewest).try_for_each(|_| ledger.offer(&task.resources, |_| true).map(|grant| ledger.hold(&grant)));
        let wanted = format!("{} for each of {fewest} replicas", task.resources);
        fit.ok_or_else(|| Error::NeverFits { wanted, capacity: capacity.to_string() })
    })
}

/// Gives a job the resources and variables of a pool's worker. Its own variables come first.
pub fn join_pool(spec: &mut JobSpec, worker: &TaskSpec) -> Result<(), Error> {
    let gpus = |resources: &Resources| resources.wanted_gpus().map(GpuRequest::count).unwrap_or_default();
    let has = &worker.resources;
    // Every job asks for one CPU unless it says otherwise, and a pool need not reserve memory.
    let fits = |wanted: &Resources| {
        gpus(wanted) <= gpus(has)
            && wanted.cpus <= has.cpus.max(Amount::ONE)
            && (wanted.memory <= has.memory || has.memory == 0)
    };
    for task in &mut spec.tasks {
        require(std::iter::once(&task.resources).chain(&task.fallbacks).any(fits), || {
            format!(
                "the job needs {}, and the pool's workers have {has}; ask for less, or use another pool",
                task.resources
            )
        })?;
        require(task.auxiliary.is_none() && task.nodes == 1, || {
            "neither gangs nor auxiliary tasks can run in a pool; leave out --pool".into()
        })?;
        task.resources = has.clone();
        task.fallbacks = Vec::new();
        task.secrets = worker.secrets.without_those_of(&task.env).overlaid(&task.secrets);
        task.env = worker.env.overlaid(&task.env);
    }
    separate_secrets(spec);
    Ok(())
}
