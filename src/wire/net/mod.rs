//! Tokens and TLS, for both ends of a TCP connection.

#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
pub mod tls;
mod token;

use tokio::io::{AsyncRead, AsyncWrite};

pub use self::token::{PortAccess, Token, bearer};

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// A connection of any kind.
pub type Socket = Box<dyn Duplex>;
