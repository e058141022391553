//! Why an account may start nothing.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bar {
    /// The machine's list of users has not answered yet.
    Unchecked,
    /// It was removed or renamed. A directory that is down can look the same.
    Unlisted,
    Locked,
    Expired,
}

/// An account's line in `shadow`. Dates are days since 1970.
#[derive(Debug, Clone, Copy, Default)]
pub struct Shadow {
    pub is_locked: bool,
    pub expires_on: Option<i64>,
    pub password_changed_on: Option<i64>,
    pub password_lasts: Option<i64>,
    /// For so many days more, an old password can still be changed at a login.
    pub password_grace: Option<i64>,
}

/// `usermod --lock` puts a `!` before the hash. With no hash there, the account only has no password.
pub fn is_locked_password(field: &[u8]) -> bool {
    field.starts_with(b"!") && field.iter().any(|byte| !b"!*".contains(byte))
}

impl Shadow {
    /// The dates are read as `pam_unix` reads them, which then refuses an ssh key too.
    pub fn bar(&self, today: i64) -> Option<Bar> {
        // Day 0 asks for a new password at the next login.
        let changed_on = self.password_changed_on.filter(|&day| day > 0);
        let last_day = || Some(changed_on?.saturating_add(self.password_lasts?).saturating_add(self.password_grace?));
        if self.expires_on.is_some_and(|day| today >= day) || last_day().is_some_and(|day| today > day) {
            Some(Bar::Expired)
        } else {
            self.is_locked.then_some(Bar::Locked)
        }
    }
}

impl fmt::Display for Bar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unchecked => "waiting for the machine's list of users to confirm its user's account",
            Self::Unlisted => {
                "its user's account was removed or renamed, or the directory is down; it waits until `getent passwd` \
                 has that name with that uid"
            }
            Self::Locked => "its user's account is locked; an admin can unlock it with `usermod --unlock`",
            Self::Expired => "its user's account has expired; an admin can extend it with `chage`",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn having_no_password_is_no_lock() {
        for open in ["", "!", "!!", "*", "!*", "x", "$y$j9T$salt$hash"] {
            assert!(!is_locked_password(open.as_bytes()), "{open}");
        }
        assert!(is_locked_password(b"!$y$j9T$salt$hash") && is_locked_password(b"!!$6$salt$hash"));
    }

    #[test]
    fn an_account_ends_on_its_day_and_an_old_password_only_after_its_grace() {
        let dated = Shadow { expires_on: Some(100), ..Shadow::default() };
        assert_eq!([dated.bar(99), dated.bar(100)], [None, Some(Bar::Expired)]);
        let aged = Shadow { password_changed_on: Some(10), password_lasts: Some(30), ..Shadow::default() };
        assert_eq!(aged.bar(1000), None);
        let lapsing = Shadow { password_grace: Some(5), ..aged };
        assert_eq!([lapsing.bar(45), lapsing.bar(46)], [None, Some(Bar::Expired)]);
        assert_eq!(Shadow { password_changed_on: Some(0), ..lapsing }.bar(1000), None);
    }
}
