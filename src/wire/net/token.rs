//! The secrets that callers on a TCP port must show.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::OnceLock;

use subtle::ConstantTimeEq;
use tokio::sync::OwnedSemaphorePermit;

use crate::model::error::{Doing, Result};
use crate::store::home::write_private;

const SHORTEST: usize = 16;

#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

impl Token {
    pub fn random() -> Result<Self> {
        let mut bytes = [0u8; 24];
        // The kernel never cuts a read of up to 256 bytes short.
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).doing("make a token")?;
        Ok(Self(bytes.iter().map(|byte| format!("{byte:02x}")).collect()))
    }

    /// The one in this file, which is made if it is missing.
    pub fn kept_in(path: &Path) -> Result<Self> {
        let action = format!("use the token in {}", path.display());
        match std::fs::read_to_string(path) {
            Err(missing) if missing.kind() == ErrorKind::NotFound => {
                let token = Self::random()?;
                write_private(path, format!("{}\n", token.0).as_bytes()).map(|()| token)
            }
            read => {
                let text = read.doing(&action)?.trim().to_owned();
                let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic());
                let wrong =
                    format!("it must be one word of at least {SHORTEST} characters; delete it to get a new one");
                (is_plain && text.len() >= SHORTEST).then_some(Self(text)).ok_or(wrong).doing(action)
            }
        }
    }

    /// In a time that says nothing of how much was right.
    pub fn matches(&self, shown: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(shown).into()
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}

/// What a request shows as its authorization.
pub fn bearer(headers: &http::HeaderMap) -> Option<&[u8]> {
    headers.get(http::header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ")
}

/// What one connection's requests are checked against.
pub struct PortAccess {
    pub token: Token,
    pub is_secure: bool,
    /// Set once a token has been shown. On a shared agent it holds one of that user's connections.
    pub admitted: OnceLock<Option<OwnedSemaphorePermit>>,
}
