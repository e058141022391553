//! Submitting and observing jobs through the handle.

use futures::{FutureExt, StreamExt};
use headlet::{JobSpec, JobState, Listing, LogQuery};

use crate::fixture::{Embedded, in_time};

#[tokio::test]
async fn retrying_an_abandoned_submit_with_its_key_makes_one_job() {
    let agent = Embedded::start();
    let spec = JobSpec::shell(r#"echo ran >> "$RUNS""#).env("RUNS", agent.path("runs")).idempotency_key("once");
    drop(agent.submit(spec.clone()).now_or_never());
    let id = agent.submit(spec.clone()).await.unwrap().id;
    in_time(agent.wait_idle()).await.unwrap();
    assert_eq!(agent.submit(spec).await.unwrap().id, id);
    assert_eq!(agent.list(Listing::default()).await.unwrap().jobs.len(), 1);
    assert_eq!(std::fs::read(agent.path("runs")).unwrap(), b"ran\n");
}

#[tokio::test]
async fn pages_hold_every_job_once_and_in_order() {
    let agent = Embedded::start();
    let mut submitted = Vec::new();
    for _ in 0..7 {
        submitted.push(agent.submit(JobSpec::argv(["true"])).await.unwrap().id);
    }
    let mut listing = Listing::default();
    listing.limit = 3;
    for expected in submitted.chunks(3) {
        let page = agent.list(listing.clone()).await.unwrap();
        assert_eq!(page.jobs.iter().map(|job| job.id).collect::<Vec<_>>(), expected);
        listing.after = page.next;
    }
    assert_eq!(listing.after, None);
}

#[tokio::test]
async fn events_follow_a_job_and_end_with_the_agent() {
    let agent = Embedded::start();
    let mut events = Box::pin(agent.events().await.unwrap());
    agent.set_paused(true).await.unwrap();
    let id = agent.submit(JobSpec::argv(["sleep", "60"])).await.unwrap().id;
    let mut next_state = async || in_time(events.next()).await.unwrap().map(|job| job.state);
    assert_eq!(next_state().await, Ok(JobState::Pending));
    agent.set_paused(false).await.unwrap();
    assert_eq!(next_state().await, Ok(JobState::Running));
    in_time(agent.cancel(id)).await.unwrap();
    let mut state = next_state().await;
    if state == Ok(JobState::Cancelling) {
        state = next_state().await;
    }
    assert_eq!(state, Ok(JobState::Cancelled));
    in_time(agent.shutdown()).await.unwrap();
    assert!(next_state().await.is_err());
}

#[tokio::test]
async fn a_log_is_read_from_an_offset() {
    let agent = Embedded::start();
    let id = agent.hold_job().await;
    let from = |offset| {
        let mut query = LogQuery::following();
        query.offset = offset;
        in_time(agent.log(id, query).collect_bytes())
    };
    let while_running = from(3);
    agent.let_go();
    assert_eq!(while_running.await.unwrap(), b"ore\nafter\n");
    assert_eq!(from(7).await.unwrap(), b"after\n");
    assert_eq!(from(1000).await.unwrap(), b"");
}

#[tokio::test]
async fn a_prune_that_names_no_jobs_removes_none() {
    let agent = Embedded::start();
    in_time(agent.output_of(JobSpec::shell("true"))).await;
    assert!(matches!(agent.prune(headlet::Prune::default()).await, Err(headlet::Error::Invalid { .. })));
    assert_eq!(agent.prune(headlet::Prune::all()).await.unwrap().jobs, 1);
}
