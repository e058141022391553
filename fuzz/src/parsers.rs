//! Fuzzes the parser that `PARSER` names. With `SEEDS` set, it first writes that one's seeds there.

#![no_main]

use std::sync::LazyLock;

use headlet::fuzzing::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let names: Vec<_> = TARGETS.iter().map(|target| target.name).collect();
    let wanted = std::env::var("PARSER").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == wanted).unwrap_or_else(|| panic!("set PARSER to one of {names:?}"))
});

fn write_seeds() {
    if let Some(folder) = std::env::var_os("SEEDS").map(std::path::PathBuf::from) {
        for (number, seed) in TARGET.seeds.iter().enumerate() {
            std::fs::write(folder.join(format!("seed-{number}")), seed).expect("SEEDS is a folder");
        }
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |bytes: &[u8]| (TARGET.run)(bytes));
