//! How the whole agent stands.

use serde::{Deserialize, Serialize};

use crate::autostop::AutostopStatus;
use crate::model::enforcement::Enforcement;
use crate::model::info::{ExecutorStatus, GpuUse, Load};
use crate::model::named_enum;
use crate::model::resources::Capacity;
use crate::model::text::OsText;
use crate::model::ticks::EventStatus;
use crate::model::time::Timestamp;
use crate::model::user::User;

named_enum! {
    /// How the processes of a killed worker are found.
    #[derive(Default)]
    Containment, "a kind of containment" {
        /// Each worker has a cgroup.
        Cgroup = "cgroup",
        /// By ancestry, session and a marker in their environment.
        #[default]
        Subreaper = "subreaper",
    }
}

pub const API_LEVEL: u32 = 3;

/// How the agent stands.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Info {
    /// The agent's process.
    pub pid: i32,
    /// Its version.
    pub version: String,
    /// Its machine's boot id, by which a client can tell whether it is on the same one.
    #[serde(default)]
    pub boot_id: String,
    /// How much of the API it knows. The first release has 0, and ignores the fields that came later.
    #[serde(default)]
    pub api_level: u32,
    /// Its state directory.
    pub home: OsText,
    /// Where the caller's lasting folders are.
    #[serde(default)]
    pub storage: Option<OsText>,
    /// When it started.
    pub started_at: Timestamp,
    /// How the processes of a killed worker are found.
    pub containment: Containment,
    /// How reservations are made into limits.
    #[serde(default)]
    pub enforcement: Enforcement,
    /// What it may hand out.
    pub capacity: Capacity,
    /// How much of that is in use.
    pub load: Load,
    /// Who has each GPU.
    #[serde(default)]
    pub gpu_use: Vec<GpuUse>,
    /// The executor pool.
    pub executor: ExecutorStatus,
    /// The ticker's events.
    pub events: Vec<EventStatus>,
    /// Autostop.
    pub autostop: AutostopStatus,
    /// Where the dashboard is, with its token, if one is served.
    pub dashboard_url: Option<String>,
    /// Where remote clients reach the API, if they can.
    pub api_url: Option<String>,
    /// What was wrong when the agent started, and what is wrong with its GPUs now.
    pub notices: Vec<String>,
    /// Who asked, if the agent is shared.
    #[serde(default)]
    pub caller: Option<User>,
    /// The cluster that runs gang jobs, if there is one.
    pub ray: Option<RayCluster>,
}

/// How the agent reaches Ray.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RayCluster {
    /// `HOST:PORT`, or `auto`.
    pub address: String,
    /// The Python that has Ray.
    pub python: OsText,
}
