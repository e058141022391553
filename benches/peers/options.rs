//! The benchmark's command line.

use std::num::NonZeroUsize;

use crate::Result;

pub struct Options {
    pub names: Vec<String>,
    pub runs: usize,
    quick: bool,
}

impl Options {
    pub fn from_arguments() -> Result<Self> {
        let mut options = Self { names: Vec::new(), runs: 5, quick: false };
        let mut arguments = std::env::args().skip(1);
        while let Some(argument) = arguments.next() {
            match argument.as_str() {
                // Cargo adds this.
                "--bench" => {}
                "--quick" => (options.quick, options.runs) = (true, 1),
                "--runs" => {
                    let runs = arguments.next().and_then(|runs| runs.parse::<NonZeroUsize>().ok());
                    options.runs = runs.ok_or("--runs needs a number above 0")?.get();
                }
                _ => options.names.push(argument),
            }
        }
        Ok(options)
    }

    /// `full`, or much less for a run that only checks the benchmark itself.
    pub fn size(&self, full: usize) -> usize {
        if self.quick { full.div_ceil(100).max(full.min(2)) } else { full }
    }

    /// How often to repeat a call that takes only milliseconds.
    pub fn calls(&self) -> usize {
        self.size(10) * self.runs
    }
}
