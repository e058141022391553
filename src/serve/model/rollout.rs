//! Getting from the replicas that there are to those that are wanted, without a gap in service.

use std::cmp::Reverse;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Replica, ReplicaState, Service, UpdateMode, World};
use crate::model::ids::JobId;
use crate::model::time::{Now, Timestamp};

/// How many rounds of failures end a version: fewer if its replicas never get ready.
const ROUNDS_UNREADY: u32 = 4;
const ROUNDS: u32 = 8;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// A replica that has served this long has shown that its version works.
const STABLE_AFTER: Duration = Duration::from_secs(60);
/// Failures this far apart are not one after another.
const FORGIVEN_AFTER: Duration = Duration::from_secs(600);

/// Whether another replica could start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Room {
    Now,
    /// Only if older replicas make way.
    InPlace,
    /// Not until other jobs end.
    Later,
}

/// The wanted version's run of failures. Replicas that were up at the same time make one round.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FailureRounds {
    rounds: u32,
    /// The last replica that was launched before the latest round ended.
    up_to: u32,
    at: Timestamp,
    #[serde(skip)]
    retry_at: Duration,
}

impl FailureRounds {
    /// For an end that is not held against the version, and may still come again at once.
    pub(super) fn pause(&mut self, now: Now) {
        self.retry_at = self.retry_at.max(now.uptime + FIRST_BACKOFF);
    }
}

impl Service {
    pub(super) fn target(&self) -> usize {
        (self.needed + self.spec().scaling.spare).saturating_sub(self.given_way) as usize
    }

    /// The active replicas of the wanted version, or those of the others.
    pub(super) fn active(&self, wanted: bool) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().filter(move |one| one.state.is_active() && (one.version == self.version) == wanted)
    }

    pub(super) fn ready(&self, wanted: bool) -> impl Iterator<Item = &Replica> {
        self.active(wanted).filter(|replica| replica.state == ReplicaState::Ready)
    }

    fn switches_at_once(&self) -> bool {
        self.mode == UpdateMode::BlueGreen && !self.in_place && !self.is_pool()
    }

    /// Whether the wanted version's replicas get no requests yet, even if they are ready.
    fn holds_back(&self) -> bool {
        self.switches_at_once() && self.ready(false).next().is_some()
    }

    /// The replicas that get requests.
    pub fn serving(&self) -> impl Iterator<Item = &Replica> {
        let new_must_wait = self.holds_back();
        self.ready(false).chain(self.ready(true).filter(move |_| !new_must_wait))
    }

    /// Before the wanted version is left: its replicas that were held back must not begin to serve
    /// merely because they have become old ones.
    pub(super) fn retire_those_held_back(&mut self) {
        if self.holds_back() {
            for replica in self.replicas.iter_mut().filter(|replica| replica.version == self.version) {
                replica.retire();
            }
        }
    }

    pub(super) fn count_failures(&mut self, now: Now) {
        for position in 0..self.replicas.len() {
            let replica = &mut self.replicas[position];
            let Some(why) = replica.failure.clone() else { continue };
            if std::mem::replace(&mut replica.is_counted, true) || replica.version != self.version {
                continue;
            }
            let id = replica.id;
            let served = replica.ready_at.map(|at| now.wall.since(at));
            let log = replica.job.map_or(String::new(), |job| format!(" (`headlet logs {job}` has its output)"));
            if served.is_some_and(|served| served >= STABLE_AFTER) {
                self.strikes = FailureRounds::default();
            } else if id > self.strikes.up_to {
                let rounds = self.strikes.rounds + 1;
                let backoff = (FIRST_BACKOFF * (1 << rounds.min(ROUNDS)) / 2).min(LONGEST_BACKOFF);
                self.strikes =
                    FailureRounds { rounds, up_to: self.launched, at: now.wall, retry_at: now.uptime + backoff };
                if rounds >= if served.is_some() { ROUNDS } else { ROUNDS_UNREADY } {
                    self.give_up(format!("version {} failed {rounds} times; replica {id}: {why}{log}", self.version));
                }
            }
        }
    }

    fn give_up(&mut self, why: String) {
        self.retire_those_held_back();
        self.failure = Some(why);
        self.in_place = false;
        match self.fallback.take() {
            Some((number, version)) => {
                self.version = number;
                self.wanted = version;
                self.strikes = FailureRounds::default();
            }
            None => self.given_up = true,
        }
        self.is_proven |= !self.given_up;
    }

    pub(super) fn converge(&mut self, world: &impl World, now: Now) {
        let target = self.target();
        // Those that have served no one can go at once. One that is only failing probes may recover.
        self.retire(false, usize::MAX, world, |replica| replica.ready_at.is_none());
        self.retire(true, self.active(true).count().saturating_sub(target), world, |_| true);

        let ready = self.ready(true).count();
        let old = self.active(false).count();
        let replaced = match self.switches_at_once() {
            true if ready < target => 0,
            _ => (ready + old).saturating_sub(target),
        };
        self.retire(false, replaced, world, |_| true);
        if self.active(false).next().is_none() && ready > 0 {
            self.is_proven = true;
            self.fallback = self.fallback.take().filter(|_| ready < target);
        }
        if !self.given_up {
            self.make_room(world, now);
            self.launch(now);
        }
    }

    /// The active replicas in the order in which they go: first those that would be missed least, then the newest.
    fn leaving_order(&self, wanted: bool, world: &impl World) -> Vec<&Replica> {
        let mut replicas: Vec<_> = self.active(wanted).collect();
        let is_busy = |replica: &Replica| replica.job.is_some_and(|job| world.is_busy(job));
        replicas.sort_by_key(|one| (one.state == ReplicaState::Ready, is_busy(one), Reverse(one.id)));
        replicas
    }

    /// Retires up to `count` replicas.
    fn retire(&mut self, wanted: bool, count: usize, world: &impl World, may_go: impl Fn(&Replica) -> bool) {
        if count == 0 {
            return;
        }
        let leaving = self.leaving_order(wanted, world).into_iter().filter(|replica| may_go(replica));
        let leaving: Vec<u32> = leaving.take(count).map(|replica| replica.id).collect();
        for replica in self.replicas.iter_mut().filter(|replica| leaving.contains(&replica.id)) {
            replica.retire();
        }
    }

    /// The jobs of the old replicas that may make way for a new one. The last that serves is not among them, unless
    /// either version has a single replica: that one may need the whole machine.
    fn dispensable(&self, world: &impl World) -> Vec<JobId> {
        let mut old = self.leaving_order(false, world);
        let had_several = old.len() > 1 || self.in_place;
        let will_have_several = self.spec().scaling.min + self.spec().scaling.spare > 1;
        if had_several && will_have_several && self.ready(true).next().is_none() {
            old.pop_if(|last| last.state == ReplicaState::Ready);
        }
        old.iter().filter_map(|replica| replica.job).collect()
    }

    fn port_is_taken(&self) -> bool {
        self.spec().fixed_port.is_some_and(|port| self.replicas.iter().any(|replica| replica.port == Some(port)))
    }

    /// Gives up one old replica if the next new one could not start otherwise.
    fn make_room(&mut self, world: &impl World, now: Now) {
        let is_under_way = self.replicas.iter().any(|one| match one.state {
            // It takes an old replica's room at once, and the news of that may come after that of the old one's end.
            ReplicaState::Pending => one.job.is_some_and(|job| !world.is_waiting(job)),
            ReplicaState::SettingUp | ReplicaState::Starting => true,
            state => !state.is_active(),
        });
        if self.active(false).next().is_none() || is_under_way || now.uptime < self.strikes.retry_at {
            return;
        }
        // What is vacated is about to be handed over, and may be all that is lacking.
        let waits = !self.successors().is_empty() && world.vacated().is_empty();
        let needs_the_port = self.active(true).next().is_none() && self.port_is_taken();
        // Other jobs may take the room of a replica that fails. Making more each time would end every old one.
        let has_had_its_room = self.in_place && self.strikes.rounds > 0 && self.ready(true).next().is_none();
        let would_fit = || world.room(self.spec(), &self.dispensable(world)) == Room::InPlace;
        if needs_the_port || (waits && !has_had_its_room && would_fit()) {
            self.in_place = true;
            self.retire(false, 1, world, |_| true);
        } else {
            self.waits_for_room = waits;
        }
    }

    /// How many replicas of the wanted version there should be at this stage.
    pub(super) fn allowed(&self) -> usize {
        let target = self.target();
        let old = self.active(false).count();
        // A rolling update runs one replica more than the target.
        if self.switches_at_once() { target } else { target.min((target + 1).saturating_sub(old)) }
    }

    fn launch(&mut self, now: Now) {
        let missing = self.allowed().saturating_sub(self.active(true).count());
        if missing == 0 || self.port_is_taken() {
            return;
        }
        if now.uptime < self.strikes.retry_at {
            return self.look_again_at = Some(self.strikes.retry_at);
        }
        if now.wall.since(self.strikes.at) > FORGIVEN_AFTER {
            self.strikes = FailureRounds::default();
        }
        for _ in 0..missing {
            self.launched += 1;
            self.replicas.push(Replica::new(self.launched, self.version, &self.wanted.spec, now));
        }
    }
}
