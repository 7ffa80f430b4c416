//! A communicator's GPU accessors.

use std::sync::Arc;

use ringleader_core::error::Result;
use ringleader_core::handle::Handle;
use ringleader_engine::gpu::{Device, Library};
use ringleader_engine::group::Group;
use ringleader_shared::call::Operation;

use super::Communicator;

impl Communicator {
    /// Returns the group and this rank's GPU in it, after the members have negotiated their backend.
    pub(crate) fn negotiate_gpu(&self) -> Result<(&Arc<Group>, Option<Arc<Device>>)> {
        Ok((&self.group, self.group.negotiate_gpu_backend(self.defaults.timeout)?.device.clone()))
    }

    /// A collective that returns a new NCCL unique ID, created by rank 0, for a framework that initializes
    /// a separate NCCL communicator. Each ID can initialize only one communicator.
    pub fn nccl_unique_id(&self) -> Result<[u8; 128]> {
        let mut id = [0; 128];
        if self.rank() == 0 {
            let result = Library::from_path(self.worker.context.options.nccl_path.as_deref())
                .and_then(Library::create_unique_id);
            id = result.map_err(|error| self.group.fail_call(Operation::Broadcast, error))?;
        }
        self.broadcast(&mut id, 0).map(|()| id)
    }

    /// Returns a handle that completes when the group's NCCL calls so far have, and with their error.
    pub fn gpu_completion(&self) -> Handle<()> {
        self.group.create_gpu_completion_handle()
    }
}
