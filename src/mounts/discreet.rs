//! Keeping the secrets in a mount's address out of arguments, the job's log, and a work folder that is kept.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use super::bucket::{CACHE, LOG, MOUNTED};
use super::plan::{MountPlan, PREPARED};
use super::prepare::folder_of;
use super::watching::watch;
use crate::model::error::{Doing, Result};
use crate::model::secrets;
use crate::process::patience::Patience;
use crate::process::program;

impl MountPlan {
    pub fn masked(&self, text: &str) -> String {
        secrets::masked(text, &self.secrets)
    }

    pub(super) fn has_secret(&self, text: &str) -> bool {
        self.masked(text) != text
    }

    pub fn has_tool(&self, name: &str) -> bool {
        program::is_on_path(name.as_ref(), self.tool_variable("PATH").as_ref().map(|path| path.as_os_str()))
    }

    /// Runs a tool that reads `input`, and says whether it succeeded. What it says goes to the log, masked.
    pub(super) fn run_tool(&self, tool: &mut Command, input: &str, patience: Patience) -> Result<bool> {
        let action = format!("run {}", tool.get_program().display());
        let mut child = tool.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().doing(&action)?;
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        let log = |line: &[u8]| eprintln!("{}", self.masked(&String::from_utf8_lossy(line)));
        let ended = watch(child, patience, None, log).inspect_err(|error| eprintln!("headlet: {error}"));
        Ok(matches!(ended, Ok(Some(status)) if status.success()))
    }

    /// For a work folder that outlasts its job.
    pub(super) fn mask_work_folder(&self) {
        let mut files = vec![self.in_work(PREPARED)];
        for folder in (0..self.places.len()).map(|number| folder_of(number, self)) {
            files.push(folder.join(LOG));
            // While there is a cache, that file says where in it the writes are.
            files.extend((!folder.join(CACHE).exists()).then(|| folder.join(MOUNTED)));
        }
        for file in files {
            let text = String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()).into_owned();
            if self.has_secret(&text) {
                let _ = fs::write(file, self.masked(&text));
            }
        }
    }
}
