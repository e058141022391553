//! One user's waiting jobs, in a line for each shape.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{QueuePosition, Shape, Size};
use crate::model::ledger::Ledger;

#[derive(Debug, Default)]
pub struct Lines {
    lines: HashMap<Shape, BTreeSet<QueuePosition>>,
    /// Of the lines that fit beside the endless jobs. No room is kept for the others.
    fronts: BTreeMap<QueuePosition, Shape>,
    fronts_by_size: BTreeSet<(Size, QueuePosition)>,
}

impl Lines {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn shapes(&self) -> impl Iterator<Item = &Shape> {
        self.lines.keys()
    }

    pub fn change(
        &mut self,
        shape: &Shape,
        endless: &Ledger,
        change: impl FnOnce(&mut BTreeSet<QueuePosition>) -> bool,
    ) {
        let line = self.lines.entry(shape.clone()).or_default();
        if let Some(&front) = line.first() {
            self.fronts.remove(&front);
            self.fronts_by_size.remove(&(shape.size(), front));
        }
        change(line);
        match line.first() {
            None => _ = self.lines.remove(shape),
            Some(&front) if endless.offer(&shape.wants, |_| true).is_some() => {
                self.fronts.insert(front, shape.clone());
                self.fronts_by_size.insert((shape.size(), front));
            }
            Some(_) => {}
        }
    }

    /// What the endless jobs hold has changed.
    pub fn reconsider(&mut self, endless: &Ledger) {
        for shape in Vec::from_iter(self.lines.keys().cloned()) {
            self.change(&shape, endless, |_| false);
        }
    }

    /// The fronts of the first `most` lines, and then of as many of the smallest.
    pub fn fronts(&self, most: usize) -> impl Iterator<Item = (QueuePosition, &Shape)> {
        let small = std::iter::once_with(move || self.smallest_of_the_rest(most)).flatten();
        self.fronts.iter().take(most).chain(small).map(|(&position, shape)| (position, shape))
    }

    /// Beyond the first lines: for each number of GPUs and CPUs, the line that wants the least memory. In queue order.
    fn smallest_of_the_rest(&self, most: usize) -> BTreeMap<&QueuePosition, &Shape> {
        let Some(first_of_the_rest) = self.fronts.keys().nth(most) else { return BTreeMap::new() };
        let with_more_cpus = |&&((gpus, cpus, _), _): &&(Size, QueuePosition)| {
            self.fronts_by_size.range(((gpus, cpus + 1, 0), QueuePosition::FIRST)..).next()
        };
        let smallest = std::iter::successors(self.fronts_by_size.first(), with_more_cpus).take(most);
        let later = smallest.filter(|(_, position)| position >= first_of_the_rest);
        later.filter_map(|(_, position)| self.fronts.get_key_value(position)).collect()
    }
}
