//! Calls on GPU buffers: on NCCL if every member supports it, and otherwise staged through pinned memory.
//!
//! CUDA and NCCL are loaded lazily, at a group's first call on GPU buffers. Each member then sends a backend
//! proposal to the coordinator, which returns the same decision to all members.

mod device;
mod fallback;
mod library;
mod nccl;
mod staging;
mod tracker;

use std::sync::Arc;
use std::time::Duration;

use ringleader_shared::call::{Operation, Signature};
use ringleader_shared::gpu::{BackendChoice, BackendDecision, BackendProposal, GpuInfo};
use ringleader_shared::ids::Text;
use ringleader_shared::message::ToCoordinator;

pub use device::{Device, allocate_async, free_async, get_device_count};
pub use fallback::FallbackReason;
pub use library::Library;
pub use nccl::Nccl;
pub use staging::{Stager, copy_bytes, stage_messages};
pub use tracker::{GpuCallTracker, MAX_BACKLOG, Verification};

use crate::context::GroupContext;
use crate::wait::{Progress, Waiter};
use ringleader_core::error::{Error, Result};

/// The interval at which a backend proposal is resent, in case the coordinator has restarted.
const PROPOSAL_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// One rank's resources for the GPU backend that its group negotiated.
pub struct NegotiatedBackend {
    /// `None` on a rank that has no GPU.
    pub device: Option<Arc<Device>>,
    /// `None` if GPU buffers are staged through host memory.
    pub nccl: Option<Nccl>,
    pub tracker: GpuCallTracker,
}

impl NegotiatedBackend {
    /// Blocks until all members have negotiated the backend. The GPU that holds `address` becomes this
    /// rank's device, unless `RINGLEADER_GPU` is set.
    pub fn negotiate_backend(
        context: &GroupContext,
        address: Option<u64>,
        timeout: Duration,
    ) -> Result<Self> {
        let choice = context.rank_context.options.gpu_backend;
        let device = Device::select_device(context, address)?;
        let mut waiter = Waiter::new(context, Signature::bare(0, Operation::NewGroup), timeout);
        let load_library = || Library::find_library(context.rank_context.options.nccl_path.as_deref());
        if context.state.get_gpu_decision().is_none() {
            let gpu_info = match (&device, choice) {
                (_, BackendChoice::Native) => Err("requested the native backend".into()),
                (Err(reason), _) => Err(format!("has no GPU ({reason})")),
                (Ok(device), _) => {
                    load_library().and_then(|library| query_gpu_info(device, library, context.rank == 0))
                }
            };
            wait_for_decision(context, gpu_info.map_err(Text), &mut waiter)?;
        }
        let nccl =
            match (context.state.get_gpu_decision().expect("`wait_for_decision` has returned"), &device) {
                (BackendDecision::Nccl { unique_id, supports_fp8 }, Ok(device)) => {
                    let library = load_library().map_err(Error::Gpu)?;
                    Some(Nccl::init_communicator(
                        library,
                        device.clone(),
                        unique_id,
                        *supports_fp8,
                        &mut waiter,
                    )?)
                }
                (BackendDecision::Staged { reason, .. }, _) => {
                    FallbackReason::Unsupported(reason.to_string()).record_fallback(context)?;
                    None
                }
                (BackendDecision::Nccl { .. }, Err(reason)) => return Err(Error::Gpu(reason.clone())),
            };
        Ok(Self { device: device.ok(), nccl, tracker: GpuCallTracker::default() })
    }
}

fn query_gpu_info(
    device: &Device,
    library: &'static Library,
    creates_unique_id: bool,
) -> Result<GpuInfo, String> {
    let query_device = || {
        let unique_id = creates_unique_id
            .then(|| device.run_in_context(|| library.create_unique_id()))
            .transpose()?
            .map(Vec::from);
        let supports_fp8 = device.get_compute_capability_major()? >= 9;
        Result::Ok(GpuInfo {
            gpu_id: device.compute_fingerprint()?,
            nccl_version: library.version,
            supports_fp8,
            unique_id,
        })
    };
    query_device().map_err(|error: Error| format!("cannot initialize NCCL ({error})"))
}

fn wait_for_decision(
    context: &GroupContext,
    gpu_info: Result<GpuInfo, Text>,
    waiter: &mut Waiter<'_>,
) -> Result<()> {
    let state = &context.state;
    let proposal = BackendProposal {
        group: state.id,
        members: context.global_ranks.clone(),
        call_number: state.get_next_call_number(),
        gpu_info,
    };
    // A single-rank group decides locally, because it may have no coordinator.
    if context.get_size() == 1 {
        state.set_gpu_decision(match proposal.gpu_info {
            Ok(gpu_info) => BackendDecision::Nccl {
                unique_id: gpu_info.unique_id.unwrap_or_default(),
                supports_fp8: gpu_info.supports_fp8,
            },
            Err(reason) => BackendDecision::Staged {
                reason: Text(format!("rank {} {reason}", context.global_ranks[0])),
                after_call_number: 0,
            },
        });
        return Ok(());
    }
    let mut last_sent_time = None::<std::time::Instant>;
    waiter.wait_until(None, || {
        if let Some(rank) = state
            .find_departed_rank(u64::MAX)
            .filter(|_| state.get_gpu_decision().is_none() && !state.is_terminated())
        {
            return Err(ringleader_shared::failure::Failure::Left(context.plan.get_identity(rank)).into());
        }
        if state.get_gpu_decision().is_none()
            && last_sent_time.is_none_or(|time| time.elapsed() >= PROPOSAL_RETRY_INTERVAL)
        {
            last_sent_time = Some(std::time::Instant::now());
            context
                .rank_context
                .control_plane
                .send_to_coordinator(ToCoordinator::GpuProposal(context.plan.id, proposal.clone()));
        }
        Ok(Progress::from_done(state.get_gpu_decision().is_some()))
    })
}
