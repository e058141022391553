//! The agent's side of one balancer: it adopts or starts the process, passes routes on, and replaces it if it dies.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as StdStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until};

use super::protocol::{BalancerSetup, Routes, Traffic};
use super::{control, ports};
use crate::actors::pool::{frames, next};
use crate::model::error::{Doing, Result};
use crate::model::ids::ProcessId;
use crate::process::{protocol, sockets};

/// No balancer is started more often than this.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A process that is dying hangs up before it closes its other sockets.
const TIME_TO_DIE: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, PartialEq)]
pub enum BalancerNews {
    /// It has this pid.
    Running(i32),
    Traffic(Traffic),
    /// Why there is none for now.
    Problem(String),
}

pub struct Keeper {
    pub program: PathBuf,
    pub setup: BalancerSetup,
    pub address: SocketAddr,
    /// The agent holds it too, so that while a balancer is replaced clients wait, and no one else can take it.
    pub port: Option<Arc<TcpListener>>,
}

impl Keeper {
    /// Goes on until the routes are `None`, and then ends the balancer. Dropping this future leaves it running.
    pub async fn keep(mut self, routes: watch::Receiver<Option<Routes>>, tell: &dyn Fn(BalancerNews)) {
        let mut process = None;
        let mut closing = routes.clone();
        while routes.borrow().is_some() {
            let began = Instant::now();
            // This is never cut short, or a process could start that no one ends.
            let reached = self.reach().await;
            let attend = async {
                match reached {
                    Ok((connection, found)) => {
                        process = Some(found);
                        let _ = self.talk(connection, found, routes.clone(), tell).await;
                        tracing::warn!(service = self.setup.service, "its load balancer has gone; starting another");
                        tell(BalancerNews::Problem("its load balancer has ended, and is being replaced".into()));
                    }
                    Err(error) => tell(BalancerNews::Problem(error.to_string())),
                }
                sleep_until((began + RETRY_AFTER).max(Instant::now() + TIME_TO_DIE)).await;
            };
            tokio::select! {
                Ok(_) = closing.wait_for(Option::is_none) => {}
                () = attend => {}
            }
        }
        while let Err(error) = self.end(process).await {
            tell(BalancerNews::Problem(error.to_string()));
            sleep(RETRY_AFTER).await;
        }
    }

    async fn reach(&mut self) -> Result<(StdStream, ProcessId)> {
        if let Some(found) = self.find().await? {
            return Ok(found);
        }
        let address = self.address;
        let port = match self.port.take() {
            Some(port) => port,
            None => ports::listen(address, &[]).doing(format_args!("listen on {address}"))?.into(),
        };
        self.port = Some(Arc::clone(&port));
        let action = format!("start its load balancer from {}", self.program.display());
        let program = self.program.clone();
        let setup = self.setup.clone();
        spawn_blocking(move || control::start(&program, &setup, &port)).await?.doing(&action)?;
        self.find().await?.ok_or("it ended at once").doing(&action)
    }

    async fn find(&self) -> Result<Option<(StdStream, ProcessId)>> {
        let socket = self.setup.socket.clone();
        spawn_blocking(move || control::find(socket.as_path())).await?.doing("reach its load balancer")
    }

    async fn end(&self, process: Option<ProcessId>) -> Result<()> {
        let socket = self.setup.socket.clone();
        spawn_blocking(move || control::end(socket.as_path(), process)).await?.doing("end its load balancer")
    }

    /// Returns when the connection is lost.
    async fn talk(
        &mut self,
        connection: StdStream,
        process: ProcessId,
        mut routes: watch::Receiver<Option<Routes>>,
        tell: &dyn Fn(BalancerNews),
    ) -> io::Result<()> {
        let mut connection = UnixStream::from_std(connection)?;
        let receive = || sockets::receive_descriptor(connection.as_fd());
        let (_, port) = connection.async_io(Interest::READABLE, receive).await?;
        self.port = self.port.take().or(port.map(|port| TcpListener::from(port).into()));
        tell(BalancerNews::Running(process.pid));
        let (reports, mut orders) = connection.split();
        let give_orders = async {
            loop {
                let frame = routes.borrow_and_update().as_ref().map(protocol::frame).transpose()?;
                orders.write_all(&frame.unwrap_or_default()).await?;
                if routes.changed().await.is_err() {
                    // The agent is stopping.
                    return std::future::pending().await;
                }
            }
        };
        let listen = async {
            let mut reports = frames(reports);
            while let Some(traffic) = next(&mut reports).await {
                tell(BalancerNews::Traffic(traffic));
            }
            Ok(())
        };
        tokio::select! {
            ended = give_orders => ended,
            ended = listen => ended,
        }
    }
}
