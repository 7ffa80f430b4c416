//! Binds a worker's UDP and TCP sockets to the same port number.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::RangeInclusive;

use socket2::{Domain, Socket, Type};

use ringleader_core::error::{Error, Result};

/// Number of ephemeral ports to try, because a free UDP port may be in use for TCP.
const MAX_BIND_ATTEMPTS: usize = 64;

/// Binds the wildcard address on the first free port of `range`, or on an ephemeral port if it is `None`.
pub fn bind_sockets(range: Option<RangeInclusive<u16>>) -> Result<(UdpSocket, TcpListener)> {
    let bind_port = |port| {
        let udp = UdpSocket::from(bind_wildcard_address(Type::DGRAM, port)?);
        let tcp = bind_wildcard_address(Type::STREAM, udp.local_addr()?.port())?;
        tcp.listen(i32::MAX).map(|()| (udp, tcp.into()))
    };
    let ports: Vec<_> = range.clone().map_or(vec![0; MAX_BIND_ATTEMPTS], Iterator::collect);
    match (
        ports
            .into_iter()
            .map(bind_port)
            .find(|result| !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)),
        range,
    ) {
        (Some(result), _) => result.map_err(Error::wrap_system_error("open a port")),
        (None, Some(range)) => Err(Error::Setting(format!(
            "every port from {} to {} is in use; RINGLEADER_PORT needs one for each rank on this host",
            range.start(),
            range.end()
        ))),
        (None, None) => Err(Error::System(format!(
            "cannot find a port that is free for both UDP and TCP in {MAX_BIND_ATTEMPTS} attempts"
        ))),
    }
}

/// Binds a dual-stack socket to `port`, or an IPv4 socket if the kernel has no IPv6 support.
fn bind_wildcard_address(socket_type: Type, port: u16) -> io::Result<Socket> {
    let (socket, ip): (_, IpAddr) = match Socket::new(Domain::IPV6, socket_type, None) {
        Ok(socket) => socket.set_only_v6(false).map(|()| (socket, Ipv6Addr::UNSPECIFIED.into()))?,
        Err(_) => (Socket::new(Domain::IPV4, socket_type, None)?, Ipv4Addr::UNSPECIFIED.into()),
    };
    socket.set_reuse_address(socket_type == Type::STREAM)?;
    socket.set_nonblocking(true)?;
    socket.bind(&SocketAddr::new(ip, port).into()).map(|()| socket)
}
