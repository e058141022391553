//! The admin policy: sees each operation, and decides on those that users ask for.

use std::collections::HashMap;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::Recipient;
use futures::future::OptionFuture;
use tokio::sync::{Mutex, Semaphore};

use crate::actors::allowance::Allowance;
use crate::actors::requests::{NewRequest, RequestOrder};
use crate::actors::watched;
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result};
use crate::model::lanes::Lane;
use crate::model::operation::{Operation, OperationName};
use crate::model::request::RequestFailure;
use crate::model::spec::JobSpec;
use crate::model::text::OsText;
use crate::model::user::User;
use crate::process::patience::Patience;

/// An admin policy for an embedding program.
pub trait Policy: Send + Sync + 'static {
    /// Amends the operation in place, or rejects it with a message for the user.
    ///
    /// It may block. If it panics or takes too long, the operation is refused.
    fn review(&self, operation: &mut Operation) -> Result<(), String>;
}

impl<F: Fn(&mut Operation) -> Result<(), String> + Send + Sync + 'static> Policy for F {
    fn review(&self, operation: &mut Operation) -> Result<(), String> {
        self(operation)
    }
}

/// How many of the agent's own operations may wait to be shown to a slow policy. More go unshown.
const WAITING_TO_BE_SHOWN: usize = 1024;

pub enum PolicySource {
    Embedded(Arc<dyn Policy>),
    Program(PathBuf),
}

/// What a policy's program reads.
#[derive(serde::Serialize)]
struct Question<'a> {
    #[serde(flatten)]
    operation: &'a Operation,
    #[serde(flatten)]
    user: Option<&'a User>,
}

/// Why the policy did not accept an operation.
enum Refusal {
    /// It ran to its end, and said something other than yes.
    Said(String),
    /// It could not be run, took too long or was interrupted.
    NoAnswer(String),
}

pub struct Reviewer {
    source: PolicySource,
    limit: Duration,
    requests: Recipient<RequestOrder>,
    /// The agent's own operations are shown one at a time, so that they cannot crowd out users'.
    showing: Mutex<()>,
    room_to_wait: Arc<Semaphore>,
    /// Reviews at once. One user's would otherwise fill the lane.
    users_room: Allowance,
}

impl Reviewer {
    pub fn new(source: PolicySource, limit: Duration, requests: Recipient<RequestOrder>) -> Self {
        Self {
            source,
            limit,
            requests,
            showing: Mutex::new(()),
            users_room: Allowance::part_of(32),
            room_to_wait: Semaphore::new(WAITING_TO_BE_SHOWN).into(),
        }
    }

    /// Returns the operation to carry out, which is always of the same kind.
    pub async fn review(&self, operation: Operation, user: Option<&User>) -> Result<Operation> {
        let users_room = user.map(|user| self.users_room.of(user.uid));
        let _place = OptionFuture::from(users_room.map(Semaphore::acquire_owned)).await;
        let name = operation.name();
        let decided = match operation {
            Operation::Launch { job } => self.decide_launch(job, user).await,
            _ => self.decide(operation, user).await,
        };
        decided.map_err(|(Refusal::Said(message) | Refusal::NoAnswer(message))| Error::Rejected {
            operation: name,
            message,
        })
    }

    /// Shows the policy an operation that it cannot refuse, without waiting for its answer.
    pub fn show(self: Rc<Self>, operation: Operation, user: Option<User>) {
        let name = operation.name();
        let Ok(place) = Arc::clone(&self.room_to_wait).try_acquire_owned() else {
            return tracing::warn!(operation = %name, "the policy is too far behind to be shown this");
        };
        watched::spawn("show the policy an operation", async move {
            let _held = (place, self.showing.lock().await);
            if let Err(Refusal::NoAnswer(why)) = self.decide(operation, user.as_ref()).await {
                tracing::warn!(operation = %name, why, "the policy may not have seen this");
            }
        });
    }

    /// Hides the secrets' values, the controller's options, the owner and the caller's process from the policy, then
    /// restores them.
    async fn decide_launch(&self, mut job: JobSpec, user: Option<&User>) -> Result<Operation, Refusal> {
        let controller = std::mem::take(&mut job.controller);
        let caller = job.caller.take();
        let tied_to = job.tied_to.take();
        let owner = job.owner.take();
        let secrets: Vec<_> = job.tasks.iter().map(|task| task.secrets.clone()).collect();
        let job = job.each_task(|task| task.secrets = task.secrets.blanked());
        let mut amended = self.decide(Operation::Launch { job }, user).await?;
        if let Operation::Launch { job } = &mut amended {
            job.controller = controller;
            job.caller = caller;
            job.tied_to = tied_to;
            job.owner = owner;
            let of_any_task: HashMap<_, _> = secrets.iter().flat_map(Environment::iter).collect();
            for (position, task) in job.tasks.iter_mut().enumerate() {
                // The policy may have added or moved tasks.
                let own = secrets.get(position).map(Environment::by_name).unwrap_or_default();
                let filled = task.secrets.iter().map(|(name, set)| match set.is_empty() {
                    true => (name, own.get(name).or(of_any_task.get(name)).copied().unwrap_or(set)),
                    false => (name, set),
                });
                task.secrets = filled.collect();
            }
            // A job must not get around the rule for a change that it carries.
            if let Some(carried) = Operation::carried_by(job) {
                self.decide(carried, user).await?.hand_to(job);
            }
        }
        Ok(amended)
    }

    /// Anything but a clear yes is a no.
    async fn decide(&self, operation: Operation, user: Option<&User>) -> Result<Operation, Refusal> {
        let name = operation.name();
        match self.patience().on(self.ask(operation, user)).await?? {
            amended if amended.name() != name => Err(Refusal::Said("it answered with another operation".into())),
            amended => Ok(amended),
        }
    }

    fn patience(&self) -> Patience {
        Patience { what: "it", limit: self.limit }
    }

    async fn ask(&self, mut operation: Operation, user: Option<&User>) -> Result<Operation, Refusal> {
        let program = match &self.source {
            PolicySource::Embedded(policy) => {
                let policy = Arc::clone(policy);
                let review = AssertUnwindSafe(move || policy.review(&mut operation).map(|()| operation));
                let verdict = self.patience().blocking(|| catch_unwind(review)).await?;
                return verdict.unwrap_or_else(|_| Err("it panicked".into())).map_err(Refusal::Said);
            }
            PolicySource::Program(program) => OsText::from(program),
        };
        let no_answer = |error: Error| Refusal::NoAnswer(error.to_string());
        let request = NewRequest::calling(
            OperationName::PolicyReview,
            Lane::Short,
            &(&program, Question { operation: &operation, user }),
        );
        let request = request.map_err(no_answer)?.about(operation.name()).within(self.limit);
        match request.run(&self.requests).await {
            Ok(json) => serde_json::from_str::<Option<Operation>>(&json)
                .map(|amended| amended.unwrap_or(operation))
                .map_err(|error| Refusal::Said(format!("its answer is not an operation: {error}"))),
            // A failed request carries only a message, and this one is `run_program`'s own.
            Err(Error::Request { failure: RequestFailure::Failed(message), .. }) => {
                let never_ran = message.starts_with(&format!("cannot run {program}"));
                Err(if never_ran { Refusal::NoAnswer(message) } else { Refusal::Said(message) })
            }
            Err(error) => Err(no_answer(error)),
        }
    }
}

impl From<std::io::Error> for Refusal {
    fn from(error: std::io::Error) -> Self {
        Self::NoAnswer(error.to_string())
    }
}

/// The handler that runs a policy program, in a worker. Gives what it printed, if anything.
pub fn run_program((program, operation): (OsText, serde_json::Value)) -> Result<Option<serde_json::Value>> {
    let action = format!("run {program}");
    let mut command = Command::new(program.as_os_str());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().doing(&action)?;
    let stdin = child.stdin.take();
    let output = std::thread::scope(|scope| {
        // A program may answer before it has read everything, or without reading at all.
        scope.spawn(move || stdin.map(|mut stdin| writeln!(stdin, "{operation}")));
        child.wait_with_output()
    });
    let output = output.doing(&action)?;
    match (output.status.success(), String::from_utf8_lossy(&output.stderr).trim()) {
        (true, _) if output.stdout.trim_ascii().is_empty() => Ok(None),
        (true, _) => serde_json::from_slice(&output.stdout)
            .map_err(|error| Error::invalid(format_args!("its answer is not JSON: {error}"))),
        (false, "") => Err(Error::invalid(format_args!("it gave no reason ({})", output.status))),
        (false, message) => Err(Error::invalid(message)),
    }
}
