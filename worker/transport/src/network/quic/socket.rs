//! The UDP socket, which sends and receives batches of packets in one system call.

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

use quinn_proto::Transmit;
use quinn_udp::{EcnCodepoint, RecvMeta, UdpSocketState};
use ringleader_shared::fork::CloseOnFork;
use socket2::SockRef;

use crate::link::{LinkError, LinkResult};
use ringleader_sys::linux::{self, AnonymousPages};

/// Requested socket buffer size. The kernel caps it at `net.core.rmem_max` and `wmem_max`.
const KERNEL_BUFFER_BYTES: usize = 4 << 20;

/// Maximum payload of one send. quinn-udp would report a larger batch as sent.
const MAX_SEND_BATCH_BYTES: usize = 65_507;

const RECEIVE_BATCH_COUNT: usize = 4;
const RECEIVE_BATCH_BYTES: usize = 64 << 10;

pub struct Socket {
    _fork_guard: CloseOnFork,
    udp: Arc<UdpSocket>,
    state: UdpSocketState,
    is_ipv6: bool,
    /// The packets of the next batch.
    pub send_buffer: Vec<u8>,
    /// Metadata of the batch in `send_buffer`, while the kernel's send buffer is full.
    blocked_transmit: Option<Transmit>,
    /// An error that retransmission cannot recover from. It fails every link until the next epoch.
    pub permanent_error: Option<LinkError>,
    /// The error of the last batch that was lost for another reason, such as a missing route.
    pub send_error: Option<(SocketAddr, io::Error)>,
}

pub struct ReceiveBuffer {
    pages: AnonymousPages,
    metadata: [RecvMeta; RECEIVE_BATCH_COUNT],
}

impl ReceiveBuffer {
    pub fn new() -> io::Result<Box<Self>> {
        Ok(Box::new(Self {
            pages: AnonymousPages::new(RECEIVE_BATCH_COUNT * RECEIVE_BATCH_BYTES)?,
            metadata: Default::default(),
        }))
    }
}

impl Socket {
    pub fn new(udp: UdpSocket) -> io::Result<Self> {
        SockRef::from(&udp).set_recv_buffer_size(KERNEL_BUFFER_BYTES)?;
        SockRef::from(&udp).set_send_buffer_size(KERNEL_BUFFER_BYTES)?;
        let state = UdpSocketState::new((&udp).into())?;
        // quinn-udp enables timestamps, which nothing reads. A kernel that lacks the option has none to disable.
        _ = linux::disable_receive_timestamps(&udp);
        Ok(Self {
            _fork_guard: CloseOnFork::new(&udp),
            state,
            is_ipv6: udp.local_addr()?.is_ipv6(),
            udp: Arc::new(udp),
            send_buffer: Vec::new(),
            blocked_transmit: None,
            permanent_error: None,
            send_error: None,
        })
    }

    /// Returns the socket, so that it can be polled without holding the endpoint lock.
    pub fn clone_udp_socket(&self) -> Arc<UdpSocket> {
        self.udp.clone()
    }

    /// Converts `address` to this socket's address family. Returns `None` if that is impossible.
    pub fn map_address(&self, address: SocketAddr) -> Option<SocketAddr> {
        match address {
            SocketAddr::V4(v4) if self.is_ipv6 => Some((v4.ip().to_ipv6_mapped(), v4.port()).into()),
            _ => (address.is_ipv6() == self.is_ipv6).then_some(address),
        }
    }

    /// Returns the maximum number of packets of `packet_bytes` in one batch.
    pub fn get_max_batch_packets(&self, packet_bytes: u16) -> usize {
        self.state.max_gso_segments().min(MAX_SEND_BATCH_BYTES / usize::from(packet_bytes))
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked_transmit.is_some()
    }

    /// Retries the blocked batch, if any. Returns whether `send_buffer` is free for another batch.
    pub fn retry_blocked_send(&mut self) -> bool {
        if let Some(transmit) = self.blocked_transmit.take() {
            self.send_batch(transmit);
        }
        !self.is_blocked()
    }

    /// Sends the batch in `send_buffer`, or stores `transmit` for a retry if the socket would block.
    pub fn send_batch(&mut self, transmit: Transmit) {
        match self.try_send(&transmit, &self.send_buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.blocked_transmit = Some(transmit),
            result => {
                self.send_buffer.clear();
                // QUIC recovers the batch by retransmission. An oversized one is a probe of the path MTU.
                if let Err(error) = result
                    && error.raw_os_error() != Some(libc::EMSGSIZE)
                {
                    self.record_if_permanent(&error);
                    self.send_error = Some((transmit.destination, error));
                }
            }
        }
    }

    #[inline]
    pub fn check_socket(&self) -> LinkResult<()> {
        self.permanent_error.clone().map_or(Ok(()), Err)
    }

    fn record_if_permanent(&mut self, error: &io::Error) {
        if let Some(libc::EBADF | libc::ENOTSOCK | libc::ECONNABORTED | libc::EPIPE) = error.raw_os_error() {
            self.permanent_error
                .get_or_insert_with(|| io::Error::other(format!("the UDP socket failed: {error}")).into());
        }
    }

    pub fn try_send(&self, transmit: &Transmit, packets: &[u8]) -> io::Result<()> {
        let transmit = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8)),
            contents: &packets[..transmit.size],
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        self.state.try_send((&*self.udp).into(), &transmit)
    }

    /// Reads the available packet batches into `receive_buffer` without blocking.
    pub fn receive_batches<'a>(
        &mut self,
        receive_buffer: &'a mut ReceiveBuffer,
    ) -> impl Iterator<Item = (&'a RecvMeta, &'a [u8])> + use<'a> {
        let bytes = receive_buffer.pages.as_bytes_mut();
        let mut batches = bytes.chunks_mut(RECEIVE_BATCH_BYTES);
        let mut slices: [_; RECEIVE_BATCH_COUNT] =
            std::array::from_fn(|_| IoSliceMut::new(batches.next().unwrap_or_default()));
        let batch_count = self
            .state
            .recv((&*self.udp).into(), &mut slices, &mut receive_buffer.metadata)
            .inspect_err(|error| self.record_if_permanent(error))
            .unwrap_or(0);
        receive_buffer.metadata[..batch_count]
            .iter()
            .zip(bytes.chunks(RECEIVE_BATCH_BYTES))
            .map(|(metadata, bytes)| (metadata, &bytes[..metadata.len]))
    }
}
