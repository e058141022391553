//! This command's input, on its way to a job.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot};

use super::send;
use crate::cli::session::Session;
use crate::model::error::{Doing, Error, Result};
use crate::{Input, JobId};

/// Ctrl-], which `d` must follow. A program such as vim may have asked the terminal for one of the longer forms.
const ESCAPES: [&[u8]; 3] = [b"\x1d", b"\x1b[27;5;93~", b"\x1b[93;5u"];
const CTRL_C: &[u8] = b"\x03";
const TIME_FOR_LAST_KEYS: Duration = Duration::from_millis(100);
/// Ctrl-C overtakes keys that the job has not taken for this long.
const STUCK_AFTER: Duration = Duration::from_millis(500);
const PIECE: usize = 256 << 10;

type Pieces = mpsc::Receiver<io::Result<Vec<u8>>>;

/// Returns only if the user asks to leave, or for an error.
pub async fn pass_input_on(session: &Session, id: JobId, is_typed: bool, passes_end_on: bool) -> Result<()> {
    // Keys are read on while the job takes none, so that the user can always leave.
    let (sender, mut pieces) = mpsc::channel(if is_typed { Semaphore::MAX_PERMITS } else { 1 });
    let (leave, leaves) = oneshot::channel();
    // Making stdin non-blocking would change it for the shell too.
    std::thread::spawn(move || read_stdin(&sender, is_typed).then(|| leave.send(())));
    let passing = async {
        let mut waiting = VecDeque::new();
        while let Some(piece) = next_piece(&mut waiting, &mut pieces).await.transpose().doing("read stdin")? {
            tokio::select! {
                sent = send(session, id, Input::of(piece)) => match sent {
                    // It is over, and its log says how.
                    Err(Error::WrongState { .. }) => break,
                    sent => sent?,
                },
                Some(()) = skip_to_ctrl_c(&mut waiting, &mut pieces), if is_typed => {}
            }
        }
        if passes_end_on {
            let _ = send(session, id, Input::end()).await;
        }
        std::future::pending().await
    };
    let leaving = async {
        leaves.await.ok()?;
        tokio::time::sleep(TIME_FOR_LAST_KEYS).await;
        Some(())
    };
    tokio::select! {
        failed = passing => failed,
        Some(()) = leaving => Ok(()),
    }
}

async fn next_piece(waiting: &mut VecDeque<io::Result<Vec<u8>>>, pieces: &mut Pieces) -> Option<io::Result<Vec<u8>>> {
    match waiting.pop_front() {
        None => pieces.recv().await,
        next => next,
    }
}

/// Returns once a Ctrl-C has been typed behind keys that are stuck, and is the next to be sent.
async fn skip_to_ctrl_c(waiting: &mut VecDeque<io::Result<Vec<u8>>>, pieces: &mut Pieces) -> Option<()> {
    tokio::time::sleep(STUCK_AFTER).await;
    // Reading stops at a Ctrl-C, so only the last piece can be one.
    while !matches!(waiting.back(), Some(Ok(keys)) if keys == CTRL_C) {
        waiting.push_back(pieces.recv().await?);
    }
    waiting.drain(..waiting.len() - 1);
    Some(())
}

/// Says whether it ended because the user asks to leave.
fn read_stdin(out: &mpsc::Sender<io::Result<Vec<u8>>>, is_typed: bool) -> bool {
    let mut buffer = vec![0; PIECE];
    let mut escape = None;
    loop {
        let mut piece = match io::stdin().read(&mut buffer) {
            Ok(0) => return false,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            read => read.map(|count| buffer[..count].to_vec()),
        };
        let leaves = is_typed && piece.as_mut().is_ok_and(|keys| take_escapes(keys, &mut escape));
        let has_failed = piece.is_err();
        if out.blocking_send(piece).is_err() || has_failed || leaves {
            return leaves;
        }
    }
}

/// Says whether the keys ask to leave, and keeps those that are for the job. `held` is a Ctrl-] that came last.
fn take_escapes(keys: &mut Vec<u8>, held: &mut Option<&'static [u8]>) -> bool {
    let typed = std::mem::take(keys);
    let mut rest = &typed[..];
    while let Some(&key) = rest.first() {
        if let Some(length) = held.and_then(|_| release_length(rest)) {
            rest = &rest[length..];
            continue;
        }
        let escape = ESCAPES.into_iter().find(|escape| rest.starts_with(escape));
        match (held.take(), escape) {
            (Some(_), None) if key == b'd' => return true,
            (Some(before), None) => keys.extend(before.iter().chain([&key])),
            (Some(before), Some(_)) => keys.extend(before),
            (None, Some(_)) => *held = escape,
            (None, None) => keys.push(key),
        }
        rest = &rest[escape.map_or(1, <[u8]>::len)..];
    }
    false
}

/// Of the report that a key was let go, if the keys begin with one.
fn release_length(keys: &[u8]) -> Option<usize> {
    let length = keys.strip_prefix(b"\x1b[")?.iter().position(u8::is_ascii_alphabetic)? + 3;
    keys[..length].ends_with(b":3u").then_some(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn typed(pieces: &[&str]) -> (String, bool) {
        let (mut held, mut passed) = (None, Vec::new());
        let leaves = pieces.iter().any(|piece| {
            let mut keys = piece.as_bytes().to_vec();
            let leaves = take_escapes(&mut keys, &mut held);
            passed.extend(keys);
            leaves
        });
        (String::from_utf8(passed).unwrap(), leaves)
    }

    #[test]
    fn each_form_of_the_escape_leaves_and_other_keys_pass() {
        assert_eq!(typed(&["a\x1d", "db"]), ("a".into(), true));
        assert_eq!(typed(&["\x1b[27;5;93~", "d"]), (String::new(), true));
        assert_eq!(typed(&["\x1b[93;5u", "\x1b[93;5:3u", "d"]), (String::new(), true));
        assert_eq!(typed(&["\x1d\x1dd", "\x1dx\x1b[A"]), ("\x1dd\x1dx\x1b[A".into(), false));
    }
}
