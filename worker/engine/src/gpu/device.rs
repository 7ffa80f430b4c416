//! A rank's GPU, and wrappers for the CUDA driver functions that this crate uses.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute, CUpointer_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaEvent, result};
use ringleader_shared::ids::compute_fingerprint;

use crate::context::GroupContext;
use ringleader_core::error::{Error, Result};
use ringleader_core::memory::Target;
use ringleader_core::stream::Stream;

/// Returns the number of visible GPUs, or the reason why there are none.
pub fn get_device_count() -> Result<usize, String> {
    // Without a driver every cudarc call panics. cudarc's driver probe is unavailable when another crate in
    // the program enables its link-time binding, so probe with `libloading`.
    // SAFETY: loading the driver runs only the driver's initializers, which have no preconditions.
    let can_load = |name| unsafe { libloading::Library::new(name) }.is_ok();
    if !["libcuda.so", "libcuda.so.1"].into_iter().any(can_load) {
        return Err("the CUDA driver libcuda.so cannot be loaded".into());
    }
    match CudaContext::device_count() {
        Ok(count) if count > 0 => Ok(count as usize),
        Ok(_) => Err("CUDA reports 0 devices".into()),
        Err(error) => Err(format!("CUDA initialization failed: {error}")),
    }
}

/// Returns the ordinal of the GPU that holds `address`.
fn get_device_ordinal(address: u64) -> Result<usize> {
    let mut ordinal = 0i32;
    // SAFETY: `CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL` is a C `int`, and `ordinal` is valid for writes.
    let status = unsafe {
        sys::cuPointerGetAttribute(
            (&raw mut ordinal).cast(),
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            address,
        )
    };
    status.result().map(|()| ordinal as usize).map_err(|cause| {
        Error::Argument(format!("buffer address {address:#x} is not in GPU memory: {cause}"))
    })
}

pub struct Device {
    /// The GPU's primary context, which cudarc, candle and PyTorch all use.
    pub context: Arc<CudaContext>,
}

impl Device {
    /// Selects the GPU from `RINGLEADER_GPU`, else the one that holds `address`, else by local rank. The
    /// inner error is the reason why this rank has no GPU.
    pub fn select_device(context: &GroupContext, address: Option<u64>) -> Result<Result<Arc<Self>, String>> {
        let count = match (get_device_count(), address) {
            (Ok(count), _) => count,
            (Err(reason), None) => return Ok(Err(reason)),
            (Err(reason), Some(_)) => {
                return Err(Error::Gpu(format!("the call has a GPU buffer, but {reason}")));
            }
        };
        let requested_ordinal = context
            .rank_context
            .options
            .gpu_ordinal
            .map(Ok)
            .or(address.map(get_device_ordinal))
            .transpose()?;
        match requested_ordinal.unwrap_or(context.get_local_rank() % count) {
            ordinal if ordinal >= count => Err(Error::Setting(format!(
                "RINGLEADER_GPU is {ordinal}, expected a zero-based ordinal less than the GPU count {count}"
            ))),
            ordinal => {
                Ok(Ok(Arc::new(Self { context: run_preserving_context(|| Ok(CudaContext::new(ordinal)?))? })))
            }
        }
    }

    /// Runs `body` with this GPU's context current, then restores the previous context.
    #[inline]
    pub fn run_in_context<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        run_preserving_context(|| self.context.bind_to_thread().map_err(Error::from).and_then(|()| body()))
    }

    pub fn check_address(&self, address: u64) -> Result<()> {
        match (get_device_ordinal(address)?, self.context.ordinal()) {
            (actual, expected) if actual == expected => Ok(()),
            (actual, expected) => Err(Error::Argument(format!(
                "the buffer is on GPU {actual}, but this rank uses GPU {expected} in this group"
            ))),
        }
    }

    /// Hashes the device UUID and `NCCL_HOSTID`, which overrides the host name by which NCCL identifies GPUs.
    pub fn compute_fingerprint(&self) -> Result<u128> {
        let host = std::env::var("NCCL_HOSTID").unwrap_or_default();
        Ok(compute_fingerprint(&[bytemuck::cast_slice(&self.context.uuid()?.bytes), host.as_bytes()]))
    }

    pub fn get_compute_capability_major(&self) -> Result<i32> {
        Ok(self.context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?)
    }

    /// Creates a CUDA event. This and `allocate_pinned` must be called inside [`Self::run_in_context`].
    pub fn create_event(&self) -> Result<Event> {
        Ok(Event(self.context.new_event(None)?))
    }

    pub fn allocate_pinned(&self, len: usize) -> Result<PinnedBuffer> {
        // SAFETY: the uninitialized allocation is zeroed below, before any read.
        let start = unsafe { result::malloc_host(len, 0)? }.cast::<u8>();
        // SAFETY: `start` points to a new allocation of `len` bytes.
        unsafe { start.write_bytes(0, len) };
        Ok(PinnedBuffer { start, len, context: self.context.clone() })
    }
}

/// Runs `body` and restores the thread's current CUDA context, on which the caller's framework relies.
#[inline]
fn run_preserving_context<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let previous_context = result::ctx::get_current()?;
    let body_result = body();
    if let Some(previous_context) =
        previous_context.filter(|&previous_context| result::ctx::get_current() != Ok(Some(previous_context)))
    {
        // SAFETY: `previous_context` was current on this thread before `body` ran, so it is a valid context.
        unsafe { result::ctx::set_current(previous_context)? };
    }
    body_result
}

/// A CUDA event. It is only polled, because `cuEventSynchronize` cannot be interrupted.
pub struct Event(CudaEvent);

impl Event {
    #[inline]
    pub fn record_on_stream(&self, stream: Stream) -> Result<()> {
        // SAFETY: `self` owns the event, and the constructors of GPU buffers require `stream` to be valid.
        Ok(unsafe { result::event::record(self.0.cu_event(), stream.as_raw()) }?)
    }

    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: `self` owns the event, so its handle is valid.
        match unsafe { sys::cuEventQuery(self.0.cu_event()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => Ok(status.result().map(|()| true)?),
        }
    }
}

/// Page-locked host memory, which the GPU can access by DMA.
pub struct PinnedBuffer {
    start: *mut u8,
    len: usize,
    context: Arc<CudaContext>,
}

// SAFETY: `PinnedBuffer` exclusively owns the allocation at `start`, which any thread may access or free.
unsafe impl Send for PinnedBuffer {}

impl PinnedBuffer {
    pub fn as_target(&mut self) -> Target<'_> {
        // SAFETY: `self` owns the `len` bytes at `start`, and is borrowed mutably for the result's lifetime.
        unsafe { Target::from_raw(self.start, self.len) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        _ = run_preserving_context(|| {
            self.context.bind_to_thread()?;
            // SAFETY: `self` owns the allocation, and `cuMemFreeHost` first waits for copies that use it.
            Ok(unsafe { result::free_host(self.start.cast()) }?)
        });
    }
}

/// Allocates `len` bytes of device memory, which work enqueued on `stream` may use until [`free_async`].
pub fn allocate_async(len: usize, stream: Stream) -> Result<Target<'static>> {
    // SAFETY: the constructors of GPU buffers require `stream` to be valid, and the allocation has `len` bytes.
    Ok(unsafe { Target::from_raw(result::malloc_async(stream.as_raw(), len)? as *mut u8, len) })
}

/// # Safety
/// `memory` must start an allocation of [`allocate_async`], which only work already enqueued on `stream` uses.
pub unsafe fn free_async(memory: Target<'_>, stream: Stream) -> Result<()> {
    // SAFETY: the caller guarantees that the stream orders the free after every use.
    Ok(unsafe { result::free_async(memory.as_ptr() as u64, stream.as_raw()) }?)
}

/// Enqueues a copy of `len` bytes on `stream`. Each address is in device memory or pinned memory.
///
/// # Safety
/// `destination` and `source` must be valid for `len` bytes, and unaccessed until the copy completes.
pub unsafe fn copy_async(destination: u64, source: u64, len: usize, stream: Stream) -> Result<()> {
    if len == 0 || destination == source {
        return Ok(());
    }
    // SAFETY: the caller guarantees that both addresses are valid for `len` bytes until the copy completes.
    Ok(unsafe { sys::cuMemcpyAsync(destination, source, len, stream.as_raw()) }.result()?)
}
