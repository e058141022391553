//! The step to a format in which what is kept for a user is under their name as well as their uid.

use std::collections::BTreeMap;

use rusqlite::{Connection, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::reported::REPORTED;
use super::write::save_setting;
use super::{Setting, decode, encode, read};
use crate::model::ids::JobId;
use crate::model::plan::Row;
use crate::model::shares::RecentUse;
use crate::model::spec::JobSpec;
use crate::model::summary::Summary;
use crate::model::user::UserKey;

/// A damaged record is passed over, so that it does not keep the others from opening.
pub(super) fn key_by_name(connection: &Connection) -> rusqlite::Result<()> {
    for id in ids(connection, "SELECT id FROM specs WHERE key GLOB '[0-9]*/*'")? {
        let read = |row: &rusqlite::Row<'_>| Ok((decode::<JobSpec>(row, 0)?, row.get::<_, String>(1)?));
        let Ok((spec, key)) = connection.query_row("SELECT spec, key FROM specs WHERE id = ?", [id], read) else {
            continue;
        };
        if let Some((user, (_, key))) = spec.owners_key().zip(key.split_once('/')) {
            connection.execute("UPDATE specs SET key = ? WHERE id = ?", params![format!("{user}/{key}"), id])?;
        }
    }
    for id in ids(connection, "SELECT id FROM jobs WHERE standing = 0")? {
        let found = connection.query_row("SELECT row FROM jobs WHERE id = ?", [id], |row| decode::<Row>(row, 0));
        let Ok(mut row) = found else { continue };
        let Some(plan) = row.plan.as_mut().filter(|plan| plan.owner.is_some()) else { continue };
        std::sync::Arc::make_mut(plan).owner = row.job.owner();
        connection.execute("UPDATE jobs SET row = ? WHERE id = ?", params![encode(&row)?, id])?;
    }
    rekey::<RecentUse>(connection, Setting::RECENT_USE, None)?;
    rekey::<JobId>(connection, REPORTED, Some(UserKey::default()))
}

fn ids(connection: &Connection, sql: &str) -> rusqlite::Result<Vec<u64>> {
    connection.prepare(sql)?.query_map([], |row| row.get(0))?.collect()
}

/// Gives what each uid had to the user of its newest job. A personal agent kept its own under 0, and `personal` has that now.
fn rekey<T: Serialize + DeserializeOwned + Copy>(
    connection: &Connection,
    setting: Setting,
    personal: Option<UserKey>,
) -> rusqlite::Result<()> {
    let Ok(Some(mut by_uid)) = read::setting::<BTreeMap<u32, T>>(connection, setting) else { return Ok(()) };
    let mut by_user = BTreeMap::from_iter(personal.zip(by_uid.get(&0).copied()));
    let mut newest_first = connection.prepare("SELECT summary FROM jobs ORDER BY id DESC")?;
    for job in newest_first.query_map([], |row| decode::<Summary>(row, 0))?.flatten() {
        by_user.extend(job.owner().zip(job.uid.and_then(|uid| by_uid.remove(&uid))));
        if by_uid.is_empty() {
            break;
        }
    }
    save_setting(connection, setting, &encode(&by_user)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::Timestamp;
    use crate::model::user::Account;

    #[test]
    fn keys_queued_jobs_and_marks_stay_their_users() {
        let mut connection = Connection::open_in_memory().unwrap();
        crate::store::schema::migrate(&mut connection, 0).unwrap();
        let alice = Account { uid: 2001, name: "alice".into(), ..Account::default() };
        for (id, owner, key) in [(1, Some(alice.clone()), "2001/a/b"), (2, None, "7/own")] {
            let spec = JobSpec { owner, ..JobSpec::shell("true") };
            let mut row = Row::accepted(JobId(id), &spec, None, Timestamp::default());
            let plan = std::sync::Arc::make_mut(row.plan.as_mut().unwrap());
            plan.owner = plan.owner.map(|_| serde_json::from_str("2001").unwrap());
            let values = params![id, rmp_serde::to_vec(&Summary::from(&row.job)).unwrap(), encode(&row).unwrap()];
            connection.execute("INSERT INTO jobs (id, standing, summary, row) VALUES (?, 0, ?, ?)", values).unwrap();
            let sql = "INSERT INTO specs (id, environment, key, spec) VALUES (?, 0, ?, ?)";
            connection.execute(sql, params![id, key, encode(&spec).unwrap()]).unwrap();
        }
        save_setting(&connection, REPORTED, &encode(&BTreeMap::from([(0, 2), (2001, 1)])).unwrap()).unwrap();

        key_by_name(&connection).unwrap();

        let find = |key: &str| crate::store::write::job_with_key(&connection, key).unwrap();
        assert_eq!([find(&Account::scoped(Some(&alice), "a/b")), find("7/own")], [Some(JobId(1)), Some(JobId(2))]);
        let row: Row = connection.query_row("SELECT row FROM jobs WHERE id = 1", [], |row| decode(row, 0)).unwrap();
        assert_eq!(row.plan.unwrap().owner, Some(alice.key()));
        let marks = BTreeMap::from([(UserKey::default(), JobId(2)), (alice.key(), JobId(1))]);
        assert_eq!(read::setting(&connection, REPORTED).unwrap(), Some(marks));
    }
}
