//! Asking a replica whether it is ready.

use std::pin::Pin;

use http::{Method, Request, header};
use hyper::body::Body;

use super::body::Relayed;
use super::rotation;
use crate::model::service::Probe;
use crate::model::time::brief;

/// Says why it is not ready, if it is not. The connection is new, as a request's may be.
pub async fn probe(port: u16, probe: &Probe) -> Result<(), String> {
    let method = if probe.body.is_some() { Method::POST } else { Method::GET };
    let request = Request::builder().method(method).uri(&probe.path).header(header::CONNECTION, "close");
    let is_given = |wanted: &str| probe.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case(wanted));
    let content_type = probe.body.iter().map(|_| ("content-type".into(), "application/json".into()));
    let usual =
        content_type.chain([("host".to_owned(), format!("127.0.0.1:{port}"))]).filter(|(name, _)| !is_given(name));
    let request =
        usual.chain(probe.headers.clone()).fold(request, |request, (name, value)| request.header(name, value));
    let request =
        request.body(Relayed::Whole(probe.body.clone().map(Into::into))).map_err(|error| error.to_string())?;
    let ask = async {
        let unreachable = |error| format!("cannot connect to its HEADLET_PORT, {port}: {error}");
        let mut connection = rotation::connect(port).await.map_err(unreachable)?;
        let mut answer =
            connection.send_request(request).await.map_err(|error| format!("the probe failed: {error}"))?;
        // Hanging up on an answer would fill the replica's log with broken pipes.
        while let Some(Ok(_)) = std::future::poll_fn(|cx| Pin::new(answer.body_mut()).poll_frame(cx)).await {}
        answer
            .status()
            .is_success()
            .then_some(())
            .ok_or_else(|| format!("the probe was answered with {}", answer.status()))
    };
    let answer = tokio::time::timeout(probe.timeout, ask).await;
    answer.unwrap_or_else(|_| Err(format!("the probe had no answer within {}", brief(probe.timeout))))
}
