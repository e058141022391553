//! A cancel travels down from the supervisor to the reaper, and the answer travels back.

use std::time::Duration;

use headlet::JobState;
use headlet::internal::actors::reaper::{Order, TaskEvent};
use headlet::internal::model::plan::Cancel;
use headlet::internal::model::task::Survivor;

use crate::rig::{NO_PID, Rig, cancelled, exited, job};
use crate::stand_in::is_unanswered;

#[actix::test]
async fn the_supervisor_terminates_then_stores_the_end_then_releases() {
    let mut rig = Rig::new();
    let (id, mut reaper) = rig.run(job()).await;
    let mut answer = rig.cancel(id);
    assert!(matches!(reaper.orders.next().await, Order::TerminateOne(_, Cancel { grace: None })));
    assert!(is_unanswered(&mut answer).await);
    rig.store_all().await;
    answer.await.unwrap();
    assert_eq!(rig.stored_state(id), JobState::Cancelling);

    reaper.report(TaskEvent::Finished(cancelled()));
    assert!(reaper.orders.is_quiet().await, "released before the end was stored");
    rig.store_all().await;
    assert_eq!(rig.stored_state(id), JobState::Cancelled);
    assert_eq!(reaper.orders.next().await, Order::Release);
}

#[actix::test]
async fn a_process_that_will_not_die_is_named_and_withholds_only_its_own_gpu() {
    let mut rig = Rig::new();
    let (stuck, reaper) = rig.run(job().gpus(1)).await;
    let needs_gpu = rig.accept(job().gpus(1)).await;
    drop(rig.cancel(stuck));
    rig.store_all().await;
    reaper.report(TaskEvent::Stalled(vec![Survivor { pid: NO_PID, name: "trainer".into() }]));
    rig.store_all().await;

    let shown = rig.view.job(stuck.into()).unwrap();
    assert_eq!((shown.state, &shown.survivors[..]), (JobState::Cancelling, &[NO_PID][..]));
    assert!(shown.reason.unwrap().contains("trainer"));
    assert!(rig.reapers.is_quiet().await, "the GPU was given away");

    let (other, other_reaper) = rig.run(job()).await;
    other_reaper.report(TaskEvent::Finished(exited(0)));
    rig.store_all().await;
    assert_eq!([other, needs_gpu].map(|id| rig.stored_state(id)), [JobState::Succeeded, JobState::Pending]);

    reaper.report(TaskEvent::Finished(cancelled()));
    rig.launch().await;
    assert_eq!(rig.stored_state(stuck), JobState::Cancelled);
    assert_eq!(rig.view.job(needs_gpu.into()).unwrap().gpus, ["0"]);
}

#[actix::test]
async fn a_report_from_an_earlier_attempt_is_ignored() {
    let mut rig = Rig::new();
    let (id, first) = rig.run(job().retries(1).each_task(|task| task.retry.delay = Duration::ZERO)).await;
    first.report(TaskEvent::Finished(exited(1)));
    let mut second = rig.launch().await;
    first.report(TaskEvent::Finished(exited(0)));
    assert!(rig.commits.is_quiet().await && second.orders.is_quiet().await);
    assert_eq!(rig.view.job(id.into()).unwrap().state, JobState::Running);
}
