//! Starting actors and tasks so that a panic is never missed.
//!
//! actix would let the other actors carry on without the one that panicked. Here the whole agent
//! stops instead: jobs go on under their workers, and the next agent starts from the store.

use std::panic::AssertUnwindSafe;

use actix::{Actor, Addr, AsyncContext, Context, System};
use futures::FutureExt;

use crate::process::handlers::panic_message;

use crate::model::error::Error;

/// The exit code of a `System` that a panic stopped.
pub const PANICKED: i32 = 1;

pub fn start<A: Actor<Context = Context<A>>>(actor: A) -> Addr<A> {
    start_in(Context::new(), actor)
}

/// For an actor whose address was needed before it could be built.
pub fn start_in<A: Actor<Context = Context<A>>>(context: Context<A>, actor: A) -> Addr<A> {
    let address = context.address();
    spawn(std::any::type_name::<A>(), context.into_future(actor));
    address
}

pub fn spawn(name: &'static str, task: impl Future<Output = ()> + 'static) {
    actix_rt::spawn(async move {
        if let Err(panic) = AssertUnwindSafe(task).catch_unwind().await {
            tracing::error!(
                actor = name,
                panic = panic_message(&*panic),
                "an actor panicked, so the agent is stopping"
            );
            System::current().stop_with_code(PANICKED);
        }
    });
}

#[doc(hidden)]
impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        // A panic in blocking work is passed on, as if the work had been done in place.
        error.try_into_panic().map_or_else(|_| Self::stopped(), |panic| std::panic::resume_unwind(panic))
    }
}
