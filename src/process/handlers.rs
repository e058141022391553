//! The named handlers that a worker can run.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::lanes::Lane;
use crate::model::limits;
use crate::model::task::{Call, HandlerReply};
use crate::model::text::shorten;

static IS_RETIRED: AtomicBool = AtomicBool::new(false);

/// For a handler that leaves a thread hanging: its process takes no other call.
pub fn retire_process() {
    IS_RETIRED.store(true, Ordering::Relaxed);
}

pub fn is_process_retired() -> bool {
    IS_RETIRED.load(Ordering::Relaxed)
}

type Function = Box<dyn Fn(&str) -> Result<String, String>>;

/// Functions that run in worker processes, by name. Give them to [`init_with`](crate::init_with).
///
/// What a handler prints goes to its request's log. Processes that it leaves running are killed.
#[derive(Default)]
pub struct Handlers {
    by_name: BTreeMap<String, (Lane, Function)>,
    initializers: Vec<(Lane, Box<dyn Fn()>)>,
}

impl Handlers {
    /// No handlers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a handler. Its input and output travel as JSON.
    pub fn handler<I, O, E>(mut self, name: &str, lane: Lane, handler: impl Fn(I) -> Result<O, E> + 'static) -> Self
    where
        I: DeserializeOwned,
        O: Serialize,
        E: Display,
    {
        let function = move |input: &str| {
            let input = serde_json::from_str(input).map_err(|error| format!("its input is not valid: {error}"))?;
            let output = handler(input).map_err(|error| error.to_string())?;
            serde_json::to_string(&output).map_err(|error| format!("its output cannot be encoded: {error}"))
        };
        self.by_name.insert(name.into(), (lane, Box::new(function)));
        self
    }

    /// Runs `initializer` once in each of the lane's workers, before its first handler.
    pub fn initializer(mut self, lane: Lane, initializer: impl Fn() + 'static) -> Self {
        self.initializers.push((lane, Box::new(initializer)));
        self
    }

    pub(crate) fn catalogue(&self) -> Vec<(String, Lane)> {
        self.by_name.iter().map(|(name, (lane, _))| (name.clone(), *lane)).collect()
    }

    pub(crate) fn call(&self, call: &Call, is_first: bool) -> HandlerReply {
        let Some((lane, function)) = self.by_name.get(&call.handler) else {
            return HandlerReply::Failed("the worker's program has no such handler".into());
        };
        let result = catch_unwind(AssertUnwindSafe(|| {
            let due = self.initializers.iter().filter(|(of, _)| is_first && of == lane);
            for (_, initializer) in due {
                initializer();
            }
            function(&call.input)
        }));
        match result {
            Ok(Ok(json)) if json.len() <= limits::PAYLOAD_BYTES => HandlerReply::Value(json),
            Ok(Ok(_)) => {
                HandlerReply::Failed(format!("its output is over {} bytes; pass it in a file", limits::PAYLOAD_BYTES))
            }
            Ok(Err(message)) => HandlerReply::Failed(shorten(&message, 4000).into()),
            Err(panic) => HandlerReply::Panicked(panic_message(&*panic)),
        }
    }
}

pub(crate) fn panic_message(panic: &(dyn std::any::Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    shorten(text.unwrap_or("no message"), 4000).into()
}

impl fmt::Debug for Handlers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.by_name.keys()).finish()
    }
}
