//! The process that asks the GPUs' driver.
//!
//! A driver hangs in the kernel, where no signal reaches. A thread that is stuck there keeps its process from ending, and
//! with it the process's locks and pipes. So only this one is put at risk, and it holds nothing but its socket.

use std::io::{self, BufRead, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, raise};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

use super::{kfd, nvml};
use crate::model::gpu_choice::Driver;
use crate::process::patience::Patience;

pub const FLAG: &str = "--headlet-gpu-probe";
/// The running program, even after an upgrade has replaced its file.
pub const OWN_PROGRAM: &str = "/proc/self/exe";
/// One that is only asleep wakes within seconds.
pub const DRIVER: Patience = Patience::seconds(10, "the GPUs' driver");
/// A question is one of these bytes, and its answer is a line of JSON.
const CARDS: u8 = b'c';
const CARDS_AND_PROCESSES: u8 = b'p';

/// Asks once for the cards. `program` is one that calls `init`.
pub fn ask(program: &Path) -> Driver {
    let mut line = String::new();
    let asked = start(program).and_then(|mut socket| {
        socket.set_read_timeout(Some(DRIVER.limit))?;
        socket.write_all(&[CARDS])?;
        io::BufReader::new(socket).read_line(&mut line)
    });
    match asked {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => silence(),
        asked => understood(asked, &line),
    }
}

pub fn silence() -> Driver {
    Driver::Hangs(DRIVER.ran_out().to_string())
}

/// Keeps the driver awake between looks. Dropping it ends the process.
#[derive(Default)]
pub struct Probe(Option<tokio::io::BufReader<tokio::net::UnixStream>>);

impl Probe {
    /// Asks for the cards and their processes, and waits for as long as that takes.
    pub async fn look(&mut self, program: &Path) -> Driver {
        let mut line = String::new();
        let asked = async {
            let socket = match &mut self.0 {
                Some(socket) => socket,
                closed => {
                    let socket = start(program)?;
                    socket.set_nonblocking(true)?;
                    closed.insert(tokio::io::BufReader::new(tokio::net::UnixStream::from_std(socket)?))
                }
            };
            socket.write_all(&[CARDS_AND_PROCESSES]).await?;
            socket.read_line(&mut line).await
        };
        understood(asked.await, &line)
    }
}

fn understood(asked: io::Result<usize>, line: &str) -> Driver {
    let answer =
        asked.and_then(|_| serde_json::from_str(line).map_err(|_| io::Error::other("the process that asks it ended")));
    answer.unwrap_or_else(|error| Driver::Fails(format!("cannot ask the GPUs' driver: {error}")))
}

fn start(program: &Path) -> io::Result<UnixStream> {
    let (ours, its) = UnixStream::pair()?;
    let mut command = Command::new(program);
    // Not on its stdout, where a driver's library may print warnings.
    command.arg0("headlet").arg(FLAG).stdin(OwnedFd::from(its)).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = command.spawn()?;
    std::thread::Builder::new().name("headlet-probe".into()).spawn(move || child.wait())?;
    Ok(ours)
}

pub fn main() -> ! {
    let _ = serve();
    // An ordinary exit would run the library's own handlers, which can hang too.
    let _ = raise(Signal::SIGKILL);
    std::process::exit(1)
}

/// Returns when the other end closes, even if a question is still open.
fn serve() -> io::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (pass_on, questions) = std::sync::mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let mut library = None;
        for question in questions {
            let answer = serde_json::to_string(&either(&mut library, question == CARDS_AND_PROCESSES));
            let _ = socket.write_all((answer.unwrap_or_default() + "\n").as_bytes());
        }
    })?;
    for question in io::stdin().lock().bytes() {
        pass_on.send(question?).map_err(io::Error::other)?;
    }
    Ok(())
}

/// An agent hands out one vendor's cards, since both read `CUDA_VISIBLE_DEVICES`.
fn either(library: &mut Option<nvml_wrapper::Nvml>, with_processes: bool) -> Driver {
    let nvidias = nvml::ask(library, with_processes);
    if !nvidias.cards().is_empty() {
        return nvidias;
    }
    match kfd::ask(with_processes) {
        Driver::Absent => nvidias,
        amds => amds,
    }
}
