//! Finding and ending the processes of a Ray-driven job, which are in no tree of ours.
//!
//! The user's command is a child of a Ray worker. Whatever it starts carries the job's id in its
//! environment, or descends from something that does.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::Signal;
use procfs::process::Stat;

use super::controller::signs;
use super::model::job::{SkyJob, driver_mark};
use super::node::{Node, boot_time};
use crate::model::ids::ProcessId;
use crate::process::identity::{self, Process};
use crate::process::outsiders::Outsiders;
use crate::process::patience::Patience;
use crate::process::tree::{self, Tree};

pub const JOB_VARIABLE: &str = "SKYPILOT_INTERNAL_JOB_ID";
/// In the command line of each of the daemons of SkyPilot's own Ray.
pub const RAYS_FOLDER: &str = "/ray_skypilot";
/// The boot time is in whole seconds, and the wall clock may have been set since.
const CLOCK_SLACK: f64 = 2.0;
pub const KILL_PATIENCE: Duration = Duration::from_secs(10);
/// Beyond the grace period.
const OTHER_NODES: Patience = Patience::seconds(60, "Ray");
const ON_OTHER_NODES: &str = include_str!("strays.py");

/// A driver's shell, and the process group that it shares with Python.
pub struct Driver {
    pub shell: Process,
    group: i32,
    session: i32,
}

impl Driver {
    /// The job's driver, if it is alive. A stored pid may be a stranger's by now, but not the mark.
    pub fn of(job: &SkyJob) -> Option<Self> {
        Self::open_if(job.pid, || identity::is_marked_once_started(job.pid, &driver_mark(job.id)))
    }

    pub fn open_if(pid: i32, is_ours: impl FnOnce() -> bool) -> Option<Self> {
        let mut place = (0, 0);
        let shell = Process::open_if(pid, |stat| {
            place = (stat.pgrp, stat.session);
            is_ours()
        })?;
        Some(Self { shell, group: place.0, session: place.1 })
    }

    pub fn ask_to_end(&self) {
        let group = identity::Group::led_by(self.group).filter(|_| self.shell.is_alive());
        if let Some(group) = group {
            group.signal(Signal::SIGTERM);
        }
    }

    fn includes(&self, stat: &Stat) -> bool {
        (stat.pgrp, stat.session) == (self.group, self.session) && stat.starttime >= self.shell.id.start_ticks
    }
}

/// As [`end_here`], and at the same time on the cluster's other nodes.
pub fn end(node: &Node, job: &SkyJob, driver: Option<&Driver>, grace: Duration) {
    let has_others = node.described("max_workers").is_some_and(|count| count != "0") && signs::sign(node).is_none();
    let mut python = node.python(&["-c", ON_OTHER_NODES, &job.id.to_string(), &grace.as_secs_f64().to_string()]);
    let elsewhere = has_others.then(|| python.stdout(Stdio::null()).stderr(Stdio::null()).spawn());
    end_here(node, job, driver, grace);
    let patience = Patience { limit: grace + OTHER_NODES.limit, ..OTHER_NODES };
    let ended = elsewhere.map(|python| python.and_then(|python| patience.wait(python)));
    if ended.is_some_and(|ended| !ended.is_ok_and(|ended| ended.status.success())) {
        eprintln!("headlet: Ray did not reach the other nodes, so processes of this job may be left on them");
    }
}

/// Sends TERM to the driver's group and to the job's processes on this node, and KILL after
/// `grace`. Returns when they are gone, or when KILL has had its time.
pub fn end_here(node: &Node, job: &SkyJob, driver: Option<&Driver>, grace: Duration) {
    // Controllers carry the id of the job that started them, and serve all later ones.
    let ends_strays = signs::sign(node).is_none();
    let mut known = HashSet::new();
    Outsiders { grace, asks_latecomers: true, patience: KILL_PATIENCE }.end(|_| {
        let found = find(job, driver, &known, ends_strays);
        known.extend(&found);
        found
    });
}

/// `known` were found before, and stay the job's even if their parents have gone since.
fn find(job: &SkyJob, driver: Option<&Driver>, known: &HashSet<ProcessId>, ends_strays: bool) -> Vec<ProcessId> {
    // What was there before the job, as SkyPilot's Ray was, is not the job's whatever it carries.
    let since_boot = job.submitted_at - boot_time().unwrap_or(0) as f64 - CLOCK_SLACK;
    let earliest = (since_boot * procfs::ticks_per_second() as f64) as u64;
    let me = std::process::id() as i32;
    let user = nix::unistd::geteuid();
    let id = job.id.to_string();
    let is_candidate = |stat: &Stat| {
        let owner = || std::fs::metadata(format!("/proc/{}", stat.pid)).map(|process| process.uid());
        stat.pid != me
            && identity::is_live(stat)
            && stat.starttime >= earliest
            && owner().is_ok_and(|owner| user.is_root() || owner == user.as_raw())
    };
    let candidates: HashMap<i32, Stat> = tree::all_processes().filter(is_candidate).map(|it| (it.pid, it)).collect();
    let claim = |stat: &Stat| {
        let environment = identity::environment(stat.pid);
        // A job of headlet's own may have been submitted from this one, or have the same number.
        let is_headlets = environment.get("HEADLET_JOB_ID").is_some() || stat.comm.starts_with("headlet");
        match environment.get(JOB_VARIABLE) {
            _ if is_headlets || identity::is_marked(stat.pid, RAYS_FOLDER) => Some(false),
            carried => carried.map(|carried| *carried == *id),
        }
    };
    let is_root = |stat: &&Stat| {
        // A Ray worker is the job's only if the job's own Ray started it, and then it is found below that.
        known.contains(&identity::id_of(stat)) || (claim(stat) == Some(true) && !identity::is_marked(stat.pid, "ray::"))
    };
    let (tree, mut next): (_, Vec<&Stat>) =
        (Tree::now(), candidates.values().filter(|stat| ends_strays && is_root(stat)).collect());
    let mut found = HashSet::new();
    while let Some(stat) = next.pop() {
        if found.insert(identity::id_of(stat)) {
            let children = tree.children(stat.pid).into_iter().filter_map(|child| candidates.get(&child.pid));
            next.extend(children.filter(|child| child.ppid == stat.pid && claim(child) != Some(false)));
        }
    }
    let in_group = candidates.values().filter(|stat| driver.is_some_and(|driver| driver.includes(stat)));
    found.extend(in_group.map(identity::id_of));
    // Parents first: a shell that outlives its child writes `Terminated` in the job's log.
    let mut found = Vec::from_iter(found);
    found.sort_by_key(|process| (process.start_ticks, process.pid));
    found
}
