//! What a job takes from the process that submitted it, besides its directory and environment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ids::ProcessId;
use super::named_enum;

/// The value of a limit that is not set, as the kernel writes it.
pub const UNLIMITED: u64 = u64::MAX;

named_enum! {
    /// One of `ulimit`'s limits, by the name that `prlimit` gives it.
    LimitName, "a resource limit" {
        AddressSpace = "as",
        Core = "core",
        Cpu = "cpu",
        Data = "data",
        FileSize = "fsize",
        LockedMemory = "memlock",
        MessageQueues = "msgqueue",
        Nice = "nice",
        OpenFiles = "nofile",
        Processes = "nproc",
        RealTimePriority = "rtprio",
        RealTime = "rttime",
        PendingSignals = "sigpending",
        Stack = "stack",
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub soft: u64,
    pub hard: u64,
}

/// What a child inherits from a process.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessSettings {
    pub niceness: i32,
    /// One that is not listed is left as it is.
    pub limits: BTreeMap<LimitName, Limit>,
    /// The cores that it may run on. Empty for any.
    pub cores: Vec<u32>,
}

/// The process that a tied job ends with.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TiedTo {
    pub process: ProcessId,
    /// The boot and the namespaces in which that id holds.
    pub scope: String,
}

/// The most that an agent can give to its jobs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ceiling {
    pub is_shared: bool,
    pub least_niceness: i32,
    pub limits: BTreeMap<LimitName, u64>,
}

impl ProcessSettings {
    /// What a job with these settings cannot be given, as notes for its submitter.
    pub fn shortfalls(&self, ceiling: &Ceiling) -> Vec<String> {
        let advice = match ceiling.is_shared {
            true => "an admin can change that in the agent's unit",
            false => "to change that, run `headlet shutdown` (jobs go on) and start the agent from this shell",
        };
        let mut notes = Vec::new();
        if self.niceness < ceiling.least_niceness {
            notes.push(format!(
                "the job gets niceness {}, not your {}, since the agent may not lower its own; {advice}",
                ceiling.least_niceness, self.niceness
            ));
        }
        for (name, limit) in &self.limits {
            if let Some(most) = ceiling.limits.get(name).filter(|&&most| most < limit.soft) {
                let wanted = if limit.soft == UNLIMITED { "unlimited".into() } else { limit.soft.to_string() };
                notes.push(format!(
                    "the job's {name} limit is {most}, not your {wanted}, since that is the agent's hard limit; {advice}"
                ));
            }
        }
        notes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_beyond_the_agent_is_noted() {
        let ceiling = Ceiling { is_shared: false, least_niceness: 5, limits: [(LimitName::OpenFiles, 512)].into() };
        let notes = |niceness, soft| {
            let limits = [(LimitName::OpenFiles, Limit { soft, hard: 4096 })].into();
            ProcessSettings { niceness, limits, cores: Vec::new() }.shortfalls(&ceiling)
        };
        assert_eq!(notes(5, 512), [""; 0]);
        let beyond = notes(0, 513);
        assert!(
            beyond[0].contains("niceness 5, not your 0") && beyond[1].contains("nofile limit is 512, not your 513")
        );
    }
}
