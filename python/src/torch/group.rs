//! The state that a backend shares with the outcomes of its calls.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use ringleader::Communicator;

use super::callbacks::CallbackThread;
use super::cuda;
use crate::calls::Calls;

pub struct Group {
    /// The Python `Communicator`.
    pub calls: Py<Calls>,
    pub callback_thread: Arc<CallbackThread>,
    /// The number of asynchronous collectives on CPU tensors so far.
    job_count: AtomicU64,
    cuda_device: OnceLock<Py<PyAny>>,
}

impl Group {
    pub fn new(calls: Py<Calls>) -> Self {
        Self {
            calls,
            callback_thread: Arc::default(),
            job_count: AtomicU64::new(0),
            cuda_device: OnceLock::new(),
        }
    }

    pub fn get_communicator(&self, py: Python<'_>, timeout: Option<Duration>) -> Communicator {
        configure_communicator(&self.calls.get().shared.get_communicator(py), timeout)
    }

    /// Runs `body` with the GIL released.
    pub fn with_communicator<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        body: impl FnOnce(&Communicator) -> ringleader::Result<T> + Send,
    ) -> PyResult<T> {
        self.calls.get().shared.with_communicator(py, |comm| body(&configure_communicator(comm, timeout)))
    }

    pub fn record_cuda_device(&self, device: &Bound<'_, PyAny>) {
        self.cuda_device.get_or_init(|| device.clone().unbind());
    }

    /// Blocks until the current stream is idle, if the group has used a GPU. NCCL's barrier does the same.
    pub fn synchronize_stream(&self, py: Python<'_>) -> PyResult<()> {
        let Some(device) = self.cuda_device.get() else { return Ok(()) };
        cuda::get_current_stream(device.bind(py))?.call_method0("synchronize").map(drop)
    }

    pub fn allocate_job_number(&self) -> u64 {
        self.job_count.fetch_add(1, Relaxed) + 1
    }

    pub fn is_last_job(&self, job_number: u64) -> bool {
        self.job_count.load(Relaxed) == job_number
    }
}

/// Returns a communicator for one call, so that its `timeout` affects no other call or thread.
fn configure_communicator(comm: &Communicator, timeout: Option<Duration>) -> Communicator {
    let mut comm = comm.clone();
    timeout.into_iter().for_each(|timeout| comm.set_timeout(timeout));
    // PyTorch has no way to report that a message was shorter than its tensor.
    comm.set_exact_receives(true);
    comm
}
