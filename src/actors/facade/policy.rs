//! The admin policy: sees each operation that creates or changes work, before it happens.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use actix::Recipient;

use crate::actors::requests::{NewRequest, RequestOrder};
use crate::model::error::{Doing, Error, Result};
use crate::model::lanes::Lane;
use crate::model::operation::{Operation, OperationName};
use crate::model::request::RequestFailure;
use crate::model::task::{Call, Work};
use crate::model::text::OsText;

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

#[derive(Clone)]
pub enum Reviewer {
    Embedded(Arc<dyn Policy>),
    Program(PathBuf),
}

impl Reviewer {
    /// Anything but a clear yes is a no.
    pub async fn review(
        &self,
        operation: Operation,
        limit: Duration,
        requests: &Recipient<RequestOrder>,
    ) -> Result<Operation> {
        let name = operation.name();
        let verdict = tokio::time::timeout(limit, self.ask(operation, limit, requests)).await;
        let message = match verdict {
            Ok(Ok(amended)) if amended.name() == name => return Ok(amended),
            Ok(Ok(_)) => "it answered with another operation".into(),
            Ok(Err(message)) => message,
            Err(_) => format!("it gave no answer within {}", crate::model::time::brief(limit)),
        };
        Err(Error::Rejected { operation: name, message })
    }

    async fn ask(
        &self,
        mut operation: Operation,
        limit: Duration,
        requests: &Recipient<RequestOrder>,
    ) -> Result<Operation, String> {
        let program = match self {
            Self::Embedded(policy) => {
                let policy = Arc::clone(policy);
                // A thread of its own: a shutdown would wait for one of the runtime's that hangs.
                let (verdict, review) = tokio::sync::oneshot::channel();
                let ask = move || verdict.send(policy.review(&mut operation).map(|()| operation)).is_ok();
                std::thread::Builder::new()
                    .name("headlet-policy".into())
                    .spawn(ask)
                    .map_err(|error| error.to_string())?;
                return review.await.unwrap_or_else(|_| Err("it panicked".into()));
            }
            Self::Program(program) => OsText::from(program),
        };
        let input = serde_json::to_string(&(program, &operation)).map_err(|error| error.to_string())?;
        let call = Work::Call(Call { handler: OperationName::PolicyReview.to_string(), input });
        let request =
            NewRequest::built_in(OperationName::PolicyReview, Lane::Short, call).about(operation.name()).within(limit);
        match request.run(requests).await {
            Ok(json) => serde_json::from_str::<Option<Operation>>(&json)
                .map(|amended| amended.unwrap_or(operation))
                .map_err(|error| format!("its answer is not an operation: {error}")),
            Err(Error::Request { failure: RequestFailure::Failed(message), .. }) => Err(message),
            Err(error) => Err(error.to_string()),
        }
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
