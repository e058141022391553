//! Counting the disk that logs and snapshots take. That reads every file's size, so it is done only on demand.

use std::path::Path;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::Agent;
use crate::model::error::Result;
use crate::model::usage::DiskUse;
use crate::store::room::takers::taken_by;

/// After this, the caller gets the count before.
const PATIENCE: Duration = Duration::from_millis(100);
/// A count that took longer than that is not repeated for this many times as long.
const THRIFT: u32 = 20;

#[derive(Default)]
pub struct DiskCount(watch::Sender<Count>);

#[derive(Default)]
struct Count {
    latest: DiskUse,
    is_under_way: bool,
    rests_until: Option<Instant>,
}

fn bytes_in(folder: &Path) -> u64 {
    taken_by(folder, Duration::MAX).bytes
}

impl Agent {
    /// With very many files, it is as of an earlier call.
    pub async fn disk_use(&self) -> Result<DiskUse> {
        let count = &self.parts.disk.0;
        let is_due =
            |count: &Count| !count.is_under_way && count.rests_until.is_none_or(|until| until <= Instant::now());
        if count.send_if_modified(|count| is_due(count) && !std::mem::replace(&mut count.is_under_way, true)) {
            let (count, home) = (count.clone(), self.parts.home.clone());
            self.parts.lifecycle.api_runtime.spawn_blocking(move || {
                let began = Instant::now();
                let snapshots = (!home.is_shared()).then(|| bytes_in(&home.snapshots()));
                let latest = DiskUse { logs: Some(bytes_in(&home.logs())), snapshots };
                let rests_until = (began.elapsed() > PATIENCE).then(|| began + began.elapsed() * THRIFT);
                count.send_replace(Count { latest, is_under_way: false, rests_until });
            });
        }
        let mut changes = count.subscribe();
        // The caller may have no timers of its own.
        let waiting = self.parts.lifecycle.api_runtime.spawn(async move {
            let _ = tokio::time::timeout(PATIENCE, changes.wait_for(|count| !count.is_under_way)).await;
            changes.borrow().latest
        });
        Ok(waiting.await?)
    }
}
