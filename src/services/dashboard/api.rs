//! What the page asks for. It is the page's own, and no interface for other programs.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Extension, Path, Query};
use axum::response::{IntoResponse, Response};
use futures::TryStreamExt;
use futures::future::OptionFuture;
use http::{StatusCode, header};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::agent::Agent;
use crate::agent::info::Info;
use crate::model::calls::Listing;
use crate::model::error::{Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::{JobKind, JobState};
use crate::model::limits;
use crate::model::summary::Summary;
use crate::process::clock;
use crate::store::logs::{LogPart, LogQuery};

const ROWS: usize = 100;
/// A search gives up after this many jobs, and says where to go on.
const SEARCHED: usize = 200_000;
const BARS: usize = 2000;
const LARGEST_PART: u64 = 16 << 20;

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match crate::wire::status::code(&self) {
            tonic::Code::NotFound => StatusCode::NOT_FOUND,
            tonic::Code::InvalidArgument | tonic::Code::FailedPrecondition => StatusCode::BAD_REQUEST,
            tonic::Code::PermissionDenied => StatusCode::FORBIDDEN,
            tonic::Code::Unavailable | tonic::Code::ResourceExhausted => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, self.to_string()).into_response()
    }
}

pub async fn metrics(Extension(agent): Extension<Agent>) -> Result<Response> {
    let text = super::metrics::render(agent.metrics(), &agent.info().await?, &agent.services().await?);
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}

pub async fn overview(Extension(agent): Extension<Agent>) -> Result<Json<Value>> {
    let info = Info { dashboard_url: None, ..agent.info().await? };
    Ok(Json(json!({"now": clock::wall(), "info": info, "services": agent.services().await?})))
}

#[derive(Deserialize)]
pub struct Search {
    /// A state, or else a filter such as `unfinished`.
    state: Option<String>,
    #[serde(default)]
    text: String,
    before: Option<u64>,
}

/// The newest first. `next` is the `before` of the page after this one.
pub async fn jobs(
    Extension(agent): Extension<Agent>,
    Query(Search { state, text, before }): Query<Search>,
) -> Result<Json<Value>> {
    let listing = in_state(state, Listing::default())?;
    let text = text.to_lowercase();
    let is_shared = agent.asker().is_some();
    let named: Option<JobRef> = text.parse().ok();
    let is_wanted = |job: &Summary| {
        let mentions = |field: &str| field.to_lowercase().contains(&text);
        let is_users = is_shared && job.user.as_ref() == Some(&text);
        Some(job.reference()) != named
            && (mentions(&job.command) || job.name.as_deref().is_some_and(mentions) || is_users)
    };
    let mut found = Vec::new();
    let mut next = Some(JobId(before.unwrap_or(u64::MAX)));
    let mut searched = 0;
    while let Some(before) = next.filter(|_| found.len() <= ROWS && searched < SEARCHED) {
        // In pieces, so that commits go on in between.
        let limit = if searched == 0 { ROWS + 1 } else { limits::PAGE_JOBS };
        let piece;
        (piece, next) = agent.latest(&listing, before, limit).await?;
        searched += limit;
        found.extend(piece.into_iter().filter(is_wanted));
    }
    if found.len() > ROWS {
        found.truncate(ROWS);
        next = found.last().map(|job| job.id);
    }
    // The job with that very id comes first.
    if let Some(Ok(job)) = OptionFuture::from(named.filter(|_| before.is_none()).map(|job| agent.record(job))).await {
        found.splice(..0, listing.accepts(job.state, None).then(|| Summary::from(&job)));
    }
    add_members_gpus(&mut found, &agent);
    Ok(Json(json!({"jobs": found, "next": next})))
}

/// `state` is one, or else a filter such as `unfinished`.
fn in_state(state: Option<String>, listing: Listing) -> Result<Listing> {
    Ok(match state.as_deref().map(|state| (state, state.parse::<JobState>())) {
        None => listing,
        Some((_, Ok(state))) => Listing { states: vec![state], ..listing },
        Some((filter, Err(_))) => Listing { filter: filter.parse()?, ..listing },
    })
}

fn add_members_gpus(jobs: &mut [Summary], agent: &Agent) {
    let mut wholes: Vec<_> =
        jobs.iter_mut().filter(|job| job.members.is_some_and(|counts| counts.running > 0)).collect();
    let running = if wholes.is_empty() { Vec::new() } else { agent.running() };
    for whole in &mut wholes {
        let held = running.iter().filter(|member| member.id == whole.id).flat_map(|member| &member.gpus);
        whole.gpus = BTreeSet::from_iter(held).into_iter().cloned().collect();
    }
}

#[derive(Deserialize)]
pub struct Members {
    after: Option<u32>,
    state: Option<String>,
}

pub async fn job(
    Extension(agent): Extension<Agent>,
    Path(job): Path<JobRef>,
    Query(Members { after, state }): Query<Members>,
) -> Result<Json<Value>> {
    let found = agent.job(job).await?;
    let processes = if agent.check_reader(&found).is_ok() { agent.processes(job).await? } else { Vec::new() };
    let mut listing =
        in_state(state, Listing { after: after.map(|member| job.id.member(member)), ..Listing::members(job.id) })?;
    let mut members = Vec::new();
    let mut searched = 0;
    while found.kind != JobKind::Single && members.len() <= ROWS && searched < SEARCHED {
        listing.limit = if searched == 0 { ROWS + 1 } else { limits::PAGE_JOBS };
        searched += listing.limit;
        let page = agent.list(listing.clone()).await?;
        members.extend(page.jobs.iter().map(Summary::from));
        listing.after = page.next;
        if page.next.is_none() {
            break;
        }
    }
    let next = if members.len() > ROWS { members[ROWS - 1].member } else { listing.after.and_then(|last| last.member) };
    members.truncate(ROWS);
    Ok(Json(json!({"job": found, "processes": processes, "members": members, "next": next})))
}

#[derive(Deserialize)]
pub struct Range {
    #[serde(default)]
    from: u64,
    to: Option<u64>,
    most: u64,
}

/// The last bytes of a range, as they are now. The page polls this, since a browser keeps only six streams open.
pub async fn log_part(
    Extension(agent): Extension<Agent>,
    Path(job): Path<JobRef>,
    Query(Range { from, to, most }): Query<Range>,
) -> Result<Response> {
    let (start, bytes) = agent.log_part(job, from, to.unwrap_or(u64::MAX), most.min(LARGEST_PART)).await?;
    Ok(([("log-start", start)], bytes).into_response())
}

#[derive(Deserialize)]
pub struct Tail {
    tail: Option<u64>,
    attempt: Option<u32>,
    follow: Option<bool>,
}

/// The bytes, by default until the job is final.
pub async fn log(
    Extension(agent): Extension<Agent>,
    Path(job): Path<JobRef>,
    Query(Tail { tail, attempt, follow }): Query<Tail>,
) -> Result<Response> {
    agent.check_reader(&agent.record(job).await?)?;
    let bytes = |part| std::future::ready(Ok(if let LogPart::Bytes { data, .. } = part { Some(data) } else { None }));
    let log =
        agent.log(job, LogQuery { offset: 0, tail, attempt, follow: follow.unwrap_or(true) }).try_filter_map(bytes);
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(log)).into_response())
}

/// Answers once the order is on disk.
pub async fn cancel(Extension(agent): Extension<Agent>, Path(job): Path<JobRef>) -> Result<StatusCode> {
    agent.order_cancel(Some(vec![job]), None).await.map(|_| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Window {
    seconds: u32,
}

/// A bar for each attempt that held this machine's resources.
pub async fn timeline(
    Extension(agent): Extension<Agent>,
    Query(Window { seconds }): Query<Window>,
) -> Result<Json<Value>> {
    let (jobs, is_cut) = agent.ran_since(clock::wall().minus(Duration::from_secs(seconds.into())), BARS).await?;
    let own = jobs.iter().filter(|job| job.nodes <= 1 && job.pool().is_none());
    let bars = own.flat_map(|job| {
        job.attempts.iter().filter(|attempt| attempt.state != JobState::Pending).map(move |attempt| {
            json!({
                "job": job.reference(), "name": job.name, "state": attempt.state, "cpus": job.resources.cpus,
                "gpus": attempt.gpus, "started_at": attempt.started_at, "ended_at": attempt.ended_at,
            })
        })
    });
    Ok(Json(json!({"now": clock::wall(), "bars": bars.collect::<Vec<_>>(), "is_cut": is_cut})))
}
