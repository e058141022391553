//! Members that are named by their first and last index, and never listed one by one.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::calls::Listing;
use super::error::Error;
use super::ids::JobId;
use super::time::Timestamp;

/// The members that a job has from one index to another, as in `7.1-5`. An array may lack some indexes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MemberRange {
    /// The job.
    pub id: JobId,
    /// The lowest index.
    pub first: u32,
    /// The highest index.
    pub last: u32,
}

impl MemberRange {
    pub(crate) fn all_of(id: JobId) -> Self {
        Self { id, first: 0, last: u32::MAX }
    }

    pub(crate) fn contains(self, member: Option<u32>) -> bool {
        member.is_some_and(|index| (self.first..=self.last).contains(&index))
    }

    /// What is left of it after this member, if anything is.
    pub(crate) fn after(self, member: Option<u32>) -> Option<Self> {
        Some(Self { first: member?.checked_add(1)?, ..self }).filter(|rest| rest.first <= rest.last)
    }

    /// Where the array has gaps, this goes on beyond the range.
    pub(crate) fn listing(self) -> Listing {
        Listing {
            after: self.first.checked_sub(1).map(|before| self.id.member(before)),
            limit: (self.last.saturating_sub(self.first) as usize).saturating_add(1),
            ..Listing::members(self.id)
        }
    }

    pub(crate) fn emptiness(self) -> Error {
        Error::invalid(format_args!("job {} has no members from {} to {}", self.id, self.first, self.last))
    }
}

impl fmt::Display for MemberRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}-{}", self.id, self.first, self.last)
    }
}

/// Elements that were cancelled together before they started, and so have no rows. One between them that has a row
/// is not among them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CancelledRange {
    pub first: u32,
    pub last: u32,
    pub count: u64,
    pub at: Timestamp,
}

/// Ascending and disjoint.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CancelledRanges(Vec<CancelledRange>);

impl CancelledRanges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn all(&self) -> &[CancelledRange] {
        &self.0
    }

    pub fn around(&self, index: u32) -> Option<&CancelledRange> {
        self.0.get(self.count_before(index)).filter(|range| range.first <= index)
    }

    /// The fewest new ranges that hold these ascending indexes, which are in none so far.
    pub fn covering(&self, indexes: impl Iterator<Item = u32>, at: Timestamp) -> Vec<CancelledRange> {
        let mut new: Vec<CancelledRange> = Vec::new();
        let mut next_old = None;
        for index in indexes {
            match new.last_mut().filter(|_| next_old.is_none_or(|first| index < first)) {
                Some(range) => *range = CancelledRange { last: index, count: range.count + 1, ..*range },
                None => {
                    new.push(CancelledRange { first: index, last: index, count: 1, at });
                    next_old = self.0.get(self.count_before(index)).map(|old| old.first);
                }
            }
        }
        new
    }

    pub fn add(&mut self, range: CancelledRange) {
        self.0.insert(self.count_before(range.first), range);
    }

    fn count_before(&self, index: u32) -> usize {
        self.0.partition_point(|range| range.last < index)
    }
}
