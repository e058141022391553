//! What this machine has.

pub mod kfd;
mod nvml;
pub mod probe;

use std::path::Path;
use std::sync::OnceLock;

use procfs::Current;

use super::cgroup;
use crate::model::environment::Environment;
use crate::model::error::{Doing, Result};
use crate::model::gpu_choice::{self, Chosen};
use crate::model::resources::Gpu;
use crate::model::units::Amount;

/// Where a client finds its token. No job, hook or handler inherits it.
pub const TOKEN_VARIABLE: &str = "HEADLET_TOKEN";

/// Names this boot. `HEADLET_BOOT_ID` replaces it where the kernel's outlives the processes, as
/// it does when a container is restarted.
pub fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    let id = std::env::var("HEADLET_BOOT_ID").or_else(|_| std::fs::read_to_string(PATH));
    Ok(id.doing(format_args!("read {PATH}"))?.trim().into())
}

/// This process's environment, without what is meant for it alone.
pub fn environment() -> Environment {
    std::env::vars_os().filter(|(name, _)| name != TOKEN_VARIABLE && name != "NOTIFY_SOCKET").collect()
}

static FOR_JOBS: OnceLock<Environment> = OnceLock::new();

/// For a job that brings none of its own.
pub fn environment_for_jobs() -> Environment {
    FOR_JOBS.get().cloned().unwrap_or_else(environment)
}

/// For an agent that some command happened to start: such jobs get what a login would, and the way to this agent.
pub fn keep_environment_from_jobs(home: &Path) {
    let user = super::users::name_of(nix::unistd::geteuid().as_raw());
    let path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let mut plain = Environment::from_iter([("USER", &*user), ("LOGNAME", &user), ("PATH", path)]);
    plain.set("HOME", std::env::home_dir().unwrap_or_else(|| "/".into()));
    plain.set("HEADLET_HOME", home);
    FOR_JOBS.get_or_init(|| plain);
}

/// The CPUs in this process's affinity mask, or its cgroups' quota if that is less.
pub fn cpus() -> Amount {
    let mask = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0));
    let allowed = mask.map(|mask| (0..nix::sched::CpuSet::count()).filter(|&cpu| mask.is_set(cpu) == Ok(true)).count());
    let allowed = allowed.unwrap_or_else(|_| std::thread::available_parallelism().map_or(1, usize::from)) as u64;
    let v2 = tightest(None, |group| match numbers(&group.join("cpu.max"))[..] {
        [quota, period] => quota.saturating_mul(1000).checked_div(period),
        _ => None,
    });
    let v1 = tightest(Some("cpu"), |group| {
        let [quota, period] = ["cpu.cfs_quota_us", "cpu.cfs_period_us"].map(|file| numbers(&group.join(file)).pop());
        quota?.saturating_mul(1000).checked_div(period?)
    });
    // Under a quota of less than one CPU, a job that asks for the default must still fit.
    Amount::from_millis([v2, v1].into_iter().flatten().fold(allowed * 1000, u64::min).max(1000))
}

/// All memory, and what is free now, within this process's cgroup limits.
pub fn memory() -> (u64, u64) {
    let machine = procfs::Meminfo::current();
    let (total, free) = machine.map_or((0, 0), |info| (info.mem_total, info.mem_available.unwrap_or(info.mem_free)));
    let v2 = tightest(None, |group| numbers(&group.join("memory.max")).pop());
    let v1 = tightest(Some("memory"), |group| numbers(&group.join("memory.limit_in_bytes")).pop());
    let total = [v2, v1].into_iter().flatten().fold(total, u64::min);
    (total, free.min(total))
}

/// The GPUs to hand out. The driver is asked through `program`, unless none are wanted.
pub fn gpus(declared: Option<&[Gpu]>, program: &Path) -> Chosen {
    if declared.is_some_and(<[Gpu]>::is_empty) {
        return Chosen::default();
    }
    gpu_choice::choose(declared, &environment(), &probe::ask(program))
}

/// The least limit among this process's cgroup and those above it.
fn tightest(controller: Option<&str>, limit: impl Fn(&Path) -> Option<u64>) -> Option<u64> {
    cgroup::own(controller)?.ancestors().take_while(|group| group.join("cgroup.procs").exists()).filter_map(limit).min()
}

/// The words of a file that are numbers, which `max` and `-1` are not.
fn numbers(file: &Path) -> Vec<u64> {
    std::fs::read_to_string(file).unwrap_or_default().split_whitespace().filter_map(|word| word.parse().ok()).collect()
}
