//! A cancel that names ranges of members.

use std::collections::BTreeSet;

use super::{Core, Mutation};
use crate::actors::ask;
use crate::actors::supervisor::CancelWithRanges;
use crate::model::error::{Error, Result, at_most};
use crate::model::ids::JobRef;
use crate::model::limits;
use crate::model::operation::Operation;
use crate::model::range::MemberRange;
use crate::model::user::{Asker, User};

pub struct CancelRanges {
    pub ranges: Vec<MemberRange>,
    /// The cancel of the jobs that are named beside them. Its grace period is theirs too.
    pub others: Operation,
    pub by: Option<User>,
}

impl Mutation for CancelRanges {
    /// The jobs that it cancelled, and those of the ranges' members that have yet to end.
    type Answer = Vec<JobRef>;

    async fn permit(&mut self, asker: &Asker, core: &Core) -> Result<()> {
        // The supervisor makes all of their rows at once, and serves nobody else meanwhile.
        let rows = self.ranges.iter().map(|range| range.listing().limit.min(limits::CANCELLED_ONE_BY_ONE)).sum();
        at_most("the number of members that one cancel's ranges name", rows, limits::SHARED_LIST).map_err(|error| {
            let most = limits::CANCELLED_ONE_BY_ONE;
            Error::invalid(format_args!("{error}; a range counts as {most} at most, so join some, or cancel in turns"))
        })?;
        for id in BTreeSet::from_iter(self.ranges.iter().map(|range| range.id)) {
            core.check_owner(asker, id).await?;
        }
        self.others.permit(asker, core).await
    }

    async fn describe(&mut self, core: &Core) -> Result<Operation> {
        at_most("the number of ranges in one cancel", self.ranges.len(), limits::SHARED_LIST)?;
        for &range in &self.ranges {
            let first = core.store.read(move |database| database.members(range.id, range.first, 1)).await?;
            if !first.iter().any(|job| range.contains(job.member)) {
                return Err(range.emptiness());
            }
        }
        Ok(self.others.clone())
    }

    /// A policy may spare any one member, so it gets the id of each.
    async fn spell_out(&mut self, mut operation: Operation, core: &Core) -> Result<Operation> {
        let Operation::Cancel { jobs: Some(jobs), .. } = &mut operation else { return Err(operation.misdirected()) };
        for range in std::mem::take(&mut self.ranges) {
            let plan = core.store.read(move |database| database.row(range.id)).await?.plan;
            let indexes = plan.iter().flat_map(|plan| plan.listed_from(range.first));
            let within = indexes.take_while(|&index| index <= range.last).map(|index| range.id.member(index));
            jobs.extend(within.take(limits::SHOWN_TO_POLICY + 1));
            at_most(
                "the number of jobs in a cancel that the admin policy reviews",
                jobs.len(),
                limits::SHOWN_TO_POLICY,
            )
            .map_err(|error| Error::invalid(format_args!("{error}; cancel the whole job, or smaller ranges")))?;
        }
        Ok(operation)
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<Vec<JobRef>> {
        core.check_named_jobs(&approved).await?;
        ask(&core.supervisor, |reply| CancelWithRanges { ranges: self.ranges, others: approved, by: self.by, reply })
            .await
    }
}
