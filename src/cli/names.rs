//! A job on the command line: by its id, or by its name.

use std::collections::HashSet;
use std::convert::Infallible;
use std::str::FromStr;

use futures::TryStreamExt;

use super::session::Session;
use crate::model::error::{Error, Result, require};
use crate::model::limits;
use crate::{JobId, JobRef, Listing, MemberRange, Summary};

/// `7`, `7.3`, `train` or `train.3`. What reads as an id is one.
#[derive(Debug, Clone)]
pub struct JobName(String);

impl FromStr for JobName {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.into()))
    }
}

impl JobName {
    pub async fn resolve(&self, session: &Session) -> Result<JobRef> {
        match (self.find(session).await, self.as_range()) {
            (Err(Error::Invalid { .. }), Some((Self(job), first, _))) => Err(Error::invalid(format_args!(
                "only `cancel`, `wait` and `--after` take a range; give one member, as in {job}.{first}, or the whole job"
            ))),
            (found, _) => found,
        }
    }

    fn as_range(&self) -> Option<(Self, u32, u32)> {
        let (job, range) = self.0.rsplit_once('.')?;
        let (first, last) = range.split_once('-')?;
        Some((Self(job.into()), first.parse().ok()?, last.parse().ok()?))
    }

    async fn find(&self, session: &Session) -> Result<JobRef> {
        if let Ok(job) = self.0.parse() {
            return Ok(job);
        }
        let find = async |name: &str| session.call(async |client| client.find(name).await).await;
        let member = self.0.rsplit_once('.').and_then(|(name, member)| Some((name, member.parse().ok()?)));
        match (find(&self.0).await, member) {
            (Err(unknown), Some((name, member))) => find(name).await.map(|id| id.member(member)).map_err(|_| unknown),
            (found, _) => found.map(Into::into),
        }
    }

    pub fn is_none(&self) -> bool {
        self.0 == "none"
    }

    /// The members that `17.1-5` or `sweep.1-5` names, if it is of that form. It is an error if there are none.
    async fn range(&self, session: &Session) -> Result<Option<MemberRange>> {
        let Some((job, first, last)) = self.as_range() else { return Ok(None) };
        if self.find(session).await.is_ok() {
            return Ok(None);
        }
        let range = MemberRange { id: job.resolve_whole(session).await?, first, last };
        if listed(session, range, 1).await?.is_empty() { Err(range.emptiness()) } else { Ok(Some(range)) }
    }

    pub async fn resolve_whole(&self, session: &Session) -> Result<JobId> {
        match self.resolve(session).await? {
            JobRef { id, member: None } => Ok(id),
            member => {
                Err(Error::invalid(format_args!("{member} is one member of a job; give the whole job, {}", member.id)))
            }
        }
    }
}

/// What some names stand for. Each job is there once, however often it is named.
#[derive(Default)]
pub struct Targets {
    pub jobs: Vec<JobRef>,
    pub ranges: Vec<MemberRange>,
}

impl Targets {
    pub async fn of(session: &Session, names: &[JobName]) -> Result<Self> {
        let mut targets = Self::default();
        for name in names {
            match name.range(session).await? {
                Some(range) => targets.ranges.push(range),
                None => targets.jobs.push(name.resolve(session).await?),
            }
        }
        keep_first_of_each(&mut targets.jobs);
        Ok(targets)
    }
}

/// The jobs to wait for, with each member of a range.
pub async fn resolve_all(session: &Session, names: &[JobName]) -> Result<Vec<JobRef>> {
    let Targets { mut jobs, ranges } = Targets::of(session, names).await?;
    for range in ranges {
        jobs.extend(listed(session, range, limits::DEPENDENCIES + 1).await?);
        keep_first_of_each(&mut jobs);
        require(jobs.len() <= limits::DEPENDENCIES, || {
            format!(
                "with {range}, the number of dependencies is over the limit of {}; wait for the whole job, {}",
                limits::DEPENDENCIES,
                range.id
            )
        })?;
    }
    Ok(jobs)
}

/// Up to `most` of the range's members.
async fn listed(session: &Session, range: MemberRange, most: usize) -> Result<Vec<JobRef>> {
    let listing = Listing { limit: range.listing().limit.min(most), ..range.listing() };
    let members = session.call(async |client| client.summaries(listing.clone()).try_concat().await).await?;
    Ok(members.iter().map(Summary::reference).filter(|job| range.contains(job.member)).collect())
}

fn keep_first_of_each(jobs: &mut Vec<JobRef>) {
    let mut seen = HashSet::new();
    jobs.retain(|&job| seen.insert(job));
}
