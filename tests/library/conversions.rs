//! Values come back from the wire as they went in.

use std::fmt::Debug;

use headlet::internal::{Wire, proto};
use headlet::{Info, Job, JobSpec, Request, ServiceSpec, ServiceStatus, Summary};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// What a field may be changed to. Each type takes some of them.
fn leaf() -> impl Strategy<Value = Value> {
    let choices = json!([
        null, true, false, "é", [255, 1], ["0", "1"], {"A": "b"}, "2026-01-02T03:04:05.000006Z", "7.3", "A100:2", "USR1@1m",
        "main", "wait", "serial", "parallel", {"array": "0-9%2"}, {"argv": ["a", [255]]}, {"shell": "x"}, {"path": "/p"},
        {"git": {"url": "u", "reference": "r"}}, "failed", "cancelled", "ready", "pool", "round_robin", "short", "cgroup",
        "jobs", "127.0.0.1:80", ["7.3"], {"kind": "killed", "detail": 9}, {"set": {"idle_seconds": 60, "down": true}}, "off",
    ]);
    prop_oneof![
        3 => proptest::sample::select(choices.as_array().unwrap().clone()),
        1 => (1..1000).prop_map(Value::from),
    ]
}

fn paths(value: &Value, here: &str) -> Vec<String> {
    let below: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, value)| (name.clone(), value)).collect(),
        Value::Array(items) => items.iter().enumerate().map(|(index, value)| (index.to_string(), value)).collect(),
        _ => Vec::new(),
    };
    below.into_iter().flat_map(|(name, value)| paths(value, &format!("{here}/{name}"))).chain([here.into()]).collect()
}

/// The fields are found through serde, so one that a conversion forgets fails here without being listed.
fn survives<T, P>(seed: Value)
where
    T: Wire<P> + Serialize + DeserializeOwned + Clone + Debug,
    P: prost::Message + Default,
{
    let start = serde_json::to_value(serde_json::from_value::<T>(seed).unwrap()).unwrap();
    let changes = proptest::collection::vec((proptest::sample::select(paths(&start, "")), leaf()), 0..400);
    let config =
        ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, failure_persistence: None, ..Default::default() };
    let result = TestRunner::new(config).run(&changes, |changes| {
        let mut value: T = serde_json::from_value(start.clone()).unwrap();
        for (path, leaf) in changes {
            let mut changed = serde_json::to_value(&value).unwrap();
            if let Some(field) = changed.pointer_mut(&path) {
                *field = leaf;
            }
            value = serde_json::from_value(changed).unwrap_or(value);
        }
        let bytes = value.clone().encode().encode_to_vec();
        let back = <T as Wire<P>>::decode(P::decode(&bytes[..]).unwrap()).unwrap();
        // The wire also says whether a kill mode was chosen, which any but the default was.
        let shown = |value: &T| serde_json::to_string(value).unwrap().replace(r#""has_chosen_kill_mode":true,"#, "");
        prop_assert_eq!(shown(&back), shown(&value));
        Ok(())
    });
    result.unwrap();
}

#[test]
fn what_is_submitted_survives() {
    let task = json!({"storage": [{"tuning": {"a": "b"}}], "image": "i", "mounts": [{"source": "a", "destination": "b"}], "fallbacks": [{}], "retry": {"only_on": [1], "always_on": [2]}});
    let hook = json!({"run": "x", "events": ["stop"], "timeout_seconds": 1});
    survives::<JobSpec, proto::JobSpec>(json!({"tasks": [task], "hooks": [hook]}));
    survives::<ServiceSpec, proto::ServiceSpec>(serde_json::to_value(ServiceSpec::default()).unwrap());
}

#[test]
fn what_is_answered_survives() {
    let counts = serde_json::to_value(headlet::Counts::default()).unwrap();
    survives::<Job, proto::Job>(
        json!({"attempts": [{"ranks": [{}]}], "ranks": [{}], "survivors": [1], "members": counts}),
    );
    survives::<Summary, proto::Summary>(json!({"members": counts}));
    survives::<Info, proto::Info>(serde_json::to_value(Info::default()).unwrap());
    let mut status = ServiceStatus::default();
    status.replicas.push(Default::default());
    survives::<ServiceStatus, proto::ServiceStatus>(serde_json::to_value(status).unwrap());
    let at = "2026-01-02T03:04:05Z";
    survives::<Request, proto::Request>(
        json!({"id": "7", "name": "n", "lane": "long", "state": "running", "submitted_at": at}),
    );
}
