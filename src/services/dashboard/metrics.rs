//! What Prometheus is told.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::actors::metrics::{Labels, Metrics};
use crate::agent::info::Info;
use crate::model::info::GpuUse;
use crate::serve::model::ServiceStatus;

/// In the OpenMetrics text format.
pub fn render(counted: &Metrics, info: &Info, services: &[ServiceStatus]) -> String {
    let mut registry = Registry::with_prefix("headlet");
    counted.register_in(&mut registry);
    let mut gauge = |name, help, values: Vec<(Labels, f64)>| {
        let family = Family::<Labels, Gauge<f64, std::sync::atomic::AtomicU64>>::default();
        for (labels, value) in values {
            let _ = family.get_or_create_owned(&labels).set(value);
        }
        registry.register(name, help, family);
    };
    let load = &info.load;
    let capacity = &info.capacity;
    let one = |value| vec![(Vec::new(), value)];
    let by_resource = |values: [f64; 3]| {
        ["cpus", "memory_bytes", "gpus"]
            .into_iter()
            .zip(values)
            .map(|(name, value)| (vec![("resource", name.into())], value))
            .collect()
    };
    gauge("jobs_unfinished", "Jobs that are not final; an array counts once", one(load.unfinished as f64));
    gauge("queue_depth", "Jobs, array elements and pipeline tasks that wait", one(load.waiting as f64));
    gauge("jobs_running", "Attempts that hold resources", one(load.running as f64));
    gauge(
        "capacity",
        "What the agent may hand out",
        by_resource([capacity.cpus.as_f64(), capacity.memory as f64, capacity.gpus.len() as f64]),
    );
    gauge(
        "free",
        "What it has not",
        by_resource([load.free_cpus.as_f64(), load.free_memory as f64, load.free_gpus.as_f64()]),
    );
    let lanes = info.executor.lanes.iter().flat_map(|status| {
        let counts = [
            ("idle", status.using.idle),
            ("busy", status.using.busy + status.using.bursting),
            ("waiting", status.using.waiting),
        ];
        counts.map(|(state, count)| (vec![("lane", status.lane.to_string()), ("state", state.into())], count as f64))
    });
    gauge("pool_workers", "The executor pool's workers, and the requests that wait for one", lanes.collect());
    let mut by_gpu = |name, help, value: fn(&GpuUse) -> Option<f64>| {
        gauge(
            name,
            help,
            info.gpu_use.iter().filter_map(|gpu| Some((vec![("gpu", gpu.id.clone())], value(gpu)?))).collect(),
        );
    };
    by_gpu("gpu_load_ratio", "How much of the last moment it spent computing", |gpu| {
        Some(f64::from(gpu.load?) / 100.0)
    });
    by_gpu("gpu_memory_used_bytes", "Its memory that is in use", |gpu| Some(gpu.memory_used? as f64));
    by_gpu("gpu_strangers", "Processes that use it and belong to no job that holds it", |gpu| {
        Some(gpu.strangers.len() as f64)
    });
    let holders = info.gpu_use.iter().flat_map(|gpu| {
        gpu.holders.iter().map(|holder| {
            // `job` is Prometheus's own label.
            let labels = vec![
                ("gpu", gpu.id.clone()),
                ("job_id", holder.job.to_string()),
                ("user", label(holder.user.as_deref().unwrap_or_default())),
            ];
            (labels, f64::from(u8::from(holder.is_idle)))
        })
    });
    gauge("gpu_held_idle", "For each job that holds a GPU, 1 if it leaves that idle", holders.collect());
    let ready = services.iter().map(|service| (vec![("service", label(&service.name))], f64::from(service.ready)));
    gauge("replicas_ready", "By service or pool", ready.collect());
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

/// The encoder escapes nothing, and a directory's user names look like `LAB\alice`.
fn label(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"")
}
