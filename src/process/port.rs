//! A TCP port that is one task's own, from its start until its end.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

const TORCHRUN_DEFAULT: u16 = 29500;
/// Below the ports that controllers hand out, and those that the kernel gives to outgoing connections.
const OTHERS: std::ops::Range<u16> = 18_000..20_000;

/// The task may bind its port late, or never. So the claim is an abstract socket named after the
/// port, which the workers of every agent respect, and which ends with its worker.
pub struct ReservedPort {
    pub number: u16,
    _claim: UnixDatagram,
}

impl ReservedPort {
    pub fn reserve() -> io::Result<Self> {
        for number in [TORCHRUN_DEFAULT].into_iter().chain(OTHERS) {
            match Self::claim(number) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                claimed => return claimed,
            }
        }
        // To the task this is a shortage like any other, which it waits out.
        Err(io::Error::from_raw_os_error(libc::EAGAIN))
    }

    fn claim(number: u16) -> io::Result<Self> {
        let claim = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("headlet-port-{number}"))?)?;
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, number))?;
        match TcpListener::bind((Ipv6Addr::UNSPECIFIED, number)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(error),
            // Any other error means that there is no IPv6 here.
            _ => Ok(Self { number, _claim: claim }),
        }
    }
}
