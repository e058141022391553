//! The actors. They share no state but the [`view`], and talk only through typed messages.
//!
//! actix drops a message whose `send` future is dropped. So whatever changes something goes by
//! `do_send`, with its [`Reply`] inside: a caller that hangs up cancels nothing.

pub mod allowance;
pub mod callbacks;
pub mod facade;
pub mod metrics;
pub mod pool;
pub mod reaper;
pub mod requests;
pub mod store;
pub mod supervisor;
pub mod ticker;
pub mod view;
pub mod watched;

use actix::dev::ToEnvelope;
use actix::{Actor, Addr, Handler, Message, Recipient};
use tokio::sync::{mpsc, oneshot};

use crate::model::error::{Error, Result};

pub type Reply<T> = oneshot::Sender<Result<T>>;

/// Anything that takes messages of type `M`.
pub trait Mailbox<M> {
    fn post(&self, message: M);
}

impl<M: Message<Result = ()> + Send> Mailbox<M> for Recipient<M> {
    fn post(&self, message: M) {
        self.do_send(message);
    }
}

impl<A: Actor + Handler<M>, M: Message<Result = ()> + Send> Mailbox<M> for Addr<A>
where
    A::Context: ToEnvelope<A, M>,
{
    fn post(&self, message: M) {
        self.do_send(message);
    }
}

impl<M> Mailbox<M> for mpsc::UnboundedSender<M> {
    fn post(&self, message: M) {
        let _ = self.send(message);
    }
}

/// Sends the message at once. The future only observes the answer, on any executor.
pub fn ask<M, T, B: Mailbox<M>, F: FnOnce(Reply<T>) -> M>(
    mailbox: &B,
    message: F,
) -> impl Future<Output = Result<T>> + use<M, T, B, F> {
    let (reply, answer) = oneshot::channel();
    mailbox.post(message(reply));
    async move { answer.await.unwrap_or_else(|_| Err(Error::stopped())) }
}

/// Asks an actor for a snapshot of its state, for `info` and for tests.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Inspect<T: 'static>(pub Reply<T>);
