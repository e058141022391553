//! Named places at which a debug build can be made to die, for the fault tests.

/// Each is a moment at which the store and the world disagree.
pub const POINTS: [&str; 7] = [
    "before-commit",
    "after-commit",
    "before-launch",
    "after-launch",
    "before-release",
    "after-release",
    "after-record",
];

/// Kills the agent if `HEADLET_CRASH_AT` is `POINT:N`, and this is the Nth time here.
#[inline]
pub fn point(name: &str) {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicU32, Ordering};

    static WANTED: LazyLock<Option<(String, AtomicU32)>> = LazyLock::new(|| {
        let text = std::env::var("HEADLET_CRASH_AT").ok()?;
        text.split_once(':').and_then(|(point, times)| Some((point.into(), AtomicU32::new(times.parse().ok()?))))
    });
    debug_assert!(POINTS.contains(&name));
    let is_due = |(point, left): &(String, AtomicU32)| point == name && left.fetch_sub(1, Ordering::Relaxed) == 1;
    if cfg!(debug_assertions) && WANTED.as_ref().is_some_and(is_due) {
        let _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL);
    }
}
