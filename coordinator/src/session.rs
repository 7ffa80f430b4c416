//! One actor per connection, which converts between TLS frames and state machine events.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use actix::io::{FramedWrite, WriteHandler};
use actix::prelude::*;
use ringleader_shared::fork::CloseOnFork;
use ringleader_shared::frame::{Codec, FrameError};
use ringleader_shared::ids::MemberId;
use ringleader_shared::message::{ToCoordinator, ToWorker};
use ringleader_shared::{listener, tls};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::WriteHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::codec::FramedRead;

use crate::mailbox::{Input, SessionCommand};
use crate::observe::StatusStore;
use crate::state::{Event, SessionId};

/// The time that a worker has to close a connection after the coordinator has closed its write half.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

/// The heartbeat timeout does not apply if all of a job's hosts are unreachable, so TCP keepalive and
/// `TCP_USER_TIMEOUT` must close their connections.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const TCP_USER_TIMEOUT: Duration = Duration::from_secs(60);

type Stream = TlsStream<TcpStream>;

/// The state shared by all sessions.
#[derive(Clone)]
pub struct SessionContext {
    pub tls: TlsAcceptor,
    pub coordinator: Recipient<Input>,
    pub status_store: Arc<StatusStore>,
}

impl SessionContext {
    /// Starts a session for every connection on `listener` that authenticates with the token.
    pub async fn accept_sessions(self, listener: TcpListener) {
        let session_count = Cell::new(0);
        listener::accept_connections(listener, |socket, peer| {
            self.clone().handle_connection(
                SessionId(session_count.replace(session_count.get() + 1)),
                socket,
                peer,
            )
        })
        .await;
    }

    async fn handle_connection(self, id: SessionId, socket: TcpStream, peer: SocketAddr) {
        match self.perform_handshake(socket).await {
            Ok(stream) => Session::start_actor(id, stream, peer, self),
            Err(error) if tls::is_token_mismatch(&error) => {
                tracing::warn!(
                    "refused {peer}: it holds another token; run `ringleader token` on this host to print the expected token"
                );
            }
            Err(error) => tracing::debug!("handshake with {peer} failed: {error}"),
        }
    }

    async fn perform_handshake(&self, socket: TcpStream) -> io::Result<Stream> {
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(
            &TcpKeepalive::new().with_time(KEEPALIVE_INTERVAL).with_interval(KEEPALIVE_INTERVAL),
        )?;
        #[cfg(target_os = "linux")]
        SockRef::from(&socket).set_tcp_user_timeout(Some(TCP_USER_TIMEOUT))?;
        self.tls.accept(socket).await
    }
}

pub struct Session {
    _fork_guard: CloseOnFork,
    id: SessionId,
    peer: SocketAddr,
    member: Option<MemberId>,
    writer: FramedWrite<ToWorker, WriteHalf<Stream>, Codec<ToCoordinator>>,
    session_context: SessionContext,
}

impl Session {
    fn start_actor(id: SessionId, stream: Stream, peer: SocketAddr, session_context: SessionContext) {
        let _fork_guard = CloseOnFork::new(stream.get_ref().0);
        let (reader, writer) = tokio::io::split(stream);
        Self::create(|context| {
            session_context.coordinator.do_send(Input::SessionOpened(id, context.address().recipient()));
            context.add_stream(FramedRead::new(reader, Codec::<ToCoordinator>::default()));
            let mut writer = FramedWrite::new(writer, Codec::default(), context);
            // The first frame carries the protocol version, so that an incompatible worker can report it.
            writer.write(ToWorker::KeepAlive);
            Self { _fork_guard, id, peer, member: None, writer, session_context }
        });
    }

    fn close_connection(&mut self, context: &mut Context<Self>) {
        self.writer.close();
        context.run_later(LINGER_TIMEOUT, |_, context| context.stop());
    }
}

impl Actor for Session {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.session_context.coordinator.do_send(Input::Event(Event::Closed(self.id)));
    }
}

impl StreamHandler<Result<ToCoordinator, FrameError>> for Session {
    fn handle(&mut self, frame: Result<ToCoordinator, FrameError>, context: &mut Context<Self>) {
        let mut message = match frame {
            Ok(message) => message,
            Err(FrameError::Io(error)) => {
                if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other) {
                    tracing::warn!("dropped {}: {error}", self.peer);
                }
                return context.stop();
            }
            Err(error) => return tracing::warn!("refused {}: {error}", self.peer),
        };
        message.truncate_lists();
        match (&mut message, self.member) {
            (ToCoordinator::Join(join), None) => self.member = Some(join.member.id),
            (ToCoordinator::Heartbeat(heartbeat), Some(member)) => {
                self.session_context.status_store.record_heartbeat(
                    member,
                    self.id,
                    std::mem::take(&mut heartbeat.metrics),
                    heartbeat.groups.clone(),
                );
            }
            (ToCoordinator::GetReport, None) => {
                self.writer
                    .write(ToWorker::Report(Box::new(self.session_context.status_store.make_report())));
                return self.close_connection(context);
            }
            _ => {}
        }
        self.session_context.coordinator.do_send(Input::Event(Event::Message(self.id, message)));
    }

    fn finished(&mut self, context: &mut Context<Self>) {
        self.close_connection(context);
    }
}

impl WriteHandler<io::Error> for Session {}

impl Handler<SessionCommand> for Session {
    type Result = ();

    fn handle(&mut self, command: SessionCommand, context: &mut Context<Self>) {
        match command {
            SessionCommand::Send(message) => self.writer.write(message),
            SessionCommand::Close => self.close_connection(context),
        }
    }
}
