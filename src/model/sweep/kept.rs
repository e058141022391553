//! A sweep as the agent keeps it: in small pieces, so that one element's values can be read alone.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Axis, Values};
use crate::model::array::ArraySpec;
use crate::model::ids::JobId;

/// It is part of the stored format.
const CHOICES_IN_A_PIECE: usize = 32;

/// An axis's position, and the number of one of its pieces.
pub type PieceId = (usize, usize);

/// A job's row and spec store only the outline. Its reruns have the same, and so share the pieces.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeptSweep {
    /// The job that first had it, which may have been pruned since.
    pub key: JobId,
    axes: Vec<Outline>,
    /// Those that have been read. A job in the table has all that its own members need.
    #[serde(skip)]
    pub pieces: BTreeMap<PieceId, Vec<String>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Outline {
    names: Vec<String>,
    choices: usize,
}

impl KeptSweep {
    /// Leaves each axis only its names.
    pub fn take_from(axes: &mut [Axis], key: JobId) -> Self {
        let mut kept = Self { key, axes: Vec::new(), pieces: BTreeMap::new() };
        for (position, axis) in axes.iter_mut().enumerate() {
            let choices = axis.choices().len();
            let mut values = std::mem::take(&mut axis.values).into_iter();
            for number in 0..choices.div_ceil(CHOICES_IN_A_PIECE) {
                let piece = values.by_ref().take(CHOICES_IN_A_PIECE * axis.names.len());
                kept.pieces.insert((position, number), piece.collect());
            }
            kept.axes.push(Outline { names: axis.names.clone(), choices });
        }
        kept
    }

    /// Undoes [`take_from`](Self::take_from), once no piece is lacking.
    pub fn put_back(&self, axes: &mut [Axis]) {
        for (position, axis) in axes.iter_mut().enumerate() {
            let pieces = self.pieces.range((position, 0)..=(position, usize::MAX));
            axis.values = pieces.flat_map(|(_, piece)| piece).cloned().collect();
        }
    }

    /// The pieces that have yet to be read for these elements, or for all.
    pub fn lacking(&self, elements: Option<&ArraySpec>) -> BTreeSet<PieceId> {
        let mut needed = BTreeSet::new();
        match elements {
            Some(some) => needed.extend(some.indexes().flat_map(|index| self.places_of(index)).map(|(piece, _)| piece)),
            None => needed.extend(self.axes.iter().enumerate().flat_map(|(position, axis)| {
                (0..axis.choices.div_ceil(CHOICES_IN_A_PIECE)).map(move |number| (position, number))
            })),
        }
        needed.retain(|piece| !self.pieces.contains_key(piece));
        needed
    }

    pub fn values_of(&self, index: u32) -> Values {
        let mut values = Values::new();
        for (piece, choice) in self.places_of(index) {
            let names = &self.axes[piece.0].names;
            let found = self.pieces.get(&piece).and_then(|piece| piece.get(choice * names.len()..));
            values.extend(names.iter().cloned().zip(found.unwrap_or_default().iter().cloned()));
        }
        values
    }

    /// The size of the pieces that have been read.
    pub fn bytes(&self) -> u64 {
        self.pieces.values().flatten().map(|value| value.len() as u64 + 1).sum()
    }

    /// For each axis, the piece that has this element's choice, and which of the piece's choices that is.
    fn places_of(&self, index: u32) -> impl Iterator<Item = (PieceId, usize)> {
        self.axes.iter().enumerate().rev().scan(index as usize, |rest, (position, axis)| {
            let choice = rest.checked_rem(axis.choices)?;
            *rest /= axis.choices;
            Some(((position, choice / CHOICES_IN_A_PIECE), choice % CHOICES_IN_A_PIECE))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::{count, described};
    use super::*;

    fn grid() -> [Axis; 2] {
        [Axis::of("lr", ["a", "b"]), Axis::table(["x", "y"], (0..100).map(|row| [row, -row]))]
    }

    #[test]
    fn the_last_axis_changes_fastest() {
        assert_eq!(count(&grid()), 200);
        let kept = KeptSweep::take_from(&mut grid(), JobId(1));
        let found = [0, 32, 100, 199].map(|index| described(&kept.values_of(index)));
        assert_eq!(found, ["lr=a x=0 y=0", "lr=a x=32 y=-32", "lr=b x=0 y=0", "lr=b x=99 y=-99"]);
    }

    #[test]
    fn an_element_needs_one_piece_of_each_axis_and_all_pieces_make_the_sweep_again() {
        let mut axes = grid();
        let whole = KeptSweep::take_from(&mut axes, JobId(1));
        let outline = KeptSweep { pieces: BTreeMap::new(), ..whole.clone() };
        assert_eq!(outline.lacking(Some(&"170".parse().unwrap())), [(0, 0), (1, 2)].into());
        assert_eq!(outline.lacking(None), whole.pieces.keys().copied().collect());
        whole.put_back(&mut axes);
        assert_eq!(axes, grid());
    }
}
