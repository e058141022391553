//! A cancel travels down from the facade to the worker, and the answer travels back.

use std::sync::Arc;
use std::time::Duration;

use actix::{Addr, Recipient};
use headlet::internal::actors::facade::{Command, Facade, Routes};
use headlet::internal::actors::pool::{LinkCommand, PoolOrder, Worker, WorkerEvent};
use headlet::internal::actors::reaper::{Fact, Order, ReaperKit};
use headlet::internal::actors::supervisor::{CancelJob, Until, WatchJob};
use headlet::internal::actors::{ask, watched};
use headlet::internal::model::plan::Cancel;
use headlet::internal::model::task::Survivor;
use headlet::internal::protocol::{FromWorker, ToWorker};
use headlet::{JobRef, JobState};

use crate::rig::{BEGAN, NO_PID, Rig, cancelled, capacity, exited, job, worker_id};
use crate::stand_in::{Inbox, in_time, is_unanswered, nobody, stand_in};

const HASTY: Cancel = Cancel { grace: Some(Duration::from_secs(3)) };

fn facade(rig: &Rig, cancel: Recipient<CancelJob>) -> Addr<Facade> {
    watched::start(Facade::new(Routes {
        submit: nobody(),
        cancel,
        adjust: nobody(),
        requests: nobody(),
        autostop: nobody(),
        services: nobody(),
        ceiling: Default::default(),
        kill_mode: Default::default(),
        ray: None,
        survey: Default::default(),
        history: nobody(),
        members: nobody(),
        specs: nobody(),
        keys: nobody(),
        view: Arc::clone(&rig.view),
        home: rig.home.clone(),
        capacity: capacity(),
        handlers: Default::default(),
        reviewer: None,
    }))
}

#[actix::test]
async fn the_facade_answers_a_cancel_only_after_the_supervisor() {
    let mut rig = Rig::new();
    let jobs = vec![JobRef::from(rig.accept(job()).await)];
    let (supervisor, mut orders) = stand_in();
    let (facade, asked) = (facade(&rig, supervisor), Some(jobs.clone()));
    let mut answer = Box::pin(ask(&facade, move |reply| Command::Cancel { jobs: asked, grace: HASTY.grace, reply }));

    let order = orders.next().await;
    assert_eq!((order.jobs.as_ref(), order.cancel), (Some(&jobs), HASTY));
    assert!(is_unanswered(&mut answer).await);
    order.reply.send(Ok(jobs.clone())).unwrap();
    assert_eq!(in_time(answer).await, Ok(jobs));
}

#[actix::test]
async fn the_supervisor_terminates_then_stores_the_end_then_releases() {
    let mut rig = Rig::new();
    let (id, mut reaper) = rig.run(job()).await;
    let mut answer = rig.cancel(id);
    assert_eq!(reaper.orders.next().await, Order::Terminate(Cancel::default()));
    assert!(is_unanswered(&mut answer).await);
    rig.store_all().await;
    answer.await.unwrap();
    assert_eq!(rig.stored_state(id), JobState::Cancelling);

    reaper.report(Fact::Finished(cancelled()));
    assert!(reaper.orders.is_quiet().await, "released before the end was stored");
    rig.store_all().await;
    assert_eq!(rig.stored_state(id), JobState::Cancelled);
    assert_eq!(reaper.orders.next().await, Order::Release);
}

#[actix::test]
async fn a_cancel_reaches_the_worker_which_returns_to_the_pool_once_the_end_is_stored() {
    let (pool, mut pool_orders) = stand_in();
    let mut rig = Rig::with_reapers(|home| ReaperKit { pool, home, boot: "boot".into() });
    let id = rig.accept(job()).await;
    let PoolOrder::Lease { task, lane: None, holder } = pool_orders.next().await else { panic!("no lease") };
    let (link, mut worker) = Inbox::channel();
    holder.do_send(WorkerEvent::Leased(Worker { id: worker_id(), link }));
    assert!(matches!(worker.next().await, LinkCommand::Attach(_)));
    assert!(worker.is_quiet().await, "run before the worker's name was stored");
    rig.store_all().await;
    assert!(matches!(worker.next().await, LinkCommand::Send(ToWorker::Run(_))));
    holder.do_send(WorkerEvent::Said(FromWorker::Began(BEGAN)));
    rig.store_all().await;

    let facade = facade(&rig, rig.supervisor.clone().recipient());
    let answer = ask(&facade, |reply| Command::Cancel { jobs: Some(vec![id.into()]), grace: HASTY.grace, reply });
    let LinkCommand::Send(order) = worker.next().await else { panic!("nothing was sent") };
    assert_eq!(order, ToWorker::Kill { task, grace: HASTY.grace });
    rig.store_all().await;
    in_time(answer).await.unwrap();

    let watch = move |reply| WatchJob { job: id.into(), until: Until::Final, reply };
    let mut ended = Box::pin(ask(&rig.supervisor, watch));
    holder.do_send(WorkerEvent::Said(FromWorker::TreeEmpty(cancelled())));
    let commit = rig.commits.next().await;
    assert!(pool_orders.is_quiet().await && is_unanswered(&mut ended).await);
    rig.store(commit).await;
    assert!(matches!(pool_orders.next().await, PoolOrder::Return(worker) if worker.id == worker_id()));
    assert_eq!(in_time(ended).await.unwrap().unwrap().state, JobState::Cancelled);
}

#[actix::test]
async fn a_process_that_will_not_die_is_named_and_withholds_only_its_own_gpu() {
    let mut rig = Rig::new();
    let (stuck, reaper) = rig.run(job().gpus(1)).await;
    let needs_gpu = rig.accept(job().gpus(1)).await;
    drop(rig.cancel(stuck));
    rig.store_all().await;
    reaper.report(Fact::Stalled(vec![Survivor { pid: NO_PID, name: "trainer".into() }]));
    rig.store_all().await;

    let shown = rig.view.job(stuck.into()).unwrap();
    assert_eq!((shown.state, &shown.survivors[..]), (JobState::Cancelling, &[NO_PID][..]));
    assert!(shown.reason.unwrap().contains("trainer"));
    assert!(rig.reapers.is_quiet().await, "the GPU was given away");

    let (other, other_reaper) = rig.run(job()).await;
    other_reaper.report(Fact::Finished(exited(0)));
    rig.store_all().await;
    assert_eq!([other, needs_gpu].map(|id| rig.stored_state(id)), [JobState::Succeeded, JobState::Pending]);

    reaper.report(Fact::Finished(cancelled()));
    rig.launch().await;
    assert_eq!(rig.stored_state(stuck), JobState::Cancelled);
    assert_eq!(rig.view.job(needs_gpu.into()).unwrap().gpus, ["0"]);
}

#[actix::test]
async fn a_report_from_an_earlier_attempt_is_ignored() {
    let mut rig = Rig::new();
    let (id, first) = rig.run(job().retries(1).each_task(|task| task.retry.delay = Duration::ZERO)).await;
    first.report(Fact::Finished(exited(1)));
    let mut second = rig.launch().await;
    first.report(Fact::Finished(exited(0)));
    assert!(rig.commits.is_quiet().await && second.orders.is_quiet().await);
    assert_eq!(rig.view.job(id.into()).unwrap().state, JobState::Running);
}

#[actix::test]
async fn a_caller_that_hangs_up_undoes_neither_a_submit_nor_a_cancel() {
    let mut rig = Rig::new();
    drop(rig.submit(job()));
    let mut reaper = rig.launch().await;
    let facade = facade(&rig, rig.supervisor.clone().recipient());
    drop(ask(&facade, |reply| Command::Cancel { jobs: None, grace: HASTY.grace, reply }));
    assert_eq!(reaper.orders.next().await, Order::Terminate(HASTY));
}
