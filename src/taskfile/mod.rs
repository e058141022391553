//! SkyPilot task YAML, read into a [`JobSpec`].

mod autostop;
mod files;
mod node;
mod pipeline;
mod reader;
mod resources;
mod script_variables;
mod service;
mod sky_workdir;
mod storage;
mod task;
#[cfg(test)]
mod tests;
mod variables;
mod yaml;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use self::node::{Parsed, Problem};
use self::reader::TaskReader;
pub use self::script_variables::script_variables;
use crate::model::environment::Environment;
use crate::model::error::{Error, Result};
use crate::model::spec::JobSpec;
use crate::model::text::printable;
use crate::model::{admission, text_file};
use crate::serve::model::ServiceSpec;

const FILE_BYTES: usize = 1024 * 1024;

/// A task file, as it was understood.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TaskFile {
    /// The job that it describes.
    pub spec: JobSpec,
    /// The service or pool that it describes, if it has such a field. That job is its replica,
    /// except that a pool's workers leave out its `run`.
    pub service: Option<ServiceSpec>,
    /// What its author may not expect, such as fields that were ignored.
    pub notes: Vec<String>,
}

/// What a task file is read against.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TaskFileOptions {
    /// Variables for every task, which override the file's.
    pub env: Environment,
    /// Secrets for every task, which override the file's.
    pub secrets: Environment,
    /// Where relative paths start: as in SkyPilot, the caller's directory and not the file's.
    /// If empty, the current directory.
    pub base_dir: PathBuf,
    /// What `~` stands for.
    pub home_dir: Option<PathBuf>,
    /// The image for every task, which overrides the file's. `none` is no container.
    pub image: Option<String>,
    /// The variables that a sweep will give each element.
    pub(crate) swept: Vec<String>,
    /// The job will not be run, so a variable without a value is only noted.
    pub check_only: bool,
}

impl TaskFileOptions {
    pub(crate) fn image_instead_of(&self, files: Option<&str>) -> Option<String> {
        let image = self.image.as_deref().or(files).filter(|image| !image.eq_ignore_ascii_case("none"))?;
        Some(image.strip_prefix("docker://").or(image.strip_prefix("docker:")).unwrap_or(image).into())
    }
}

impl TaskFile {
    /// Reads the file at `path`. The paths that it names are not looked at.
    pub fn read(path: &Path, options: &TaskFileOptions) -> Result<Self> {
        let name = path.to_string_lossy();
        let mut bytes = Vec::new();
        File::open(path).and_then(|file| file.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes)).map_err(
            |cause| Error::invalid(printable(&format!("{name}: cannot read this task file: {cause}; check its path"))),
        )?;
        Self::parse(&bytes, &name, options)
    }

    /// Reads a file's contents, in UTF-8, or UTF-16 with a byte-order mark. `file_name` is for messages.
    pub fn parse(bytes: impl AsRef<[u8]>, file_name: &str, options: &TaskFileOptions) -> Result<Self> {
        understand(bytes.as_ref(), options)
            .map_err(|Problem { line, text }| Error::invalid(printable(&format!("{file_name}:{line}: {text}"))))
    }
}

fn understand(bytes: &[u8], options: &TaskFileOptions) -> Parsed<TaskFile> {
    if bytes.len() > FILE_BYTES {
        return Err(Problem::new(1, "the file is over 1 MiB; move long scripts and data to files of their own"));
    }
    let file = text_file::read(bytes, |text| interpret(text, options))?;
    admission::validate(&file.spec).map_err(|error| Problem::new(1, error))?;
    Ok(file)
}

fn interpret(text: &str, options: &TaskFileOptions) -> Parsed<TaskFile> {
    let mut reader = TaskReader::new(options);
    reader.pipeline(&yaml::documents(text)?)?;
    reader.finish()
}
