//! The store: owns the SQLite connection, on a thread of its own.
//!
//! It runs queries in the order they come, commits among them, and sends only replies.
//! If it panics, the agent stops.

use std::sync::{Mutex, mpsc};

use actix::{Actor, Handler, Message, Recipient, SyncArbiter, SyncContext};

use super::ask;
use crate::model::error::Result;
use crate::store::Database;

/// Sends queries, which are served in order.
#[derive(Clone)]
pub struct Store(pub Recipient<Query>);

/// Does the query's work, or passes on why there is no database to do it with, and answers.
type Serve = Box<dyn FnOnce(Result<&mut Database>) + Send>;

#[derive(Message)]
#[rtype(result = "()")]
pub struct Query {
    pub serve: Serve,
}

impl Store {
    /// The receiver disconnects once the actor has stopped and the database is closed.
    pub fn start(database: Database) -> (Self, mpsc::Receiver<()>) {
        let (_closed, closed) = mpsc::channel();
        let only = Mutex::new(Some(StoreActor { database, _closed }));
        let thread = || std::thread::Builder::new().name("headlet-store".into());
        let build = move || only.lock().ok().and_then(|mut only| only.take()).expect("the store is never restarted");
        let actor = SyncArbiter::builder().stop_on_panic(true).start_with_thread_builder(1, thread, build);
        (Self(actor.recipient()), closed)
    }

    pub fn read<T: Send + 'static, F>(&self, read: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(&Database) -> Result<T> + Send + 'static,
    {
        ask(&self.0, move |reply| Query {
            serve: Box::new(move |database| _ = reply.send(database.and_then(|database| read(database)))),
        })
    }

    pub fn write<T: Send + 'static, F>(&self, write: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(&mut Database) -> Result<T> + Send + 'static,
    {
        ask(&self.0, move |reply| Query { serve: Box::new(move |database| _ = reply.send(database.and_then(write))) })
    }
}

struct StoreActor {
    database: Database,
    /// Dropped after the database, to say that it is closed.
    _closed: mpsc::Sender<()>,
}

impl Drop for StoreActor {
    fn drop(&mut self) {
        if self.database.has_remains() && !std::thread::panicking() {
            self.database.erase_remains();
        }
    }
}

impl Actor for StoreActor {
    type Context = SyncContext<Self>;
}

impl Handler<Query> for StoreActor {
    type Result = ();

    fn handle(&mut self, query: Query, _: &mut Self::Context) {
        (query.serve)(Ok(&mut self.database));
    }
}
