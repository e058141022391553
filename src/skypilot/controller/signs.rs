//! Telling a SkyPilot controller from an ordinary head node, and counting its managed jobs. All of this blocks.

use std::path::Path;

use rusqlite::{Connection, OpenFlags};

use crate::skypilot::node::Node;

const MARKS: [&str; 2] = ["is_jobs_controller", ".jobs_controller_consolidation_reloaded_signal"];
const TABLES: [(&str, &str); 3] =
    [("spot_jobs.db", "job_info"), ("spot_jobs.db", "spot"), ("serve/services.db", "services")];
const CLUSTER_NAMES: [&str; 2] = ["sky-jobs-controller-", "sky-serve-controller-"];

/// What shows that this node is a controller, if anything does.
pub fn sign(node: &Node) -> Option<String> {
    let mut marks = MARKS.iter().flat_map(|name| [node.fixed(name), node.state.join(name)]);
    let mut databases = TABLES.iter().map(|(name, table)| (node.state.join(name), table));
    let cluster = node.described("cluster_name");
    let named = cluster.filter(|cluster| CLUSTER_NAMES.iter().any(|name| cluster.contains(name)));
    (marks.find(|mark| mark.exists()).map(|mark| format!("{} exists", mark.display())))
        .or_else(|| named.map(|cluster| format!("its cluster is {cluster}")))
        .or_else(|| {
            let (path, _) = databases.find(|(path, table)| count(path, table, "1").is_ok_and(|rows| rows > 0))?;
            Some(format!("{} has records", path.display()))
        })
}

/// Something that differs whenever [`sign`] may. Opening those databases touches their folder, so
/// whoever wakes on changes there must not look again unless this has moved.
pub fn evidence(node: &Node) -> Vec<Option<(u64, std::time::SystemTime)>> {
    let marks = MARKS.iter().flat_map(|name| [node.fixed(name), node.state.join(name)]);
    let databases = TABLES.iter().flat_map(|(name, _)| [name.to_string(), format!("{name}-wal")]);
    let state = |path: std::path::PathBuf| {
        let file = path.metadata().ok().filter(|file| file.len() > 0 || path.extension().is_none())?;
        Some((file.len(), file.modified().ok()?))
    };
    marks.chain(databases.map(|name| node.state.join(name))).chain([node.fixed("sky_ray.yml")]).map(state).collect()
}

/// The managed jobs that keep the machine awake. A database that cannot be read counts as one.
pub fn live_managed_jobs(node: &Node) -> usize {
    let is_live = "schedule_state IN ('LAUNCHING', 'ALIVE', 'ALIVE_WAITING', 'ALIVE_BACKOFF')";
    count(&node.state.join("spot_jobs.db"), "job_info", is_live).unwrap_or(1)
}

fn count(path: &Path, table: &str, condition: &str) -> rusqlite::Result<usize> {
    if !path.exists() {
        return Ok(0);
    }
    let db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    // inotify announces a commit before readers can see it, and not again after. This waits for the writer.
    let _ = db.execute_batch("BEGIN IMMEDIATE; ROLLBACK");
    if !db.table_exists(None, table)? {
        return Ok(0);
    }
    db.query_row(&format!("SELECT count(*) FROM {table} WHERE {condition}"), [], |row| row.get(0))
}
