//! An agent in a temporary directory, which leaves nothing running.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;

use headlet::{Agent, AgentBuilder, JobId, JobSpec, LogQuery, block_on};
use tempfile::TempDir;

pub async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), future).await.expect("it did not happen in time")
}

pub struct Embedded {
    pub agent: Agent,
    directory: TempDir,
}

pub fn builder(home: &Path) -> AgentBuilder {
    Agent::builder().home(home).worker_program(env!("CARGO_BIN_EXE_headlet")).cpus(4).gpus([""; 0])
}

impl Embedded {
    pub fn start() -> Self {
        Self::with(|builder| builder)
    }

    pub fn with(adjust: impl FnOnce(AgentBuilder) -> AgentBuilder) -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { agent: adjust(builder(&directory.path().join("state"))).start().unwrap(), directory }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn home(&self) -> PathBuf {
        self.path("state")
    }

    pub async fn output_of(&self, spec: JobSpec) -> Vec<u8> {
        let id = self.submit(spec).await.unwrap().id;
        self.log(id, LogQuery::following()).collect_bytes().await.unwrap()
    }

    /// Starts a job that prints `before`, and `after` once it is let go.
    pub async fn hold_job(&self) -> JobId {
        let script = r#"echo before; until [ -e "$GO" ] || ((SECONDS > 60)); do sleep 0.02; done; echo after"#;
        let id = self.submit(JobSpec::shell(script).env("GO", self.path("go"))).await.unwrap().id;
        in_time(self.log(id, LogQuery::following()).next()).await.unwrap().unwrap();
        id
    }

    pub fn let_go(&self) {
        std::fs::write(self.path("go"), "").unwrap();
    }
}

impl Deref for Embedded {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        &self.agent
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        // Off the test's runtime, whose budget for polling would run out under a second executor.
        let agent = self.agent.clone();
        let end = async move {
            for service in agent.services().await.unwrap_or_default() {
                let _ = agent.take_down(&service.name, true).await;
            }
            (agent.cancel_all(Some(Duration::ZERO)).await, agent.shutdown().await)
        };
        let _ = std::thread::spawn(|| block_on(end)).join();
    }
}
