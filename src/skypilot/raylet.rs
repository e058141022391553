//! What SkyPilot's Ray was told about this node, as its raylet's command line and environment show it.
//!
//! SkyPilot tells Ray how many GPUs there are, and its tasks inherit the raylet's environment. A
//! native job must find the same.

use std::os::unix::fs::MetadataExt;

use super::processes::RAYS_FOLDER;
use crate::model::environment::Environment;
use crate::model::resources::Gpu;
use crate::model::units::Amount;
use crate::process::identity::{self, Process};
use crate::process::tree;

pub struct Raylet {
    pub process: Process,
    arguments: Vec<String>,
    environment: Environment,
}

impl Raylet {
    pub fn find() -> Option<Self> {
        let user = nix::unistd::geteuid().as_raw();
        let is_skypilots = |pid| {
            let is_own = std::fs::metadata(format!("/proc/{pid}")).is_ok_and(|process| process.uid() == user);
            is_own && identity::is_marked(pid, RAYS_FOLDER)
        };
        let mut raylets = tree::all_processes().filter(|stat| stat.comm == "raylet");
        let process = raylets.find_map(|stat| Process::open_if(stat.pid, |_| is_skypilots(stat.pid)))?;
        let arguments = procfs::process::Process::new(process.id.pid).and_then(|raylet| raylet.cmdline()).ok()?;
        Some(Self { environment: identity::environment(process.id.pid), process, arguments })
    }

    fn option(&self, name: &str) -> Option<&str> {
        self.arguments.iter().find_map(|word| word.strip_prefix("--")?.strip_prefix(name)?.strip_prefix('='))
    }

    fn resource(&self, name: &str) -> Option<f64> {
        let list: Vec<&str> = self.option("static_resource_list")?.split(',').collect();
        list.chunks_exact(2).find(|pair| pair[0] == name)?[1].parse().ok()
    }

    pub fn address(&self) -> Option<&str> {
        self.option("node_ip_address")
    }

    pub fn cpus(&self) -> Option<Amount> {
        self.resource("CPU").and_then(Amount::from_f64)
    }

    /// `None` if it has none, so that any which Ray was not told of are still found.
    pub fn gpus(&self) -> Option<Vec<Gpu>> {
        let count = self.resource("GPU").filter(|&count| count >= 1.0)? as usize;
        let ids: Vec<String> =
            match ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"].iter().find_map(|name| self.environment.get(name)) {
                Some(visible) => visible.to_string_lossy().split(',').take(count).map(Into::into).collect(),
                None => (0..count).map(|index| index.to_string()).collect(),
            };
        crate::model::resources::parse_gpus(&ids.join(",")).ok()
    }

    /// What Ray's workers start with.
    pub fn workers_environment(&self) -> Environment {
        // Ray preloads its allocator for the raylet alone.
        let is_preloaded = self.environment.get("RAY_LD_PRELOAD").is_some();
        self.environment.without(|name| is_preloaded && name == "LD_PRELOAD")
    }
}
