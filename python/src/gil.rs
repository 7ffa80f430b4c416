//! Blocking calls that release the GIL and can be interrupted by signals.
//!
//! Every library call that can block or take a lock uses [`run_without_gil`]. A thread that holds a library
//! lock can therefore acquire the GIL without a deadlock.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;

use crate::errors;

/// The interval between signal checks, each of which may wait milliseconds to acquire the GIL.
pub const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum ThreadState {
    /// Running Python code, or a background thread of the library.
    Other,
    /// In a library call made from Python, with the time of the last signal check.
    Waiting(Option<Instant>),
    HandlingSignal,
}

thread_local! {
    static THREAD_STATE: Cell<ThreadState> = const { Cell::new(ThreadState::Other) };
    /// An exception, such as a signal handler's, that interrupts a library call. The hook cannot return it.
    static PENDING_EXCEPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `body` with the GIL released, and converts its error to an exception that names `group_name`.
pub fn run_without_gil<T: Send>(
    py: Python<'_>,
    group_name: Option<&str>,
    body: impl FnOnce() -> ringleader::Result<T> + Send,
) -> PyResult<T> {
    let previous_state = THREAD_STATE.get();
    if matches!(previous_state, ThreadState::HandlingSignal) {
        return Err(PyRuntimeError::new_err(
            "a signal handler cannot use Ringleader while it interrupts a call; set a flag or raise instead",
        ));
    }
    THREAD_STATE.set(ThreadState::Waiting(None));
    let result = py.detach(body);
    THREAD_STATE.set(previous_state);
    take_pending_exception().map_or(Ok(()), Err)?;
    result.map_err(|error| errors::make_exception(py, &error, group_name))
}

/// The hook for [`ringleader::Config::interrupt`]: runs Python's signal handlers.
pub fn is_interrupted() -> bool {
    match THREAD_STATE.get() {
        ThreadState::Waiting(Some(last_poll_time)) if last_poll_time.elapsed() >= SIGNAL_POLL_INTERVAL => {}
        ThreadState::Waiting(None) => {
            THREAD_STATE.set(ThreadState::Waiting(Some(Instant::now())));
            return false;
        }
        _ => return false,
    }
    THREAD_STATE.set(ThreadState::HandlingSignal);
    let exception = Python::try_attach(|py| py.check_signals().err()).flatten();
    THREAD_STATE.set(ThreadState::Waiting(Some(Instant::now())));
    exception.map(set_pending_exception).is_some()
}

/// Makes the enclosing [`run_without_gil`] raise `error`.
fn set_pending_exception(error: PyErr) {
    PENDING_EXCEPTION.set(Some(error));
}

/// A waiting thread may run a spawned function inline. If `exception` is not an `Exception` subclass, such
/// as `KeyboardInterrupt`, the wait must raise it too.
pub fn propagate_interrupt(py: Python<'_>, exception: &PyErr) {
    if matches!(THREAD_STATE.get(), ThreadState::Waiting(_)) && !exception.is_instance_of::<PyException>(py) {
        set_pending_exception(exception.clone_ref(py));
    }
}

pub fn take_pending_exception() -> Option<PyErr> {
    PENDING_EXCEPTION.take()
}
