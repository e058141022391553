//! The dashboard and the metrics, over HTTP. The page is one file that fetches nothing from elsewhere.

mod api;
mod guard;
mod metrics;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use futures::TryFutureExt;
use http::header;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tonic::codegen::Service;

use crate::agent::Agent;
use crate::model::error::Result;
use crate::model::operation::Channel;
use crate::sharing::Callers;
use crate::wire::net::{PortAccess, Socket, Token};

const PAGE: &str = include_str!("assets/page.html");
const STYLE: &str = include_str!("assets/style.css");
const SCRIPT: &str = concat!(
    include_str!("assets/dom.js"),
    include_str!("assets/terminal.js"),
    include_str!("assets/log.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/views.js"),
);
const IDLE_CONNECTION: Duration = Duration::from_secs(60);

/// Each request brings the handle that acts for its caller.
fn routes() -> Router {
    Router::new()
        .route("/", get(page))
        .route("/metrics", get(api::metrics))
        .route("/api/overview", get(api::overview))
        .route("/api/timeline", get(api::timeline))
        .route("/api/jobs", get(api::jobs))
        .route("/api/jobs/{job}", get(api::job))
        .route("/api/jobs/{job}/log", get(api::log))
        .route("/api/jobs/{job}/log/part", get(api::log_part))
        .route("/api/jobs/{job}/cancel", post(api::cancel))
}

#[derive(Clone)]
pub struct Dashboard {
    agent: Agent,
    callers: Callers,
    routes: Router,
}

impl Dashboard {
    pub fn new(agent: Agent, callers: Callers) -> Self {
        Self { agent, callers, routes: routes() }
    }

    async fn answer(
        mut self,
        mut request: http::Request<Incoming>,
        access: Arc<PortAccess>,
    ) -> Result<Response, Infallible> {
        let shown = match guard::token_shown(&request, &access) {
            Ok(shown) => shown,
            Err(refusal) => return Ok(refusal.into_response()),
        };
        match self.callers.with_token(shown, &access, Channel::Dashboard).await {
            Ok(origin) => request.extensions_mut().insert(self.agent.on_behalf_of(origin)),
            Err(error) => return Ok(guard::refusal(error)),
        };
        self.routes.call(request).await
    }
}

pub async fn serve_connection(socket: Socket, access: Arc<PortAccess>, dashboard: Dashboard) {
    let answer = move |request| dashboard.clone().answer(request, Arc::clone(&access)).map_ok(guard::sealed);
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_CONNECTION);
    let _ = http.serve_connection(TokioIo::new(socket), hyper::service::service_fn(answer)).await;
}

/// Only the script and the style that carry this answer's nonce may run, whatever gets into the page.
async fn page() -> Result<Response> {
    let nonce = Token::random()?;
    let nonce = nonce.reveal();
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let page = PAGE.replace("{{nonce}}", nonce).replace("/*style*/", STYLE).replace("/*script*/", SCRIPT);
    Ok(([(header::CONTENT_SECURITY_POLICY, policy)], Html(page)).into_response())
}
