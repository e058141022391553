//! Running a tool for as long as it moves data.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use crate::process::patience::Patience;
use crate::process::sys;
use crate::process::tree;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A tool that only tries again, or says how far it is, moves less than this.
const NOISE: u64 = 16 << 10;

/// Hands on each line of its stderr. It is killed if it stands still, which is an error, or after `enough`, which is not.
pub fn watch(
    mut child: Child,
    patience: Patience,
    enough: Option<Duration>,
    mut hear: impl FnMut(&[u8]),
) -> io::Result<Option<ExitStatus>> {
    let mut stderr = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let (began, mut progress, mut moved) = (Instant::now(), patience.progress(), 0);
    let (mut unheard, mut piece) = (Vec::new(), [0; 4096]);
    loop {
        if sys::readable([Some(stderr.as_fd())], Some(LOOK_EVERY)) == [true] {
            let count = stderr.read(&mut piece)?;
            unheard.extend(&piece[..count]);
            let whole =
                if count == 0 { unheard.len() } else { memchr::memrchr(b'\n', &unheard).map_or(0, |at| at + 1) };
            for line in unheard.drain(..whole).as_slice().split_inclusive(|&byte| byte == b'\n') {
                hear(line.trim_ascii_end());
            }
            if count == 0 {
                return Ok(Some(patience.wait(child)?.status));
            }
        }
        let counts = tree::traffic(child.id() as i32).flatten().map(|io| io.rchar + io.wchar);
        let now = counts.reduce(u64::saturating_add).unwrap_or(moved + NOISE);
        if now.abs_diff(moved) >= NOISE {
            moved = now;
        }
        let stalled = progress.note(moved);
        if stalled.is_err() || enough.is_some_and(|enough| began.elapsed() > enough) {
            let ended = Patience { limit: Duration::ZERO, ..patience }.wait(child);
            return ended.map(|ended| Some(ended.status)).or(stalled.map(|()| None));
        }
    }
}
