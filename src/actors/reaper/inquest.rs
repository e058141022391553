//! Finding out what became of a worker that the agent is not connected to.

use std::io::ErrorKind;
use std::time::Duration;

use tokio::task::spawn_blocking;

use crate::actors::pool::Worker;
use crate::model::ids::{TaskId, WorkerId};
use crate::model::task::{End, Outcome};
use crate::process::identity::{self, Process};
use crate::process::record::Record;
use crate::process::{REBIND, clock};
use crate::store::home::{self, Home};

const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum Finding {
    Alive(Worker),
    /// Nothing of the task is left.
    Over(Outcome),
    /// The worker is gone, and the task's processes may not be.
    Abandoned(End),
}

/// Returns only with proof: a connection to the worker, its death, or its word that only guests are left.
pub async fn hold(home: Home, boot: String, worker: WorkerId, task: TaskId) -> Finding {
    let mut pause = Duration::from_millis(1);
    loop {
        let (home, boot, worker) = (home.clone(), boot.clone(), worker.clone());
        match spawn_blocking(move || look(&home, &boot, &worker, task)).await {
            Ok(Look::Concluded(finding)) => return finding,
            Ok(Look::Connected(socket)) => match Worker::greet(socket).await {
                Ok(worker) => return Finding::Alive(worker),
                Err(error) => tracing::debug!(%error, "the worker did not greet"),
            },
            Ok(Look::Unclear) | Err(_) => {}
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

enum Look {
    Connected(std::os::unix::net::UnixStream),
    Concluded(Finding),
    Unclear,
}

fn look(home: &Home, boot: &str, worker: &WorkerId, task: TaskId) -> Look {
    if worker.boot == boot && !identity::is_gone(worker.process) {
        return home::connect(&home.worker_socket(worker.name)).map(Look::Connected).unwrap_or_else(|_| {
            if let Ok(Record { task: Some(recorded), outcome: Some(outcome), .. }) =
                Record::read(&home.worker_record(worker.name))
                && recorded == task
                && outcome.has_guests
            {
                return Look::Concluded(Finding::Over(outcome));
            }
            // It is on its way out, or its socket was deleted.
            let _ = home::create_private(&home.workers());
            Process::open(worker.process).into_iter().for_each(|process| process.signal(REBIND));
            Look::Unclear
        });
    }
    let record = match Record::read(&home.worker_record(worker.name)) {
        Ok(record) if record.worker == *worker => Ok(record),
        Ok(_) => Err("it is another process's".to_owned()),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => {
            return Look::Unclear;
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Err("it is missing".to_owned()),
        Err(error) => Err(error.to_string()),
    };
    let over = |end| Finding::Over(Outcome::new(end, clock::wall()));
    Look::Concluded(match record {
        Ok(Record { task: Some(recorded), outcome: Some(outcome), .. }) if recorded == task => Finding::Over(outcome),
        // The record is not synced at the start, so after a reboot its silence proves nothing.
        _ if worker.boot != boot => over(End::Rebooted),
        Ok(record) if record.task != Some(task) && matches!(task, TaskId::Job(_)) => {
            over(End::NeverStarted { problem: None })
        }
        Ok(_) => Finding::Abandoned(End::WorkerDied { pid: worker.process.pid, signal: None }),
        Err(why) => Finding::Abandoned(End::Unknown {
            problem: format!("its worker is gone, and its record is of no use: {why}"),
        }),
    })
}
