//! Turning a log's bytes, cut anywhere, into the text that SkyPilot's clients expect.

/// What a driver prints before the line that holds this is not for the user.
pub const START_MARK: &[u8] = b"Waiting for task resources on ";
/// Of a line that may yet turn out to hold the mark.
const LINE_KEPT: usize = 64 * 1024;

#[derive(Debug, Default)]
pub struct Transcript {
    has_begun: bool,
    /// As Python does when it reads a whole file as text.
    returns_become_newlines: bool,
    /// The line so far, before the mark; after it, the start of a character.
    held: Vec<u8>,
    after_return: bool,
}

impl Transcript {
    pub fn new(has_begun: bool, returns_become_newlines: bool) -> Self {
        Self { has_begun, returns_become_newlines, ..Self::default() }
    }

    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        if !self.has_begun {
            let mark = memchr::memmem::find(&self.held, START_MARK);
            let before = &self.held[..mark.unwrap_or(self.held.len())];
            let line = memchr::memrchr2(b'\n', b'\r', before).map_or(0, |end| end + 1);
            self.held.drain(..line.max(before.len().saturating_sub(LINE_KEPT)));
            self.has_begun = mark.is_some();
        }
        let is_cut = |invalid: &&[u8]| str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
        let cut = self.held.utf8_chunks().last().map(|chunk| chunk.invalid()).filter(is_cut).map_or(0, <[u8]>::len);
        self.take(self.held.len() - cut)
    }

    pub fn finish(&mut self) -> String {
        self.take(self.held.len())
    }

    fn take(&mut self, length: usize) -> String {
        if !self.has_begun || length == 0 {
            return String::new();
        }
        let text = String::from_utf8_lossy(self.held.drain(..length).as_slice()).into_owned();
        if !self.returns_become_newlines {
            return text;
        }
        let after_return = std::mem::replace(&mut self.after_return, text.ends_with('\r'));
        text.strip_prefix('\n').filter(|_| after_return).unwrap_or(&text).replace("\r\n", "\n").replace('\r', "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The same, wherever the bytes are cut.
    fn read(log: &[u8], returns_become_newlines: bool) -> String {
        let in_pieces = |size| {
            let mut transcript = Transcript::new(false, returns_become_newlines);
            log.chunks(size).map(|piece| transcript.push(piece)).collect::<String>() + &transcript.finish()
        };
        for size in 1..log.len() {
            assert_eq!(in_pieces(size), in_pieces(log.len()), "{size} at a time");
        }
        in_pieces(log.len())
    }

    #[test]
    fn it_begins_with_the_line_that_holds_the_mark() {
        let log = "noise\n├── Waiting for task resources on 1 node.\né\r\n50%\r100%";
        assert_eq!(read(log.as_bytes(), false), log["noise\n".len()..]);
        assert_eq!(read(log.as_bytes(), true), "├── Waiting for task resources on 1 node.\né\n50%\n100%");
        assert_eq!(read(b"noise\nand more", false), "");
    }

    #[test]
    fn bytes_that_are_not_text_are_replaced() {
        let text = read(b"Waiting for task resources on \xff\xc3 ok \xe2\x82", false);
        assert_eq!(text, "Waiting for task resources on \u{fffd}\u{fffd} ok \u{fffd}");
    }
}
