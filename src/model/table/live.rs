//! One unfinished job and its members: which may start next, and what their ends add up to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::model::ids::JobRef;
use crate::model::job::{Job, JobKind, JobState, OutputBytes, Usage};
use crate::model::lease::Brevity;
use crate::model::ledger::Grant;
use crate::model::plan::{Hold, InFlight, Plan, Row};
use crate::model::queue::{Holder, QueuePosition};
use crate::model::range::{CancelledRange, MemberRange};
use crate::model::spec::Layout;
use crate::model::time::Timestamp;

/// A plain job counts as having one member, whose record is the job's own.
#[derive(Debug)]
pub struct LiveJob {
    /// Readers outside the table share it, until it changes.
    pub whole: Arc<Row>,
    pub plan: Arc<Plan>,
    /// Members that have been touched and are not final.
    pub members: BTreeMap<u32, Box<Member>>,
    /// Those among them that are due for another attempt.
    pub ready: BTreeSet<u32>,
    /// Those that have an attempt in flight, unless it waits in a lease. One that waits to be placed counts, though it
    /// reads as pending.
    pub running: BTreeSet<u32>,
    /// The first member that nothing has happened to.
    cursor: Option<u32>,
    /// Members past the cursor that were touched out of turn.
    touched: BTreeSet<u32>,
    /// The member that keeps the job from succeeding. A failure counts before a cancel.
    first_failed: Option<Box<Job>>,
    primaries_left: u64,
    pub has_auxiliaries: bool,
    pub brevity: Brevity,
    /// A worker has told this agent that it runs the job, so the job has not ended before.
    pub was_seen_running: bool,
    /// The job's place in the queue, and the member that holds it.
    pub queued: Option<(QueuePosition, u32)>,
}

#[derive(Debug)]
pub struct Member {
    pub job: Job,
    pub run: Option<InFlight>,
}

/// An unfinished job that is being read from the store. Finished members are counted, and not kept.
#[derive(Debug)]
pub struct StoredJob(pub(super) Box<LiveJob>);

impl StoredJob {
    pub fn whole(&self) -> &Row {
        &self.0.whole
    }

    pub fn new(mut whole: Row) -> Option<Self> {
        let plan = whole.plan.clone()?;
        if let Some(counts) = &mut whole.job.members {
            // Totals are not stored as members change; they are added up again.
            *counts = plan.first_counts();
            whole.job.usage = Usage { disk_bytes: plan.stored_bytes, ..Usage::default() };
            whole.job.output_bytes = OutputBytes::default();
        }
        let own_member = (whole.job.members.is_none() && !whole.job.attempts.is_empty()).then(|| whole.clone());
        let mut stored = Self(Box::new(LiveJob::new(whole, plan)));
        for range in stored.0.whole.cancelled.all().to_vec() {
            stored.0.count_cancelled(range);
        }
        if let Some(row) = own_member {
            stored.add_member(row);
        }
        Some(stored)
    }

    pub fn add_member(&mut self, Row { job, run, .. }: Row) {
        let index = job.member.unwrap_or(0);
        self.0.restore(index, job, run);
        self.0.absorb(index, JobState::Pending);
    }
}

impl LiveJob {
    pub fn new(whole: Row, plan: Arc<Plan>) -> Self {
        let helpers = plan.tasks.iter().filter(|task| task.auxiliary.is_some()).count() as u64;
        Self {
            cursor: plan.first_from(0),
            primaries_left: plan.count() - helpers,
            has_auxiliaries: helpers > 0,
            brevity: Brevity::default(),
            was_seen_running: false,
            whole: Arc::new(whole),
            plan,
            members: BTreeMap::new(),
            ready: BTreeSet::new(),
            running: BTreeSet::new(),
            touched: BTreeSet::new(),
            first_failed: None,
            queued: None,
        }
    }

    pub fn whole_mut(&mut self) -> &mut Row {
        Arc::make_mut(&mut self.whole)
    }

    /// Whether it may have ended already, after the backup that it comes from. Its hooks have then run, too.
    pub fn may_have_ended(&self) -> bool {
        self.whole.hold == Some(Hold::MayHaveRun) && !self.was_seen_running
    }

    pub fn is_single(&self) -> bool {
        self.whole.job.kind == JobKind::Single
    }

    pub fn position(&self) -> QueuePosition {
        let job = &self.whole.job;
        let priority = if self.must_finish() || self.plan.is_endless { i32::MAX } else { job.priority };
        let needs_turn = self.has_auxiliaries && !self.must_finish();
        QueuePosition::new(priority, job.id, self.plan.owner.filter(|_| !self.must_finish()), needs_turn)
    }

    /// Auxiliary tasks give nothing back until the primary ones are over, so once such a pipeline
    /// has begun, a job that waits for its resources must not stand in the way of the rest of it.
    pub fn must_finish(&self) -> bool {
        self.whole.job.started_at.is_some() && self.has_auxiliaries
    }

    /// A running member, as the queue sees it.
    pub fn holder<'a>(&self, index: u32, grant: &'a Grant, now: Timestamp) -> Holder<'a> {
        let began = self.members.get(&index).and_then(|member| Some(member.job.attempts.last()?.started_at));
        let time_left = began.zip(self.plan.task(index).longest).map(|(began, longest)| began.plus(longest).since(now));
        let position = Some(self.position()).filter(|_| !self.must_finish() && !self.plan.is_endless);
        Holder { grant, position, time_left }
    }

    pub fn reference(&self, index: u32) -> JobRef {
        JobRef { id: self.whole.job.id, member: (!self.is_single()).then_some(index) }
    }

    pub fn is_untouched(&self, index: u32) -> bool {
        let is_ahead = self.plan.has(index) && self.cursor.is_some_and(|cursor| index >= cursor);
        is_ahead && !self.touched.contains(&index) && self.whole.cancelled.around(index).is_none()
    }

    pub fn untouched_within(&self, range: MemberRange) -> impl Iterator<Item = u32> {
        let first = self.cursor.and_then(|cursor| self.first_spared_from(cursor.max(range.first)));
        std::iter::successors(first, |last| self.first_spared_from(last.checked_add(1)?))
            .take_while(move |&index| index <= range.last)
            .filter(|index| !self.touched.contains(index))
    }

    /// The first member from this index on that is in no cancelled range.
    fn first_spared_from(&self, from: u32) -> Option<u32> {
        let mut index = self.plan.first_from(from)?;
        while let Some(range) = self.whole.cancelled.around(index) {
            index = self.plan.next_after(range.last)?;
        }
        Some(index)
    }

    /// Ends the elements of an array that nothing has happened to, and gives them no records.
    pub fn cancel_untouched(&mut self, range: MemberRange, at: Timestamp) {
        for range in self.whole.cancelled.covering(self.untouched_within(range), at) {
            self.whole_mut().cancelled.add(range);
            self.count_cancelled(range);
        }
    }

    fn count_cancelled(&mut self, range: CancelledRange) {
        self.whole_mut().job.members.get_or_insert_default().shift(range.count, JobState::Pending, JobState::Cancelled);
        self.primaries_left -= range.count;
        if self.first_failed.is_none() {
            self.first_failed = self.whole.untouched_member(range.first).map(Box::new);
        }
        self.advance_cursor();
    }

    fn advance_cursor(&mut self) {
        self.cursor = self.cursor.and_then(|cursor| self.first_spared_from(cursor));
        while let Some(cursor) = self.cursor.filter(|cursor| self.touched.remove(cursor)) {
            self.cursor = cursor.checked_add(1).and_then(|next| self.first_spared_from(next));
        }
    }

    pub fn is_unfinished(&self, index: u32) -> bool {
        self.members.contains_key(&index) || self.is_untouched(index)
    }

    /// Whether that member is unfinished. `None` is the job itself.
    pub fn has_unfinished(&self, member: Option<u32>) -> bool {
        member.is_none_or(|index| !self.is_single() && self.is_unfinished(index))
    }

    /// The member, which gets a record of its own if it had none. `None` once it is final.
    pub fn touch(&mut self, index: u32) -> Option<&mut Member> {
        if self.is_untouched(index) {
            let job = self.whole.untouched_member(index).unwrap_or_else(|| self.whole.job.clone());
            // It is counted as pending, though it reads as cancelled once the whole job is.
            self.restore(index, Job { state: JobState::Pending, ..job }, None);
        }
        self.members.get_mut(&index).map(Box::as_mut)
    }

    /// Takes in a member's record, as if it had been pending until now.
    pub fn restore(&mut self, index: u32, job: Job, run: Option<InFlight>) {
        self.touched.insert(index);
        self.advance_cursor();
        self.members.insert(index, Box::new(Member { job, run }));
    }

    /// Carries a member's change into the whole job's record. Returns the member's row.
    pub fn absorb(&mut self, index: u32, before: JobState) -> Option<Row> {
        let member = self.members.get(&index)?;
        let row = Row { job: member.job.clone(), run: member.run.clone(), ..Row::default() };
        match row.run.as_ref().is_some_and(|run| !run.is_following) {
            true => self.running.insert(index),
            false => self.running.remove(&index),
        };
        if self.is_single() {
            let priority = self.whole.job.priority;
            self.whole_mut().job = Job { priority, ..row.job.clone() };
            self.whole_mut().run = row.run.clone();
        } else {
            let whole = &mut Arc::make_mut(&mut self.whole).job;
            whole.members.get_or_insert_default().shift(1, before, row.job.state);
            whole.started_at = whole.started_at.or(row.job.started_at);
            if whole.state == JobState::Pending && whole.started_at.is_some() {
                whole.state = JobState::Running;
            }
            self.whole_mut().job.survivors = self.stuck(&row.job);
        }
        if row.job.state.is_final() {
            self.retire(index, &row.job);
        }
        Some(row)
    }

    fn stuck(&self, changed: &Job) -> Vec<i32> {
        if changed.survivors.is_empty() && self.whole.job.survivors.is_empty() {
            return Vec::new();
        }
        let running = self.running.iter().filter_map(|index| self.members.get(index));
        running.flat_map(|member| member.job.survivors.iter().copied()).collect()
    }

    fn retire(&mut self, index: u32, job: &Job) {
        self.members.remove(&index);
        self.ready.remove(&index);
        if !self.is_single() {
            self.whole_mut().job.usage.add(job.usage);
            self.whole_mut().job.output_bytes.add(job.output_bytes);
        }
        if self.plan.task(index).auxiliary.is_some() {
            return;
        }
        self.primaries_left -= 1;
        let is_worse = self.first_failed.as_ref().is_none_or(|first| match self.plan.layout {
            // The pipeline stops at the earliest, in whatever order they were cancelled.
            Layout::Serial => job.member < first.member,
            _ => job.state.is_failure() && !first.state.is_failure(),
        });
        if job.state != JobState::Succeeded && is_worse {
            self.first_failed = Some(Box::new(job.clone()));
        }
    }

    /// Whether only tasks that serve the others are left.
    pub fn primaries_are_done(&self) -> bool {
        self.primaries_left == 0
    }

    /// Whether no untouched member will ever start.
    fn is_closed(&self) -> bool {
        matches!(self.whole.job.state, JobState::Cancelling | JobState::Skipped)
            || self.primaries_are_done()
            || (self.plan.layout == Layout::Serial && self.first_failed.is_some() && self.failed_member_was_reached())
    }

    /// A task that is cancelled out of turn ends its pipeline only when its turn comes.
    fn failed_member_was_reached(&self) -> bool {
        let first_failed = self.first_failed.as_ref().and_then(|job| job.member);
        self.cursor.is_none_or(|cursor| first_failed.is_some_and(|first_failed| first_failed < cursor))
    }

    /// The member that should start next, if one may.
    pub fn candidate(&self) -> Option<u32> {
        match &self.plan.layout {
            Layout::Array(array) if array.cap().is_some_and(|cap| self.running.len() >= cap as usize) => None,
            _ => self.next_to_start(),
        }
    }

    /// The same, however many are running.
    pub fn next_to_start(&self) -> Option<u32> {
        if !self.whole.blocked_by.is_empty() || self.whole.hold.is_some() {
            return None;
        }
        let waits_for_earlier = self.plan.layout == Layout::Serial && !self.members.is_empty();
        self.ready.first().copied().or(self.cursor.filter(|_| !self.is_closed() && !waits_for_earlier))
    }

    /// If it has begun and all members that are left wait, the one whose reason is the job's.
    /// `placing` is the attempt that waits for its nodes.
    pub fn stalled_at(&self, placing: Option<JobRef>) -> Option<u32> {
        let job = &self.whole.job;
        let has_begun = job.state != JobState::Pending || self.cursor != self.plan.first_from(0);
        if self.is_single() || !job.is_waiting() || !has_begun {
            return None;
        }
        let placing = placing.filter(|placing| placing.id == job.id).and_then(|placing| placing.member);
        placing.or_else(|| self.candidate()).or_else(|| self.members.keys().next().copied()).or(self.cursor)
    }

    /// Gives the job its final state, if nothing of it is left to run.
    pub fn conclude(&mut self, at: Timestamp) -> bool {
        if !self.members.is_empty() || (self.cursor.is_some() && !self.is_closed()) {
            return false;
        }
        let whole = &mut Arc::make_mut(&mut self.whole).job;
        whole.ended_at.get_or_insert(at);
        let Some(counts) = &mut whole.members else {
            self.whole_mut().plan.take_if(|plan| !plan.is_edited);
            return true;
        };
        match (whole.state, self.first_failed.as_deref()) {
            (JobState::Skipped, _) => {}
            (JobState::Cancelling, _) => {
                whole.state = JobState::Cancelled;
                whole.reason = Some("cancelled".into());
            }
            (_, None) => match self.plan.rest().and_then(|rest| rest.verdict()) {
                Some((state, reason)) => {
                    whole.state = state;
                    whole.reason = Some(reason);
                }
                None => {
                    whole.state = JobState::Succeeded;
                    whole.exit_code = Some(0);
                }
            },
            (_, Some(first)) => {
                let which = first.reference();
                let why = first.reason.as_deref().unwrap_or(first.state.as_str());
                whole.state = first.state;
                whole.exit_code = first.exit_code;
                whole.reason = Some(format!("task {which}: {why}"));
                if whole.kind == JobKind::Array {
                    let bad = counts.total() - counts.succeeded;
                    let total = counts.total();
                    whole.reason = Some(format!("{bad} of {total} elements did not succeed; {which}: {why}"));
                    whole.state = if counts.failed > 0 { JobState::Failed } else { first.state };
                }
            }
        }
        let never_run = if whole.state == JobState::Cancelled { JobState::Cancelled } else { JobState::Skipped };
        counts.shift(counts.pending, JobState::Pending, never_run);
        true
    }
}
