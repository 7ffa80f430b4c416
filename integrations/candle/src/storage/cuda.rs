//! Exposes CUDA storage as Ringleader buffers that are ordered on candle's stream.
//!
//! With several streams, cudarc's `device_ptr` and `device_ptr_mut` make the stream wait for conflicting
//! accesses, and record an event when their guard is dropped. So they are called before and after a call.

use std::ops::Range;

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use candle_core::{CudaStorage, Result, bail};
use ringleader::cuda::Stream;
use ringleader::{Buffer, BufferMut, DType, Element};

use super::AsBuffer;

/// Returns the device address and dtype of `elements`, and the stream that candle uses for `storage`.
fn get_device_address(storage: &CudaStorage, elements: &Range<usize>) -> Result<(u64, DType, Stream)> {
    fn offset_address<T: Element>(
        slice: &CudaSlice<T>,
        start_index: usize,
        stream: &CudaStream,
    ) -> (u64, DType, Stream) {
        (slice.device_ptr(stream).0 + (start_index * size_of::<T>()) as u64, T::DTYPE, stream.into())
    }
    let stream = storage.device.cuda_stream();
    with_elements!(CudaStorageSlice, &storage.slice, slice => offset_address(slice, elements.start, &stream))
}

impl AsBuffer for CudaStorage {
    fn as_buffer(&self, elements: Range<usize>) -> Result<Buffer<'_>> {
        let (address, dtype, stream) = get_device_address(self, &elements)?;
        // SAFETY: `elements` comes from a tensor's layout, so it is within the storage. candle writes and
        // frees the storage on `stream`, so those operations are ordered after the call.
        Ok(unsafe { Buffer::from_device(address, elements.len(), dtype, stream) })
    }

    fn as_buffer_mut(&mut self, elements: Range<usize>) -> Result<BufferMut<'_>> {
        self.record_write()?;
        let (address, dtype, stream) = get_device_address(self, &elements)?;
        // SAFETY: `elements` comes from a tensor's layout, so it is within the storage. candle reads,
        // writes and frees the storage on `stream`, so those operations are ordered after the call.
        Ok(unsafe { BufferMut::from_device(address, elements.len(), dtype, stream) })
    }

    fn record_read(&self) -> Result<()> {
        get_device_address(self, &(0..0)).map(drop)
    }

    fn record_write(&mut self) -> Result<()> {
        let stream = self.device.cuda_stream();
        with_elements!(CudaStorageSlice, &mut self.slice, slice => drop(slice.device_ptr_mut(&stream)))
    }
}
