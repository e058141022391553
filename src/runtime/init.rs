//! Letting the host program serve as its own workers.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::actors::facade::policy;
use crate::model::lanes::Lane;
use crate::model::operation::OperationName;
use crate::process::handlers::Handlers;
use crate::process::spawner;
use crate::{ray, snapshot};

static WAS_CALLED: AtomicBool = AtomicBool::new(false);

/// Call this first thing in `main`, before any thread or runtime is started.
///
/// An agent starts its workers by running the host's own program again. In that copy this call
/// never returns; everywhere else it returns at once, having changed nothing.
pub fn init() {
    init_with(Handlers::new());
}

/// As [`init`], with handlers for named requests.
pub fn init_with(handlers: Handlers) {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next().is_some_and(|flag| flag == spawner::FLAG) {
        let handlers = handlers
            .handler(OperationName::RaySurvey.as_str(), Lane::Long, ray::survey)
            .handler(OperationName::JobsSnapshot.as_str(), Lane::Long, snapshot::take)
            .handler(OperationName::JobsFiles.as_str(), Lane::Long, snapshot::FileWork::run)
            .handler(OperationName::PolicyReview.as_str(), Lane::Short, policy::run_program);
        spawner::main(&arguments.next().unwrap_or_default(), &handlers);
    }
    WAS_CALLED.store(true, Ordering::Relaxed);
}

pub(super) fn was_called() -> bool {
    WAS_CALLED.load(Ordering::Relaxed)
}
