//! Device-memory copies of a workload's input and output buffers.

use std::sync::Arc;

use ringleader::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use ringleader::{BufferMut, Communicator, DType, Error, Result};

pub struct DeviceBuffers {
    stream: Arc<CudaStream>,
    /// The input buffer at index 0, and the output buffer at index 1.
    slices: [CudaSlice<u8>; 2],
}

impl DeviceBuffers {
    pub fn new(comm: &Communicator, lengths: [usize; 2]) -> Result<Self> {
        let gpu = comm
            .gpu()?
            .ok_or(Error::Gpu("--device cuda requires a GPU, but CUDA reports 0 devices".into()))?;
        let stream = gpu.stream().clone();
        // Allocate at least 1 byte, because CUDA rejects zero-length allocations.
        let [input, output] = lengths.map(|length| stream.alloc_zeros(length.max(1)));
        Ok(Self { slices: [input?, output?], stream })
    }

    pub fn upload_input(&mut self, input: &[u8]) -> Result<()> {
        if !input.is_empty() {
            self.stream.memcpy_htod(input, &mut self.slices[0])?;
        }
        Ok(self.stream.synchronize()?)
    }

    pub fn download_buffers(&self, buffers: [&mut [u8]; 2]) -> Result<()> {
        for (slice, bytes) in self.slices.iter().zip(buffers).filter(|(_, bytes)| !bytes.is_empty()) {
            self.stream.memcpy_dtoh(slice, bytes)?;
        }
        Ok(self.stream.synchronize()?)
    }

    /// Returns `byte_range` of the input (`index` 0) or the output (`index` 1) as a buffer of `dtype`.
    ///
    /// # Safety
    /// The returned buffers must not overlap, and the call that uses them must complete before `self` is
    /// used again.
    pub unsafe fn get_buffer(
        &self,
        index: usize,
        byte_range: std::ops::Range<usize>,
        dtype: DType,
    ) -> BufferMut<'_> {
        assert!(byte_range.end <= self.slices[index].len());
        let address = self.slices[index].device_ptr(&self.stream).0 + byte_range.start as u64;
        // SAFETY: `byte_range` is within the allocation (asserted above), and the caller guarantees exclusive
        // access until its call completes.
        unsafe {
            BufferMut::from_device(address, byte_range.len() / dtype.size(), dtype, (&*self.stream).into())
        }
    }

    /// Waits only for the CUDA stream, which is faster than also waiting for the cross-rank signature check.
    pub fn synchronize_stream(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }
}
