//! What a driver that Python has launched must pass, before it does anything.

use crate::model::error::{Doing, Result};
use crate::process::identity;
use crate::skypilot::files::JobsDb;
use crate::skypilot::model::job::Status;
use crate::skypilot::model::reconcile::GpuUse;
use crate::skypilot::node::Node;
use crate::skypilot::restart::{self, Running};
use crate::skypilot::{keeper, native, placement, takeover};

/// Puts the job back in the queue for its keeper to launch, or returns once its driver may go on to Ray.
///
/// `dismiss_driver` is called before the job is put back, so that no crash can lead to a second run.
pub fn pass(node: &Node, id: i64, dismiss_driver: impl FnOnce() -> Result<()>) -> Result<()> {
    let ancestors: Vec<i32> = identity::ancestors().map(|stat| stat.pid).collect();
    if ancestors.iter().any(|&pid| keeper::is_keeper(pid, id)) {
        return Ok(());
    }
    let jobs = JobsDb::open(node)?;
    let is_served = restart::ensure_stand_in(node) && Running::read(node).is_some();
    // Python holds the lock until it has stored the driver's pid.
    let row = jobs.existing_lock(id)?;
    if is_served && row.job.status == Status::Pending && row.job.queued.is_some() && ancestors.contains(&row.job.pid) {
        dismiss_driver().and_then(|()| row.park())?;
        drop(row);
        // It may have stopped meanwhile, and has then put back only the jobs that it saw.
        if Running::read(node).is_none() {
            takeover::hand_queue_to_python(node)?;
        }
        return Ok(());
    }
    let may_use_gpus = placement::gpu_use_on_ray(node, &row.job) == GpuUse::Ray;
    drop(row);
    if may_use_gpus {
        native::gpu_lock(node)?.lock().doing("wait for the GPUs of native jobs")?;
    }
    Ok(())
}
