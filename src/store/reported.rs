//! How far `wait --all` has told each user of failures.

use std::collections::BTreeMap;

use super::write::save_setting;
use super::{Database, Setting, encode};
use crate::model::error::{Doing, Result};
use crate::model::ids::JobId;
use crate::model::user::UserKey;

pub(super) const REPORTED: Setting = Setting("reported");

impl Database {
    /// The mark only rises, and never past the newest job. Returns where it is.
    pub fn mark_reported(&mut self, user: UserKey, up_to: JobId) -> Result<JobId> {
        let mut marks: BTreeMap<UserKey, JobId> = self.get(REPORTED)?.unwrap_or_default();
        let mark = marks.get(&user).copied().unwrap_or_default();
        let up_to = up_to.min(self.highest_id()?);
        if up_to <= mark {
            return Ok(mark);
        }
        marks.insert(user, up_to);
        self.transact(|connection| save_setting(connection, REPORTED, &encode(&marks)?)).doing(self.action("write"))?;
        Ok(up_to)
    }
}
