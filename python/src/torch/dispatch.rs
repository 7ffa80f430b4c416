//! The path of every backend method: its arguments are converted or refused, and its calls run on the calling
//! thread, in the group's queue, or on a CUDA stream.

use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use ringleader::{Communicator, Error, Operation};

use super::batch::{MAX_BATCH_CALLS, OpenBatches};
use super::group::Group;
use super::messages::{self, Message};
use super::operands::Operands;
use super::options;
use super::outcome::{Order, Outcome, StartedCall};
use crate::collective::Collective;
use crate::handle::{Handle, ReturnValue};
use crate::{communicator, errors};

/// `None` for a synchronous call.
pub type OptionalOutcome = PyResult<Option<Py<Outcome>>>;

const DISCARDED_BATCH_REASON: &str =
    "a coalescing block was not closed, so its sends and receives were discarded";

pub struct Dispatcher {
    pub group: Arc<Group>,
    batches: OpenBatches,
}

struct Request {
    timeout: Option<Duration>,
    is_asynchronous: bool,
    operands: Operands,
}

impl Dispatcher {
    pub fn new(group: Group) -> Self {
        Self { group: Arc::new(group), batches: OpenBatches::default() }
    }

    /// Runs the collectives that `convert_arguments` returns, in order and as one call.
    pub fn run_collectives<C: AsRef<[Collective]> + Send + Sync + 'static>(
        &self,
        operation: Operation,
        options: &Bound<'_, PyAny>,
        convert_arguments: impl FnOnce(&mut Operands) -> PyResult<C>,
    ) -> OptionalOutcome {
        let (py, group) = (options.py(), &self.group);
        let (request, collectives) = self.prepare_request(operation, options, convert_arguments)?;
        let has_complex_view = request.operands.has_complex_view;
        let run = move |comm: &Communicator| {
            // The label tells complex elements from real ones of the same total size.
            let labeled_comm = has_complex_view.then(|| comm.with_label("complex"));
            collectives
                .as_ref()
                .iter()
                .try_for_each(|call| call.run_collective(labeled_comm.as_ref().unwrap_or(comm)))
        };
        if request.is_asynchronous && request.operands.get_cuda_device(py).is_none() {
            let handle = group.with_communicator(py, request.timeout, |comm| {
                Ok(Handle::new(comm.name(), comm.spawn(run), |()| ReturnValue::Unit))
            })?;
            return self.finish_queued_call(py, Py::new(py, handle)?, request);
        }
        group.with_communicator(py, request.timeout, &run)?;
        self.finish_inline_call(py, request, run)
    }

    /// Runs the Python function that `convert_arguments` returns as one call. Its argument is a communicator.
    pub fn run_function<'py>(
        &self,
        operation: Operation,
        options: &Bound<'py, PyAny>,
        convert_arguments: impl FnOnce(&mut Operands) -> PyResult<Bound<'py, PyAny>>,
    ) -> OptionalOutcome {
        let py = options.py();
        let (request, function) = self.prepare_request(operation, options, convert_arguments)?;
        let comm =
            communicator::Communicator::from_native(py, self.group.get_communicator(py, request.timeout))?;
        if request.is_asynchronous && request.operands.get_cuda_device(py).is_none() {
            let job = py.import("functools")?.call_method1("partial", (function, &comm))?;
            return self.finish_queued_call(py, comm.call_method1("spawn", (job,))?.extract()?, request);
        }
        function.call1((comm,))?;
        self.finish_inline_call(py, request, ())
    }

    /// Starts a send or a receive, or defers it if it has a CUDA tensor and is in a coalescing block.
    pub fn start_message(
        &self,
        py: Python<'_>,
        operation: Operation,
        convert_arguments: impl FnOnce(&mut Operands) -> PyResult<Message>,
    ) -> PyResult<Py<Outcome>> {
        let mut operands = Operands::default();
        let message = self.convert_or_refuse(py, operation, || convert_arguments(&mut operands))?;
        let call = match operands.get_cuda_device(py) {
            None => message.start_transfer(py, &self.group, operands)?,
            Some(device) => match self.batches.with_batch(|batch| batch.outcome.clone_ref(py)) {
                None => messages::enqueue_messages(&self.group, &device, operands, vec![message])?,
                Some(outcome) => {
                    self.batches.with_batch(|batch| {
                        batch.messages.push(message);
                        batch.operands.append_operands(&mut operands);
                    });
                    return Ok(outcome);
                }
            },
        };
        self.make_outcome(py, call)
    }

    pub fn start_batch(&self, py: Python<'_>) -> PyResult<()> {
        self.batches.open_batch(Py::new(py, Outcome::open_batch(self.group.clone()))?);
        Ok(())
    }

    pub fn end_batch(&self, py: Python<'_>) -> PyResult<Py<Outcome>> {
        let batch = self.batches.close_batch().ok_or_else(|| {
            let reason = "no coalescing block is open on this thread; a refused call ends its block";
            errors::make_exception(py, &Error::Argument(reason.into()), None)
        })?;
        if let Some(device) = batch.operands.get_cuda_device(py) {
            let call = messages::enqueue_messages(&self.group, &device, batch.operands, batch.messages)?;
            batch.outcome.get().add_call(Arc::new(call));
        }
        Ok(batch.outcome)
    }

    /// Waits for the calls in flight and closes the group. Raises an error that the program was never given.
    pub fn close_group(&self, py: Python<'_>) -> PyResult<()> {
        let has_deferred_messages =
            self.batches.take_batches().iter().any(|batch| !batch.messages.is_empty());
        self.group.with_communicator(py, None, |comm| {
            comm.clone().shut_down()?;
            (!has_deferred_messages).ok_or(Error::Closed(DISCARDED_BATCH_REASON))
        })
    }

    fn prepare_request<T>(
        &self,
        operation: Operation,
        options: &Bound<'_, PyAny>,
        convert_arguments: impl FnOnce(&mut Operands) -> PyResult<T>,
    ) -> PyResult<(Request, T)> {
        self.convert_or_refuse(options.py(), operation, || {
            let (timeout, is_asynchronous) =
                (options::read_timeout(options)?, options::is_asynchronous(options)?);
            let mut operands = Operands::new(is_asynchronous);
            let arguments = convert_arguments(&mut operands)?;
            Ok((Request { timeout, is_asynchronous, operands }, arguments))
        })
    }

    /// Refuses the call if `convert` fails. A collective still takes its sequence number.
    fn convert_or_refuse<T>(
        &self,
        py: Python<'_>,
        operation: Operation,
        convert: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let call_count =
            self.batches.with_batch(|batch| batch.outcome.get().get_call_count() + batch.messages.len());
        let result = match call_count {
            Some(MAX_BATCH_CALLS..) => Err(PyValueError::new_err(format!(
                "a coalescing block can have at most {MAX_BATCH_CALLS} calls"
            ))),
            _ => convert(),
        };
        result.map_err(|cause| {
            // PyTorch does not end a block that raises, and an open block would defer all later messages.
            let has_deferred_messages =
                self.batches.close_batch().is_some_and(|batch| !batch.messages.is_empty());
            let reason = errors::get_exception_message(py, &cause);
            let refusal = self.group.with_communicator(py, None, |comm| {
                let error = comm.refuse(operation, reason);
                if has_deferred_messages {
                    comm.abort(DISCARDED_BATCH_REASON);
                }
                Ok(error)
            });
            match refusal {
                // An exception such as `KeyboardInterrupt` is not an invalid argument.
                Ok(_) if !cause.is_instance_of::<PyException>(py) => cause,
                Ok(error) => {
                    errors::make_exception(py, &error, Some(self.group.get_communicator(py, None).name()))
                }
                Err(exception) => exception,
            }
        })
    }

    fn finish_queued_call(&self, py: Python<'_>, handle: Py<Handle>, request: Request) -> OptionalOutcome {
        let order = Order::Queue(self.group.allocate_job_number());
        self.make_outcome(py, StartedCall { handle, order, results: request.operands.results, source: None })
            .map(Some)
    }

    /// Finishes a call that has completed on CPU tensors, or has been enqueued on a stream with `tensors`.
    fn finish_inline_call(
        &self,
        py: Python<'_>,
        request: Request,
        tensors: impl Send + 'static,
    ) -> OptionalOutcome {
        let Some(device) = request.operands.get_cuda_device(py) else { return Ok(None) };
        let call = StartedCall::from_stream(&self.group, &device, request.operands, tensors)?;
        if request.is_asynchronous {
            self.make_outcome(py, call).map(Some)
        } else {
            call.check_stream_call(py, &self.group).map(|()| None)
        }
    }

    fn make_outcome(&self, py: Python<'_>, call: StartedCall) -> PyResult<Py<Outcome>> {
        let call = Arc::new(call);
        self.batches.with_batch(|batch| batch.outcome.get().add_call(call.clone()));
        Py::new(py, Outcome::from_call(self.group.clone(), call))
    }
}
