//! Who may use the dashboard.
//!
//! The token is never put in a cookie: browsers send those to every port of a host, and on a shared
//! machine the other ports are other people's.

use axum::response::{IntoResponse, Response};
use http::uri::Authority;
use http::{HeaderValue, Request, StatusCode, header};

use crate::model::error::Error;
use crate::wire::net::{PortAccess, bearer};

/// Returns the token that it shows, unless it comes from a page that may not ask.
pub fn token_shown<B>(
    request: &Request<B>,
    access: &PortAccess,
) -> Result<Option<Vec<u8>>, (StatusCode, &'static str)> {
    let text = |name| request.headers().get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
    let host = text(header::HOST).unwrap_or_default();
    // Another site can point its own name at this address. With TLS, the browser refuses that itself.
    if !access.is_secure && !host.parse::<Authority>().is_ok_and(|host| is_loopback(host.host())) {
        return Err((StatusCode::FORBIDDEN, "use localhost or 127.0.0.1 to reach the dashboard\n"));
    }
    if text(header::ORIGIN).is_some_and(|origin| origin.split_once("://").is_none_or(|(_, from)| from != host)) {
        return Err((StatusCode::FORBIDDEN, "another site may not use the dashboard\n"));
    }
    let in_query = request
        .uri()
        .query()
        .into_iter()
        .flat_map(|query| query.split('&'))
        .find_map(|pair| pair.strip_prefix("token="));
    Ok(bearer(request.headers()).or(in_query.map(str::as_bytes)).map(Vec::from))
}

pub fn refusal(error: Error) -> Response {
    match error {
        Error::Unauthenticated => {
            let why = "the token is missing or wrong; `headlet info` prints the address with it\n";
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, r#"Bearer realm="headlet""#)], why).into_response()
        }
        other => other.into_response(),
    }
}

fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}

pub fn sealed(mut response: Response) -> Response {
    let rules = [
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response.headers_mut().extend(rules.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
