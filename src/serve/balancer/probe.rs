//! Asking a replica whether it is ready.

use std::collections::BTreeMap;
use std::io;

use http::response::Parts;
use http::{HeaderMap, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};

use super::body::Relayed;
use super::listener::ListenerCheck;
use super::{redirect, rotation};
use crate::model::time::brief;
use crate::process::is_shortage;
use crate::serve::model::Probe;

/// As many as SkyPilot's probe follows.
const MOST_REDIRECTS: usize = 30;
const MOST_BYTES_READ: usize = 1 << 20;

/// One request of a probe: the first, or one that a redirect calls for.
struct Question<'a> {
    probe: &'a Probe,
    host: String,
    path: String,
    body: Option<&'a str>,
    /// Those that the redirects so far have set. Some servers redirect until they get theirs back.
    cookies: BTreeMap<String, String>,
}

enum Failure {
    /// What is wrong with the replica.
    Replica(String),
    /// The agent could not open a connection.
    Shortage,
}

impl From<String> for Failure {
    fn from(problem: String) -> Self {
        Self::Replica(problem)
    }
}

/// Says why it is not ready, if it is not and could be asked. Each connection is new, as a request's may be.
pub async fn probe(port: u16, worker: Option<i32>, probe: &Probe) -> Option<Result<(), String>> {
    match tokio::time::timeout(probe.timeout, follow(port, &ListenerCheck::below(worker), probe)).await {
        Ok(Ok(())) => Some(Ok(())),
        Ok(Err(Failure::Replica(problem))) => Some(Err(problem)),
        Ok(Err(Failure::Shortage)) => None,
        Err(_) => Some(Err(format!("the probe had no answer within {}", brief(probe.timeout)))),
    }
}

async fn follow(port: u16, check: &ListenerCheck, probe: &Probe) -> Result<(), Failure> {
    let mut question = Question::first(port, probe);
    for redirects in 0..=MOST_REDIRECTS {
        let Parts { status, headers, .. } = ask(port, check, question.request()?).await?;
        let is_redirect = matches!(status.as_u16(), 301 | 302 | 303 | 307 | 308);
        let Some(location) = headers.get(header::LOCATION).filter(|_| is_redirect) else {
            return match redirects {
                _ if status.is_success() => Ok(()),
                0 => Err(format!("the probe was answered with {status}").into()),
                _ => Err(format!("the probe was redirected, and then answered with {status}").into()),
            };
        };
        // What another server answers says nothing of this replica, and the probe's headers may hold secrets.
        question.path =
            redirect::target(location.as_bytes(), &question.path, &question.host, port).map_err(|place| {
                format!(
                    "the probe was redirected away from the replica, to {place}; probe a path that it answers itself"
                )
            })?;
        if !matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT) {
            question.body = None;
        }
        question.keep_cookies(&headers);
    }
    Err(format!("the probe was redirected more than {MOST_REDIRECTS} times; probe a path that the replica answers")
        .into())
}

async fn ask(port: u16, check: &ListenerCheck, request: Request<Relayed>) -> Result<Parts, Failure> {
    let unreachable = |error: io::Error| match error.kind() {
        _ if is_shortage(&error) => Failure::Shortage,
        io::ErrorKind::ConnectionRefused => format!("it is not listening on its HEADLET_PORT, {port}").into(),
        io::ErrorKind::AddrInUse => format!("its HEADLET_PORT, {port}, is taken: {error}").into(),
        _ => format!("cannot connect to its HEADLET_PORT, {port}: {error}").into(),
    };
    let mut connection = rotation::connect(port, check).await.map_err(unreachable)?;
    let answer = connection.send_request(request).await.map_err(|error| format!("the probe failed: {error}"))?;
    let (head, body) = answer.into_parts();
    let mut body = Limited::new(body, MOST_BYTES_READ);
    // Hanging up on an answer would fill the replica's log with broken pipes.
    while let Some(Ok(_)) = body.frame().await {}
    Ok(head)
}

impl<'a> Question<'a> {
    fn first(port: u16, probe: &'a Probe) -> Self {
        let host = given(probe, "host").map_or_else(|| format!("127.0.0.1:{port}"), Into::into);
        Self { probe, host, path: probe.path.clone(), body: probe.body.as_deref(), cookies: BTreeMap::new() }
    }

    fn request(&self) -> Result<Request<Relayed>, String> {
        let method = if self.body.is_some() { Method::POST } else { Method::GET };
        let mut request = Request::builder().method(method).uri(&self.path).header(header::CONNECTION, "close");
        let mut usual = vec![("host", self.host.as_str()), ("accept", "*/*"), ("user-agent", "headlet")];
        usual.extend(self.body.map(|_| ("content-type", "application/json")));
        for (name, value) in usual {
            if given(self.probe, name).is_none() {
                request = request.header(name, value);
            }
        }
        let has_lost_its_body = self.probe.body.is_some() && self.body.is_none();
        let mut cookies = Vec::new();
        for (name, value) in &self.probe.headers {
            match name.to_ascii_lowercase().as_str() {
                "cookie" => cookies.push(value.clone()),
                "content-type" | "content-length" if has_lost_its_body => {}
                _ => request = request.header(name, value),
            }
        }
        cookies.extend(self.cookies.iter().map(|(name, value)| format!("{name}={value}")));
        if !cookies.is_empty() {
            request = request.header(header::COOKIE, cookies.join("; "));
        }
        let body = Relayed::Whole(self.body.map(|body| body.to_owned().into()));
        request.body(body).map_err(|error| format!("the probe cannot be sent: {error}"))
    }

    fn keep_cookies(&mut self, headers: &HeaderMap) {
        for cookie in headers.get_all(header::SET_COOKIE) {
            if let Some((name, value)) = cookie.to_str().ok().and_then(|text| text.split(';').next()?.split_once('=')) {
                self.cookies.insert(name.trim().into(), value.trim().into());
            }
        }
    }
}

fn given<'a>(probe: &'a Probe, header: &str) -> Option<&'a str> {
    probe.headers.iter().find(|(name, _)| name.eq_ignore_ascii_case(header)).map(|(_, value)| value.as_str())
}
