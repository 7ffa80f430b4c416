//! Per-peer state of the endpoint: establishes one connection per peer and detects unresponsive peers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn_proto::ConnectionHandle;
use quinn_proto::crypto::rustls::HandshakeData;
use ringleader_shared::ids::MemberId;
use ringleader_shared::plan::{LinkKind, Plan};
use ringleader_shared::rank_metrics::LinkMetrics;
use ringleader_shared::timer::ActiveTimer;

use super::connection::{Connection, MAX_PENDING_MESSAGES};
use super::endpoint::{Endpoint, PeerState};
use crate::network::event::NetworkEvent;
use crate::network::names;

pub const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(250);
const CHECKS_PER_SECOND: u32 = 4;

/// Average number of health checks per ping in a large job, where a ping at every check would take CPU
/// time from the stragglers.
const LARGE_JOB_CHECKS_PER_PING: u32 = 8;

/// Timeout of a connection attempt or handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Upper bound of the connect timeout. The timeout is `dead_after / 2`, because ranks that are allowed
/// long stalls may also be slow to complete a handshake.
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Lower bound of the response timeout. With QUIC's backoff, a 1 s outage can need another 1 s to recover.
const MIN_RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);

pub fn describe_error(error: impl std::fmt::Display, address: SocketAddr) -> String {
    format!("{error} at {}", SocketAddr::new(address.ip().to_canonical(), address.port()))
}

impl Endpoint {
    /// Returns the handle and generation of the connection to `peer`. Starts connecting if `peer` is new.
    pub fn get_or_start_connection(&mut self, peer: MemberId) -> Option<(ConnectionHandle, u64)> {
        match self.peers.get(&peer) {
            Some(&PeerState::Connected(handle) | &PeerState::Disconnected(Some(handle))) => {
                Some((handle, self.get_connection(handle)?.generation))
            }
            Some(_) => None,
            None => {
                self.peers.insert(
                    peer,
                    PeerState::Connecting {
                        check_count: 0,
                        timer: ActiveTimer::default(),
                        pending_messages: Vec::new(),
                    },
                );
                self.start_handshakes(peer, 0..1);
                None
            }
        }
    }

    pub fn enter_epoch(&mut self, plan: &Arc<Plan>) {
        (self.plan, self.socket.permanent_error) = (Some(plan.clone()), None);
        self.last_errors.clear();
        // The plan of a large job lists only some members, so a peer that it omits may still be a member.
        let is_removed = |peer| plan.is_small() && plan.find_rank(peer).is_none();
        for handle in self.list_handles() {
            let Some(connection) = self.get_connection(handle) else { continue };
            if connection.inner.is_closed() || connection.peer.is_some_and(is_removed) {
                self.remove_connection(handle);
            } else {
                connection.drop_unclaimed_streams(|channel| channel.epoch < plan.id.0);
                self.mark_dirty(handle);
            }
        }
        let connections = &self.connections;
        self.peers.retain(|&id, peer| match peer {
            PeerState::Connected(handle) => connections[handle.0].is_some(),
            PeerState::Connecting { .. } => plan.find_rank(id).is_some(),
            PeerState::Disconnected(_) | PeerState::TcpFallback => false,
        });
    }

    pub fn broadcast_epoch_message(&mut self, message: &[u8], extra_peer: Option<MemberId>) {
        extra_peer.map(|peer| self.get_or_start_connection(peer));
        let mut handles = Vec::new();
        for (&id, peer) in &mut self.peers {
            match peer {
                PeerState::Connected(handle) => handles.push(*handle),
                PeerState::Connecting { pending_messages, .. }
                    if extra_peer == Some(id) && pending_messages.len() < MAX_PENDING_MESSAGES =>
                {
                    pending_messages.push(message.into())
                }
                _ => {}
            }
        }
        for handle in handles {
            self.get_connection(handle)
                .into_iter()
                .for_each(|connection| connection.queue_epoch_message(message));
            self.mark_dirty(handle);
        }
    }

    pub fn get_link_metrics(&self, plan: &Plan) -> Vec<LinkMetrics> {
        let get_metrics = |connection: &Connection| {
            let (peer, stats) = (plan.find_rank(connection.peer?)?, connection.inner.stats());
            let (round_trip, packets, lost) =
                (stats.path.rtt, stats.path.sent_packets, stats.path.lost_packets);
            Some(LinkMetrics {
                peer,
                kind: LinkKind::Quic,
                round_trip_time: round_trip,
                sent_packets: packets,
                lost_packets: lost,
                sent_bytes: stats.udp_tx.bytes,
                busy_time: connection.busy_time,
            })
        };
        self.connections
            .iter()
            .flatten()
            .filter(|connection| connection.is_established)
            .filter_map(get_metrics)
            .collect()
    }

    pub fn mark_tcp_fallback(&mut self, peer: MemberId) {
        if let Some(state @ PeerState::Connecting { .. }) = self.peers.get_mut(&peer) {
            *state = PeerState::TcpFallback;
        }
    }

    pub fn disconnect_peer(&mut self, peer: MemberId) {
        let handle = match self.peers.get(&peer) {
            Some(&PeerState::Connected(handle)) => Some(handle),
            Some(PeerState::Disconnected(_)) => return,
            _ => None,
        };
        self.peers.insert(peer, PeerState::Disconnected(handle));
        self.abort_handshakes(peer, None);
        if let Some(handle) = handle {
            self.get_connection(handle)
                .into_iter()
                .for_each(|connection| connection.close_connection(Instant::now()));
            self.mark_dirty(handle);
        }
    }

    /// Starts a handshake with each address of `peer` in `address_indices`. The first to succeed is kept.
    fn start_handshakes(&mut self, peer: MemberId, address_indices: std::ops::Range<usize>) {
        let Some(plan) = self.plan.clone().filter(|_| !self.is_stopped) else { return };
        // On a simultaneous open, the member with the greater id keeps only the incoming handshake.
        let is_incoming_handshake =
            |connection: &Connection| connection.peer == Some(peer) && connection.inner.side().is_server();
        if self.member_id > peer && self.connections.iter().flatten().any(is_incoming_handshake) {
            return;
        }
        let find_member = |id| plan.get_member(plan.find_rank(id)?);
        let addresses = find_member(self.member_id)
            .zip(find_member(peer))
            .map(|(local_member, peer_member)| local_member.get_peer_addresses(peer_member))
            .unwrap_or_default();
        for &address in addresses.iter().take(address_indices.end).skip(address_indices.start) {
            let name = names::format_server_name(self.member_id, peer);
            let Some(address) = self.socket.map_address(address) else { continue };
            match self.quic.connect(Instant::now(), self.client_config.clone(), address, &name) {
                Ok((handle, connection)) => self.add_connection(handle, connection, Some(peer)),
                Err(error) => _ = self.last_errors.insert(peer, describe_error(error, address)),
            }
        }
    }

    fn abort_handshakes(&mut self, peer: MemberId, retained_handle: Option<ConnectionHandle>) {
        for handle in self.list_handles().filter(|&handle| Some(handle) != retained_handle) {
            if self
                .get_connection(handle)
                .is_some_and(|connection| connection.peer == Some(peer) && !connection.is_established)
            {
                self.remove_connection(handle);
            }
        }
    }

    /// Identifies the peer of an incoming handshake from its SNI name. Each pair keeps one connection, so
    /// that acknowledgements piggyback on data: on a simultaneous open, the greater id aborts its attempt.
    pub(super) fn identify_peer(&mut self, handle: ConnectionHandle) {
        let member_id = self.member_id;
        let Some(connection) = self.get_connection(handle) else { return };
        let handshake_data = connection
            .inner
            .crypto_session()
            .handshake_data()
            .and_then(|data| data.downcast::<HandshakeData>().ok());
        connection.peer = handshake_data
            .and_then(|handshake_data| names::parse_client_id(&handshake_data.server_name?, member_id));
        let Some(peer) = connection.peer else { return self.remove_connection(handle) };
        if matches!(self.peers.get(&peer), Some(PeerState::Connected(_) | PeerState::Disconnected(_))) {
            return self.remove_connection(handle);
        }
        for other_handle in self.list_handles().filter(|_| member_id > peer) {
            if self.get_connection(other_handle).is_some_and(|connection| {
                connection.peer == Some(peer) && connection.inner.side().is_client()
            }) {
                self.remove_connection(other_handle);
            }
        }
    }

    pub(super) fn mark_established(&mut self, handle: ConnectionHandle) {
        let Some(connection) = self.connections[handle.0].as_mut() else { return };
        let Some(peer) = connection.peer else { return self.remove_connection(handle) };
        (connection.is_established, connection.response_timer, self.has_connected) = (true, None, true);
        self.last_errors.remove(&peer);
        if let Some(PeerState::Connecting { pending_messages, .. }) =
            self.peers.insert(peer, PeerState::Connected(handle))
        {
            pending_messages.iter().for_each(|message| connection.queue_epoch_message(message));
        }
        self.abort_handshakes(peer, Some(handle));
    }

    /// Runs one health check, `step` after the previous one. Connections are pinged only while a call sleeps, so
    /// idle ones send nothing.
    pub(super) fn check_peers(&mut self, step: Duration) {
        let is_small = self.plan.as_ref().is_none_or(|plan| plan.is_small());
        let should_ping = !self.sleeping_doorbells.is_empty()
            && (is_small || fastrand::u32(..LARGE_JOB_CHECKS_PER_PING) == 0);
        // While other handshakes complete, a slow one is only queued, and retries would slow all of them.
        let is_connecting = std::mem::take(&mut self.has_connected);
        for handle in self.list_handles() {
            let Some(connection) = self.get_connection(handle) else { continue };
            match &mut connection.response_timer {
                Some(_) if !connection.is_established && is_connecting => {}
                Some(timer) if !connection.is_established && timer.get_elapsed() >= CONNECT_TIMEOUT => {
                    self.remove_connection(handle)
                }
                Some(timer) => _ = timer.advance_by(step),
                None if should_ping => {
                    connection.response_timer = Some(ActiveTimer::default());
                    connection.inner.ping();
                    self.mark_dirty(handle);
                }
                None => {}
            }
        }
        // Wait 1 s longer than `dead_after`, so that the coordinator reports a stalled peer first.
        let dead_after = self.plan.as_ref().map_or(Duration::ZERO, |plan| plan.dead_after);
        let response_timeout = (dead_after + Duration::from_secs(1)).max(MIN_RESPONSE_TIMEOUT);
        let connect_timeout = (dead_after / 2).clamp(CONNECT_TIMEOUT, MAX_CONNECT_TIMEOUT);
        let mut unresponsive_peers = Vec::new();
        for id in self.peers.keys().copied().collect::<Vec<_>>() {
            let is_timed_out = match self.peers.get_mut(&id) {
                Some(PeerState::Connecting { check_count, timer, .. }) if !is_connecting => {
                    *check_count += 1;
                    let (check_count, elapsed) = (*check_count, timer.advance_by(step));
                    self.retry_connection(id, check_count);
                    elapsed >= connect_timeout
                }
                Some(&mut PeerState::Connected(handle)) => self
                    .get_connection(handle)
                    .and_then(|connection| connection.response_timer)
                    .is_some_and(|timer| timer.get_elapsed() >= response_timeout),
                _ => false,
            };
            if is_timed_out {
                unresponsive_peers.push(id);
            }
        }
        if !unresponsive_peers.is_empty() {
            (self.event_callback)(NetworkEvent::UnresponsivePeers(unresponsive_peers));
        }
    }

    /// Tries the secondary addresses from the second check on, so that a multi-homed host normally
    /// connects through the preferred address.
    fn retry_connection(&mut self, peer: MemberId, check_count: u32) {
        let has_handshake = self.connections.iter().flatten().any(|connection| connection.peer == Some(peer));
        if check_count == 2 || !has_handshake {
            self.start_handshakes(peer, usize::from(has_handshake)..usize::MAX);
        }
        if check_count % CHECKS_PER_SECOND == 3 {
            (self.event_callback)(NetworkEvent::ConnectStalled(peer, None));
        }
    }
}
