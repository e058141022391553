//! The parsers that take text from outside, each as a function of any bytes. None may panic, and
//! what one accepts must read back the same. `fuzz/` explores them, and a seeded test runs them.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use crate::fit::model::{machine_type, parse_quantity, parse_shape};
use crate::model::time::parse_duration;
use crate::model::units::{format_size, parse_size};
use crate::model::{admission, resources};
use crate::process::protocol::{self, FromWorker, ToWorker};
use crate::{Amount, ArraySpec, Environment, GpuRequest, JobRef, TaskFile, TaskFileOptions};

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Inputs that it accepts, to start from.
    pub seeds: &'static [&'static [u8]],
}

pub const TARGETS: &[Target] = &[
    Target {
        name: "sizes",
        run: sizes,
        seeds: &[b"16GB", b"1.5 Gi", b"0.25", b"129e6", b"4CPU--16GB--V100:1", b"a3-highgpu-8g"],
    },
    Target { name: "durations", run: |bytes| _ = parse_duration(&text(bytes)), seeds: &[b"1h30m", b"500ms", b"2.5d"] },
    Target { name: "arrays", run: arrays, seeds: &[b"0-99%4", b"1,3,10-20:5", b"7.3"] },
    Target {
        name: "accelerators",
        run: accelerators,
        seeds: &[b"A100-80GB:8", b"NVIDIA:40GB+:2", b"0.5", b"0=A100,1=T4"],
    },
    Target { name: "task_files", run: task_file, seeds: TASK_FILES },
    #[cfg(feature = "skypilot")]
    Target {
        name: "pickles",
        run: |bytes| _ = crate::skypilot::pickle::Object::unpickled(bytes),
        seeds: &[b"cm\nC\n(I7\nF1.5\ncm\nE\n(Vj\ntRtR}(Va\nK\x01ub."],
    },
    Target {
        name: "worker_messages",
        run: worker_messages,
        seeds: &[b"\0\0\0\x05\xa4Exit", b"\0\0\0\x09\x81\xa6Signal\x0f"],
    },
    Target {
        name: "proc",
        run: proc_files,
        seeds: &[
            b"A=1\0B=\0",
            b"7 (a) b) S 1 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 9 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 17 0 0 0 0 0 0",
        ],
    },
];

const TASK_FILES: &[&[u8]] = &[
    b"name: a\nenvs: &e {X: 1, Y: true}\nsecrets: *e\nworkdir: $X\nfile_mounts: {/a: ~/b}\nnum_nodes: 2\nrun: |\n  echo\n",
    b"resources: {cpus: 2+, memory: 4x, any_of: [{accelerators: {L4:1, T4:2}}], autostop: 5m, job_recovery: {max_restarts_on_errors: 2}}",
    b"name: p\nexecution: parallel\nprimary_tasks: [a]\n---\nname: a\nrun: x\n---\nname: b\nrun: y\n",
    b"service: {readiness_probe: {path: /, post_data: {a: [1]}}, replica_policy: {min_replicas: 1}, ports: 80}\nrun: x\n",
];

fn text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

fn reads_back<T: FromStr + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse().ok().as_ref(), Some(&value), "{text:?} is shown as {value}");
    Some(value)
}

fn sizes(bytes: &[u8]) {
    let text = text(bytes);
    let _ = (parse_size(&text).map(format_size), parse_quantity(&text), parse_shape(&text), machine_type(&text));
    reads_back::<Amount>(&text);
}

fn arrays(bytes: &[u8]) {
    reads_back::<JobRef>(&text(bytes));
    if let Some(array) = reads_back::<ArraySpec>(&text(bytes)) {
        assert!(array.count() > 0 && array.first_from(0).is_some());
    }
}

fn accelerators(bytes: &[u8]) {
    let _ = resources::parse_gpus(&text(bytes));
    reads_back::<GpuRequest>(&text(bytes));
}

fn task_file(bytes: &[u8]) {
    let options =
        TaskFileOptions { base_dir: "/base".into(), home_dir: Some("/home".into()), ..TaskFileOptions::default() };
    if let Ok(file) = TaskFile::parse(bytes, "task.yaml", &options) {
        assert_eq!(admission::validate(&file.spec), Ok(()));
    }
}

fn worker_messages(bytes: &[u8]) {
    let _ = (protocol::receive::<ToWorker>(bytes), protocol::receive::<FromWorker>(bytes));
    let _ = (protocol::decode::<ToWorker>(bytes), protocol::decode::<crate::process::record::Record>(bytes));
}

fn proc_files(bytes: &[u8]) {
    let environment = Environment::from_block(bytes);
    assert!(environment.iter().count() <= bytes.len());
    let _ = crate::process::identity::parse_stat(bytes);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    #[test]
    fn a_stat_line_that_is_cut_short_is_refused() {
        for line in ["7 (a) \x0b", "7 (a) \u{a0}", "\u{a0} (a) S 1", "7 (a)", "(a) S 1", ""] {
            assert!(crate::process::identity::parse_stat(line.as_bytes()).is_none(), "{line:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 400, rng_seed: prop::test_runner::RngSeed::Fixed(3), ..Default::default() })]

        #[test]
        fn no_parser_panics_on_a_damaged_input(seed: Index, edits in prop::collection::vec((any::<Index>(), 0..3usize, "[0-9]{0,22}|[ -~\n\0]{0,3}|.?"), 0..4)) {
            for target in TARGETS {
                let mut input = seed.get(target.seeds).to_vec();
                for (at, length, text) in &edits {
                    let at = at.index(input.len() + 1);
                    input.splice(at..(at + length).min(input.len()), text.bytes());
                }
                (target.run)(&input);
            }
        }
    }
}
