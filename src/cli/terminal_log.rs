//! A log as a person reads it: with its attempts told apart, and a tail without old frames.

use std::time::Duration;

use super::logs::copy_parts;
use super::members::next_page;
use super::output::Failure;
use super::session::Session;
use super::user_terminal::{self, show_log};
use crate::model::sweep;
use crate::model::text::printable;
use crate::store::logs::PIECE;
use crate::{Job, JobKind, JobRef, LogQuery, MemberRange};

/// How long output waits to learn which attempt it is from, should the agent be slow.
const ATTEMPT_PATIENCE: Duration = Duration::from_millis(500);
const ATTEMPT_POLL: Duration = Duration::from_millis(2);
/// A longer line is shown as it comes.
const LONGEST_FRAME: usize = 64 * 1024;

/// Returns how the job ended, if it was followed.
pub async fn show(session: &Session, id: JobRef, query: LogQuery) -> Result<Option<Job>, Failure> {
    let job = session.call(async |client| client.job(id).await).await?;
    let _loan = user_terminal::Loan;
    let mut screen = Screen { is_mid_line: false, frames: query.tail.map(|_| LastFrames::default()) };
    if job.kind == JobKind::Single || query.tail.is_some() || query.attempt.is_some() {
        return show_one(session, job, query, &mut screen).await;
    }
    // Each member has attempts of its own.
    let mut rest = Some(MemberRange::all_of(id.id));
    while let Some(members) = next_page(session, &mut rest).await? {
        for member in members {
            if member.started_at.is_some() || (query.follow && !member.state.is_final()) {
                if job.kind == JobKind::Array {
                    let values = sweep::described(&member.values);
                    screen.heading(&format!(
                        "--- {} ---",
                        printable(format!("job {} {values}", member.reference()).trim_end())
                    ))?;
                }
                show_one(session, member, query, &mut screen).await?;
            }
        }
    }
    Ok(if query.follow { Some(session.wait(async |client| client.wait(id).await).await?) } else { None })
}

/// For each member that has begun: its id, its values and its last line that is not blank, with tabs between them.
pub async fn last_lines(session: &Session, id: JobRef) -> Result<(), Failure> {
    let job = session.call(async |client| client.job(id).await).await?;
    if job.kind == JobKind::Single {
        return show_last_lines(session, &[job]).await;
    }
    // A rerun also shows what earlier jobs ran.
    let has_begun = job.started_at.is_some() || job.rerun_of.is_some();
    let mut rest = has_begun.then(|| MemberRange::all_of(id.id));
    while let Some(members) = next_page(session, &mut rest).await? {
        show_last_lines(session, &members).await?;
    }
    Ok(())
}

async fn show_last_lines(session: &Session, members: &[Job]) -> Result<(), Failure> {
    for member in members.iter().filter(|member| member.started_at.is_some()) {
        let mut frames = LastFrames::default();
        let mut line = Vec::new();
        let query = LogQuery { tail: Some(20), ..LogQuery::default() };
        copy_parts(session, member.reference(), query, async |_, bytes| {
            line.extend(frames.push(bytes));
            Ok(())
        })
        .await?;
        line.extend(frames.line);
        let values = Some(sweep::described(&member.values)).filter(|values| !values.is_empty());
        let label = format!(
            "{}\t{}",
            member.reference(),
            values.map_or(String::new(), |values| format!("{}\t", printable(&values)))
        );
        let mut line =
            line.rsplit(|&byte| byte == b'\n').find(|line| !line.trim_ascii().is_empty()).unwrap_or_default().to_vec();
        line.retain(|&byte| byte != b'\r');
        show_log(&[label.as_bytes(), &line, b"\n"].concat())?;
    }
    Ok(())
}

async fn show_one(
    session: &Session,
    mut job: Job,
    query: LogQuery,
    screen: &mut Screen,
) -> Result<Option<Job>, Failure> {
    let id = job.reference();
    let has_headings = job.kind == JobKind::Single && query.attempt.is_none();
    let mut attempts_shown = None;
    let show_part = async |offset: u64, bytes: &[u8]| {
        if has_headings && !job.state.is_final() {
            let _ = tokio::time::timeout(ATTEMPT_PATIENCE, refresh(session, &mut job)).await;
        }
        let starts = job.attempts.iter().map(|attempt| attempt.log_offset).filter(|_| has_headings);
        // A tail begins in the middle of an attempt, and says nothing of those before it.
        let first = *attempts_shown.get_or_insert_with(|| match query.tail {
            Some(_) => {
                starts.clone().filter(|start| start.is_none_or(|start| start <= offset)).count().saturating_sub(1)
            }
            None => 0,
        });
        let mut shown = 0;
        for (position, start) in starts.enumerate().skip(first) {
            let Some(start) = start.map(|start| start.saturating_sub(offset) as usize) else { continue };
            if start >= bytes.len() {
                break;
            }
            screen.write(&bytes[shown..start.max(shown)])?;
            shown = start.max(shown);
            if job.attempts.len() > 1 {
                screen.heading(&heading(&job, position))?;
            }
            attempts_shown = Some(position + 1);
        }
        screen.write(&bytes[shown..])?;
        // After a full piece, more is on its way.
        if query.follow && (bytes.len() as u64) < PIECE { screen.flush() } else { Ok(()) }
    };
    let ended = copy_parts(session, id, query, show_part).await?;
    screen.flush().map(|()| ended)
}

/// Returns once it is known where the latest attempt begins, which the agent hears a moment after its
/// first output. While there is no agent, no attempt begins.
async fn refresh(session: &Session, job: &mut Job) -> Option<()> {
    loop {
        *job = session.connected()?.job(job.reference()).await.ok()?;
        if job.attempts.last().is_none_or(|last| last.log_offset.is_some() || last.state.is_final()) {
            return Some(());
        }
        tokio::time::sleep(ATTEMPT_POLL).await;
    }
}

fn heading(job: &Job, position: usize) -> String {
    let before = position.checked_sub(1).and_then(|before| job.attempts.get(before)?.reason.as_deref());
    let cause = before.map_or(String::new(), |reason| format!(" (attempt {position}: {})", printable(reason)));
    format!("--- job {}, attempt {}{cause} ---", job.reference(), position + 1)
}

struct Screen {
    is_mid_line: bool,
    frames: Option<LastFrames>,
}

impl Screen {
    fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        if let Some(&last) = bytes.last() {
            self.is_mid_line = last != b'\n';
        }
        match &mut self.frames {
            Some(frames) => show_log(&frames.push(bytes)),
            None => show_log(bytes),
        }
    }

    fn flush(&mut self) -> Result<(), Failure> {
        self.frames.as_mut().map_or(Ok(()), |frames| show_log(&std::mem::take(&mut frames.line)))
    }

    fn heading(&mut self, text: &str) -> Result<(), Failure> {
        let end_of_line = if self.is_mid_line { "\n" } else { "" };
        self.write(format!("{end_of_line}{text}\n").as_bytes())
    }
}

/// Of a line that is redrawn with carriage returns, keeps what was drawn last.
#[derive(Default)]
struct LastFrames {
    line: Vec<u8>,
}

impl LastFrames {
    /// Returns what no later byte can draw over.
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut settled = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(piece);
            let mut frame_end = self.line.len();
            while let Some(start) = memchr::memrchr(b'\r', &self.line[..frame_end]) {
                if draws_text(&self.line[start..frame_end]) {
                    self.line.drain(..start);
                    break;
                }
                frame_end = start;
            }
            if piece.ends_with(b"\n") || self.line.len() > LONGEST_FRAME {
                settled.append(&mut self.line);
            }
        }
        settled
    }
}

/// A frame may hold only escape codes, such as one that resets the colour.
fn draws_text(frame: &[u8]) -> bool {
    frame.split(|&byte| byte == 0x1b).enumerate().any(|(position, piece)| {
        let code_end = if position == 0 { Some(0) } else { piece.iter().position(u8::is_ascii_alphabetic) };
        code_end.is_some_and(|end| piece[end + 1..].iter().any(|byte| !byte.is_ascii_control()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_keeps_its_last_frame_wherever_the_log_is_cut() {
        let log = b"plain\r\n\r1%\r2%\r3%\n10%\r20%\r\nkept\r\x1b[0m\n\ra\rb\r";
        for size in 1..log.len() {
            let mut frames = LastFrames::default();
            let settled: Vec<u8> = log.chunks(size).flat_map(|piece| frames.push(piece)).collect();
            assert_eq!([settled, frames.line].concat(), b"plain\r\n\r3%\n\r20%\r\nkept\r\x1b[0m\n\rb\r");
        }
    }
}
