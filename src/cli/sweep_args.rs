//! The options that make a job an array or a sweep, and the files that they read.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::model::error::{Doing, Error, Result, at_most, require};
use crate::model::text_file::{self, Problem};
use crate::model::{limits, sweep};
use crate::{ArraySpec, Axis, JobSpec, Layout, ParseError};

#[derive(clap::Args, Default)]
#[cfg_attr(test, derive(Debug))]
pub struct SweepArgs {
    /// Run once for each value, in the variable NAME and for {NAME} in arguments; several make a grid
    #[arg(long, value_name = "NAME=A,B", value_parser = axis, help_heading = "Sweeps")]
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
}

impl SweepArgs {
    /// Reads the files that hold values, and returns the names of all.
    pub fn load(&mut self) -> Result<Vec<String>> {
        self.each.extend(self.each_line.take().as_deref().map(|file| read(file, lines)).transpose()?);
        self.each.extend(self.each_row.take().as_deref().map(|file| read(file, rows)).transpose()?);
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
}

fn axis(text: &str) -> Result<Axis, ParseError> {
    let found = text.split_once('=').filter(|(name, values)| !name.is_empty() && !values.is_empty());
    let (name, values) = found.ok_or_else(|| ParseError::new(text, "a name and its values, such as lr=1e-3,1e-4"))?;
    Ok(Axis::of(name, values.split(',')))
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
    Ok(Axis::of("HEADLET_ITEM", text.lines().filter(|line| !line.trim().is_empty())))
}

/// Spreadsheets separate fields by commas, semicolons or tabs, by their language, and do not say which.
fn rows(text: &str) -> Result<Axis, Problem> {
    if let Some([separator, b'\n', ..]) = text.strip_prefix("sep=").map(str::as_bytes) {
        return rows_split_by(&text["sep=,".len()..], *separator);
    }
    let splits_names = |&separator: &u8| records(text, separator).next().is_some_and(|names| names.1.len() > 1);
    let mut readings = b",;\t".iter().copied().filter(splits_names).map(|separator| rows_split_by(text, separator));
    let first = readings.next().unwrap_or_else(|| rows_split_by(text, b','));
    readings.try_fold(first, |best, other| match (&best, &other) {
        (Ok(_), Ok(_)) => {
            Err(Problem::new(1, "its fields could be separated in two ways; make the first line `sep=,` or `sep=;`"))
        }
        (Err(_), Ok(_)) => Ok(other),
        _ => Ok(best),
    })?
}

/// Each that has anything in it, with its line.
fn records(text: &str, separator: u8) -> impl Iterator<Item = (usize, csv::StringRecord)> {
    let reader =
        csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // From text, and with rows of any length, it cannot fail.
    let filled = reader.into_records().flatten().filter(|record| record.iter().any(|field| !field.trim().is_empty()));
    filled.map(|record| (record.position().map_or(1, |position| position.line() as usize), record))
}

fn rows_split_by(text: &str, separator: u8) -> Result<Axis, Problem> {
    let mut records = records(text, separator);
    let Some((mut last_line, names)) = records.next() else { return Ok(Axis::default()) };
    let names: Vec<&str> = names.iter().map(str::trim).collect();
    let mut values = Vec::new();
    for (line, record) in records {
        last_line = line;
        let is_unnamed =
            |(column, field): (usize, &str)| !field.is_empty() && names.get(column).is_none_or(|name| name.is_empty());
        if record.len() < names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1) {
            return Err(Problem::new(
                line,
                "it has fewer fields than there are names; look for a lost separator, or a quote that is not closed",
            ));
        }
        if let Some(column) = record.iter().enumerate().position(is_unnamed) {
            let advice = "name it in the first row, save without an index, or put quotes around a value with the separator in it";
            return Err(Problem::new(line, format_args!("column {} has a value and no name; {advice}", column + 1)));
        }
        values
            .extend(names.iter().zip(&record).filter(|(name, _)| !name.is_empty()).map(|(_, field)| field.to_owned()));
    }
    if text.matches('"').count() % 2 == 1 && values.last().is_some_and(|last| last.contains('\n')) {
        return Err(Problem::new(last_line, "a quote is not closed, so the rest of the file would be one value"));
    }
    Ok(Axis { names: names.into_iter().filter(|name| !name.is_empty()).map(Into::into).collect(), values })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn saved(bytes: &[u8]) -> Result<Axis, Problem> {
        text_file::read(bytes, rows)
    }

    #[test]
    fn each_way_that_spreadsheets_save_gives_the_same() {
        let expected = Axis::table(["lr", "note"], [["0,1", "a \"b\"\nc"], ["007", ""]]);
        let clean = "lr,note\n\"0,1\",\"a \"\"b\"\"\nc\"\n007,\n";
        let tabs = "lr\tnote\r\n0,1\t\"a \"\"b\"\"\nc\"\r\n007\t\r\n";
        for bytes in [
            clean.into(),
            format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes(),
            clean.replace('\n', "\r").into_bytes(),
            "lr;note;;\n0,1;\"a \"\"b\"\"\nc\";;\n;;;\n007;;;".into(),
            "sep=;\r\n lr ; note\n0,1;\"a \"\"b\"\"\nc\"\n007;".into(),
            "\u{feff}".encode_utf16().chain(tabs.encode_utf16()).flat_map(u16::to_le_bytes).collect(),
        ] {
            assert_eq!(saved(&bytes), Ok(expected.clone()), "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn what_cannot_be_read_in_one_way_names_its_line_and_the_cause() {
        for (bytes, line, cause) in [
            (&b"a,b;c\n1,2;3\n"[..], 1, "two ways"),
            (b"lr\n0,1\n", 2, "no name"),
            (b",lr\n0,1\n", 2, "column 1"),
            (b"a,b\n1,2\n3\n", 3, "fewer fields"),
            (b"a,b\n1,\"2\n3,4\n", 2, "not closed"),
            (b"a\ncaf\xe9\n", 2, "UTF-8"),
        ] {
            let problem = saved(bytes).unwrap_err();
            assert!(problem.line == line && problem.text.contains(cause), "{problem:?}");
        }
    }
}
