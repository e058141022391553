//! AMD's cards, as their kernel driver (KFD) shows them in sysfs, and as ROCm counts them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use crate::model::gpu_choice::{Driver, ListedCard, ListedDevice, ListedProcess, Vendor};

/// Every process that computes opens it, beside its cards' own nodes.
pub const CONTROL_NODE: &str = "/dev/kfd";
const SYSFS: &str = "/sys/class/kfd/kfd";
/// libdrm's names for cards, by device and revision.
const NAMES: &str = "/usr/share/libdrm/amdgpu.ids";
/// By PCI device id, since a server often lacks that file or has an old one. The later ids are a virtual machine's.
const INSTINCTS: [(&[u64], &str); 12] = [
    (&[0x66a1], "MI50"),
    (&[0x738c], "MI100"),
    (&[0x740f, 0x7410], "MI210"),
    (&[0x7408], "MI250X"),
    (&[0x740c], "MI250X / MI250"),
    (&[0x74a0], "MI300A"),
    (&[0x74a1, 0x74b5], "MI300X OAM"),
    (&[0x74a9], "MI300X HF"),
    (&[0x74a2, 0x74b6], "MI308X OAM"),
    (&[0x74a5, 0x74b9], "MI325X OAM"),
    (&[0x75a0, 0x75b0], "MI350X OAM"),
    (&[0x75a3, 0x75b3], "MI355X OAM"),
];
/// The `gfx_target_version` of Ryzen's graphics, which sysfs does not mark. Ryzen AI Max is bought to compute on, and is not here.
const INTEGRATED: [u64; 11] = [80001, 90002, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110502, 110503];

/// `Absent` unless there is a card that is worth handing out.
pub fn ask(with_processes: bool) -> Driver {
    let mut devices = Vec::new();
    let mut closed = None;
    for (_, folder) in numbered(&Path::new(SYSFS).join("topology/nodes")) {
        let Some(device) = device(&folder, with_processes) else { continue };
        let unopened = [Path::new(CONTROL_NODE)]
            .into_iter()
            .chain(device.node.as_deref())
            .find_map(|node| Some((access(node, AccessFlags::R_OK | AccessFlags::W_OK).err()?, node.to_owned())));
        match unopened {
            // As in a container that was given other cards. ROCm does not count it.
            Some((Errno::ENOENT | Errno::EPERM, _)) => continue,
            // Then ROCm does not start at all.
            Some(refusal) => closed = Some(refusal),
            None => {}
        }
        devices.push(device);
    }
    match closed {
        _ if devices.iter().all(|device| device.is_integrated) => Driver::Absent,
        Some((error, node)) => Driver::Fails(format!(
            "AMD's cards need {}: {}; join its group, often `render`, log in again, and restart the agent",
            node.display(),
            io::Error::from(error)
        )),
        None => Driver::Lists(Vendor::Amd, devices.into_iter().map(ListedCard::Whole).collect()),
    }
}

/// `None` for a CPU's node, and for a card that a device cgroup withholds, whose files cannot be read.
fn device(folder: &Path, with_processes: bool) -> Option<ListedDevice> {
    let gpu_id = number(&folder.join("gpu_id")).filter(|&id| id != 0)?;
    let own = properties(folder);
    let render = format!("renderD{}", own.get("drm_render_minor")?);
    let pci = Path::new("/sys/class/drm").join(&render).join("device");
    let property = |name| own.get(name).copied().unwrap_or(0);
    let banks = numbered(&folder.join("mem_banks"));
    Some(ListedDevice {
        // It begins as ROCm's own, which some cards lack and the partitions of one card may share.
        uuid: format!("GPU-{:016x}-{gpu_id}", property("unique_id")),
        model: Some(model(property("device_id"), &pci)),
        memory: banks.iter().filter_map(|(_, bank)| properties(bank).remove("size_in_bytes")).max(),
        is_integrated: INTEGRATED.contains(&property("gfx_target_version")),
        node: Some(Path::new("/dev/dri").join(render)),
        load: number(&pci.join("gpu_busy_percent")).map(|percent| percent as u32),
        memory_used: number(&pci.join("mem_info_vram_used")),
        processes: with_processes.then(|| processes(gpu_id)),
    })
}

fn model(device_id: u64, pci: &Path) -> String {
    if let Some((_, name)) = INSTINCTS.iter().find(|(ids, _)| ids.contains(&device_id)) {
        return format!("AMD Instinct {name}");
    }
    let revision = text(&pci.join("revision")).trim().trim_start_matches("0x").to_uppercase();
    let key = format!("{device_id:04X},\t{revision},\t");
    let name = text(Path::new(NAMES)).lines().find_map(|line| line.strip_prefix(&key)).map(Into::into);
    name.unwrap_or_else(|| format!("AMD {device_id:04x}"))
}

/// ROCm opens every card that it can see, and makes queues only on those that it computes on.
fn processes(gpu_id: u64) -> Vec<ListedProcess> {
    let has_queue = |process: &Path| {
        numbered(&process.join("queues")).iter().any(|(_, queue)| number(&queue.join("gpuid")) == Some(gpu_id))
    };
    let all = numbered(&Path::new(SYSFS).join("proc")).into_iter();
    all.filter(|(_, process)| has_queue(process)).map(|(pid, _)| ListedProcess { pid, ..Default::default() }).collect()
}

/// The entries of a folder whose names are numbers, in their order.
fn numbered(folder: &Path) -> Vec<(i32, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> =
        entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()))).collect();
    found.sort();
    found
}

fn properties(folder: &Path) -> HashMap<String, u64> {
    let pair = |line: &str| line.split_once(' ').and_then(|(name, value)| Some((name.into(), value.parse().ok()?)));
    text(&folder.join("properties")).lines().filter_map(pair).collect()
}

fn number(file: &Path) -> Option<u64> {
    text(file).trim().parse().ok()
}

fn text(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default()
}
