//! Uploads that rclone called off, because the job deleted or renamed the file. The bucket may complete one all the same.

use std::io;
use std::time::{Duration, Instant};

use super::conflicts::Referee;
use super::courier::Flight;

/// How long one is looked for while the job runs, and how long its end waits for that.
const WATCHED_FOR: Duration = Duration::from_secs(600);
const AWAITED_FOR: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Strays(Vec<Stray>);

struct Stray {
    flight: Flight,
    since: Instant,
    /// Its age at the last look.
    looked: Option<Duration>,
}

impl Strays {
    pub fn watch(&mut self, flight: Flight) {
        self.0.push(Stray { flight, since: Instant::now(), looked: None });
    }

    /// For those that could be mistaken for a file that belongs there.
    pub fn forget(&mut self, is_like: impl Fn(&Flight) -> bool) {
        self.0.retain(|stray| !is_like(&stray.flight));
    }

    /// Those that may be in the bucket under a name that the job no longer has.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|stray| stray.is_unwanted()).map(|stray| stray.flight.name.as_str())
    }

    pub fn are_settled(&self) -> bool {
        self.names().next().is_none()
    }

    /// Looks for each, ever less often, and removes those that have arrived.
    pub fn sweep(&mut self, referee: &Referee, flights: &[Flight], is_finishing: bool) -> io::Result<()> {
        let longest = if is_finishing { AWAITED_FOR } else { WATCHED_FOR };
        let mut outcome = Ok(());
        self.0.retain_mut(|stray| {
            let age = stray.since.elapsed();
            if !stray.is_unwanted() {
                return age < WATCHED_FOR;
            }
            let is_due = age >= longest || stray.looked.is_none_or(|then| age >= then * 2 + SHORTEST_PAUSE);
            let is_related = |other: &Flight| other.id == stray.flight.id || other.name == stray.flight.name;
            if !is_due || outcome.is_err() || flights.iter().any(is_related) {
                return true;
            }
            stray.looked = Some(age);
            match stray.remove(referee) {
                Ok(has_arrived) => !has_arrived && age < longest,
                Err(error) => {
                    outcome = Err(error);
                    true
                }
            }
        });
        outcome
    }
}

impl Stray {
    fn is_unwanted(&self) -> bool {
        !self.flight.note.is_name_in_use()
    }

    /// Says whether it was there. It goes only if the file is deleted, or is safe elsewhere.
    fn remove(&self, Referee { control, target, .. }: &Referee) -> io::Result<bool> {
        let Flight { name, version, note, .. } = &self.flight;
        let is_at = |name: &str| io::Result::Ok(control.version(target, name, false)?.is_some_and(|it| it.is(version)));
        if !is_at(name)? {
            return Ok(false);
        }
        match (note.read(), note.name().filter(|new| new != name)) {
            (Some(noted), _) if noted.dirty => control.delete(target, name)?,
            (_, Some(new)) if is_at(&new)? => control.delete(target, name)?,
            // The upload ended just as the file was renamed, and rclone takes the new name for sent.
            (Some(noted), Some(new)) if !note.is_removed() && noted.base().is_some_and(|it| it.is(version)) => {
                control.rename(target, name, &new)?
            }
            _ => {}
        }
        Ok(true)
    }
}
