//! What stands for TLS in a build without it: refusals.

use std::io;
use std::path::Path;

use tokio::net::TcpStream;

use super::Socket;
use crate::model::error::{Error, Result};

const MISSING: &str = "this headlet was built without TLS; build it with the `tls` feature";

#[derive(Clone)]
pub enum Acceptor {}

impl Acceptor {
    pub fn new(_: &Path, _: &Path, _: &[u8]) -> Result<Self> {
        Err(Error::invalid(MISSING))
    }

    pub async fn accept(&self, _: TcpStream) -> io::Result<Socket> {
        match *self {}
    }
}

pub async fn connect(_: TcpStream, _: &str, _: Option<&Path>) -> Result<Socket> {
    Err(Error::invalid(MISSING))
}
