//! Services, with real HTTP servers as their replicas.

mod balancing;
pub mod http;
mod lifecycle;
mod neighbours;
mod outliving;
mod redirects;
mod scaling;
mod standards;
mod updates;

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::harness::*;

pub static SERVER: LazyLock<PathBuf> = LazyLock::new(|| compiled("serve/server.c"));

/// Writes `NAME.yaml`: a service whose replicas answer with `NAME` and their number.
pub fn write_service(sandbox: &Sandbox, name: &str, fields: &str) -> String {
    let probe = "{path: /health, initial_delay_seconds: 30, endpoint_probe_interval_seconds: 0.1, consecutive_failure_threshold_timeout: 600}";
    let probe = if fields.contains("readiness_probe") { String::new() } else { format!("readiness_probe: {probe}, ") };
    let run = format!("(setsid fixture linger helper-$HEADLET_REPLICA_ID &); exec {} {name}", SERVER.display());
    sandbox.write(&format!("{name}.yaml"), format!("service: {{{probe}{fields}}}\nrun: {run}\n"));
    format!("{name}.yaml")
}

/// Starts the service `s`, and returns its address.
#[track_caller]
fn up(sandbox: &Sandbox, name: &str, fields: &str) -> String {
    let printed = sandbox.headlet(&["serve", "up", &write_service(sandbox, name, fields), "--name", "s"]).ok();
    printed.trim_end().strip_prefix("http://").unwrap().into()
}

#[track_caller]
fn status(sandbox: &Sandbox) -> Value {
    sandbox.headlet(&["serve", "status", "s", "--json"]).json()
}

#[track_caller]
fn await_status(sandbox: &Sandbox, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    awaited(what, || Some(status(sandbox)).filter(&holds))
}

fn replica(status: &Value, id: u64) -> &Value {
    list(&status["replicas"]).iter().find(|replica| replica["id"] == id).unwrap_or(&Value::Null)
}

#[track_caller]
pub fn balancer(sandbox: &Sandbox) -> Process {
    let running = || Process::find(status(sandbox)["balancer_pid"].as_i64()? as i32).filter(|found| found.is_alive());
    awaited("the balancer", running)
}

/// The process that listens.
#[track_caller]
fn server(sandbox: &Sandbox, id: u64) -> Process {
    let variable = format!("HEADLET_REPLICA_ID={id}\0");
    let is_it = |process: &Process| {
        let environment = std::fs::read(format!("/proc/{}/environ", process.pid)).unwrap_or_default();
        process.command_line().starts_with(SERVER.to_str().unwrap())
            && String::from_utf8_lossy(&environment).contains(&variable)
    };
    awaited("the server", || sandbox.processes().into_iter().find(is_it))
}
