//! The Python `Communicator` class: properties, subgroups, elastic steps and shutdown.

use std::collections::BTreeMap;
use std::time::Duration;

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use ringleader::Error;

use crate::calls::Calls;
use crate::handle::ReturnValue;
use crate::shared_communicator::{self, SharedCommunicator};
use crate::{arguments, elastic, errors, gil, process_exit};

/// One rank's handle to a group. `join()` returns the communicator of the world group.
#[pyclass(frozen, extends = Calls, module = "ringleader")]
pub struct Communicator;

type BoundCommunicator<'py> = Bound<'py, Communicator>;

impl Communicator {
    pub fn from_native(py: Python<'_>, comm: ringleader::Communicator) -> PyResult<BoundCommunicator<'_>> {
        process_exit::register_child_exit_hook(py)?;
        let calls = Calls { shared: SharedCommunicator::new(py, comm), is_asynchronous: false };
        Bound::new(py, PyClassInitializer::from(calls).add_subclass(Self))
    }
}

fn get_shared<'a>(slf: &'a BoundCommunicator<'_>) -> &'a std::sync::Arc<SharedCommunicator> {
    &slf.as_super().get().shared
}

fn get_communicator(slf: &BoundCommunicator<'_>) -> ringleader::Communicator {
    get_shared(slf).get_communicator(slf.py())
}

fn create_group<'py>(
    slf: &BoundCommunicator<'py>,
    create: impl FnOnce(&ringleader::Communicator) -> ringleader::Result<Option<ringleader::Communicator>> + Send,
) -> PyResult<Option<BoundCommunicator<'py>>> {
    get_shared(slf)
        .with_communicator(slf.py(), create)?
        .map(|group| Communicator::from_native(slf.py(), group))
        .transpose()
}

fn run_spawned_function(
    comm: &ringleader::Communicator,
    function: &Py<PyAny>,
) -> ringleader::Result<Py<PyAny>> {
    let result = shared_communicator::run_callback(|py| {
        function.call0(py).map_err(|exception| {
            gil::propagate_interrupt(py, &exception);
            let is_group_error = matches!(errors::is_group_error(exception.value(py)), Ok(true));
            (is_group_error, errors::wrap_exception(py, exception))
        })
    });
    // As the group's own error, a failure is reported once for all calls, and an elastic step recovers from it.
    result.ok_or(Error::Closed("the interpreter is exiting"))?.map_err(|(is_group_error, error)| {
        is_group_error.then(|| comm.check_calls().err()).flatten().unwrap_or(error)
    })
}

/// Whether `exception` is `None`, or ends the process with status 0.
fn is_successful_exit(exception: &Bound<'_, PyAny>) -> PyResult<bool> {
    if !exception.is_instance_of::<PySystemExit>() {
        return Ok(exception.is_none());
    }
    let code = exception.getattr("code")?;
    Ok(code.is_none() || code.eq(0)?)
}

#[pymethods]
impl Communicator {
    /// This rank's zero-based index in the group.
    #[getter]
    fn rank(slf: &BoundCommunicator<'_>) -> usize {
        get_communicator(slf).rank()
    }

    /// The number of ranks in the group.
    #[getter]
    fn size(slf: &BoundCommunicator<'_>) -> usize {
        get_communicator(slf).size()
    }

    /// This rank's index among the job's ranks on its host.
    #[getter]
    fn local_rank(slf: &BoundCommunicator<'_>) -> usize {
        get_communicator(slf).local_rank()
    }

    /// The global rank of each member, indexed by group rank.
    #[getter]
    fn global_ranks(slf: &BoundCommunicator<'_>) -> Vec<usize> {
        get_communicator(slf).global_ranks().iter().map(|rank| rank.index()).collect()
    }

    /// The number of the epoch that the group belongs to.
    #[getter]
    fn epoch(slf: &BoundCommunicator<'_>) -> u64 {
        get_communicator(slf).epoch().0
    }

    /// The group's name. The group of all ranks is named `world`.
    #[getter]
    fn name(slf: &BoundCommunicator<'_>) -> String {
        get_communicator(slf).name().into()
    }

    /// Whether the group is open, has not failed, and has all its members.
    #[getter]
    fn is_healthy(slf: &BoundCommunicator<'_>) -> PyResult<bool> {
        get_shared(slf).with_communicator(slf.py(), |comm| Ok(comm.status().healthy))
    }

    /// The number of completed calls, including failed calls.
    #[getter]
    fn total_calls(slf: &BoundCommunicator<'_>) -> PyResult<u64> {
        get_shared(slf).with_communicator(slf.py(), |comm| Ok(comm.status().total_calls))
    }

    /// Asynchronous calls, each of which returns a `Handle`: `comm.start.all_reduce(x).wait()`.
    #[getter]
    fn start(slf: &BoundCommunicator<'_>) -> Calls {
        Calls { shared: get_shared(slf).clone(), is_asynchronous: true }
    }

    /// Runs `function` on the group's background thread, in order with the group's collectives. Calls
    /// issued by `function` run inline, as part of the same queue entry.
    fn spawn(slf: &BoundCommunicator<'_>, function: Py<PyAny>) -> PyResult<Py<PyAny>> {
        let run_function = move |comm: &ringleader::Communicator| run_spawned_function(comm, &function);
        slf.as_super().get().start_in_background(
            slf.py(),
            |comm| comm.spawn(run_function),
            ReturnValue::Python,
        )
    }

    /// Waits for all asynchronous calls. Raises the error that failed the group, or else one that no handle
    /// has raised.
    fn wait_all(slf: &BoundCommunicator<'_>) -> PyResult<()> {
        get_shared(slf).with_communicator(slf.py(), |comm| comm.wait_all())
    }

    /// Sets the timeout of subsequent calls and subsequently created groups. `timeout` is a number of
    /// seconds, or a string such as `"10min"`.
    fn set_timeout(slf: &BoundCommunicator<'_>, timeout: &Bound<'_, PyAny>) -> PyResult<()> {
        let text = errors::truncate_text(&timeout.str()?.to_cow()?);
        let make_setting_error = |cause| {
            errors::make_exception(
                slf.py(),
                &Error::Setting(format!("timeout cannot be {text:?}: {cause}")),
                None,
            )
        };
        let mut comm = get_communicator(slf);
        comm.set_timeout(ringleader::parse_duration(text.trim()).map_err(make_setting_error)?);
        get_shared(slf).set_communicator(slf.py(), comm);
        Ok(())
    }

    /// Creates a group of `ranks`, in the listed order. Only members need to call this method; it
    /// returns `None` on other ranks.
    fn group<'py>(
        slf: &BoundCommunicator<'py>,
        name: &str,
        ranks: &Bound<'py, PyAny>,
    ) -> PyResult<Option<BoundCommunicator<'py>>> {
        let ranks = arguments::extract_indices("ranks", ranks)?;
        create_group(slf, |comm| comm.group(name, ranks))
    }

    /// Creates one group per `colour`, ordered by `key` and then by rank. All ranks must call this
    /// method; it returns `None` if `colour` is `None`.
    #[pyo3(signature = (name, colour, key=0))]
    fn split<'py>(
        slf: &BoundCommunicator<'py>,
        name: &str,
        colour: Option<u64>,
        key: i64,
    ) -> PyResult<Option<BoundCommunicator<'py>>> {
        create_group(slf, |comm| comm.split(name, colour, key))
    }

    /// Arranges the ranks as a row-major grid, such as `grid(data=2, tensor=4)`, and returns this
    /// rank's group along each axis.
    #[pyo3(signature = (**axes))]
    fn grid<'py>(
        slf: &BoundCommunicator<'py>,
        axes: Option<&Bound<'py, pyo3::types::PyDict>>,
    ) -> PyResult<BTreeMap<String, BoundCommunicator<'py>>> {
        let axes: Vec<(String, usize)> = axes.map_or(Ok(Vec::new()), |axes| axes.items().extract())?;
        let axis_sizes: Vec<_> = axes.iter().map(|(name, size)| (name.as_str(), *size)).collect();
        let grid = get_shared(slf).with_communicator(slf.py(), |comm| comm.grid(&axis_sizes))?;
        axis_sizes
            .iter()
            .map(|&(name, _)| Ok((name.into(), Self::from_native(slf.py(), grid[name].clone())?)))
            .collect()
    }

    /// Calls `work()` until an attempt is committed, and returns that result for the caller to apply.
    /// A step thus takes effect on all surviving ranks or on none. `work` must not modify `state`.
    fn step(slf: &BoundCommunicator<'_>, state: &Bound<'_, PyAny>, work: Py<PyAny>) -> PyResult<Py<PyAny>> {
        elastic::run_step(get_shared(slf), state, &work)
    }

    /// Commits the current step on all ranks. If this method raises, discard the step's result.
    fn commit(slf: &BoundCommunicator<'_>) -> PyResult<()> {
        elastic::update_communicator(slf.py(), get_shared(slf), |comm| comm.commit())
    }

    /// Prepares for a step: enters the next epoch if required, and sends `state` to joining ranks.
    fn recover(slf: &BoundCommunicator<'_>, state: &Bound<'_, PyAny>) -> PyResult<()> {
        let mut state = elastic::State::new(state)?;
        elastic::update_communicator(slf.py(), get_shared(slf), |comm| comm.recover(&mut state))
    }

    /// Fails the group on every rank, with `reason` in their errors.
    fn abort(slf: &BoundCommunicator<'_>, reason: &str) -> PyResult<()> {
        get_shared(slf).with_communicator(slf.py(), |comm| {
            comm.abort(reason);
            Ok(())
        })
    }

    /// Waits for asynchronous calls and frees the group. Closing the world group also leaves the job.
    /// Raises as `wait_all` does.
    fn close(slf: &BoundCommunicator<'_>) -> PyResult<()> {
        get_shared(slf).with_communicator(slf.py(), |comm| comm.clone().close())
    }

    fn __enter__<'py>(slf: &BoundCommunicator<'py>) -> BoundCommunicator<'py> {
        slf.clone()
    }

    /// If an exception is propagating, aborts pending calls, which might never complete. No error replaces the
    /// exception: an unreported one is left for the next `commit` or `close`, or for the exit status.
    fn __exit__(
        slf: &BoundCommunicator<'_>,
        _exception_type: &Bound<'_, PyAny>,
        exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if is_successful_exit(exception)? {
            return Self::close(slf);
        }
        let reason = format!("the `with` block raised {}", errors::describe_exception(exception));
        let is_group_error = errors::is_group_error(exception)?;
        get_shared(slf).with_communicator(slf.py(), |comm| {
            let unreported_error =
                (comm.has_unreported_error() && !is_group_error).then(|| comm.check_calls());
            if comm.status().active_calls > 0 {
                comm.abort(&reason);
            }
            _ = comm.clone().close();
            if let Some(result) = unreported_error {
                comm.spawn(|_| result).wait_for(Duration::MAX);
            }
            Ok(())
        })
    }

    fn __repr__(slf: &BoundCommunicator<'_>) -> String {
        format!("{:?}", get_communicator(slf))
    }
}
