//! What the handle does for a shared agent's callers, outside the facade: their defaults, and who may read what.

use std::sync::Arc;

use super::{Agent, with_callers_context};
use crate::actors::ask;
use crate::actors::requests::RequestOrder;
use crate::model::calls::{Listing, Whose};
use crate::model::error::{Error, Result};
use crate::model::ids::{JobId, RequestId};
use crate::model::job::Job;
use crate::model::operation::Origin;
use crate::model::spec::JobSpec;
use crate::model::text::OsText;
use crate::model::user::{Account, Asker, Owner, User, allowed};
use crate::serve::model::names;

/// The job as this caller may see it.
pub(super) fn shown_to(asker: Option<&Asker>, mut job: Job) -> Job {
    if asker.is_some_and(|asker| !asker.may_touch(job.uid, job.user.as_deref())) {
        job.hide_values();
    }
    job
}

impl Agent {
    pub(crate) fn asker(&self) -> Option<&Asker> {
        self.origin.asker.as_deref()
    }

    pub(super) fn account(&self) -> Option<&Account> {
        self.asker().map(|asker| &asker.account)
    }

    pub(super) fn askers_key(&self) -> Owner {
        self.account().map(Account::key)
    }

    pub(super) fn user(&self) -> Option<User> {
        self.asker().map(Asker::user)
    }

    /// The user whose jobs are meant, or `None` for all, if the caller may ask for them.
    pub(super) async fn scope(&self, whose: Whose) -> Result<Owner> {
        let name = match whose {
            Whose::User(name) if self.account().is_none_or(|own| own.name != name) => Some(name),
            Whose::Everyone => None,
            _ => return Ok(self.askers_key()),
        };
        self.asker().map_or(Ok(()), |asker| asker.check_scope(None))?;
        let Some(name) = name else { return Ok(None) };
        if !self.parts.home.is_shared() {
            return Err(Error::invalid("this agent is not shared, so all of its jobs are yours; leave out --user"));
        }
        // The records also know a user whom the machine no longer lists.
        let listing = Listing { user: Some(name.clone()), ..Listing::default() };
        let mut before = Some(JobId(u64::MAX));
        while let Some(id) = before {
            let (found, next) = self.latest(&listing, id, 1).await?;
            if let Some(user) = found.first().and_then(|job| job.owner()) {
                return Ok(Some(user));
            }
            before = next;
        }
        Err(Error::invalid(format_args!(
            "no job on record belongs to {name:?}; `headlet queue --all` shows whose they are"
        )))
    }

    /// For a caller whose `HOME` is not the one that the machine lists. Only they themselves ever go there.
    pub(crate) fn with_home(&self, home: Option<OsText>) -> Self {
        let Some((asker, home)) = self.asker().zip(home.filter(|home| home.as_path().is_absolute())) else {
            return self.clone();
        };
        let asker = Asker { account: Account { home, ..asker.account.clone() }, ..*asker };
        self.on_behalf_of(Origin { asker: Some(Arc::new(asker)), ..self.origin.clone() })
    }

    /// Fills in what the spec leaves open, and gives the handle to submit it with. A shared agent's own directory and
    /// environment are root's, and reach no job.
    pub(super) fn with_context(&self, mut spec: JobSpec) -> Result<(Self, JobSpec)> {
        let Some(account) = self.account() else { return Ok((self.clone(), with_callers_context(spec)?)) };
        spec.cwd.get_or_insert_with(|| account.home.clone());
        spec.pool = spec.pool.map(|pool| names::full(&pool, Some(account)));
        let home = spec.base_env.get_or_insert_with(|| account.environment()).get("HOME").map(OsText::from);
        Ok((self.with_home(home), spec))
    }

    /// A job's log and processes are for its owner and admins.
    pub(crate) fn check_reader(&self, job: &Job) -> Result<()> {
        self.asker().map_or(Ok(()), |asker| {
            asker.check_owner(format_args!("job {}", job.reference()), job.uid, job.user.as_deref())
        })
    }

    /// What is typed into a job is done as its user, so not even an admin may.
    pub(super) fn check_typist(&self, job: &Job) -> Result<()> {
        self.check_reader(job)?;
        allowed(self.asker().is_none_or(|asker| asker.owns(job.uid, job.user.as_deref())), || {
            format!(
                "only its owner may attach to job {0} or send it input; `headlet logs {0}` shows its output",
                job.id
            )
        })
    }

    /// A request's log and value are for its owner and admins. It is an error too if there is no such request.
    pub(crate) async fn check_request_reader(&self, id: RequestId) -> Result<()> {
        let request = ask(&self.parts.requests, |reply| RequestOrder::Get { id, reply }).await?.request;
        self.asker().map_or(Ok(()), |asker| {
            asker.check_owner(format_args!("request {id}"), request.uid, request.user.as_deref())
        })
    }
}
