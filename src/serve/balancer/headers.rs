//! Which headers cross the proxy (RFC 9110, section 7.6.1).

use std::net::IpAddr;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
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
    let named = headers.get_all(header::CONNECTION).iter().flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
    let mut unwanted: Vec<_> = named.flat_map(|name| HeaderName::from_bytes(name.trim_ascii())).collect();
    let upgrade = headers.get(header::UPGRADE).filter(|_| unwanted.contains(&header::UPGRADE)).cloned();
    // Chunks say where a body ends, and a length beside them must not reach a reader that believes it.
    unwanted.extend(headers.contains_key(header::TRANSFER_ENCODING).then_some(header::CONTENT_LENGTH));
    unwanted.extend(headers.keys().filter(|name| is_hop_by_hop(name)).cloned());
    for name in unwanted {
        let _ = headers.remove(name);
    }
    upgrade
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
