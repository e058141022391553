//! Limits, niceness, cores and umask: reading a caller's, giving them to a job, and shedding them.
//!
//! Here "this process" is strictly its calling thread, which Linux gives a niceness and cores of its own.

use std::cmp::Ordering;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;
use rustix::process::{getpriority_process, setpriority_process};

use super::sys;
use crate::model::caller::{Ceiling, Limit, LimitName, ProcessSettings, UNLIMITED};

const ME: Pid = Pid::from_raw(0);
const CAP_SYS_NICE: u64 = 1 << 23;
const CAP_SYS_RESOURCE: u64 = 1 << 24;

fn resource(name: LimitName) -> Resource {
    match name {
        LimitName::AddressSpace => Resource::RLIMIT_AS,
        LimitName::Core => Resource::RLIMIT_CORE,
        LimitName::Cpu => Resource::RLIMIT_CPU,
        LimitName::Data => Resource::RLIMIT_DATA,
        LimitName::FileSize => Resource::RLIMIT_FSIZE,
        LimitName::LockedMemory => Resource::RLIMIT_MEMLOCK,
        LimitName::MessageQueues => Resource::RLIMIT_MSGQUEUE,
        LimitName::Nice => Resource::RLIMIT_NICE,
        LimitName::OpenFiles => Resource::RLIMIT_NOFILE,
        LimitName::Processes => Resource::RLIMIT_NPROC,
        LimitName::RealTimePriority => Resource::RLIMIT_RTPRIO,
        LimitName::RealTime => Resource::RLIMIT_RTTIME,
        LimitName::PendingSignals => Resource::RLIMIT_SIGPENDING,
        LimitName::Stack => Resource::RLIMIT_STACK,
    }
}

fn limit(name: LimitName) -> Option<Limit> {
    getrlimit(resource(name)).ok().map(|(soft, hard)| Limit { soft, hard })
}

/// Sets a limit, within the hard one if that may not be raised.
fn set_limit(name: LimitName, wanted: Limit) {
    if setrlimit(resource(name), wanted.soft, wanted.hard).is_err()
        && let Some(Limit { hard, .. }) = limit(name)
    {
        let _ = setrlimit(resource(name), wanted.soft.min(hard), hard);
    }
}

fn core_set(cores: impl Iterator<Item = usize>) -> CpuSet {
    let mut set = CpuSet::new();
    for core in cores {
        let _ = set.set(core);
    }
    set
}

/// This process's own.
pub fn current() -> ProcessSettings {
    let allowed = sched_getaffinity(ME).unwrap_or_default();
    ProcessSettings {
        niceness: getpriority_process(None).unwrap_or(0),
        limits: LimitName::ALL.iter().filter_map(|&name| Some((name, limit(name)?))).collect(),
        cores: (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).map(|core| core as u32).collect(),
    }
}

/// Unlike the system call, this reads the mask without changing it under other threads.
pub fn current_umask() -> Option<u32> {
    procfs::process::Process::myself().ok()?.status().ok()?.umask
}

/// The most that this process's descendants can be given. A shared agent's have none of its privileges by then.
pub fn ceiling(is_shared: bool) -> Ceiling {
    let own = current();
    let capabilities = procfs::process::Process::myself().and_then(|me| me.status()).map_or(0, |status| status.capeff);
    // In a user namespace, root's capabilities cover neither niceness nor hard limits.
    let is_real = std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains(&u32::MAX.to_string()));
    let has = |capability: u64| !is_shared && is_real && capabilities & capability != 0;
    let lowest_allowed = 20 - own.limits.get(&LimitName::Nice).map_or(0, |limit| limit.hard.min(40)) as i32;
    let limits = own.limits.into_iter().map(|(name, limit)| (name, limit.hard));
    Ceiling {
        is_shared,
        least_niceness: if has(CAP_SYS_NICE) { -20 } else { own.niceness.min(lowest_allowed) },
        limits: limits.filter(|_| !has(CAP_SYS_RESOURCE)).collect(),
    }
}

/// Whether an agent that this process started could give its jobs more than that one can, and nothing less.
pub fn has_more_room_than(agent: i32) -> bool {
    let compared = |&name: &LimitName| Some(limit(name)?.hard.cmp(&sys::hard_limit_of(agent, resource(name))?));
    let Some(mut own) = LimitName::ALL.iter().map(compared).collect::<Option<Vec<_>>>() else { return false };
    let Ok(agents) = getpriority_process(rustix::process::Pid::from_raw(agent)) else { return false };
    if agents <= 0 && !own.contains(&Ordering::Greater) {
        return false;
    }
    let ceiling = ceiling(false);
    if ceiling.limits.is_empty() {
        // This user may raise any.
        own.clear();
    }
    own.push(agents.max(0).cmp(&ceiling.least_niceness.max(0)));
    own.contains(&Ordering::Greater) && !own.contains(&Ordering::Less)
}

/// Gives up what this process inherited from whoever started it, as far as it may. Call it before
/// any thread is started.
pub fn shed() {
    umask(Mode::from_bits_truncate(0o022));
    for name in [LimitName::AddressSpace, LimitName::Cpu, LimitName::Data, LimitName::FileSize, LimitName::RealTime] {
        set_limit(name, Limit { soft: UNLIMITED, hard: UNLIMITED });
    }
    for name in [LimitName::Processes, LimitName::Nice] {
        if let Some(Limit { hard, .. }) = limit(name) {
            set_limit(name, Limit { soft: hard, hard });
        }
    }
    for (name, usual) in [(LimitName::OpenFiles, 1024), (LimitName::Stack, 8 << 20)] {
        if let Some(Limit { soft, hard }) = limit(name) {
            set_limit(name, Limit { soft: soft.max(usual), hard: hard.max(usual) });
        }
    }
    sys::reset_scheduling();
    let _ = setpriority_process(None, ceiling(false).least_niceness.max(0));
    // The kernel narrows this to the cores of the cpuset.
    let _ = sched_setaffinity(ME, &core_set(0..CpuSet::count()));
    let _ = std::fs::write("/proc/self/oom_score_adj", "0");
}

/// How a job's processes differ from their worker.
#[derive(Clone)]
pub struct ChildSettings {
    umask: Mode,
    limits: Vec<(LimitName, Limit)>,
    niceness: Option<i32>,
    cores: Option<CpuSet>,
}

impl ChildSettings {
    pub fn new(umask: Mode, caller: Option<&ProcessSettings>, worker: &ProcessSettings) -> Self {
        let caller = caller.unwrap_or(worker);
        let differing = caller.limits.iter().filter(|(name, limit)| worker.limits.get(name) != Some(limit));
        // An agent that was pinned on purpose keeps its jobs on its own cores.
        let cores: Vec<u32> = worker.cores.iter().copied().filter(|core| caller.cores.contains(core)).collect();
        let is_narrower = !cores.is_empty() && cores != worker.cores;
        Self {
            umask,
            limits: differing.map(|(&name, &limit)| (name, limit)).collect(),
            niceness: Some(caller.niceness).filter(|&niceness| niceness != worker.niceness),
            cores: is_narrower.then(|| core_set(cores.iter().map(|&core| core as usize))),
        }
    }

    /// Runs in the child before `execve`, so it only makes system calls. What fails was said at submit.
    pub fn apply(&self) {
        umask(self.umask);
        for &(name, wanted) in &self.limits {
            set_limit(name, wanted);
        }
        if let Some(niceness) = self.niceness {
            let _ = setpriority_process(None, niceness);
        }
        if let Some(cores) = &self.cores {
            let _ = sched_setaffinity(ME, cores);
        }
    }
}
