//! TLS, for whatever leaves this machine.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig, crypto};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::Socket;
use crate::model::error::{Doing, Result};

/// Where Debian and Fedora keep the authorities that the machine trusts.
const SYSTEM_AUTHORITIES: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

#[derive(Clone)]
pub struct Acceptor(TlsAcceptor);

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    read.doing(format_args!("read the certificates in {}", file.display()))
}

impl Acceptor {
    pub fn new(certificate: &Path, key: &Path, protocol: &[u8]) -> Result<Self> {
        let action = format!("use the key in {}", key.display());
        let builder = ServerConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().doing("set up TLS")?.with_no_client_auth();
        let chain = certificates(certificate)?;
        let key = PrivateKeyDer::from_pem_file(key).doing(&action)?;
        let mut config = builder.with_single_cert(chain, key).doing(&action)?;
        config.alpn_protocols = vec![protocol.into()];
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn accept(&self, caller: TcpStream) -> io::Result<Socket> {
        Ok(Box::new(self.0.accept(caller).await?))
    }
}

/// `authority` is a file with the certificates to trust, in place of the machine's.
pub async fn connect(socket: TcpStream, host: &str, authority: Option<&Path>) -> Result<Socket> {
    let system = SYSTEM_AUTHORITIES.iter().map(Path::new).find(|file| file.exists());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authority.or(system).map(certificates).transpose()?.unwrap_or_default());
    let builder = ClientConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().doing("set up TLS")?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    let action = format!("verify {host} (HEADLET_TLS_CA names the certificate to trust)");
    let name = ServerName::try_from(host.to_owned()).doing(&action)?;
    Ok(Box::new(TlsConnector::from(Arc::new(config)).connect(name, socket).await.doing(&action)?))
}
