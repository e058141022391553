//! The agent's side of one balancer: it adopts or starts the process, passes routes on, and replaces it if it dies,
//! hangs or loses its socket.

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as StdStream;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::protocol::{BalancerSetup, Routes, Traffic};
use super::{control, ports};
use crate::actors::pool::{frames, next};
use crate::model::error::{Doing, Result};
use crate::model::ids::ProcessId;
use crate::process::patience::Patience;
use crate::process::{protocol, sockets};

/// No balancer is started more often than this.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A process that is dying hangs up before it closes its other sockets.
const TIME_TO_DIE: Duration = Duration::from_millis(20);
/// Routes that have not changed are sent again this often, since only an answer shows that a balancer works.
const ASK_EVERY: Duration = Duration::from_secs(5);
/// After this, the status says that it is silent.
const ANSWER: Patience = Patience::seconds(2, "its load balancer");
/// After this much more, it is replaced. One pause of the agent's own cannot use up both.
const LATE_ANSWER: Patience = Patience::seconds(5, "its load balancer");
/// Longer than the deadlines within those calls, so it is for a disk or a `/proc` that hangs.
const CONTROL: Patience = Patience::seconds(60, "the system");

/// Why a balancer is not attended any more.
#[derive(Debug, PartialEq, thiserror::Error)]
enum Loss {
    #[error("its load balancer has ended")]
    HungUp,
    #[error("its load balancer does not answer")]
    Silent,
    /// No later agent could find it, and it would end with this one.
    #[error("its load balancer has lost its socket")]
    CutOff,
}

impl From<io::Error> for Loss {
    fn from(_: io::Error) -> Self {
        Self::HungUp
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum BalancerNews {
    /// It has this pid.
    Running(i32),
    Traffic(Traffic),
    /// Why none is serving for now.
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
        let mut is_given_up = false;
        let mut closing = routes.clone();
        while routes.borrow().is_some() {
            let began = Instant::now();
            // This is never cut short, or a process could start that no one ends.
            let reached = self.reach(process, is_given_up).await;
            let attend = async {
                match reached {
                    Ok((connection, found)) => {
                        process = Some(found);
                        let Err(loss) = self.talk(connection, found, routes.clone(), tell).await;
                        // After a hang-up it is looked for again, since the fault may have been this end's.
                        is_given_up = loss != Loss::HungUp;
                        tracing::warn!(service = self.setup.service, "{loss}; starting another");
                        tell(BalancerNews::Problem(format!("{loss}, and is being replaced")));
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
        // This closes the port even if a process that is stuck in the kernel still has it.
        let _ = self.port.map(|port| rustix::net::shutdown(&*port, rustix::net::Shutdown::Both));
    }

    /// Adopts the balancer, or else starts one in the place of whatever is left of the last.
    async fn reach(&mut self, last: Option<ProcessId>, is_given_up: bool) -> Result<(StdStream, ProcessId)> {
        if !is_given_up && let Some(found) = self.find().await? {
            return Ok(found);
        }
        self.end(last).await?;
        let address = self.address;
        let port = match self.port.take() {
            Some(port) => port,
            None => ports::listen(address, &[]).doing(format_args!("listen on {address}"))?.into(),
        };
        self.port = Some(Arc::clone(&port));
        let action = format!("start its load balancer from {}", self.program.display());
        let program = self.program.clone();
        let setup = self.setup.clone();
        CONTROL.blocking(move || control::start(&program, &setup, &port)).await.flatten().doing(&action)?;
        self.find().await?.ok_or("it ended at once").doing(&action)
    }

    async fn find(&self) -> Result<Option<(StdStream, ProcessId)>> {
        let socket = self.setup.socket.clone();
        CONTROL.blocking(move || control::find(socket.as_path())).await.flatten().doing("reach its load balancer")
    }

    async fn end(&self, process: Option<ProcessId>) -> Result<()> {
        let socket = self.setup.socket.clone();
        match CONTROL.blocking(move || control::end(socket.as_path(), process)).await.flatten() {
            // With KILL pending it will never serve again, so nothing need wait for it.
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                tracing::warn!(service = self.setup.service, %error, "leaving a load balancer to the kernel");
                Ok(())
            }
            ended => ended.doing("end its load balancer"),
        }
    }

    /// Gives the balancer its routes, one answered order at a time, for as long as that works.
    async fn talk(
        &mut self,
        connection: StdStream,
        process: ProcessId,
        mut routes: watch::Receiver<Option<Routes>>,
        tell: &dyn Fn(BalancerNews),
    ) -> Result<Infallible, Loss> {
        let mut connection = UnixStream::from_std(connection)?;
        let receive = || sockets::receive_descriptor(connection.as_fd());
        let greeting = async { Ok(connection.async_io(Interest::READABLE, receive).await?) };
        let (_, port) = answer(greeting, process, tell).await?;
        self.port = self.port.take().or(port.map(|port| TcpListener::from(port).into()));
        tell(BalancerNews::Running(process.pid));
        let (reports, mut orders) = connection.split();
        let mut reports = frames(reports);
        let mut hear = async || {
            let traffic: Traffic = next(&mut reports).await.ok_or(Loss::HungUp)?;
            tell(BalancerNews::Traffic(traffic.clone()));
            Ok::<_, Loss>(traffic)
        };
        loop {
            // The caller is about to end it.
            let Some(order) = routes.borrow_and_update().clone() else { return std::future::pending().await };
            let confirmed = async {
                orders.write_all(&protocol::frame(&order)?).await?;
                while !hear().await?.confirms(order.serial) {}
                Ok(())
            };
            answer(confirmed, process, tell).await?;
            let ask_at = Instant::now() + ASK_EVERY;
            loop {
                tokio::select! {
                    heard = hear() => drop(heard?),
                    Ok(()) = routes.changed() => break,
                    () = sleep_until(ask_at) => break,
                }
            }
            if matches!(self.setup.socket.as_path().try_exists(), Ok(false)) {
                return Err(Loss::CutOff);
            }
        }
    }
}

/// Waits for what a balancer owes, and keeps the status true if that is late.
async fn answer<T>(
    owed: impl Future<Output = Result<T, Loss>>,
    process: ProcessId,
    tell: &dyn Fn(BalancerNews),
) -> Result<T, Loss> {
    let mut owed = pin!(owed);
    if let Ok(answer) = ANSWER.on(&mut owed).await {
        return answer;
    }
    tell(BalancerNews::Problem(Loss::Silent.to_string()));
    let answer = LATE_ANSWER.on(owed).await.map_err(|_| Loss::Silent)??;
    tell(BalancerNews::Running(process.pid));
    Ok(answer)
}
