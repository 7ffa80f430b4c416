//! The backends that complete a collective before they return: the native one, a plug-in, and either of those
//! through pinned memory for device buffers.

use ringleader_core::call::Call;
use ringleader_core::error::{Error, Result};
use ringleader_shared::call::Operation;
use ringleader_shared::gpu::BackendDecision;
use ringleader_shared::rank_metrics::BackendKind;

use super::block_lists;
use crate::backend::{Backend, Task};
use crate::context::GroupContext;
use crate::gpu::{Device, Stager};
use crate::native::{NativeBackend, PairCounts};
use crate::wait::Waiter;

pub struct HostBackends {
    pub native: NativeBackend,
    pub custom_backend: Option<Box<dyn Backend>>,
    stager: Stager,
}

impl HostBackends {
    pub fn new(native: NativeBackend) -> Self {
        Self { native, custom_backend: None, stager: Stager::default() }
    }

    /// Runs a validated collective, and returns the backend that the metrics attribute it to. `device` is the
    /// rank's GPU, which a call on device buffers needs.
    #[inline]
    pub fn run_collective(
        &mut self,
        call: &mut Call<'_>,
        device: Option<&Device>,
        waiter: &mut Waiter<'_>,
    ) -> Result<BackendKind> {
        let result = match call.fused_tensors {
            [] => self.run_contiguous(call, device, waiter),
            _ => self.run_fused(call, waiter),
        };
        call.normalize_bools();
        result.map(|()| match (call.get_stream(), &self.custom_backend) {
            (Some(_), _) => BackendKind::Staged,
            (None, Some(_)) => BackendKind::PluggedIn,
            (None, None) => BackendKind::Native,
        })
    }

    #[inline]
    fn run_contiguous(
        &mut self,
        call: &mut Call<'_>,
        device: Option<&Device>,
        waiter: &mut Waiter<'_>,
    ) -> Result<()> {
        match is_staged(call, waiter) {
            false => self.run_on_host_memory(call, waiter),
            true => self.run_staged(call, device, waiter),
        }
    }

    fn run_fused(&mut self, call: &mut Call<'_>, waiter: &mut Waiter<'_>) -> Result<()> {
        let is_native = self.custom_backend.is_none() && !is_staged(call, waiter);
        if is_native && let Some(result) = self.native.try_fused_all_reduce(call, waiter) {
            return result;
        }
        let regions = call.fused_tensors.iter().scan(call.output.as_host_view(), |remaining, tensor| {
            let region =
                std::mem::replace(remaining, remaining.skip_bytes(tensor.len())).slice_range(0..tensor.len());
            Some((tensor.as_host_view(), region))
        });
        regions.clone().for_each(|(tensor, region)| region.copy_from(tensor.as_source()));
        self.run_contiguous(call, None, waiter)?;
        call.normalize_bools();
        regions.for_each(|(tensor, region)| tensor.copy_from(region.as_source()));
        Ok(())
    }

    #[cold]
    fn run_staged(
        &mut self,
        call: &Call<'_>,
        device: Option<&Device>,
        waiter: &mut Waiter<'_>,
    ) -> Result<()> {
        let is_on_gpu = call.get_stream().is_some();
        let is_chunked = is_chunked(waiter.get_context(), waiter.get_signature().number, is_on_gpu);
        let mut stager = std::mem::take(&mut self.stager);
        let mut stage = |device| {
            let mut exchange =
                |chunk: &mut Call<'_>, waiter: &mut Waiter<'_>| self.run_on_host_memory(chunk, waiter);
            stager.run_collective(device, call, is_chunked, waiter, &mut exchange)
        };
        let result = match (is_on_gpu, device) {
            (true, Some(device)) => device.run_in_context(|| stage(Some(device))),
            (true, None) => Err(make_missing_gpu_error()),
            (false, _) => stage(None),
        };
        self.stager = stager;
        result
    }

    #[inline]
    fn run_on_host_memory(&mut self, call: &mut Call<'_>, waiter: &mut Waiter<'_>) -> Result<()> {
        match &mut self.custom_backend {
            Some(backend) if call.operation != Operation::Commit => {
                self.native.verify_agreement(PairCounts::from_call(call).as_ref(), waiter)?;
                let mut run_task = |call: &mut Call<'_>| {
                    backend.run(&mut Task {
                        call,
                        native: &mut self.native,
                        waiter: waiter.create_stage_waiter(),
                    })
                };
                if call.has_block_list() {
                    block_lists::run_packed_on_host(call, run_task)
                } else {
                    run_task(call)
                }
            }
            _ => self.native.run_collective(call, waiter),
        }
    }
}

pub fn make_missing_gpu_error() -> Error {
    Error::Gpu("the call has a device buffer, but this rank has no GPU".into())
}

/// Whether the call goes through the stager: it has device buffers, or must match the chunks of a peer that may.
#[inline]
fn is_staged(call: &Call<'_>, waiter: &Waiter<'_>) -> bool {
    let context = waiter.get_context();
    call.get_stream().is_some()
        || (is_chunked(context, waiter.get_signature().number, false)
            && !Stager::is_single_chunk(call, context.rank, context.get_size()))
}

#[inline]
fn is_chunked(context: &GroupContext, call_number: u64, is_on_gpu: bool) -> bool {
    match context.state.get_gpu_decision() {
        Some(BackendDecision::Staged { after_call_number, .. }) => call_number > *after_call_number,
        Some(BackendDecision::Nccl { .. }) => is_on_gpu,
        None => false,
    }
}
