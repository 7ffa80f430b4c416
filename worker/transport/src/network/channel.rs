//! The header of every stream. It identifies the epoch, group and traffic class, so that data from
//! another epoch or group is never delivered to a link.

use bytemuck::{Pod, Zeroable};
use ringleader_shared::ids::{EpochId, GroupId};

use crate::link::TrafficClass;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Channel {
    pub epoch: u128,
    pub group: u128,
    traffic_class: u128,
}

impl Channel {
    /// Header of a stream that carries one `EpochMessage`, which contains its own epoch id.
    pub const EPOCH_MESSAGE: Self = Self { epoch: u128::MAX, group: 0, traffic_class: u128::MAX };

    pub fn new(epoch: EpochId, group: GroupId, traffic_class: TrafficClass) -> Self {
        Self { epoch: epoch.0, group: group.0, traffic_class: traffic_class as u128 }
    }
}
