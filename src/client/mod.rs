//! A client of an agent in another process.

pub mod connection;
mod remote;
mod services;
mod upkeep;

use std::path::Path;
use std::time::Duration;

use futures::{Stream, StreamExt, TryFutureExt};
use serde::Serialize;
use tonic::{Response, Status, Streaming};

use self::connection::Connection;
pub use self::remote::Remote;
use crate::agent::info::Info;
use crate::agent::ticket::{Ticket, encode_input};
use crate::agent::with_callers_context;
use crate::model::autostop::{AutostopChange, Hook};
use crate::model::calls::{Listing, Page, Prune, Pruned, Submitted, Whose};
use crate::model::edit::Edit;
use crate::model::error::{Error, Result, require};
use crate::model::ids::{JobId, JobRef, RequestId};
use crate::model::info::ProcessInfo;
use crate::model::input::{Input, Screen};
use crate::model::job::Job;
use crate::model::range::MemberRange;
use crate::model::request::Request;
use crate::model::rerun::Rerun;
use crate::model::spec::JobSpec;
use crate::model::summary::Summary;
use crate::model::task_spec::TaskSpec;
use crate::model::time::{Timestamp, micros};
use crate::model::usage::{DiskUse, UsageTotal};
use crate::model::user::User;
use crate::process::inheritance;
use crate::store::home::Home;
use crate::store::logs::{Log, LogQuery};
use crate::wire::proto::jobs_client::JobsClient;
use crate::wire::proto::node_client::NodeClient;
use crate::wire::proto::requests_client::RequestsClient;
use crate::wire::{Wire, proto};

/// The agent is trusted, and a page of jobs with long commands is large.
const LARGEST_ANSWER: usize = 256 << 20;

pub const TOO_OLD: &str = "the agent is too old for that; restart it with `headlet shutdown` (jobs go on)";

/// One connection to a running agent. Each method does what the [`Agent`](crate::Agent)'s of the
/// same name does. It needs a tokio runtime.
///
/// If the agent goes away, calls fail with [`Error::Unavailable`]; connect again to go on.
#[derive(Clone)]
pub struct Client(Connection);

impl Client {
    /// Connects to the agent that the `headlet` command uses: the machine's shared one if there is one, unless
    /// `HEADLET_HOME` is set, and otherwise that of the default state directory.
    pub async fn connect() -> Result<Self> {
        Self::connect_at(&Home::for_clients()?).await
    }

    /// Connects to the agent of this state directory.
    pub async fn connect_to(home: impl AsRef<Path>) -> Result<Self> {
        Self::connect_at(&Home::at(home.as_ref())).await
    }

    pub(crate) async fn connect_at(home: &Home) -> Result<Self> {
        use std::io::ErrorKind::{ConnectionRefused, NotFound};
        let absent = || {
            match home.is_shared() {
            true => "this machine's shared agent is not running; ask an admin to start it, or set HEADLET_HOME for one of your own".into(),
            false => format!("no agent is running in {}", home.path().display()),
        }
        };
        match home.connect() {
            Ok(socket) => Connection::over(socket, !home.is_shared()).await.map(Self),
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => {
                Err(Error::Unavailable { problem: absent() })
            }
            Err(error) => Err(Error::System {
                action: format!("reach an agent at {}", home.socket().display()),
                cause: error.to_string(),
            }),
        }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn agents_pid(&self) -> Option<i32> {
        self.0.agent
    }

    fn jobs(&self) -> JobsClient<Connection> {
        JobsClient::with_origin(self.0.clone(), connection::origin()).max_decoding_message_size(LARGEST_ANSWER)
    }

    fn calls(&self) -> RequestsClient<Connection> {
        RequestsClient::with_origin(self.0.clone(), connection::origin()).max_decoding_message_size(LARGEST_ANSWER)
    }

    fn node(&self) -> NodeClient<Connection> {
        NodeClient::with_origin(self.0.clone(), connection::origin())
    }

    /// Adds all that the job would inherit as a child of this process.
    fn with_callers_process(&self, mut spec: JobSpec) -> Result<JobSpec> {
        let mut caller = inheritance::current();
        if self.0.is_remote() {
            caller.cores.clear();
        }
        spec.caller = Some(caller);
        spec.umask = spec.umask.or_else(inheritance::current_umask);
        let mut spec = with_callers_context(spec)?;
        spec.base_env.take_if(|_| spec.has_clean_env);
        Ok(spec)
    }

    /// An older agent would ignore what it does not know, and do something else than was asked.
    async fn check_level(&self, asks_for_more: bool) -> Result<()> {
        require(!asks_for_more || self.info_without_gpu_use().await?.api_level >= 2, || TOO_OLD.into())
    }

    /// Queues a job. It gets this process's limits, niceness and cores.
    pub async fn submit(&self, spec: JobSpec) -> Result<Submitted> {
        let spec = self.with_callers_process(spec)?;
        // An oversized job gets its own message here, instead of gRPC's.
        crate::model::admission::validate(&spec)?;
        let JobSpec { sweep, stdin, tied, on_end, output, preemptible, .. } = &spec;
        let is_unusual = !sweep.is_empty() || stdin.is_some() || *tied || on_end.is_some() || output.is_some();
        self.check_level(is_unusual || *preemptible || spec.tasks.iter().any(TaskSpec::has_own_files)).await?;
        decoded(self.jobs().submit(spec.encode()).await)
    }

    /// How a job stands.
    pub async fn job(&self, job: impl Into<JobRef>) -> Result<Job> {
        decoded(self.jobs().get(wire(job)).await)
    }

    /// The unfinished job with this name, or else the newest that had it.
    pub async fn find(&self, name: &str) -> Result<JobId> {
        Ok(JobId(self.jobs().find(proto::JobName { name: name.into() }).await?.into_inner().id))
    }

    /// A running job's processes, each before its children.
    pub async fn processes(&self, job: impl Into<JobRef>) -> Result<Vec<ProcessInfo>> {
        decoded(self.jobs().processes(wire(job)).await)
    }

    /// One page of jobs.
    pub async fn list(&self, listing: Listing) -> Result<Page> {
        self.check_level(is_narrowed(&listing)).await?;
        decoded(self.jobs().list(listing.encode()).await)
    }

    /// A line for each job, in batches.
    pub fn summaries(&self, listing: Listing) -> impl Stream<Item = Result<Vec<Summary>>> + Send + use<> {
        let client = self.clone();
        let batches = async move {
            client.check_level(is_narrowed(&listing)).await?;
            Ok(items(client.jobs().summaries(listing.encode()).await?))
        };
        batches.try_flatten_stream()
    }

    /// Waits until a job is final.
    pub async fn wait(&self, job: impl Into<JobRef>) -> Result<Job> {
        decoded(self.jobs().wait(wire(job)).await)
    }

    /// Waits until no job is unfinished.
    pub async fn wait_idle(&self) -> Result<()> {
        self.wait_idle_of(Whose::Own).await
    }

    /// Waits until none of these users' jobs is unfinished.
    pub async fn wait_idle_of(&self, whose: Whose) -> Result<()> {
        decoded(self.jobs().wait_idle(proto::WaitIdleRequest { whose: self.spelt(whose).await? }).await)
    }

    async fn spelt(&self, whose: Whose) -> Result<Option<proto::Whose>> {
        // An older agent goes by who asks, and would take root to mean everyone's jobs.
        let is_assumed = |caller: Option<User>| match caller {
            None => !matches!(whose, Whose::User(_)),
            Some(caller) => whose == if caller.uid == 0 { Whose::Everyone } else { Whose::Own },
        };
        if !(self.0.is_personal && is_assumed(None)) {
            let info = self.info_without_gpu_use().await?;
            require(info.api_level >= 3 || is_assumed(info.caller), || TOO_OLD.into())?;
        }
        Ok(whose.encode())
    }

    /// Notes that the caller knows of the failures up to this id. Returns the highest id so noted.
    pub async fn mark_reported(&self, up_to: JobId) -> Result<JobId> {
        let mark: JobRef = decoded(self.jobs().mark_reported(wire(up_to)).await)?;
        Ok(mark.id)
    }

    /// Cancels a job, and waits until its processes are gone.
    pub async fn cancel(&self, job: impl Into<JobRef>) -> Result<Job> {
        let job = job.into();
        self.cancel_many([job], None).await?.pop().ok_or(Error::UnknownJob { job })
    }

    /// Cancels jobs, and waits until their processes are gone.
    pub async fn cancel_many(
        &self,
        jobs: impl IntoIterator<Item = impl Into<JobRef>>,
        grace: Option<Duration>,
    ) -> Result<Vec<Job>> {
        let request = proto::CancelRequest {
            jobs: jobs.into_iter().map(wire).collect(),
            all: false,
            whose: None,
            grace_us: grace.map(micros),
        };
        decoded(self.jobs().cancel(request).await)
    }

    /// Cancels ranges of members and any other jobs, and waits until their processes are gone.
    pub async fn cancel_ranges(
        &self,
        ranges: Vec<MemberRange>,
        jobs: Vec<JobRef>,
        grace: Option<Duration>,
    ) -> Result<Vec<Job>> {
        let request =
            proto::CancelRangesRequest { ranges: ranges.encode(), jobs: jobs.encode(), grace_us: grace.map(micros) };
        decoded(self.jobs().cancel_ranges(request).await)
    }

    /// Cancels every unfinished job. Returns those that have survivors.
    pub async fn cancel_all(&self, grace: Option<Duration>) -> Result<Vec<Job>> {
        self.cancel_all_of(Whose::Own, grace).await
    }

    /// Cancels every unfinished job of these users. Returns those that have survivors.
    pub async fn cancel_all_of(&self, whose: Whose, grace: Option<Duration>) -> Result<Vec<Job>> {
        let whose = self.spelt(whose).await?;
        let request = proto::CancelRequest { jobs: Vec::new(), all: true, grace_us: grace.map(micros), whose };
        decoded(self.jobs().cancel(request).await)
    }

    /// Queues a finished job again.
    pub async fn rerun(&self, job: impl Into<JobRef>, mut how: Rerun) -> Result<Submitted> {
        self.check_level(
            how != Rerun { failed_only: how.failed_only, secrets: how.secrets.clone(), ..Rerun::default() },
        )
        .await?;
        how.base_env.get_or_insert_with(crate::process::machine::environment);
        let request = proto::RerunRequest { job: Some(wire(job)), ..how.encode() };
        decoded(self.jobs().rerun(request).await)
    }

    /// Changes an unfinished job's priority.
    pub async fn set_priority(&self, job: JobId, priority: i32) -> Result<()> {
        decoded(self.jobs().set_priority(proto::SetPriorityRequest { id: job.0, priority }).await)
    }

    /// Each change of a job's state, from when this returns.
    pub async fn events(&self) -> Result<impl Stream<Item = Result<Job>> + Send + use<>> {
        self.jobs().events(proto::EventsRequest {}).await.map(items).map_err(Error::from)
    }

    /// A job's log.
    pub fn log(&self, job: impl Into<JobRef>, query: LogQuery) -> Log {
        let mut jobs = self.jobs();
        let request = proto::LogsRequest { job: Some(wire(job)), query: Some(query.encode()) };
        Log::new(async move { Ok(items(jobs.logs(request).await?)) }.try_flatten_stream())
    }

    /// Removes finished jobs and their logs.
    pub async fn prune(&self, which: Prune) -> Result<Pruned> {
        self.prune_of(Whose::Own, which).await
    }

    /// Removes these users' finished jobs and their logs.
    pub async fn prune_of(&self, whose: Whose, which: Prune) -> Result<Pruned> {
        which.check_scope()?;
        self.check_level(which.dry_run).await?;
        let request = proto::PruneRequest { whose: self.spelt(whose).await?, ..which.encode() };
        decoded(self.jobs().prune(request).await)
    }

    /// Removes these finished jobs and their logs.
    pub async fn prune_jobs(&self, jobs: Vec<JobId>, which: Prune) -> Result<Pruned> {
        if jobs.is_empty() {
            return Ok(Pruned::default());
        }
        self.check_level(true).await?;
        decoded(self.jobs().prune(proto::PruneRequest { jobs: jobs.encode(), ..which.encode() }).await)
    }

    /// Changes an unfinished job.
    pub async fn edit(&self, job: JobId, edit: Edit) -> Result<()> {
        decoded(self.jobs().edit(proto::EditRequest { id: job.0, edit: Some(edit.encode()) }).await)
    }

    /// Keeps a job from starting, or lets it go.
    pub async fn set_held(&self, job: JobId, held: bool) -> Result<()> {
        decoded(self.jobs().set_held(proto::SetHeldRequest { id: job.0, held }).await)
    }

    /// Returns once the job has started, and its stdin has taken all of this.
    pub async fn send_input(&self, job: JobId, input: Input) -> Result<()> {
        decoded(self.jobs().send_input(proto::InputRequest { id: job.0, input: Some(input.encode()) }).await)
    }

    /// What the job's terminal shows, once the job has started.
    pub async fn screen(&self, job: JobId) -> Result<Screen> {
        decoded(self.jobs().get_screen(wire(job)).await)
    }

    /// Holds on to a tied job until it is final. Dropping the last such future cancels the job.
    pub async fn tie(&self, job: JobId) -> Result<Job> {
        decoded(self.jobs().tie(wire(job)).await)
    }

    /// The time that the jobs on record have held CPUs and GPUs, by user and name.
    pub async fn usage(&self, since: Option<Duration>) -> Result<Vec<UsageTotal>> {
        Wire::decode(
            self.jobs().get_usage(proto::UsageRequest { since_us: since.map(micros) }).await?.into_inner().totals,
        )
    }

    /// The bytes that logs and snapshots take.
    pub async fn disk_use(&self) -> Result<DiskUse> {
        decoded(self.node().get_disk_use(proto::DiskUseRequest {}).await)
    }

    /// Calls a named handler.
    pub async fn request<O>(&self, name: &str, input: &impl Serialize) -> Result<Ticket<O>> {
        let request = proto::CallRequest { name: name.into(), input_json: encode_input(input)?.to_string() };
        Ok(self.ticket(self.calls().submit(request).await?.into_inner().id.parse()?))
    }

    /// Another ticket for a request.
    pub fn ticket<O>(&self, id: RequestId) -> Ticket<O> {
        let mut calls = self.calls();
        Ticket::new(id, async move { decoded(calls.wait(proto::RequestId { id: id.encode() }).await) })
    }

    /// Unfinished requests and the latest finished ones, oldest first.
    pub async fn requests(&self) -> Result<Vec<Request>> {
        decoded(self.calls().list(proto::ListRequestsRequest {}).await)
    }

    /// Cancels a request, and waits until it is over.
    pub async fn cancel_request(&self, id: RequestId) -> Result<Request> {
        decoded(self.calls().cancel(proto::RequestId { id: id.to_string() }).await)
    }

    /// A request's log.
    pub fn request_log(&self, id: RequestId, query: LogQuery) -> Log {
        let mut calls = self.calls();
        let request = proto::RequestLogsRequest { id: id.to_string(), query: Some(query.encode()) };
        Log::new(async move { Ok(items(calls.logs(request).await?)) }.try_flatten_stream())
    }

    /// How the agent stands.
    pub async fn info(&self) -> Result<Info> {
        decoded(self.node().get_info(proto::InfoRequest::default()).await)
    }

    /// This does not wake the GPUs' driver.
    pub(crate) async fn info_without_gpu_use(&self) -> Result<Info> {
        decoded(self.node().get_info(proto::InfoRequest { without_gpu_use: true }).await)
    }

    /// Stops or resumes the starting of jobs.
    pub async fn set_paused(&self, paused: bool) -> Result<()> {
        decoded(self.node().set_paused(proto::SetPausedRequest { paused, at: None }).await)
    }

    /// Pauses the queue from this time on. Until then, only jobs that will be over by that time start.
    pub async fn pause_at(&self, at: Timestamp) -> Result<()> {
        require(self.info_without_gpu_use().await?.api_level >= 3, || TOO_OLD.into())?;
        decoded(self.node().set_paused(proto::SetPausedRequest { paused: true, at: Some(at.as_micros()) }).await)
    }

    /// Sets autostop or turns it off.
    pub async fn set_autostop(&self, change: AutostopChange, hooks: Option<Vec<Hook>>) -> Result<()> {
        let replace_hooks = hooks.is_some();
        let hooks = hooks.unwrap_or_default().encode();
        let request = proto::SetAutostopRequest { change: Some(change.encode()), replace_hooks, hooks };
        decoded(self.node().set_autostop(request).await)
    }

    /// Runs the preemption hooks.
    pub async fn preempted(&self) -> Result<()> {
        decoded(self.node().preempted(proto::PreemptedRequest {}).await)
    }

    /// The token that stands for this user on a shared agent's TCP port. `renew` first revokes theirs for both ports.
    pub async fn token(&self, renew: bool) -> Result<String> {
        Ok(self.node().get_token(proto::TokenRequest { renew }).await?.into_inner().token)
    }

    /// Tells the agent to stop. Running jobs go on.
    pub async fn begin_shutdown(&self) -> Result<()> {
        decoded(self.node().shutdown(proto::ShutdownRequest {}).await)
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

fn wire(job: impl Into<JobRef>) -> proto::JobRef {
    job.into().encode()
}

fn decoded<T: Wire<P>, P>(answer: Result<Response<P>, Status>) -> Result<T> {
    T::decode(answer?.into_inner())
}

fn items<T: Wire<P>, P>(stream: Response<Streaming<P>>) -> impl Stream<Item = Result<T>> {
    stream.into_inner().map(|item| T::decode(item?))
}

fn is_narrowed(Listing { user, states, name, since, last, .. }: &Listing) -> bool {
    user.is_some() || !states.is_empty() || name.is_some() || since.is_some() || last.is_some()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_personal_agent_is_not_asked_what_all_means() {
        for (is_personal, whose, asks) in [
            (true, Whose::Own, false),
            (true, Whose::Everyone, false),
            (true, Whose::User("ann".into()), true),
            (false, Whose::Own, true),
        ] {
            let (socket, _silent_agent) = std::os::unix::net::UnixStream::pair().unwrap();
            let client = Client(Connection::over(socket, is_personal).await.unwrap());
            assert_eq!(client.spelt(whose).now_or_never().is_none(), asks);
        }
    }
}
