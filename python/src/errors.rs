//! Converts `ringleader::Error` to the exception classes of `ringleader.errors`.

use std::fmt;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PySlice, PyString, PyTuple};
use ringleader::{Error, Failure};

/// The maximum length of a user's text inside an error message or an abort reason.
const MAX_TEXT_CHARS: usize = 400;

/// The number of an exception's arguments that its description includes.
const MAX_DESCRIBED_ARGUMENTS: usize = 4;

/// A Python exception inside [`Error::External`]. It has its own description, because the library formats
/// errors without the GIL, and after the interpreter has exited.
#[derive(Debug)]
struct PythonException {
    exception: PyErr,
    description: String,
}

impl fmt::Display for PythonException {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

impl std::error::Error for PythonException {}

/// Returns an error that [`make_exception`] converts back to `exception`.
pub fn wrap_exception(py: Python<'_>, exception: PyErr) -> Error {
    Error::External(Arc::new(PythonException {
        description: describe_exception(exception.value(py)),
        exception,
    }))
}

pub fn is_group_error(exception: &Bound<'_, PyAny>) -> PyResult<bool> {
    exception.is_instance(&exception.py().import("ringleader.errors")?.getattr("GroupError")?)
}

/// `group_name` identifies the group of the failed call, or is `None` if no group exists yet.
pub fn make_exception(py: Python<'_>, error: &Error, group_name: Option<&str>) -> PyErr {
    if let Error::External(cause) = error
        && let Some(PythonException { exception, .. }) = cause.downcast_ref()
    {
        return exception.clone_ref(py);
    }
    let class = match (error, error.failure()) {
        (_, Some(failure)) if failure.is_loss() => "RankLostError",
        (_, Some(Failure::Mismatch(_) | Failure::Miscounted { .. })) => "MismatchError",
        (_, Some(Failure::TimedOut { .. })) => "CallTimeoutError",
        (_, Some(_)) => "GroupError",
        (Error::Argument(_), _) => "ArgumentError",
        (Error::Setting(_), _) => "SettingError",
        (Error::Join(_) | Error::Refused(_), _) => "JoinError",
        (Error::Closed(_), _) => "ClosedError",
        _ => "Error",
    };
    let message = match group_name.filter(|_| error.failure().is_some()) {
        Some(group_name) => format!("in group {group_name:?}: {error}"),
        None => error.to_string(),
    };
    let build_exception = || {
        let exception = py.import("ringleader.errors")?.getattr(class)?.call1((message,))?;
        if let Some(culprit) = error.culprit() {
            let attributes = [("rank", culprit.rank.0), ("pid", culprit.pid)].into_py_dict(py)?;
            attributes.set_item("hostname", &culprit.hostname.0)?;
            exception.getattr("__dict__")?.call_method1("update", (attributes,))?;
        }
        Ok(PyErr::from_value(exception))
    };
    build_exception().unwrap_or_else(|error| error)
}

/// Returns the first line of the message of `error`, without the exception type.
pub fn get_exception_message(py: Python<'_>, error: &PyErr) -> String {
    let text = error.value(py).to_string();
    // PyTorch appends a C++ stack trace.
    truncate_text(text.lines().next().unwrap_or_default())
}

pub fn truncate_text(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

/// Formats the type and arguments of `exception` for other ranks. It calls neither `repr` nor `str`, whose
/// cost is unbounded for an exception that holds data.
pub fn describe_exception(exception: &Bound<'_, PyAny>) -> String {
    let get_type_name = |value: &Bound<'_, PyAny>| {
        value.get_type().name().map_or_else(|_| "?".into(), |name| name.to_string())
    };
    let describe_argument = |argument: Bound<'_, PyAny>| {
        if argument.is_instance_of::<PyString>()
            && let Ok(prefix) = argument.get_item(PySlice::new(argument.py(), 0, MAX_TEXT_CHARS as isize, 1))
        {
            return format!("{:?}", prefix.to_string());
        }
        argument
            .extract::<f64>()
            .map_or_else(|_| format!("<{}>", get_type_name(&argument)), |number| number.to_string())
    };
    let arguments =
        exception.getattr("args").ok().and_then(|arguments| arguments.cast_into::<PyTuple>().ok());
    let descriptions: Vec<_> =
        arguments.into_iter().flatten().take(MAX_DESCRIBED_ARGUMENTS).map(describe_argument).collect();
    truncate_text(&format!("{}({})", get_type_name(exception), descriptions.join(", ")))
}
