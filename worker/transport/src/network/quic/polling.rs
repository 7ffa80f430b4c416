//! Drives the endpoint: dispatches received packets and timer events to its connections, and sends their packets.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use quinn_proto::{ConnectionError, ConnectionHandle, DatagramEvent, EcnCodepoint};
use quinn_udp::RecvMeta;
use ringleader_shared::frame;
use ringleader_shared::ids::GroupId;

use super::endpoint::Endpoint;
use super::peers::{HEALTH_CHECK_INTERVAL, describe_error};
use crate::network::channel::Channel;
use crate::network::event::NetworkEvent;
use crate::shm::Doorbell;

/// Maximum number of concurrent handshakes. Further incoming connections are ignored.
const MAX_HANDSHAKES: usize = 1024;

/// Maximum number of batches sent on one connection before the socket is polled for received packets.
const MAX_BATCHES_PER_POLL: usize = 2;

impl Endpoint {
    pub fn make_progress(&mut self) {
        let now = Instant::now();
        self.process_dirty_connections(now);
        let mut receive_buffer =
            self.receive_buffer.take().expect("`receive_buffer` is restored after each use");
        let mut has_received_packets = false;
        for (metadata, packets) in self.socket.receive_batches(&mut receive_buffer) {
            has_received_packets = true;
            let mut packets = BytesMut::from(packets);
            while !packets.is_empty() {
                self.handle_packet(now, metadata, packets.split_to(metadata.stride.clamp(1, packets.len())));
            }
        }
        self.receive_buffer = Some(receive_buffer);
        // Timers run after packets: after a process stall, an expired timer's acknowledgement may be queued.
        if now >= self.next_timer {
            self.fire_timers(now);
        } else if !has_received_packets {
            return;
        }
        self.process_dirty_connections(now);
        if has_received_packets {
            self.sleeping_doorbells.iter().for_each(Doorbell::wake_waiters);
        }
    }

    pub fn flush_packets(&mut self) {
        if !self.dirty_handles.is_empty() {
            self.process_dirty_connections(Instant::now());
        }
    }

    /// Records that the progress thread is about to poll the socket. Returns the poll timeout.
    pub fn prepare_background_poll(&mut self) -> Duration {
        let now = Instant::now();
        let has_work = !self.dirty_handles.is_empty() && !self.socket.is_blocked();
        (self.is_progress_thread_polling, self.poll_deadline) =
            (true, if has_work { now } else { self.next_timer });
        self.poll_deadline.saturating_duration_since(now)
    }

    /// Whether there is new work, or an earlier timer, for which the polling progress thread must be woken.
    pub fn needs_wakeup(&self) -> bool {
        !self.dirty_handles.is_empty() || self.socket.is_blocked() || self.next_timer < self.poll_deadline
    }

    /// Calls `Connection::finish_streams` on every connection. Returns whether all data is acknowledged.
    pub fn finish_streams(&mut self, group: Option<GroupId>) -> bool {
        let mut is_delivered = true;
        for handle in self.list_handles() {
            if self.get_connection(handle).is_some_and(|connection| !connection.finish_streams(group)) {
                is_delivered = false;
                self.mark_dirty(handle);
            }
        }
        if !is_delivered {
            self.make_progress();
        }
        is_delivered
    }

    fn handle_packet(&mut self, now: Instant, metadata: &RecvMeta, packet: BytesMut) {
        let (ecn, mut reply) = (metadata.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8)), Vec::new());
        let response = match self.quic.handle(now, metadata.addr, metadata.dst_ip, ecn, packet, &mut reply) {
            Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                if let Some(connection) = self.get_connection(handle) {
                    connection.inner.handle_event(event);
                    connection.response_timer = connection
                        .response_timer
                        .filter(|_| !connection.is_established || connection.inner.is_closed());
                }
                return self.mark_dirty(handle);
            }
            Some(DatagramEvent::NewConnection(incoming)) => {
                if self.connections.iter().flatten().filter(|connection| !connection.is_established).count()
                    >= MAX_HANDSHAKES
                {
                    return self.quic.ignore(incoming);
                }
                match self.quic.accept(incoming, now, &mut reply, None) {
                    Ok((handle, inner)) => return self.add_connection(handle, inner, None),
                    Err(error) => error.response,
                }
            }
            Some(DatagramEvent::Response(transmit)) => Some(transmit),
            None => None,
        };
        if let Some(transmit) = response {
            _ = self.socket.try_send(&transmit, &reply);
        }
    }

    fn process_dirty_connections(&mut self, now: Instant) {
        let mut index = 0;
        while let Some(&handle) = self.dirty_handles.get(index) {
            self.process_events(handle);
            if self.transmit_packets(handle, now) {
                self.dirty_handles.swap_remove(index);
            } else {
                index += 1;
            }
        }
        self.socket.retry_blocked_send();
    }

    fn process_events(&mut self, handle: ConnectionHandle) {
        while let Some(connection) = self.connections[handle.0].as_mut() {
            while let Some(event) = connection.inner.poll_endpoint_events() {
                // `remove_connection` reports the drained event instead, once the handle can be reused.
                if let Some(response_event) =
                    (!event.is_drained()).then(|| self.quic.handle_event(handle, event)).flatten()
                {
                    connection.inner.handle_event(response_event);
                }
            }
            match connection.inner.poll() {
                Some(quinn_proto::Event::Stream(event)) => connection.handle_stream_event(event),
                Some(quinn_proto::Event::HandshakeDataReady) if connection.peer.is_none() => {
                    self.identify_peer(handle)
                }
                Some(quinn_proto::Event::Connected) => self.mark_established(handle),
                Some(quinn_proto::Event::ConnectionLost { reason }) if !connection.is_established => {
                    // A peer closes the redundant handshakes of a simultaneous open, which is no error.
                    if !matches!(reason, ConnectionError::ApplicationClosed(_)) {
                        let error = describe_error(reason, connection.inner.remote_address());
                        self.last_errors.extend(
                            connection
                                .peer
                                .filter(|_| connection.inner.side().is_client())
                                .map(|peer| (peer, error)),
                        );
                    }
                    self.remove_connection(handle);
                }
                Some(quinn_proto::Event::ConnectionLost { reason }) => {
                    connection.response_timer.get_or_insert_default();
                    connection.record_loss(reason);
                }
                Some(_) => {}
                None if !connection.is_established => return,
                None => {
                    let epoch = self.plan.as_ref().map_or(0, |plan| plan.id.0);
                    let is_stale = |channel: &Channel| {
                        channel.epoch < epoch || self.ended_groups.contains_group(GroupId(channel.group))
                    };
                    let peer = connection.peer.expect("an established connection has a peer");
                    connection.read_incoming_streams(is_stale, |bytes| {
                        (self.event_callback)(match frame::decode_message(bytes) {
                            Ok(message) => NetworkEvent::EpochMessage(message),
                            Err(error) => NetworkEvent::MalformedMessage(peer, error.to_string()),
                        })
                    });
                    return connection.write_epoch_messages();
                }
            }
        }
    }

    /// Returns whether the connection `handle` currently has no more packets to send.
    fn transmit_packets(&mut self, handle: ConnectionHandle, now: Instant) -> bool {
        let Some(connection) = self.connections[handle.0].as_mut() else { return true };
        connection.update_busy_time(now);
        let max_packets = self.socket.get_max_batch_packets(connection.inner.current_mtu());
        connection.is_dirty = (0..=MAX_BATCHES_PER_POLL).all(|batch| {
            let may_send = batch < MAX_BATCHES_PER_POLL && self.socket.retry_blocked_send();
            !may_send
                || connection
                    .inner
                    .poll_transmit(now, max_packets, &mut self.socket.send_buffer)
                    .map(|transmit| self.socket.send_batch(transmit))
                    .is_some()
        });
        if let Some((address, error)) =
            self.socket.send_error.take_if(|(address, _)| *address == connection.inner.remote_address())
        {
            self.last_errors.extend(connection.peer.map(|peer| (peer, describe_error(error, address))));
        }
        self.next_timer =
            connection.inner.poll_timeout().map_or(self.next_timer, |timer| timer.min(self.next_timer));
        !connection.is_dirty
    }

    fn fire_timers(&mut self, now: Instant) {
        if now >= self.last_health_check + HEALTH_CHECK_INTERVAL {
            let step = now - std::mem::replace(&mut self.last_health_check, now);
            self.check_peers(step);
        }
        self.next_timer = self.last_health_check + HEALTH_CHECK_INTERVAL;
        for handle in self.list_handles() {
            let Some(connection) = self.get_connection(handle) else { continue };
            match connection.inner.poll_timeout() {
                Some(timer) if timer <= now => {
                    connection.inner.handle_timeout(now);
                    self.mark_dirty(handle);
                }
                timer => self.next_timer = timer.map_or(self.next_timer, |timer| timer.min(self.next_timer)),
            }
        }
    }
}
