//! Hosts a coordinator in one process of a job, and gives its address to the other processes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use ringleader_coordinator::{Options, Server, StartError};
use ringleader_core::error::{Error, Result};
use ringleader_shared::address::Address;
use ringleader_shared::token::Token;
use ringleader_sys::linux;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A way to exchange a few bytes between rank 0 and the other ranks before they have joined a job, such as
/// MPI or a key-value store. It need not be private, because the token is never sent through it.
///
/// Every rank calls `gather_bytes` once and then `broadcast_bytes` once.
pub trait Exchange {
    /// Sends `bytes` to rank 0. Rank 0 returns the bytes of all other ranks, in any order, and may include its
    /// own. The result on the other ranks is ignored.
    fn gather_bytes(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Returns rank 0's `bytes` on every rank. The other ranks pass an empty slice.
    fn broadcast_bytes(&mut self, bytes: &[u8]) -> Result<Vec<u8>>;

    /// Returns the host through which the exchange runs, if any. Rank 0 then advertises its address on the route
    /// to that host, instead of its hostname.
    fn get_server_host(&self) -> Option<String> {
        None
    }
}

#[derive(Serialize, Deserialize)]
struct BootstrapMessage<T> {
    /// `None` if rank 0 runs on the exchange server's host. Each rank then uses its own hostname for that server.
    host: Option<String>,
    port: u16,
    payload: T,
}

/// Runs `listen` on rank 0, and returns on every rank the address of the port that it opened, with its
/// payload. The argument of `listen` is whether all ranks are on one host.
pub fn share_address<T: Serialize + DeserializeOwned>(
    rank: usize,
    exchange: &mut dyn Exchange,
    listen: impl FnOnce(bool) -> Result<(u16, T)>,
) -> Result<(Address, T)> {
    let (network_id, server_host) = (get_network_id().into_bytes(), exchange.get_server_host());
    let network_ids = exchange.gather_bytes(&network_id)?;
    let announcement = if rank == 0 {
        let is_single_host = network_ids.iter().all(|peer_id| *peer_id == network_id);
        let host = select_advertised_host(is_single_host, server_host.as_deref());
        let result = listen(is_single_host).map(|(port, payload)| BootstrapMessage { host, port, payload });
        let message = serde_json::to_vec(&result.as_ref().map_err(Error::to_string));
        exchange.broadcast_bytes(&message.expect("an announcement can be serialized"))?;
        result?
    } else {
        serde_json::from_slice::<Result<BootstrapMessage<T>, String>>(&exchange.broadcast_bytes(&[])?)
            .map_err(|cause| {
                Error::Join(format!("cannot parse rank 0's address; run one release on all ranks: {cause}"))
            })?
            .map_err(|cause| Error::Join(format!("rank 0 could not open a port: {cause}")))?
    };
    let host = announcement.host.or(server_host).unwrap_or_else(|| "localhost".into());
    Ok((Address { host, port: announcement.port }, announcement.payload))
}

fn select_advertised_host(is_single_host: bool, server_host: Option<&str>) -> Option<String> {
    if is_single_host {
        return Some(Ipv4Addr::LOCALHOST.to_string());
    }
    match server_host.and_then(find_route) {
        Some(route) => (!route.is_local()).then(|| route.source.to_string()),
        None => Some(linux::get_hostname()),
    }
}

/// Starts a coordinator with `options` on the first free one of `ports`, which must not be empty. It listens
/// only on loopback if `is_single_host`.
pub fn start_coordinator(
    token: &Token,
    is_single_host: bool,
    ports: &[u16],
    options: &Options,
) -> Result<Server, StartError> {
    let ip = if is_single_host { Ipv4Addr::LOCALHOST.into() } else { IpAddr::from(Ipv6Addr::UNSPECIFIED) };
    let (&port, remaining_ports) = ports.split_first().expect("`ports` is not empty");
    match Server::start_thread(token, &Options { listen_address: (ip, port).into(), ..options.clone() }) {
        Err(StartError::InUse { .. }) if !remaining_ports.is_empty() => {
            start_coordinator(token, is_single_host, remaining_ports, options)
        }
        result => result,
    }
}

/// Returns an ID that is equal for the processes that share a loopback interface.
pub fn get_network_id() -> String {
    let [namespace, _] = linux::get_namespace_and_uid();
    format!("{} {:x} {namespace}", linux::get_hostname(), linux::get_kernel_id())
}

/// Whether `host` means the local host wherever it is resolved.
pub fn is_loopback_literal(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// Whether an address of `host` belongs to this host.
pub fn is_local_host(host: &str) -> bool {
    resolve_host(host).any(|address| UdpSocket::bind((address.ip(), 0)).is_ok())
}

/// The two ends of the route to a host.
pub(crate) struct Route {
    pub source: IpAddr,
    destination: IpAddr,
}

impl Route {
    fn is_local(&self) -> bool {
        self.source.is_loopback() || self.source == self.destination
    }
}

/// Returns `None` if `host` does not resolve or has no route.
pub(crate) fn find_route(host: &str) -> Option<Route> {
    resolve_host(host).find_map(|destination| {
        let wildcard_ip: IpAddr =
            if destination.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((wildcard_ip, 0)).ok()?;
        // Connecting a UDP socket only looks up the route, and sends no packet.
        socket.connect(destination).ok()?;
        Some(Route { source: socket.local_addr().ok()?.ip(), destination: destination.ip() })
    })
}

/// The addresses have an arbitrary non-zero port.
pub(crate) fn resolve_host(host: &str) -> impl Iterator<Item = SocketAddr> {
    (host, 1).to_socket_addrs().into_iter().flatten()
}
