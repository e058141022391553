//! One HTTP/2 connection, without the buffering and reconnecting of tonic's channel: a command
//! makes a call or two and exits, and would only pay for them.

use std::os::unix::net::UnixStream;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::unix::OwnedWriteHalf;
use tonic::body::Body;

use crate::model::error::{Doing, Error, Result};

const MOST_GATHERED: usize = 256 * 1024;

#[derive(Clone)]
pub struct Connection {
    sender: SendRequest<Body>,
    bearer: Option<HeaderValue>,
    /// The agent's process, if this one can see it.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub agent: Option<i32>,
    /// Whether the agent is known, without asking it, to have only one user.
    pub is_personal: bool,
}

pub fn origin() -> Uri {
    Uri::from_static("http://localhost")
}

impl Connection {
    pub async fn over(socket: UnixStream, is_personal: bool) -> Result<Self> {
        let socket = socket
            .set_nonblocking(true)
            .and_then(|()| tokio::net::UnixStream::from_std(socket))
            .doing("use a socket")?;
        let agent = socket.peer_cred().ok().and_then(|peer| peer.pid()).filter(|&pid| pid > 0);
        let (answers, socket) = socket.into_split();
        let (requests, gathered) = tokio::io::duplex(MOST_GATHERED);
        tokio::spawn(send_together(gathered, socket));
        Ok(Self { agent, is_personal, ..Self::through(tokio::io::join(answers, requests)).await? })
    }

    pub async fn through(socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Self> {
        let handshake = Builder::new(TokioExecutor::new()).max_frame_size(1 << 20).handshake(TokioIo::new(socket));
        let (sender, connection) =
            handshake.await.map_err(|error| Error::Unavailable { problem: format!("the agent hung up: {error}") })?;
        tokio::spawn(connection);
        Ok(Self { sender, bearer: None, agent: None, is_personal: false })
    }

    /// Sends this as each call's authorization.
    pub fn showing(self, bearer: HeaderValue) -> Self {
        Self { bearer: Some(bearer), ..self }
    }

    /// Whether the agent may be another machine's.
    pub fn is_remote(&self) -> bool {
        self.bearer.is_some()
    }
}

/// HTTP/2 writes a first request in five parts, each of which would wake the agent.
async fn send_together(mut gathered: DuplexStream, mut socket: OwnedWriteHalf) -> std::io::Result<()> {
    let mut bytes = Vec::new();
    while gathered.read_buf(&mut bytes).await? > 0 {
        // The other tasks run until they have nothing more to write.
        tokio::task::yield_now().await;
        bytes.reserve(4096);
        gathered.read_buf(&mut bytes).now_or_never();
        socket.write_all(&bytes).await?;
        bytes.clear();
    }
    Ok(())
}

impl tonic::codegen::Service<Request<Body>> for Connection {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, Result<Self::Response, hyper::Error>>;

    /// A closed connection fails the call itself, with an error that says so.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), hyper::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        request.headers_mut().extend(self.bearer.clone().map(|bearer| (AUTHORIZATION, bearer)));
        self.sender.send_request(request).boxed()
    }
}
