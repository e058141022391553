//! Passing on interim answers, such as 103 Early Hints. hyper's server cannot send them, so they go in beneath it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};

use http::{HeaderMap, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::{headers, lock};

/// They are only hints, so beyond this they are dropped for a client that does not read.
const MOST_BYTES_UNSENT: usize = 64 << 10;

/// One client's interim answers that have yet to be sent.
#[derive(Default)]
pub struct Interim(Mutex<Unsent>);

#[derive(Default)]
struct Unsent {
    bytes: Vec<u8>,
    /// The task of the client's connection.
    task: Option<Waker>,
}

impl Interim {
    pub fn pass_on(&self, status: StatusCode, fields: &HeaderMap) {
        let mut unsent = lock(&self.0);
        // The balancer answers `Expect` itself, and a switch of protocols is the last answer.
        if matches!(status.as_u16(), 100 | 101) || unsent.bytes.len() > MOST_BYTES_UNSENT {
            return;
        }
        let mut fields = fields.clone();
        headers::strip(&mut fields);
        fields.remove(http::header::CONTENT_LENGTH);
        let reason = status.canonical_reason().unwrap_or_default();
        unsent.bytes.extend(format!("HTTP/1.1 {} {reason}\r\n", status.as_str()).bytes());
        for (name, value) in &fields {
            unsent.bytes.extend([name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"].concat());
        }
        unsent.bytes.extend(b"\r\n");
        if let Some(task) = &unsent.task {
            task.wake_by_ref();
        }
    }

    /// The last answer must wait for this, in the connection's own task.
    pub async fn sent(&self) {
        std::future::poll_fn(|_| if lock(&self.0).bytes.is_empty() { Poll::Ready(()) } else { Poll::Pending }).await
    }
}

/// A client's socket. hyper flushes it whenever it has nothing left to write, so that is between two messages.
pub struct ClientSocket {
    stream: TcpStream,
    interim: Arc<Interim>,
    is_within_interim: bool,
}

impl ClientSocket {
    pub fn new(stream: TcpStream, interim: Arc<Interim>) -> Self {
        Self { stream, interim, is_within_interim: false }
    }

    fn send_interim(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut unsent = lock(&self.interim.0);
        unsent.task.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
        while !unsent.bytes.is_empty() {
            let written = ready!(Pin::new(&mut self.stream).poll_write(cx, &unsent.bytes))?;
            unsent.bytes.drain(..written);
            self.is_within_interim = !unsent.bytes.is_empty();
            // For `Interim::sent`.
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.is_within_interim {
            ready!(self.send_interim(cx))?;
        }
        Pin::new(&mut self.stream).poll_write_vectored(cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send_interim(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
