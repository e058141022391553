//! One request's way to a replica, and its answer's way back.

use std::convert::Infallible;
use std::sync::Arc;

use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version, header};
use hyper::body::{Body, Incoming};
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;

use super::body::Relayed;
use super::rotation::{self, Lease};
use super::{Visitor, headers};

/// A request that crashes replicas must not get to all of them.
const RESENDS: u32 = 2;

pub async fn forward(mut request: Request<Incoming>, visitor: Arc<Visitor>) -> Result<Response<Relayed>, Infallible> {
    visitor.rotation.count_request();
    if request.method() == Method::CONNECT {
        return Ok(refusal(StatusCode::METHOD_NOT_ALLOWED, "a load balancer does not tunnel".into()));
    }
    // A replica that misread the codings would take the body for the next request, on a connection that others share.
    if headers::codings(request.headers()).is_some() {
        let why = "the only transfer coding of a request is chunked; use Content-Encoding to compress it";
        return Ok(refusal(StatusCode::NOT_IMPLEMENTED, why.into()));
    }
    // HTTP/1.0 has no upgrades, interim answers or transfer codings.
    let is_modern = request.version() == Version::HTTP_11;
    let protocol = headers::strip(request.headers_mut()).filter(|_| is_modern);
    let from_client = protocol.is_some().then(|| upgrade::on(&mut request));
    let answered = exchange(outbound(request, protocol, visitor.address.clone()), &visitor, is_modern).await;
    visitor.interim.sent().await;
    let (mut response, lease) = match answered {
        Ok(answered) => answered,
        Err((status, why)) => return Ok(refusal(status, why)),
    };
    let codings = headers::codings(response.headers());
    let protocol = headers::strip(response.headers_mut());
    if let Some(codings) = codings {
        let Some(label) = headers::chunked_after(&codings).filter(|_| is_modern) else {
            let why = format!("the replica's answer has the transfer coding {codings}, which cannot be passed on");
            return Ok(refusal(StatusCode::BAD_GATEWAY, why));
        };
        response.headers_mut().insert(header::TRANSFER_ENCODING, label);
    }
    *response.version_mut() = Version::HTTP_11;
    Ok(match (response.status(), from_client.zip(protocol)) {
        (StatusCode::SWITCHING_PROTOCOLS, Some((from_client, protocol))) => {
            headers::ask_for_upgrade(response.headers_mut(), protocol);
            tokio::spawn(tunnel(from_client, upgrade::on(&mut response), lease, visitor));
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
    if let Some(authority) = head.uri.authority() {
        headers::set_host(&mut head.headers, authority);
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
    visitor: &Visitor,
    takes_interim: bool,
) -> Result<(Response<Incoming>, Lease), (StatusCode, String)> {
    let is_harmless = request.method().is_safe() && request.body().is_end_stream();
    let mut tried = Vec::new();
    let mut resent = 0;
    let mut failure = None;
    let mut has_waited = false;
    let rotation = &visitor.rotation;
    loop {
        let Some(mut lease) = rotation.pick(&tried) else {
            if !std::mem::replace(&mut has_waited, true) && Box::pin(rotation.wait_for_a_replica()).await {
                tried.clear();
                continue;
            }
            return Err(failure.unwrap_or_else(|| (StatusCode::SERVICE_UNAVAILABLE, rotation.why_empty())));
        };
        let port = lease.backend.port();
        let kept = lease.backend.kept_connection(is_harmless && resent == 0);
        let is_new = kept.is_none();
        let connected = match kept {
            Some(kept) => Ok(kept),
            // Boxed, so that the usual request does not carry this future's size.
            None => Box::pin(rotation::connect(port, &lease.backend.check)).await,
        };
        let mut connection = match connected {
            Ok(connection) => connection,
            Err(error) => {
                tried.push(port);
                // The agent hears of a crash only once the replica's last process is gone.
                rotation.drop_the_dead(true);
                failure
                    .get_or_insert((StatusCode::SERVICE_UNAVAILABLE, format!("no replica takes connections: {error}")));
                continue;
            }
        };
        let copy = (is_harmless && resent < RESENDS).then(|| bodiless_copy(&request));
        if takes_interim {
            let interim = Arc::clone(&visitor.interim);
            hyper::ext::on_informational(&mut request, move |answer| {
                interim.pass_on(answer.status(), answer.headers())
            });
        }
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

async fn tunnel(client: OnUpgrade, replica: OnUpgrade, _lease: Lease, _visitor: Arc<Visitor>) {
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
