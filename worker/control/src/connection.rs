//! Control-plane connections: connecting to the coordinator, and exchanging frames on a stream.

use std::net::IpAddr;
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::select_ok;
use futures_util::{SinkExt, StreamExt};
use ringleader_shared::address::Address;
use ringleader_shared::failure::format_list;
use ringleader_shared::fork::CloseOnFork;
use ringleader_shared::frame::{Codec, FrameError};
use ringleader_shared::ids::JobName;
use ringleader_shared::tls::{self, COORDINATOR_NAME, Credentials};
use ringleader_shared::token::Token;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::mpsc::Receiver;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::codec::{FramedRead, FramedWrite};

/// Kept short, so that workers reconnect to a restarted coordinator host within the reconnect grace period.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The capacity of a connection's send queue. Only a peer that has stopped reading fills it.
pub const MAX_QUEUED_MESSAGES: usize = 1 << 17;

pub struct CoordinatorConnection {
    pub fork_guard: CloseOnFork,
    pub stream: TlsStream<TcpStream>,
    /// The local IP address of the route to the coordinator.
    pub local_ip: IpAddr,
}

/// A failure to connect. Each message is formatted to follow the coordinator's address.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("does not resolve ({0}); check RINGLEADER_COORDINATOR, or use an IP address")]
    Unresolved(io::Error),
    #[error("does not respond ({0}); check that it is running")]
    NoResponse(io::Error),
    #[error(
        "uses a different token; run `ringleader token` on its host, and set RINGLEADER_TOKEN to the output \
         for this process"
    )]
    TokenMismatch,
    #[error("is not a Ringleader coordinator ({0}); check the port")]
    ProtocolMismatch(io::Error),
}

/// The settings with which a coordinator is found and authenticated.
#[derive(Clone)]
pub struct CoordinatorOptions {
    pub address: Address,
    /// The ports to try if the coordinator's port is derived from `job`. Otherwise empty.
    pub candidate_ports: Vec<u16>,
    pub job: Option<JobName>,
    pub token: Token,
}

/// The coordinator's address and the TLS configuration for connecting to it.
#[derive(Clone)]
pub struct CoordinatorEndpoint {
    address: Address,
    /// The ports to try if the coordinator's port is derived from the job name. Otherwise empty.
    candidate_ports: Vec<u16>,
    tls: TlsConnector,
}

impl CoordinatorEndpoint {
    pub fn new(options: &CoordinatorOptions, tls: Credentials) -> Self {
        let (address, candidate_ports) = (options.address.clone(), options.candidate_ports.clone());
        let job_protocol =
            options.job.as_ref().filter(|_| !candidate_ports.is_empty()).map(tls::make_job_protocol);
        Self {
            address,
            candidate_ports,
            tls: tls
                .with_alpn_protocols(&[job_protocol.as_deref().unwrap_or(tls::ANY_JOB_PROTOCOL)])
                .client
                .into(),
        }
    }

    pub fn has_candidate_ports(&self) -> bool {
        !self.candidate_ports.is_empty()
    }

    pub async fn connect_to_coordinator(&self) -> Result<CoordinatorConnection, ConnectError> {
        let mut result = connect_to_address(&self.address, &self.tls).await;
        for &port in self.candidate_ports.iter().skip(1) {
            if let Err(ConnectError::NoResponse(_) | ConnectError::ProtocolMismatch(_)) = result {
                result = connect_to_address(&Address { port, ..self.address.clone() }, &self.tls).await;
            }
        }
        result
    }
}

impl fmt::Display for CoordinatorEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.candidate_ports.as_slice() {
            [] => write!(f, "the coordinator at {}", self.address),
            ports => write!(
                f,
                "the coordinator in rank 0, at {} on one of the ports {},",
                self.address.host,
                format_list(ports)
            ),
        }
    }
}

async fn connect_to_address(
    address: &Address,
    tls: &TlsConnector,
) -> Result<CoordinatorConnection, ConnectError> {
    let candidates =
        lookup_host((address.host.as_str(), address.port)).await.map_err(ConnectError::Unresolved)?;
    let attempts: Vec<_> = candidates.map(|candidate| Box::pin(TcpStream::connect(candidate))).collect();
    if attempts.is_empty() {
        return Err(ConnectError::Unresolved(io::ErrorKind::NotFound.into()));
    }
    let connection_future = async {
        let (socket, _) = timeout(CONNECT_TIMEOUT, select_ok(attempts)).await??;
        let (fork_guard, local_address) = (CloseOnFork::new(&socket), socket.local_addr()?);
        // If no process listens on a local port, TCP simultaneous open may connect the socket to itself.
        if local_address == socket.peer_addr()? {
            socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        socket.set_nodelay(true)?;
        let server_name = COORDINATOR_NAME.try_into().expect("COORDINATOR_NAME is a valid DNS name");
        let stream = timeout(HANDSHAKE_TIMEOUT, tls.connect(server_name, socket)).await??;
        io::Result::Ok(CoordinatorConnection { fork_guard, stream, local_ip: local_address.ip() })
    };
    connection_future.await.map_err(|error| match error.kind() {
        _ if tls::is_token_mismatch(&error) => ConnectError::TokenMismatch,
        io::ErrorKind::InvalidData => ConnectError::ProtocolMismatch(error),
        _ => ConnectError::NoResponse(error),
    })
}

/// Sends the messages from `send_queue` and calls `handle_message` for each received message, until the
/// peer closes `stream`, or `send_queue` is closed and empty.
pub async fn exchange_frames<In: DeserializeOwned, Out: Serialize>(
    stream: impl AsyncRead + AsyncWrite,
    fork_guard: CloseOnFork,
    mut send_queue: Receiver<Out>,
    mut handle_message: impl AsyncFnMut(In),
) -> Result<(), FrameError> {
    let (reader, writer) = tokio::io::split(stream);
    let (mut reader, mut writer) =
        (FramedRead::new(reader, Codec::default()), FramedWrite::new(writer, Codec::<In>::default()));
    let _fork_guard = fork_guard;
    let read_loop = async {
        while let Some(message) = reader.next().await {
            handle_message(message?).await;
        }
        Ok(())
    };
    let write_loop = async {
        while let Some(message) = send_queue.recv().await {
            match writer.send(message).await {
                Ok(()) => {}
                // The codec has refused a message above the frame limit.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Err(error.into()),
                // The read loop reports the broken connection, after the peer's final messages.
                Err(_) => std::future::pending().await,
            }
        }
        Ok(())
    };
    tokio::select! {
        result = read_loop => result,
        result = write_loop => result,
    }
}
