//! Letting the host program serve as its own workers.

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::actors::facade::policy;
use crate::model::error::Error;
use crate::model::lanes::Lane;
use crate::model::operation::OperationName;
use crate::model::rewriting;
use crate::process::handlers::Handlers;
use crate::process::machine::probe;
use crate::process::spawner;
use crate::serve::balancer;
use crate::{containers, mounts, ray, snapshot};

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
    let flag = arguments.next().unwrap_or_default();
    if flag == rewriting::FLAG {
        run_step(&arguments.next().unwrap_or_default().to_string_lossy(), arguments.collect());
    }
    if flag == balancer::process::FLAG {
        balancer::process::main(&arguments.next().unwrap_or_default());
    }
    if flag == probe::FLAG {
        probe::main();
    }
    if flag == spawner::FLAG {
        let handlers = handlers
            .handler(OperationName::RaySurvey.as_str(), Lane::Long, ray::survey)
            .handler(OperationName::JobsSnapshot.as_str(), Lane::Long, snapshot::take)
            .handler(OperationName::JobsFiles.as_str(), Lane::Long, snapshot::FileWork::run)
            .handler(OperationName::PolicyReview.as_str(), Lane::Short, policy::run_program);
        spawner::main(&arguments.next().unwrap_or_default(), &handlers);
    }
    WAS_CALLED.store(true, Ordering::Relaxed);
}

/// One of the steps that a feature adds to a task.
fn run_step(name: &str, argv: Vec<OsString>) -> ! {
    let code = match name {
        mounts::PREPARE => mounts::prepare::run(),
        mounts::ENTER => mounts::view::run(argv),
        mounts::DELIVER => mounts::courier::run(argv),
        mounts::CLOSE => mounts::close::run(),
        containers::START => containers::steps::start(),
        containers::RUN | containers::RUN_LAST => containers::steps::run(argv, name == containers::RUN_LAST),
        containers::OUTPUT => containers::output::relay(),
        containers::CLOSE => containers::removal::close(),
        containers::REMOVE => containers::removal::remove(),
        _ => Err(Error::invalid(format_args!("this headlet has no step {name:?}; install one version on every node"))),
    };
    std::process::exit(code.unwrap_or_else(|error| {
        let said = error.to_string();
        eprintln!("headlet: {}", mounts::plan::MountPlan::read().map(|plan| plan.masked(&said)).unwrap_or(said));
        1
    }))
}

pub(super) fn was_called() -> bool {
    WAS_CALLED.load(Ordering::Relaxed)
}
