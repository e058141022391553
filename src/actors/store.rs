//! The store: owns the SQLite connection, on a thread of its own.
//!
//! It receives commits from the supervisor and queries from anyone, and sends nothing but replies.
//! If it panics, the agent stops.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, mpsc};

use actix::{Actor, Addr, Handler, Message, SyncArbiter, SyncContext};

use super::Reply;
use crate::autostop::Saved;
use crate::model::calls::Filter;
use crate::model::error::Result;
use crate::model::ids::{JobId, JobRef};
use crate::model::job::Job;
use crate::model::spec::JobSpec;
use crate::model::summary::Summary;
use crate::model::text::OsText;
use crate::model::time::Timestamp;
use crate::serve::model::Service;
use crate::store::{Batch, Database, Duplicates, Setting};

pub struct Store {
    database: Database,
    /// Dropped after the database, to say that it is closed.
    _closed: mpsc::Sender<()>,
}

impl Actor for Store {
    type Context = SyncContext<Self>;
}

impl Store {
    /// The receiver disconnects once the actor has stopped and the database is closed.
    pub fn start(database: Database) -> (Addr<Self>, mpsc::Receiver<()>) {
        let (_closed, closed) = mpsc::channel();
        let only = Mutex::new(Some(Self { database, _closed }));
        let thread = || std::thread::Builder::new().name("headlet-store".into());
        let build = move || only.lock().ok().and_then(|mut only| only.take()).expect("the store is never restarted");
        (SyncArbiter::builder().stop_on_panic(true).start_with_thread_builder(1, thread, build), closed)
    }
}

#[derive(Debug, Default)]
pub struct Committed {
    pub duplicates: Duplicates,
    /// The specs that were asked for.
    pub specs: HashMap<JobId, Result<Arc<JobSpec>>>,
}

/// Declares each message with its fields and its answer, and the query that serves it.
macro_rules! queries {
    ($($(#[$meta:meta])* $name:ident { $($field:ident: $type:ty),* } -> $answer:ty = |$database:ident| $query:expr;)+) => {$(
        $(#[$meta])*
        #[derive(Debug, Message)]
        #[rtype(result = "()")]
        pub struct $name {
            $(pub $field: $type,)*
            pub reply: Reply<$answer>,
        }

        impl Handler<$name> for Store {
            type Result = ();

            fn handle(&mut self, $name { $($field,)* reply }: $name, _: &mut Self::Context) {
                let $database = &mut self.database;
                let _ = reply.send($query);
            }
        }
    )+};
}

queries! {
    /// Makes a batch durable, and fetches the specs that what follows it will need.
    Commit { batch: Batch, specs_for: HashSet<JobId> } -> Committed = |database| commit(database, &batch, specs_for);
    ReadJob { job: JobRef } -> Job = |database| database.job(job);
    ReadJobs { filter: Filter, after: JobId, limit: usize } -> Vec<Job> =
        |database| database.rows(filter, after, limit).map(|rows| rows.into_iter().map(|row| row.job).collect());
    ReadSummaries { filter: Filter, after: JobId, limit: usize } -> Vec<Summary> =
        |database| database.summaries(filter, after, limit);
    ReadLatest { filter: Filter, before: JobId, limit: usize } -> Vec<Summary> =
        |database| database.latest(filter, before, limit);
    ReadTimeline { since: Timestamp, limit: usize } -> Vec<Job> = |database| database.ran_since(since, limit);
    FindNamed { name: String } -> Vec<Summary> = |database| database.named(&name);
    ReadMembers { id: JobId, from: u32, limit: usize } -> Vec<Job> = |database| database.members(id, from, limit);
    ReadSpec { id: JobId } -> JobSpec = |database| database.spec(id);
    FindKey { key: String } -> Option<JobId> = |database| database.job_with_key(&key);
    SaveAutostop { saved: Saved } -> () = |database| database.set(Setting::Autostop, &saved);
    /// Without a service, erases the one of that name.
    SaveService { name: String, service: Option<Box<Service>> } -> () =
        |database| database.save_service(&name, service.as_deref());
    FindPrunable { after: JobId, ended_by: Timestamp } -> Vec<JobId> = |database| database.prunable(after, ended_by);
    Forget { jobs: Vec<JobId> } -> () = |database| database.forget(&jobs);
    ForgetEnvironments {} -> () = |database| database.forget_unused_environments();
    FindSnapshots {} -> HashSet<OsText> = |database| database.snapshots_in_use();
}

fn commit(database: &mut Database, batch: &Batch, specs_for: HashSet<JobId>) -> Result<Committed> {
    // Read first: the commit that ends a job erases the secrets that its last callback needs.
    let spec = |id| match batch.specs.iter().find(|(new, ..)| *new == id) {
        Some((_, spec, _)) => Ok(Arc::clone(spec)),
        None => database.spec(id).map(Arc::new),
    };
    let specs = specs_for.into_iter().map(|id| (id, spec(id))).collect();
    Ok(Committed { duplicates: database.commit(batch)?, specs })
}
