//! Finding out what became of a worker that the agent is not connected to.

use std::time::Duration;

use actix::Recipient;

use super::{ReaperFactory, TaskEvent, TaskNews};
use crate::actors::ask;
use crate::actors::pool::{PoolOrder, Sighting, Worker};
use crate::model::ids::{TaskId, WorkerId};
use crate::model::lease::MovedOn;
use crate::model::task::{End, Outcome};
use crate::model::time::Timestamp;

const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How long to wait for the spawner's word on a dead worker; the spawner may be dead too.
const SPAWNER_PATIENCE: Duration = Duration::from_secs(2);

pub enum SearchResult {
    Alive(Worker),
    /// Nothing of the task is left.
    Over(Box<Remains>),
}

/// What became of a lease whose worker cannot tell.
pub struct Remains {
    pub moved: Option<MovedOn>,
    /// How the tasks after the last known one ended, if they may have started.
    pub followers: Option<End>,
    pub outcome: Outcome,
}

enum Conclusion {
    SearchResult(SearchResult),
    /// The worker is gone, and the task's processes may not be.
    Abandoned(Box<Remains>),
    Unclear,
}

/// `tasks` is the current one and its followers. Returns only with proof: a connection to the worker, its death, or its word that only guests are left.
pub async fn run(
    peers: ReaperFactory,
    worker: WorkerId,
    tasks: Vec<TaskId>,
    mut session: Option<i32>,
    owner: Recipient<TaskNews>,
) -> SearchResult {
    let mut pause = Duration::from_millis(1);
    let task = tasks[0];
    let mut remains = loop {
        match conclude(peers.workers.look_for(&worker).await, &worker, &tasks, (peers.clock)().wall) {
            Conclusion::SearchResult(found) => return found,
            Conclusion::Abandoned(remains) => break remains,
            Conclusion::Unclear => tokio::time::sleep(pause).await,
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    };
    // The session that was heard of is an earlier task's.
    session.take_if(|_| remains.moved.is_some());
    let cause = ask(&peers.pool, |reply| PoolOrder::CauseOfDeath { worker: worker.name, reply });
    if let (Ok(Ok(Some(killed_by))), End::WorkerDied { signal, .. }) =
        (tokio::time::timeout(SPAWNER_PATIENCE, cause).await, &mut remains.outcome.end)
    {
        *signal = Some(killed_by);
        // The spawner has ended them all, so the session's id may be another's already.
        session = None;
    }
    loop {
        // Only on the first round is it recent news that the session was the task's.
        match peers.workers.end_processes(&worker, session.take()).await {
            Ok(survivors) if survivors.is_empty() => {
                remains.outcome.ended_at = (peers.clock)().wall;
                return SearchResult::Over(remains);
            }
            survivors => owner.do_send(TaskNews { task, event: TaskEvent::Stalled(survivors.unwrap_or_default()) }),
        }
    }
}

fn conclude(sighting: Sighting, worker: &WorkerId, tasks: &[TaskId], now: Timestamp) -> Conclusion {
    let (record, has_rebooted, is_gone) = match sighting {
        Sighting::Connected(worker) => return Conclusion::SearchResult(SearchResult::Alive(worker)),
        Sighting::Unreachable(Some(record)) => (Ok(record), false, false),
        Sighting::Unreachable(None) => return Conclusion::Unclear,
        Sighting::Gone { record, has_rebooted } => (record, has_rebooted, true),
    };
    // Only a record that names one of these tasks is about this lease.
    let named =
        record.as_ref().ok().and_then(|record| Some((record, record.task.filter(|task| tasks.contains(task))?)));
    let moved = named.filter(|(_, current)| *current != tasks[0]);
    let moved = moved.map(|(record, current)| MovedOn { ended: record.earlier.clone(), current });
    let known = named.and_then(|(record, current)| record.outcome_of(current)).cloned();
    if !is_gone && known.as_ref().is_none_or(|outcome| !outcome.has_guests) {
        return Conclusion::Unclear;
    }
    let (end, followers) = match &record {
        // The record is not synced at a start, so after a reboot its silence proves nothing.
        _ if has_rebooted => {
            (End::Rebooted, named.is_none_or(|(record, _)| record.has_followers).then_some(End::Rebooted))
        }
        Ok(_) if named.is_none() && matches!(tasks[0], TaskId::Job(_)) => (End::NeverStarted { problem: None }, None),
        Ok(_) => (End::WorkerDied { pid: worker.process.pid, signal: None }, None),
        Err(why) => {
            let end = End::Unknown { problem: format!("its worker is gone, and its record is of no use: {why}") };
            (end.clone(), Some(end))
        }
    };
    let may_have_processes = known.is_none() && matches!(end, End::WorkerDied { .. } | End::Unknown { .. });
    let followers = followers.filter(|_| tasks.len() > 1);
    let remains = Box::new(Remains { moved, followers, outcome: known.unwrap_or_else(|| Outcome::new(end, now)) });
    if may_have_processes {
        Conclusion::Abandoned(remains)
    } else {
        Conclusion::SearchResult(SearchResult::Over(remains))
    }
}
