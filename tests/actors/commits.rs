//! Nothing is acknowledged, launched or shown before it is stored.

use headlet::internal::actors::reaper::{Order, TaskEvent};
use headlet::internal::clock;
use headlet::internal::model::time::Now;
use headlet::{Error, JobId, JobState};

use crate::rig::{Rig, exited, job, worker_id};
use crate::stand_in::is_unanswered;

fn disk_full() -> Error {
    Error::System { action: "write".into(), cause: "the disk is full".into() }
}

#[actix::test]
async fn a_job_is_neither_acknowledged_nor_shown_nor_launched_before_its_commit() {
    let mut rig = Rig::new();
    let mut submitted = rig.submit(job());
    let mut reaper = rig.reapers.next().await;
    reaper.report(TaskEvent::WorkerLeased(worker_id()));
    let commit = rig.commits.next().await;
    assert!(is_unanswered(&mut submitted).await && reaper.orders.is_quiet().await);
    assert!(rig.view.job(JobId(1).into()).is_none());

    rig.store(commit).await;
    assert_eq!(submitted.await, Ok(JobId(1)));
    rig.store_all().await;
    assert!(matches!(reaper.orders.next().await, Order::Launch(_)));
}

#[actix::test]
async fn changes_made_during_a_slow_commit_share_the_next() {
    let mut rig = Rig::new();
    let first = rig.submit(job());
    let slow = rig.commits.next().await;
    let mut later = Vec::new();
    for _ in 0..20 {
        later.push(rig.submit(job()));
        assert!(rig.commits.is_quiet().await, "two commits at once");
    }
    rig.store(slow).await;
    first.await.unwrap();
    assert!(is_unanswered(&mut later[0]).await);

    let shared = rig.commits.next().await;
    rig.store(shared).await;
    futures::future::try_join_all(later).await.unwrap();
}

#[actix::test]
async fn an_end_just_after_a_submit_is_stored_with_the_next_submit_or_soon_by_itself() {
    tokio::time::pause();
    let mut rig = Rig::with_clock(|| Now { uptime: Default::default(), ..clock::now() });
    let (first, reaper) = rig.run(job()).await;
    reaper.report(TaskEvent::Finished(exited(0)));
    assert!(rig.commits.is_quiet().await);
    let (second, reaper) = rig.run(job()).await;
    assert_eq!(rig.stored_state(first), JobState::Succeeded);

    reaper.report(TaskEvent::Finished(exited(0)));
    let alone = rig.commits.next().await;
    rig.store(alone).await;
    assert_eq!(rig.stored_state(second), JobState::Succeeded);
}

#[actix::test]
async fn a_failed_commit_refuses_the_submit_and_frees_what_it_held() {
    let mut rig = Rig::new();
    let submitted = rig.submit(job().gpus(1));
    let mut reaper = rig.reapers.next().await;
    reaper.report(TaskEvent::WorkerLeased(worker_id()));
    (rig.commits.next().await.serve)(Err(disk_full()));
    assert_eq!(submitted.await, Err(disk_full()));
    assert_eq!(reaper.orders.next().await, Order::Release);
    assert!(rig.view.job(JobId(1).into()).is_none());
    rig.run(job().gpus(1)).await;
}

#[actix::test]
async fn an_end_that_cannot_be_stored_keeps_its_worker_until_it_is() {
    let mut rig = Rig::new();
    let (id, mut reaper) = rig.run(job()).await;
    reaper.report(TaskEvent::Finished(exited(0)));
    (rig.commits.next().await.serve)(Err(disk_full()));
    let retry = rig.commits.next().await;
    assert!(reaper.orders.is_quiet().await);
    rig.store(retry).await;
    assert_eq!((reaper.orders.next().await, rig.stored_state(id)), (Order::Release, JobState::Succeeded));
}
