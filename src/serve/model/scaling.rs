//! How many replicas demand calls for, or a user does.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::time::Duration;

use super::{Scaling, Service, ServiceSpec, Version, World};
use crate::model::error::{Result, require};
use crate::model::time::Now;

/// The request rate is averaged over the shorter of the two delays, kept between these.
const WINDOW: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
const SAMPLES_PER_WINDOW: u32 = 8;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Autoscaler {
    /// Times, each with the count of requests until then.
    samples: VecDeque<(Duration, u64)>,
    /// Since when more replicas have been called for without a break, or fewer.
    leaning: Option<(Ordering, Duration)>,
    due: Option<Duration>,
    /// The count of requests, if none has come for a whole window. No samples are taken until one does.
    quiet_at: Option<u64>,
}

impl Autoscaler {
    pub fn due(&self) -> Option<Duration> {
        self.due
    }

    fn rate(&mut self, count: u64, window: Duration, now: Duration) -> f64 {
        if let Some(before) = self.quiet_at.take() {
            self.samples = [(now, before)].into();
        }
        while self.samples.get(1).is_some_and(|(at, _)| *at + window <= now) {
            self.samples.pop_front();
        }
        self.samples.push_back((now, count));
        let (since, before) = self.samples.front().copied().unwrap_or_default();
        count.saturating_sub(before) as f64 / (now - since).max(window).as_secs_f64()
    }

    /// Whether a change in this direction has been called for long enough.
    fn has_waited(&mut self, direction: Ordering, scaling: &Scaling, now: Duration) -> bool {
        let since = self.leaning.filter(|(earlier, _)| *earlier == direction).map_or(now, |(_, since)| since);
        self.leaning = (now - since < scaling.delay(direction)).then_some((direction, since));
        self.leaning.is_none()
    }
}

impl Version {
    /// With exactly this many replicas, or with the size that it came with.
    pub fn scaled(&self, replicas: Option<u32>) -> Self {
        let own = self.own_scaling.as_ref().unwrap_or(&self.spec.scaling);
        let scaling = replicas.map_or(own.clone(), |count| Scaling { min: count, max: count, spare: 0, ..own.clone() });
        let spec = ServiceSpec { scaling, ..ServiceSpec::clone(&self.spec) }.into();
        Self { spec, snapshot: self.snapshot.clone(), own_scaling: replicas.map(|_| own.clone()) }
    }

    pub fn scaled_to(&self) -> Option<u32> {
        self.own_scaling.as_ref().map(|_| self.spec.scaling.min)
    }
}

impl Service {
    /// Changes the size and nothing else. `checked` is the version that was found to fit at that size.
    pub fn scale(&mut self, checked: &Version, replicas: Option<u32>) -> Result<()> {
        let name = &self.name;
        require(!self.is_closing, || format!("{name} is being taken down, so it cannot be scaled"))?;
        require(!self.given_up, || {
            format!("{name} has failed, and starts nothing until it is updated; update it first")
        })?;
        let scaled = self.wanted.scaled(replicas);
        require(scaled == checked.scaled(replicas), || format!("{name} has just been updated; scale it again"))?;
        self.wanted = scaled;
        self.given_way = 0;
        if let Some((_, fallback)) = &mut self.fallback {
            // Only the wanted version was found to fit at this size, and one with a fixed port may not allow it.
            let needs = |version: &Version| {
                Vec::from_iter(version.spec.replica.tasks.iter().map(|task| task.resources.clone()))
            };
            let scaled = fallback.scaled(replicas);
            let fits = needs(fallback) == needs(&self.wanted) || scaled.spec.scaling.max <= fallback.spec.scaling.min;
            if fits && scaled.spec.validate().is_ok() {
                *fallback = scaled;
            }
        }
        Ok(())
    }

    pub fn scales(&self) -> bool {
        self.spec().scaling.min < self.spec().scaling.max && !self.given_up
    }

    /// If set, `advance` must be called once more requests than this have come.
    pub fn quiet_at(&self) -> Option<u64> {
        self.autoscaler.quiet_at.filter(|_| !self.is_closing)
    }

    pub(super) fn rescale(&mut self, world: &impl World, now: Now) {
        let scaling = self.spec().scaling.clone();
        let now = now.uptime;
        self.needed = self.needed.clamp(scaling.min, scaling.max);
        if !self.scales() {
            self.autoscaler = Autoscaler::default();
            return;
        }
        let target = scaling.target_per_replica.unwrap_or(1.0);
        let window = scaling.upscale_delay.min(scaling.downscale_delay).clamp(WINDOW.0, WINDOW.1);
        let is_sampling = !self.is_pool() && self.autoscaler.quiet_at.is_none();
        if is_sampling && self.autoscaler.due.is_some_and(|due| now < due) {
            return;
        }
        let demand = world.demand();
        let load = if self.is_pool() {
            let busy = self.replicas.iter().filter(|worker| worker.job.is_some_and(|job| world.is_busy(job))).count();
            match demand {
                0 => busy as f64,
                waiting => (busy as f64 + (waiting as f64 / target).floor()).max(self.needed.max(1).into()),
            }
        } else {
            // A request that waits is demand for as long as it does, however long ago it came.
            (self.autoscaler.rate(demand, window, now) / target).ceil().max(world.has_waiting_requests().into())
        };
        let called_for = (load as u32).clamp(scaling.min, scaling.max);
        // From none, any delay would only keep the first comer waiting.
        if self.autoscaler.has_waited(called_for.cmp(&self.needed), &scaling, now) || self.target() == 0 {
            self.needed = called_for;
        }
        self.autoscaler.quiet_at = (!self.is_pool() && load == 0.0).then_some(demand);
        self.autoscaler.due = match self.autoscaler.leaning {
            _ if !self.is_pool() && load > 0.0 => Some(now + window / SAMPLES_PER_WINDOW),
            Some((direction, since)) if called_for != self.needed => Some(since + scaling.delay(direction)),
            _ => None,
        };
    }
}

impl Scaling {
    fn delay(&self, direction: Ordering) -> Duration {
        if direction.is_gt() { self.upscale_delay } else { self.downscale_delay }
    }
}
