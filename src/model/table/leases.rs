//! [Leases](crate::model::lease) in the table.
//!
//! Each follower is in flight on its leader's worker, and reads as pending. The first member of a lease that is not
//! over is its leader, and holds the one grant.

use std::collections::{BTreeMap, VecDeque};

use super::{Effect, Table};
use crate::model::ids::{AttemptId, JobId, JobRef, TaskId, WorkerName};
use crate::model::job::{Attempt, JobState};
use crate::model::lease::{self, Brevity, MovedOn};
use crate::model::plan::InFlight;
use crate::model::task::{End, Outcome};
use crate::model::time::{Now, Timestamp};

const FOLLOWING: &str = "it is leased to a worker";

pub type Leases = BTreeMap<(JobId, WorkerName), OpenLease>;

#[derive(Debug, Default)]
pub struct OpenLease {
    /// In ascending order, which is how the next agent knows it.
    members: VecDeque<AttemptId>,
    is_recalled: bool,
}

impl Table {
    /// Adds followers to an attempt that has just been given its worker, if its array's elements are very short.
    pub(super) fn open_lease(&mut self, leader: AttemptId, now: Now) {
        let id = leader.job.id;
        let Some(run) = self.run_of(leader.job).filter(|run| run.cancel.is_none()).cloned() else { return };
        let Some(worker) = run.worker.clone() else { return };
        let Some(resources) = self.jobs.get(&id).map(|live| live.plan.task(0).resources.clone()) else { return };
        // An edit since the leader got its grant would leave the followers with less than they ask for.
        if self.member(id, leader.job.member.unwrap_or(0)).is_none_or(|member| member.job.resources != resources) {
            return;
        }
        let mut members = VecDeque::from([leader]);
        for _ in 0..self.room_for_followers(id) {
            let last = members.back().and_then(|last| last.job.member);
            let Some(live) = self.jobs.get_mut(&id) else { break };
            let Some(index) = live.next_to_start().filter(|&index| Some(index) > last) else { break };
            if self.planned_pause.forbids(live, index, now.wall.plus(lease::LONGEST)) {
                break;
            }
            live.ready.remove(&index);
            self.change(id, index, true, |member| {
                member.job.attempts.push(Attempt { started_at: now.wall, ..Attempt::default() });
                member.job.reason = Some(FOLLOWING.into());
                member.job.resources = resources.clone();
                member.job.gpus.clear();
                member.job.worker_pid = Some(worker.process.pid);
                member.run = Some(InFlight { is_following: true, ..run.clone() });
                members.push_back(member.attempt_id());
            });
        }
        if members.len() > 1 {
            self.leases.insert((id, worker.name), OpenLease { members, is_recalled: false });
            self.refresh(id, now);
        }
    }

    fn room_for_followers(&self, id: JobId) -> usize {
        let Some(live) = self.jobs.get(&id).filter(|live| live.plan.may_be_leased() && !self.paused) else { return 0 };
        if self.is_barred(id) {
            return 0;
        }
        let first = self.sites.queue.first().and_then(|first| self.jobs.get(&first));
        // It has only passed a job that is waiting for room.
        if first.is_some_and(|first| first.plan.owner == live.plan.owner && first.position() < live.position()) {
            return 0;
        }
        let leased: usize = self.leases_of(id).map(|(_, lease)| lease.members.len() - 1).sum();
        let pending = live.whole.job.members.map_or(0, |counts| counts.pending);
        live.brevity.followers(pending.saturating_sub(leased as u64), self.running())
    }

    fn leases_of(&self, id: JobId) -> impl Iterator<Item = (&(JobId, WorkerName), &OpenLease)> {
        self.leases.range((id, WorkerName(0))..=(id, WorkerName(u64::MAX)))
    }

    fn run_of(&self, job: JobRef) -> Option<&InFlight> {
        self.member(job.id, job.member.unwrap_or(0))?.run.as_ref()
    }

    pub(super) fn lease_key(&self, job: JobRef) -> Option<(JobId, WorkerName)> {
        Some((job.id, self.run_of(job)?.worker.as_ref()?.name))
    }

    fn lease_with(&self, attempt: AttemptId) -> Option<&OpenLease> {
        self.leases.get(&self.lease_key(attempt.job)?)
    }

    /// The attempt whose reaper has this one's worker.
    pub fn leader_of(&self, attempt: AttemptId) -> AttemptId {
        self.lease_with(attempt).and_then(|lease| lease.members.front().copied()).unwrap_or(attempt)
    }

    pub fn followers_of(&self, leader: AttemptId) -> Vec<AttemptId> {
        self.lease_with(leader).into_iter().flat_map(|lease| lease.members.iter().skip(1).copied()).collect()
    }

    /// Takes a stored attempt back into its lease. Says whether an earlier one leads that.
    pub(super) fn rejoin_lease(&mut self, attempt: AttemptId, now: Now) -> bool {
        let Some(key) = self.lease_key(attempt.job).filter(|_| attempt.job.member.is_some()) else { return false };
        let members = &mut self.leases.entry(key).or_default().members;
        members.push_back(attempt);
        let is_follower = members.len() > 1;
        if !is_follower {
            self.promote(attempt, now.wall);
        }
        is_follower
    }

    /// Asks for the followers of the leases that `is_wanted` picks.
    pub(super) fn recall_leases(&mut self, is_wanted: impl Fn(&Self, JobId) -> bool) {
        let open = self.leases.iter().filter(|((id, _), lease)| !lease.is_recalled && is_wanted(self, *id));
        for key in Vec::from_iter(open.map(|(key, _)| *key)) {
            let Some(lease) = self.leases.get_mut(&key).filter(|lease| lease.members.len() > 1) else { continue };
            lease.is_recalled = true;
            if let Some(live) = self.jobs.get_mut(&key.0) {
                live.brevity = Brevity::default();
            }
            self.effects.extend(lease.members.front().copied().map(Effect::Recall));
        }
    }

    /// A job is new, or has just stopped waiting for others.
    pub(super) fn recall_leases_behind(&mut self, newcomer: JobId) {
        self.recall_leases(|table, id| {
            let (Some(new), Some(leased)) = (table.jobs.get(&newcomer), table.jobs.get(&id)) else { return false };
            new.plan.owner != leased.plan.owner || new.position() < leased.position()
        });
    }

    /// Returns the lease's new leader.
    pub fn move_on(&mut self, leader: AttemptId, MovedOn { ended, current }: &MovedOn, now: Now) -> AttemptId {
        let members = [vec![leader], self.followers_of(leader)].concat();
        let Some(passed) = members.iter().position(|&member| TaskId::Job(member) == *current) else { return leader };
        let mut last_end = now.wall;
        for &attempt in &members[..passed] {
            let known = ended.iter().find(|(task, _)| *task == TaskId::Job(attempt));
            let unknown = || End::Unknown { problem: "its worker's record of it is gone".into() };
            let outcome = known.map_or_else(|| Outcome::new(unknown(), now.wall), |(_, outcome)| outcome.clone());
            last_end = outcome.ended_at;
            self.finish(attempt, &outcome, now);
        }
        self.promote(members[passed], last_end);
        // Until now none of the lease counted against the array's cap.
        self.refresh(leader.job.id, now);
        members[passed]
    }

    fn promote(&mut self, attempt: AttemptId, began: Timestamp) {
        let Some(live) = self.jobs.get(&attempt.job.id) else { return };
        let state = if live.plan.task(0).has_setup { JobState::SettingUp } else { JobState::Running };
        if self.run_of(attempt.job).is_some_and(|run| run.is_following) {
            self.change_attempt(attempt, true, |member| {
                member.note_start(began);
                if member.job.state == JobState::Pending {
                    member.set_state(state);
                }
            });
        }
    }

    /// All that follow this attempt have ended so, and none of them is known to have started.
    pub fn end_followers(&mut self, leader: AttemptId, end: &End, now: Now) {
        for follower in self.followers_of(leader) {
            self.finish(follower, &Outcome::new(end.clone(), now.wall), now);
        }
    }

    /// The attempt is over. If it led a lease, its grant passes to the next.
    pub(super) fn leave_lease(&mut self, key: (JobId, WorkerName), attempt: AttemptId) {
        let Some(lease) = self.leases.get_mut(&key) else { return };
        lease.members.retain(|member| *member != attempt);
        let Some(next) = lease.members.front() else { return drop(self.leases.remove(&key)) };
        if let Some(grant) = self.grants.remove(&attempt.job) {
            self.grants.insert(next.job, grant);
        }
    }
}
