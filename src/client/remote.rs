//! Reaching an agent over TCP.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use tokio::net::TcpStream;

use super::Client;
use super::connection::Connection;
use crate::model::error::{Doing, Error, Result};
use crate::process::machine::TOKEN_VARIABLE;
use crate::process::sockets::tune;
use crate::store::home::env_path;
use crate::wire::net::{Socket, tls};

const CONNECT_PATIENCE: Duration = Duration::from_secs(10);

/// An agent that listens on a TCP port.
#[derive(Clone)]
#[must_use]
pub struct Remote {
    url: String,
    token: String,
    authority: Option<PathBuf>,
}

impl Remote {
    /// `url` is `https://HOST:PORT`, or `http://` and a port of loopback.
    pub fn new(url: impl Into<String>, token: impl Into<String>) -> Self {
        Self { url: url.into(), token: token.into(), authority: None }
    }

    /// Trusts the certificates in this PEM file, in place of the machine's.
    pub fn trusting(self, file: impl Into<PathBuf>) -> Self {
        Self { authority: Some(file.into()), ..self }
    }

    /// The agent that `HEADLET_URL` names, if it is set. The token is in `HEADLET_TOKEN`, or in the
    /// file `HEADLET_TOKEN_FILE`; `HEADLET_TLS_CA` is the file for [`trusting`](Self::trusting).
    pub fn from_env() -> Result<Option<Self>> {
        let Some(url) = env_path("HEADLET_URL") else { return Ok(None) };
        let token = match (std::env::var(TOKEN_VARIABLE), env_path("HEADLET_TOKEN_FILE")) {
            (Ok(token), _) if !token.is_empty() => token,
            (_, Some(file)) => std::fs::read_to_string(&file).doing(format_args!("read {}", file.display()))?,
            _ => return Err(Error::Unauthenticated),
        };
        Ok(Some(Self { authority: env_path("HEADLET_TLS_CA"), ..Self::new(url.to_string_lossy(), token.trim()) }))
    }

    async fn open(&self) -> Result<Socket> {
        let wrong = || Error::invalid(format_args!("{:?} is not a URL such as https://head:7070", self.url));
        let url: http::Uri = self.url.parse().map_err(|_| wrong())?;
        let (host, port) =
            url.host().map(|host| host.trim_matches(['[', ']'])).zip(url.port_u16()).ok_or_else(wrong)?;
        let unreachable =
            |cause| Error::Unavailable { problem: format!("cannot reach an agent at {}: {cause}", self.url) };
        let addresses: Vec<_> = tokio::net::lookup_host((host, port)).await.map_err(unreachable)?.collect();
        let is_secure = url.scheme_str() == Some("https");
        if !is_secure && !addresses.iter().all(|address| address.ip().is_loopback()) {
            return Err(Error::invalid(format_args!("{} would send the token in the clear; use https://", self.url)));
        }
        let socket = TcpStream::connect(&addresses[..]).await.map_err(unreachable)?;
        tune(&socket).map_err(unreachable)?;
        if is_secure { tls::connect(socket, host, self.authority.as_deref()).await } else { Ok(Box::new(socket)) }
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("url", &self.url).finish_non_exhaustive()
    }
}

impl Client {
    /// Connects to an agent over TCP. Jobs still get this process's directory and environment,
    /// unless their specs say otherwise.
    pub async fn connect_remote(remote: &Remote) -> Result<Self> {
        let mut bearer =
            http::HeaderValue::try_from(format!("Bearer {}", remote.token)).map_err(|_| Error::Unauthenticated)?;
        bearer.set_sensitive(true);
        let silent = |_| Error::Unavailable { problem: format!("no agent answers at {}", remote.url) };
        let socket = tokio::time::timeout(CONNECT_PATIENCE, remote.open()).await.map_err(silent)??;
        Ok(Self(Connection::through(socket).await?.showing(bearer)))
    }
}
