//! Discovery of the current user's coordinators on this host for `ringleader status`, including those
//! on an ephemeral port. Each coordinator binds an abstract Unix socket whose name contains its listen
//! address. The kernel removes the socket when the process exits.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use crate::fork::CloseOnFork;

/// An abstract Unix socket name, which one holder per network namespace can have. It is released when this
/// value is dropped or the process exits.
pub struct HostLock {
    _fork_guard: CloseOnFork,
    _socket: UnixDatagram,
}

impl HostLock {
    /// Acquires the lock called `name`, or returns `None` if it is already held.
    pub fn try_acquire(name: &str) -> io::Result<Option<Self>> {
        match Self::bind_socket(&format!("ringleader-lock/{name}")) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            result => result.map(Some),
        }
    }

    fn bind_socket(name: &str) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(name)?)?;
        Ok(Self { _fork_guard: CloseOnFork::new(&socket), _socket: socket })
    }
}

/// Makes [`list_coordinators`] return a coordinator's address until this value is dropped.
pub struct DiscoverySocket {
    _lock: HostLock,
}

fn get_name_prefix() -> String {
    // SAFETY: `geteuid` cannot fail.
    format!("ringleader-coordinator/{}/", unsafe { libc::geteuid() })
}

impl DiscoverySocket {
    /// Binds the discovery socket of a coordinator that listens on `address`.
    pub fn new(mut address: SocketAddr) -> io::Result<Self> {
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        Ok(Self { _lock: HostLock::bind_socket(&format!("{}{address}", get_name_prefix()))? })
    }
}

/// Returns the advertised listen addresses. Any process can bind an abstract name, so addresses of other
/// hosts are ignored, and the caller must authenticate each coordinator with the token.
pub fn list_coordinators() -> io::Result<Vec<SocketAddr>> {
    let (sockets, prefix, local_addresses) = (
        std::fs::read("/proc/net/unix")?,
        format!(" @{}", get_name_prefix()),
        crate::address::get_local_addresses(),
    );
    let sockets = String::from_utf8_lossy(&sockets);
    let advertised =
        sockets.lines().filter_map(|line| line.split_once(&prefix)?.1.parse::<SocketAddr>().ok());
    let mut addresses: Vec<_> = advertised
        .filter(|address| address.ip().is_loopback() || local_addresses.contains(&address.ip()))
        .collect();
    addresses.sort();
    Ok(addresses)
}
