//! A progress bar on one line of stderr. indicatif's would make every command load libm.

use std::io::{Write, stderr};

const WIDTH: u64 = 24;
const ERASE_LINE: &str = "\r\x1b[K";

/// It is erased when it is dropped.
#[derive(Default)]
pub struct Bar {
    is_shown: bool,
}

impl Bar {
    pub fn show(&mut self, done: u64, total: u64, message: &str) {
        if std::env::var("TERM").is_ok_and(|terminal| terminal != "dumb") {
            let columns = rustix::termios::tcgetwinsize(stderr()).map_or(0, |size| size.ws_col);
            let _ = stderr().write_all(format!("{ERASE_LINE}{}", line(done, total, message, columns)).as_bytes());
            self.is_shown = true;
        }
    }

    pub fn erase(&mut self) {
        if std::mem::take(&mut self.is_shown) {
            let _ = stderr().write_all(ERASE_LINE.as_bytes());
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.erase();
    }
}

/// A line that wrapped could not be drawn over. A terminal that has no size says 0.
fn line(done: u64, total: u64, message: &str, columns: u16) -> String {
    let cells = (0..WIDTH).map(|cell| if (cell + 1) * total <= done * WIDTH { '█' } else { '░' });
    let room = usize::from(columns.checked_sub(1).unwrap_or(79));
    cells.chain(format!(" {done}/{total} {message}").chars()).take(room).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_fits_its_terminal() {
        assert_eq!(super::line(1, 4, "2 running", 0), "██████░░░░░░░░░░░░░░░░░░ 1/4 2 running");
        assert_eq!(super::line(4, 4, "done", 29), "████████████████████████ 4/4");
    }
}
