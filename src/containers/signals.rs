//! Signals for a container's processes, which get them by the same rules as any other job's.
//!
//! They may be another user's and nowhere below the worker, so a script in the container does the looking and sending.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use memchr::memmem;
use nix::sys::signal::Signal;
use procfs::process::Stat;

use super::arguments::CONTROL;
use super::engine::Engine;
use crate::model::ids::ProcessId;
use crate::process::attendant::Attendant;
use crate::process::identity::{self, Group};
use crate::process::stopping::{Family, Seen, Sequence};
use crate::process::sys;

/// What `look.sh` prints before each process, and before its command line.
const NEXT_PROCESS: &[u8] = b"\0\0\0\nstat\n";
const WORDS: &[u8] = b"\nwords\n";
/// For the engine to pass a signal on.
pub const SECONDS: u64 = 30;
/// Each look runs the engine, so they grow rarer while nothing happens.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Gives TERM to all in turn, and returns when none is left or at the deadline.
pub fn stop_in_turn(engine: &Engine, script_goes_on: bool, deadline: Option<Instant>) {
    let mut sequence = Sequence::new(script_goes_on, Instant::now() + engine.plan.grace / 2, &[]);
    let mut orders = Vec::new();
    let mut pause = FIRST_PAUSE;
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        let all = Vec::from_iter(look(engine, &orders, Signal::SIGTERM).into_iter().map(|(_, seen)| seen));
        if all.is_empty() {
            return;
        }
        let round = sequence.next(&Family::of(&all), Instant::now());
        orders = sending(&round.stop, Signal::SIGSTOP);
        orders.extend((!orders.is_empty()).then(|| "pause".into()));
        orders.extend(sending(&round.term, Signal::SIGTERM).into_iter().chain(sending(&round.resume, Signal::SIGCONT)));
        pause = if orders.is_empty() { (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE) } else { Duration::ZERO };
        std::thread::sleep(pause);
    }
}

/// Signals the step's programs, as a warning does.
pub fn to_programs(engine: &Engine, signal: Signal) {
    let all = Vec::from_iter(step_tree(engine, signal).into_iter().map(|(seen, _)| seen));
    let warned = Vec::from_iter(Family::of(&all).warned().into_iter().map(|at| all[at].id));
    look(engine, &sending(&warned, signal), signal);
}

/// The step's group may have no id in the container, and then bash leaves it. So this goes by the session.
pub fn to_group(engine: &Engine, signal: Signal) {
    let members = step_tree(engine, signal).into_iter().filter_map(|(seen, is_member)| is_member.then_some(seen.id));
    let members = Vec::from_iter(members);
    look(engine, &sending(&members, signal), signal);
}

pub fn to_first(engine: &Engine, signal: Signal) {
    look(engine, &Vec::from_iter(step_pid(engine).map(|pid| format!("{}:{pid}", signal as i32))), signal);
}

fn step_pid(engine: &Engine) -> Option<i32> {
    fs::read_to_string(engine.control.file("step")).ok()?.trim().parse().ok()
}

/// The step's first process and those below it, each with whether it is in the step's session.
fn step_tree(engine: &Engine, signal: Signal) -> Vec<(Seen, bool)> {
    let (stats, all): (Vec<Stat>, Vec<Seen>) = look(engine, &[], signal).into_iter().unzip();
    let first = step_pid(engine);
    let Some(step) = stats.iter().position(|stat| Some(stat.pid) == first) else { return Vec::new() };
    let below = Family::of(&all).walk(&[step], |_| true).into_iter();
    below.map(|at| (all[at].clone(), stats[at].session == stats[step].session)).collect()
}

fn sending(to: &[ProcessId], signal: Signal) -> Vec<String> {
    to.iter().map(|id| format!("{}:{}", signal as i32, id.pid)).collect()
}

/// Carries out the orders, and returns the processes. A container that has ended has none.
fn look(engine: &Engine, orders: &[String], signal: Signal) -> Vec<(Stat, Seen)> {
    let file = engine.control.file("seen");
    let _ = fs::remove_file(&file);
    let mut exec = engine.command(["exec", &engine.name, "sh", &format!("{CONTROL}/look.sh")]);
    exec.args(orders).stdout(Stdio::null()).stderr(Stdio::null());
    // A worker that is ending the task would otherwise send TERM to the engine too.
    if let Ok(script) = Attendant::start(Some(&mut exec))
        && sys::readable([Some(script.ended())], Some(engine.patience(SECONDS).limit)) == [false]
        && let Some(group) = Group::led_by(script.process.id.pid)
    {
        group.signal(Signal::SIGKILL);
    }
    parse(&fs::read(file).unwrap_or_default(), signal)
}

fn parse(printed: &[u8], signal: Signal) -> Vec<(Stat, Seen)> {
    let starts: Vec<usize> = memmem::find_iter(printed, NEXT_PROCESS).chain([printed.len()]).collect();
    let entries = starts.windows(2).map(|pair| &printed[pair[0] + NEXT_PROCESS.len()..pair[1]]);
    entries.filter_map(|entry| parse_process(entry, signal)).collect()
}

fn parse_process(entry: &[u8], signal: Signal) -> Option<(Stat, Seen)> {
    let (facts, words) = entry.split_at(memmem::find(entry, WORDS)?);
    let facts = String::from_utf8_lossy(facts);
    let stat = identity::parse_stat(facts.lines().next()?.as_bytes()).filter(identity::is_live)?;
    // As `ls -l` shows a link: its mode first, and last its name and its target.
    let links = || facts.lines().filter_map(|line| line.split_once(" -> "));
    let file = links().find(|(link, _)| link.ends_with("/exe")).map(|(_, target)| target.into());
    let mut seen = Seen::new(&stat, file, signal);
    seen.note_words(&words[WORDS.len()..]);
    seen.note_status(&facts);
    for (link, target) in links() {
        seen.note_descriptor(link.rsplit(' ').next()?, target, || link.starts_with("lr"));
    }
    Some((stat, seen))
}
