//! The real actors, wired as in an agent, around fake workers that die or hang, a store that fails or stalls, and a clock that
//! the test owns.
//!
//! `HEADLET_SIMULATION_SEED=N` plays that one history and prints it. `HEADLET_SIMULATION_HISTORIES` says how many to play.

mod history;
mod machine;
mod scenes;
mod world;

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};

use self::history::play;
use self::machine::Sabotage;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

#[test]
fn every_history_keeps_the_promises() {
    if let Some(seed) = setting("HEADLET_SIMULATION_SEED") {
        play(seed, None, true);
        return;
    }
    let histories = setting("HEADLET_SIMULATION_HISTORIES").unwrap_or(2000);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let faults = AtomicUsize::new(0);
    let followers = AtomicUsize::new(0);
    let keeps_them = |seed| {
        let played = catch_unwind(|| play(seed, None, false));
        let played = played.inspect(|played| _ = followers.fetch_add(played.followers, Ordering::Relaxed));
        played.map(|played| faults.fetch_add(played.faults, Ordering::Relaxed)).is_ok()
    };
    let share = |first: usize| (first as u64..histories).step_by(threads).find(|&seed| !keeps_them(seed));
    let failed: Vec<u64> = std::thread::scope(|scope| {
        let playing: Vec<_> = (0..threads).map(|first| scope.spawn(move || share(first))).collect();
        playing.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failed.is_empty(), "replay these with HEADLET_SIMULATION_SEED: {failed:?}");
    let followers = followers.into_inner();
    assert!(histories < 100 || followers > 0, "no history had a lease");
    println!("{histories} histories, with {} faults, and {followers} tasks that followed another", faults.into_inner());
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..30 {
        assert_eq!(play(seed, None, false).trace, play(seed, None, false).trace, "seed {seed}");
    }
}

#[test]
fn faults_that_are_put_in_on_purpose_are_found() {
    for (sabotage, complaint) in [
        (Sabotage::StartIsNotRecorded, "twice"),
        (Sabotage::FollowerIsNotRecorded, "twice"),
        (Sabotage::LeftoversSurvive, "processes"),
        (Sabotage::KillIsIgnored, "was not told to end"),
        (Sabotage::FailureReadsAsSuccess, "did not succeed"),
        (Sabotage::DiskForgets, "was acknowledged"),
        (Sabotage::HungWorkerSurvives, "outlasted a forced cancel"),
    ] {
        let finds_it = |seed| {
            let panic = catch_unwind(|| play(seed, Some(sabotage), false)).err();
            panic.is_some_and(|panic| panic.downcast_ref::<String>().is_some_and(|text| text.contains(complaint)))
        };
        assert!((0..500).any(finds_it), "{sabotage:?} went unnoticed");
    }
}
