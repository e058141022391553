//! Where a redirect sends a probe.

use std::fmt::Write;

use http::Uri;

/// The path and query that `location` names, as seen from the path `from`. If it is not on the replica, the error says
/// where it is. `host` is what the probe sent as its `Host`.
pub fn target(location: &[u8], from: &str, host: &str, port: u16) -> Result<String, String> {
    let location = escaped(location.split(|&byte| byte == b'#').next().unwrap_or_default());
    let (path, query) = location.split_at(location.find('?').unwrap_or(location.len()));
    let from_path = from.split('?').next().unwrap_or_default();
    let has_scheme = path.split('/').next().is_some_and(|first| first.contains(':'));
    let path = match path {
        "" if query.is_empty() => return Ok(from.into()),
        "" => from_path.into(),
        _ if has_scheme => path_on_replica(path, host, port)?,
        _ if path.starts_with("//") => path_on_replica(&format!("http:{path}"), host, port)?,
        _ if path.starts_with('/') => path.into(),
        _ => format!("{}/{path}", from_path.rsplit_once('/').map_or("", |(folder, _)| folder)),
    };
    Ok(without_dots(&path) + query)
}

fn path_on_replica(url: &str, host: &str, port: u16) -> Result<String, String> {
    let url: Uri = url.parse().unwrap_or_default();
    let (Some(scheme), Some(authority)) = (url.scheme_str(), url.authority()) else {
        return Err("an address that cannot be read".into());
    };
    let name = authority.host().to_ascii_lowercase();
    let its_port = authority.port_u16();
    let is_loopback = ["127.0.0.1", "localhost", "[::1]", "0.0.0.0"].contains(&name.as_str());
    if scheme == "http" && (*authority == *host || (is_loopback && its_port.unwrap_or(80) == port)) {
        return Ok(url.path().into());
    }
    // The rest of it may hold a secret.
    Err(format!("{scheme}://{name}{}", its_port.map_or(String::new(), |port| format!(":{port}"))))
}

/// Servers send spaces and UTF-8 that a request line cannot hold.
fn escaped(bytes: &[u8]) -> String {
    let mut text = String::new();
    for &byte in bytes {
        match byte.is_ascii_graphic() && !b"\"<>`".contains(&byte) {
            true => text.push(byte.into()),
            false => _ = write!(text, "%{byte:02X}"),
        }
    }
    text
}

fn without_dots(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => _ = kept.pop(),
            _ => kept.push(segment),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        kept.push("");
    }
    format!("/{}", kept.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from_the_probe(location: &str) -> Result<String, String> {
        target(location.as_bytes(), "/a/b?c=/d", "model.test", 20000)
    }

    #[test]
    fn a_location_is_read_from_where_the_probe_was() {
        for (location, path) in [
            ("/x/", "/x/"),
            ("x?next=http://e/../f#g", "/a/x?next=http://e/../f"),
            ("./x", "/a/x"),
            ("../../x", "/x"),
            (".", "/a/"),
            ("?e", "/a/b?e"),
            ("", "/a/b?c=/d"),
            ("/é x", "/%C3%A9%20x"),
            ("http://127.0.0.1:20000", "/"),
            ("HTTP://LocalHost:20000/x?y", "/x?y"),
            ("//[::1]:20000/x", "/x"),
            ("http://model.test/x", "/x"),
        ] {
            assert_eq!(from_the_probe(location).as_deref(), Ok(path), "{location}");
        }
    }

    #[test]
    fn another_host_port_or_scheme_is_named_without_its_secrets() {
        for (location, place) in [
            ("http://127.0.0.1:20001/x", "http://127.0.0.1:20001"),
            ("http://localhost/x", "http://localhost"),
            ("https://127.0.0.1:20000/", "https://127.0.0.1:20000"),
            ("//user:word@login.test:20000/?token=1", "http://login.test:20000"),
            ("http://", "an address that cannot be read"),
        ] {
            assert_eq!(from_the_probe(location), Err(place.into()), "{location}");
        }
    }
}
