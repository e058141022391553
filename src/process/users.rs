//! The machine's users. A lookup may go over the network, so all of this blocks.

use nix::unistd::User;

/// The uid itself, if it has no name.
pub fn name_of(uid: u32) -> String {
    User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}
