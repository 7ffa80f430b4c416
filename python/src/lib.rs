//! `ringleader._native`, the Python extension module. It borrows arrays through DLPack, runs calls on them
//! without the GIL, and converts errors to exceptions. Its type stubs are in `_native.pyi`.

mod arguments;
mod calls;
mod collective;
mod communicator;
mod config;
mod contiguous_buffer;
mod dlpack;
mod elastic;
mod errors;
mod gil;
mod gpu_memory;
mod handle;
mod process_exit;
mod shared_communicator;
mod storage_lock;
mod tensor;
mod torch;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `ringleader` command with `arguments`, and returns its exit status. `self_command` is the
/// command line with which it starts copies of itself.
#[pyfunction]
fn run_command(py: Python<'_>, self_command: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| ringleader_cli::main(self_command, arguments))
}

// State that is shared between threads relies on the GIL for synchronization.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<calls::Calls>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<config::Config>()?;
    module.add_class::<handle::Handle>()?;
    module.add_class::<handle::Receipt>()?;
    module.add_class::<torch::Outcome>()?;
    module.add_class::<torch::TorchCalls>()?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    process_exit::register_exit_handler(module)
}
