//! What the name of a Compute Engine machine type says of its size.

use super::{Machine, Tpu, gpus_of};
use crate::model::units::{Amount, GIB, MIB};

/// GiB for each vCPU, in the standard, highmem and highcpu classes.
fn memory_ratios(family: &str) -> Option<[f64; 3]> {
    Some(match family {
        "n1" => [3.75, 6.5, 0.9],
        "e2" | "n2" | "n2d" | "t2a" | "t2d" => [4.0, 8.0, 1.0],
        "n4" | "c2" | "c2d" | "c3" | "c3d" | "c4a" | "g2" | "h3" => [4.0, 8.0, 2.0],
        "c4" => [3.75, 7.75, 2.0],
        "c4d" => [3.875, 7.875, 1.875],
        _ => return None,
    })
}

/// The model, and the vCPUs and GiB that come with each GPU.
fn per_gpu(family: &str, class: &str) -> Option<(&'static str, u64, u64)> {
    Some(match (family, class) {
        ("a2", "highgpu") => ("A100-40GB", 12, 85),
        ("a2", "megagpu") => ("A100-40GB", 6, 85),
        ("a2", "ultragpu") => ("A100-80GB", 12, 170),
        ("a3", "highgpu" | "edgegpu") => ("H100-80GB-SXM", 26, 234),
        ("a3", "megagpu") => ("H100-MEGA-80GB-SXM", 26, 234),
        ("a3", "ultragpu") => ("H200-141GB", 28, 369),
        ("a4", "highgpu") => ("B200", 28, 496),
        _ => return None,
    })
}

/// CPUs and memory are `None` for a type that is not known here.
pub fn machine_type(name: &str) -> Machine {
    let mut machine = Machine::default();
    let size = size_and_accelerators(name, &mut machine);
    machine.cpus = size.map(|(cpus, _)| Amount::from_millis(cpus.saturating_mul(1000)));
    Machine { memory: size.map(|(_, memory)| memory), ..machine }
}

fn size_and_accelerators(name: &str, machine: &mut Machine) -> Option<(u64, u64)> {
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    match name.split('-').collect::<Vec<_>>()[..] {
        ["e2", "micro"] => Some((2, GIB)),
        ["e2", "small"] => Some((2, 2 * GIB)),
        ["e2", "medium"] => Some((2, 4 * GIB)),
        ["custom", cpus, mib, ..] | [_, "custom", cpus, mib, ..] => Some((number(cpus)?, number(mib)? * MIB)),
        [family, _, chips, ..] if family.starts_with("ct") || family.starts_with("tpu") => {
            machine.tpu = Some(Tpu::named(family, number(chips.strip_suffix('t')?)?, None));
            None
        }
        [family, class, gpus, ..] if gpus.ends_with('g') => {
            let (model, cpus, gib) = per_gpu(family, class)?;
            let gpus = number(gpus.trim_end_matches('g')).filter(|&gpus| gpus <= 16)?;
            machine.gpus = gpus_of(Some(model), None, gpus);
            Some((cpus * gpus, gib * gpus * GIB))
        }
        [family, class, cpus, ..] => {
            let class = ["standard", "highmem", "highcpu"].iter().position(|known| *known == class)?;
            let cpus = number(cpus)?;
            if family == "g2" {
                machine.gpus = gpus_of(Some("L4"), None, if cpus % 24 == 0 { cpus / 12 } else { 1 });
            }
            Some((cpus, (memory_ratios(family)?[class] * cpus as f64 * GIB as f64) as u64))
        }
        _ => None,
    }
}
