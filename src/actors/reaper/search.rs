//! Finding out what became of a worker that the agent is not connected to.

use std::time::Duration;

use actix::Recipient;

use super::{ReaperFactory, TaskEvent, TaskNews};
use crate::actors::ask;
use crate::actors::pool::{PoolOrder, Sighting, Worker};
use crate::model::ids::{TaskId, WorkerId};
use crate::model::task::{End, Outcome};
use crate::model::time::Timestamp;
use crate::process::record::Record;

const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How long to wait for the spawner's word on a dead worker; the spawner may be dead too.
const SPAWNER_PATIENCE: Duration = Duration::from_secs(2);

pub enum SearchResult {
    Alive(Worker),
    /// Nothing of the task is left.
    Over(Outcome),
}

enum Conclusion {
    SearchResult(SearchResult),
    /// The worker is gone, and the task's processes may not be.
    Abandoned(End),
    Unclear,
}

/// Returns only with proof: a connection to the worker, its death, or its word that only guests are left.
pub async fn run(
    peers: ReaperFactory,
    worker: WorkerId,
    task: TaskId,
    mut session: Option<i32>,
    owner: Recipient<TaskNews>,
) -> SearchResult {
    let mut pause = Duration::from_millis(1);
    let mut end = loop {
        match conclude(peers.workers.look_for(&worker).await, &worker, task, (peers.clock)().wall) {
            Conclusion::SearchResult(found) => return found,
            Conclusion::Abandoned(end) => break end,
            Conclusion::Unclear => tokio::time::sleep(pause).await,
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    };
    let cause = ask(&peers.pool, |reply| PoolOrder::CauseOfDeath { worker: worker.name, reply });
    if let (Ok(Ok(Some(killed_by))), End::WorkerDied { signal, .. }) =
        (tokio::time::timeout(SPAWNER_PATIENCE, cause).await, &mut end)
    {
        *signal = Some(killed_by);
        // The spawner has ended them all, so the session's id may be another's already.
        session = None;
    }
    loop {
        // Only on the first round is it recent news that the session was the task's.
        match peers.workers.end_processes(&worker, session.take()).await {
            Ok(survivors) if survivors.is_empty() => {
                return SearchResult::Over(Outcome::new(end, (peers.clock)().wall));
            }
            survivors => owner.do_send(TaskNews { task, event: TaskEvent::Stalled(survivors.unwrap_or_default()) }),
        }
    }
}

fn conclude(sighting: Sighting, worker: &WorkerId, task: TaskId, now: Timestamp) -> Conclusion {
    let over = |outcome| Conclusion::SearchResult(SearchResult::Over(outcome));
    let outcome_in = |record: &Record| record.outcome.clone().filter(|_| record.task == Some(task));
    let (record, has_rebooted) = match sighting {
        Sighting::Connected(worker) => return Conclusion::SearchResult(SearchResult::Alive(worker)),
        Sighting::Unreachable(record) => {
            let left_guests = record.as_ref().and_then(outcome_in).filter(|outcome| outcome.has_guests);
            return left_guests.map_or(Conclusion::Unclear, over);
        }
        Sighting::Gone { record, has_rebooted } => (record, has_rebooted),
    };
    if let Some(outcome) = record.as_ref().ok().and_then(outcome_in) {
        return over(outcome);
    }
    match record {
        // The record is not synced at the start, so after a reboot its silence proves nothing.
        _ if has_rebooted => over(Outcome::new(End::Rebooted, now)),
        Ok(record) if record.task != Some(task) && matches!(task, TaskId::Job(_)) => {
            over(Outcome::new(End::NeverStarted { problem: None }, now))
        }
        Ok(_) => Conclusion::Abandoned(End::WorkerDied { pid: worker.process.pid, signal: None }),
        Err(why) => Conclusion::Abandoned(End::Unknown {
            problem: format!("its worker is gone, and its record is of no use: {why}"),
        }),
    }
}
