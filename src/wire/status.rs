//! The one table from errors to gRPC statuses, and back.

use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

use crate::model::error::Error;
use crate::model::text::shorten;

/// Carries the error itself, as JSON, so that a Rust client gets the same value.
const DETAIL: &str = "headlet-error-bin";
/// Trailers are small, and a peer drops the whole answer if they are too large.
const LONGEST_DETAIL: usize = 4000;
const LONGEST_MESSAGE: usize = 1000;

pub fn code(error: &Error) -> Code {
    match error {
        Error::Invalid { .. } => Code::InvalidArgument,
        Error::UnknownJob { .. }
        | Error::UnknownService { .. }
        | Error::UnknownRequest { .. }
        | Error::UnknownHandler { .. } => Code::NotFound,
        Error::NeverFits { .. } | Error::WrongState { .. } | Error::MachineStopping => Code::FailedPrecondition,
        Error::PoolFull { .. } | Error::Overloaded { .. } => Code::ResourceExhausted,
        Error::Rejected { .. } | Error::Forbidden { .. } => Code::PermissionDenied,
        Error::Unauthenticated => Code::Unauthenticated,
        Error::Request { .. } => Code::Aborted,
        Error::Unavailable { .. } => Code::Unavailable,
        Error::AlreadyRunning { .. } | Error::NewerState { .. } | Error::NotInitialized | Error::System { .. } => {
            Code::Internal
        }
    }
}

#[doc(hidden)]
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let mut status = Self::new(code(&error), shorten(&error.to_string(), LONGEST_MESSAGE));
        if let Some(detail) = serde_json::to_vec(&error).ok().filter(|detail| detail.len() <= LONGEST_DETAIL) {
            status.metadata_mut().insert_bin(DETAIL, MetadataValue::from_bytes(&detail));
        }
        status
    }
}

#[doc(hidden)]
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let detail =
            status.metadata().get_bin(DETAIL).and_then(|detail| serde_json::from_slice(&detail.to_bytes().ok()?).ok());
        let is_transport = std::error::Error::source(&status).is_some();
        detail.unwrap_or_else(|| match status.code() {
            _ if is_transport => {
                Self::Unavailable { problem: format!("the connection to the agent was lost ({})", status.message()) }
            }
            Code::Unavailable | Code::Cancelled | Code::Unknown => {
                Self::Unavailable { problem: status.message().into() }
            }
            Code::Unimplemented => {
                Self::invalid("the running agent is older than this client; restart it with `headlet shutdown`")
            }
            _ => Self::invalid(status.message()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ids::JobId;
    use crate::model::lanes::Lane;
    use crate::model::request::RequestFailure;

    #[test]
    fn errors_survive_the_trip() {
        let errors = [
            (Error::UnknownJob { job: JobId(7).member(3) }, Code::NotFound),
            (Error::PoolFull { lane: Lane::Short }, Code::ResourceExhausted),
            (Error::Request { name: "é".into(), failure: RequestFailure::Killed(9) }, Code::Aborted),
            (Error::MachineStopping, Code::FailedPrecondition),
            (Error::stopped(), Code::Unavailable),
        ];
        for (error, code) in errors {
            let status = Status::from(error.clone());
            assert_eq!((status.code(), Error::from(status)), (code, error));
        }
    }
}
