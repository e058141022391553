//! The source keeps to the layout in `docs/architecture.md`.

use std::fs;
use std::path::{Path, PathBuf};

/// Each may import only those before it, so there is no cycle.
const LAYERS: [&str; 22] = [
    "model",
    "store",
    "process",
    "actors",
    "gpus",
    "ties",
    "fit",
    "snapshot",
    "mounts",
    "containers",
    "autostop",
    "ray",
    "serve",
    "taskfile",
    "agent",
    "wire",
    "sharing",
    "services",
    "skypilot",
    "client",
    "runtime",
    "cli",
];
const CORE: usize = 4;
const FEATURE_WORDS: [&str; 7] = ["ray", "gang", "replica", "service", "skypilot", "skylet", "autostop"];
/// These declare the public values that a job, an operation and an error are made of, whose names are released.
const PUBLIC_VALUES: [&str; 6] = ["autostop.rs", "error.rs", "job.rs", "operation.rs", "spec.rs", "task_spec.rs"];
/// A stored table's name, the module of one of those files, and systemd's own word.
const EXCEPTIONS: [&str; 5] = ["TABLE services", "FROM services", "INTO services", "mod autostop;", "\".service\""];

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn files_in(folder: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(files_in(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            found.push((path, text));
        }
    }
    found
}

/// In lower case, with `snake_case` and `CamelCase` taken apart.
fn words(line: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (before, letter) in " ".chars().chain(line.chars()).zip(line.chars()) {
        spaced.extend((before.is_lowercase() && letter.is_uppercase()).then_some(' '));
        spaced.push(if letter.is_alphabetic() { letter.to_ascii_lowercase() } else { ' ' });
    }
    spaced.replace("sky pilot", "skypilot").split_whitespace().map(|word| word.trim_end_matches('s').into()).collect()
}

#[test]
fn nothing_lies_loose() {
    for entry in fs::read_dir(source()).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(LAYERS.iter().chain(&["lib.rs", "main.rs", "fuzzing.rs"]).any(|known| *known == name), "{name}");
    }
}

#[test]
fn imports_point_one_way() {
    for (position, layer) in LAYERS.iter().enumerate().take(LAYERS.len() - 1) {
        for (path, text) in files_in(&source().join(layer)) {
            for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
                // A name at the crate's root could be from any layer.
                for import in line.split("crate::").skip(1) {
                    let named = import.split("::").next().unwrap().trim_matches(['{', '}', ';']);
                    assert!(
                        named.split(", ").all(|from| LAYERS[..=position].contains(&from)),
                        "{}: {line}",
                        path.display()
                    );
                }
            }
        }
    }
}

#[test]
fn loops_are_written_as_loops() {
    for (path, text) in files_in(&source()) {
        assert!(!text.contains(".for_each(|"), "{}: write `for` or `if let`", path.display());
    }
}

#[test]
fn the_core_names_no_feature() {
    for (path, text) in LAYERS[..CORE].iter().flat_map(|layer| files_in(&source().join(layer))) {
        if PUBLIC_VALUES.iter().any(|name| path.ends_with(Path::new("model").join(name))) {
            continue;
        }
        for line in text.lines().filter(|line| !EXCEPTIONS.iter().any(|exception| line.contains(exception))) {
            assert!(
                !words(line).iter().any(|word| FEATURE_WORDS.contains(&word.as_str())),
                "{}: {line}",
                path.display()
            );
        }
    }
}
