//! Recipients that hand their messages to the test.

use std::time::Duration;

use actix::{Actor, Context, Handler, Message, Recipient};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

pub const PATIENCE: Duration = Duration::from_secs(30);

pub async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it did not happen in time")
}

/// The actors share the test's thread, so after this they have done all that they can.
pub async fn settle() {
    for _ in 0..100 {
        tokio::task::yield_now().await;
    }
}

pub async fn is_unanswered(answer: &mut (impl Future + Unpin)) -> bool {
    settle().await;
    futures::FutureExt::now_or_never(answer).is_none()
}

pub struct Inbox<M>(UnboundedReceiver<M>);

impl<M> Inbox<M> {
    pub fn channel() -> (UnboundedSender<M>, Self) {
        let (sender, receiver) = unbounded_channel();
        (sender, Self(receiver))
    }

    pub async fn next(&mut self) -> M {
        in_time(self.0.recv()).await.expect("the sender has gone")
    }

    pub async fn is_quiet(&mut self) -> bool {
        settle().await;
        self.0.is_empty()
    }
}

struct Forwarder<M>(UnboundedSender<M>);

impl<M: 'static> Actor for Forwarder<M> {
    type Context = Context<Self>;
}

impl<M: Message<Result = ()> + 'static> Handler<M> for Forwarder<M> {
    type Result = ();

    fn handle(&mut self, message: M, _: &mut Context<Self>) {
        let _ = self.0.send(message);
    }
}

pub fn stand_in<M: Message<Result = ()> + Send + 'static>() -> (Recipient<M>, Inbox<M>) {
    let (sender, inbox) = Inbox::channel();
    (Forwarder(sender).start().recipient(), inbox)
}

pub fn nobody<M: Message<Result = ()> + Send + 'static>() -> Recipient<M> {
    stand_in().0
}
