//! An accept loop that limits the resources used by unauthenticated TCP connections.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local, yield_now};
use tokio::time::{sleep, timeout};

use crate::fork::CloseOnFork;
use crate::limits::HANDSHAKE_TIMEOUT;

/// The delay after `accept` fails, for example because the descriptor limit is reached.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Returns the process's soft limit on open file descriptors.
pub fn get_descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Runs `perform_handshake` on each connection accepted by `listener`, for at most [`HANDSHAKE_TIMEOUT`].
///
/// Pending handshakes may use half of the descriptor limit. Beyond that the oldest one is aborted, so idle
/// connections cannot prevent a worker from connecting.
pub async fn accept_connections<F: Future + 'static>(
    listener: TcpListener,
    perform_handshake: impl Fn(TcpStream, SocketAddr) -> F,
) {
    let _fork_guard = CloseOnFork::new(&listener);
    let max_handshakes = get_descriptor_limit() / 2;
    let mut handshakes = VecDeque::<JoinHandle<_>>::new();
    loop {
        match listener.accept().await {
            Ok((socket, mut peer)) => {
                // A dual-stack listener reports IPv4 peers as `::ffff:a.b.c.d`.
                peer.set_ip(peer.ip().to_canonical());
                handshakes.push_back(spawn_local(timeout(HANDSHAKE_TIMEOUT, perform_handshake(socket, peer))))
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
        while let Some(oldest) = handshakes.front()
            && (oldest.is_finished() || handshakes.len() > max_handshakes)
        {
            handshakes.pop_front().inspect(JoinHandle::abort);
            // The aborted task closes its socket only when it is next polled.
            yield_now().await;
        }
    }
}
