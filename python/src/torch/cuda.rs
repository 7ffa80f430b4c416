//! Orders PyTorch's CUDA streams after a call, without blocking the host.

use pyo3::intern;
use pyo3::prelude::*;

/// A `torch.cuda.Event` that was recorded after a call and its copies to strided outputs.
pub struct StreamEvent {
    pub device: Py<PyAny>,
    event: Py<PyAny>,
}

impl StreamEvent {
    /// Records an event on the current stream of `device`.
    pub fn record_event(device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let event = get_current_stream(device)?.call_method0(intern!(device.py(), "record_event"))?;
        Ok(Self { device: device.clone().unbind(), event: event.unbind() })
    }

    pub fn block_current_stream(&self, py: Python<'_>) -> PyResult<()> {
        get_current_stream(self.device.bind(py))?
            .call_method1(intern!(py, "wait_event"), (&self.event,))
            .map(drop)
    }

    pub fn is_complete(&self, py: Python<'_>) -> PyResult<bool> {
        self.event.bind(py).call_method0(intern!(py, "query"))?.is_truthy()
    }
}

pub fn get_current_stream<'py>(device: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = device.py();
    py.import(intern!(py, "torch.cuda"))?.call_method1(intern!(py, "current_stream"), (device,))
}
