//! The handle's lists of jobs.

use futures::future::BoxFuture;
use futures::{FutureExt, Stream};

use super::Agent;
use super::users::shown_to;
use crate::model::calls::{Listing, Page};
use crate::model::error::{Result, require};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::Job;
use crate::model::limits;
use crate::model::plan::Row;
use crate::model::summary::Summary;
use crate::process::clock;
use crate::store::Cursor;

/// Some jobs, and where the next begin.
type Batch = (Vec<Summary>, Option<JobRef>);

impl Agent {
    /// One page of jobs.
    pub async fn list(&self, listing: Listing) -> Result<Page> {
        let limit = if listing.limit == 0 { limits::PAGE_JOBS } else { listing.limit.min(limits::PAGE_JOBS) };
        let after = self.start_of(&listing).await?;
        let (stored, next) = match listing.members_of {
            Some(id) => {
                let Some(from) = after.member.map_or(Some(0), |last| last.checked_add(1)) else {
                    return Ok(Page::default());
                };
                let mut members = self.read(move |database| database.members(id, from, limit)).await?;
                let next = members.last().filter(|_| members.len() == limit).map(Job::reference);
                members.retain(|member| listing.name.is_none() || member.name == listing.name);
                (members, next)
            }
            None => {
                let asked = listing.clone();
                let search = self.read(move |database| database.search(&asked, Cursor::After(after.id), limit));
                let (rows, next): (Vec<Row>, _) = search.await?;
                (rows.into_iter().map(|row| row.job).collect(), next.map(Into::into))
            }
        };
        let fresh = stored.into_iter().map(|job| shown_to(self.asker(), self.parts.view.freshen(job)));
        Ok(Page { jobs: fresh.filter(|job| listing.accepts(job.state, job.user.as_ref())).collect(), next })
    }

    /// A line for each job, in batches. [`Listing::limit`] bounds them all together, and 0 is no bound.
    pub fn summaries(&self, listing: Listing) -> impl Stream<Item = Result<Vec<Summary>>> + Send + use<> {
        let agent = self.clone();
        let most = if listing.limit == 0 { usize::MAX } else { listing.limit };
        let (starter, asked) = (self.clone(), listing.clone());
        let first = async move { starter.read_batch(&asked, starter.start_of(&asked).await?, most).await }.boxed();
        futures::stream::try_unfold((Some(first), most), move |(reading, left)| {
            let agent = agent.clone();
            let listing = listing.clone();
            async move {
                let Some(reading) = reading else { return Ok(None) };
                let (mut batch, last) = reading.await?;
                agent.keep_accepted(&mut batch, &listing);
                batch.truncate(left);
                let left = left - batch.len();
                // The store reads the next batch while this one is on its way.
                let next = last.filter(|_| left > 0).map(|last| agent.read_batch(&listing, last, usize::MAX));
                Ok(Some((batch, (next, left))))
            }
        })
    }

    fn read_batch(&self, listing: &Listing, after: JobRef, most: usize) -> BoxFuture<'static, Result<Batch>> {
        let listing = Listing { after: Some(after), limit: most.min(limits::PAGE_JOBS), ..listing.clone() };
        if listing.members_of.is_some() {
            let agent = self.clone();
            let summarised = |page: Page| (page.jobs.iter().map(Summary::from).collect(), page.next);
            return async move { agent.list(listing).await.map(summarised) }.boxed();
        }
        let search = self.read(move |database| database.search(&listing, Cursor::After(after.id), listing.limit));
        search.map(|found| found.map(|(batch, next)| (batch, next.map(Into::into)))).boxed()
    }

    fn keep_accepted(&self, stored: &mut Vec<Summary>, listing: &Listing) {
        for stored in stored.iter_mut().filter(|stored| !stored.state.is_final()) {
            self.parts.view.job(stored.reference()).inspect(|live| *stored = live.into());
        }
        stored.retain(|job| listing.accepts(job.state, job.user.as_ref()));
        for job in stored {
            if self.asker().is_some_and(|asker| !asker.may_touch(job.uid, job.user.as_deref())) {
                job.hide_values();
            }
        }
    }

    /// Whole jobs before this id, the newest first, and the id to go on from.
    pub(crate) async fn latest(
        &self,
        listing: &Listing,
        before: JobId,
        limit: usize,
    ) -> Result<(Vec<Summary>, Option<JobId>)> {
        let asked = listing.clone();
        let (mut found, next) =
            self.read(move |database| database.search(&asked, Cursor::Before(before), limit)).await?;
        self.keep_accepted(&mut found, listing);
        Ok((found, next))
    }

    /// The last job that lies before the list.
    async fn start_of(&self, listing: &Listing) -> Result<JobRef> {
        require(listing.members_of.is_none() || (listing.since.is_none() && listing.last.is_none()), || {
            "--since and --last choose among whole jobs, and not among members".into()
        })?;
        if let Some(after) = listing.after {
            return Ok(after);
        }
        let mut start = JobId(0);
        if let Some(time) = listing.since.map(|since| clock::wall().minus(since)) {
            start = self.read(move |database| database.last_id_before(time)).await?;
        }
        let Some(mut left) = listing.last else { return Ok(start.into()) };
        let mut before = Some(JobId(u64::MAX));
        while let Some(id) = before.filter(|&id| id > start) {
            let (found, next) = self.latest(listing, id, limits::PAGE_JOBS).await?;
            if let Some(first_left_out) = found.get(left) {
                return Ok(first_left_out.id.max(start).into());
            }
            left -= found.len();
            before = next;
        }
        Ok(start.into())
    }
}
