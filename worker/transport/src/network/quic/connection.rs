//! A QUIC connection and the mapping of its streams to channels.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use quinn_proto::{Dir, ReadError, StreamEvent, StreamId, VarInt, WriteError};
use ringleader_shared::ids::{GroupId, MemberId};
use ringleader_shared::limits::{MAX_FRAME_BYTES, MAX_GROUPS};
use ringleader_shared::timer::ActiveTimer;

use super::send_chunk::BytesInFlight;
use crate::link::{LinkError, SMALL_WRITE_BYTES, TrafficClass};
use crate::network::channel::Channel;

/// The error code of every close, stop and reset. Failure causes are sent as epoch messages instead.
pub const NO_ERROR_CODE: VarInt = VarInt::from_u32(0);

/// Maximum number of epoch messages queued for one peer. Beyond it the peer is not reading, and later messages
/// reach it only through the coordinator.
pub const MAX_PENDING_MESSAGES: usize = MAX_GROUPS;

/// Maximum number of a peer's concurrent streams, which bounds each table of streams. A peer at the limit waits.
const MAX_STREAMS: u32 = (4 * MAX_GROUPS * TrafficClass::COUNT) as u32;

pub struct Connection {
    pub inner: quinn_proto::Connection,
    /// Distinguishes this connection from a later one that reuses its handle.
    pub generation: u64,
    /// `None` only until the SNI name of an incoming handshake has been received.
    pub peer: Option<MemberId>,
    pub is_established: bool,
    /// The time since data was sent with no response. `None` if no response is pending.
    pub response_timer: Option<ActiveTimer>,
    /// Set once the connection is closed or lost.
    pub error: Option<LinkError>,
    /// Whether the connection is in `Endpoint::dirty_handles`.
    pub is_dirty: bool,
    /// Total time during which a stream had more than `SMALL_WRITE_BYTES` in flight.
    pub busy_time: Duration,
    busy_since: Option<Instant>,
    /// The counters of the streams that have had a write larger than `SMALL_WRITE_BYTES`.
    pub in_flight_counters: Vec<Arc<BytesInFlight>>,
    /// Incoming streams whose `Channel` header or epoch message is incomplete, with the bytes read so far.
    incoming_streams: Vec<(StreamId, Vec<u8>)>,
    /// Streams that no link has claimed yet, until their group or its epoch ends.
    unclaimed_streams: HashMap<Channel, StreamId>,
    /// Outgoing streams that the peer has not fully acknowledged.
    outgoing_streams: HashMap<StreamId, Channel>,
    /// The unwritten bytes of each queued epoch message, and its stream once that is open.
    pending_messages: VecDeque<(Option<StreamId>, Bytes)>,
}

impl Connection {
    pub fn new(inner: quinn_proto::Connection, generation: u64, peer: Option<MemberId>) -> Self {
        Self {
            inner,
            generation,
            peer,
            is_established: false,
            response_timer: Some(ActiveTimer::default()),
            error: None,
            is_dirty: false,
            busy_time: Duration::ZERO,
            busy_since: None,
            in_flight_counters: Vec::new(),
            incoming_streams: Vec::new(),
            unclaimed_streams: HashMap::new(),
            outgoing_streams: HashMap::new(),
            pending_messages: VecDeque::new(),
        }
    }

    pub fn open_stream(&mut self, channel: Channel) -> Option<StreamId> {
        let stream = self.inner.streams().open(Dir::Uni)?;
        self.outgoing_streams.insert(stream, channel);
        Some(stream)
    }

    /// Accumulates `busy_time` up to `now`. Called after every event on the connection.
    #[inline]
    pub fn update_busy_time(&mut self, now: Instant) {
        self.in_flight_counters.retain(|counter| Arc::strong_count(counter) > 1);
        let is_busy =
            self.in_flight_counters.iter().any(|counter| counter.get_unblocked_bytes() > SMALL_WRITE_BYTES);
        self.busy_time += std::mem::replace(&mut self.busy_since, is_busy.then_some(now))
            .map_or(Duration::ZERO, |since| now - since);
    }

    pub fn claim_stream(&mut self, channel: &Channel) -> Option<StreamId> {
        self.unclaimed_streams.remove(channel)
    }

    pub fn queue_epoch_message(&mut self, message: &[u8]) {
        if self.error.is_none() && self.pending_messages.len() < MAX_PENDING_MESSAGES {
            self.pending_messages
                .push_back((None, [bytemuck::bytes_of(&Channel::EPOCH_MESSAGE), message].concat().into()));
        }
    }

    /// Finishes the streams of `group` (all groups if `None`). Returns whether the peer has acknowledged
    /// all their data or the connection is closed.
    pub fn finish_streams(&mut self, group: Option<GroupId>) -> bool {
        let mut is_delivered = self.pending_messages.is_empty();
        for (&stream, channel) in
            self.outgoing_streams.iter().filter(|(_, channel)| group.is_none_or(|id| channel.group == id.0))
        {
            is_delivered = false;
            // The extra PING makes the peer acknowledge the last packet without the ACK delay.
            if *channel != Channel::EPOCH_MESSAGE && self.inner.send_stream(stream).finish().is_ok() {
                self.inner.ping();
            }
        }
        is_delivered || self.inner.is_closed()
    }

    pub fn close_connection(&mut self, now: Instant) {
        self.inner.close(now, NO_ERROR_CODE, Bytes::new());
        self.record_loss("this rank closed it");
    }

    pub fn record_loss(&mut self, reason: impl std::fmt::Display) {
        self.error.get_or_insert_with(|| {
            io::Error::other(format!("the QUIC connection was lost: {reason}")).into()
        });
        self.pending_messages.clear();
    }

    pub fn handle_stream_event(&mut self, event: StreamEvent) {
        match event {
            StreamEvent::Opened { dir } => {
                while let Some(stream) = self.inner.streams().accept(dir) {
                    self.incoming_streams.push((stream, Vec::new()));
                }
                let open_count = self.inner.streams().remote_open_streams(dir);
                if 2 * open_count > self.inner.max_concurrent_streams(dir) {
                    self.inner.set_max_concurrent_streams(
                        dir,
                        ((4 * open_count).min(MAX_STREAMS.into()) as u32).into(),
                    );
                }
            }
            StreamEvent::Finished { id } => _ = self.outgoing_streams.remove(&id),
            StreamEvent::Stopped { id, .. } => {
                _ = self.inner.send_stream(id).reset(NO_ERROR_CODE);
                self.outgoing_streams.remove(&id);
            }
            _ => {}
        }
    }

    /// Reads the headers of incoming streams, and passes complete epoch messages to `handle_message`. A stream
    /// for whose channel `is_stale` is true is dropped.
    pub fn read_incoming_streams(
        &mut self,
        is_stale: impl Fn(&Channel) -> bool,
        mut handle_message: impl FnMut(&[u8]),
    ) {
        const HEADER_BYTES: usize = size_of::<Channel>();
        let connection = &mut self.inner;
        self.incoming_streams.retain_mut(|(stream, bytes)| {
            let state = read_stream_prefix(connection, *stream, bytes, HEADER_BYTES);
            match bytes.get(..HEADER_BYTES).map(bytemuck::pod_read_unaligned) {
                None => return state == ReadState::Blocked,
                Some(Channel::EPOCH_MESSAGE) => {
                    match read_stream_prefix(connection, *stream, bytes, HEADER_BYTES + MAX_FRAME_BYTES + 1) {
                        ReadState::Blocked => return true,
                        ReadState::Reset => {}
                        ReadState::Filled | ReadState::Finished => handle_message(&bytes[HEADER_BYTES..]),
                    }
                }
                Some(channel) if is_stale(&channel) => {}
                Some(channel) => {
                    self.unclaimed_streams.insert(channel, *stream);
                    return false;
                }
            }
            _ = connection.recv_stream(*stream).stop(NO_ERROR_CODE);
            false
        });
    }

    /// Writes the queued epoch messages in order, until the stream limit or flow control blocks one.
    pub fn write_epoch_messages(&mut self) {
        while let Some((stream, mut unwritten)) = self.pending_messages.pop_front() {
            let stream = stream.or_else(|| self.open_stream(Channel::EPOCH_MESSAGE));
            let is_blocked = stream.is_none_or(|stream| {
                let mut stream = self.inner.send_stream(stream);
                match stream.write_chunks(std::slice::from_mut(&mut unwritten)) {
                    Ok(written) if written.chunks == 1 => _ = stream.finish(),
                    Ok(_) | Err(WriteError::Blocked) => return true,
                    Err(WriteError::Stopped(_) | WriteError::ClosedStream) => {}
                }
                false
            });
            if is_blocked {
                return self.pending_messages.push_front((stream, unwritten));
            }
        }
    }

    /// Drops the unclaimed streams for whose channel `is_stale` is true. Returns whether there were any.
    pub fn drop_unclaimed_streams(&mut self, is_stale: impl Fn(&Channel) -> bool) -> bool {
        let previous_count = self.unclaimed_streams.len();
        for (_, stream) in self.unclaimed_streams.extract_if(|channel, _| is_stale(channel)) {
            _ = self.inner.recv_stream(stream).stop(NO_ERROR_CODE);
        }
        self.unclaimed_streams.len() < previous_count
    }
}

#[derive(PartialEq, Eq)]
enum ReadState {
    Filled,
    Blocked,
    Finished,
    Reset,
}

/// Reads `stream` until `bytes` has length `len`.
fn read_stream_prefix(
    connection: &mut quinn_proto::Connection,
    stream: StreamId,
    bytes: &mut Vec<u8>,
    len: usize,
) -> ReadState {
    let mut stream = connection.recv_stream(stream);
    let Ok(mut chunks) = stream.read(true) else { return ReadState::Reset };
    while bytes.len() < len {
        match chunks.next(len - bytes.len()) {
            Ok(Some(chunk)) => bytes.extend_from_slice(&chunk.bytes),
            Ok(None) => return ReadState::Finished,
            Err(ReadError::Blocked) => return ReadState::Blocked,
            Err(ReadError::Reset(_)) => return ReadState::Reset,
        }
    }
    ReadState::Filled
}
