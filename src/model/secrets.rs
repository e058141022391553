//! Finding the values of secrets where they were filled in, so that nothing which outlasts a job holds them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::environment::Environment;
use super::spec::JobSpec;
use super::task_spec::{Command, Mount, TaskSpec, Workdir};
use super::text::OsText;

/// A shorter value turns up in paths by chance.
const SHORTEST_IN_A_PATH: usize = 6;
/// Only a user's shell fills a secret into a command, where a password such as `postgres` is more likely a word.
const SHORTEST_IN_A_COMMAND: usize = 16;
/// Stands on both sides of a secret's name, in place of its value. Unicode leaves it to private use.
const MARK: &str = "\u{e000}";

/// Replaces several texts in one pass, the longest first.
struct Replacer {
    finder: Option<AhoCorasick>,
    replacements: Vec<Vec<u8>>,
}

impl Replacer {
    fn new(pairs: impl Iterator<Item = (Vec<u8>, Vec<u8>)>) -> Self {
        let (texts, replacements): (Vec<_>, Vec<_>) = pairs.unzip();
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::NoncontiguousNFA));
        Self { finder: (!texts.is_empty()).then(|| builder.build(texts).ok()).flatten(), replacements }
    }

    fn applied_to(&self, text: &[u8]) -> Vec<u8> {
        self.finder.as_ref().map_or_else(|| text.into(), |finder| finder.replace_all_bytes(text, &self.replacements))
    }

    fn text(&self, text: &mut OsText) {
        *text = OsText::from_bytes(self.applied_to(text.as_bytes()));
    }

    fn string(&self, text: &mut String) {
        if let Ok(replaced) = String::from_utf8(self.applied_to(text.as_bytes())) {
            *text = replaced;
        }
    }

    fn files(&self, workdir: &mut Option<Workdir>, mounts: &mut [Mount]) {
        match workdir {
            Some(Workdir::Path(path)) => self.text(path),
            Some(Workdir::Git { url, reference }) => {
                for text in reference.iter_mut().chain([url]) {
                    self.string(text);
                }
            }
            None => {}
        }
        for mount in mounts {
            self.text(&mut mount.source);
            self.text(&mut mount.destination);
        }
    }

    fn storage(&self, task: &mut TaskSpec) {
        for storage in &mut task.storage {
            self.text(&mut storage.destination);
            for text in storage.tuning.values_mut().chain([&mut storage.source]) {
                self.string(text);
            }
        }
    }

    fn commands(&self, task: &mut TaskSpec) {
        let run = match &mut task.run {
            Some(Command::Argv(argv)) => &mut argv[..],
            Some(Command::Shell(script)) => std::slice::from_mut(script),
            None => &mut [],
        };
        for text in run.iter_mut().chain(&mut task.setup).chain(&mut task.cleanup).chain(&mut task.event_callback) {
            self.text(text);
        }
        for (original, replacement) in &mut task.redirects.texts {
            self.text(original);
            self.text(replacement);
        }
        for (given, redirected) in task.redirects.texts.iter_mut().chain(&mut task.redirects.folders) {
            self.text(given);
            self.text(redirected);
        }
        let replaced = |(name, value): (&OsStr, &OsStr)| {
            (name.to_owned(), OsStr::from_bytes(&self.applied_to(value.as_bytes())).to_owned())
        };
        task.env = task.env.iter().map(replaced).collect();
    }
}

/// Goes through all that may hold a secret. `replacer` is told the shortest value that counts there.
fn rewrite(spec: &mut JobSpec, replacer: impl Fn(&Environment, usize) -> Replacer) {
    for (position, task) in spec.tasks.iter_mut().enumerate().filter(|(_, task)| !task.secrets.is_empty()) {
        let in_paths = replacer(&task.secrets, SHORTEST_IN_A_PATH);
        in_paths.files(&mut task.workdir, &mut task.mounts);
        in_paths.storage(task);
        if let Some(original) = spec.originals.get_mut(position) {
            in_paths.files(&mut original.workdir, &mut original.mounts);
        }
        let in_commands = replacer(&task.secrets, SHORTEST_IN_A_COMMAND);
        in_commands.commands(task);
        if let Some(script) = &mut spec.on_end {
            in_commands.text(script);
        }
    }
    if !spec.pool_secrets.is_empty() {
        let in_paths = replacer(&spec.pool_secrets, SHORTEST_IN_A_PATH);
        for task in &mut spec.tasks {
            in_paths.files(&mut None, &mut task.mounts);
            in_paths.storage(task);
        }
    }
}

fn marked(name: &OsStr) -> Vec<u8> {
    [MARK.as_bytes(), name.as_bytes(), MARK.as_bytes()].concat()
}

/// Leaves a mark wherever a secret's value was filled in. The secrets themselves stay.
pub fn take_out(spec: &mut JobSpec, snapshot: Option<&OsText>) {
    // A secret such as a user's name is in these folders' paths by chance.
    let home = spec.base_env.as_ref().and_then(|env| env.get("HOME")).map(OsText::from);
    let folders: Vec<OsText> = [home, spec.cwd.clone(), snapshot.cloned()].into_iter().flatten().collect();
    rewrite(spec, |secrets, shortest| {
        let values = secrets.iter().filter(|(_, value)| value.len() >= shortest);
        let folders = folders.iter().map(OsText::as_bytes).filter(|folder| !folder.is_empty());
        let unchanged = folders.map(|folder| (folder.to_vec(), folder.to_vec()));
        Replacer::new(values.map(|(name, value)| (value.as_bytes().into(), marked(name))).chain(unchanged))
    });
}

/// Fills the marks of [`take_out`] with the values that the secrets have now.
pub fn put_back(spec: &mut JobSpec) {
    rewrite(spec, |secrets, _| {
        Replacer::new(secrets.iter().map(|(name, value)| (marked(name), value.as_bytes().into())))
    });
}

/// The text to show or keep, with `$NAME` in place of each secret's value.
pub fn masked(text: &str, secrets: &Environment) -> String {
    String::from_utf8_lossy(&by_name(secrets, SHORTEST_IN_A_PATH).applied_to(text.as_bytes())).into()
}

/// The same for a whole job, which is then only good for showing.
#[cfg(feature = "cli")]
pub fn show_by_name(spec: &mut JobSpec) {
    rewrite(spec, by_name);
}

fn by_name(secrets: &Environment, shortest: usize) -> Replacer {
    let values = secrets.iter().filter(|(_, value)| value.len() >= shortest);
    Replacer::new(values.map(|(name, value)| (value.as_bytes().into(), [b"$", name.as_bytes()].concat())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fingerprint::Fingerprint;
    use crate::model::storage::{Storage, StorageMode};

    fn job(token: &str) -> JobSpec {
        let spec = JobSpec::argv(["curl", &format!("-H{token}")]).on_end(format!("tell {token}"));
        let spec = spec.storage(Storage::new(format!("https://h/f?t={token}"), "/f", StorageMode::Copy));
        spec.env("URL", format!("db://{token}")).secret("T", token).each_task(|task| {
            task.workdir = Some(Workdir::git(format!("https://{token}@h/r"), Some(token)));
            task.redirects.texts.push((format!("/p/x {token}").into(), format!("/copy/x {token}").into()));
            task.mounts.push(Mount::new(format!("/a/{token}"), format!("/b/{token}")));
        })
    }

    #[test]
    fn a_new_value_goes_wherever_the_old_one_was() {
        let mut spec = job("the-old-token-0123456789");
        take_out(&mut spec, None);
        spec = spec.secret("T", "new");
        put_back(&mut spec);
        assert_eq!(spec, job("new"));
    }

    #[test]
    fn a_repeated_submit_may_have_a_new_value() {
        let [old, new] = ["the-old-token-0123456789", "the-new-token-0123456789"].map(job);
        assert_eq!(Fingerprint::of(&old), Fingerprint::of(&new));
    }

    #[test]
    fn a_value_that_is_there_by_chance_stays() {
        let spec = JobSpec::shell("psql -U postgres").cwd("/home/annika/x").secret("PASSWORD", "postgres");
        let spec = spec.secret("WHO", "annika").secret("N", "1");
        let spec = spec.each_task(|task| task.mounts.push(Mount::new("/home/annika/x/1", "/data1")));
        let mut stored = spec.clone();
        take_out(&mut stored, None);
        assert_eq!(stored, spec);
    }
}
