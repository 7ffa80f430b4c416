//! The CUDA stream on which a device buffer is ordered, and the conversions from cudarc's types that the orphan
//! rule places in this crate.

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaStream, DriverError};

use crate::error::Error;

/// A `CUstream` or `cudaStream_t` handle, as an integer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stream(pub usize);

impl Stream {
    /// Returns a stream that orders work as `self` does, on whichever thread it is used.
    ///
    /// `CU_STREAM_PER_THREAD` denotes another stream on each thread, and calls run on NCCL's threads and ours.
    /// CUDA orders the legacy default stream with the per-thread streams of all threads, in both directions.
    #[inline]
    pub(crate) fn to_thread_independent(self) -> Self {
        const LEGACY_DEFAULT: Stream = Stream(0);
        const PER_THREAD: Stream = Stream(2);
        if self == PER_THREAD { LEGACY_DEFAULT } else { self }
    }

    #[doc(hidden)]
    #[inline]
    pub fn as_raw(self) -> CUstream {
        self.0 as _
    }
}

impl From<&CudaStream> for Stream {
    fn from(stream: &CudaStream) -> Self {
        Self(stream.cu_stream() as usize)
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Gpu(format!("CUDA failed: {error}"))
    }
}
