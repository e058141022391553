//! So many of something for each user, so that none can take all that the agent has.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::model::error::{Error, Result};

/// A user may have this part of what the whole agent may.
const PART: usize = 8;

#[derive(Debug)]
pub struct Allowance {
    each: usize,
    by_user: Mutex<HashMap<u32, Arc<Semaphore>>>,
}

impl Allowance {
    pub fn part_of(whole: usize) -> Self {
        Self { each: whole.div_ceil(PART), by_user: Mutex::default() }
    }

    pub fn of(&self, uid: u32) -> Arc<Semaphore> {
        let mut by_user = self.by_user.lock().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(by_user.entry(uid).or_insert_with(|| Semaphore::new(self.each).into()))
    }

    /// One of the user's `things`, until the result is dropped. Without a user there is no bound.
    pub fn take(&self, uid: Option<u32>, things: &str) -> Result<Option<OwnedSemaphorePermit>> {
        let full = |_| Error::Overloaded {
            problem: format!("you have {} {things}, the most for one user; end some first", self.each),
        };
        uid.map(|uid| self.of(uid).try_acquire_owned().map_err(full)).transpose()
    }
}
