//! A job on the command line: by its id, or by its name.

use std::collections::HashSet;
use std::convert::Infallible;
use std::str::FromStr;

use super::queue;
use super::session::Session;
use crate::model::error::{Error, Result, require};
use crate::{Job, JobId, JobRef, Listing};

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

    /// The members that `17.1-5` or `sweep.1-5` names, if it is of that form. An array may lack some indexes.
    async fn range(&self, session: &Session) -> Result<Option<Vec<JobRef>>> {
        let parts = || {
            let (job, (first, last)) =
                self.0.rsplit_once('.').and_then(|(job, range)| Some((job, range.split_once('-')?)))?;
            Some((Self(job.into()), first.parse::<u32>().ok()?, last.parse::<u32>().ok()?))
        };
        let Some((job, first, last)) = parts() else { return Ok(None) };
        if self.resolve(session).await.is_ok() {
            return Ok(None);
        }
        let id = job.resolve_whole(session).await?;
        let listing = Listing { after: first.checked_sub(1).map(|before| id.member(before)), ..Listing::members(id) };
        let (members, _) = queue::list(session, listing, last.saturating_sub(first) as usize + 1).await?;
        let within: Vec<JobRef> = members.iter().map(Job::reference).filter(|job| job.member <= Some(last)).collect();
        require(!within.is_empty(), || format!("job {id} has no members from {first} to {last}"))?;
        Ok(Some(within))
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

/// Each job once, however often and in whatever ways it is named.
pub async fn resolve_all(session: &Session, names: &[JobName]) -> Result<Vec<JobRef>> {
    let mut jobs = Vec::new();
    for name in names {
        match name.range(session).await? {
            Some(members) => jobs.extend(members),
            None => jobs.push(name.resolve(session).await?),
        }
    }
    let mut seen = HashSet::new();
    jobs.retain(|&job| seen.insert(job));
    Ok(jobs)
}
