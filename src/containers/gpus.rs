//! What gives a container its task's GPUs, and no others.

use std::ffi::OsStr;
use std::path::Path;

use super::ContainerEngine;
use crate::model::environment::Environment;
use crate::model::gpu_choice::Driver;
use crate::model::gpu_choice::variables::GPU_LISTS;
use crate::model::rewriting::ASSIGNED_GPUS;
use crate::process::machine::{kfd, probe};
use crate::process::{gpu_claims, identity};

/// Those that CUDA opens beside its cards' own. A machine need not have them all.
const NVIDIAS_CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];
/// CUDA's images ask NVIDIA's runtime for every GPU.
const NONE_BY_THE_IMAGE: &str = "--env=NVIDIA_VISIBLE_DEVICES=void";

/// A task's GPUs, on the machine that runs its container.
#[derive(Default)]
pub struct ContainerGpus {
    names: Vec<String>,
    driver: Driver,
    /// A gang's rank has none.
    worker: Option<i32>,
}

impl ContainerGpus {
    /// For the step that starts the container.
    pub fn of_this_step() -> Self {
        let names = assigned(&std::env::vars_os().collect());
        if names.is_empty() {
            return Self::default();
        }
        let worker = identity::ancestors().find(|stat| stat.comm == "headlet-worker").map(|worker| worker.pid);
        Self { names, driver: probe::ask(Path::new(probe::OWN_PROGRAM)), worker }
    }

    /// Whether it has any that need NVIDIA's toolkit.
    pub fn are_nvidias(&self) -> bool {
        !self.names.is_empty() && !self.driver.is_amds()
    }

    /// Options of `create`.
    pub fn options(&self, engine: ContainerEngine) -> Vec<String> {
        self.options_where(engine, Path::exists)
    }

    fn options_where(&self, engine: ContainerEngine, exists: impl Fn(&Path) -> bool) -> Vec<String> {
        let Self { names, driver, worker } = self;
        let (mut options, mut nodes) = match engine {
            _ if names.is_empty() => return vec![NONE_BY_THE_IMAGE.into()],
            _ if driver.is_amds() => (vec![NONE_BY_THE_IMAGE.into()], vec![Path::new(kfd::CONTROL_NODE)]),
            // Docker does not know of what NVIDIA's hook allows, so `systemctl daemon-reload` revokes all but the named nodes.
            ContainerEngine::Docker => {
                (vec![format!(r#"--gpus="device={}""#, names.join(","))], NVIDIAS_CONTROL_NODES.map(Path::new).into())
            }
            // CDI names the nodes itself.
            ContainerEngine::Podman => {
                let cards = names.iter().map(|name| format!("--device=nvidia.com/gpu={name}"));
                ([NONE_BY_THE_IMAGE.into()].into_iter().chain(cards).collect(), Vec::new())
            }
        };
        if !nodes.is_empty() {
            let devices = names.iter().flat_map(|name| driver.devices_named(name));
            nodes.extend(devices.filter_map(|(_, device)| device.node.as_deref()));
            // Slices share their card's.
            nodes.sort();
            nodes.dedup();
        }
        options
            .extend(nodes.into_iter().filter(|node| exists(node)).map(|node| format!("--device={}", node.display())));
        options.extend(worker.map(|worker| format!("--tmpfs={}:ro,size=4k", gpu_claims::container_mark(worker))));
        options
    }

    /// A sentence to add if the container does not start, with its leading full stop.
    pub fn advice(&self, engine: ContainerEngine) -> &'static str {
        match engine {
            _ if !self.are_nvidias() => "",
            ContainerEngine::Podman => {
                ". For GPUs it needs `nvidia-ctk cdi generate` to have been run, and before podman 5 with \
                 `--feature-flag no-additional-gids-for-device-nodes`"
            }
            ContainerEngine::Docker => ". For GPUs it needs the NVIDIA Container Toolkit",
        }
    }
}

/// Each list of GPUs that the step has in `env`, as it is in the container. That has no others, so they count from 0.
pub fn lists_inside(env: &Environment) -> Environment {
    let list = Vec::from_iter((0..assigned(env).len()).map(|index| index.to_string())).join(",");
    GPU_LISTS.into_iter().filter(|name| env.get(name).is_some()).map(|name| (name, &list)).collect()
}

fn assigned(env: &Environment) -> Vec<String> {
    let assigned = env.get(ASSIGNED_GPUS).and_then(OsStr::to_str).unwrap_or_default();
    assigned.split(',').filter(|gpu| !gpu.is_empty()).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::gpu_choice::{ListedCard, ListedDevice, Vendor};

    /// On a machine whose cards have these nodes, and that has not loaded `nvidia-modeset`.
    fn line(engine: ContainerEngine, vendor: Vendor, nodes: [&str; 2], names: &[&str]) -> String {
        let card = |node: &str| {
            ListedCard::Whole(ListedDevice {
                uuid: format!("GPU-{node}"),
                node: Some(node.into()),
                ..Default::default()
            })
        };
        let names = names.iter().map(|&name| name.into()).collect();
        let gpus = ContainerGpus { names, driver: Driver::Lists(vendor, nodes.map(card).into()), worker: Some(7) };
        gpus.options_where(engine, |node| !node.ends_with("nvidia-modeset")).join(" ")
    }

    #[test]
    fn docker_is_given_the_nodes_of_nvidias_cards_by_their_minor_numbers() {
        let line = |engine, names| line(engine, Vendor::Nvidia, ["/dev/nvidia5", "/dev/nvidia0"], names);
        assert_eq!(
            line(ContainerEngine::Docker, &["0"]),
            "--gpus=\"device=0\" --device=/dev/nvidia-uvm --device=/dev/nvidia-uvm-tools --device=/dev/nvidia5 \
             --device=/dev/nvidiactl --tmpfs=/.headlet-worker-7:ro,size=4k"
        );
        let podman = line(ContainerEngine::Podman, &["0", "1"]);
        assert!(podman.contains("=void --device=nvidia.com/gpu=0 --device=nvidia.com/gpu=1 --tmpfs"), "{podman}");
        assert_eq!(line(ContainerEngine::Docker, &[]), NONE_BY_THE_IMAGE);
    }

    #[test]
    fn amds_cards_need_only_their_nodes() {
        for engine in [ContainerEngine::Docker, ContainerEngine::Podman] {
            let line = line(engine, Vendor::Amd, ["/dev/dri/renderD128", "/dev/dri/renderD136"], &["1"]);
            assert!(line.contains("=void --device=/dev/dri/renderD136 --device=/dev/kfd --tmpfs"), "{line}");
        }
        let outside = [(ASSIGNED_GPUS, "3,5"), ("CUDA_VISIBLE_DEVICES", "3,5"), ("HIP_VISIBLE_DEVICES", "3,5")];
        let inside = [("CUDA_VISIBLE_DEVICES", "0,1"), ("HIP_VISIBLE_DEVICES", "0,1")];
        assert_eq!(lists_inside(&outside.into_iter().collect()), inside.into_iter().collect());
    }
}
