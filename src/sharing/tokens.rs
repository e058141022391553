//! Each user's tokens, in files that only root reads. One is its user's id, a dash and a secret. All of this blocks.
//!
//! Nothing is cached, so deleting a file or a user takes effect at the next request.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use crate::model::error::{Doing, Error, Result};
use crate::model::operation::Channel;
use crate::model::user::Account;
use crate::process::users;
use crate::store::home::create_private;
use crate::wire::net::Token;

pub struct Tokens {
    /// Locked while a token is made, so that two callers do not get different ones.
    folder: Mutex<PathBuf>,
}

/// It has the name too, so that nobody inherits a token with a uid.
fn file_name(account: &Account, channel: Channel) -> String {
    format!("{}-{}.{}", account.uid, account.name, if channel == Channel::Dashboard { "dashboard" } else { "api" })
}

impl Tokens {
    pub fn in_folder(folder: PathBuf) -> Self {
        Self { folder: folder.into() }
    }

    pub fn of(&self, uid: u32, channel: Channel, renew: bool) -> Result<String> {
        let unlisted =
            || Error::invalid(format_args!("the machine lists no user with the id {uid}, so it can have no token"));
        let account = users::account_of(uid).ok_or_else(unlisted)?;
        let folder = self.folder.lock().unwrap_or_else(PoisonError::into_inner);
        create_private(&folder).doing(format_args!("create {}", folder.display()))?;
        for old in [Channel::Port, Channel::Dashboard].map(|channel| folder.join(file_name(&account, channel))) {
            if renew && old.exists() {
                std::fs::remove_file(old).doing("revoke your token")?;
            }
        }
        Ok(format!("{uid}-{}", Token::kept_in(&folder.join(file_name(&account, channel)))?.reveal()))
    }

    pub fn holder(&self, shown: &[u8], channel: Channel) -> Option<Account> {
        let (uid, secret) = str::from_utf8(shown).ok()?.split_once('-')?;
        let account = users::account_of(uid.parse().ok()?)?;
        let folder = self.folder.lock().unwrap_or_else(PoisonError::into_inner);
        let file = Some(folder.join(file_name(&account, channel))).filter(|file| file.exists())?;
        Token::kept_in(&file).ok()?.matches(secret.as_bytes()).then_some(account)
    }
}
