//! A task's output as SkyPilot logs it: once as it is, and once with a prefix on each line.

/// Of a line that has not ended, before it is passed on anyway.
const LONGEST_HELD: usize = 1 << 20;
/// What `bash -i` says when it has no terminal.
const NOISE: [&str; 2] = ["bash: cannot set terminal process group", "bash: no job control in this shell"];

pub struct Lines {
    prefix: String,
    held: Vec<u8>,
    /// A line was too long to hold, and has its prefix already.
    is_in_a_line: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Logged {
    pub plain: String,
    pub prefixed: String,
}

impl Lines {
    pub fn new(label: &str, pid: u32) -> Self {
        Self { prefix: format!("\x1b[36m({label} pid={pid})\x1b[0m "), held: Vec::new(), is_in_a_line: false }
    }

    /// The lines that these bytes complete. A CR ends one too, once it is known that no LF follows.
    pub fn push(&mut self, bytes: &[u8]) -> Logged {
        let searched = self.held.len().saturating_sub(1);
        self.held.extend_from_slice(bytes);
        let decided = self.held.strip_suffix(b"\r").unwrap_or(&self.held);
        match memchr::memrchr2(b'\n', b'\r', &decided[searched.min(decided.len())..]) {
            Some(end) => self.take(searched + end + 1),
            None if decided.len() > LONGEST_HELD => {
                let starts_a_character = |at: &usize| decided[*at] & 0xc0 != 0x80;
                let last = (decided.len() - 4..decided.len()).rfind(starts_a_character);
                self.take(last.unwrap_or(decided.len()))
            }
            None => Logged::default(),
        }
    }

    pub fn finish(&mut self) -> Logged {
        let mut logged = self.take(self.held.len());
        if std::mem::take(&mut self.is_in_a_line) {
            logged.prefixed.push('\n');
        }
        logged
    }

    fn take(&mut self, length: usize) -> Logged {
        let text = String::from_utf8_lossy(self.held.drain(..length).as_slice()).replace("\r\n", "\n");
        let is_wanted = |line: &&str| !NOISE.iter().any(|noise| line.contains(noise));
        let plain: String = text.split_inclusive(['\n', '\r']).filter(is_wanted).collect();
        let mut prefixed = String::new();
        // As with Ray, frames of a progress bar that arrive together share a prefix.
        for line in plain.split_inclusive('\n') {
            if !std::mem::replace(&mut self.is_in_a_line, !line.ends_with(['\n', '\r'])) {
                prefixed += &self.prefix;
            }
            prefixed += line;
        }
        Logged { plain, prefixed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (String, String) {
        let mut lines = Lines::new("task,", 7);
        let mut all: Vec<_> = pieces.into_iter().map(|piece| lines.push(piece)).collect();
        all.push(lines.finish());
        let prefixed: String = all.iter().map(|logged| &*logged.prefixed).collect();
        (all.iter().map(|logged| &*logged.plain).collect(), prefixed.replace("\x1b[36m(task, pid=7)\x1b[0m ", ">"))
    }

    #[test]
    fn lines_are_the_same_wherever_the_bytes_are_cut() {
        let output = b"bash: no job control in this shell\n\xc3\xa9\r\n\nbad \xff\nlast";
        for size in 1..=output.len() {
            let expected = ("é\n\nbad \u{fffd}\nlast".into(), ">é\n>\n>bad \u{fffd}\n>last\n".into());
            assert_eq!(logged(output.chunks(size)), expected, "{size} at a time");
        }
    }

    #[test]
    fn a_progress_bar_keeps_its_returns_and_is_redrawn_with_the_prefix() {
        let frames = [&b"1%"[..], b"\r2%", b"\r3%\r4%\n"];
        assert_eq!(logged(frames), ("1%\r2%\r3%\r4%\n".into(), ">1%\r>2%\r3%\r4%\n".into()));
    }

    #[test]
    fn an_endless_line_is_passed_on_whole_with_one_prefix() {
        let line = "€".repeat(LONGEST_HELD);
        assert!(logged(line.as_bytes().chunks(65536)) == (line.clone(), format!(">{line}\n")));
        assert!(!Lines::new("", 0).push(line.as_bytes()).plain.is_empty());
    }
}
