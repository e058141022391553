//! The cases.

use futures::future::{LocalBoxFuture, join_all};
use headlet::{Error, JobSpec, JobState, Lane, RequestFailure, RequestState, ServiceSpec};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::host::{Held, Host, Route, eventually, is_alive};

type Case = fn(Route) -> LocalBoxFuture<'static, ()>;

macro_rules! cases {
    ($($name:ident,)+) => { &[$((stringify!($name), |route| Box::pin($name(route)))),+] };
}

pub const ALL: &[(&str, Case)] = cases![
    a_request_yields_its_value_or_why_there_is_none,
    an_unknown_handler_is_refused,
    each_request_has_its_own_log,
    requests_are_listed_oldest_first,
    a_running_request_is_gone_when_cancel_returns,
    a_request_cancelled_in_the_queue_never_starts,
    cancelling_a_finished_request_leaves_the_workers_next_alone,
    a_full_lane_refuses_and_holds_up_no_other,
    killing_one_handler_of_four_fails_only_its_request,
    killing_one_worker_of_four_fails_only_its_request,
    the_initializer_runs_once_in_each_process_of_its_lane,
    handlers_are_recycled_by_count,
    handlers_are_recycled_by_memory,
    burst_workers_exit_and_guaranteed_ones_stay,
    pool_limits_do_not_cap_jobs,
    shutdown_ends_requests_that_ignore_term,
    a_balancer_runs_this_program_too,
];

async fn a_request_yields_its_value_or_why_there_is_none(route: Route) {
    let host = Host::start(route, &[]).await;
    assert_eq!(host.call("fail", "no luck").await.failure().await, RequestFailure::Failed("no luck".into()));
    assert_eq!(host.call("panic", "oops").await.failure().await, RequestFailure::Panicked("oops".into()));
    assert_eq!(host.call("die", ()).await.failure().await, RequestFailure::Killed(Signal::SIGUSR1 as i32));
    assert!(host.call("double", "text").await.failure().await.to_string().contains("input is not valid"));
    assert_eq!(host.value::<i32>("double", 21).await, 42);
}

async fn an_unknown_handler_is_refused(route: Route) {
    let host = Host::start(route, &[]).await;
    let refusal = host.try_call::<()>("triple", 1).await.err();
    assert!(matches!(refusal, Some(Error::UnknownHandler { known, .. }) if known.contains("double")));
}

async fn each_request_has_its_own_log(route: Route) {
    let host = Host::start(route, &[]).await;
    let (first, second) = (host.call("print", "one").await, host.call("print", "two").await);
    assert_eq!(host.log(second.id).await, "out: two\nerr: two\n");
    assert_eq!(host.log(first.id).await, "out: one\nerr: one\n");
}

async fn requests_are_listed_oldest_first(route: Route) {
    let host = Host::start(route, &[]).await;
    host.value::<i32>("double", 1).await;
    host.call("fail", "no luck").await.failure().await;
    let _running = host.hold("hold", "gate").await;
    host.call("pids.long", ()).await;
    let listed: Vec<_> = host.list().await.iter().map(|one| format!("{} {}", one.name, one.state)).collect();
    assert_eq!(listed, ["double succeeded", "fail failed", "hold running", "pids.long pending"]);
}

async fn a_running_request_is_gone_when_cancel_returns(route: Route) {
    let host = Host::start(route, &[]).await;
    let held = host.hold("hold", "gate").await;
    assert_eq!(host.cancel(held.call.id).await.state, RequestState::Cancelled);
    assert!(!is_alive(held.pid));
    assert_eq!(held.call.failure().await, RequestFailure::Cancelled);
    host.pids("pids.long").await;
}

async fn a_request_cancelled_in_the_queue_never_starts(route: Route) {
    let host = Host::start(route, &[]).await;
    let running = host.hold("hold", "running").await;
    let queued = host.call("hold", host.path("queued")).await;
    let cancelled = host.cancel(queued.id).await;
    assert_eq!((cancelled.state, cancelled.started_at), (RequestState::Cancelled, None));
    running.finish().await;
    host.pids("pids.long").await;
    assert!(!host.path("queued").exists());
    assert_eq!(queued.failure().await, RequestFailure::Cancelled);
}

async fn cancelling_a_finished_request_leaves_the_workers_next_alone(route: Route) {
    let host = Host::start(route, &[]).await;
    let first = host.hold("hold", "first").await;
    let (id, pid) = (first.call.id, first.pid);
    first.finish().await;
    let second = host.hold("hold", "second").await;
    assert_eq!(second.pid, pid);
    assert_eq!(host.cancel(id).await.state, RequestState::Succeeded);
    second.finish().await;
}

async fn a_full_lane_refuses_and_holds_up_no_other(route: Route) {
    let host = Host::start(route, &[("lane_queue", "1")]).await;
    let running = host.hold("hold", "gate").await;
    let queued = host.try_call::<[i32; 2]>("pids.long", ()).await.unwrap();
    assert_eq!(host.try_call::<()>("pids.long", ()).await.err(), Some(Error::PoolFull { lane: Lane::Long }));
    assert_eq!(host.value::<i32>("double", 2).await, 4);
    running.finish().await;
    queued.value.await.unwrap();
    host.pids("pids.long").await;
}

async fn kill_one_of_four(route: Route, target: fn(&Held) -> i32) {
    let host = Host::start(route, &[("long_workers", "4")]).await;
    let mut held = join_all(["a", "b", "c", "d"].map(|gate| host.hold("hold", gate))).await;
    let victim = held.remove(1);
    kill(Pid::from_raw(target(&victim)), Signal::SIGKILL).unwrap();
    assert_eq!(victim.call.failure().await, RequestFailure::Killed(Signal::SIGKILL as i32));
    assert!(!is_alive(victim.pid));
    // The other three are still busy, so only a replacement can take this.
    held.push(host.hold("hold", "e").await);
    join_all(held.into_iter().map(Held::finish)).await;
}

async fn killing_one_handler_of_four_fails_only_its_request(route: Route) {
    kill_one_of_four(route, |held| held.pid).await;
}

async fn killing_one_worker_of_four_fails_only_its_request(route: Route) {
    kill_one_of_four(route, |held| held.worker_pid).await;
}

async fn the_initializer_runs_once_in_each_process_of_its_lane(route: Route) {
    let host = Host::start(route, &[("recycle_after", "3")]).await;
    for _ in 0..7 {
        assert_eq!(host.value::<u32>("initialized", ()).await, 1);
    }
    assert_eq!(host.value::<u32>("initialized.long", ()).await, 0);
}

async fn handlers_are_recycled_by_count(route: Route) {
    let host = Host::start(route, &[("recycle_after", "3")]).await;
    let mut pids = Vec::new();
    for _ in 0..7 {
        pids.push(host.pids("pids").await[0]);
    }
    assert_eq!(pids.chunk_by(i32::eq).map(<[_]>::len).collect::<Vec<_>>(), [3, 3, 1]);
    assert!(!is_alive(pids[0]));
}

async fn handlers_are_recycled_by_memory(route: Route) {
    let host = Host::start(route, &[("recycle_memory", "64MB")]).await;
    let [small, _] = host.value::<[i32; 2]>("allocate", 1).await;
    let [large, _] = host.value::<[i32; 2]>("allocate", 80).await;
    assert_eq!(small, large);
    eventually(|| (!is_alive(large)).then_some(())).await;
    assert_eq!(host.pids("pids").await, host.pids("pids").await);
}

async fn burst_workers_exit_and_guaranteed_ones_stay(route: Route) {
    let host = Host::start(route, &[("long_burst", "1")]).await;
    let guaranteed = host.hold("hold", "gate").await;
    let (warm, burst) = ([guaranteed.pid, guaranteed.worker_pid], host.pids("pids.long").await);
    eventually(|| (!burst.into_iter().any(is_alive)).then_some(())).await;
    guaranteed.finish().await;
    assert_eq!(host.pids("pids.long").await, warm);
}

async fn pool_limits_do_not_cap_jobs(route: Route) {
    let host = Host::start(route, &[("pool_profile", "deploy"), ("lane_queue", "0")]).await;
    let _busy = host.hold("hold", "gate").await;
    let meet = "touch $HEADLET_ARRAY_INDEX; until [ -e 0 -a -e 1 -a -e 2 -a -e 3 ]; do sleep 0.02; done";
    let spec = JobSpec::shell(meet).cwd(host.path("")).array("0-3".parse().unwrap()).timeout(crate::PATIENCE);
    let id = host.agent.submit(spec).await.unwrap().id;
    assert_eq!(host.agent.wait(id).await.unwrap().state, JobState::Succeeded);
}

async fn shutdown_ends_requests_that_ignore_term(route: Route) {
    let host = Host::start(route, &[("long_workers", "3")]).await;
    let held = join_all(["a", "b", "c"].map(|gate| host.hold("hold.deaf", gate))).await;
    host.agent.shutdown().await.unwrap();
    for Held { call, pid, .. } in held {
        assert!(!is_alive(pid));
        assert!(call.value.await.is_err());
    }
}

async fn a_balancer_runs_this_program_too(route: Route) {
    let host = Host::start(route, &[]).await;
    host.agent.serve("web", ServiceSpec::service(JobSpec::shell("true")).replicas(0)).await.unwrap();
    let pid = host.agent.wait_service("web").await.unwrap().balancer_pid.unwrap();
    let program = || std::fs::read_link(format!("/proc/{pid}/exe")).ok();
    let while_it_runs = program();
    host.agent.take_down("web", false).await.unwrap();
    assert_eq!([while_it_runs, program()], [std::env::current_exe().ok(), None]);
}
