//! What RFC 9110 and RFC 9112 ask of a gateway.

use super::http::{Answer, Connection, get};
use super::*;

fn send(address: &str, request: &str) -> Answer {
    let mut connection = Connection::to(address);
    connection.send(request);
    connection.answer()
}

#[test]
fn a_transfer_coding_is_never_passed_on_without_its_label() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    for codings in ["gzip, chunked", "gzip\r\nTransfer-Encoding: chunked", "chunked, chunked"] {
        let request = format!("POST /echo HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: {codings}\r\n\r\n0\r\n\r\n");
        assert_eq!(send(&address, &request).status, 501, "{codings}");
    }
    let mut coded = Connection::to(&address);
    coded.ask("GET", "/coded");
    assert_contains(&coded.answer().head, "transfer-encoding: gzip, chunked\r\n");
    assert_eq!(coded.chunks(3), b"zip");
    assert_eq!(send(&address, "GET /coded HTTP/1.0\r\n\r\n").status, 502);
}

#[test]
fn an_absolute_target_names_the_host() {
    let sandbox = Sandbox::new();
    let seen =
        send(&up(&sandbox, "a", "replicas: 1"), "GET http://me@new.test:81/head HTTP/1.1\r\nHost: old.test\r\n\r\n")
            .body;
    assert!(seen.starts_with("GET /head HTTP/1.1\r\n") && !seen.contains("old.test"), "{seen}");
    assert_contains(&seen, "host: new.test:81\r\n");
}

#[test]
fn upgrades_to_http_2_and_those_of_http_1_0_go_no_further() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    let seen = |version: &str, protocols: &str| {
        let asked = format!("Connection: Upgrade\r\nUpgrade: {protocols}\r\nHTTP2-Settings: AA");
        send(&address, &format!("GET /head HTTP/{version}\r\nHost: test\r\n{asked}\r\n\r\n")).body
    };
    for head in [seen("1.1", "h2c"), seen("1.0", "websocket")] {
        assert!(head.starts_with("GET") && !head.contains("upgrade") && !head.contains("settings"), "{head}");
    }
    assert_contains(&seen("1.1", "H2C, websocket"), "upgrade: websocket\r\n");
}

#[test]
fn early_hints_come_early_but_not_to_http_1_0() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    let mut connection = Connection::to(&address);
    connection.ask("GET", "/hints");
    assert_eq!(connection.answer().head, "HTTP/1.1 103 Early Hints\r\nlink: </style.css>\r\n");
    sandbox.release("hinted");
    assert_eq!(connection.answer().body, "a 1");

    connection.send("GET /hints HTTP/1.1\r\nHost: test\r\n\r\n".repeat(3));
    assert_eq!([(); 6].map(|()| connection.answer().status), [103, 200, 103, 200, 103, 200]);
    assert_eq!(send(&address, "GET /hints HTTP/1.0\r\n\r\n").status, 200);
}

#[test]
fn an_answer_may_have_hundreds_of_headers() {
    let sandbox = Sandbox::new();
    let answer = get(&up(&sandbox, "a", "readiness_probe: /cookies"), "/cookies");
    assert_eq!((answer.status, answer.head.matches("set-cookie").count()), (200, 250));
}
