//! A task's input and output.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use procfs::process::Stat;

use super::{RunningTask, WorkerContext};
use crate::model::input::Stdin;
use crate::model::shell::SHELLS;
use crate::model::task::End;
use crate::process::input::Feed;
use crate::process::output::Output;
use crate::process::tree::Tree;
use crate::process::{identity, program, terminal};

const HANG_UP_POLL: Duration = Duration::from_millis(100);

fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

impl RunningTask {
    pub(super) fn open_streams(&mut self, context: &WorkerContext) -> Result<(), End> {
        let terminal =
            self.open_input(context).map_err(|error| program::cannot("set up the job's input", &error, 1))?;
        let Some(path) = &self.task.log else { return Ok(()) };
        let is_terminal = terminal.is_some();
        let opened = match &self.task.log_target {
            Some(target) => Output::linked(path.as_path(), target.as_path()),
            None => terminal
                .map_or_else(pipe, Ok)
                .and_then(|channel| Output::relayed(path.as_path(), self.task.options.log_limit, channel)),
        };
        match opened {
            Ok(output) => self.output = output,
            // A hook or a stop command must still run when the disk is full.
            Err(_) if !self.task.is_durable() => {}
            Err(error) => return Err(program::cannot("create the job's log", &error, 1)),
        }
        self.outcome.log_offset = self.output.log_size();
        if self.outcome.log_offset != Some(0) {
            self.disk_before = self.output.disk_taken();
        }
        if let Some(relay) = self.output.relay().filter(|_| is_terminal) {
            relay.read_as_terminal();
        }
        Ok(())
    }

    /// Returns the two ends of its terminal again, if it has one.
    fn open_input(&mut self, context: &WorkerContext) -> io::Result<Option<(OwnedFd, OwnedFd)>> {
        let Some((stdin, socket)) = self.task.options.stdin.zip(context.input_socket.as_ref()) else { return Ok(None) };
        let Stdin::Terminal(size) = stdin else {
            let (theirs, ours) = pipe()?;
            self.feed = Some(Feed::new(socket, ours, theirs)?);
            return Ok(None);
        };
        let (ours, theirs) = terminal::open(size)?;
        self.feed = Some(Feed::new(socket, ours.try_clone()?, theirs.try_clone()?)?);
        Ok(Some((ours, theirs)))
    }

    /// Readable when [`pass_output_on`](Self::pass_output_on) has something to do.
    pub fn output(&self) -> Option<BorrowedFd<'_>> {
        self.output.waiting()
    }

    pub fn pass_output_on(&mut self) {
        if let Some(relay) = self.output.relay() {
            relay.pass_on();
        }
    }

    pub fn feed(&self) -> Option<&Feed> {
        self.feed.as_ref()
    }

    pub fn receive_input(&mut self) {
        if let Some(feed) = &mut self.feed {
            feed.receive(self.task.id, self.output.relay());
        }
    }

    pub fn pass_input_on(&mut self) {
        let Some(feed) = &mut self.feed else { return };
        if let Some(keyboard) = &mut feed.keyboard {
            keyboard.ignores_suspend = self.ending.is_some();
        }
        feed.advance();
    }

    /// Undoes Ctrl-S and Ctrl-Z, before the task is told to save. Ctrl-Z has stopped its data loaders too.
    pub(super) fn thaw_terminal(&mut self) {
        let Some(feed) = self.feed.as_ref().filter(|feed| feed.keyboard.is_some()) else { return };
        terminal::restart_output(feed.theirs.as_fd());
        let me = std::process::id() as i32;
        let is_suspended = |stat: Stat| stat.state == 'T' && ![stat.tpgid, stat.session].contains(&stat.pgrp);
        for process in self.tree().descendants(me) {
            if identity::stat(process.pid).is_some_and(is_suspended) {
                process.signal(me, &[Signal::SIGCONT]);
            }
        }
    }

    fn ending_on_a_terminal(&self) -> Option<i32> {
        self.main.filter(|_| self.ending.is_some() && self.feed.as_ref().is_some_and(|feed| feed.keyboard.is_some()))
    }

    pub(super) fn hang_up_due(&self) -> Option<Instant> {
        self.ending_on_a_terminal().map(|_| Instant::now() + HANG_UP_POLL)
    }

    /// An interactive shell ignores TERM. HUP ends it, but it would pass that on to a program that is still saving.
    pub(super) fn hang_up_on_a_lone_shell(&self, tree: &Tree) {
        if self.ending_on_a_terminal().is_none() {
            return;
        }
        let me = std::process::id() as i32;
        let is_it = |stat: Stat| {
            SHELLS.contains(&stat.comm.as_str()) && (stat.sigignore >> (Signal::SIGTERM as u64 - 1)) & 1 == 1
        };
        for process in tree.descendants(me) {
            if identity::stat(process.pid).is_some_and(is_it) && tree.children(process.pid).is_empty() {
                process.signal(me, &[Signal::SIGHUP]);
            }
        }
    }
}
