//! The handshake that establishes exactly one TCP connection per link.
//!
//! Either rank may connect, also simultaneously. Over TLS, the client sends the channel and the server
//! replies. Two plaintext bytes follow, which ensure that TLS has buffered no payload data: one from the
//! client, then one from the member with the lower id, sent only on the connection that it selects.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use ringleader_shared::failure::format_list;
use ringleader_shared::ids::MemberId;
use ringleader_shared::limits::HANDSHAKE_TIMEOUT;
use ringleader_shared::listener;
use ringleader_shared::plan::LinkChoice;
use ringleader_shared::timer::ActiveTimer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::channel::Channel;
use super::event::NetworkEvent;
use super::names;
use super::progress::Network;
use super::tcp::Stream;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Delay before addresses other than the preferred one are tried.
const SECONDARY_ADDRESS_DELAY: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// A peer that is reachable only by TCP is reported as unresponsive after this time with no new connection
/// to any peer. While other connections succeed, a slow one is assumed to be queued.
const UNRESPONSIVE_TIMEOUT: Duration = Duration::from_secs(5);

/// Retries `addresses` until the link is connected or dropped. If `is_only_transport`, `peer` is reported
/// as unresponsive after `UNRESPONSIVE_TIMEOUT`.
pub async fn connect_to_peer(
    network: Arc<Network>,
    peer: MemberId,
    channel: Channel,
    addresses: Vec<SocketAddr>,
    is_only_transport: bool,
) {
    let (mut timer, mut last_connected_at) = (ActiveTimer::default(), *network.tcp.last_connected_at.lock());
    while network.tcp.is_connecting(peer, channel) {
        let mut attempt = pin!(connect_to_any_address(&network, peer, channel, &addresses));
        let result = loop {
            timer.advance_to(Instant::now());
            if let Ok(result) = timeout(RETRY_INTERVAL, &mut attempt).await {
                break result;
            }
        };
        let Err(error) = result else { continue };
        if std::mem::replace(&mut last_connected_at, *network.tcp.last_connected_at.lock())
            != last_connected_at
        {
            timer = ActiveTimer::default();
        }
        if error.raw_os_error() == Some(libc::EMFILE) {
            network.report_event(NetworkEvent::OutOfDescriptors);
        } else if network.tcp.is_connecting(peer, channel) {
            network.tcp.record_error(peer, &error);
            network.report_event(
                if is_only_transport && timer.advance_to(Instant::now()) >= UNRESPONSIVE_TIMEOUT {
                    NetworkEvent::UnresponsivePeers(vec![peer])
                } else {
                    NetworkEvent::ConnectStalled(peer, Some(channel))
                },
            );
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Returns when one of `addresses` has connected. Otherwise the error lists the cause for each address, unless
/// one is the descriptor limit.
async fn connect_to_any_address(
    network: &Network,
    peer: MemberId,
    channel: Channel,
    addresses: &[SocketAddr],
) -> io::Result<()> {
    let start_attempt = |(index, &address): (usize, &SocketAddr)| async move {
        let delay = SECONDARY_ADDRESS_DELAY * u32::from(index > 0);
        (address, connect_to_address(network, peer, channel, address, delay).await)
    };
    let mut attempts: FuturesUnordered<_> = addresses.iter().enumerate().map(start_attempt).collect();
    let (mut causes, mut descriptor_error) = (Vec::new(), None);
    while let Some((address, result)) = attempts.next().await {
        match result {
            Ok(()) => return Ok(()),
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => descriptor_error = Some(error),
            Err(error) => causes.push(format!("{error} at {address}")),
        }
    }
    let description =
        if addresses.is_empty() { "the peer has no usable address".into() } else { format_list(&causes) };
    Err(descriptor_error.unwrap_or_else(|| io::Error::other(description)))
}

async fn connect_to_address(
    network: &Network,
    peer: MemberId,
    channel: Channel,
    address: SocketAddr,
    delay: Duration,
) -> io::Result<()> {
    if !delay.is_zero() {
        sleep(delay).await;
    }
    let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect(address))
        .await
        .map_err(|_| make_timeout_error("connection"))??;
    socket.set_nodelay(true)?;
    let handshake = async {
        let name = names::format_server_name(network.member_id, peer).try_into().map_err(io::Error::other)?;
        let mut tls = TlsConnector::from(network.tcp.tls.client.clone()).connect(name, socket).await?;
        tls.write_all(&[bytemuck::bytes_of(&channel), &[get_plaintext_flag(network)]].concat()).await?;
        tls.flush().await?;
        let is_plaintext = tls.read_u8().await? & get_plaintext_flag(network) == 1;
        let (mut socket, tls) = tls.into_inner();
        socket.write_u8(1).await?;
        select_connection(network, peer, channel, socket, (!is_plaintext).then(|| tls.into())).await
    };
    timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(|_| make_timeout_error("handshake"))?
}

fn make_timeout_error(stage: &str) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("the {stage} timed out"))
}

/// Accepts connections on `listener` for the lifetime of the worker. A failed handshake is reported by its
/// client, which retries, because here it may come from any process.
pub async fn accept_connections(network: Arc<Network>, listener: TcpListener) {
    listener::accept_connections(listener, |socket, _| accept_handshake(network.clone(), socket)).await;
}

async fn accept_handshake(network: Arc<Network>, socket: TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut tls = TlsAcceptor::from(network.tcp.tls.server.clone()).accept(socket).await?;
    let peer = tls.get_ref().1.server_name().and_then(|name| names::parse_client_id(name, network.member_id));
    let peer = peer.ok_or(io::ErrorKind::PermissionDenied)?;
    let mut channel = Channel::EPOCH_MESSAGE;
    tls.read_exact(bytemuck::bytes_of_mut(&mut channel)).await?;
    let is_plaintext = tls.read_u8().await? & get_plaintext_flag(&network) == 1;
    tls.write_u8(get_plaintext_flag(&network)).await?;
    tls.flush().await?;
    let (mut socket, tls) = tls.into_inner();
    socket.read_u8().await?;
    select_connection(&network, peer, channel, socket, (!is_plaintext).then(|| tls.into())).await
}

fn get_plaintext_flag(network: &Network) -> u8 {
    (network.link_choice == LinkChoice::TcpPlain).into()
}

async fn select_connection(
    network: &Network,
    peer: MemberId,
    channel: Channel,
    mut socket: TcpStream,
    tls: Option<rustls::Connection>,
) -> io::Result<()> {
    let is_selector = network.member_id < peer;
    if !is_selector {
        socket.read_u8().await?;
    }
    let stream = Stream::new(socket.into_std()?, tls);
    network.tcp.readiness.register_socket(&stream.socket.tcp)?;
    network.tcp.try_insert_connection(peer, channel, stream, |stream| {
        !is_selector || io::Write::write(&mut &*stream.socket, &[1]).is_ok()
    });
    network.wake_sleeping_threads();
    Ok(())
}
