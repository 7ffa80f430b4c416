//! The messages of the worker actor.
//!
//! A calling thread waits while the mailbox holds [`MAILBOX_CAPACITY`] messages. A connection reads its next
//! frame only after the actor has handled the previous one. Network events never wait, because the actor's own
//! thread raises some; there is one for each connection attempt, lookup or event from a peer.

use std::os::unix::net::UnixStream;

use actix::{Message, Recipient};
use ringleader_shared::frame::FrameError;
use ringleader_shared::ids::{EpochId, MemberId};
use ringleader_shared::message::{EpochMessage, ToCoordinator, ToWorker};
use ringleader_transport::network::NetworkEvent;

use crate::connection::{ConnectError, CoordinatorConnection};

pub const MAILBOX_CAPACITY: usize = 4096;

pub type Mailbox = Recipient<ActorMessage>;

/// A message to the `WorkerActor`.
pub enum ActorMessage {
    /// Sends a message to the coordinator. While disconnected, the message is dropped, or resent in the
    /// next handshake.
    SendToCoordinator(ToCoordinator),
    /// Broadcasts an event that originated on this rank and is already applied to its groups.
    Broadcast(EpochMessage),
    /// A socket to keep open as the connection to a local peer for the given epoch.
    LocalPeerConnected(EpochId, MemberId, UnixStream),
    /// Sends the given leave message, if any, and stops the actor.
    Leave(Option<EpochMessage>),
    Network(NetworkEvent),
    /// Fails the epoch, because this rank cannot serve a local peer for the given reason.
    LocalPeerSetupFailed(String),
    ConnectFinished(Box<Result<CoordinatorConnection, ConnectError>>),
    /// A message received on the coordinator connection with the given ID.
    CoordinatorMessage(u64, ToWorker),
    CoordinatorDisconnected(u64, Result<(), FrameError>),
    LocalPeerMessage(EpochMessage),
    /// A local peer connection closed. The flag is true for a graceful close, and false if the peer died.
    LocalPeerDisconnected(EpochId, MemberId, bool),
}

impl Message for ActorMessage {
    type Result = ();
}
