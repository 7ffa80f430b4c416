//! The worker actor's Unix socket connections to the other ranks on its host. They carry membership events
//! without the coordinator, and a connection that closes without a close message is the first indication
//! that the peer died.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use ringleader_shared::fork::CloseOnFork;
use ringleader_shared::frame::FrameError;
use ringleader_shared::ids::{EpochId, MemberId};
use ringleader_shared::message::EpochMessage;
use ringleader_shared::token::Token;
use tokio::net::UnixListener;
use tokio::sync::mpsc::{Sender, channel};

use super::connection::{self, MAX_QUEUED_MESSAGES};
use super::mailbox::{ActorMessage, Mailbox};
use ringleader_core::error::Error;
use ringleader_transport::shm::segment_server::SegmentServer;

/// Timeout for a local peer to send its segment request after connecting.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Delay after a failed `accept`, for example at the file descriptor limit.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Number of consecutive `accept` failures after which the epoch is failed. Local peers would otherwise
/// keep waiting for their shared memory segment.
const MAX_ACCEPT_FAILURES: u32 = 20;

#[derive(Default)]
pub struct LocalPeers {
    /// The send queue of each connection, of which a local peer has one. `None` is the graceful-close message.
    senders: Vec<(EpochId, Sender<Option<EpochMessage>>)>,
    /// Number of open connections, including those that are still closing.
    pub open_count: usize,
}

impl LocalPeers {
    /// Starts to exchange events with a peer, beginning with `recorded_events`.
    pub fn add_connection(
        &mut self,
        epoch: EpochId,
        peer_id: MemberId,
        socket: UnixStream,
        recorded_events: Vec<EpochMessage>,
        mailbox: Mailbox,
    ) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let socket = tokio::net::UnixStream::from_std(socket)?;
        let ((sender, send_queue), fork_guard) = (channel(MAX_QUEUED_MESSAGES), CloseOnFork::new(&socket));
        recorded_events.iter().for_each(|epoch_message| enqueue_event(&sender, epoch_message));
        self.senders.push((epoch, sender));
        self.open_count += 1;
        actix::spawn(async move {
            let mut is_graceful = false;
            let handle_message = async |message: Option<EpochMessage>| match message {
                Some(epoch_message) => _ = mailbox.send(ActorMessage::LocalPeerMessage(epoch_message)).await,
                None => is_graceful = true,
            };
            let result = connection::exchange_frames(socket, fork_guard, send_queue, handle_message).await;
            if let Some(error) = result.err().filter(FrameError::is_malformed) {
                let reason = format!("it cannot exchange events with a rank on its host: {error}");
                mailbox.do_send(ActorMessage::LocalPeerSetupFailed(reason));
            }
            mailbox.do_send(ActorMessage::LocalPeerDisconnected(epoch, peer_id, is_graceful));
        });
        Ok(())
    }

    pub fn broadcast_message(&self, epoch_message: &EpochMessage) {
        self.senders.iter().for_each(|(_, sender)| enqueue_event(sender, epoch_message));
    }

    pub fn close_connections(&mut self, should_close: impl Fn(EpochId) -> bool) {
        self.senders
            .extract_if(.., |(epoch, _)| should_close(*epoch))
            .for_each(|(_, sender)| _ = sender.try_send(None));
    }
}

/// Keeps one slot for the graceful-close message. A peer whose queue is full gets the event only from the
/// coordinator, and one whose connection has closed needs none.
fn enqueue_event(sender: &Sender<Option<EpochMessage>>, epoch_message: &EpochMessage) {
    if sender.capacity() > 1 {
        _ = sender.try_send(Some(epoch_message.clone()));
    }
}

fn make_setup_failure(action: &str, error: io::Error) -> String {
    format!("it {}", Error::wrap_system_error(action)(error))
}

/// Serves shared memory segment requests, and passes keep-alive connections to the actor.
pub async fn accept_local_peers(
    listener: UnixListener,
    segment_server: Arc<SegmentServer>,
    member_id: MemberId,
    token: Token,
    mailbox: Mailbox,
) {
    let _fork_guard = CloseOnFork::new(&listener);
    let mut failure_count = 0;
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                failure_count = 0;
                actix::spawn(serve_peer(
                    socket,
                    segment_server.clone(),
                    member_id,
                    token.clone(),
                    mailbox.clone(),
                ));
            }
            Err(error) => {
                failure_count += 1;
                if failure_count % MAX_ACCEPT_FAILURES == 0 {
                    let reason = make_setup_failure("accept a connection from a rank on its host", error);
                    mailbox.do_send(ActorMessage::LocalPeerSetupFailed(reason));
                }
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

async fn serve_peer(
    mut socket: tokio::net::UnixStream,
    segment_server: Arc<SegmentServer>,
    member_id: MemberId,
    token: Token,
    mailbox: Mailbox,
) {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, PermissionDenied, TimedOut, UnexpectedEof};
    let request = segment_server.serve_request(&mut socket, member_id, &token);
    let error = match tokio::time::timeout(REQUEST_TIMEOUT, request).await.unwrap_or(Err(TimedOut.into())) {
        Ok(request) => {
            let Some((epoch, peer_id)) = request.get_keep_alive_key() else { return };
            match socket.into_std() {
                Ok(socket) => {
                    return mailbox.do_send(ActorMessage::LocalPeerConnected(epoch, peer_id, socket));
                }
                Err(error) => error,
            }
        }
        // The client has gone or is not a rank of this job, which must not fail the job.
        Err(error)
            if matches!(
                error.kind(),
                BrokenPipe | ConnectionReset | PermissionDenied | TimedOut | UnexpectedEof
            ) =>
        {
            return tracing::debug!("dropped a local connection: {error}");
        }
        Err(error) => error,
    };
    // Keep the socket open, because the peer would interpret a close as this rank's death. Repeat the message,
    // because the actor may not have received the epoch's plan yet.
    let reason = make_setup_failure("share memory with a rank on its host", error);
    for _ in 0..MAX_ACCEPT_FAILURES {
        mailbox.do_send(ActorMessage::LocalPeerSetupFailed(reason.clone()));
        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
    }
}
