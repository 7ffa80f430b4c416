//! The state of the QUIC endpoint: a rank's socket, peers and connections.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use quinn_proto::{ClientConfig, ConnectionHandle, EndpointEvent};
use ringleader_shared::ids::{GroupId, MemberId};
use ringleader_shared::plan::Plan;
use ringleader_shared::timer::ActiveTimer;
use ringleader_shared::tls::Credentials;

use super::connection::Connection;
use super::settings::Settings;
use super::socket::{ReceiveBuffer, Socket};
use crate::ended_groups::EndedGroups;
use crate::network::event::EventCallback;
use crate::shm::Doorbell;

pub enum PeerState {
    Connecting {
        check_count: u32,
        timer: ActiveTimer,
        /// At most `MAX_PENDING_MESSAGES`.
        pending_messages: Vec<Vec<u8>>,
    },
    Connected(ConnectionHandle),
    /// The peer has left. If it had a connection, the data received on it stays readable.
    Disconnected(Option<ConnectionHandle>),
    /// TCP is used instead, until the next epoch or until an incoming connection from the peer succeeds.
    TcpFallback,
}

pub struct Endpoint {
    pub(super) quic: quinn_proto::Endpoint,
    pub(super) client_config: ClientConfig,
    pub socket: Socket,
    pub(super) receive_buffer: Option<Box<ReceiveBuffer>>,
    pub(super) member_id: MemberId,
    pub(super) plan: Option<Arc<Plan>>,
    /// At most one entry per member, like `last_errors`.
    pub(super) peers: HashMap<MemberId, PeerState>,
    /// Each peer's last handshake or send error, until it connects or the epoch ends.
    pub last_errors: HashMap<MemberId, String>,
    pub(super) ended_groups: EndedGroups,
    /// Indexed by handle. A closed connection's handle is not reused until it is removed from this list.
    pub(super) connections: Vec<Option<Connection>>,
    last_generation: u64,
    pub(super) dirty_handles: Vec<ConnectionHandle>,
    /// Lower bound on the expiry time of all timers.
    pub(super) next_timer: Instant,
    pub(super) last_health_check: Instant,
    /// When the progress thread's socket poll times out. Valid while `is_progress_thread_polling`.
    pub(super) poll_deadline: Instant,
    pub is_progress_thread_polling: bool,
    pub is_stopped: bool,
    /// Whether a handshake has completed since the last health check.
    pub(super) has_connected: bool,
    pub sleeping_doorbells: Vec<Doorbell>,
    pub(super) event_callback: EventCallback,
}

impl Endpoint {
    pub fn new(
        socket: Socket,
        tls: Credentials,
        member_id: MemberId,
        event_callback: EventCallback,
    ) -> std::io::Result<Self> {
        let (Settings { endpoint, server, client }, now) = (Settings::new(tls), Instant::now());
        Ok(Self {
            quic: quinn_proto::Endpoint::new(endpoint, Some(server), true, None),
            client_config: client,
            socket,
            receive_buffer: Some(ReceiveBuffer::new()?),
            member_id,
            plan: None,
            peers: HashMap::new(),
            last_errors: HashMap::new(),
            ended_groups: EndedGroups::default(),
            connections: Vec::new(),
            last_generation: 0,
            dirty_handles: Vec::new(),
            next_timer: now,
            last_health_check: now,
            poll_deadline: now,
            is_progress_thread_polling: false,
            is_stopped: false,
            has_connected: false,
            sleeping_doorbells: Vec::new(),
            event_callback,
        })
    }

    #[inline]
    pub fn get_connection(&mut self, handle: ConnectionHandle) -> Option<&mut Connection> {
        self.connections.get_mut(handle.0)?.as_mut()
    }

    /// Marks the connection `handle` as possibly having packets to send.
    #[inline]
    pub fn mark_dirty(&mut self, handle: ConnectionHandle) {
        if self
            .get_connection(handle)
            .is_some_and(|connection| !std::mem::replace(&mut connection.is_dirty, true))
        {
            self.dirty_handles.push(handle);
        }
    }

    /// Drops the unclaimed streams of `group`, now and when they arrive. Returns whether there are packets to send.
    pub fn release_group(&mut self, group: GroupId) -> bool {
        self.ended_groups.insert_group(group);
        for handle in self.list_handles() {
            if self.get_connection(handle).is_some_and(|connection| {
                connection.drop_unclaimed_streams(|channel| channel.group == group.0)
            }) {
                self.mark_dirty(handle);
            }
        }
        !self.dirty_handles.is_empty()
    }

    pub fn close_all_connections(&mut self) {
        self.is_stopped = true;
        self.list_handles().for_each(|handle| self.remove_connection(handle));
    }

    pub(super) fn list_handles(&self) -> impl Iterator<Item = ConnectionHandle> + use<> {
        (0..self.connections.len()).map(ConnectionHandle)
    }

    pub(super) fn add_connection(
        &mut self,
        handle: ConnectionHandle,
        inner: quinn_proto::Connection,
        peer: Option<MemberId>,
    ) {
        self.connections.resize_with(self.connections.len().max(handle.0 + 1), || None);
        self.last_generation += 1;
        self.connections[handle.0] = Some(Connection::new(inner, self.last_generation, peer));
        self.mark_dirty(handle);
    }

    /// Sends the close packet once and drops the connection. If that packet is lost, the peer's next
    /// packet is answered with a stateless reset.
    pub(super) fn remove_connection(&mut self, handle: ConnectionHandle) {
        let Some(mut connection) = self.connections[handle.0].take() else { return };
        let (now, mut close_packet) = (Instant::now(), Vec::new());
        connection.close_connection(now);
        if let Some(transmit) = connection.inner.poll_transmit(now, 1, &mut close_packet) {
            _ = self.socket.try_send(&transmit, &close_packet);
        }
        self.quic.handle_event(handle, EndpointEvent::drained());
    }
}
