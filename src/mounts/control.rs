//! Asking a running rclone, over its remote control. The socket is in the mount's folder, which is private.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::versions::FileVersion;
use crate::process::patience::Patience;

/// For what it knows without asking the bucket.
const RCLONE: Patience = Patience::seconds(10, "rclone");
/// On a disk, or over SFTP, that means reading the whole file.
const CHECKSUM: Patience = Patience::seconds(3600, "a file's checksum");

pub struct RemoteControl {
    folder: File,
    /// For one question to the bucket.
    patience: Patience,
}

/// A closed file that has yet to reach the bucket.
#[derive(Deserialize)]
pub struct Queued {
    pub id: u64,
    pub name: String,
    /// Seconds until rclone sends it unasked.
    pub expiry: f64,
    pub uploading: bool,
}

impl RemoteControl {
    pub fn of(folder: &Path, patience: Patience) -> io::Result<Self> {
        Ok(Self { folder: File::open(folder)?, patience })
    }

    /// The folder's own path may be too long for a socket's.
    fn socket(&self) -> String {
        format!("/proc/self/fd/{}/control", self.folder.as_raw_fd())
    }

    /// Makes this rclone the one that answers.
    pub fn add_to(&self, rclone: &mut Command) -> io::Result<()> {
        rustix::io::fcntl_setfd(&self.folder, rustix::io::FdFlags::empty())?;
        let _ = fs::remove_file(self.socket());
        // The user's are meant for a server of their own.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RCLONE_RC")) {
            rclone.env_remove(name);
        }
        rclone.arg("--rc-no-auth").arg(format!("--rc-addr=unix://{}", self.socket()));
        Ok(())
    }

    fn ask<T: DeserializeOwned>(&self, method: &str, input: Value, patience: Patience) -> io::Result<T> {
        let mut stream = UnixStream::connect(self.socket())?;
        stream.set_read_timeout(Some(patience.limit))?;
        let input = input.to_string();
        // In this version, the answer is all that comes until the socket closes.
        let head = format!("POST /{method} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: ");
        stream.write_all(format!("{head}{}\r\n\r\n{input}", input.len()).as_bytes())?;
        let mut answer = String::new();
        match stream.read_to_string(&mut answer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(patience.ran_out()),
            read => read?,
        };
        let (head, body) = answer.split_once("\r\n\r\n").ok_or(ErrorKind::UnexpectedEof)?;
        if head.split(' ').nth(1) == Some("200") {
            return Ok(serde_json::from_str(body)?);
        }
        Err(io::Error::other(serde_json::from_str::<Value>(body)?["error"].as_str().unwrap_or(head)))
    }

    /// The bytes and the files that it has moved so far.
    pub fn work_done(&self) -> io::Result<(u64, u64)> {
        #[derive(Deserialize)]
        struct Totals {
            bytes: u64,
            transfers: u64,
        }
        self.ask("core/stats", json!({}), RCLONE).map(|Totals { bytes, transfers }| (bytes, transfers))
    }

    pub fn queue(&self) -> io::Result<Vec<Queued>> {
        #[derive(Deserialize)]
        struct WriteBacks {
            queue: Option<Vec<Queued>>,
        }
        self.ask("vfs/queue", json!({}), RCLONE).map(|WriteBacks { queue }| queue.unwrap_or_default())
    }

    pub fn send_after(&self, id: u64, delay: Duration) -> io::Result<()> {
        let input = json!({"id": id, "expiry": delay.as_secs()});
        self.ask("vfs/queue-set-expiry", input, RCLONE).map(|IgnoredAny| ())
    }

    /// What is at this name now, in a bucket or a folder.
    pub fn version(&self, place: &str, name: &str, with_hash: bool) -> io::Result<Option<FileVersion>> {
        #[derive(Deserialize)]
        struct Looked {
            item: Option<Found>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Found {
            size: i64,
            mod_time: String,
            #[serde(default)]
            hashes: HashMap<String, String>,
        }
        let hashes: &[&str] = if with_hash { &["md5"] } else { &[] };
        let options = json!({"filesOnly": true, "noMimeType": true, "hashTypes": hashes});
        let input = json!({"fs": place, "remote": name, "opt": options});
        let Looked { item } = self.ask("operations/stat", input, if with_hash { CHECKSUM } else { self.patience })?;
        Ok(item.map(|mut found| FileVersion::new(found.size as u64, &found.mod_time, found.hashes.remove("md5"))))
    }

    pub fn delete(&self, place: &str, name: &str) -> io::Result<()> {
        self.ask("operations/deletefile", json!({"fs": place, "remote": name}), self.patience).map(|IgnoredAny| ())
    }

    pub fn rename(&self, place: &str, from: &str, to: &str) -> io::Result<()> {
        let input = json!({"srcFs": place, "srcRemote": from, "dstFs": place, "dstRemote": to});
        self.ask("operations/movefile", input, self.patience).map(|IgnoredAny| ())
    }
}
