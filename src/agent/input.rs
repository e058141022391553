//! A caller's hold on a job: what it reads, and that it ends with the caller.

use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use super::Agent;
use crate::actors::supervisor::Until;
use crate::model::error::{Doing, Error, Result, at_most};
use crate::model::ids::{JobId, TaskId};
use crate::model::input::{Delivery, Input, Screen};
use crate::model::job::Job;
use crate::model::limits;
use crate::model::operation::Channel;
use crate::process::protocol;
use crate::store::home;
use crate::ties::{self, TieOrder};

const LONGEST_PAUSE: Duration = Duration::from_millis(250);

struct Holder<'a>(&'a Agent, JobId);

impl Drop for Holder<'_> {
    fn drop(&mut self) {
        let Self(agent, job) = *self;
        // A network can fail under a caller that lives.
        let patience = if agent.origin.channel == Channel::Port { ties::PATIENCE } else { Duration::ZERO };
        if !agent.is_stopping() {
            agent.parts.ties.do_send(TieOrder::LetGo(job, patience));
        }
    }
}

impl Agent {
    /// Holds on to a [tied](crate::JobSpec::tied) job until it is final. Dropping the last such future cancels the job.
    pub async fn tie(&self, id: JobId) -> Result<Job> {
        let job = self.record(id.into()).await?;
        self.check_reader(&job)?;
        if !job.tied {
            return Err(Error::WrongState { job: id.into(), problem: "was not submitted with --tied".into() });
        }
        self.parts.ties.do_send(TieOrder::Hold(id));
        let _holder = Holder(self, id);
        self.wait(id).await
    }

    /// Returns once the job has started, and its [stdin](crate::JobSpec::stdin) has taken all of this.
    pub async fn send_input(&self, id: JobId, input: Input) -> Result<()> {
        at_most("the size of one piece of input", input.data.as_bytes().len(), limits::INPUT_BYTES)?;
        self.ask_worker(id, input, false).await.map(drop)
    }

    /// What the job's [terminal](crate::Stdin::Terminal) shows, once the job has started.
    pub async fn screen(&self, id: JobId) -> Result<Screen> {
        let answer = self.ask_worker(id, Input::default(), true).await?;
        let problem = "has no screen to show; `headlet logs` shows its output".into();
        protocol::receive(&answer[..]).map_err(|_| Error::WrongState { job: id.into(), problem })
    }

    async fn ask_worker(&self, id: JobId, input: Input, wants_screen: bool) -> Result<Vec<u8>> {
        let job = self.record(id.into()).await?;
        self.check_typist(&job)?;
        if job.stdin.is_none() {
            let problem = "reads no input; `headlet logs --follow` shows its output, and --tty gives a job a terminal";
            return Err(Error::WrongState { job: id.into(), problem: problem.into() });
        }
        let agent = self.clone();
        let sending =
            self.parts.lifecycle.api_runtime.spawn(async move { agent.deliver(id, input, wants_screen).await });
        AbortOnDropHandle::new(sending).await.map_err(|_| Error::stopped())?
    }

    async fn deliver(&self, id: JobId, input: Input, wants_screen: bool) -> Result<Vec<u8>> {
        let mut pause = Duration::from_millis(1);
        loop {
            if self.watch(id.into(), Until::Started).await?.state.is_final() {
                return Err(Error::WrongState { job: id.into(), problem: "is over".into() });
            }
            if let Some((attempt, worker)) = self.parts.view.worker_of(id.into()) {
                let delivery = Delivery { task: TaskId::Job(attempt), input: input.clone(), wants_screen };
                let frame = protocol::frame(&delivery).doing("encode input")?;
                if let Ok(answer) = hand_over(&self.parts.home.input_socket(worker), &frame, wants_screen).await {
                    return Ok(answer);
                }
            }
            // The worker has yet to listen or to make room, or the job has just ended.
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

/// Returns what follows the first byte of the worker's answer.
async fn hand_over(path: &Path, frame: &[u8], reads_on: bool) -> io::Result<Vec<u8>> {
    let mut socket = tokio::net::UnixStream::from_std(home::connect_at_once(path)?)?;
    socket.write_all(frame).await?;
    socket.read_u8().await?;
    let mut rest = Vec::new();
    if reads_on {
        socket.take(protocol::LARGEST_FRAME as u64).read_to_end(&mut rest).await?;
    }
    Ok(rest)
}
