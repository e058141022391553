//! Drives the real binary with real processes.
//!
//! Each test has a [`harness::Sandbox`] of its own, and fails if anything started in it outlives it.
//! A test that needs root, a namespace, a cgroup or sshd says that it is skipped when it lacks one;
//! with `HEADLET_TEST_STRICT=1` it fails instead.

#[macro_use]
mod harness;

mod access;
mod agent;
mod arrays;
mod autostop;
mod backups;
mod bashrc;
mod cancel;
mod commands;
mod containment;
mod cost;
mod damage;
#[cfg(feature = "dashboard")]
mod dashboard;
mod dependencies;
#[cfg(all(feature = "dashboard", feature = "skypilot"))]
mod docs;
mod edits;
mod enforcement;
mod faults;
mod file_mounts;
mod fit;
mod folders;
mod full_disk;
mod gangs;
mod gpus;
mod hints;
mod history;
mod interactive;
mod kill_modes;
mod leases;
mod limits;
mod logs;
mod maintenance;
mod on_end;
mod output;
mod ownership;
mod policy;
mod pools;
mod preemption;
mod reapers;
mod reloads;
mod requests;
mod reruns;
mod restart;
mod retries;
mod scheduling;
mod secrets;
mod serve;
mod settings;
mod sharing;
#[cfg(feature = "skypilot")]
mod skylet;
mod snapshot_code;
mod snapshots;
mod storage;
mod strain;
mod surroundings;
mod sweeps;
mod task_files;
mod terminal;
mod upgrade;
mod upkeep;
