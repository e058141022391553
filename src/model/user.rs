//! The users of an agent that has several.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::environment::Environment;
use super::error::{Error, Result};
use super::job::Job;
use super::summary::Summary;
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
    pub fn key(&self) -> UserKey {
        UserKey::of(self.uid, &self.name)
    }

    /// A key as it is stored, since each user has keys of their own.
    pub fn scoped(owner: Option<&Self>, key: &str) -> String {
        owner.map_or_else(|| key.into(), |owner| format!("{}/{key}", owner.key()))
    }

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

/// Stands for a uid and a name together. Either can be given to someone else, who then has nothing of the earlier user's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct UserKey(u64);

impl UserKey {
    pub fn of(uid: u32, name: &str) -> Self {
        Self(u64::from(uid) << 32 | u64::from(crc32fast::hash(name.as_bytes())))
    }
}

impl Display for UserKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The user that a job counts against. `None` if the agent has only one user.
pub type Owner = Option<UserKey>;

/// Of a record that has these two fields.
fn owner_of(uid: Option<u32>, name: Option<&str>) -> Owner {
    Some(UserKey::of(uid?, name?))
}

impl Job {
    pub(crate) fn owner(&self) -> Owner {
        owner_of(self.uid, self.user.as_deref())
    }
}

impl Summary {
    pub(crate) fn owner(&self) -> Owner {
        owner_of(self.uid, self.user.as_deref())
    }
}

/// Someone who calls a shared agent.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct User {
    /// Their id.
    pub uid: u32,
    /// Their name.
    #[serde(rename = "user")]
    pub name: String,
    /// Whether they are root, or in the admins' group.
    pub is_admin: bool,
}

/// The same, as the kernel or a token has vouched for them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Asker {
    pub account: Account,
    pub is_admin: bool,
}

impl Asker {
    pub fn user(&self) -> User {
        User { uid: self.account.uid, name: self.account.name.clone(), is_admin: self.is_admin }
    }

    /// For a call about all of one user's jobs, or with `None` about everyone's.
    pub fn check_scope(&self, scope: Owner) -> Result<()> {
        if scope == Some(self.account.key()) { Ok(()) } else { self.check_admin("act on other users' jobs") }
    }

    /// `action` completes the words "only an admin may".
    pub fn check_admin(&self, action: impl Display) -> Result<()> {
        allowed(self.is_admin, || format!("only an admin may {action} on a shared agent; ask one, or use sudo"))
    }

    pub fn owns(&self, uid: Option<u32>, name: Option<&str>) -> bool {
        uid == Some(self.account.uid) && name == Some(&self.account.name)
    }

    pub fn may_touch(&self, uid: Option<u32>, name: Option<&str>) -> bool {
        self.is_admin || self.owns(uid, name)
    }

    pub fn check_owner(&self, what: impl Display, uid: Option<u32>, name: Option<&str>) -> Result<()> {
        allowed(self.may_touch(uid, name), || {
            let earlier = if uid == Some(self.account.uid) { ", an earlier account with your uid" } else { "" };
            let name = name.unwrap_or("the agent");
            format!("{what} belongs to {name}{earlier}, and only its owner or an admin may do that")
        })
    }
}

pub fn allowed(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Forbidden { problem: problem() }) }
}
