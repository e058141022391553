use super::variables::{VISIBLE_GPUS, list_of};
use super::*;
use crate::model::resources::parse_gpus;

fn device(uuid: &str, model: &str) -> ListedDevice {
    ListedDevice { uuid: uuid.into(), model: Some(model.into()), ..ListedDevice::default() }
}

fn two_cards() -> Driver {
    let cards = vec![ListedCard::Whole(device("GPU-000", "A100")), ListedCard::Whole(device("GPU-111", "T4"))];
    Driver::Lists(Vendor::Nvidia, cards)
}

/// A card for each letter: `!` is lost, and `/` is cut into one slice.
fn cards(vendor: Vendor, letters: &str) -> Driver {
    let card = |letter| match letter {
        '!' => ListedCard::Lost("off the bus".into()),
        '/' => ListedCard::Sliced { uuid: "GPU-b".into(), slices: vec![device("MIG-s", "1g")] },
        _ => ListedCard::Whole(ListedDevice { is_integrated: letter == 'i', ..device(&format!("GPU-{letter}"), "") }),
    };
    Driver::Lists(vendor, letters.chars().map(card).collect())
}

/// Each GPU as `id=model`, and then the problems.
fn chosen(declared: Option<&str>, visible: Option<&str>, driver: &Driver) -> (String, usize) {
    let env = visible.map(|list| (VISIBLE_GPUS, list)).into_iter().collect();
    let chosen = choose(declared.map(|list| parse_gpus(list).unwrap()).as_deref(), &env, driver);
    let shown = |gpu: &Gpu| format!("{}={}", gpu.id, gpu.model.as_deref().unwrap_or_default());
    (chosen.gpus.iter().map(shown).collect::<Vec<_>>().join(" "), chosen.problems.len())
}

/// After the driver has given each of these answers, each GPU as `id=what a job is given`.
fn followed(answers: &[Driver]) -> String {
    let mut gpus = Vec::new();
    for driver in answers {
        gpus = choose(None, &Environment::default(), driver).after(&gpus, driver).gpus;
    }
    let name = |gpu: &Gpu| if gpu.fault.is_some() { "!".into() } else { list_of(std::slice::from_ref(&gpu.id), &gpus) };
    gpus.iter().map(|gpu| format!("{}={}", gpu.id, name(gpu))).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_declaration_beats_the_environment_which_beats_the_driver() {
    assert_eq!(chosen(None, None, &two_cards()), ("0=A100 1=T4".into(), 0));
    assert_eq!(chosen(None, Some("GPU-11,-1,0"), &two_cards()), ("GPU-11=T4".into(), 0));
    assert_eq!(chosen(Some("1,own=L4"), Some("0"), &two_cards()), ("1=T4 own=L4".into(), 0));
    assert_eq!(chosen(None, Some(""), &two_cards()), (String::new(), 0));
}

#[test]
fn nothing_makes_more_gpus_than_a_driver_lists() {
    assert_eq!(chosen(None, Some("0,1,2,3"), &two_cards()), ("0=A100 1=T4".into(), 1));
    assert_eq!(chosen(None, Some("1,5,0"), &two_cards()), ("1=T4".into(), 1));
    assert_eq!(chosen(None, Some("1,GPU-1,01"), &two_cards()), ("1=T4".into(), 0));
    assert_eq!(chosen(Some("4,MIG-aa,1"), None, &two_cards()), ("1=T4".into(), 2));
    assert_eq!(chosen(None, Some("0,1"), &Driver::Absent), ("0= 1=".into(), 0));
    assert_eq!(chosen(Some("4"), None, &Driver::Absent), ("4=".into(), 0));
}

#[test]
fn only_a_declaration_outlasts_a_failing_driver() {
    let driver = Driver::Fails("mismatch".into());
    assert_eq!(chosen(None, Some("0,1"), &driver), (String::new(), 1));
    assert_eq!(chosen(Some("0"), None, &driver), ("0=".into(), 1));
}

#[test]
fn a_sliced_card_stands_for_its_slices_by_any_name() {
    let sliced = |uuid: &str, slices| ListedCard::Sliced { uuid: uuid.into(), slices };
    let cards = vec![sliced("GPU-0", vec![device("MIG-a", "1g"), device("MIG-b", "2g")]), sliced("GPU-1", vec![])];
    let driver = Driver::Lists(Vendor::Nvidia, cards);
    assert_eq!(chosen(None, None, &driver), ("MIG-a=1g MIG-b=2g".into(), 1));
    assert_eq!(chosen(Some("MIG-b,0"), None, &driver), ("MIG-b=2g MIG-a=1g".into(), 0));
    assert_eq!(chosen(None, Some("GPU-0,MIG-GPU-1/2/0"), &driver), ("MIG-a=1g MIG-b=2g MIG-GPU-1/2/0=".into(), 0));
}

#[test]
fn a_card_keeps_its_id_whatever_becomes_of_the_others() {
    for (answers, then) in [
        ("abc a!c", "0=0 1=! 2=GPU-c"),
        ("abc a!c abc", "0=0 1=1 2=2"),
        ("!bc abc", "0=0 1=1 2=2"),
        ("abc bc", "0=! 1=0 2=1"),
        ("abc a/c", "0=0 MIG-s=MIG-s 2=GPU-c"),
        ("a/c a!c", "0=0 MIG-s=! 2=GPU-c"),
        ("a/c abc", "0=0 1=1 2=2"),
    ] {
        let drivers: Vec<Driver> = answers.split(' ').map(|letters| cards(Vendor::Nvidia, letters)).collect();
        assert_eq!(followed(&drivers), then, "{answers}");
    }
    for silent in [Driver::Hangs("10s".into()), Driver::Fails("mismatch".into()), Driver::Absent] {
        assert_eq!(followed(&[two_cards(), silent]), "0=! 1=!");
    }
}

#[test]
fn one_list_never_mixes_indexes_and_uuids() {
    let gpus = choose(None, &Environment::default(), &cards(Vendor::Nvidia, "ab!d")).gpus;
    let list = |ids: [&str; 2]| list_of(&ids.map(Into::into), &gpus);
    assert_eq!([list(["0", "1"]), list(["1", "3"])], ["0,1", "GPU-b,GPU-d"]);
}

#[test]
fn hips_list_counts_within_rocrs() {
    let given = |env: &[(&str, &str)]| {
        let gpus = choose(None, &env.iter().copied().collect(), &cards(Vendor::Amd, "aibc")).gpus;
        list_of(&gpus.iter().map(|gpu| gpu.id.clone()).collect::<Vec<_>>(), &gpus)
    };
    assert_eq!(given(&[]), "0,2,3");
    assert_eq!(given(&[("ROCR_VISIBLE_DEVICES", "GPU-c,1")]), "3,1");
    assert_eq!(given(&[("ROCR_VISIBLE_DEVICES", "2,3"), ("HIP_VISIBLE_DEVICES", "1,2"), (VISIBLE_GPUS, "0")]), "3");
    assert_eq!(given(&[(VISIBLE_GPUS, "2")]), "2");
}
