//! The machine's users: who they are, and becoming one. A lookup may go over the network, so it blocks.

use std::ffi::CString;
use std::io;

use nix::unistd::{self, Gid, Group, Uid, User};

use super::patience::Patience;
use super::sys::{self, SingleThreaded};
use super::{clock, is_shortage};
use crate::model::bar::Bar;
use crate::model::time::Timestamp;
use crate::model::user::Account;

pub const DIRECTORY: Patience = Patience::seconds(20, "the machine's list of users (try `getent passwd`)");

fn entry(uid: u32) -> Option<User> {
    User::from_uid(uid.into()).ok().flatten()
}

/// The uid itself, if it has no name.
pub fn name_of(uid: u32) -> String {
    entry(uid).map_or_else(|| uid.to_string(), |user| user.name)
}

/// A group's id, from its name or its number.
pub fn group_id(group: &str) -> Option<u32> {
    Group::from_name(group).ok().flatten().map(|group| group.gid.as_raw()).or(group.parse().ok())
}

/// A process's, whose groups may differ from those of a fresh login.
pub fn account_with(uid: u32, gid: u32, groups: Vec<u32>) -> Option<Account> {
    entry(uid).map(|user| Account { uid, gid, groups, name: user.name, home: user.dir.into() })
}

/// As at a login.
pub fn account_of(uid: u32) -> Option<Account> {
    let user = entry(uid)?;
    let groups = unistd::getgrouplist(&CString::new(user.name.as_str()).ok()?, user.gid).ok()?;
    let groups = groups.into_iter().map(Gid::as_raw).collect();
    Some(Account { uid, gid: user.gid.as_raw(), groups, name: user.name, home: user.dir.into() })
}

/// Why this account may start nothing, if so. An error means that it cannot be told. Root is never barred: many
/// machines lock its password.
pub fn bar_on(uid: u32, name: &str) -> io::Result<Option<Bar>> {
    if uid == 0 {
        return Ok(None);
    }
    if User::from_name(name)?.is_none_or(|user| user.uid.as_raw() != uid) {
        return Ok(Some(Bar::Unlisted));
    }
    let today = clock::wall().since(Timestamp::default()).as_secs() / (24 * 3600);
    match sys::shadow_entry(&CString::new(name)?) {
        Err(error) if is_shortage(&error) => Err(error),
        // Most directories keep no such entries, and each says so in its own way.
        found => Ok(found.ok().flatten().and_then(|entry| entry.bar(today as i64))),
    }
}

/// Gives up root for good.
pub fn switch_to(account: &Account, _: SingleThreaded) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    sys::leave_keyring();
    unistd::setgroups(&account.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    unistd::setresgid(gid, gid, gid)?;
    unistd::setresuid(uid, uid, uid)?;
    // Its memory is still a copy of the worker's, which has held other users' tasks.
    Ok(nix::sys::prctl::set_dumpable(false)?)
}
