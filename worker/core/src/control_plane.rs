//! What a group needs from the control plane. The engine calls this trait and the control crate implements
//! it, so neither imports the other.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ringleader_shared::ids::{EpochId, MemberId};
use ringleader_shared::message::{EpochMessage, ToCoordinator};

use crate::group_state::GroupState;

/// No method blocks on the network.
pub trait ControlPlane: Send + Sync {
    /// Delivers the epoch's membership events to `group` from now on, starting with those already known.
    fn register_group(&self, epoch: EpochId, group: &Arc<GroupState>);

    /// Stops the delivery of events to `group`, and keeps its metrics.
    fn unregister_group(&self, group: &GroupState);

    /// Applies `message` to this rank's groups before it returns, and then sends it to all other ranks.
    fn broadcast_message(&self, message: EpochMessage);

    /// Sends `message` if the coordinator is connected, and drops it otherwise.
    fn send_to_coordinator(&self, message: ToCoordinator);

    fn has_coordinator(&self) -> bool;

    /// Uses `socket`, which is connected to `peer` on this host, to detect that peer's exit during `epoch`.
    fn add_local_peer(&self, epoch: EpochId, peer: MemberId, socket: UnixStream);
}
