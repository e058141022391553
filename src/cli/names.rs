//! A job on the command line: by its id, or by its name.

use std::convert::Infallible;
use std::str::FromStr;

use super::session::Session;
use crate::model::error::{Error, Result};
use crate::{JobId, JobRef};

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

    pub async fn resolve_whole(&self, session: &Session) -> Result<JobId> {
        match self.resolve(session).await? {
            JobRef { id, member: None } => Ok(id),
            member => {
                Err(Error::invalid(format_args!("{member} is one member of a job; give the whole job, {}", member.id)))
            }
        }
    }
}

pub async fn resolve_all(session: &Session, names: &[JobName]) -> Result<Vec<JobRef>> {
    let mut jobs = Vec::new();
    for name in names {
        jobs.push(name.resolve(session).await?);
    }
    Ok(jobs)
}
