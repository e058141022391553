//! A worker's side of a [lease](crate::model::lease): what is left of it, and what the agent has yet to hear.

use std::time::Instant;

use super::protocol::FromWorker;
use crate::model::ids::TaskId;
use crate::model::lease::{Followers, LONGEST, MovedOn};
use crate::model::task::{Outcome, Task};

#[derive(Debug, Default)]
pub struct HeldLease {
    /// Until they are given back.
    followers: Option<(Followers, Instant)>,
    ended: Vec<(TaskId, Outcome)>,
    /// How many of those the agent knows.
    told: usize,
    has_given_back: bool,
    has_told_of_that: bool,
}

impl HeldLease {
    pub fn new(followers: Followers) -> Self {
        Self { followers: Some((followers, Instant::now() + LONGEST)), ..Self::default() }
    }

    pub fn has_followers(&self) -> bool {
        self.followers.as_ref().is_some_and(|(followers, _)| !followers.is_empty())
    }

    /// Whether the current task is not the first.
    pub fn has_moved_on(&self) -> bool {
        !self.ended.is_empty()
    }

    /// When it is to be given back.
    pub fn due(&self) -> Option<Instant> {
        self.followers.as_ref().map(|(_, due)| *due)
    }

    /// No further task of it will start.
    pub fn give_back(&mut self) {
        self.has_given_back |= self.followers.take().is_some();
    }

    /// The task to start now. `keep` must first put the last one's outcome where a later agent would find it.
    pub fn move_on(&mut self, last: TaskId, outcome: &Outcome, keep: impl FnOnce() -> bool) -> Option<Task> {
        let next = self.followers.as_mut().and_then(|(followers, _)| followers.next_after(outcome));
        let Some(next) = next.filter(|_| keep()) else {
            self.give_back();
            return None;
        };
        self.ended.push((last, outcome.clone()));
        Some(next)
    }

    pub fn must_tell(&self) -> bool {
        self.has_given_back && !self.has_told_of_that
    }

    /// What must come before any news of the current task.
    pub fn take_news(&mut self, current: TaskId) -> impl Iterator<Item = FromWorker> + use<> {
        let ended = self.ended[std::mem::replace(&mut self.told, self.ended.len())..].to_vec();
        let moved_on = (!ended.is_empty()).then_some(FromWorker::MovedOn(MovedOn { ended, current }));
        let gave_back = self.must_tell().then_some(FromWorker::GaveBack);
        self.has_told_of_that = self.has_given_back;
        moved_on.into_iter().chain(gave_back)
    }

    /// The next agent may have stored none of it.
    pub fn lose_agent(&mut self) {
        self.give_back();
        self.told = 0;
        self.has_told_of_that = false;
    }
}
