//! Zero-copy views of candle's storage as Ringleader buffers.

use std::ops::Range;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cpu_backend::CpuDevice;
use candle_core::{CpuStorage, CudaStorage, DType, Device, Layout, Result, Shape, Storage, Tensor, bail};
use ringleader::{Buffer, BufferMut};

/// Storage whose elements a call can access without a copy.
pub trait AsBuffer {
    fn as_buffer(&self, elements: Range<usize>) -> Result<Buffer<'_>>;

    fn as_buffer_mut(&mut self, elements: Range<usize>) -> Result<BufferMut<'_>>;

    /// Orders other CUDA streams' writes after a call that has read the storage.
    fn record_read(&self) -> Result<()> {
        Ok(())
    }

    /// Orders other CUDA streams' reads and writes after a call that has written the storage.
    fn record_write(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Evaluates `$body` with `$slice` bound to the typed elements of `$storage`, for any supported dtype.
macro_rules! with_elements {
    ($kind:ident, $storage:expr, $slice:ident => $body:expr) => {
        with_elements!(@ $kind, $storage, $slice, $body, U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    };
    (@ $kind:ident, $storage:expr, $slice:ident, $body:expr, $($type:ident)*) => {
        match $storage {
            $($kind::$type($slice) => Ok($body),)*
            _ => bail!("tensors of candle's raw types (f4, f6 and f8e8m0) cannot be exchanged"),
        }
    };
}

impl AsBuffer for CpuStorage {
    fn as_buffer(&self, elements: Range<usize>) -> Result<Buffer<'_>> {
        with_elements!(Self, self, slice => (&slice[elements]).into())
    }

    fn as_buffer_mut(&mut self, elements: Range<usize>) -> Result<BufferMut<'_>> {
        with_elements!(Self, self, slice => (&mut slice[elements]).into())
    }
}

#[cfg(feature = "cuda")]
mod cuda;

#[cfg(not(feature = "cuda"))]
impl AsBuffer for CudaStorage {
    fn as_buffer(&self, _: Range<usize>) -> Result<Buffer<'_>> {
        Err(make_unsupported_device_error())
    }

    fn as_buffer_mut(&mut self, _: Range<usize>) -> Result<BufferMut<'_>> {
        Err(make_unsupported_device_error())
    }
}

impl AsBuffer for Storage {
    fn as_buffer(&self, elements: Range<usize>) -> Result<Buffer<'_>> {
        match self {
            Self::Cpu(storage) => storage.as_buffer(elements),
            Self::Cuda(storage) => CudaStorage::as_buffer(storage, elements),
            Self::Metal(_) => Err(make_unsupported_device_error()),
        }
    }

    fn as_buffer_mut(&mut self, elements: Range<usize>) -> Result<BufferMut<'_>> {
        match self {
            Self::Cpu(storage) => storage.as_buffer_mut(elements),
            Self::Cuda(storage) => storage.as_buffer_mut(elements),
            Self::Metal(_) => Err(make_unsupported_device_error()),
        }
    }

    fn record_read(&self) -> Result<()> {
        if let Self::Cuda(storage) = self { storage.record_read() } else { Ok(()) }
    }

    fn record_write(&mut self) -> Result<()> {
        if let Self::Cuda(storage) = self { storage.record_write() } else { Ok(()) }
    }
}

/// Converts `tensor` to `dtype`. candle's direct conversion from f8 to f64 does not terminate.
pub fn convert_dtype(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    match (tensor.dtype(), dtype) {
        (DType::F8E4M3, DType::F64) => tensor.to_dtype(DType::F32)?.to_dtype(dtype),
        _ => tensor.to_dtype(dtype),
    }
}

pub fn make_unsupported_device_error() -> candle_core::Error {
    candle_core::Error::msg("the tensor must be on the CPU, or on CUDA with the `cuda` feature")
}

/// Returns the device on which calls run: `device` for CUDA with the `cuda` feature, otherwise the CPU.
pub fn select_call_device(device: &Device) -> &Device {
    if cfg!(feature = "cuda") && device.is_cuda() { device } else { &Device::Cpu }
}

/// Returns the range of storage indices that `layout` covers. A non-contiguous layout is an error.
pub fn get_element_range(layout: &Layout) -> Result<Range<usize>> {
    match layout.contiguous_offsets() {
        // An empty view may start beyond the end of its storage.
        _ if layout.shape().elem_count() == 0 => Ok(0..0),
        Some((start, end)) => Ok(start..end),
        None => bail!(
            "the tensor must be contiguous, got shape {:?} with strides {:?}",
            layout.shape(),
            layout.stride()
        ),
    }
}

/// Storage that is not yet part of a tensor, so that a call has exclusive write access.
pub struct OwnedStorage {
    storage: Storage,
    pub shape: Shape,
}

impl OwnedStorage {
    /// Allocates zeroed storage on [`select_call_device`] of `device`.
    pub fn allocate_zeros(shape: Shape, dtype: DType, device: &Device) -> Result<Self> {
        let storage = match select_call_device(device) {
            Device::Cuda(gpu) => Storage::Cuda(gpu.zeros_impl(&shape, dtype)?),
            _ => Storage::Cpu(CpuDevice.zeros_impl(&shape, dtype)?),
        };
        Ok(Self { storage, shape })
    }

    /// Makes a contiguous copy of `tensor` on [`select_call_device`] of its device.
    pub fn copy_tensor(tensor: &Tensor) -> Result<Self> {
        let tensor = tensor.to_device(select_call_device(tensor.device()))?;
        let mut copy = Self::allocate_zeros(tensor.shape().clone(), tensor.dtype(), tensor.device())?;
        let (storage, layout) = tensor.storage_and_layout();
        match (&*storage, &mut copy.storage) {
            _ if tensor.elem_count() == 0 => {}
            (Storage::Cpu(source), Storage::Cpu(destination)) => {
                source.copy_strided_src(destination, 0, layout)?
            }
            (Storage::Cuda(source), Storage::Cuda(destination)) => {
                source.copy_strided_src(destination, 0, layout)?
            }
            _ => return Err(make_unsupported_device_error()),
        }
        Ok(copy)
    }

    pub fn as_buffer_mut(&mut self) -> Result<BufferMut<'_>> {
        self.storage.as_buffer_mut(0..self.shape.elem_count())
    }

    /// Returns the storage, which a call has written, and its shape.
    pub fn into_parts(mut self) -> Result<(Storage, Shape)> {
        self.storage.record_write()?;
        Ok((self.storage, self.shape))
    }

    /// Converts the storage to a tensor on `device` that has no autograd history.
    pub fn into_tensor(self, device: &Device) -> Result<Tensor> {
        let (storage, shape) = self.into_parts()?;
        Tensor::from_storage(storage, shape, candle_core::op::BackpropOp::none(), false).to_device(device)
    }
}
