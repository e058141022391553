//! The ticker: owns the periodic events, and sleeps until the next is due.
//!
//! Each run has a thread of its own, so one that blocks or panics delays no other. An event is
//! armed again only when its run ends, so it never overlaps itself.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Inspect;
use crate::model::ticks::{EventStatus, next_due};
use crate::process::clock;
use crate::process::handlers::panic_message;

/// One run of an event. It may block.
pub type EventBody = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

pub struct Periodic {
    pub name: String,
    pub interval: Duration,
    /// Runs once, when the ticker starts.
    pub start: Option<EventBody>,
    pub run: EventBody,
}

pub struct Ticker {
    events: Vec<(Periodic, EventStatus)>,
    epoch: Instant,
}

impl Actor for Ticker {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        for event in 0..self.events.len() {
            match self.events[event].0.start.take() {
                Some(start) => self.run(event, start, Duration::ZERO, ctx),
                None => self.arm(event, Duration::ZERO, ctx),
            }
        }
    }
}

impl Ticker {
    pub fn new(events: Vec<Periodic>) -> Self {
        let with_status = |event: Periodic| {
            let status = EventStatus { name: event.name.clone(), interval: event.interval, ..EventStatus::default() };
            (event, status)
        };
        Self { events: events.into_iter().map(with_status).collect(), epoch: Instant::now() }
    }

    /// actix's own intervals would make up for every missed tick in a burst.
    fn arm(&mut self, event: usize, last_due: Duration, ctx: &mut Context<Self>) {
        let now = self.epoch.elapsed();
        let due = next_due(last_due, self.events[event].0.interval, now);
        ctx.run_later(due - now, move |ticker, ctx| {
            ticker.run(event, Arc::clone(&ticker.events[event].0.run), due, ctx)
        });
    }

    fn run(&mut self, event: usize, action: EventBody, due: Duration, ctx: &mut Context<Self>) {
        self.events[event].1.running = true;
        let (done, result) = oneshot::channel();
        let run = move || {
            let result = catch_unwind(AssertUnwindSafe(&*action));
            let _ = done.send(result.unwrap_or_else(|panic| Err(format!("it panicked: {}", panic_message(&*panic)))));
        };
        // If there is no thread to be had, `done` is dropped, and that is the run's failure.
        let _ = std::thread::Builder::new().name("headlet-event".into()).spawn(run);
        ctx.spawn(result.into_actor(self).map(move |result, ticker, ctx| {
            let status = &mut ticker.events[event].1;
            status.running = false;
            status.runs += 1;
            status.last_run_at = Some(clock::wall());
            status.last_error = result.unwrap_or_else(|_| Err("no thread could be started for it".into())).err();
            if let Some(error) = &status.last_error {
                tracing::warn!(event = status.name, error, "a periodic event failed");
            }
            ticker.arm(event, due, ctx);
        }));
    }
}

impl Handler<Inspect<Vec<EventStatus>>> for Ticker {
    type Result = ();

    fn handle(&mut self, Inspect(reply): Inspect<Vec<EventStatus>>, _: &mut Context<Self>) {
        let _ = reply.send(Ok(self.events.iter().map(|(_, status)| status.clone()).collect()));
    }
}
