//! Which headers cross the proxy (RFC 9110, section 7.6.1).

use std::net::IpAddr;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::uri::Authority;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "http2-settings"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// Removes what concerns only one connection. Returns the protocol that the sender would switch to.
pub fn strip(headers: &mut HeaderMap) -> Option<HeaderValue> {
    if !headers.keys().any(is_hop_by_hop) {
        return None;
    }
    let mut unwanted: Vec<_> = items(headers, header::CONNECTION).flat_map(HeaderName::from_bytes).collect();
    let upgrade = unwanted.contains(&header::UPGRADE).then(|| protocols(headers)).flatten();
    // Chunks say where a body ends, and a length beside them must not reach a reader that believes it.
    unwanted.extend(headers.contains_key(header::TRANSFER_ENCODING).then_some(header::CONTENT_LENGTH));
    unwanted.extend(headers.keys().filter(|name| is_hop_by_hop(name)).cloned());
    for name in unwanted {
        let _ = headers.remove(name);
    }
    upgrade
}

/// The members of a list, which may be spread over several lines.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let items = headers.get_all(name).into_iter().flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// Those of `Upgrade`, less HTTP itself: its later requests would pass unseen in the tunnel, all to one replica.
fn protocols(headers: &HeaderMap) -> Option<HeaderValue> {
    let is_http = |protocol: &[u8]| {
        let name = protocol.split(|&byte| byte == b'/').next().unwrap_or_default();
        [&b"h2c"[..], b"h2", b"http"].iter().any(|http| name.eq_ignore_ascii_case(http))
    };
    let others: Vec<_> = items(headers, header::UPGRADE).filter(|protocol| !is_http(protocol)).collect();
    HeaderValue::from_bytes(&others.join(&b", "[..])).ok().filter(|list| !list.is_empty())
}

/// The transfer codings that a body still has once hyper has undone the last one, chunked.
pub fn codings(headers: &HeaderMap) -> Option<String> {
    let mut codings: Vec<_> = items(headers, header::TRANSFER_ENCODING).collect();
    codings.pop_if(|last| last.eq_ignore_ascii_case(b"chunked"));
    (!codings.is_empty()).then(|| String::from_utf8_lossy(&codings.join(&b", "[..])).to_ascii_lowercase())
}

/// The label of such a body once it is in chunks again, unless it would then be in chunks twice.
pub fn chunked_after(codings: &str) -> Option<HeaderValue> {
    HeaderValue::try_from(format!("{codings}, chunked")).ok().filter(|_| !codings.contains("chunked"))
}

/// An absolute target overrides `Host` (RFC 9112, section 3.2.2).
pub fn set_host(headers: &mut HeaderMap, target: &Authority) {
    if let Some(Ok(host)) = target.as_str().rsplit('@').next().map(HeaderValue::from_str) {
        headers.insert(header::HOST, host);
    }
}

pub fn ask_for_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

/// Tells the replica who is asking.
pub fn add_origin(headers: &mut HeaderMap, client: HeaderValue) {
    let chain = headers.contains_key(FORWARDED_FOR).then(|| {
        let hops: Vec<&[u8]> =
            headers.get_all(FORWARDED_FOR).iter().chain([&client]).map(HeaderValue::as_bytes).collect();
        HeaderValue::from_bytes(&hops.join(&b", "[..])).ok()
    });
    headers.insert(FORWARDED_FOR, chain.flatten().unwrap_or(client));
    headers.entry(FORWARDED_PROTO).or_insert(HeaderValue::from_static("http"));
    // HTTP/1.0 clients may leave it out, and HTTP/1.1 servers need it.
    headers.entry(header::HOST).or_insert(HeaderValue::from_static("localhost"));
}

pub fn address_value(address: IpAddr) -> HeaderValue {
    HeaderValue::try_from(address.to_canonical().to_string()).unwrap_or(HeaderValue::from_static("unknown"))
}
