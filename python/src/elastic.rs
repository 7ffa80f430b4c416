//! Elastic training steps whose state and step function are Python objects.

use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringleader::{Communicator, Error};

use crate::gil::{run_without_gil, take_pending_exception};
use crate::shared_communicator::SharedCommunicator;
use crate::tensor::{Device, Tensor};
use crate::{arguments, contiguous_buffer, errors};

/// The training state that is sent to a joining rank.
pub enum State {
    /// CPU arrays that are overwritten in place.
    Arrays(Vec<Tensor>),
    /// An object with `save()` and `load(data)` methods.
    Object(Py<PyAny>),
}

impl State {
    pub fn new(state: &Bound<'_, PyAny>) -> PyResult<Self> {
        if state.hasattr("save")? && state.hasattr("load")? {
            return Ok(Self::Object(state.clone().unbind()));
        }
        let make_type_error = |cause: &str| {
            PyTypeError::new_err(format!(
                "`state` must be writable CPU arrays, or an object with save() and load(data): {cause}"
            ))
        };
        let mut arrays = arguments::extract_operand("state", state)
            .map_err(|cause| make_type_error(&errors::get_exception_message(state.py(), &cause)))?;
        for array in &mut arrays.tensors {
            // `work` runs between the uses of the arrays.
            array.lock_storage(state.py())?;
            array.check_writable().map_err(|cause| make_type_error(&cause))?;
            if array.device != Device::Host {
                return Err(make_type_error("got an array on a GPU"));
            }
        }
        Ok(Self::Arrays(arrays.tensors))
    }
}

/// Formats the shape and dtype of each of `arrays` on one line. The header precedes the serialized elements,
/// so that a joining rank can compare it with its local arrays.
fn format_header(arrays: &[Tensor]) -> String {
    let format_array = |array: &Tensor| {
        array.shape.iter().map(|length| format!("{length} x ")).chain([array.element.to_string()]).collect()
    };
    format!("{}\n", arrays.iter().map(format_array).collect::<Vec<String>>().join(", "))
}

/// Describes the first array at which the header in `bytes` differs from `local_header`.
fn make_mismatch_error(local_header: &str, bytes: &[u8]) -> Error {
    let received_header = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let received_header = str::from_utf8(received_header).unwrap_or("serialized data");
    let [local, received] = [local_header.trim_end(), received_header]
        .map(|header| header.split_terminator(", ").collect::<Vec<_>>());
    let index = local.iter().zip(&received).take_while(|(local, received)| local == received).count();
    let describe_array = |arrays: &[&str]| errors::truncate_text(arrays.get(index).unwrap_or(&"missing"));
    Error::Argument(format!(
        "the received `state` does not match the local arrays [{}]: array {index} is {} in the job's state, and {} on this rank",
        errors::truncate_text(local_header.trim_end()),
        describe_array(&received),
        describe_array(&local)
    ))
}

/// Runs `body` with the GIL. An exception is re-raised on this rank; other ranks receive its message.
fn run_python<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> ringleader::Result<T> {
    Python::attach(|py| body(py).map_err(|exception| errors::wrap_exception(py, exception)))
}

impl ringleader::State for State {
    fn save(&self) -> ringleader::Result<Vec<u8>> {
        match self {
            Self::Arrays(arrays) => {
                let mut bytes = format_header(arrays).into_bytes();
                let start = bytes.len();
                bytes.resize(start + arrays.iter().map(Tensor::get_byte_count).sum::<usize>(), 0);
                contiguous_buffer::pack_tensors(arrays, &mut bytes[start..]);
                Ok(bytes)
            }
            Self::Object(object) => run_python(|py| {
                Ok(object.bind(py).call_method0("save")?.cast::<PyBytes>()?.as_bytes().to_vec())
            }),
        }
    }

    fn load(&mut self, bytes: Vec<u8>) -> ringleader::Result<()> {
        match self {
            Self::Arrays(arrays) => {
                let (header, byte_count) =
                    (format_header(arrays), arrays.iter().map(Tensor::get_byte_count).sum::<usize>());
                let elements =
                    bytes.strip_prefix(header.as_bytes()).filter(|payload| payload.len() == byte_count);
                let elements = elements.ok_or_else(|| make_mismatch_error(&header, &bytes))?;
                contiguous_buffer::unpack_tensors(&*arrays, elements);
                Ok(())
            }
            Self::Object(object) => {
                run_python(|py| object.call_method1(py, "load", (PyBytes::new(py, &bytes),)).map(drop))
            }
        }
    }
}

/// Runs `body`, which may enter a new epoch, and stores the updated communicator even if `body` fails.
pub fn update_communicator<T: Send>(
    py: Python<'_>,
    shared: &SharedCommunicator,
    body: impl FnOnce(&mut Communicator) -> ringleader::Result<T> + Send,
) -> PyResult<T> {
    let mut comm = shared.get_communicator(py);
    let name = comm.name().to_owned();
    let result = run_without_gil(py, Some(&name), || body(&mut comm));
    shared.set_communicator(py, comm);
    result
}

pub fn run_step(
    shared: &SharedCommunicator,
    state: &Bound<'_, PyAny>,
    work: &Py<PyAny>,
) -> PyResult<Py<PyAny>> {
    let (py, mut state) = (state.py(), State::new(state)?);
    update_communicator(py, shared, |comm| {
        // `Communicator::step` retries a step whose epoch fails, but `KeyboardInterrupt` must propagate.
        let mut fatal_exception: Option<PyErr> = None;
        comm.step(&mut state, |comm, _| {
            run_python(|py| {
                shared.set_communicator(py, comm.clone());
                let earlier_exception = fatal_exception.take().or_else(take_pending_exception);
                earlier_exception.map_or_else(|| work.call0(py), Err).inspect_err(|exception| {
                    fatal_exception =
                        (!exception.is_instance_of::<PyException>(py)).then(|| exception.clone_ref(py));
                })
            })
        })
    })
}
