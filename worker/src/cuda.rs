//! Collectives on GPU buffers.
//!
//! Every call accepts GPU buffers in place of host buffers. The call is then ordered on the buffers' stream,
//! and on NCCL it returns without blocking. [`Communicator::wait_all`](crate::Communicator::wait_all) waits
//! for such calls and, unlike a stream's `synchronize`, returns an error if one has failed.
//!
//! ```no_run
//! use ringleader::{Op, cuda};
//!
//! let comm = ringleader::join()?;
//! let gpu = comm.gpu()?.expect("this host has no GPU");
//! let stream = gpu.context().default_stream();
//! let mut gradients = stream.clone_htod(&[1.0f32; 1024])?;
//! comm.all_reduce(&mut cuda::write(&mut gradients, &stream), Op::Mean)?;
//! comm.wait_all()?;
//! # Ok::<(), ringleader::Error>(())
//! ```

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;

pub use cudarc;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use ringleader_shared::call::DType;

use ringleader_core::buffer::{Buffer, BufferMut};
use ringleader_core::element::Element;
use ringleader_core::error::{Error, Result};
use ringleader_core::handle::{Handle, make_failed_handle};
pub use ringleader_core::stream::Stream;
use ringleader_engine::gpu::{self, Device, Library};
use ringleader_engine::group::Group;

/// Returns the number of visible CUDA devices, or 0 if there is no driver.
pub fn device_count() -> usize {
    devices().unwrap_or(0)
}

/// Returns the number of visible CUDA devices, or an error that explains why there are none.
pub fn devices() -> Result<usize> {
    gpu::get_device_count().map_err(Error::Gpu)
}

/// Returns the version of the NCCL library that `config` selects, such as `2.28.3`.
pub fn nccl_version(config: &crate::Config) -> Result<String> {
    Library::from_path(config.values.nccl_path.as_deref())
        .map(|library| ringleader_shared::gpu::format_nccl_version(library.version))
}

/// A cudarc slice or view, borrowed for one call on one stream. Dropping it records the stream's access
/// with cudarc, so it must outlive the call, as a temporary in the call's arguments does.
pub struct OnStream<'a, Access> {
    address: u64,
    count: usize,
    dtype: DType,
    stream: Stream,
    _record: SyncOnDrop<'a>,
    _join: Option<StreamJoin<'a>>,
    access: PhantomData<Access>,
}

/// Orders a call with the stream that owns its slice, where cudarc does not: each `CudaContext` value counts only
/// its own streams, and tracks no access until it has several.
struct StreamJoin<'a> {
    owner_stream: Arc<CudaStream>,
    call_stream: &'a CudaStream,
}

impl<'a> StreamJoin<'a> {
    /// Makes `call_stream` wait for `owner_stream` now, and the reverse on drop. As in cudarc, the context's next
    /// operation returns an error of either.
    fn join_if_untracked(owner_stream: &Arc<CudaStream>, call_stream: &'a CudaStream) -> Option<Self> {
        let contexts = [owner_stream.context(), call_stream.context()];
        let is_untracked = owner_stream.cu_stream() != call_stream.cu_stream()
            && contexts[0].ordinal() == contexts[1].ordinal()
            && contexts[0].is_event_tracking()
            && !contexts.iter().all(|context| context.is_managing_stream_synchronization());
        is_untracked.then(|| {
            call_stream.context().record_err(call_stream.join(owner_stream));
            Self { owner_stream: owner_stream.clone(), call_stream }
        })
    }
}

impl Drop for StreamJoin<'_> {
    fn drop(&mut self) {
        self.owner_stream.context().record_err(self.owner_stream.join(self.call_stream));
    }
}

/// Marks an [`OnStream`] buffer as read-only. See [`read`].
pub enum Read {}

/// Marks an [`OnStream`] buffer as writable. See [`write()`].
pub enum Write {}

/// Borrows `slice` as an input on `stream`, as in `comm.all_gather(&cuda::read(&shard, &stream), ...)`.
pub fn read<'a, T: Element>(slice: &'a impl DevicePtr<T>, stream: &'a CudaStream) -> OnStream<'a, Read> {
    let _join = StreamJoin::join_if_untracked(slice.stream(), stream);
    let (address, _record) = slice.device_ptr(stream);
    OnStream {
        address,
        count: slice.len(),
        dtype: T::DTYPE,
        stream: stream.into(),
        _record,
        _join,
        access: PhantomData,
    }
}

/// Borrows `slice` as an output on `stream`, as in `comm.all_reduce(&mut cuda::write(&mut x, &stream), op)`.
pub fn write<'a, T: Element>(
    slice: &'a mut impl DevicePtrMut<T>,
    stream: &'a CudaStream,
) -> OnStream<'a, Write> {
    let (count, _join) = (slice.len(), StreamJoin::join_if_untracked(slice.stream(), stream));
    let (address, _record) = slice.device_ptr_mut(stream);
    OnStream { address, count, dtype: T::DTYPE, stream: stream.into(), _record, _join, access: PhantomData }
}

impl<'a> From<&'a OnStream<'_, Read>> for Buffer<'a> {
    fn from(buffer: &'a OnStream<'_, Read>) -> Self {
        // SAFETY: cudarc orders other accesses to the slice, and its deallocation, after this access.
        unsafe { Self::from_device(buffer.address, buffer.count, buffer.dtype, buffer.stream) }
    }
}

impl<'a> From<&'a mut OnStream<'_, Write>> for BufferMut<'a> {
    fn from(buffer: &'a mut OnStream<'_, Write>) -> Self {
        // SAFETY: the borrow is exclusive, and cudarc orders other accesses and deallocation after it.
        unsafe { Self::from_device(buffer.address, buffer.count, buffer.dtype, buffer.stream) }
    }
}

/// This rank's GPU in one group, from [`Communicator::gpu`](crate::Communicator::gpu).
///
/// It has a dedicated communication stream, so that calls can overlap with computation on another stream:
///
/// ```no_run
/// # use ringleader::{Op, cuda};
/// # let comm = ringleader::join()?;
/// # let gpu = comm.gpu()?.unwrap();
/// # let compute = gpu.context().default_stream();
/// # let mut bucket = compute.alloc_zeros::<f32>(8)?;
/// gpu.after(&compute)?; // wait for the kernels that write `bucket`
/// comm.all_reduce(&mut cuda::write(&mut bucket, gpu.stream()), Op::Mean)?;
/// // ... more kernels on `compute` ...
/// gpu.before(&compute)?; // later kernels on `compute` read the result
/// # Ok::<(), ringleader::Error>(())
/// ```
pub struct Gpu {
    pub(crate) device: Arc<Device>,
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) group: std::sync::Weak<Group>,
}

impl crate::Communicator {
    /// Returns this rank's GPU, or `None` if it has none. [`Config::gpu`](crate::Config::gpu) selects the
    /// device; the default is derived from the local rank.
    ///
    /// A group's first GPU use, through this method or a call on GPU buffers, blocks until the members
    /// have negotiated either NCCL or staging through host memory.
    pub fn gpu(&self) -> Result<Option<Gpu>> {
        let (group, device) = self.negotiate_gpu()?;
        let create_gpu = |device: Arc<Device>| {
            Ok(Gpu {
                stream: device.run_in_context(|| Ok(device.context.new_stream()?))?,
                device,
                group: Arc::downgrade(group),
            })
        };
        device.map(create_gpu).transpose()
    }
}

impl Gpu {
    /// Returns the device's primary CUDA context.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.device.context
    }

    /// Returns the communication stream. Use its `record_event` and `wait` to synchronize on single events.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// Makes subsequent communication wait for all work already enqueued on `compute`.
    pub fn after(&self, compute: &CudaStream) -> Result<()> {
        self.device.run_in_context(|| Ok(self.stream.wait(&compute.record_event(None)?)?))
    }

    /// Makes subsequent work on `compute` wait for all communication already enqueued.
    pub fn before(&self, compute: &CudaStream) -> Result<()> {
        self.device.run_in_context(|| Ok(compute.wait(&self.stream.record_event(None)?)?))
    }

    /// Returns a handle that completes when all GPU calls enqueued so far in the group have completed and
    /// their signatures have been verified to match on all ranks.
    pub fn completion(&self) -> Handle<()> {
        self.get_group().map_or_else(make_failed_handle, |group| group.create_gpu_completion_handle())
    }

    /// Calls `callback` with the group's `ncclComm_t`, for frameworks that call NCCL directly. Returns `None`
    /// if the group does not use NCCL. The communicator is non-blocking, and is aborted when the group fails.
    pub fn with_nccl<T>(&self, callback: impl FnOnce(*mut c_void) -> T) -> Result<Option<T>> {
        self.get_group()?.get_nccl().map(|nccl| nccl.with_comm(|comm| Ok(callback(comm)))).transpose()
    }

    fn get_group(&self) -> Result<Arc<Group>> {
        let group = self.group.upgrade().ok_or(Error::Closed("it was closed"))?;
        group.context.check_process().map(|()| group)
    }
}
