//! A submit that races with autostop is either run or refused.

use headlet::Error;
use headlet::internal::actors::ask;
use headlet::internal::actors::supervisor::Gate;

use crate::rig::{Answer, Rig, job};
use crate::stand_in::in_time;

fn close_if_idle(rig: &Rig) -> Answer<bool> {
    Box::pin(in_time(ask(&rig.supervisor, |reply| Gate::Close { only_if_idle: true, reply })))
}

#[actix::test]
async fn a_submit_just_before_the_stop_prevents_it_even_before_it_is_stored() {
    let mut rig = Rig::new();
    let (submitted, closed) = (rig.submit(job()), close_if_idle(&rig));
    assert_eq!(closed.await, Ok(false));
    rig.launch().await;
    submitted.await.unwrap();
}

#[actix::test]
async fn a_submit_just_after_the_stop_is_refused_until_the_gate_opens() {
    let mut rig = Rig::new();
    let (closed, submitted) = (close_if_idle(&rig), rig.submit(job()));
    assert_eq!((closed.await, submitted.await), (Ok(true), Err(Error::MachineStopping)));
    assert!(rig.commits.is_quiet().await && rig.reapers.is_quiet().await);
    rig.supervisor.do_send(Gate::Open);
    rig.run(job()).await;
}
