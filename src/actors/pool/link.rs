//! The agent's end of a worker's socket.

use std::io;

use actix::{Message, Recipient};
use futures::StreamExt;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::actors::watched;
use crate::model::ids::WorkerId;
use crate::process::protocol::{self, FromWorker, ToWorker};

/// What the holder of a worker hears.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum WorkerEvent {
    Leased(Worker),
    /// No worker is coming, for this reason.
    LeaseFailed(String),
    Said(FromWorker),
    /// The connection has closed.
    Lost,
}

#[derive(Debug)]
pub enum LinkCommand {
    Send(ToWorker),
    Attach(Recipient<WorkerEvent>),
}

/// A connected worker. Dropping it closes the connection.
#[derive(Debug)]
pub struct Worker {
    pub id: WorkerId,
    pub link: mpsc::UnboundedSender<LinkCommand>,
    /// See [`FromWorker::Hello`].
    pub unrecorded: Option<String>,
}

impl Worker {
    /// Waits for the worker's greeting. What it says next is held until someone attaches.
    pub async fn greet(socket: std::os::unix::net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let mut frames = frames(UnixStream::from_std(socket)?);
        match next(&mut frames).await {
            Some(FromWorker::Hello { version, .. }) if version > protocol::VERSION => {
                Err(io::Error::other(format!("it speaks protocol {version}, which is newer than this agent's")))
            }
            Some(FromWorker::Hello { worker, unrecorded, .. }) => {
                let (link, commands) = mpsc::unbounded_channel();
                watched::spawn("worker link", pump(frames, commands));
                Ok(Self { id: worker, link, unrecorded })
            }
            Some(FromWorker::SetupFailed { problem }) => Err(io::Error::other(problem)),
            _ => Err(io::Error::other("it hung up")),
        }
    }

    /// From now on `holder` hears what the worker says, and that it is lost if it is.
    pub fn attach(&self, holder: Recipient<WorkerEvent>) {
        if self.link.send(LinkCommand::Attach(holder.clone())).is_err() {
            holder.do_send(WorkerEvent::Lost);
        }
    }

    pub fn send(&self, message: ToWorker) {
        let _ = self.link.send(LinkCommand::Send(message));
    }

    pub fn is_connected(&self) -> bool {
        !self.link.is_closed()
    }
}

pub type Frames<R> = FramedRead<R, LengthDelimitedCodec>;

pub fn frames<R: AsyncRead>(socket: R) -> Frames<R> {
    let codec = LengthDelimitedCodec::builder().max_frame_length(protocol::LARGEST_FRAME).new_codec();
    FramedRead::with_capacity(socket, codec, 512)
}

pub async fn next<T: DeserializeOwned>(frames: &mut Frames<impl AsyncRead + Unpin>) -> Option<T> {
    protocol::decode(&frames.next().await?.ok()?).inspect_err(|error| tracing::warn!(%error, "unreadable message")).ok()
}

async fn pump(mut frames: Frames<UnixStream>, mut commands: mpsc::UnboundedReceiver<LinkCommand>) {
    let mut holder: Option<Recipient<WorkerEvent>> = None;
    loop {
        tokio::select! {
            biased;
            command = commands.recv() => match command {
                None => return,
                Some(LinkCommand::Attach(next)) => holder = Some(next),
                // If the worker has gone, reading shows it, after whatever it said last.
                Some(LinkCommand::Send(message)) => if let Ok(frame) = protocol::frame(&message) {
                    let _ = frames.get_mut().write_all(&frame).await;
                    if matches!(message, ToWorker::Run(_) | ToWorker::RunLease(..)) {
                        crate::store::crash::point("after-launch");
                    }
                },
            },
            said = next(&mut frames), if holder.is_some() => match (said, &holder) {
                (Some(said), Some(holder)) => holder.do_send(WorkerEvent::Said(said)),
                _ => break,
            },
        }
    }
    // Commands come from this thread and are taken first, so no later holder is waiting.
    if let Some(holder) = holder {
        holder.do_send(WorkerEvent::Lost);
    }
}
