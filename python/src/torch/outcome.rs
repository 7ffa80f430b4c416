//! What a `Work` reads: the handles of a backend method's calls. It stores no result of its own.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyCFunction;

use super::cuda::StreamEvent;
use super::group::Group;
use super::operands::Operands;
use super::options;
use crate::gpu_memory;
use crate::handle::{Handle, ReturnValue};

/// How long `is_completed` waits for the watchdog to confirm a call whose kernel has ended.
const WATCHDOG_TIMEOUT: Duration = Duration::from_millis(50);

/// How a call is ordered relative to the program.
pub enum Order {
    /// A send or a receive on a CPU tensor.
    Unordered,
    /// A collective on CPU tensors, with its job number.
    Queue(u64),
    Stream(StreamEvent),
}

/// A call that has been started.
pub struct StartedCall {
    pub handle: Py<Handle>,
    pub order: Order,
    pub results: Vec<Py<PyAny>>,
    /// The source rank of a receive on a CUDA tensor.
    pub source: Option<usize>,
}

impl StartedCall {
    /// Finishes a call that has just been enqueued on the current stream of `device`. `tensors` stay alive
    /// until its kernels have ended.
    pub fn from_stream(
        group: &Group,
        device: &Bound<'_, PyAny>,
        operands: Operands,
        tensors: impl Send + 'static,
    ) -> PyResult<Self> {
        let py = device.py();
        let (handle, completion) = group.with_communicator(py, None, |comm| {
            Ok((
                Handle::new(comm.name(), comm.gpu_completion(), |()| ReturnValue::Unit),
                comm.gpu_completion(),
            ))
        })?;
        gpu_memory::retain_tensors(py, completion, tensors);
        group.record_cuda_device(device);
        operands.write_back(py)?;
        let order = Order::Stream(StreamEvent::record_event(device)?);
        Ok(Self { handle: Py::new(py, handle)?, order, results: operands.results, source: None })
    }

    /// Raises the error of a call on a stream, if it is known. Waits for no peer of a healthy group.
    pub fn check_stream_call(&self, py: Python<'_>, group: &Group) -> PyResult<()> {
        if self.is_stream_outcome_known(py, group)? {
            self.handle.get().wait_for_value(py, None)?;
        }
        Ok(())
    }

    /// Whether a call on a stream has completed, or is about to fail.
    fn is_stream_outcome_known(&self, py: Python<'_>, group: &Group) -> PyResult<bool> {
        gpu_memory::release_completed_tensors(py);
        // An abort ends the kernels before it fails their calls, so the stream may have passed this call.
        Ok(self.handle.get().is_done(py)?
            || !group.with_communicator(py, None, |comm| Ok(comm.status().healthy))?)
    }

    fn get_event(&self) -> Option<&StreamEvent> {
        if let Order::Stream(event) = &self.order { Some(event) } else { None }
    }

    /// Whether `wait` without a timeout would not block.
    fn is_ready(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.get_event().is_some() || self.handle.get().is_done(py)?)
    }
}

/// The outcome of a backend method, or of all the methods in a coalescing block.
#[pyclass(frozen, module = "ringleader._native")]
pub struct Outcome {
    group: Arc<Group>,
    calls: Mutex<Vec<Arc<StartedCall>>>,
    /// True until the end of the coalescing block.
    is_open: AtomicBool,
}

impl Outcome {
    pub fn from_call(group: Arc<Group>, call: Arc<StartedCall>) -> Self {
        Self { group, calls: Mutex::new(vec![call]), is_open: false.into() }
    }

    pub fn open_batch(group: Arc<Group>) -> Self {
        Self { group, calls: Mutex::default(), is_open: true.into() }
    }

    pub fn add_call(&self, call: Arc<StartedCall>) {
        self.lock_calls().push(call);
    }

    pub fn close_batch(&self) {
        self.is_open.store(false, Relaxed);
    }

    pub fn get_call_count(&self) -> usize {
        self.lock_calls().len()
    }

    fn lock_calls(&self) -> MutexGuard<'_, Vec<Arc<StartedCall>>> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a copy of the list, so that no lock is held while Python code runs.
    fn get_calls(&self) -> Vec<Arc<StartedCall>> {
        self.lock_calls().clone()
    }

    fn test_calls(&self, predicate: impl Fn(&StartedCall) -> PyResult<bool>) -> PyResult<bool> {
        let is_closed = !self.is_open.load(Relaxed);
        self.get_calls().iter().try_fold(is_closed, |all, call| Ok(all && predicate(call)?))
    }
}

#[pymethods]
impl Outcome {
    /// Waits for the calls and raises the first error. Returns false if the `timedelta` `timeout` expires.
    /// Without a timeout, only the current stream waits for a call on CUDA tensors.
    #[pyo3(signature = (timeout=None))]
    fn wait_for_completion(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<bool> {
        let timeout =
            timeout.map_or(Ok(None), options::convert_timeout)?.map(|timeout| (Instant::now(), timeout));
        for call in self.get_calls() {
            if let Some(event) = call.get_event() {
                event.block_current_stream(py)?;
                call.check_stream_call(py, &self.group)?;
                if timeout.is_none() {
                    continue;
                }
            }
            let remaining_time =
                timeout.map(|(start_time, timeout)| timeout.saturating_sub(start_time.elapsed()));
            if call.handle.get().wait_for_value(py, remaining_time)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether `wait` without a timeout would not block.
    fn is_ready(&self, py: Python<'_>) -> PyResult<bool> {
        self.test_calls(|call| call.is_ready(py))
    }

    /// Whether all calls have completed, successfully or not. This reports no error.
    fn is_completed(&self, py: Python<'_>) -> PyResult<bool> {
        self.test_calls(|call| match call.get_event() {
            Some(event) => {
                Ok(event.is_complete(py)? && call.handle.get().wait_until_done(py, WATCHDOG_TIMEOUT)?)
            }
            None => call.handle.get().is_done(py),
        })
    }

    /// Returns the exception of the first call that has failed, without waiting for the others.
    fn get_exception(&self, py: Python<'_>) -> Option<PyErr> {
        self.get_calls().iter().find_map(|call| match call.get_event() {
            Some(_) => call.check_stream_call(py, &self.group).err(),
            None => call.handle.get().wait_for_value(py, Some(Duration::ZERO)).err(),
        })
    }

    /// As `get_exception`, but the error stays unreported.
    fn peek_exception(&self, py: Python<'_>) -> PyResult<Option<PyErr>> {
        for call in self.get_calls() {
            if call.get_event().is_some() && call.is_stream_outcome_known(py, &self.group)? {
                call.handle.get().wait_until_done(py, Duration::MAX)?;
            }
            if let Some(exception) = call.handle.get().peek_exception(py) {
                return Ok(Some(exception));
            }
        }
        Ok(None)
    }

    /// Waits as `wait` does, and returns the output tensors.
    fn get_results(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        self.wait_for_completion(py, None)?;
        Ok(self
            .get_calls()
            .iter()
            .flat_map(|call| &call.results)
            .map(|tensor| tensor.clone_ref(py))
            .collect())
    }

    /// Waits as `wait` does, and returns the source rank of the last receive.
    fn get_source_rank(&self, py: Python<'_>) -> PyResult<usize> {
        self.wait_for_completion(py, None)?;
        let source =
            self.get_calls().iter().rev().find_map(|call| call.source.or(call.handle.get().get_source()));
        source.ok_or_else(|| PyRuntimeError::new_err("`source_rank` requires the Work of a receive"))
    }

    /// Returns the CUDA devices of the calls.
    fn get_devices(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        self.get_calls().iter().filter_map(|call| Some(call.get_event()?.device.clone_ref(py))).collect()
    }

    /// Calls `callback()` as soon as `is_ready` is true.
    fn add_callback(&self, callback: Bound<'_, PyAny>) -> PyResult<()> {
        let (py, calls) = (callback.py(), self.get_calls());
        if self.is_open.load(Relaxed) {
            return Err(PyRuntimeError::new_err("`get_future` requires that the coalescing block has ended"));
        }
        if self.is_ready(py)? {
            return callback.call0().map(drop);
        }
        let callback_thread = self.group.callback_thread.select_thread();
        // A job directly after the call gives the callback's own collectives one position on all ranks.
        if let [call] = &calls[..]
            && matches!(call.order, Order::Queue(job_number) if self.group.is_last_job(job_number))
        {
            let (call, callback) = (call.clone(), callback.unbind());
            let job = PyCFunction::new_closure(py, None, None, move |arguments, _| {
                let callback = callback.bind(arguments.py());
                // The group's failure counts as reported only if it is returned outside a job.
                if call.handle.get().peek_exception(arguments.py()).is_some() {
                    callback_thread.make_trigger(callback.clone()).map(drop)
                } else {
                    callback.call0().map(drop)
                }
            })?;
            return self.group.calls.call_method1(py, "spawn", (job,)).map(drop);
        }
        let trigger = Arc::new(callback_thread.make_trigger(callback)?);
        for call in calls.iter().filter(|call| call.get_event().is_none()) {
            py.detach(|| call.handle.get().retain_until_complete(trigger.clone()));
        }
        Ok(())
    }
}
