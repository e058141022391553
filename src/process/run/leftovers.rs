//! What outlives a task's command: its work, which is waited for, or helpers, which are ended.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use procfs::process::Stat;

use super::RunningTask;
use crate::model::shell::leaves_its_work;
use crate::model::task::{End, Phase, Step, StepReport, Work};
use crate::model::task_spec::{KillMode, Leftovers};
use crate::model::text::{OsText, some_of};
use crate::process::ending::Ending;
use crate::process::protocol::FromWorker;
use crate::process::sys::{SingleThreaded, Status};
use crate::process::tree::Tree;
use crate::process::{identity, stopping};

const LONGEST_SCRIPT: u64 = 1 << 20;
const TIME_TO_READ: Duration = Duration::from_secs(10);
const WAITING: &str = "its script has ended, and what that started with & is still running";

#[derive(Default)]
pub(super) struct Background {
    /// The task's command.
    argv: Vec<OsText>,
    /// What the steps before it have left running.
    from_setup: HashSet<i32>,
    /// Whether the command only started its work, once that has been asked.
    is_the_work: Option<bool>,
    /// The helper that is reading the command's scripts to find out, and when it is late.
    reader: Option<(i32, Instant)>,
    /// How the first of its processes failed.
    failure: Option<End>,
    /// The children that are waited for.
    awaited: Vec<i32>,
}

/// Whether this command only starts its work, going by the scripts that it names.
pub fn only_starts_its_work(argv: &[OsText], cwd: &Path) -> bool {
    let read = |file: &Path| {
        let file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(cwd.join(file)).ok()?;
        file.metadata().ok().filter(|found| found.is_file() && found.len() <= LONGEST_SCRIPT)?;
        let mut text = Vec::new();
        file.take(LONGEST_SCRIPT).read_to_end(&mut text).ok().map(|_| text)
    };
    leaves_its_work(argv, &read)
}

impl RunningTask {
    /// Just before the step starts.
    pub(super) fn note_command(&mut self, step: &Step) {
        if step.phase == Phase::Run && self.task.leftovers == Leftovers::Auto {
            let earlier = if self.sessions.is_empty() { Vec::new() } else { Tree::now().own_descendants() };
            let from_setup = earlier.into_iter().map(|process| process.pid).collect();
            self.background = Background { argv: step.argv.clone(), from_setup, ..Background::default() };
        }
    }

    /// There is no answer yet if a file must be read for it.
    fn has_only_started_its_work(&mut self, alone: SingleThreaded) -> Option<bool> {
        let (Background { argv, is_the_work: None, reader: reader @ None, .. }, Work::Programs(programs)) =
            (&mut self.background, &self.task.work)
        else {
            return self.background.is_the_work;
        };
        let needs_a_file = Cell::new(false);
        let no_file = |_: &Path| {
            needs_a_file.set(true);
            None
        };
        let is_the_work = self.end == Some(End::Exited(0)) && leaves_its_work(argv, &no_file);
        let read = || i32::from(!only_starts_its_work(argv, programs.cwd.as_path()));
        match needs_a_file.get().then(|| self.helpers.start(alone, programs.account.as_ref(), None, read)) {
            Some(Ok(pid)) => *reader = Some((pid, Instant::now() + TIME_TO_READ)),
            Some(Err(_)) => self.learn_of_background(None),
            None => self.learn_of_background(Some(is_the_work)),
        }
        self.background.is_the_work
    }

    /// Without an answer it is taken for the work, which must not be lost.
    fn learn_of_background(&mut self, is_the_work: Option<bool>) {
        self.background.reader = None;
        if *self.background.is_the_work.insert(is_the_work.unwrap_or(true)) && self.end == Some(End::Exited(0)) {
            self.end = self.background.failure.take().or(self.end.take());
        }
    }

    pub(super) fn reader_due(&self) -> Option<Instant> {
        self.background.reader.map(|(_, due)| due)
    }

    pub(super) fn helper_ended(&mut self, pid: i32, status: Status) {
        if self.background.reader.is_some_and(|(reader, _)| reader == pid) {
            self.learn_of_background(Some(status != Status::Exited(1)));
        }
    }

    pub(super) fn give_up_on_a_late_reader(&mut self) {
        if self.reader_due().is_some_and(|due| due <= Instant::now() || self.ending.is_some()) {
            self.learn_of_background(None);
        }
    }

    /// Work that fails in the background fails the task.
    pub(super) fn orphan_ended(&mut self, pid: i32, status: Status, alone: SingleThreaded) {
        if self.main.is_some() || self.cleaning.is_some() {
            return;
        }
        let Background { awaited, from_setup, .. } = &mut self.background;
        // It can end before it has been listed.
        let is_early = awaited.is_empty() && self.ending.is_none() && !from_setup.contains(&pid);
        let is_work = awaited.extract_if(.., |awaited| *awaited == pid).count() > 0 || is_early;
        if is_work && self.end == Some(End::Exited(0)) && status != Status::Exited(0) {
            self.background.failure.get_or_insert(match status {
                Status::Exited(code) => End::Exited(code),
                Status::Signaled(signal) => End::Signaled { signal, out_of_memory: false },
            });
            if let known @ Some(_) = self.has_only_started_its_work(alone) {
                self.learn_of_background(known);
            }
        }
        if is_work && self.ending.is_none() {
            self.announce_work();
        }
    }

    /// Once the command has ended and something is left: ends that, unless it is to be waited for.
    pub(super) fn see_to_leftovers(&mut self, alone: SingleThreaded) {
        let was_command = self.outcome.phase == Phase::Run && self.cleaning.is_none();
        let waits = self.task.leftovers == Leftovers::Wait || !self.background.awaited.is_empty();
        if was_command && (waits || self.reader_due().is_some()) {
            return;
        }
        let tree = self.tree();
        if was_command && self.task.leftovers == Leftovers::Auto {
            let started = self.started_in_background(&tree);
            let answer = if started.is_empty() { Some(false) } else { self.has_only_started_its_work(alone) };
            let Some(is_the_work) = answer else { return };
            if is_the_work {
                self.background.awaited = started.iter().map(|stat| stat.pid).collect();
                return self.announce_work();
            }
            if !started.is_empty() && self.end == Some(End::Exited(0)) {
                let names = some_of(started.iter().map(|stat| &stat.comm));
                let warning = format!("what it left running was ended: {names}; `--leftovers wait` would wait for it");
                self.outcome.report.get_or_insert_default().warning.get_or_insert(warning);
            }
        }
        let mode = if self.task.kill_mode == KillMode::Auto { KillMode::Auto } else { KillMode::Tree };
        self.ending = Some(Ending::begin(&tree, self.job, mode, self.task.grace));
    }

    /// A daemon that a command has detached for itself, as `ssh-agent` does, is not among them.
    fn started_in_background(&self, tree: &Tree) -> Vec<Stat> {
        let Some((command, setups)) = self.sessions.split_last() else { return Vec::new() };
        let is_it = |stat: &Stat| {
            let is_from_setup = setups.contains(&stat.session) || self.background.from_setup.contains(&stat.pid);
            stat.session == *command || (stopping::was_put_in_background(stat) && !is_from_setup)
        };
        let children = tree.children(std::process::id() as i32);
        children.into_iter().filter_map(|child| identity::stat(child.pid)).filter(is_it).collect()
    }

    /// One of its processes stands for the task, in place of the script that has gone.
    fn announce_work(&mut self) {
        if let Some(&pid) = self.background.awaited.first() {
            self.announce_as(pid);
            let report = self.outcome.report.as_deref().cloned().unwrap_or_default();
            self.news.push(FromWorker::Reported(Box::new(StepReport { activity: Some(WAITING.into()), ..report })));
        }
    }
}
