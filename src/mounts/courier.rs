//! The process beside a writable mount that says when each file goes to the bucket.
//!
//! rclone would send a file over whatever is there by then. So it is told to wait for years, and this lets each file go
//! once the [referee](super::conflicts) allows. What it cannot deliver stays in the cache, for [`close`](super::close).

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::bucket::{self, CACHE, MOUNTED, Mounted};
use super::cache::{self, OpenNote};
use super::conflicts::{Outgoing, Referee};
use super::control::{Queued, RemoteControl};
use super::plan::{MountPlan, Place, read_json};
use super::prepare::folder_of;
use super::remote::shown;
use super::strays::Strays;
use super::versions::FileVersion;
use crate::model::error::{Doing, Error, Result};
use crate::model::rewriting;
use crate::process::attendant::Attendant;
use crate::process::sys::{self, Signals};

/// In a mount's folder, this names the courier's attendant.
pub const COURIER: &str = "courier";
/// How long rclone is told to wait.
pub const NEVER: Duration = Duration::from_secs(10 * 365 * 86_400);
/// Has it send all that it can, and end. An attendant passes this signal on.
pub const FINISH: Signal = Signal::SIGWINCH;

const RETRY_AFTER: Duration = Duration::from_secs(10);
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));
/// Files are let go only so far ahead of their upload, since the bucket may change meanwhile.
const AHEAD: (usize, u64) = (400, 64 << 20);

pub fn start(plan: &MountPlan, place: usize) -> io::Result<()> {
    let mut courier = Command::new("/proc/self/exe");
    courier.args([rewriting::FLAG, super::DELIVER, &place.to_string()]);
    courier.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null());
    Attendant::start(Some(&mut courier))?.note_in(&folder_of(place, plan).join(COURIER))
}

/// How long a closed file waits, which spares the bucket lock files and temporary names.
pub fn delay_of(place: &Place) -> Result<Duration> {
    let text = place.tuning.get("vfs_write_back").map_or("1s", String::as_str);
    bucket::duration(text)
        .ok_or_else(|| Error::invalid(format_args!("vfs_write_back is {text:?}; write a time such as 5s or 1h")))
}

/// A file that rclone has been told to send.
pub struct Flight {
    pub id: u64,
    pub name: String,
    pub version: FileVersion,
    pub note: OpenNote,
}

struct Courier<'a> {
    plan: &'a MountPlan,
    url: &'a str,
    cache: PathBuf,
    root: &'a Path,
    delay: Duration,
    transfers: usize,
    referee: Referee,
    flights: Vec<Flight>,
    strays: Strays,
    /// The files that could not go at their last try, and when that was.
    refused: HashMap<u64, Instant>,
    /// The conflicts that the log has told of.
    told: HashSet<String>,
    is_finishing: bool,
}

pub fn run(argv: Vec<OsString>) -> Result<i32> {
    let _ = nix::sys::prctl::set_name(c"headlet-courier");
    let signals = Signals::take(&[FINISH]).doing("take signals")?;
    let plan = &MountPlan::read()?;
    let number = argv.first().and_then(|number| number.to_str()?.parse().ok()).unwrap_or(usize::MAX);
    let place = plan.places.get(number).ok_or_else(|| Error::invalid("only a job's mount runs this step"))?;
    let folder = folder_of(number, plan);
    let mounted: Mounted = read_json(&folder.join(MOUNTED))?;
    crate::process::raise_open_files();
    let referee = RemoteControl::of(&folder, bucket::answer_patience(plan))
        .and_then(|control| Referee::new(plan, &folder, &mounted, control));
    let mut courier = Courier {
        plan,
        url: shown(&mounted.remote.url),
        cache: folder.join(CACHE),
        root: mounted.cache_root.as_path(),
        delay: delay_of(place)?,
        transfers: place.tuning.get("transfers").and_then(|count| count.parse().ok()).unwrap_or(4),
        referee: referee.doing("watch the mount's uploads")?,
        flights: Vec::new(),
        strays: Strays::default(),
        refused: HashMap::new(),
        told: HashSet::new(),
        is_finishing: false,
    };
    courier.deliver(&signals);
    Ok(0)
}

impl Courier<'_> {
    fn deliver(&mut self, signals: &Signals) {
        let mut pause = PAUSES.0;
        loop {
            if signals.next().is_some() && !std::mem::replace(&mut self.is_finishing, true) {
                self.refused.clear();
                pause = PAUSES.0;
            }
            let began = Instant::now();
            let queue = self.referee.control.queue();
            // A long queue is read less often.
            let least = PAUSES.0.max(began.elapsed().min(PAUSES.1));
            match queue.and_then(|queue| Ok((self.advance(&queue)?, queue))) {
                Ok((_, queue)) if self.is_finishing && self.is_done(&queue) => return,
                Ok((true, _)) => pause = least,
                Err(error) if self.is_finishing || error.kind() == ErrorKind::ConnectionRefused => {
                    return self.say_of_strays();
                }
                _ => pause = (pause * 2).min(PAUSES.1),
            }
            sys::readable([Some(signals.fd())], Some(pause));
        }
    }

    fn say(&self, line: &str) {
        let _ = writeln!(io::stderr(), "headlet: {}", self.plan.masked(line));
    }

    fn say_of_strays(&self) {
        for name in self.strays.names() {
            self.say(&format!("{name} was removed during its upload, and may still be in {}", self.url));
        }
    }

    /// A file that is still being closed is not in the queue yet.
    fn is_done(&self, queue: &[Queued]) -> bool {
        self.flights.is_empty()
            && self.strays.are_settled()
            && queue.iter().all(|file| self.refused.contains_key(&file.id))
            && cache::unsent(&self.cache, self.root).map_or(true, |unsent| unsent.len() <= queue.len())
    }

    /// Says whether anything moved.
    fn advance(&mut self, queue: &[Queued]) -> io::Result<bool> {
        self.check_renames();
        let by_id: HashMap<u64, &Queued> = queue.iter().map(|file| (file.id, file)).collect();
        self.refused.retain(|id, at| by_id.contains_key(id) && (self.is_finishing || at.elapsed() < RETRY_AFTER));
        let is_over = |flight: &mut Flight| by_id.get(&flight.id).is_none_or(|it| !it.uploading && it.expiry > 0.0);
        let over: Vec<Flight> = self.flights.extract_if(.., is_over).collect();
        let has_moved = !over.is_empty();
        for flight in over {
            // After a failure, rclone would try again by itself in some minutes.
            if by_id.get(&flight.id).is_some_and(|file| file.expiry < NEVER.as_secs_f64() / 2.0) {
                let _ = self.referee.control.send_after(flight.id, NEVER);
                self.refused.insert(flight.id, Instant::now());
            }
            self.conclude(flight);
        }
        let swept = self.strays.sweep(&self.referee, &self.flights, self.is_finishing);
        let has_released = self.release(queue)?;
        swept.map(|()| has_moved || has_released)
    }

    /// What fails here is tried again, at the latest by the closing step.
    fn check_renames(&mut self) {
        let is_sending = |name: &str| self.flights.iter().any(|flight| flight.name == name);
        for name in self.referee.check_renames(is_sending, false).unwrap_or_default() {
            self.say(&format!("a file was renamed to {name} in {}, where it met another version", self.url));
        }
    }

    fn conclude(&mut self, flight: Flight) {
        let note = flight.note.read();
        let stored = note.as_ref().and_then(|note| note.base());
        // The job may have written to it again already.
        let has_arrived = note.as_ref().is_none_or(|note| !note.dirty)
            || stored.as_ref().is_some_and(|stored| stored.is(&flight.version));
        self.referee.end_turn(&flight.name, has_arrived);
        if has_arrived {
            stored.inspect(|stored| self.referee.note_own(stored));
            self.strays.forget(|stray| stray.name == flight.name);
        }
        if !has_arrived || flight.note.name().is_some_and(|name| name != flight.name) {
            self.strays.watch(flight);
        }
    }

    /// The files whose time has come, as many as may be on their way.
    fn pick(&mut self, queue: &[Queued]) -> (Vec<Flight>, Vec<Outgoing>) {
        let (mut flights, mut files) = (Vec::new(), Vec::new());
        let mut bytes: u64 = self.flights.iter().map(|flight| flight.version.size).sum();
        let busy: HashSet<&str> = self.flights.iter().map(|flight| flight.name.as_str()).collect();
        for &Queued { id, ref name, expiry, uploading } in queue {
            let count = busy.len() + flights.len();
            if count >= AHEAD.0 || (count >= self.transfers && bytes >= AHEAD.1) {
                break;
            }
            let is_due = self.is_finishing || NEVER.as_secs_f64() - expiry >= self.delay.as_secs_f64();
            if uploading || !is_due || busy.contains(name.as_str()) || self.refused.contains_key(&id) {
                continue;
            }
            let file = cache::file(&self.cache, self.root, name);
            let found = File::open(&file).and_then(|file| file.metadata());
            let opened = OpenNote::of(&self.cache, self.root, name).ok().and_then(|note| Some((note.read()?, note)));
            let (Ok(found), Some((noted, note))) = (found, opened) else {
                self.refused.insert(id, Instant::now());
                continue;
            };
            if self.referee.take_turn(name) {
                bytes += found.len();
                flights.push(Flight { id, name: name.clone(), version: FileVersion::on_disk(&found), note });
                files.push(Outgoing { name: name.clone(), file, base: noted.base() });
            }
        }
        (flights, files)
    }

    fn release(&mut self, queue: &[Queued]) -> io::Result<bool> {
        let (flights, files) = self.pick(queue);
        let mut verdicts = self.referee.judge(&files).into_iter();
        let mut outcome = Ok(false);
        for (flight, Outgoing { file, .. }) in flights.into_iter().zip(files) {
            // The job went on while the bucket was asked.
            let is_as_judged = file.metadata().is_ok_and(|found| FileVersion::on_disk(&found) == flight.version);
            match verdicts.next().filter(|_| is_as_judged) {
                Some(Ok(true)) => {
                    self.referee.note_own(&flight.version);
                    self.strays.forget(|stray| stray.id != flight.id && stray.version == flight.version);
                    // If that fails, the next look at the queue ends its flight.
                    let _ = self.referee.control.send_after(flight.id, Duration::ZERO);
                    self.flights.push(flight);
                    outcome = outcome.and(Ok(true));
                    continue;
                }
                Some(Ok(false)) => {
                    self.refused.insert(flight.id, Instant::now());
                    let is_anothers = !self.referee.renames.is_overtaken(&flight.name);
                    if is_anothers && !self.is_finishing && self.told.insert(flight.name.clone()) {
                        let (name, url) = (&flight.name, self.url);
                        self.say(&format!("{name} is not being sent, since another writer has changed it in {url}"));
                    }
                }
                Some(Err(error)) => {
                    self.refused.insert(flight.id, Instant::now());
                    outcome = Err(error);
                }
                None => {}
            }
            self.referee.end_turn(&flight.name, false);
        }
        outcome
    }
}
