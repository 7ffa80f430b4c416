//! The Python handle of an asynchronous call. Multiple threads may wait on it, and may do so repeatedly.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyTimeoutError, PyValueError};
use pyo3::prelude::*;
use ringleader::Error;

use crate::errors;
use crate::gil::{self, run_without_gil};

/// The return value of a call, before conversion to a Python object.
pub enum ReturnValue {
    Unit,
    Received { source: usize, count: usize },
    Python(Py<PyAny>),
}

impl ReturnValue {
    pub fn to_python(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Self::Unit => Ok(py.None()),
            &Self::Received { source, count } => Ok(Py::new(py, Receipt { source, count })?.into_any()),
            Self::Python(value) => Ok(value.clone_ref(py)),
        }
    }
}

/// The source rank and element count of a received message.
#[pyclass(frozen, get_all, module = "ringleader")]
pub struct Receipt {
    source: usize,
    count: usize,
}

/// A type-erased `ringleader::Handle`.
trait PendingCall: Send + Sync {
    fn run_inline(&self);
    fn wait_for_completion(&self, timeout: Duration) -> bool;
    fn peek_error(&self) -> Option<Error>;
    fn register_waker(&self, waker: &Waker);
    fn take_result(self: Box<Self>) -> ringleader::Result<ReturnValue>;
}

impl<T: Send> PendingCall for (ringleader::Handle<T>, fn(T) -> ReturnValue) {
    fn run_inline(&self) {
        self.0.help();
    }

    fn wait_for_completion(&self, timeout: Duration) -> bool {
        self.0.wait_for(timeout)
    }

    fn peek_error(&self) -> Option<Error> {
        self.0.peek_error()
    }

    fn register_waker(&self, waker: &Waker) {
        self.0.register_waker(waker);
    }

    fn take_result(self: Box<Self>) -> ringleader::Result<ReturnValue> {
        self.0.wait().map(self.1)
    }
}

/// Values that are dropped when a call completes.
#[derive(Default)]
struct RetainedValues(Mutex<Vec<Box<dyn Send>>>);

impl RetainedValues {
    fn drop_values(&self) {
        let values = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        drop(values);
    }
}

impl Wake for RetainedValues {
    fn wake(self: Arc<Self>) {
        self.drop_values();
    }
}

/// An asynchronous call. The call continues and keeps its arrays alive even if the handle is dropped.
#[pyclass(frozen, generic, module = "ringleader")]
pub struct Handle {
    pending: RwLock<Option<Box<dyn PendingCall>>>,
    /// Taking an error from `pending` counts as reporting it, so only a method that raises it may do that.
    result: OnceLock<ringleader::Result<ReturnValue>>,
    retained_values: OnceLock<Arc<RetainedValues>>,
    group_name: String,
}

impl Handle {
    pub fn new<T: Send + 'static>(
        group_name: &str,
        handle: ringleader::Handle<T>,
        convert_result: fn(T) -> ReturnValue,
    ) -> Self {
        Self {
            pending: RwLock::new(Some(Box::new((handle, convert_result)))),
            result: OnceLock::new(),
            retained_values: OnceLock::new(),
            group_name: group_name.into(),
        }
    }

    pub fn from_value(value: ReturnValue) -> Self {
        Self {
            pending: RwLock::new(None),
            result: Ok(value).into(),
            retained_values: OnceLock::new(),
            group_name: String::new(),
        }
    }

    /// Returns the call's result, or `None` if the call does not complete within `timeout`.
    pub fn wait_for_value(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<Option<Py<PyAny>>> {
        let value = run_without_gil(py, Some(&self.group_name), || {
            if self.wait_for_completion(timeout)? {
                self.store_result();
            }
            self.result.get().map(|result| result.as_ref().map_err(Error::clone)).transpose()
        })?;
        value.map(|value| value.to_python(py)).transpose()
    }

    /// Returns whether the call completes within `timeout`. An error stays unreported.
    pub fn wait_until_done(&self, py: Python<'_>, timeout: Duration) -> PyResult<bool> {
        run_without_gil(py, None, || {
            let is_done = self.wait_for_completion(Some(timeout))?;
            if is_done && self.peek_pending_error().is_none() {
                self.store_result();
            }
            Ok(is_done)
        })
    }

    /// Returns the exception of a call that has failed. The error stays unreported.
    pub fn peek_exception(&self, py: Python<'_>) -> Option<PyErr> {
        let error =
            py.detach(|| self.peek_pending_error().or_else(|| self.result.get()?.as_ref().err().cloned()))?;
        Some(errors::make_exception(py, &error, Some(&self.group_name)))
    }

    /// Returns the source rank of a receive whose result has been returned.
    pub fn get_source(&self) -> Option<usize> {
        if let Some(&Ok(ReturnValue::Received { source, .. })) = self.result.get() {
            Some(source)
        } else {
            None
        }
    }

    /// Drops `value` when the call completes, even if the handle is dropped first. That may happen on any
    /// thread and under a lock of the library. The caller must not hold the GIL.
    pub fn retain_until_complete(&self, value: impl Send + 'static) {
        let Some(pending) = &*self.read_pending() else { return };
        let retained_values = self.retained_values.get_or_init(Arc::default);
        retained_values.0.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(value));
        pending.register_waker(&retained_values.clone().into());
        if pending.wait_for_completion(Duration::ZERO) {
            retained_values.drop_values();
        }
    }

    fn peek_pending_error(&self) -> Option<Error> {
        self.read_pending().as_ref()?.peek_error()
    }

    fn read_pending(&self) -> RwLockReadGuard<'_, Option<Box<dyn PendingCall>>> {
        self.pending.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_for_completion(&self, timeout: Option<Duration>) -> ringleader::Result<bool> {
        let Some(pending) = &*self.read_pending() else { return Ok(true) };
        if timeout.is_none() {
            pending.run_inline();
        }
        let start_time = Instant::now();
        let get_remaining_time = || timeout.unwrap_or(Duration::MAX).saturating_sub(start_time.elapsed());
        while !pending.wait_for_completion(get_remaining_time().min(gil::SIGNAL_POLL_INTERVAL)) {
            if get_remaining_time().is_zero() {
                return Ok(false);
            }
            if gil::is_interrupted() {
                return Err(Error::Interrupted);
            }
        }
        Ok(true)
    }

    /// Moves the result of the completed call to `self.result`.
    fn store_result(&self) {
        let mut pending = self.pending.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(pending) = pending.take() {
            self.result.get_or_init(|| pending.take_result());
        }
    }
}

#[pymethods]
impl Handle {
    /// Waits for the call and returns its result. After `timeout` seconds, raises `TimeoutError` without
    /// cancelling the call.
    #[pyo3(signature = (timeout=None))]
    pub fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let duration = timeout.map(Duration::try_from_secs_f64).transpose();
        let duration = duration.map_err(|_| {
            PyValueError::new_err(format!(
                "`timeout` must be a non-negative number of seconds, got {}",
                timeout.unwrap_or_default()
            ))
        })?;
        let format_timeout_message =
            || format!("the call did not complete within a timeout of {:?}", duration.unwrap_or_default());
        self.wait_for_value(py, duration)?.ok_or_else(|| PyTimeoutError::new_err(format_timeout_message()))
    }

    /// Whether the call has completed, successfully or with an error. It does not report the error.
    pub fn is_done(&self, py: Python<'_>) -> PyResult<bool> {
        self.wait_until_done(py, Duration::ZERO)
    }
}
