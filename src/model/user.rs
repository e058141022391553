//! The users of an agent that has several.

use serde::{Deserialize, Serialize};

use super::environment::Environment;
use super::text::OsText;

/// Whom a task runs as.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// The uid, if the machine has no name for it.
    pub name: String,
    pub home: OsText,
}

impl Account {
    /// For work that brings no environment of its own. The agent's is root's.
    pub fn environment(&self) -> Environment {
        let mut variables = Environment::from_iter([
            ("USER", &*self.name),
            ("LOGNAME", &self.name),
            ("PATH", "/usr/local/bin:/usr/bin:/bin"),
        ]);
        variables.set("HOME", self.home.as_os_str());
        variables
    }
}

/// The uid that a job counts against. `None` if the agent has only one user.
pub type Owner = Option<u32>;
