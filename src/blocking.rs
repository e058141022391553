//! Blocking work, for code that must not block.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use crate::model::error::{Error, Result};

/// Starts blocking work on a thread of its own. The future only observes it.
///
/// If the user has run out of processes, the work is done here and now: late is better than never,
/// and tokio's own pool would panic.
pub fn unblock<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
    work: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    let (done, result) = oneshot::channel();
    let job = Arc::new(Mutex::new(Some(move || drop(done.send(catch_unwind(AssertUnwindSafe(work)))))));
    let run = move || job.lock().ok().and_then(|mut job| job.take()).into_iter().for_each(|job| job());
    if std::thread::Builder::new().name("headlet-blocking".into()).spawn(run.clone()).is_err() {
        run();
    }
    async { Ok(result.await.map_err(|_| Error::stopped())?.unwrap_or_else(|panic| resume_unwind(panic))) }
}
