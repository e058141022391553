//! The agent's settings: one optional TOML file, then the environment, then flags.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use toml::Value;

use crate::containers::ContainerEngine;
use crate::model::ParseError;
use crate::model::error::{Doing, Error, Result};
use crate::model::lanes::Profile;
use crate::model::resources::{Capacity, Gpu, parse_gpu_setting};
use crate::model::task_spec::KillMode;
use crate::model::text::nearest;
use crate::model::text_file::{self, Problem};
use crate::model::time::parse_duration;
use crate::model::units::{Amount, parse_size};
use crate::process::machine;
use crate::store::home::env_path;

/// Declares each setting once: its name is its key in the file and, in capitals after `HEADLET_`,
/// its variable.
macro_rules! settings {
    ($($(#[$meta:meta])* $name:ident: $type:ty = $parse:expr,)+) => {
        /// How an agent is set up. Whatever is `None` is detected, or has a default.
        #[derive(Debug, Clone, Default, PartialEq)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[$meta])* pub $name: Option<$type>,)+
        }

        impl Settings {
            pub(crate) const KEYS: &[&str] = &[$(stringify!($name)),+];

            /// Whether any text would do, so that a value of another type would pass unnoticed.
            fn takes_text(key: &str) -> bool {
                $((key == stringify!($name) && matches!(stringify!($type), "String" | "PathBuf")))||+
            }

            /// The keys that are set here, and to something else there.
            #[cfg(feature = "cli")]
            pub(crate) fn overruled_in(&self, other: &Self) -> Vec<&'static str> {
                let keys = [$((self.$name.is_some() && self.$name != other.$name).then_some(stringify!($name))),+];
                keys.into_iter().flatten().collect()
            }

            /// Sets one by its key, from text as the file or the environment would give it.
            pub fn set(&mut self, key: &str, text: &str) -> Result<()> {
                match key {
                    $(stringify!($name) => self.$name = $parse(text)?.into(),)+
                    _ => return Err(unknown_key(key)),
                }
                Ok(())
            }
        }
    };
}

settings! {
    /// CPUs to hand out.
    cpus: Amount = str::parse::<Amount>,
    /// Memory to hand out, in bytes.
    memory: u64 = parse_size,
    /// GPUs to hand out.
    gpus: Vec<Gpu> = parse_gpu_setting,
    /// Whether a GPU is left alone while a process from outside the agent computes on it. On by default.
    avoid_busy_gpus: bool = switch,
    /// How long a job may leave its GPU idle before it is flagged. A minute by default.
    gpu_idle_after: Duration = parse_duration,
    /// Whether to use cgroups where they are writable. On by default.
    cgroups: bool = switch,
    /// Whether reservations are limits. Off by default, unless the agent is shared.
    enforce: bool = switch,
    /// Who gets TERM, for jobs that do not say. The whole tree by default.
    kill_mode: KillMode = str::parse::<KillMode>,
    /// On a shared agent, the group whose members are admins, as root is.
    admin_group: String = verbatim,
    /// On a shared agent, the most GPUs that one user's jobs may hold.
    user_gpus: Amount = str::parse::<Amount>,
    /// The most jobs that one user may have running.
    user_jobs: usize = at_least_one,
    /// The longest time limit, which is then the default too.
    user_timeout: Duration = period,
    /// The most unfinished jobs that one user may have. 10,000 by default.
    user_queue: usize = at_least_one,
    /// The most bytes that one user's logs and records may take. A tenth of the disk by default.
    user_disk: u64 = parse_size,
    /// Where remote clients can reach the API.
    listen: SocketAddr = socket_address,
    /// Where the dashboard and the metrics are served.
    http: SocketAddr = socket_address,
    /// The file with the API's token. By default `token` in the state directory; it is made if need be.
    token_file: PathBuf = path,
    /// The PEM certificate chain for both ports. They need it unless they are on loopback.
    tls_cert: PathBuf = path,
    /// Its PEM key.
    tls_key: PathBuf = path,
    /// How many clients may be connected. 4,096 by default.
    max_connections: usize = at_least_one,
    /// How many logs may be read at once. 4,096 by default.
    max_followers: usize = at_least_one,
    /// Whether the agent logs JSON lines instead of text.
    log_json: bool = switch,
    /// The Ray cluster for gang jobs: `HOST:PORT`, or `auto`.
    ray: String = ray_address,
    /// The Python that has Ray. `python3` by default.
    ray_python: PathBuf = path,
    /// Where lasting folders and buckets' caches are. By default `storage` in the state directory.
    storage: PathBuf = full_path,
    /// Buckets, or names of storage, that stand for a folder of this machine.
    buckets: Vec<(String, PathBuf)> = mapped_folders,
    /// What runs containers. By default podman, or else docker.
    container_engine: ContainerEngine = str::parse::<ContainerEngine>,
    /// Further options for each container, as the engine's `create` takes them.
    container_options: Vec<String> = words,
    /// Bash that stops the machine, for autostop.
    stop_command: String = verbatim,
    /// A program that is the admin policy.
    policy: PathBuf = path,
    /// How long the policy may take. 10 s by default.
    policy_timeout: Duration = period,
    /// Bash that is given each heartbeat, as JSON in `HEADLET_HEARTBEAT`.
    heartbeat_command: String = verbatim,
    /// The time between heartbeats. 10 minutes by default.
    heartbeat_interval: Duration = period,
    /// How long finished jobs and their logs are kept. 30 days by default.
    keep_finished: Duration = period,
    /// How the executor pool is sized.
    pool_profile: Profile = str::parse::<Profile>,
    /// Guaranteed workers in the long lane.
    long_workers: usize = count,
    /// Burst workers in the long lane.
    long_burst: usize = count,
    /// Guaranteed workers in the short lane.
    short_workers: usize = count,
    /// Burst workers in the short lane.
    short_burst: usize = count,
    /// Requests that may wait in each lane.
    lane_queue: usize = count,
    /// A handler's process is replaced after this many requests. 10,000 by default.
    recycle_after: usize = count,
    /// A handler's process is replaced once it has used this much memory. 256 MiB by default.
    recycle_memory: u64 = parse_size,
}

impl Settings {
    /// Reads the settings file, then `HEADLET_*` variables over it.
    ///
    /// The file is `file`, else `$HEADLET_CONFIG`, else `config.toml` in `$HEADLET_HOME` if that is
    /// set, else in `~/.config/headlet`. Only one that was named has to exist.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        Self::load_for(false, file)
    }

    /// A shared agent looks in `/etc/headlet`, since under `sudo` the home may be a user's.
    pub(crate) fn in_file(is_shared: bool, file: Option<&Path>) -> Result<Self> {
        let mut settings = Self::default();
        let named = file.map(PathBuf::from).or_else(|| env_path("HEADLET_CONFIG"));
        if let Some(path) = named.or_else(|| default_file(is_shared).filter(|path| path.exists())) {
            let bytes = std::fs::read(&path).doing(format_args!("read the settings in {}", path.display()))?;
            let read = text_file::read(&bytes, Self::from_toml);
            settings = read.map_err(|error| Error::invalid(format_args!("{}: {error}", path.display())))?;
        }
        Ok(settings)
    }

    pub(crate) fn load_for(is_shared: bool, file: Option<&Path>) -> Result<Self> {
        let mut settings = Self::in_file(is_shared, file)?;
        for key in Self::KEYS {
            let variable = format!("HEADLET_{}", key.to_uppercase());
            let named = |error: &dyn Display| Error::invalid(format_args!("{variable}: {error}"));
            if let Some(value) = std::env::var_os(&variable).filter(|value| !value.is_empty()) {
                let text = value.to_str().ok_or_else(|| named(&"it is not UTF-8 text"))?;
                settings.set(key, text).map_err(|error| named(&error))?;
            }
        }
        Ok(settings)
    }

    /// What the settings say that the machine has, or else what is found. `program` asks the GPUs' driver.
    pub(crate) fn capacity(&self, program: &Path) -> Capacity {
        let chosen = machine::gpus(self.gpus.as_deref(), program);
        let has_driver = !chosen.problems.is_empty() || chosen.gpus.iter().any(|gpu| gpu.uuid.is_some());
        Capacity {
            gpu_probe: has_driver.then(|| program.into()),
            cpus: self.cpus.unwrap_or_else(machine::cpus),
            memory: self.memory.unwrap_or_else(|| machine::memory().0),
            gpus: chosen.gpus,
            gpu_problems: chosen.problems,
        }
    }

    /// A setting that names a file by way of the current directory.
    #[cfg(feature = "cli")]
    pub(crate) fn relative_path(&self) -> Option<(&'static str, &Path)> {
        let files = [("token_file", &self.token_file), ("tls_cert", &self.tls_cert), ("tls_key", &self.tls_key)];
        let files = files.into_iter().filter(|_| self.listen.is_some() || self.http.is_some());
        // A program's bare name is looked up in PATH.
        let programs = [("policy", &self.policy), ("ray_python", &self.ray_python)];
        let programs =
            programs.into_iter().filter(|(_, path)| path.as_ref().is_some_and(|path| path.iter().count() > 1));
        files.chain(programs).find_map(|(key, path)| Some((key, path.as_deref().filter(|path| path.is_relative())?)))
    }

    fn from_toml(text: &str) -> Result<Self> {
        let mut settings = Self::default();
        let table: toml::Table = text.parse().map_err(|error| syntax_error(text, &error))?;
        for (key, value) in &table {
            if !Self::KEYS.contains(&key.as_str()) {
                return Err(unknown_key(key));
            }
            // An empty path or command is none, as an empty variable is.
            if Self::takes_text(key) && value.as_str() == Some("") {
                continue;
            }
            let set = as_text(key, value).and_then(|text| settings.set(key, &text));
            set.map_err(|error| Error::invalid(format_args!("{key}: {error}")))?;
        }
        Ok(settings)
    }
}

fn syntax_error(text: &str, error: &toml::de::Error) -> Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    Problem::new(1 + before.matches('\n').count(), error.message().trim()).into()
}

fn default_file(is_shared: bool) -> Option<PathBuf> {
    let config_home = || env_path("XDG_CONFIG_HOME").or_else(|| Some(std::env::home_dir()?.join(".config")));
    let folder = || if is_shared { Some("/etc".into()) } else { config_home() };
    Some(env_path("HEADLET_HOME").or_else(|| Some(folder()?.join("headlet")))?.join("config.toml"))
}

/// A bare port is on loopback.
pub(crate) fn socket_address(text: &str) -> Result<SocketAddr, ParseError> {
    let port = text.trim_start_matches("localhost").trim_start_matches(':').parse();
    let on_loopback = port.map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|_| text.parse())
        .map_err(|_| ParseError::new(text, "a port, or an address such as 127.0.0.1:8000"))
}

fn at_least_one(text: &str) -> Result<usize, ParseError> {
    text.parse()
        .ok()
        .filter(|count| (1..=1_000_000).contains(count))
        .ok_or_else(|| ParseError::new(text, "a count from 1 to 1000000"))
}

fn ray_address(text: &str) -> Result<String, ParseError> {
    let has_port = text.rsplit_once(':').is_some_and(|(host, port)| !host.contains('/') && port.parse::<u16>().is_ok());
    let wrong = || ParseError::new(text, "a Ray cluster's address, such as 10.0.0.1:6379, or auto");
    (has_port || text == "auto").then(|| text.into()).ok_or_else(wrong)
}

/// The value as a variable would spell it, unless that would change its meaning.
fn as_text(key: &str, value: &Value) -> Result<String> {
    let refuse = |problem: &str| Err(Error::invalid(problem));
    match value {
        Value::String(text) => Ok(text.clone()),
        _ if Settings::takes_text(key) => {
            refuse(&format!("it takes one piece of text in quotes, and no {}; leave it out for none", value.type_str()))
        }
        Value::Integer(_) | Value::Float(_) if key == "gpus" => refuse(
            r#"a bare number could be a count or an id; write "0-3" for four GPUs, [4] for the one of that id, "all" or "none""#,
        ),
        Value::Array(items) if key == "gpus" => Ok(items.iter().map(plain_text).collect::<Result<Vec<_>>>()?.join(",")),
        Value::Array(items) if key == "container_options" => lines(items.iter().map(plain_text)),
        Value::Table(table) if key == "buckets" => {
            lines(table.iter().map(|(source, folder)| Ok(format!("{source}={}", plain_text(folder)?))))
        }
        other => plain_text(other),
    }
}

fn lines(items: impl Iterator<Item = Result<String>>) -> Result<String> {
    items.map(|item| item.map(|item| item + "\n")).collect()
}

/// One to a line, or else between these marks.
fn items(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(if text.contains('\n') { '\n' } else { separator }).map(str::trim).filter(|item| !item.is_empty())
}

fn words(text: &str) -> Result<Vec<String>, ParseError> {
    Ok(items(text, ' ').map(Into::into).collect())
}

fn mapped_folders(text: &str) -> Result<Vec<(String, PathBuf)>, ParseError> {
    let pair = |item: &str| {
        let pair = item.split_once('=').filter(|(source, _)| !source.trim().is_empty());
        let (source, folder) =
            pair.ok_or_else(|| ParseError::new(item, "a bucket and its folder, such as s3://data=/mnt/data"))?;
        Ok((source.trim().into(), full_path(folder.trim())?))
    };
    items(text, ',').map(pair).collect()
}

/// Jobs use it from directories of their own.
fn full_path(text: &str) -> Result<PathBuf, ParseError> {
    let path = Some(path(text)?).filter(|path| path.is_absolute());
    path.ok_or_else(|| ParseError::new(text, "a full path, or one that begins with ~/"))
}

fn plain_text(value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        Value::Boolean(switch) => Ok(switch.to_string()),
        other => Err(Error::invalid(format_args!("it takes no {} here; write a single value", other.type_str()))),
    }
}

fn unknown_key(key: &str) -> Error {
    match nearest(key, Settings::KEYS.iter().copied()) {
        Some(meant) => Error::invalid(format_args!("unknown setting {key:?}; did you mean {meant:?}?")),
        None => Error::invalid(format_args!("unknown setting {key:?}; the settings are {}", Settings::KEYS.join(", "))),
    }
}

fn verbatim(text: &str) -> Result<String, ParseError> {
    Ok(text.into())
}

/// No shell has been over a settings file, so `~` is expanded here.
fn path(text: &str) -> Result<PathBuf, ParseError> {
    if !text.starts_with('~') {
        return Ok(text.into());
    }
    let in_home = Path::new(text).strip_prefix("~").ok().zip(std::env::home_dir());
    in_home
        .map(|(rest, home)| home.join(rest))
        .ok_or_else(|| ParseError::new(text, "a full path, or one that begins with ~/"))
}

fn count(text: &str) -> Result<usize, ParseError> {
    text.parse().map_err(|_| ParseError::new(text, "a whole number"))
}

fn period(text: &str) -> Result<Duration, ParseError> {
    Some(parse_duration(text)?)
        .filter(|period| !period.is_zero())
        .ok_or_else(|| ParseError::new(text, "a duration above 0"))
}

fn switch(text: &str) -> Result<bool, ParseError> {
    match text {
        "true" | "on" | "1" => Ok(true),
        "false" | "off" | "0" => Ok(false),
        _ => Err(ParseError::new(text, "true or false")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Settings> {
        text_file::read(text.as_bytes(), Settings::from_toml)
    }

    #[test]
    fn values_may_be_written_as_toml_or_as_text() {
        assert_eq!(
            read("\u{feff}cpus = 2.5\r\ngpus = [0, 1]\r\ncgroups = false"),
            read("cpus = '2.5'\ngpus = '0,1'\ncgroups = 'off'")
        );
        assert_eq!(read("gpus = [0, 1]").unwrap().gpus.unwrap().len(), 2);
    }

    fn gpus(value: &str) -> Result<Option<String>> {
        let shown = |gpu: &Gpu| gpu.model.iter().fold(gpu.id.clone(), |id, model| format!("{id}={model}"));
        Ok(read(&format!("gpus = {value}"))?.gpus.map(|gpus| gpus.iter().map(shown).collect::<Vec<_>>().join(" ")))
    }

    #[test]
    fn gpus_are_ids_ranges_all_or_none() {
        for (value, meant) in [
            ("[4]", "4"),
            ("'4'", "4"),
            ("'0-3'", "0 1 2 3"),
            ("['0-1=A100', 5]", "0=A100 1=A100 5"),
            ("'GPU-8f2c-b200, MIG-GPU-8f2c/1/0'", "GPU-8f2c-b200 MIG-GPU-8f2c/1/0"),
        ] {
            assert_eq!(gpus(value), Ok(Some(meant.into())), "{value}");
        }
        for value in ["false", "'None'", "'off'", "'-1'", "''", "[]"] {
            assert_eq!(gpus(value), Ok(Some(String::new())), "{value}");
        }
        for value in ["true", "'all'", "'ALL'", "'auto'", "['all']"] {
            assert_eq!(gpus(value), Ok(None), "{value}");
        }
    }

    #[test]
    fn what_is_no_id_is_never_taken_for_one() {
        let values = "4|0|2.0|[0.5]|'2.0'|'0 1'|'0;1'|'0..3'|'3-0'|'0-4000000000'|'0-2,1'|'[0,1]'|'0,all'|'0,-1'|'A100:4'\
                      |'A100'|'A100-80GB'|'A100=4'|'4xA100'|'cuda:0'|'0=A100 1=T4'|'*'|'$CUDA_VISIBLE_DEVICES'";
        for value in values.split('|') {
            assert!(gpus(value).is_err_and(|error| error.to_string().contains("0-3")), "{value}");
        }
    }

    #[test]
    fn other_values_are_not_misread() {
        for (text, advice) in [
            ("stop_command = false", "text in quotes"),
            ("stop_command = ['sudo', 'poweroff']", "text in quotes"),
            ("policy = true", "text in quotes"),
            ("token_file = 1234", "text in quotes"),
            ("tls_key = '~other/key'", "full path"),
            ("cpus = [3]", "single value"),
            ("cpus\u{a0}= 2", "line 1: this line has a no-break space"),
            ("\n```toml\ncpus = 2\n```", "line 2: this line is a Markdown code fence"),
        ] {
            assert!(read(text).is_err_and(|error| error.to_string().contains(advice)), "{text}: {:?}", read(text));
        }
        assert_eq!(read("memory = 64\nstop_command = ''"), read("memory = '64GB'"));
    }

    #[test]
    fn mistakes_are_named() {
        let problem = |text| read(text).unwrap_err().to_string();
        assert_eq!(problem("cpu = 2"), r#"unknown setting "cpu"; did you mean "cpus"?"#);
        assert!(problem("keep_finished = 3").starts_with(r#"keep_finished: "3" is not a duration"#));
        assert!(problem("cpus = 1\nmemory = 4GB").starts_with("line 2: "));
    }
}
