//! What the tests share.

mod cgroup;
mod command;
mod process;
mod sandbox;

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cgroup::Cgroup;
pub use command::{Finished, Running};
pub use nix::sys::signal::Signal;
pub use process::Process;
pub use sandbox::{NOBODY, Sandbox};
pub use serde_json::{Value, json};

/// How long anything may take. It is far below the grace periods that tests must not sit out.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Unwraps what a test needs from the machine, or skips the test.
macro_rules! require {
    ($needed:expr) => {
        match $needed {
            Ok(value) => value,
            Err(lack) => return $crate::harness::skip(lack),
        }
    };
}

/// Makes tests of functions that take a sandbox: with and without cgroups, as this user and as another.
macro_rules! in_every_setting {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use $crate::harness::Sandbox;

            #[test]
            fn without_cgroups() {
                super::$name(&Sandbox::new());
            }

            #[test]
            fn with_cgroups() {
                super::$name(&require!(Sandbox::new().with_cgroups()));
            }

            #[test]
            fn unprivileged_without_cgroups() {
                super::$name(&Sandbox::new().unprivileged());
            }

            #[test]
            fn unprivileged_with_cgroups() {
                super::$name(&require!(Sandbox::new().with_cgroups()).unprivileged());
            }
        }
    )*};
}

/// Builds one of the tests' C programs.
pub fn compiled(source: &str) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/binary").join(source);
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(source.file_stem().unwrap());
    let fresh = program.with_extension(std::process::id().to_string());
    let built = std::process::Command::new("cc").arg(source).args(["-pthread", "-o"]).arg(&fresh).status();
    assert!(built.expect("a C compiler").success());
    std::fs::rename(fresh, &program).unwrap();
    program
}

/// A size that the environment may raise.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

pub fn skip(lack: impl Display) {
    assert!(std::env::var("HEADLET_TEST_STRICT").as_deref() != Ok("1"), "this test needs {lack}");
    // Unlike `eprintln!`, this is not captured.
    let _ = writeln!(std::io::stderr(), "skipped {}: it needs {lack}", std::thread::current().name().unwrap_or("?"));
}

pub fn root() -> Result<(), String> {
    if nix::unistd::geteuid().is_root() { Ok(()) } else { Err("root".into()) }
}

/// Whether root can use `unshare` with these flags.
pub fn namespaces(flags: &[&str]) -> Result<(), String> {
    root()?;
    let works = std::process::Command::new("unshare").args(flags).arg("true").output();
    if works.is_ok_and(|output| output.status.success()) { Ok(()) } else { Err(format!("unshare {}", flags.join(" "))) }
}

fn poll<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match look() {
            None if start.elapsed() < PATIENCE => {
                std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)));
            }
            found => return found,
        }
    }
}

/// Waits for a value.
#[track_caller]
pub fn awaited<T>(what: impl Display, look: impl FnMut() -> Option<T>) -> T {
    let Some(found) = poll(look) else { panic!("gave up waiting for {what}") };
    found
}

/// Waits for a condition.
#[track_caller]
pub fn eventually(what: impl Display, mut holds: impl FnMut() -> bool) {
    awaited(what, || holds().then_some(()));
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

#[track_caller]
pub fn assert_reason(job: &Value, part: &str) {
    assert!(job["reason"].as_str().is_some_and(|reason| reason.contains(part)), "{part:?} is not the reason in {job}");
}

#[track_caller]
pub fn assert_ended(job: &Value, state: &str, exit_code: i32) {
    assert!(job["state"] == state && job["exit_code"] == exit_code, "expected {state} with {exit_code}: {job}");
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    let Some(items) = value.as_array() else { panic!("not an array: {value}") };
    items
}

/// One text field of each object in an array.
#[track_caller]
pub fn column(value: &Value, field: &str) -> Vec<String> {
    list(value).iter().map(|item| item[field].as_str().unwrap_or_default().to_owned()).collect()
}

#[track_caller]
pub fn time(value: &Value) -> std::time::SystemTime {
    humantime::parse_rfc3339(value.as_str().expect("a time")).expect("RFC 3339")
}
