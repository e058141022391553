//! What the agent counts as it goes, for Prometheus. No label holds a job's id or name.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::model::job::JobState;

pub type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
pub struct Metrics {
    outcomes: Family<Labels, Counter>,
    waits: Histogram,
    kills: Counter,
    calls: Family<Labels, Histogram, fn() -> Histogram>,
}

/// The library's `exponential_buckets` would make every command load libm.
fn quadrupling(first: f64, count: u32) -> impl Iterator<Item = f64> {
    (0..count).map(move |step| first * f64::from(4u32.pow(step)))
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            outcomes: Family::default(),
            waits: Histogram::new(quadrupling(0.001, 15)),
            kills: Counter::default(),
            calls: Family::new_with_constructor(|| Histogram::new(quadrupling(0.0001, 10))),
        }
    }
}

impl Metrics {
    pub fn ended(&self, state: JobState) {
        self.outcomes.get_or_create_owned(&vec![("state", state.to_string())]).inc();
    }

    pub fn waited(&self, wait: Duration) {
        self.waits.observe(wait.as_secs_f64());
    }

    pub fn needed_kill(&self) {
        self.kills.inc();
    }

    pub fn called(&self, path: &str, took: Duration) {
        self.calls
            .get_or_create_owned(&vec![("method", path.trim_start_matches('/').into())])
            .observe(took.as_secs_f64());
    }

    pub fn register_in(&self, registry: &mut Registry) {
        registry.register(
            "jobs_finished",
            "Jobs, array elements and pipeline tasks that ran and ended",
            self.outcomes.clone(),
        );
        registry.register("queue_wait_seconds", "From a submit to the first start", self.waits.clone());
        registry.register("kills", "Attempts whose processes needed KILL", self.kills.clone());
        registry.register("rpc_seconds", "From a call to the start of its answer", self.calls.clone());
    }
}
