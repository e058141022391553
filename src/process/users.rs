//! The machine's users: who they are, and becoming one. A lookup may go over the network, so it blocks.

use std::ffi::CString;
use std::io;

use nix::unistd::{self, Gid, Group, Uid, User};

use super::sys::{self, SingleThreaded};
use crate::model::user::Account;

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
