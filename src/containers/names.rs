//! What an image's name says: where the image comes from, and whether it moves.

use crate::model::error::{Result, require};

const HUB: &str = "docker.io";

fn is_host(word: &str) -> bool {
    word.contains(['.', ':']) || word == "localhost"
}

fn has_host(image: &str) -> bool {
    image.split_once('/').is_some_and(|(first, _)| is_host(first))
}

/// `SKYPILOT_DOCKER_SERVER` as the start of a name. People also write it as the URL that they log in to.
pub fn server_prefix(server: &str) -> &str {
    let server = server.trim();
    let server = server.split_once("://").map_or(server, |(_, rest)| rest).trim_end_matches('/');
    match server.strip_suffix("/v1").or(server.strip_suffix("/v2")).unwrap_or(server) {
        "index.docker.io" => HUB,
        server => server,
    }
}

pub fn host_of(name: &str) -> &str {
    name.split('/').next().unwrap_or_default()
}

/// Puts the task's server before a name that has none, which would otherwise be looked for on Docker Hub.
pub fn on_server(image: &str, server: &str) -> Result<String> {
    let server = server_prefix(server);
    if server.is_empty() || server == HUB || has_host(image) {
        return Ok(image.into());
    }
    require(is_host(host_of(server)) && !server.starts_with('-'), || {
        format!(
            "SKYPILOT_DOCKER_SERVER is {server}, which an engine takes for a user of Docker Hub; add its domain or port"
        )
    })?;
    Ok(format!("{server}/{image}"))
}

/// podman would ask which registry is meant, where docker, and so SkyPilot, means Docker Hub.
pub fn with_registry(image: &str) -> String {
    if has_host(image) { image.into() } else { format!("{HUB}/{image}") }
}

/// Whether the name is `latest` in a registry, with or without that tag.
pub fn is_moving(image: &str) -> bool {
    let last = image.rsplit('/').next().unwrap_or_default();
    // podman's name for what was built here.
    !image.starts_with("localhost/") && last.split_once(':').is_none_or(|(_, tag)| tag == "latest")
}

/// Whether `NAME@DIGEST` is in the repository of this moving name.
pub fn is_of_repository(pinned: &str, image: &str) -> bool {
    let in_full = |name: &str| with_registry(name).replacen("docker.io/library/", "docker.io/", 1);
    pinned.split_once('@').is_some_and(|(name, _)| in_full(name) == in_full(image.trim_end_matches(":latest")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_the_servers_or_else_docker_hubs() {
        for (image, server, full) in [
            ("ubuntu:22.04", "", "docker.io/ubuntu:22.04"),
            ("a/b", "https://index.docker.io/v1/", "docker.io/a/b"),
            ("h:5000/b", "", "h:5000/b"),
            ("team/b:v1", "own.test", "own.test/team/b:v1"),
            ("b:1.0", "https://own.test/team/", "own.test/team/b:1.0"),
            ("own.test/b", "own.test", "own.test/b"),
            ("other.test/b", "own.test", "other.test/b"),
        ] {
            assert_eq!(with_registry(&on_server(image, server).unwrap()), full);
        }
        assert!(on_server("b", "registry").is_err());
    }

    #[test]
    fn only_latest_moves() {
        assert!(["a", "a:latest", "h:5000/a"].into_iter().all(is_moving));
        assert!(!["a:1", "h:5000/a:1", "a@sha256:0", "a:latest@sha256:0", "localhost/a"].into_iter().any(is_moving));
    }

    #[test]
    fn a_digest_of_another_repository_says_nothing() {
        assert!(is_of_repository("docker.io/library/a@sha256:0", "a:latest"));
        assert!(is_of_repository("me/a@sha256:0", "docker.io/me/a"));
        assert!(!is_of_repository("localhost/a@sha256:0", "a") && !is_of_repository("ubuntu@sha256:0", "a"));
    }
}
