//! A custom backend as the user registers it.

use std::sync::Arc;

use ringleader_core::error::Result;
use ringleader_engine::backend::Backend;

use super::Communicator;

/// Creates the backend of each new group. Calls on the `Communicator` argument use the native backend.
type BackendFactory = dyn Fn(&Communicator) -> Result<Box<dyn Backend>> + Send + Sync;

pub(crate) struct PlugIn {
    pub name: String,
    pub factory: Arc<BackendFactory>,
}
