//! The options that make a job an array or a sweep, and the files that they read.

mod list;
mod rows;

use std::io::Read;
use std::path::{Path, PathBuf};

use super::output::note;
use crate::model::error::{Doing, Error, Result, at_most, require};
use crate::model::text_file::{self, Problem};
use crate::model::{limits, sweep};
use crate::{ArraySpec, Axis, JobSpec, Layout};

#[derive(clap::Args, Default)]
#[cfg_attr(test, derive(Debug))]
pub struct SweepArgs {
    /// Run once for each value, as {NAME} and in the variable NAME; several make a grid. A comma in [] or "" is kept
    #[arg(long, value_name = "NAME=A,B", value_parser = list::axis, help_heading = "Sweeps")]
    pub each: Vec<Axis>,
    /// Run once for each line, in HEADLET_ITEM
    #[arg(long, value_name = "FILE", help_heading = "Sweeps")]
    each_line: Option<PathBuf>,
    /// Run once for each row of a CSV file, whose first row has the names
    #[arg(long, value_name = "FILE", help_heading = "Sweeps")]
    each_row: Option<PathBuf>,
    /// Run once for each index, in HEADLET_ARRAY_INDEX; 0-99%4 runs four at once
    #[arg(long, value_name = "RANGE", conflicts_with_all = ["each", "each_line", "each_row"], help_heading = "Sweeps")]
    array: Option<ArraySpec>,
    /// Run at most this many elements at once
    #[arg(long, value_name = "N", help_heading = "Sweeps")]
    max_running: Option<u32>,
    /// The file of `--each-row`, once it has been read, and which axis it is.
    #[arg(skip)]
    table: Option<(PathBuf, usize)>,
}

impl SweepArgs {
    /// Reads the files that hold values, and returns the names of all.
    pub fn load(&mut self) -> Result<Vec<String>> {
        self.each.extend(self.each_line.take().as_deref().map(|file| read(file, lines)).transpose()?);
        if let Some(file) = self.each_row.take() {
            self.each.push(read(&file, rows::axis)?);
            self.table = Some((file, self.each.len() - 1));
        }
        Ok(self.each.iter().flat_map(|axis| axis.names.clone()).collect())
    }

    /// After [`load`](Self::load).
    pub fn apply(&mut self, mut spec: JobSpec) -> Result<JobSpec> {
        let axes = std::mem::take(&mut self.each);
        sweep::validate(&axes)?;
        require(self.array.is_none() || axes.is_empty(), || {
            "give either an array or values to sweep, not both".into()
        })?;
        let repeats = self.array.is_some() || !axes.is_empty();
        require(!repeats || spec.layout == Layout::Single, || {
            "--array cannot repeat a pipeline, nor can --each; submit it once for each".into()
        })?;
        require(repeats || self.max_running.is_none(), || "--max-running is for an array or a sweep".into())?;
        spec = axes.into_iter().fold(spec, JobSpec::each);
        spec = self.array.take().into_iter().fold(spec, JobSpec::array);
        Ok(self.max_running.into_iter().fold(spec, JobSpec::max_running))
    }

    /// Once the job is complete, its use of the names shows whether the file's first row really held them.
    pub fn confirm_names(&self, spec: &JobSpec) -> Result<()> {
        let Some((file, position)) = &self.table else { return Ok(()) };
        let Some(axis) = spec.sweep.get(*position) else { return Ok(()) };
        let doubt = rows::doubt_about_names(axis, &sweep::NameUsage::of(spec));
        if let Some(doubt) = doubt.map_err(|error| Error::invalid(format_args!("{}: {error}", file.display())))? {
            note(format_args!("{}: {doubt}", file.display()));
        }
        Ok(())
    }
}

/// `-` is stdin.
fn read(file: &Path, parse: fn(&str) -> Result<Axis, Problem>) -> Result<Axis> {
    // UTF-16 takes twice the bytes.
    let most = 2 * limits::SWEEP_BYTES;
    let mut bytes = Vec::new();
    std::fs::File::open(if file == "-" { Path::new("/dev/stdin") } else { file })
        .and_then(|opened| opened.take(most as u64 + 1).read_to_end(&mut bytes))
        .doing(format_args!("read {}", file.display()))?;
    let wrong = |problem: &dyn std::fmt::Display| Error::invalid(format_args!("{}: {problem}", file.display()));
    at_most("its size", bytes.len(), most).map_err(|error| wrong(&error))?;
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0") {
        return Err(wrong(&"this is a spreadsheet's own format; save it as CSV UTF-8"));
    }
    let axis = text_file::read(&bytes, parse).map_err(|problem| wrong(&Error::from(problem)))?;
    if axis.values.is_empty() { Err(wrong(&"it has no values to run with")) } else { Ok(axis) }
}

fn lines(text: &str) -> Result<Axis, Problem> {
    Ok(Axis::of("HEADLET_ITEM", text.lines().map(str::trim_end).filter(|line| !line.is_empty())))
}
