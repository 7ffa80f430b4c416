//! The table in which the worker's control actor stores TCP connections for the calling threads.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use ringleader_shared::ids::{EpochId, GroupId, MemberId};
use ringleader_shared::tls::Credentials;

use super::stream::{Socket, Stream};
use crate::ended_groups::EndedGroups;
use crate::network::channel::Channel;
use ringleader_shared::plan::LinkKind;
use ringleader_sys::linux::{self, Epoll, TcpInfo};

/// Unacknowledged retransmissions after which a peer is unresponsive. The fifth occurs after 6 s.
const MAX_RETRANSMISSIONS: u8 = 5;

enum ConnectionSlot {
    Connecting,
    Ready(Box<Stream>),
    InUse(Arc<Socket>, LinkKind),
}

pub struct TcpConnections {
    pub(crate) tls: Credentials,
    /// At most one entry per peer, group and traffic class, until the group or its epoch ends.
    slots: Mutex<HashMap<(MemberId, Channel), ConnectionSlot>>,
    /// Locked after `slots`.
    ended_groups: Mutex<EndedGroups>,
    /// Each peer's last handshake error, until it connects or the epoch ends.
    last_errors: Mutex<HashMap<MemberId, String>>,
    /// Peers that are unreachable over QUIC, until the epoch ends.
    fallback_peers: Mutex<HashSet<MemberId>>,
    /// When the most recent connection was established.
    pub(crate) last_connected_at: Mutex<Instant>,
    pub readiness: Epoll,
}

impl TcpConnections {
    pub fn new(tls: Credentials) -> io::Result<Self> {
        Ok(Self {
            tls,
            slots: Mutex::default(),
            ended_groups: Mutex::default(),
            last_errors: Mutex::default(),
            fallback_peers: Mutex::default(),
            last_connected_at: Mutex::new(Instant::now()),
            readiness: Epoll::new()?,
        })
    }

    /// Marks the link as connecting if it has no slot. Returns whether the caller must start the connection.
    pub fn request_connection(&self, peer: MemberId, channel: Channel) -> bool {
        let mut slots = self.slots.lock();
        !self.has_ended(channel)
            && !slots.contains_key(&(peer, channel))
            && slots.insert((peer, channel), ConnectionSlot::Connecting).is_none()
    }

    pub(crate) fn is_connecting(&self, peer: MemberId, channel: Channel) -> bool {
        matches!(self.slots.lock().get(&(peer, channel)), Some(ConnectionSlot::Connecting))
    }

    /// Stores `stream` if the link has no connection and `confirm_stream` returns true.
    pub(crate) fn try_insert_connection(
        &self,
        peer: MemberId,
        channel: Channel,
        stream: Stream,
        confirm_stream: impl FnOnce(&Stream) -> bool,
    ) {
        let mut slots = self.slots.lock();
        if matches!(slots.get(&(peer, channel)), None | Some(ConnectionSlot::Connecting))
            && !self.has_ended(channel)
            && confirm_stream(&stream)
        {
            self.last_errors.lock().remove(&peer);
            *self.last_connected_at.lock() = stream.connected_at;
            slots.insert((peer, channel), ConnectionSlot::Ready(Box::new(stream)));
        }
    }

    pub fn take_connection(&self, peer: MemberId, channel: Channel) -> Option<Stream> {
        let mut slots = self.slots.lock();
        let slot = slots.get_mut(&(peer, channel))?;
        let ConnectionSlot::Ready(stream) = slot else { return None };
        let in_use_slot = ConnectionSlot::InUse(stream.socket.clone(), stream.get_link_kind());
        if let ConnectionSlot::Ready(stream) = std::mem::replace(slot, in_use_slot) {
            Some(*stream)
        } else {
            None
        }
    }

    pub fn remove_connection(&self, peer: MemberId, channel: Channel) {
        self.slots.lock().remove(&(peer, channel));
    }

    /// Drops the slots of epochs before `epoch`, and clears `fallback_peers` so that QUIC is retried.
    pub fn enter_epoch(&self, epoch: EpochId) {
        self.slots.lock().retain(|(_, channel), _| channel.epoch >= epoch.0);
        self.fallback_peers.lock().clear();
        self.last_errors.lock().clear();
    }

    /// Returns whether `peer` was newly added to `fallback_peers`.
    pub fn mark_fallback_peer(&self, peer: MemberId) -> bool {
        self.fallback_peers.lock().insert(peer)
    }

    pub fn is_fallback_peer(&self, peer: MemberId) -> bool {
        self.fallback_peers.lock().contains(&peer)
    }

    /// Drops the slots of `group`, and refuses its later connections.
    pub fn release_group(&self, group: GroupId) {
        let mut slots = self.slots.lock();
        self.ended_groups.lock().insert_group(group);
        slots.retain(|(_, channel), _| channel.group != group.0);
    }

    fn has_ended(&self, channel: Channel) -> bool {
        self.ended_groups.lock().contains_group(GroupId(channel.group))
    }

    pub fn record_error(&self, peer: MemberId, error: &io::Error) {
        self.last_errors.lock().insert(peer, error.to_string());
    }

    pub fn get_last_error(&self, peer: MemberId) -> Option<String> {
        self.last_errors.lock().get(&peer).cloned()
    }

    /// Whether the peers have acknowledged all data of `group`, or of all groups if it is `None`. A connection
    /// whose state cannot be read is not drained.
    pub fn is_drained(&self, group: Option<GroupId>) -> bool {
        self.slots.lock().iter().all(|((_, channel), slot)| match slot {
            ConnectionSlot::InUse(socket, _) if group.is_none_or(|group| channel.group == group.0) => {
                linux::is_tcp_drained(&socket.tcp).unwrap_or(false)
            }
            _ => true,
        })
    }

    /// Returns the statistics of the connections in use, where the kernel provides them.
    pub fn list_statistics(&self) -> Vec<(MemberId, LinkKind, TcpInfo)> {
        let slots = self.slots.lock();
        slots
            .iter()
            .filter_map(|(&(peer, _), slot)| match slot {
                ConnectionSlot::InUse(socket, kind) => {
                    Some((peer, *kind, linux::get_tcp_info(&socket.tcp).ok()?))
                }
                _ => None,
            })
            .collect()
    }

    pub fn find_unresponsive_peers(&self) -> Vec<MemberId> {
        self.list_statistics()
            .into_iter()
            .filter(|(.., info)| info.retransmission_count >= MAX_RETRANSMISSIONS)
            .map(|(peer, ..)| peer)
            .collect()
    }
}
