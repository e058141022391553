//! What the page asks for. It is the page's own, and no interface for other programs.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Extension, Path, Query};
use axum::response::{IntoResponse, Response};
use futures::TryStreamExt;
use http::{StatusCode, header};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::agent::Agent;
use crate::agent::info::Info;
use crate::model::calls::{Filter, Listing};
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
    let state = state.unwrap_or_else(|| Filter::All.to_string());
    let text = text.to_lowercase();
    let (filter, state) = match state.parse::<JobState>() {
        Ok(JobState::Succeeded) => (Filter::All, Some(JobState::Succeeded)),
        Ok(state) => (if state.is_final() { Filter::Unsuccessful } else { Filter::Unfinished }, Some(state)),
        Err(_) => (state.parse()?, None),
    };
    let is_shared = agent.asker().is_some();
    let is_wanted = |job: &Summary| {
        let mentions = |field: &str| field.to_lowercase().contains(&text);
        state.is_none_or(|state| state == job.state)
            && (mentions(&job.command)
                || job.name.as_deref().is_some_and(mentions)
                || (is_shared && job.user.as_ref() == Some(&text))
                || job.id.to_string() == text)
    };
    let mut found = Vec::new();
    let mut next = Some(JobId(before.unwrap_or(u64::MAX)));
    let mut searched = 0;
    while let Some(before) = next.filter(|_| found.len() <= ROWS && searched < SEARCHED) {
        // In pieces, so that commits go on in between.
        let limit = if searched == 0 { ROWS + 1 } else { limits::PAGE_JOBS };
        let piece = agent.latest(filter, before, limit).await?;
        next = piece.last().filter(|_| piece.len() == limit).map(|job| job.id);
        searched += limit;
        found.extend(piece.into_iter().filter(is_wanted));
    }
    if found.len() > ROWS {
        found.truncate(ROWS);
        next = found.last().map(|job| job.id);
    }
    Ok(Json(json!({"jobs": found, "next": next})))
}

#[derive(Deserialize)]
pub struct Members {
    after: Option<u32>,
}

pub async fn job(
    Extension(agent): Extension<Agent>,
    Path(job): Path<JobRef>,
    Query(Members { after }): Query<Members>,
) -> Result<Json<Value>> {
    let found = agent.job(job).await?;
    let processes = if agent.check_reader(&found).is_ok() { agent.processes(job).await? } else { Vec::new() };
    let listing = Listing { after: after.map(|member| job.id.member(member)), limit: ROWS, ..Listing::members(job.id) };
    let members = if found.kind == JobKind::Single { Default::default() } else { agent.list(listing).await? };
    let next = members.next.and_then(|last| last.member);
    let members = members.jobs.iter().map(Summary::from).collect::<Vec<_>>();
    Ok(Json(json!({"job": found, "processes": processes, "members": members, "next": next})))
}

#[derive(Deserialize)]
pub struct Tail {
    tail: Option<u64>,
}

/// The bytes, until the job is final.
pub async fn log(
    Extension(agent): Extension<Agent>,
    Path(job): Path<JobRef>,
    Query(Tail { tail }): Query<Tail>,
) -> Result<Response> {
    agent.check_reader(&agent.record(job).await?)?;
    let bytes = |part| std::future::ready(Ok(if let LogPart::Bytes { data, .. } = part { Some(data) } else { None }));
    let log = agent.log(job, LogQuery { tail, ..LogQuery::following() }).try_filter_map(bytes);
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
    let jobs = agent.ran_since(clock::wall().minus(Duration::from_secs(seconds.into())), BARS).await?;
    let own = jobs.iter().filter(|job| job.nodes <= 1 && job.pool().is_none());
    let bars = own.flat_map(|job| {
        job.attempts.iter().filter(|attempt| attempt.state != JobState::Pending).map(move |attempt| {
            json!({
                "job": job.reference(), "name": job.name, "state": attempt.state, "cpus": job.resources.cpus,
                "gpus": attempt.gpus, "started_at": attempt.started_at, "ended_at": attempt.ended_at,
            })
        })
    });
    Ok(Json(json!({"now": clock::wall(), "bars": bars.collect::<Vec<_>>(), "is_cut": jobs.len() == BARS})))
}
