//! On a shared agent each user has names of their own, so a service's full name is `alice/web`.

use crate::model::user::Account;

/// A name that has no user is this one's.
pub fn full(name: &str, user: Option<&Account>) -> String {
    user.filter(|_| !name.contains('/')).map_or_else(|| name.into(), |user| format!("{}/{name}", user.name))
}

/// The name without its user, if that is this one.
pub fn own<'a>(name: &'a str, user: &Account) -> Option<&'a str> {
    name.strip_prefix(&user.name)?.strip_prefix('/')
}

/// As its owner knows it.
pub fn short(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}
