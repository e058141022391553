//! The indexes of a job array.

use std::fmt;
use std::str::FromStr;

use super::{ParseError, limits, serde_as_text};

/// Which elements an array has, and how many may run at once: `0-99`, `1,5,10-20:2`, `0-99%4`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ArraySpec {
    /// Ascending and disjoint, and never empty.
    spans: Vec<Span>,
    cap: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    first: u32,
    /// Always one of the span's indexes.
    last: u32,
    step: u32,
}

impl ArraySpec {
    /// The array with these ascending indexes, or `None` if there are none.
    pub(crate) fn of(indexes: impl IntoIterator<Item = u32>, cap: Option<u32>) -> Option<Self> {
        let mut spans: Vec<Span> = Vec::new();
        for index in indexes {
            match spans.last_mut() {
                Some(span) if span.last.checked_add(1) == Some(index) => span.last = index,
                _ => spans.push(Span { first: index, last: index, step: 1 }),
            }
        }
        (!spans.is_empty()).then_some(Self { spans, cap })
    }

    /// The indexes below `count`, which is at least 1.
    pub(crate) fn first(count: u32) -> Self {
        Self { spans: vec![Span { first: 0, last: count.saturating_sub(1), step: 1 }], cap: None }
    }

    pub(crate) fn set_cap(&mut self, cap: Option<u32>) {
        self.cap = cap;
    }

    /// How many elements there are.
    pub fn count(&self) -> u64 {
        self.spans.iter().map(|span| u64::from((span.last - span.first) / span.step) + 1).sum()
    }

    /// How many elements may run at once.
    pub fn cap(&self) -> Option<u32> {
        self.cap
    }

    /// How many elements come before this index.
    pub(crate) fn position_of(&self, index: u32) -> u64 {
        let begun = self.spans.iter().filter(|span| span.first < index);
        begun.map(|span| u64::from((span.last.min(index - 1) - span.first) / span.step) + 1).sum()
    }

    pub(crate) fn indexes(&self) -> impl Iterator<Item = u32> {
        self.spans.iter().flat_map(|span| (span.first..=span.last).step_by(span.step as usize))
    }

    /// The smallest index that is `from` or above.
    pub(crate) fn first_from(&self, from: u32) -> Option<u32> {
        let span = self.spans.get(self.spans.partition_point(|span| span.last < from))?;
        Some(span.first + from.saturating_sub(span.first).div_ceil(span.step) * span.step)
    }
}

impl Span {
    fn parse(text: &str) -> Option<Self> {
        let (range, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last, step] = [first, last, step].map(|number| number.trim().parse::<u32>().ok());
        let first = first?;
        let last = last?;
        let step = step?;
        let last = last - last.checked_sub(first)?.checked_rem(step)?;
        Some(Self { first, last, step: if first == last { 1 } else { step } })
    }
}

impl FromStr for ArraySpec {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let invalid = || ParseError::new(text, "a set of array indexes such as 0-99, 1,5,10-20:2 or 0-99%4");
        let (spans, cap) = match text.split_once('%') {
            Some((spans, cap)) => (spans, Some(cap.parse().ok().filter(|&cap| cap > 0).ok_or_else(invalid)?)),
            None => (text, None),
        };
        let mut spans: Vec<Span> = spans.split(',').map(Span::parse).collect::<Option<_>>().ok_or_else(invalid)?;
        spans.sort();
        if spans.windows(2).any(|pair| pair[0].last >= pair[1].first) {
            return Err(ParseError::new(text, "a set of array ranges that do not overlap"));
        }
        let array = Self { spans, cap };
        if array.count() > limits::ARRAY_ELEMENTS {
            return Err(ParseError::new(text, "an array of at most 1,000,000 elements; submit it in parts"));
        }
        Ok(array)
    }
}

impl fmt::Display for ArraySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, Span { first, last, step }) in self.spans.iter().enumerate() {
            write!(f, "{}{first}", if position == 0 { "" } else { "," })?;
            match (first == last, step) {
                (true, _) => {}
                (false, 1) => write!(f, "-{last}")?,
                (false, _) => write!(f, "-{last}:{step}")?,
            }
        }
        self.cap.map_or(Ok(()), |cap| write!(f, "%{cap}"))
    }
}
serde_as_text!(ArraySpec);

#[cfg(test)]
mod tests {
    use super::*;

    fn indexes(text: &str) -> Vec<u32> {
        let array: ArraySpec = text.parse().unwrap();
        let all: Vec<_> =
            std::iter::successors(array.first_from(0), |last| array.first_from(last.checked_add(1)?)).collect();
        assert_eq!(all.len() as u64, array.count());
        assert_eq!(array.to_string().parse::<ArraySpec>().unwrap().count(), array.count());
        all
    }

    #[test]
    fn ranges_lists_and_steps() {
        assert_eq!(indexes("0-3%2"), [0, 1, 2, 3]);
        assert_eq!(indexes("9,1,3-8:2"), [1, 3, 5, 7, 9]);
        assert_eq!(indexes("4294967294-4294967295"), [u32::MAX - 1, u32::MAX]);
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "5-1", "1-5:0", "0-9%0", "1,1", "0-5,3-9", "-1", "a-b", "0-1000000"] {
            assert!(text.parse::<ArraySpec>().is_err(), "{text}");
        }
    }
}
