//! A link over QUIC: one stream in each direction.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use parking_lot::Mutex;
use quinn_proto::{ConnectionHandle, ReadError, StreamId, WriteError};
use ringleader_shared::ids::MemberId;

use super::connection::{Connection, NO_ERROR_CODE};
use super::endpoint::Endpoint;
use super::send_chunk::{BytesInFlight, SendChunk};
use crate::link::{Link, LinkError, LinkResult, MAX_COPIED_BYTES, SMALL_WRITE_BYTES};
use crate::network::channel::Channel;
use ringleader_core::memory::{Source, Target};

pub struct Stream {
    endpoint: Arc<Mutex<Endpoint>>,
    binding: ConnectionBinding,
    channel: Channel,
    outbound: Option<StreamId>,
    inbound: Option<StreamId>,
    /// Number of bytes of the `Channel` header that have been written.
    header_bytes_written: usize,
    /// The part of a chunk that quinn has not accepted. The next write must begin with the same bytes.
    unwritten: Bytes,
    in_flight: Arc<BytesInFlight>,
    accepted_bytes: u64,
    completed_bytes: u64,
    /// quinn reports the end of a stream only once, so it is kept for later reads.
    read_error: Option<LinkError>,
}

/// Binds a stream to its first connection, because a later connection would lack the earlier bytes.
struct ConnectionBinding {
    peer: MemberId,
    connection_id: Option<(ConnectionHandle, u64)>,
}

impl ConnectionBinding {
    /// Runs `callback` on the bound connection, if any. `callback` returns whether it queued data to send.
    #[inline]
    fn run_on_connection(
        &mut self,
        endpoint: &mut Endpoint,
        callback: impl FnOnce(&mut Connection) -> Option<bool>,
    ) {
        self.connection_id = self.connection_id.or_else(|| endpoint.get_or_start_connection(self.peer));
        if let Some((handle, generation)) = self.connection_id
            && endpoint
                .get_connection(handle)
                .filter(|connection| connection.generation == generation)
                .and_then(callback)
                == Some(true)
        {
            endpoint.mark_dirty(handle);
        }
    }

    /// Fails if the bound connection has been lost.
    #[inline]
    fn check_connection(&self, endpoint: &mut Endpoint) -> LinkResult<()> {
        let Some((handle, generation)) = self.connection_id else { return Ok(()) };
        endpoint.socket.check_socket()?;
        match endpoint.get_connection(handle).filter(|connection| connection.generation == generation) {
            Some(connection) => connection.error.clone().map_or(Ok(()), Err),
            None => Err(io::Error::other("the QUIC connection was closed").into()),
        }
    }
}

impl Stream {
    pub fn new(endpoint: Arc<Mutex<Endpoint>>, peer: MemberId, channel: Channel) -> Self {
        let (binding, in_flight) = (ConnectionBinding { peer, connection_id: None }, Arc::default());
        Self {
            endpoint,
            binding,
            channel,
            outbound: None,
            inbound: None,
            header_bytes_written: 0,
            unwritten: Bytes::new(),
            in_flight,
            accepted_bytes: 0,
            completed_bytes: 0,
            read_error: None,
        }
    }

    /// Returns whether the stream has a connection, and starts connecting if it has none.
    pub fn is_connected(&mut self) -> bool {
        if self.binding.connection_id.is_none() {
            self.binding.run_on_connection(&mut self.endpoint.lock(), |_| None);
        }
        self.binding.connection_id.is_some()
    }
}

impl Link for Stream {
    fn write_bytes(&mut self, header: Source<'_>, body: Source<'_>) -> LinkResult<usize> {
        let channel_header =
            Source::from(bytemuck::bytes_of(&self.channel)).skip_bytes(self.header_bytes_written);
        if self.unwritten.is_empty() {
            self.unwritten = SendChunk::copy_parts([channel_header, header, body], &self.in_flight);
            self.in_flight.blocked.store(self.unwritten.len(), Relaxed);
        }
        let (pending_bytes, mut result, mut endpoint) = (self.unwritten.len(), Ok(()), self.endpoint.lock());
        self.binding.check_connection(&mut endpoint)?;
        self.binding.run_on_connection(&mut endpoint, |connection| {
            self.outbound = self.outbound.or_else(|| connection.open_stream(self.channel));
            match connection
                .inner
                .send_stream(self.outbound?)
                .write_chunks(std::slice::from_mut(&mut self.unwritten))
            {
                Ok(_) => _ = connection.response_timer.get_or_insert_default(),
                Err(WriteError::Blocked) => return None,
                Err(WriteError::Stopped(_) | WriteError::ClosedStream) => {
                    self.unwritten.clear();
                    result = Err(LinkError::Closed);
                }
            }
            if self.unwritten.is_empty() {
                self.in_flight.blocked.store(0, Relaxed);
            }
            if pending_bytes > SMALL_WRITE_BYTES
                && !connection.in_flight_counters.iter().any(|counter| Arc::ptr_eq(counter, &self.in_flight))
            {
                connection.in_flight_counters.push(self.in_flight.clone());
            }
            Some(true)
        });
        result?;
        let accepted_bytes = pending_bytes - self.unwritten.len();
        self.header_bytes_written += accepted_bytes.min(channel_header.len());
        let accepted_bytes = accepted_bytes.saturating_sub(channel_header.len());
        if body.len() <= MAX_COPIED_BYTES && self.completed_bytes == self.accepted_bytes {
            self.completed_bytes += accepted_bytes as u64;
        }
        self.accepted_bytes += accepted_bytes as u64;
        Ok(accepted_bytes)
    }

    fn read_bytes(&mut self, target: Target<'_>) -> LinkResult<usize> {
        self.read_error.clone().map_or(Ok(()), Err)?;
        let (mut read_bytes, mut endpoint) = (0, self.endpoint.lock());
        self.binding.run_on_connection(&mut endpoint, |connection| {
            self.inbound = self.inbound.or_else(|| connection.claim_stream(&self.channel));
            let mut stream = connection.inner.recv_stream(self.inbound?);
            let mut chunks =
                stream.read(true).inspect_err(|_| self.read_error = Some(LinkError::Closed)).ok()?;
            while read_bytes < target.len() && self.read_error.is_none() {
                match chunks.next(target.len() - read_bytes) {
                    Ok(Some(chunk)) => {
                        target.skip_bytes(read_bytes).copy_from(chunk.bytes[..].into());
                        read_bytes += chunk.bytes.len();
                    }
                    Ok(None) => self.read_error = Some(LinkError::Closed),
                    Err(ReadError::Blocked) => break,
                    Err(ReadError::Reset(_)) => {
                        self.read_error = Some(io::Error::other("the QUIC stream was reset").into())
                    }
                }
            }
            Some(chunks.finalize().should_transmit())
        });
        if read_bytes == 0 {
            self.read_error.clone().map_or_else(|| self.binding.check_connection(&mut endpoint), Err)?;
        }
        Ok(read_bytes)
    }

    /// A large write completes once it is acknowledged or transmitted. Its caller polls the network until then,
    /// because transmission by the progress thread is slower.
    fn get_completed_bytes(&mut self) -> u64 {
        if self.completed_bytes < self.accepted_bytes {
            let mut pending_bytes = 0;
            self.binding.run_on_connection(&mut self.endpoint.lock(), |connection| {
                let unacknowledged =
                    self.in_flight.unacknowledged.load(Relaxed).saturating_sub(self.unwritten.len());
                let is_transmitted = unacknowledged <= SMALL_WRITE_BYTES
                    || (unacknowledged as u64 <= connection.inner.congestion_state().window()
                        && !connection.is_dirty);
                if !is_transmitted && !connection.inner.is_closed() {
                    pending_bytes = unacknowledged as u64;
                }
                None
            });
            self.completed_bytes =
                self.completed_bytes.max(self.accepted_bytes.saturating_sub(pending_bytes));
        }
        self.completed_bytes
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.binding.connection_id.is_none() {
            return;
        }
        self.binding.run_on_connection(&mut self.endpoint.lock(), |connection| {
            if let Some(stream) = self.outbound {
                _ = connection.inner.send_stream(stream).finish();
            }
            if let Some(stream) = self.inbound.or_else(|| connection.claim_stream(&self.channel)) {
                _ = connection.inner.recv_stream(stream).stop(NO_ERROR_CODE);
            }
            Some(true)
        });
    }
}
