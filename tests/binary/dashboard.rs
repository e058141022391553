//! The dashboard's doors and data, and the metrics. `tests/browser` has the page itself.

use crate::harness::*;
use crate::serve::http::{Answer, Connection};

struct Site {
    host: String,
    token: String,
}

impl Site {
    fn of(sandbox: &Sandbox) -> Self {
        sandbox.start_agent(&["--http", "127.0.0.1:0"]);
        let url = sandbox.info()["dashboard_url"].as_str().unwrap().replace("http://", "");
        url.split_once("/?token=").map(|(host, token)| Self { host: host.into(), token: token.into() }).unwrap()
    }

    fn send(&self, line: &str, headers: &str) -> Answer {
        let mut connection = Connection::to(&self.host);
        connection.send(format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n"));
        connection.answer()
    }

    fn ask(&self, line: &str) -> Answer {
        self.send(line, &format!("Host: {}\r\nAuthorization: Bearer {}", self.host, self.token))
    }

    fn json(&self, path: &str) -> Value {
        serde_json::from_str(&self.ask(&format!("GET {path}")).body).unwrap()
    }
}

#[test]
fn it_needs_its_token_its_own_host_and_its_own_origin() {
    let sandbox = Sandbox::new();
    let site = Site::of(&sandbox);
    let id = sandbox.submit(&["--", "fixture", "linger", "job"]);
    let (host, cancel) = (format!("Host: {}", site.host), format!("POST /api/jobs/{id}/cancel?token={}", site.token));
    for path in ["/", "/metrics", "/api/overview", "/api/jobs/1/log", "/?token=wrong"] {
        let refusal = site.send(&format!("GET {path}"), &host);
        assert_eq!(refusal.status, 401, "{path}");
        assert_contains(&refusal.head, "www-authenticate: Bearer");
    }
    assert_eq!(site.send(&cancel, "Host: attacker.example").status, 403);
    assert_eq!(site.send(&cancel, &format!("{host}\r\nOrigin: http://localhost:1")).status, 403);
    assert_eq!(site.ask(&format!("GET /api/jobs/{id}/cancel")).status, 405);
    assert_eq!(sandbox.state_of(&id), "running");
    assert_contains(&site.send(&format!("GET /?token={}", site.token), &host).head, "default-src 'none'");
    assert_eq!(site.send(&cancel, &format!("{host}\r\nOrigin: http://{}", site.host)).status, 204);
    assert_eq!(sandbox.wait(&id)["state"], "cancelled");
}

#[test]
fn jobs_are_paged_and_searched_from_the_newest() {
    let sandbox = Sandbox::new();
    let site = Site::of(&sandbox);
    sandbox.headlet(&["run", "--name", "Needle", "--", "false"]).exits(1);
    sandbox.shell("for i in {1..110}; do headlet submit -- true; done; headlet wait 111").ok();
    let first = site.json("/api/jobs");
    assert_eq!([&first["jobs"][0]["id"], &first["next"]], [111, 12]);
    assert_eq!(list(&site.json("/api/jobs?before=12")["jobs"]).len(), 11);
    for search in ["text=needle", "state=failed"] {
        assert_eq!(column(&site.json(&format!("/api/jobs?{search}"))["jobs"], "name"), ["Needle"]);
    }
    assert_eq!(list(&site.json("/api/timeline?seconds=3600")["bars"]).len(), 111);
}

#[test]
fn metrics_count_outcomes_waits_kills_and_calls() {
    let sandbox = Sandbox::new();
    let site = Site::of(&sandbox);
    sandbox.headlet(&["run", "--array", "1-3", "--", "true"]).ok();
    let stubborn = sandbox.submit(&["--cpus", "4", "-c", "trap '' TERM; fixture linger job"]);
    sandbox.process("job");
    sandbox.headlet(&["pause"]).ok();
    sandbox.submit(&["--array", "1-5", "--", "true"]);
    sandbox.headlet(&["cancel", &stubborn, "--grace", "10ms"]).ok();
    let metrics = site.ask("GET /metrics").body;
    for line in [
        "headlet_jobs_finished_total{state=\"succeeded\"} 3\n",
        "headlet_jobs_finished_total{state=\"cancelled\"} 1\n",
        "headlet_queue_wait_seconds_count 4\n",
        "headlet_kills_total 1\n",
        "headlet_queue_depth 5",
        "headlet_rpc_seconds_count{method=\"headlet.v1.Jobs/Submit\"} 3\n",
        "headlet_pool_workers{lane=\"long\",state=\"busy\"} 0",
    ] {
        assert_contains(&metrics, line);
    }
}
