//! Workers outlive agents, so what a released version wrote must still be understood, and be said as it was.
//!
//! `tests/fixtures/protocol-1` has every message, written by the first release. Its files never change.

use std::collections::BTreeMap;

use headlet::OsText;
use headlet::internal::protocol::{self, FromSpawner, FromWorker, SpawnerSetup, ToWorker};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A message as it is on the wire, whatever Rust calls its parts.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(untagged)]
enum Value {
    Nil,
    Switch(bool),
    Count(u64),
    Negative(i64),
    Fraction(f64),
    List(Vec<Value>),
    Fields(BTreeMap<String, Value>),
    Text(OsText),
}

/// Fields may have been added, but none may be gone or different.
fn assert_keeps(released: &Value, today: &Value, path: &str) {
    match (released, today) {
        (Value::Fields(released), Value::Fields(today)) => {
            for (name, value) in released {
                let path = format!("{path}.{name}");
                assert_keeps(value, today.get(name).unwrap_or_else(|| panic!("{path} is gone")), &path);
            }
        }
        (Value::List(released), Value::List(today)) if released.len() == today.len() => {
            for (index, (released, today)) in released.iter().zip(today).enumerate() {
                assert_keeps(released, today, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(released, today, "{path} has changed"),
    }
}

fn golden(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/protocol-1/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn assert_frames_kept<Message: Serialize + DeserializeOwned>(name: &str, count: usize) {
    let frames = golden(name);
    let mut rest = frames.as_slice();
    for index in 0..count {
        let path = format!("{name}[{index}]");
        let released: Value = protocol::receive(rest).unwrap();
        let message: Message =
            protocol::receive(&mut rest).unwrap_or_else(|error| panic!("{path} is refused: {error}\n{released:?}"));
        let today: Value = protocol::receive(protocol::frame(&message).unwrap().as_slice()).unwrap();
        assert_keeps(&released, &today, &path);
    }
    assert!(rest.is_empty(), "{name} has more than {count} frames");
}

#[test]
fn released_orders_to_a_worker_are_kept() {
    assert_frames_kept::<ToWorker>("to-worker.frames", 7);
}

#[test]
fn released_news_from_a_worker_is_kept() {
    assert_frames_kept::<FromWorker>("from-worker.frames", 24);
}

#[test]
fn released_news_from_the_spawner_is_kept() {
    assert_frames_kept::<FromSpawner>("from-spawner.frames", 4);
}

#[test]
fn the_spawners_released_argument_is_kept() {
    let json = golden("spawner-setup.json");
    let setup: SpawnerSetup = serde_json::from_slice(&json).unwrap();
    let today = serde_json::to_vec(&setup).unwrap();
    assert_keeps(&serde_json::from_slice(&json).unwrap(), &serde_json::from_slice(&today).unwrap(), "setup");
}
