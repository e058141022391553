//! `skylet_config.db`: autostop and its hooks, as Python stores them.

use std::time::Duration;

use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension, ToSql};
use serde::{Deserialize, Serialize};

use super::SharedDb;
use crate::model::autostop::{AutostopRule, Hook, HookEvent, WaitFor};
use crate::model::error::{Doing, Result};
use crate::model::limits;
use crate::skypilot::node::{Node, boot_time, now};
use crate::skypilot::pickle::{Object, Value};

const CONFIG: &str = "autostop_config";
const LAST_ACTIVE: &str = "autostop_last_active_time";
const INDICATOR: &str = "autostop_indicator";
const HOOKS: &str = "lifecycle_hooks";
const MODULE: &str = "sky.skylet.autostop_lib";
const WAITS: [(WaitFor, &str); 3] =
    [(WaitFor::JobsAndSsh, "jobs_and_ssh"), (WaitFor::Jobs, "jobs"), (WaitFor::Nothing, "none")];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct AutostopConfig {
    /// Off if negative.
    pub idle_minutes: i64,
    /// A setting lasts for one boot.
    pub boot: f64,
    pub backend: String,
    pub wait_for: WaitFor,
    pub down: bool,
}

impl AutostopConfig {
    pub fn rule(&self, boot: u64) -> Option<AutostopRule> {
        let minutes = u64::try_from(self.idle_minutes).ok().filter(|_| is_this_boot(self.boot, boot))?;
        let idle = Duration::from_secs(minutes.saturating_mul(60)).min(limits::LONGEST_DURATION);
        Some(AutostopRule { idle, wait_for: self.wait_for, down: self.down, stop_command: None })
    }

    fn pickled(&self) -> Vec<u8> {
        let waits = WAITS.iter().filter(|(wait, _)| *wait == self.wait_for).map(|(_, name)| Value::text(name));
        let arguments = vec![
            Value::Int(self.idle_minutes),
            Value::Float(self.boot),
            Value::text(&self.backend),
            Value::Call(MODULE, "AutostopWaitFor", waits.collect()),
            Value::Bool(self.down),
        ];
        Value::Call(MODULE, "AutostopConfig", arguments).pickled()
    }

    fn unpickled(bytes: &[u8]) -> Option<Self> {
        let object = Object::unpickled(bytes)?;
        let number = |name, position| match object.get(name, position)? {
            Value::Int(number) => Some(*number as f64),
            Value::Float(number) => Some(*number),
            _ => None,
        };
        let text = |name, position| match object.get(name, position) {
            Some(Value::Text(text)) => text.to_string(),
            _ => String::new(),
        };
        let wait = WAITS.iter().find(|(_, name)| name.eq_ignore_ascii_case(&text("wait_for", 3)));
        Some(Self {
            idle_minutes: number("autostop_idle_minutes", 0)? as i64,
            boot: number("boot_time", 1)?,
            backend: text("backend", 2),
            wait_for: wait.map(|(wait, _)| *wait).unwrap_or_default(),
            down: object.get("down", 4) == Some(&Value::Bool(true)),
        })
    }
}

/// The kernel works the boot time out from the wall clock, so it can move by a second.
fn is_this_boot(stored: f64, boot: u64) -> bool {
    (stored - boot as f64).abs() <= 1.0
}

#[derive(Serialize, Deserialize)]
struct StoredHook {
    run: String,
    #[serde(default)]
    events: Vec<String>,
    timeout: Option<u64>,
}

pub struct ConfigDb(SharedDb);

impl ConfigDb {
    pub fn create(node: &Node) -> Result<Self> {
        let db = SharedDb::open(node.state.join("skylet_config.db"))?;
        db.write(|db| db.execute_batch("CREATE TABLE IF NOT EXISTS config (key TEXT PRIMARY KEY, value TEXT)"))?;
        Ok(Self(db))
    }

    /// The setting, and something that changes whenever Python restarts the idle clock.
    pub fn autostop(&self) -> Result<(Option<AutostopConfig>, Vec<u8>)> {
        self.0.await_writers()?;
        let stored = self.get(CONFIG)?;
        let unreadable = "it is not a pickle that headlet knows; set autostop again";
        let config = (!stored.is_empty()).then(|| AutostopConfig::unpickled(&stored).ok_or(unreadable));
        Ok((config.transpose().doing("read SkyPilot's autostop setting")?, self.get(LAST_ACTIVE)?))
    }

    /// `hooks`, if given, replace the stored ones.
    pub fn set_autostop(&self, config: &AutostopConfig, hooks: Option<&[Hook]>) -> Result<()> {
        let stored = |hook: &Hook| StoredHook {
            run: hook.run.clone(),
            events: hook.events.iter().map(ToString::to_string).collect(),
            timeout: Some(hook.timeout.as_secs()),
        };
        let json = |hooks: &[Hook]| match hooks {
            [] => Ok(String::new()),
            _ => serde_json::to_string(&hooks.iter().map(stored).collect::<Vec<_>>()),
        };
        let hooks = hooks.map(json).transpose().doing("encode the hooks")?;
        self.0.write(|db| {
            hooks.map(|hooks| set(db, HOOKS, hooks)).transpose()?;
            set(db, CONFIG, config.pickled()).and_then(|()| set(db, LAST_ACTIVE, now().to_string()))
        })
    }

    pub fn mark_active(&self) -> Result<()> {
        self.0.write(|db| set(db, LAST_ACTIVE, now().to_string()))
    }

    pub fn hooks(&self) -> Result<Vec<Hook>> {
        let json = Some(self.get(HOOKS)?).filter(|json| !json.is_empty()).unwrap_or_else(|| "[]".into());
        let stored: Vec<StoredHook> = serde_json::from_slice(&json).doing("read SkyPilot's hooks")?;
        let hook = |StoredHook { run, events, timeout }| {
            let usual = Hook::new(run);
            let events = events.iter().flat_map(|name| name.parse::<HookEvent>()).collect();
            let timeout =
                timeout.map_or(usual.timeout, |limit| Duration::from_secs(limit).min(limits::LONGEST_DURATION));
            Hook { events, timeout, ..usual }
        };
        Ok(stored.into_iter().map(hook).collect())
    }

    /// Python compares this as text, so it is written as Python writes a float.
    pub fn mark_stopping(&self) -> Result<()> {
        let boot = boot_time()?;
        self.0.write(|db| set(db, INDICATOR, format!("{boot}.0")))
    }

    pub fn is_stopping(&self) -> Result<bool> {
        let stored = self.get(INDICATOR)?;
        let boot = boot_time()?;
        Ok(String::from_utf8_lossy(&stored).parse().is_ok_and(|stored| is_this_boot(stored, boot)))
    }

    /// Empty if it is not there.
    fn get(&self, key: &str) -> Result<Vec<u8>> {
        let bytes = |row: &rusqlite::Row<'_>| match row.get_ref(0)? {
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Ok(bytes.to_vec()),
            _ => Ok(Vec::new()),
        };
        let query = |db: &Connection| db.query_row("SELECT value FROM config WHERE key = ?", [key], bytes).optional();
        Ok(self.0.read(query)?.unwrap_or_default())
    }
}

fn set(db: &Connection, key: &str, value: impl ToSql) -> rusqlite::Result<()> {
    db.execute("INSERT OR REPLACE INTO config VALUES (?, ?)", rusqlite::params![key, value]).map(drop)
}
