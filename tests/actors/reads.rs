//! What clients' reads cost the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::FutureExt;
use headlet::internal::actors::store::{Query, ReadTurns, Store};

use crate::rig::Rig;
use crate::stand_in::stand_in;

#[actix::test]
async fn a_client_has_few_reads_before_the_store_and_those_of_one_that_has_gone_are_left_out() {
    let mut database = Rig::new().database;
    let (recipient, mut queries) = stand_in::<Query>();
    let (store, turns, served) = (Store(recipient), ReadTurns::of_one_client(), Arc::new(AtomicUsize::new(0)));
    let read = |_| {
        let served = Arc::clone(&served);
        store.read_in_turn(&turns, move |_| Ok(served.fetch_add(1, Ordering::Relaxed))).boxed()
    };
    let mut reads = futures::future::join_all((0..20).map(read));
    assert!((&mut reads).now_or_never().is_none());
    let mut waiting = Vec::new();
    while !queries.is_quiet().await {
        waiting.push(queries.next().await);
    }
    assert_eq!(waiting.len(), 4);

    (waiting.remove(0).serve)(Ok(&mut database));
    drop(reads);
    for query in waiting {
        (query.serve)(Ok(&mut database));
    }
    assert_eq!(served.load(Ordering::Relaxed), 1);
    assert!(queries.is_quiet().await);
}
