//! The agent's settings: one optional TOML file, then the environment, then flags.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{Doing, Error, Result};
use crate::home::env_path;
use crate::model::ParseError;
use crate::model::lanes::Profile;
use crate::model::resources::{Gpu, parse_gpus};
use crate::model::text::nearest;
use crate::model::time::parse_duration;
use crate::model::units::{Amount, parse_size};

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
            const KEYS: &[&str] = &[$(stringify!($name)),+];

            /// Sets one by its key, from text as the file or the environment would give it.
            pub fn set(&mut self, key: &str, text: &str) -> Result<()> {
                match key {
                    $(stringify!($name) => self.$name = Some($parse(text)?),)+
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
    gpus: Vec<Gpu> = parse_gpus,
    /// Whether to use cgroups where they are writable. On by default.
    cgroups: bool = switch,
    /// Where remote clients can reach the API.
    listen: SocketAddr = socket_address,
    /// Where the dashboard and the metrics are served.
    http: SocketAddr = socket_address,
    /// The file with the API's token. By default `token` in the state directory; it is made if need be.
    token_file: PathBuf = verbatim,
    /// The PEM certificate chain for both ports. They need it unless they are on loopback.
    tls_cert: PathBuf = verbatim,
    /// Its PEM key.
    tls_key: PathBuf = verbatim,
    /// How many clients may be connected. 4,096 by default.
    max_connections: usize = at_least_one,
    /// How many logs may be read at once. 4,096 by default.
    max_followers: usize = at_least_one,
    /// Whether the agent logs JSON lines instead of text.
    log_json: bool = switch,
    /// The Ray cluster for gang jobs: `HOST:PORT`, or `auto`.
    ray: String = ray_address,
    /// The Python that has Ray. `python3` by default.
    ray_python: PathBuf = verbatim,
    /// Bash that stops the machine, for autostop.
    stop_command: String = verbatim,
    /// A program that is the admin policy.
    policy: PathBuf = verbatim,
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
        let mut settings = Self::default();
        let named = file.map(PathBuf::from).or_else(|| env_path("HEADLET_CONFIG"));
        if let Some(path) = named.or_else(|| default_file().filter(|path| path.exists())) {
            let text = std::fs::read_to_string(&path).doing(format_args!("read the settings in {}", path.display()))?;
            settings.read_toml(&text).map_err(|error| Error::invalid(format_args!("{}: {error}", path.display())))?;
        }
        for key in Self::KEYS {
            let variable = format!("HEADLET_{}", key.to_uppercase());
            if let Some(text) = std::env::var(&variable).ok().filter(|text| !text.is_empty()) {
                settings.set(key, &text).map_err(|error| Error::invalid(format_args!("{variable}: {error}")))?;
            }
        }
        Ok(settings)
    }

    fn read_toml(&mut self, text: &str) -> Result<()> {
        let table: toml::Table = text.trim_start_matches('\u{feff}').parse().map_err(|error: toml::de::Error| {
            let line = error
                .span()
                .and_then(|span| text.get(..span.start))
                .map_or(1, |before| before.matches('\n').count() + 1);
            Error::invalid(format_args!("line {line}: {}", error.message().trim()))
        })?;
        table.iter().try_for_each(|(key, value)| match Self::KEYS.contains(&key.as_str()) {
            true => as_text(value)
                .and_then(|text| self.set(key, &text))
                .map_err(|error| Error::invalid(format_args!("{key}: {error}"))),
            false => Err(unknown_key(key)),
        })
    }
}

fn default_file() -> Option<PathBuf> {
    let config_home = || env_path("XDG_CONFIG_HOME").or_else(|| Some(std::env::home_dir()?.join(".config")));
    Some(env_path("HEADLET_HOME").or_else(|| Some(config_home()?.join("headlet")))?.join("config.toml"))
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

fn as_text(value: &toml::Value) -> Result<String> {
    match value {
        toml::Value::String(text) => Ok(text.clone()),
        toml::Value::Integer(number) => Ok(number.to_string()),
        toml::Value::Float(number) => Ok(number.to_string()),
        toml::Value::Boolean(switch) => Ok(switch.to_string()),
        toml::Value::Array(items) => Ok(items.iter().map(as_text).collect::<Result<Vec<_>>>()?.join(",")),
        other => Err(Error::invalid(format_args!("a {} is not a value for it", other.type_str()))),
    }
}

fn unknown_key(key: &str) -> Error {
    match nearest(key, Settings::KEYS.iter().copied()) {
        Some(meant) => Error::invalid(format_args!("unknown setting {key:?}; did you mean {meant:?}?")),
        None => Error::invalid(format_args!("unknown setting {key:?}; the settings are {}", Settings::KEYS.join(", "))),
    }
}

fn verbatim<T: for<'a> From<&'a str>>(text: &str) -> Result<T, ParseError> {
    Ok(text.into())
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
        let mut settings = Settings::default();
        settings.read_toml(text).map(|()| settings)
    }

    #[test]
    fn values_may_be_written_as_toml_or_as_text() {
        assert_eq!(
            read("\u{feff}cpus = 2.5\r\ngpus = [0, 1]\r\ncgroups = false"),
            read("cpus = '2.5'\ngpus = '0,1'\ncgroups = 'off'")
        );
        assert_eq!(read("gpus = [0, 1]").unwrap().gpus.unwrap().len(), 2);
    }

    #[test]
    fn mistakes_are_named() {
        let problem = |text| read(text).unwrap_err().to_string();
        assert_eq!(problem("cpu = 2"), r#"unknown setting "cpu"; did you mean "cpus"?"#);
        assert!(problem("keep_finished = 3").starts_with(r#"keep_finished: "3" is not a duration"#));
        assert!(problem("cpus = 1\nmemory = 4GB").starts_with("line 2: "));
    }
}
