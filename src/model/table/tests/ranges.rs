//! Ranges that are cancelled while an array runs, against a plain list of how each element must stand.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::model::job::Counts;
use crate::model::range::MemberRange;

/// The array has each even index below this.
const END: u32 = 8000;

#[derive(Debug, Clone)]
enum Event {
    Cancel { first: u32, length: u32 },
    Succeed,
    Restart,
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => (prop_oneof![0..8u32, 0..END], prop_oneof![0..4u32, 1900..5000u32])
            .prop_map(|(first, length)| Event::Cancel { first, length }),
        2 => Just(Event::Succeed),
        1 => Just(Event::Restart),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_range_cancels_each_of_its_elements_once_and_no_other(events in vec(event(), 1..14)) {
        let mut world = World::new(2, "");
        let id = world.submit(array(&format!("0-{}:2", END - 1)));
        let indexes = || (0..END).step_by(2);
        let mut ended = BTreeMap::new();
        for event in events {
            match event {
                Event::Cancel { first, length } => {
                    let range = MemberRange { id, first, last: first + length };
                    let stopping = world.table.cancel_range(range, Cancel::default(), world.now);
                    world.advance();
                    for member in stopping {
                        prop_assert!(world.flights[&member].terminated);
                        world.exit(member, 143);
                    }
                    for index in indexes().filter(|&index| range.contains(Some(index))) {
                        ended.entry(index).or_insert(JobState::Cancelled);
                    }
                }
                Event::Succeed => {
                    if let Some(member) = world.flights.keys().next().copied() {
                        world.exit(member, 0);
                        prop_assert_eq!(ended.insert(member.member.unwrap(), JobState::Succeeded), None);
                    }
                }
                Event::Restart => world.restart(),
            }
            let next = indexes().filter(|index| !ended.contains_key(index)).take(2).map(|index| id.member(index));
            prop_assert_eq!(Vec::from_iter(world.flights.keys().copied()), Vec::from_iter(next));
        }
        for index in indexes() {
            let state = Some(world.state(id.member(index))).filter(|state| state.is_final());
            prop_assert_eq!(state, ended.get(&index).copied());
            prop_assert_eq!(world.table.is_unfinished(id.member(index)), state.is_none());
        }
        let count = |state| ended.values().filter(|&&found| found == state).count() as u64;
        let Counts { cancelled, succeeded, .. } = world.job(id).members.unwrap();
        prop_assert_eq!([cancelled, succeeded], [count(JobState::Cancelled), count(JobState::Succeeded)]);
        prop_assert_eq!(world.state(id) == JobState::Cancelled, ended.len() == indexes().count());
    }
}
