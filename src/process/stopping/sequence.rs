//! Who gets TERM, and when. It decides from one look at the tree after another, and does no I/O.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::family::{Family, Place, Role};
use super::seen::{Reaction, Seen};
use crate::model::ids::ProcessId;

/// How long a filter has to end by itself, once nothing writes to it.
const DRAIN: Duration = Duration::from_secs(2);
/// How long a program has to pass its TERM on to a ward, which is stopped meanwhile.
const FORWARDING: Duration = Duration::from_millis(500);
/// How often to look for what no event announces: a pending TERM, or the next program of a script that goes on.
const CLOSE_WATCH: Duration = Duration::from_millis(50);

/// What to do after one look, in the order of the fields.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Round {
    pub stop: Vec<ProcessId>,
    pub term: Vec<ProcessId>,
    /// These get CONT, children before their parents, so that no shell finds a child of its stopped.
    pub resume: Vec<ProcessId>,
    /// These cannot be stopped, and must not see the end of the pipes that they read.
    pub held_open: Vec<ProcessId>,
    /// The programs that are saving.
    pub programs: Vec<Place>,
    /// The next look is due when one of these ends, or at this time.
    pub awaited: Vec<ProcessId>,
    pub due: Option<Instant>,
}

/// The memory between the looks at one tree.
#[derive(Debug)]
pub struct Sequence {
    script_goes_on: bool,
    /// When half of the grace period is over.
    halfway: Instant,
    /// Those of the first look. Nothing waits for a later one, since its parent could make new ones for ever.
    original: HashSet<ProcessId>,
    /// Who has had TERM, and whether they handle it. What is below them is then their own business.
    told: HashMap<ProcessId, bool>,
    /// The shells and launchers that wait for a program below them.
    held: HashSet<ProcessId>,
    /// Those of them that have been stopped.
    paused: HashSet<ProcessId>,
    /// The shells that go on.
    spared: HashSet<ProcessId>,
    /// Who passes a program's output on, and until when they may once it has no more.
    filters: HashMap<ProcessId, Option<Instant>>,
    /// Separate programs that a told one had started, and may pass its TERM on to. While one is stopped, that shows
    /// as pending. Each has the time until which it stays so.
    wards: HashMap<ProcessId, Option<Instant>>,
}

/// What one look has shown.
struct Cast<'a> {
    family: &'a Family<'a>,
    programs: HashSet<Place>,
    /// Those with something below them that must end first.
    waiting: HashSet<Place>,
    feeders: HashSet<Place>,
    now: Instant,
}

impl Sequence {
    /// `told` have had their TERM already, as a warning.
    pub fn new(script_goes_on: bool, halfway: Instant, told: &[ProcessId]) -> Self {
        let (original, held, paused, spared, filters, wards) = Default::default();
        let told = told.iter().map(|&id| (id, true)).collect();
        Self { script_goes_on, halfway, original, told, held, paused, spared, filters, wards }
    }

    pub fn next(&mut self, family: &Family<'_>, now: Instant) -> Round {
        let mut round = Round::default();
        let id = |at: Place| family.all[at].id;
        let is_first = self.original.is_empty();
        if is_first {
            self.original = family.all.iter().map(|seen| seen.id).collect();
        }
        self.attend_to_wards(family, now, &mut round);
        self.filters.retain(|_, until| until.is_none_or(|until| now < until));
        for at in family.filters_of(&self.programs(family)) {
            self.filters.entry(id(at)).or_default();
        }
        let programs = self.programs(family);
        if is_first && self.script_goes_on {
            let around =
                family.above(programs.iter().copied().filter(|&at| family.all[at].reaction != Reaction::Tidies));
            self.spared = around.into_iter().filter(|&at| family.all[at].is_shell).map(id).collect();
        }
        let may_be_awaited = |at: &Place| self.script_goes_on || self.original.contains(&id(*at));
        round.programs = programs.iter().copied().filter(may_be_awaited).collect();
        let awaited = self.awaited(family, &round.programs, now);
        let waiting = family.above(awaited.iter().copied());
        round.awaited = awaited.into_iter().map(id).collect();

        let feeders = family.feeders_of(&round.programs);
        let cast = Cast { family, programs: programs.into_iter().collect(), waiting, feeders, now };
        let mut next: Vec<(Place, bool)> = family.roots.iter().rev().map(|&root| (root, false)).collect();
        while let Some((at, may_wait)) = next.pop() {
            next.extend(self.visit(&cast, at, may_wait, &mut round).into_iter().rev());
        }
        if self.halfway <= now {
            self.tell_stragglers(&cast, &mut round);
        }
        round.resume.extend(round.term.iter().rev());
        round.due = self.due(family, &round, now);
        round
    }

    /// Those that handle TERM and have had it, or are to get it now.
    fn programs(&self, family: &Family<'_>) -> Vec<Place> {
        family.programs(&family.roots, |at| match &family.all[at] {
            seen if self.told.get(&seen.id) == Some(&true) => Some(Role::Program),
            seen if self.told.contains_key(&seen.id) || self.is_plain_filter(seen.id) => Some(Role::Aside),
            seen if self.goes_on(seen) => Some(Role::Transparent),
            // A launcher can no longer be known for one once its command has ended.
            seen => self.held.contains(&seen.id).then_some(Role::Around),
        })
    }

    /// A shell that has turned into its last command is a script no longer.
    fn goes_on(&self, seen: &Seen) -> bool {
        seen.is_shell && self.spared.contains(&seen.id)
    }

    /// One that is beside the program, where a launcher that collects its output is above it.
    fn is_plain_filter(&self, id: ProcessId) -> bool {
        self.filters.contains_key(&id) && !self.held.contains(&id)
    }

    /// Those that the processes above them must wait for. A filter's time starts when it has nothing more coming.
    fn awaited(&mut self, family: &Family<'_>, programs: &[Place], now: Instant) -> Vec<Place> {
        let above = family.above(programs.iter().copied());
        let mut awaited = programs.to_vec();
        for (at, seen @ Seen { id, .. }) in family.all.iter().enumerate() {
            let is_held = self.held.contains(id);
            let is_fed = if is_held { above.contains(&at) } else { family.is_fed(at) };
            if let Some(until) = self.filters.get_mut(id).filter(|_| !is_fed) {
                until.get_or_insert(now + DRAIN);
                awaited.push(at);
            }
            awaited.extend(self.goes_on(seen).then_some(at));
        }
        awaited
    }

    /// Acts on one process. Returns the children to look at, and for each whether it may be left for later.
    fn visit(&mut self, cast: &Cast<'_>, at: Place, may_wait: bool, round: &mut Round) -> Vec<(Place, bool)> {
        let (all, seen) = (cast.family.all, &cast.family.all[at]);
        let children = cast.family.children[at].iter().copied();
        if self.told.contains_key(&seen.id) || self.is_plain_filter(seen.id) {
            return Vec::new();
        }
        if self.goes_on(seen) {
            return children.map(|child| (child, !self.held.contains(&all[child].id))).collect();
        }
        if cast.waiting.contains(&at) {
            self.hold(cast.family, at, round);
            // A script's other programs stand beside the one that is saving. A launcher's are parts of the same work.
            return children.map(|child| (child, !seen.is_shell)).collect();
        }
        let is_program = cast.programs.contains(&at);
        if !is_program && (may_wait || cast.feeders.contains(&at)) {
            return Vec::new();
        }
        if !self.filters.contains_key(&seen.id) {
            self.told.insert(seen.id, is_program);
            round.term.push(seen.id);
        }
        if is_program && !seen.is_shell && !self.held.contains(&seen.id) {
            self.take_wards(cast, at, round);
            return Vec::new();
        }
        // A trap on TERM runs only once the command in the foreground has ended, and has its own plans for the rest.
        let traps = is_program && seen.is_shell && seen.reaction == Reaction::Handles;
        let is_left = |child: &Seen| traps && child.is_in_background && !self.held.contains(&child.id);
        children.filter(|&child| !is_left(&all[child])).map(|child| (child, false)).collect()
    }

    /// Keeps it from going on to its next command when the program below it ends.
    fn hold(&mut self, family: &Family<'_>, at: Place, round: &mut Round) {
        let seen = &family.all[at];
        let is_new = self.held.insert(seen.id);
        if is_new && seen.serves() && !seen.handles_it() && family.is_launcher(at) {
            // Like `conda run`, it may show the program's output only once that has ended.
            self.filters.insert(seen.id, None);
        }
        if self.filters.contains_key(&seen.id) || self.paused.contains(&seen.id) {
            return;
        }
        if seen.serves() && !seen.only_waits {
            round.held_open.push(seen.id);
        } else {
            self.paused.insert(seen.id);
            round.stop.push(seen.id);
        }
    }

    fn take_wards(&mut self, cast: &Cast<'_>, program: Place, round: &mut Round) {
        let family = cast.family;
        let separate: Vec<Place> =
            family.children[program].iter().copied().filter(|&at| !family.is_helper(at)).collect();
        for ward in family.programs(&separate, |_| None).into_iter().map(|at| family.all[at].id) {
            self.wards.insert(ward, Some(cast.now + FORWARDING));
            round.stop.push(ward);
        }
    }

    /// A ward that is not passed the TERM gets one when its parent ends, or else while it still has time to save.
    fn attend_to_wards(&mut self, family: &Family<'_>, now: Instant, round: &mut Round) {
        let wards = std::mem::take(&mut self.wards);
        for Seen { id, has_term_pending, .. } in family.all {
            let Some(&stopped_until) = wards.get(id).filter(|_| !self.told.contains_key(id)) else { continue };
            if *has_term_pending || self.halfway <= now {
                self.told.insert(*id, true);
                if *has_term_pending { &mut round.resume } else { &mut round.term }.push(*id);
            } else {
                round.resume.extend(stopped_until.filter(|&until| until <= now).map(|_| *id));
                self.wards.insert(*id, stopped_until.filter(|&until| now < until));
            }
        }
    }

    /// A program may be waiting for a command that it runs, or for its input, and would not save before KILL. So those
    /// get TERM after all, unless they are its helpers, pass output on, may be serving it, or may be saving themselves.
    fn tell_stragglers(&mut self, cast: &Cast<'_>, round: &mut Round) {
        let (family, all) = (cast.family, cast.family.all);
        let commands_of = |program: Place| {
            let is_separate = move |at: &Place| all[program].is_shell || !family.is_helper(*at);
            family.children[program].iter().copied().filter(is_separate).filter(|&at| !family.is_fed(at))
        };
        let mut tops = Vec::from_iter(round.programs.iter().copied().flat_map(commands_of));
        let outside = cast.feeders.iter().copied().filter(|at| !cast.waiting.contains(at));
        tops.extend(outside.filter(|&at| !family.ancestors(at).any(|above| cast.programs.contains(&above))));
        let is_needed = |&at: &Place| all[at].handles_it() || all[at].handles_user_signal || all[at].has_socket;
        for top in tops.into_iter().filter(|&at| self.original.contains(&all[at].id)) {
            let whole = family.walk(&[top], |_| true);
            if !self.told.contains_key(&all[top].id) && !whole.iter().any(is_needed) {
                let ids = whole.into_iter().map(|at| all[at].id);
                round.term.extend(ids.filter(|&id| self.told.insert(id, false).is_none()));
            }
        }
    }

    fn due(&self, family: &Family<'_>, round: &Round, now: Instant) -> Option<Instant> {
        let script_runs = round.programs.is_empty() && family.all.iter().any(|seen| self.goes_on(seen));
        let watches = script_runs || self.wards.values().any(Option::is_some);
        let times = [watches.then_some(now + CLOSE_WATCH), (now < self.halfway).then_some(self.halfway)];
        times.into_iter().chain(self.filters.values().copied()).flatten().min()
    }
}
