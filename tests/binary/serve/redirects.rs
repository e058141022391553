use std::io::ErrorKind;
use std::net::TcpListener;

use super::*;

fn probe_of(path: &str) -> String {
    let sends = "post_data: {n: 1}, headers: {Authorization: Bearer s3cret}";
    format!("readiness_probe: {{path: {path}, initial_delay_seconds: 30, {sends}}}")
}

/// Starts a service that must stay unready for this reason.
#[track_caller]
fn assert_unready(path: &str, reason: &str) {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["serve", "up", &write_service(&sandbox, "a", &probe_of(path)), "--name", "s", "--no-wait"]).ok();
    let says_so = |status: &Value| replica(status, 1)["reason"].as_str().is_some_and(|why| why.contains(reason));
    assert_eq!(await_status(&sandbox, reason, says_so)["ready"], 0);
}

#[test]
fn a_probe_keeps_its_body_through_307_and_308() {
    let sandbox = Sandbox::new();
    up(&sandbox, "a", &probe_of("/to/307/to/308/secret"));
    assert_eq!(status(&sandbox)["ready"], 1);
}

#[test]
fn other_redirects_make_a_get_of_it() {
    for code in [301, 302, 303] {
        let sandbox = Sandbox::new();
        up(&sandbox, "a", &probe_of(&format!("/to/{code}/plain-get")));
        assert_eq!(status(&sandbox)["ready"], 1);
    }
}

#[test]
fn a_redirect_is_not_itself_a_sign_of_readiness() {
    assert_unready("/to/302/secret", "redirected, and then answered with 401");
    assert_unready("/loop", "more than 30 times");
}

#[test]
fn a_probe_never_leaves_the_replica() {
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = other.local_addr().unwrap().port();
    assert_unready(&format!("/away/{port}"), &format!("away from the replica, to http://127.0.0.1:{port}"));
    other.set_nonblocking(true).unwrap();
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}
