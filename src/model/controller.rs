//! What the agent's own controllers may ask of a job, beyond what users can.

use serde::{Deserialize, Serialize};

use super::text::OsText;

/// It is stored with the spec, and is neither on the wire nor shown to the admin policy.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ControllerOptions {
    /// The job waits, with this for its reason, until its controller releases it.
    pub hold: Option<String>,
    /// Where its log is kept. The state directory then has only a link.
    pub log: Option<OsText>,
    /// The job may start work that is not its own. A session other than the job's, in which some
    /// command line holds this text, is a guest: it is neither signalled nor waited for.
    pub guest_mark: Option<String>,
    /// It is meant to keep running. It starts ahead of other jobs, and none waits for what it holds.
    pub is_endless: bool,
    /// When its command exits by itself, all that it leaves in other sessions is a guest. Not so after a signal.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub spares_leftovers: bool,
    /// What is shown in place of its command, which is the controller's own program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shown_command: Option<String>,
}

impl ControllerOptions {
    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }
}
