//! What the package does before its process exits. The library's own exit handler runs after it.

use pyo3::prelude::*;
use ringleader::Error;

use crate::gil::{self, run_without_gil};
use crate::shared_communicator;

/// Registers the `atexit` handler.
pub fn register_exit_handler(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module
        .py()
        .import("atexit")?
        .call_method1("register", (wrap_pyfunction!(handle_exit, module)?,))
        .map(drop)
}

/// Registers the equivalent for a `multiprocessing` child, if this process is one.
pub fn register_child_exit_hook(py: Python<'_>) -> PyResult<()> {
    let hook = wrap_pyfunction!(finish_process, py)?;
    py.import("ringleader.process_exit")?.call_method1("register_exit_hook", (hook,)).map(drop)
}

#[pyfunction]
fn handle_exit(py: Python<'_>) -> PyResult<()> {
    let sys = py.import("sys")?;
    finish_collectives(py, sys.hasattr("last_value")? && !sys.hasattr("ps1")?)
}

/// Does the work of both exit handlers, and raises an error that the program was never given.
#[pyfunction]
fn finish_process(py: Python<'_>, has_failed: bool) -> PyResult<()> {
    finish_collectives(py, has_failed).and(run_without_gil(py, None, ringleader::finish_process))
}

/// On a normal exit, waits for asynchronous collectives, because other ranks depend on them. After an uncaught
/// exception it does not wait, because they might never complete. Their errors stay unreported, so that the
/// library changes the exit status.
fn finish_collectives(py: Python<'_>, has_failed: bool) -> PyResult<()> {
    let communicators = shared_communicator::begin_exit(py);
    let result = run_without_gil(py, None, || {
        let busy_communicators =
            communicators.iter().filter(|comm| !has_failed && comm.status().active_calls > 0);
        for comm in busy_communicators {
            let gpu_completion = comm.status().healthy.then(|| comm.gpu_completion());
            for handle in gpu_completion.into_iter().chain([comm.spawn(|_| Ok(()))]) {
                while !handle.wait_for(gil::SIGNAL_POLL_INTERVAL) {
                    (!gil::is_interrupted()).ok_or(Error::Interrupted)?;
                }
            }
        }
        Ok(())
    });
    shared_communicator::wait_for_callbacks(py, has_failed || result.is_err());
    result.and(py.import("ringleader.process_exit")?.call_method0("run_exit_callbacks").map(drop))
}
