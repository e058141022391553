//! A signal that tells a job that its time limit is near.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::time::parse_duration;
use super::{ParseError, serde_as_text};

/// A signal for the user's program, some time before its time limit. It is written `USR1@60s`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Warning {
    pub(crate) signal: Signal,
    pub(crate) before: Duration,
}

impl Warning {
    /// The signal's number.
    pub fn signal(&self) -> i32 {
        self.signal as i32
    }

    /// How long before the time limit it is sent.
    pub fn before(&self) -> Duration {
        self.before
    }
}

impl FromStr for Warning {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (name, before) =
            text.split_once('@').ok_or_else(|| ParseError::new(text, "a signal and a time, such as USR1@60s"))?;
        let signal = match name.parse::<i32>() {
            Ok(number) => Signal::try_from(number),
            Err(_) => format!("SIG{}", name.to_ascii_uppercase().trim_start_matches("SIG")).parse(),
        };
        match signal {
            Ok(Signal::SIGKILL | Signal::SIGSTOP) | Err(_) => {
                Err(ParseError::new(name, "a signal that a program can handle, such as USR1, TERM or INT"))
            }
            Ok(signal) => Ok(Self { signal, before: parse_duration(before)? }),
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let before = humantime::format_duration(self.before).to_string().replace(' ', "");
        write!(f, "{}@{before}", self.signal.as_str().trim_start_matches("SIG"))
    }
}
serde_as_text!(Warning);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_read_as_people_write_it_and_reads_back() {
        for text in ["USR1@90s", "SIGUSR1@1m30s", "usr1@90000ms", "10@90s"] {
            let warning: Warning = text.parse().unwrap();
            assert_eq!(warning.to_string(), "USR1@1m30s");
        }
        let long: Warning = "TERM@400d1ms".parse().unwrap();
        assert_eq!(long.to_string().parse(), Ok(long));
        for text in ["USR1", "USR1@60", "KILL@1s", "USR9@1s", "@1s", "0@1s"] {
            assert!(text.parse::<Warning>().is_err(), "{text}");
        }
    }
}
