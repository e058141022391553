//! Whether a service fits this machine, and a job its pool.

use super::ServiceSpec;
use crate::model::error::{Error, require};
use crate::model::ledger::Ledger;
use crate::model::resources::{Capacity, Resources};
use crate::model::secrets;
use crate::model::spec::JobSpec;
use crate::model::task_spec::TaskSpec;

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

/// Settles each task on the first of its choices that a pool's worker could hold.
pub fn join_pool(spec: &mut JobSpec, worker: &TaskSpec, capacity: &Capacity) -> Result<(), Error> {
    let has = &worker.resources;
    let has_gpus_for = |wanted: &Resources| match (wanted.wanted_gpus(), has.wanted_gpus()) {
        (Some(job), Some(worker)) => Ledger::new(capacity.clone()).pick_gpus(worker, |gpu| job.accepts(gpu)).is_some(),
        _ => true,
    };
    for task in &mut spec.tasks {
        let mut choices = std::iter::once(&task.resources).chain(&task.fallbacks);
        let fitting = choices.find(|wanted| wanted.fit_on_host(has) && has_gpus_for(wanted));
        task.resources = fitting.cloned().ok_or_else(|| {
            Error::invalid(format_args!(
                "the job needs {}, and the pool's workers have {has}; ask for that or less, or use another pool",
                task.resources
            ))
        })?;
        task.fallbacks = Vec::new();
        inherit_files(task, worker);
        require(task.auxiliary.is_none() && task.nodes == 1, || {
            "neither gangs nor auxiliary tasks can run in a pool; leave out --pool".into()
        })?;
    }
    // The caller's environment may be where the pool's secrets came from.
    spec.base_env = spec.base_env.take().map(|base| base.without_those_of(&worker.secrets));
    let needs_them_later =
        |task: &TaskSpec| task.cleanup.is_some() || task.event_callback.is_some() || task.has_own_files();
    if spec.on_end.is_some() || spec.tasks.iter().any(needs_them_later) {
        spec.pool_secrets = worker.secrets.clone();
        // A rerun has marks where they were.
        secrets::put_back(spec);
    }
    Ok(())
}

/// What only the worker sees, each of its jobs must mount again.
fn inherit_files(task: &mut TaskSpec, worker: &TaskSpec) {
    let own = task.storage.iter().map(|storage| &storage.destination);
    let own: Vec<_> = own.chain(task.mounts.iter().map(|mount| &mount.destination)).cloned().collect();
    task.storage.extend(worker.storage.iter().filter(|storage| !own.contains(&storage.destination)).cloned());
    // It gets the pool's mounts as it starts.
    task.needs_own_view |= !worker.mounts.is_empty();
}
