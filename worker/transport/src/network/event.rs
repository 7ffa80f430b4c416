//! What the network reports to the worker's control actor.

use std::sync::Arc;

use ringleader_shared::ids::{EpochId, MemberId, Rank};
use ringleader_shared::message::EpochMessage;

use super::channel::Channel;

pub enum NetworkEvent {
    EpochMessage(EpochMessage),
    /// The peer sent an epoch message that cannot be decoded, for the given reason.
    MalformedMessage(MemberId, String),
    /// A link is required to a rank of a large job whose addresses have not been looked up.
    LookupRequired(EpochId, Rank),
    TcpConnectionRequired(MemberId, Channel),
    /// Connecting to the peer has stalled, but a connection in the reverse direction may succeed. The
    /// channel is `None` for QUIC and `Some` for TCP.
    ConnectStalled(MemberId, Option<Channel>),
    TcpFallback(MemberId),
    OutOfDescriptors,
    /// Reported repeatedly while these peers do not respond.
    UnresponsivePeers(Vec<MemberId>),
}

/// May be called with the endpoint locked, so it must only forward the event.
pub type EventCallback = Arc<dyn Fn(NetworkEvent) + Send + Sync>;
