use super::*;
use crate::model::units::{Amount, GIB};

#[test]
fn quantities_are_read_as_kubernetes_spells_them() {
    let read = ["2", "1500m", "0.5", "16Gi", "1Ki", "129e6", "129M", "1E3", "1E", "+2k", "500000u"].map(parse_quantity);
    let meant = [2.0, 1.5, 0.5, 16.0 * GIB as f64, 1024.0, 129e6, 129e6, 1e3, 1e18, 2e3, 0.5];
    assert_eq!(read, meant.map(Some));
    assert_eq!(["", "Gi", "1GB", "1K", "1i", "-1", "1e999", "1é"].map(parse_quantity), [None; 8]);
}

#[test]
fn a_machine_types_name_gives_its_size() {
    let size = |name| {
        let machine = machine_type(name);
        (machine.cpus.map(Amount::as_f64), machine.memory.map(|bytes| bytes / GIB), machine.gpus.len())
    };
    assert_eq!(size("n1-standard-8"), (Some(8.0), Some(30), 0));
    assert_eq!(size("c3-highmem-22-lssd"), (Some(22.0), Some(176), 0));
    assert_eq!(size("n2-custom-6-20480"), (Some(6.0), Some(20), 0));
    assert_eq!(size("g2-standard-48"), (Some(48.0), Some(192), 4));
    assert_eq!(size("a3-highgpu-8g"), (Some(208.0), Some(1872), 8));
    assert_eq!(size("z9-standard-4"), (None, None, 0));
}

#[test]
fn a_gang_needs_as_many_nodes_as_it_has_ranks() {
    let machine = |name: &str, count| Machine { name: name.into(), count, ..machine_type("g2-standard-8") };
    let verdict = |shape, nodes, growth| {
        let task = TaskSpec { resources: parse_shape(shape).unwrap(), nodes, ..TaskSpec::default() };
        Cluster { nodes: vec![machine("a", 1), machine("b", 1)], growth }.fit(&task).verdict
    };
    let pool = || Growth::Pools { pools: vec![machine("more", 2)], cap: None };
    assert_eq!(
        [2, 4, 5].map(|nodes| verdict("8CPU--32GB--L4:1", nodes, pool())),
        [Verdict::FitsNow, Verdict::FitsAfterScaling, Verdict::CannotFit]
    );
    assert_eq!(verdict("1CPU--1GB--20GB+:1", 1, Growth::Fixed), Verdict::FitsNow);
    assert_eq!(verdict("1CPU--1GB--L40S:1", 1, Growth::Fixed), Verdict::CannotFit);
    assert_eq!(verdict("9CPU--1GB", 1, Growth::Opaque("it".into())), Verdict::FitsAfterScaling);
    assert_eq!(verdict("9CPU--1GB", 1, Growth::Unknown("why".into())), Verdict::Unknown);
}

#[test]
fn what_a_label_leaves_out_is_not_guessed() {
    for (label, sure, open, ruled_out) in [
        ("A100", "A100 40GB+ 2", "A100-80GB A100-40GB 80GB 41GB+ A100-SXM", "A100-32GB 81GB+ H100 A10"),
        ("A100-80G", "A100-80GB 80GB", "A100-80GB-SXM", "A100-40GB"),
        ("V100", "V100 16GB+", "V100-32GB V100-16GB-PCIe", "40GB+"),
        ("H100", "H100 80GB+", "H100-80GB H100-NVL H100-SXM H100-MEGA", "H200 141GB"),
        ("NVIDIA-H100-PCIe", "H100-80GB", "", "H100-SXM H100-NVL"),
        ("T4", "T4-16GB 16GB", "NVIDIA-T4", "T4-32GB L4"),
        ("MI300X", "MI300X", "MI300X-192GB 100GB+", "H100 1g.18gb"),
        ("RTX-6000", "RTX6000", "RTX6000-Ada", "A6000"),
        ("RTX", "", "A6000 RTX6000-Ada", "A100"),
    ] {
        for (requests, answer) in [(sure, Some(true)), (open, None), (ruled_out, Some(false))] {
            for request in requests.split_whitespace() {
                let gpus = gpus_of(Some(label), None, 1);
                assert_eq!(will_do(&request.parse().unwrap(), &gpus[0]), answer, "{request} on {label}");
            }
        }
    }
}
