//! A TCP port that strangers can reach. Its callers need a token, and TLS unless it is on loopback.

use std::net::{SocketAddr, TcpListener};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use tokio::sync::Semaphore;
use tokio_stream::wrappers::TcpListenerStream;

use super::settings::Settings;
use crate::model::error::{Doing, Error, Result};
use crate::model::limits;
use crate::process::sockets::{accepted, tune};
use crate::wire::net::tls::Acceptor;
use crate::wire::net::{PortAccess, Socket, Token};

/// A connection that has shown no token by then is closed, so strangers cannot hold the port.
const TIME_TO_SHOW_THE_TOKEN: Duration = Duration::from_secs(10);

pub struct Port {
    listener: TcpListener,
    tls: Option<Acceptor>,
    pub token: Token,
    pub url: String,
}

impl Port {
    /// `protocol` is as TLS names it.
    pub fn open(address: SocketAddr, protocol: &[u8], token: Token, settings: &Settings) -> Result<Self> {
        let tls = match (&settings.tls_cert, &settings.tls_key) {
            (Some(certificate), Some(key)) => Some(Acceptor::new(certificate, key, protocol)?),
            (None, None) if address.ip().is_loopback() => None,
            _ => {
                return Err(Error::invalid(format_args!(
                    "listening on {address} needs TLS: give both --tls-cert and --tls-key, or listen on 127.0.0.1 and use an SSH tunnel"
                )));
            }
        };
        let action = format!("listen on {address}");
        let listener = TcpListener::bind(address).doing(&action)?;
        let bound = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).doing(&action)?;
        let url = format!("{}://{bound}", if tls.is_some() { "https" } else { "http" });
        Ok(Self { listener, tls, token, url })
    }

    pub async fn serve<F: Future<Output = ()> + Send>(
        self,
        serve_connection: impl Fn(Socket, Arc<PortAccess>) -> F + Clone + Send + 'static,
    ) -> Result<()> {
        let Self { listener, tls, token, .. } = self;
        let listener = tokio::net::TcpListener::from_std(listener).doing("listen")?;
        let mut callers = pin!(accepted(TcpListenerStream::new(listener)));
        let room = Arc::new(Semaphore::new(limits::PORT_CONNECTIONS));
        while let Some(caller) = callers.next().await {
            let Ok(place) = Arc::clone(&room).try_acquire_owned() else { continue };
            let tls = tls.clone();
            let serve_connection = serve_connection.clone();
            let access =
                Arc::new(PortAccess { token: token.clone(), is_secure: tls.is_some(), admitted: OnceLock::new() });
            let shown = Arc::clone(&access);
            let talk = async move {
                tune(&caller)?;
                let socket = match tls {
                    Some(tls) => tls.accept(caller).await?,
                    None => Box::new(caller),
                };
                serve_connection(socket, shown).await;
                Ok::<_, std::io::Error>(())
            };
            tokio::spawn(async move {
                let _place = place;
                let mut talk = pin!(talk);
                if tokio::time::timeout(TIME_TO_SHOW_THE_TOKEN, &mut talk).await.is_err()
                    && access.admitted.get().is_some()
                {
                    let _ = talk.await;
                }
            });
        }
        Ok(())
    }
}
