//! The reasons for which GPU buffers are staged through host memory, and how the user is told of them.

use ringleader_core::error::{Error, Result, warn_user};
use ringleader_shared::gpu::BackendChoice;

use crate::context::GroupContext;

pub enum FallbackReason {
    /// NCCL cannot run the call. This is an error if `RINGLEADER_BACKEND` is `nccl`.
    Unsupported(String),
    /// NCCL would run the call, but not with the documented result. The call is staged under every setting.
    IncorrectResult(&'static str),
}

impl FallbackReason {
    /// Adds the reason to the group's status, and logs it once.
    pub fn record_fallback(&self, context: &GroupContext) -> Result<()> {
        let choice = context.rank_context.options.gpu_backend;
        let reason = match self {
            Self::Unsupported(reason) if choice == BackendChoice::Nccl => {
                return Err(Error::Gpu(format!("RINGLEADER_BACKEND is nccl, but {reason}")));
            }
            Self::Unsupported(reason) => reason.as_str(),
            Self::IncorrectResult(reason) => reason,
        };
        let is_new = context.state.record_fallback(reason)
            && context.rank_context.logged_warnings.lock().insert(reason.into());
        if is_new && context.rank == 0 && choice != BackendChoice::Native {
            warn_user(format_args!("GPU buffers go through host memory instead of NCCL: {reason}"));
        }
        Ok(())
    }
}
