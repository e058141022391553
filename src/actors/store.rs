//! The store: owns the SQLite connection, on a thread of its own.
//!
//! It runs queries in the order they come, commits among them, and sends only replies.
//! If it panics, the agent stops.

use std::sync::{Arc, Mutex, mpsc};

use actix::{Actor, Handler, Message, Recipient, SyncArbiter, SyncContext};
use futures::future::Either;
use tokio::sync::Semaphore;

use super::ask;
use crate::model::error::Result;
use crate::store::Database;

/// Sends queries, which are served in order.
#[derive(Clone)]
pub struct Store(pub Recipient<Query>);

/// How many of one client's reads may be with the store at once. The rest wait outside, so that however many calls
/// it has open, another client's commit or read comes after only a few of them.
#[derive(Clone)]
pub struct ReadTurns(Arc<Semaphore>);

impl ReadTurns {
    pub fn of_one_client() -> Self {
        Self(Semaphore::new(4).into())
    }

    pub fn unlimited() -> Self {
        Self(Semaphore::new(Semaphore::MAX_PERMITS).into())
    }
}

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

    /// It is left out if nobody waits for its answer any more.
    pub fn read<T: Send + 'static, F>(&self, read: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(&Database) -> Result<T> + Send + 'static,
    {
        ask(&self.0, move |reply| Query {
            serve: Box::new(move |database| {
                if !reply.is_closed() {
                    let _ = reply.send(database.and_then(|database| read(database)));
                }
            }),
        })
    }

    /// As [`read`](Self::read), once the client has a turn.
    pub fn read_in_turn<T: Send + 'static, F>(
        &self,
        turns: &ReadTurns,
        read: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(&Database) -> Result<T> + Send + 'static,
    {
        let (store, turns) = (self.clone(), Arc::clone(&turns.0));
        let send = move |turn| {
            store.read(move |database| {
                let _turn = turn;
                read(database)
            })
        };
        match Arc::clone(&turns).try_acquire_owned() {
            Ok(turn) => Either::Left(send(Some(turn))),
            Err(_) => Either::Right(async move { send(turns.acquire_owned().await.ok()).await }),
        }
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
