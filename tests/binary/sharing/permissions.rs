//! Every RPC and every route, as the owner, a stranger and an admin.

use std::collections::BTreeSet;

use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use headlet::*;

use self::Who::{Admins, Anyone, Owner, OwnerAlone};
use super::Lab;
use crate::harness::*;
use crate::serve::http::Connection;

/// From the least trusted. As a caller, `Anyone` is a stranger.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Who {
    Anyone,
    Owner,
    Admins,
    /// No caller is this.
    OwnerAlone,
}

/// Alice's.
struct Things {
    running: JobId,
    queued: JobId,
    finished: JobId,
    request: RequestId,
    replica: u32,
}

const POOL: &str = "alice/p";

type Call = for<'a> fn(&'a Client, &'a Things) -> LocalBoxFuture<'a, Result<()>>;

macro_rules! calls {
    ($client:ident, $things:ident; $($name:literal, $who:ident, $call:expr;)+) => {
        &[$(($name, $who, |$client, $things| async move { let _ = $things; $call.await.map(drop) }.boxed_local()),)+]
    };
}

/// In an order in which each leaves what the next needs.
const RPCS: &[(&str, Who, Call)] = calls! { client, things;
    "Jobs/Submit", Anyone, client.submit(job("true"));
    "Jobs/Get", Anyone, client.job(things.running);
    "Jobs/Find", Anyone, client.find("mine");
    "Jobs/List", Anyone, client.list(Listing::default());
    "Jobs/Summaries", Anyone, client.summaries(Listing::default()).try_collect::<Vec<_>>();
    "Jobs/Wait", Anyone, client.wait(things.finished);
    "Jobs/Events", Anyone, client.events();
    "Jobs/Processes", Owner, client.processes(things.running);
    "Jobs/Logs", Owner, client.log(things.finished, LogQuery::default()).try_collect::<Vec<_>>();
    "Jobs/Rerun", Owner, client.rerun(things.finished, Rerun::default());
    "Jobs/SetPriority", Owner, client.set_priority(things.queued, 1);
    "Jobs/Edit", Owner, client.edit(things.queued, Edit::default());
    "Jobs/SetHeld", Owner, client.set_held(things.queued, true);
    "Jobs/SendInput", OwnerAlone, client.send_input(things.running, Input::of("x"));
    "Jobs/GetScreen", OwnerAlone, client.screen(things.running);
    "Jobs/Tie", Owner, client.tie(things.finished);
    "Jobs/GetUsage", Anyone, client.usage(None);
    "Jobs/CancelRanges", Owner, client.cancel_ranges(Vec::new(), vec![things.queued.into()], None);
    "Jobs/Cancel", Owner, client.cancel_many([things.queued, things.running], None);
    "Jobs/WaitIdle", Anyone, client.wait_idle();
    "Jobs/MarkReported", Anyone, client.mark_reported(headlet::JobId(0));
    "Jobs/Prune", Anyone, client.prune(Prune::all());
    "Requests/Submit", Anyone, no_such_handler(client);
    "Requests/List", Anyone, client.requests();
    "Requests/Wait", Owner, client.ticket::<Value>(things.request);
    "Requests/Logs", Owner, client.request_log(things.request, LogQuery::default()).try_collect::<Vec<_>>();
    "Requests/Cancel", Owner, client.cancel_request(things.request);
    "Services/Up", Anyone, client.serve("another", pool());
    "Services/Update", Anyone, client.update_service("another", pool(), UpdateMode::default());
    "Services/Scale", Owner, client.scale_service(POOL, Some(1));
    "Services/List", Anyone, client.services();
    "Services/Get", Anyone, client.service(POOL);
    "Services/Watch", Anyone, client.watch_service(POOL).take(1).try_collect::<Vec<_>>();
    "Services/EndReplica", Owner, client.end_replica(POOL, things.replica);
    "Services/Down", Owner, client.take_down(POOL, true);
    "Node/GetInfo", Anyone, client.info();
    "Node/GetDiskUse", Anyone, client.disk_use();
    "Node/GetToken", Anyone, client.token(false);
    "Node/SetPaused", Admins, client.set_paused(false);
    "Node/SetAutostop", Admins, client.set_autostop(AutostopChange::Off, None);
    "Node/Preempted", Admins, client.preempted();
    "Node/Backup", Admins, client.backup();
    "Node/DrainGpu", Admins, no_such_gpu(client);
    "Node/Reload", Admins, reload_of_bad_settings(client);
    "Node/Shutdown", Admins, client.begin_shutdown();
};

const ROUTES: &[(&str, &str, Who)] = &[
    ("GET", "/", Anyone),
    ("GET", "/metrics", Anyone),
    ("GET", "/api/overview", Anyone),
    ("GET", "/api/timeline?seconds=60", Anyone),
    ("GET", "/api/jobs", Anyone),
    ("GET", "/api/jobs/{job}", Anyone),
    ("GET", "/api/jobs/{job}/log", Owner),
    ("GET", "/api/jobs/{job}/log/part?most=10", Owner),
    ("POST", "/api/jobs/{job}/cancel", Owner),
];

fn job(script: &str) -> JobSpec {
    JobSpec::shell(script).cwd("/").cpus(0)
}

fn pool() -> ServiceSpec {
    ServiceSpec::pool(job("").each_task(|task| task.run = None))
}

/// The agent's own handlers, which would run a program or delete a folder, are nobody's to call.
async fn no_such_handler(client: &Client) -> Result<()> {
    for name in ["policy.review", "jobs.files", "jobs.snapshot"] {
        let answer = client.request::<Value>(name, &()).await.map(drop);
        assert!(matches!(answer, Err(Error::UnknownHandler { .. })), "{name}: {answer:?}");
    }
    Ok(())
}

async fn no_such_gpu(client: &Client) -> Result<()> {
    unless_invalid(client.drain_gpu("9", "").await, "there is no GPU")
}

/// A reload that went through would close the connection.
async fn reload_of_bad_settings(client: &Client) -> Result<()> {
    let file = client.info().await?.home.as_path().join("config.toml");
    std::fs::write(file, "no_such_key = 1").unwrap();
    unless_invalid(client.begin_reload(false).await.map(drop), "no_such_key")
}

/// That complaint shows that the caller was let in.
fn unless_invalid(answer: Result<()>, complaint: &str) -> Result<()> {
    answer.or_else(|error| if error.to_string().contains(complaint) { Ok(()) } else { Err(error) })
}

pub(super) fn lab() -> std::result::Result<Lab, String> {
    Lab::with(&[("HEADLET_LISTEN", "127.0.0.1:0"), ("HEADLET_HTTP", "127.0.0.1:0")])
}

fn user(lab: &Lab, who: Who) -> &Sandbox {
    [&lab.bob, &lab.alice, &lab.carol][who as usize]
}

pub async fn client_of(user: &Sandbox) -> Client {
    let remote = Remote::new(user.info()["api_url"].as_str().unwrap(), user.headlet(&["token"]).ok().trim());
    Client::connect_remote(&remote).await.unwrap()
}

async fn things_of(alice: &Sandbox) -> Things {
    let id = |arguments: &[&str]| JobId(alice.submit(arguments).parse().unwrap());
    let client = client_of(alice).await;
    alice.shell("mkdir ~/empty && cd ~/empty && headlet run --tied --snapshot -- true").ok();
    let running = id(&["--tty", "--", "fixture", "linger", "job"]);
    alice.process("job");
    client.serve("p", pool()).await.unwrap();
    Things {
        finished: JobId(1),
        running,
        queued: id(&["--after", &running.to_string(), "--", "true"]),
        request: client.requests().await.unwrap()[0].id,
        replica: client.wait_service("p").await.unwrap().replicas[0].id,
    }
}

fn source(path: &str) -> String {
    std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn every_rpc_and_route_is_listed_here() {
    let mut rpcs = BTreeSet::new();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/proto/headlet/v1")).unwrap() {
        let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
        let mut service = "";
        for line in text.lines() {
            match line.trim().split([' ', '(']).collect::<Vec<_>>()[..] {
                ["service", name, ..] => service = name,
                ["rpc", name, ..] => drop(rpcs.insert(format!("{service}/{name}"))),
                _ => {}
            }
        }
    }
    assert_eq!(rpcs, RPCS.iter().map(|(name, ..)| name.to_string()).collect());

    let router = source("src/services/dashboard/mod.rs");
    let routes = router.split(".route(\"").skip(1).map(|rest| rest.split_once('(').unwrap().0.replace("\",", ""));
    let listed =
        ROUTES.iter().map(|(method, path, _)| format!("{} {}", path.split('?').next().unwrap(), method.to_lowercase()));
    assert_eq!(routes.collect::<BTreeSet<_>>(), listed.collect());
}

#[tokio::test]
async fn each_rpc_and_route_answers_only_those_it_is_for() {
    for caller in [Anyone, Owner, Admins] {
        let lab = require!(lab());
        let things = things_of(&lab.alice).await;
        let user = user(&lab, caller);
        user.submit(&["--name", "mine", "--", "true"]);

        let url = user.info()["dashboard_url"].as_str().unwrap().replace("http://", "");
        let (host, token) = url.split_once("/?token=").unwrap();
        for &(method, path, needed) in ROUTES {
            let (mut connection, path) = (Connection::to(host), path.replace("{job}", "1"));
            connection
                .send(format!("{method} {path} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {token}\r\n\r\n"));
            let answer = connection.answer();
            let expected = if caller >= needed { 200..205 } else { 403..404 };
            assert!(expected.contains(&answer.status), "{path} as {caller:?}: {answer:?}");
        }

        let client = client_of(user).await;
        for &(name, needed, call) in RPCS {
            if name == "Node/Shutdown" {
                let expected = if caller == Anyone { "running" } else { "cancelled" };
                let left = client.job(things.running).await.map_or("cancelled".into(), |job| job.state.to_string());
                assert_eq!(left, expected);
                lab.root.shell("for pool in alice/p {alice,bob,carol}/another; do headlet pool down $pool; done");
            }
            let answer = tokio::time::timeout(PATIENCE, call(&client, &things)).await.expect(name);
            let is_allowed = caller >= needed || (caller, needed) == (Owner, OwnerAlone);
            let is_right = if is_allowed { answer.is_ok() } else { matches!(answer, Err(Error::Forbidden { .. })) };
            assert!(is_right, "{name} as {caller:?}: {answer:?}");
        }
    }
}

#[tokio::test]
async fn what_anyone_may_call_gives_away_nothing_of_anothers() {
    let lab = require!(lab());
    let things = things_of(&lab.alice).await;
    lab.root.headlet(&["autostop", "--idle", "1h", "--stop-command", "true hunter2"]).ok();
    let bob = client_of(&lab.bob).await;

    assert!(bob.requests().await.unwrap().is_empty());
    assert!(!lab.bob.info().to_string().contains("hunter2"));
    for client in [bob, client_of(&lab.carol).await] {
        let answer = client.update_service(POOL, pool(), UpdateMode::default()).await;
        assert!(matches!(answer, Err(Error::Forbidden { .. })), "{answer:?}");
    }
    lab.bob.headlet(&["prune", "1"]).refused(&["belongs to alice"]);
    lab.bob.headlet(&["cancel", &format!("{}.0", things.running)]).refused(&["belongs to alice"]);
}

#[test]
fn a_token_stands_for_one_user_and_one_port_until_it_is_renewed() {
    let lab = require!(lab());
    let info = lab.alice.info();
    let run = |token: &str| {
        let variables = format!("HEADLET_URL={} HEADLET_TOKEN={}", info["api_url"], token.trim());
        lab.bob.shell(&format!("{variables} headlet run -c 'id -Gn'"))
    };
    let token = lab.alice.headlet(&["token"]).ok();
    assert_eq!(run(&token).ok(), "alice data\n");
    lab.bob.headlet(&["token"]).ok();
    run(&token.replace("2001-", "2002-")).refused(&["token"]);
    run(info["dashboard_url"].as_str().unwrap().split_once('=').unwrap().1).refused(&["token"]);

    run(&lab.alice.headlet(&["token", "--renew"]).ok()).ok();

    run(&token).refused(&["token"]);
    assert_ne!(lab.alice.info()["dashboard_url"], info["dashboard_url"]);
}
