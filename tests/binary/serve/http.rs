//! An HTTP client that hides nothing, and a load made of it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub struct Connection(BufReader<TcpStream>);

#[derive(Debug, Default)]
pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Connection {
    pub fn to(address: &str) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).and_then(|()| socket.set_nodelay(true)).unwrap();
        Self(BufReader::new(socket))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).map(|_| line).unwrap()
    }

    /// Sends a request, with a body if it is a POST.
    pub fn ask(&mut self, method: &str, path: &str) {
        let rest = if method == "POST" { "Content-Length: 2\r\n\r\n{}" } else { "\r\n" };
        self.send(format!("{method} {path} HTTP/1.1\r\nHost: test\r\n{rest}"));
    }

    /// The head, and the body if it has a length. The status is 0 if the connection was closed.
    pub fn answer(&mut self) -> Answer {
        let head: String = std::iter::repeat_with(|| self.line()).take_while(|line| line.len() > 2).collect();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
        let body = io::read_to_string(self.0.by_ref().take(length)).unwrap();
        Answer { status: head.split(' ').nth(1).map_or(0, |code| code.parse().unwrap()), head, body }
    }

    /// Reads a chunked body until this much of it has come.
    pub fn chunks(&mut self, wanted: usize) -> Vec<u8> {
        let mut all = Vec::new();
        while all.len() < wanted {
            let length = u64::from_str_radix(self.line().trim_end(), 16).unwrap();
            assert!(self.0.by_ref().take(length).read_to_end(&mut all).unwrap() > 0, "the body ended early");
            self.line();
        }
        all
    }
}

pub fn get(address: &str, path: &str) -> Answer {
    let mut connection = Connection::to(address);
    connection.ask("GET", path);
    connection.answer()
}

/// Keeps GETs and POSTs going while `work` runs. Returns each client's answers in order.
pub fn under_load(address: &str, work: impl FnOnce()) -> Vec<Vec<Answer>> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (stop, begun) = (AtomicBool::new(false), std::sync::Barrier::new(5));
    let client = |method| {
        let (mut connection, mut answers, mut is_last) = (Connection::to(address), Vec::new(), false);
        while !is_last {
            is_last = stop.load(Ordering::Relaxed);
            connection.ask(method, "/work");
            answers.push(connection.answer());
            if answers.len() == 1 {
                begun.wait();
            }
        }
        answers
    };
    std::thread::scope(|scope| {
        let stopping = Stop(&stop);
        let clients = ["GET", "POST", "GET", "POST"].map(|method| scope.spawn(move || client(method)));
        begun.wait();
        work();
        drop(stopping);
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    })
}
