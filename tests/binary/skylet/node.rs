//! A head node without Python. Drivers are bash, and the test writes the states that a driver would.

use std::path::PathBuf;

use headlet::internal::skypilot::autostop::autostop_service_client::AutostopServiceClient;
use headlet::internal::skypilot::jobs::jobs_service_client::JobsServiceClient;
use headlet::internal::skypilot::jobs::*;
use headlet::internal::skypilot::managed::managed_jobs_service_client::ManagedJobsServiceClient;
use headlet::internal::{Connection, origin};

use crate::harness::*;

pub const MARK: &str = "Waiting for task resources on 1 node.";

/// Runs a driver with bash, and records any other use.
const PYTHON: &str = r#"[ "$1" = -u ] && cd ~/../work && exec bash "$2"
case "$*" in *find_spec*) exit 1;; *_stop_cluster*) echo "stop $SKYPILOT_HOOK_EVENT";; *) echo "$1";; esac >> ~/../work/calls"#;

pub struct Node {
    pub sandbox: Sandbox,
    runtime: tokio::runtime::Runtime,
}

impl std::ops::Deref for Node {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Node {
    pub fn prepared(sandbox: Sandbox) -> Self {
        let python = sandbox.write_program("python", PYTHON);
        sandbox.shell(&format!("mkdir ~/.sky && echo {} > ~/.sky/python_path", python.display())).ok();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self { sandbox, runtime }
    }

    pub fn taken_over(sandbox: Sandbox) -> Self {
        let node = Self::prepared(sandbox);
        node.take_over();
        node
    }

    pub fn take_over(&self) {
        self.headlet(&["skylet", "--detach", "--port", "0", "--grace", "300ms"]).ok();
    }

    pub fn sky(&self, name: &str) -> PathBuf {
        self.home().join(".sky").join(name)
    }

    pub fn port(&self) -> u16 {
        std::fs::read_to_string(self.sky("skylet_port")).unwrap().parse().unwrap()
    }

    fn connect(&self) -> Connection {
        let connect = async {
            Connection::through(tokio::net::TcpStream::connect(("127.0.0.1", self.port())).await.unwrap()).await
        };
        self.runtime.block_on(connect).unwrap()
    }

    pub fn jobs_service(&self) -> JobsServiceClient<Connection> {
        JobsServiceClient::with_origin(self.connect(), origin())
    }

    pub fn autostop_service(&self) -> AutostopServiceClient<Connection> {
        AutostopServiceClient::with_origin(self.connect(), origin())
    }

    pub fn managed_service(&self) -> ManagedJobsServiceClient<Connection> {
        ManagedJobsServiceClient::with_origin(self.connect(), origin())
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(async { tokio::time::timeout(std::time::Duration::from_secs(60), work).await }).unwrap()
    }

    #[track_caller]
    pub fn call<T>(&self, call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>) -> T {
        self.block_on(call).unwrap().into_inner()
    }

    pub fn add(&self) -> i64 {
        self.call(self.jobs_service().add_job(AddJobRequest { job_name: Some("j".into()), ..Default::default() }))
            .job_id
    }

    pub fn queue(&self, job_id: i64, driver: &str) {
        let (script_path, remote_log_dir) =
            (format!("~/.sky/sky_app/sky_job_{job_id}"), format!("~/sky_logs/{job_id}-j"));
        let request =
            QueueJobRequest { job_id, codegen: Some(driver.into()), script_path, remote_log_dir, managed_job: None };
        self.call(self.jobs_service().queue_job(request));
    }

    pub fn launch(&self, driver: &str) -> i64 {
        let id = self.add();
        self.queue(id, driver);
        id
    }

    pub fn cancel(&self, id: i64) -> Vec<i64> {
        let request = CancelJobsRequest { job_ids: vec![id], ..Default::default() };
        self.call(self.jobs_service().cancel_jobs(request)).cancelled_job_ids
    }

    pub fn tail(&self, request: TailLogsRequest) -> tonic::Streaming<TailLogsResponse> {
        self.call(self.jobs_service().tail_logs(request))
    }

    /// The rest of a stream's text, and its exit code.
    pub fn drain(&self, mut stream: tonic::Streaming<TailLogsResponse>) -> (String, i32) {
        let mut all = (String::new(), -1);
        while let Some(message) = self.block_on(stream.message()).unwrap() {
            all = (all.0 + &message.log_line, message.exit_code);
        }
        all
    }

    pub fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.sky("jobs.db")).unwrap()
    }

    pub fn write_status(&self, id: i64, status: &str) {
        self.database().execute("UPDATE jobs SET status = ? WHERE job_id = ?", rusqlite::params![status, id]).unwrap();
    }

    pub fn row_status(&self, id: i64) -> String {
        self.database().query_row("SELECT status FROM jobs WHERE job_id = ?", [id], |row| row.get(0)).unwrap()
    }

    #[track_caller]
    pub fn await_status(&self, id: i64, status: &str) {
        eventually(format_args!("job {id} to be {status}"), || self.row_status(id) == status);
    }

    /// The id of the latest native job that stands for this one.
    #[track_caller]
    pub fn native(&self, id: i64) -> String {
        let keeps = |job: &&Value| job["labels"]["skypilot.job_id"].as_str() == Some(&id.to_string());
        awaited("a native job", || list(&self.jobs()).iter().rfind(keeps).map(|job| job["id"].to_string()))
    }

    /// Does what Python does for a job that it launches itself, given the driver's shell.
    pub fn record_foreign(&self, id: i64, shell: Process) {
        let insert = "INSERT INTO jobs (job_id, job_name, submitted_at, status, pid, log_dir)
                      VALUES (?, 'foreign', unixepoch(), 'RUNNING', ?, '~/sky_logs/foreign')";
        self.database().execute(insert, rusqlite::params![id, shell.pid]).unwrap();
    }
}

/// Bash that starts job `id`'s driver as Python does. The driver is `NAME.pid`, and ends on `NAME`.
pub fn foreign_driver(id: i64, name: &str) -> String {
    let body = format!(r#"echo $$ > {name}.pid; fixture await {name}; exit"#);
    // The mark is put together, so that only the driver's own command line has it.
    format!(r#"mark=SKYPILOT_JOB; (setsid bash -c "echo \"${{mark}}_ID <{id}>\" && "'{body}' >/dev/null &)"#)
}
