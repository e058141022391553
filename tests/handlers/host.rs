//! An agent with one worker in each lane, reached by either route.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use headlet::{Agent, Client, Error, LogQuery, Request, RequestFailure, RequestId, Result, Settings};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Embedded,
    Client,
}

pub struct Host {
    pub agent: Agent,
    client: Option<Client>,
    directory: TempDir,
}

pub struct Call<O> {
    pub id: RequestId,
    pub value: LocalBoxFuture<'static, Result<O>>,
}

/// A request that runs until it is let go.
pub struct Held {
    pub call: Call<()>,
    pub pid: i32,
    pub worker_pid: i32,
    gate: PathBuf,
}

impl<O> Call<O> {
    pub async fn failure(self) -> RequestFailure {
        match self.value.await.map(drop) {
            Err(Error::Request { failure, .. }) => failure,
            other => panic!("not a request's failure: {other:?}"),
        }
    }
}

impl Held {
    pub async fn finish(self) {
        std::fs::remove_file(self.gate).unwrap();
        self.call.value.await.unwrap();
    }
}

/// The deadline is that of the whole case.
pub async fn eventually<T>(look: impl Fn() -> Option<T>) -> T {
    loop {
        match look() {
            Some(found) => return found,
            None => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    }
}

pub fn is_alive(pid: i32) -> bool {
    Path::new("/proc").join(pid.to_string()).exists()
}

impl Host {
    pub async fn start(route: Route, changes: &[(&str, &str)]) -> Self {
        let (directory, mut settings) = (tempfile::tempdir().unwrap(), Settings::default());
        let sizes = [("long_workers", "1"), ("long_burst", "0"), ("short_workers", "1"), ("short_burst", "0")];
        for (key, text) in sizes.iter().chain(&[("cpus", "4"), ("gpus", "none")]).chain(changes) {
            settings.set(key, text).unwrap();
        }
        let home = directory.path().join("state");
        let agent = Agent::builder().home(&home).settings(settings).start().unwrap();
        let client = if route == Route::Client { Some(Client::connect_to(home).await.unwrap()) } else { None };
        Self { agent, client, directory }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub async fn try_call<O: DeserializeOwned + 'static>(&self, name: &str, input: impl Serialize) -> Result<Call<O>> {
        let ticket = match &self.client {
            Some(client) => client.request(name, &input).await?,
            None => self.agent.request(name, &input).await?,
        };
        Ok(Call { id: ticket.id(), value: ticket.boxed_local() })
    }

    pub async fn call(&self, name: &str, input: impl Serialize) -> Call<()> {
        self.try_call(name, input).await.unwrap()
    }

    pub async fn value<O: DeserializeOwned + 'static>(&self, name: &str, input: impl Serialize) -> O {
        self.try_call(name, input).await.unwrap().value.await.unwrap()
    }

    pub async fn pids(&self, handler: &str) -> [i32; 2] {
        self.value(handler, ()).await
    }

    pub async fn hold(&self, handler: &str, gate: &str) -> Held {
        let gate = self.path(gate);
        let call = self.call(handler, &gate).await;
        let (pid, worker_pid) = eventually(|| serde_json::from_slice(&std::fs::read(&gate).ok()?).ok()).await;
        Held { call, pid, worker_pid, gate }
    }

    pub async fn cancel(&self, id: RequestId) -> Request {
        match &self.client {
            Some(client) => client.cancel_request(id).await.unwrap(),
            None => self.agent.cancel_request(id).await.unwrap(),
        }
    }

    pub async fn list(&self) -> Vec<Request> {
        match &self.client {
            Some(client) => client.requests().await.unwrap(),
            None => self.agent.requests().await.unwrap(),
        }
    }

    pub async fn log(&self, id: RequestId) -> String {
        let log = match &self.client {
            Some(client) => client.request_log(id, LogQuery::following()),
            None => self.agent.request_log(id, LogQuery::following()),
        };
        String::from_utf8(log.collect_bytes().await.unwrap()).unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let agent = self.agent.clone();
        let end = async move { (agent.cancel_all(Some(Duration::ZERO)).await, agent.shutdown().await) };
        let _ = std::thread::spawn(move || headlet::block_on(end)).join();
    }
}
