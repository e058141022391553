//! One request's way to a replica, and its answer's way back.

use std::convert::Infallible;
use std::sync::Arc;

use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version, header};
use hyper::body::{Body, Incoming};
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;

use super::body::Relayed;
use super::rotation::{self, Lease, Rotation};
use super::{Place, headers};

/// A request that crashes replicas must not get to all of them.
const RESENDS: u32 = 2;

pub async fn forward(
    mut request: Request<Incoming>,
    rotation: Arc<Rotation>,
    client: HeaderValue,
    place: Place,
) -> Result<Response<Relayed>, Infallible> {
    rotation.count_request();
    if request.method() == Method::CONNECT {
        return Ok(refusal(StatusCode::METHOD_NOT_ALLOWED, "a load balancer does not tunnel".into()));
    }
    let protocol = headers::strip(request.headers_mut());
    let from_client = protocol.is_some().then(|| upgrade::on(&mut request));
    let (mut response, lease) = match exchange(outbound(request, protocol, client), &rotation).await {
        Ok(answered) => answered,
        Err((status, why)) => return Ok(refusal(status, why)),
    };
    let protocol = headers::strip(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    Ok(match (response.status(), from_client.zip(protocol)) {
        (StatusCode::SWITCHING_PROTOCOLS, Some((from_client, protocol))) => {
            headers::ask_for_upgrade(response.headers_mut(), protocol);
            tokio::spawn(tunnel(from_client, upgrade::on(&mut response), lease, place));
            response.map(|_| Relayed::Whole(None))
        }
        (StatusCode::SWITCHING_PROTOCOLS, None) => {
            refusal(StatusCode::BAD_GATEWAY, "the replica switched to a protocol that was not asked for".into())
        }
        _ => response.map(|body| Relayed::Response { body, _lease: lease }),
    })
}

fn outbound(request: Request<Incoming>, upgrade: Option<HeaderValue>, client: HeaderValue) -> Request<Relayed> {
    let (mut head, body) = request.into_parts();
    head.version = Version::HTTP_11;
    if head.uri.authority().is_some() {
        head.uri = head.uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    }
    // hyper tells the client to go on as soon as the body is asked for.
    head.headers.remove(header::EXPECT);
    if body.size_hint().exact().is_none() {
        head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if let Some(protocol) = upgrade {
        headers::ask_for_upgrade(&mut head.headers, protocol);
    }
    headers::add_origin(&mut head.headers, client);
    Request::from_parts(head, if body.is_end_stream() { Relayed::Whole(None) } else { Relayed::Request(body) })
}

/// Tries replicas until one answers. A request goes to another only if none of it was sent, or if it
/// has no body and its method changes nothing.
async fn exchange(
    mut request: Request<Relayed>,
    rotation: &Rotation,
) -> Result<(Response<Incoming>, Lease), (StatusCode, String)> {
    let is_harmless = request.method().is_safe() && request.body().is_end_stream();
    let mut tried = Vec::new();
    let mut resent = 0;
    let mut failure = None;
    loop {
        let mut lease = rotation
            .pick(&tried)
            .map_err(|why_empty| failure.clone().unwrap_or((StatusCode::SERVICE_UNAVAILABLE, why_empty)))?;
        let port = lease.backend.port();
        let kept = lease.backend.kept_connection(is_harmless && resent == 0);
        let is_new = kept.is_none();
        let connected = match kept {
            Some(kept) => Ok(kept),
            // Boxed, so that the usual request does not carry this future's size.
            None => Box::pin(rotation::connect(port)).await,
        };
        let mut connection = match connected {
            Ok(connection) => connection,
            Err(error) => {
                tried.push(port);
                failure
                    .get_or_insert((StatusCode::SERVICE_UNAVAILABLE, format!("no replica takes connections: {error}")));
                continue;
            }
        };
        let copy = (is_harmless && resent < RESENDS).then(|| bodiless_copy(&request));
        let mut error = match connection.try_send_request(request).await {
            Ok(response) => {
                lease.connection = Some(connection);
                return Ok((response, lease));
            }
            Err(error) => error,
        };
        let unsent = error.take_message();
        let problem = format!("the replica gave no answer: {}", error.into_error());
        resent += u32::from(unsent.is_none());
        request = unsent.or(copy).ok_or_else(|| (StatusCode::BAD_GATEWAY, problem.clone()))?;
        // A kept connection may only have gone stale, which says nothing of its replica.
        tried.extend(is_new.then_some(port));
        failure = Some((StatusCode::BAD_GATEWAY, problem));
    }
}

fn bodiless_copy(request: &Request<Relayed>) -> Request<Relayed> {
    let mut copy = Request::new(Relayed::Whole(None));
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    copy
}

async fn tunnel(client: OnUpgrade, replica: OnUpgrade, _lease: Lease, _place: Place) {
    if let Ok((client, replica)) = futures::future::try_join(client, replica).await {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(replica)).await;
    }
}

fn refusal(status: StatusCode, why: String) -> Response<Relayed> {
    let mut response = Response::new(Relayed::Whole(Some(format!("headlet: {why}\n").into())));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    if status == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(1));
    }
    response
}
