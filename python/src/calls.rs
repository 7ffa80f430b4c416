//! Calls that are blocking on a `Communicator` and asynchronous on `Communicator.start`.

use std::convert::Infallible;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringleader::{Call, Communicator, Operation, Receipt};

use crate::arguments::{
    Object, extract_counts, extract_list, extract_operand, extract_optional_operand, extract_single_operand,
    parse_label, parse_variant, to_usize,
};
use crate::collective::Collective;
use crate::contiguous_buffer::{Access, ContiguousBuffer};
use crate::handle::{Handle, ReturnValue};
use crate::shared_communicator::SharedCommunicator;
use crate::tensor::{Device, Tensor};
use crate::{dlpack, errors, gpu_memory};

type Counts<'a, 'py> = Option<&'a Object<'py>>;

/// The collective and point-to-point operations of a group.
#[pyclass(frozen, subclass, generic, module = "ringleader")]
pub struct Calls {
    pub shared: Arc<SharedCommunicator>,
    pub is_asynchronous: bool,
}

#[pymethods]
impl Calls {
    /// Reduces `data` in place across all ranks with `op`. A list of arrays is reduced in fused buckets.
    /// With `output`, the result goes there and `data` is only read.
    /// With `compress`, float32 data is sent between hosts in that lossy format.
    #[pyo3(signature = (data, op="sum", *, output=None, compress=None, label=None))]
    fn all_reduce(
        &self,
        data: &Object<'_>,
        op: &str,
        output: Option<&Object<'_>>,
        compress: Option<&str>,
        label: Option<&str>,
    ) -> PyResult<Py<PyAny>> {
        self.run_collective(data.py(), Operation::AllReduce, label, |call| {
            (call.output, call.op) = (extract_operand("data", data)?, parse_variant("op", op)?);
            if let Some(output) = output {
                call.input = std::mem::replace(&mut call.output, extract_single_operand(output)?);
            }
            call.compression = compress.map(|text| parse_variant("compress", text)).transpose()?;
            Ok(())
        })
    }

    /// Reduces `data` with `op` into `data` on rank `root`. On other ranks `data` is unchanged.
    #[pyo3(signature = (data, op="sum", root=0, *, label=None))]
    fn reduce(&self, data: &Object<'_>, op: &str, root: i64, label: Option<&str>) -> PyResult<Py<PyAny>> {
        self.run_collective(data.py(), Operation::Reduce, label, |call| {
            (call.output, call.op, call.root) =
                (extract_single_operand(data)?, parse_variant("op", op)?, to_usize("root", root)?);
            Ok(())
        })
    }

    /// Copies `data` from rank `root` to `data` on all ranks.
    #[pyo3(signature = (data, root=0, *, label=None))]
    fn broadcast(&self, data: &Object<'_>, root: i64, label: Option<&str>) -> PyResult<Py<PyAny>> {
        self.run_collective(data.py(), Operation::Broadcast, label, |call| {
            (call.output, call.root) = (extract_single_operand(data)?, to_usize("root", root)?);
            Ok(())
        })
    }

    /// Copies rank `r`'s `input` to block `r` of `output` on all ranks.
    #[pyo3(signature = (input, output, *, counts=None, label=None))]
    fn all_gather(
        &self,
        input: &Object<'_>,
        output: &Object<'_>,
        counts: Counts<'_, '_>,
        label: Option<&str>,
    ) -> PyResult<Py<PyAny>> {
        self.run_collective(input.py(), Operation::AllGather, label, |call| {
            (call.input, call.output, call.counts) = (
                extract_single_operand(input)?,
                extract_operand("output", output)?,
                extract_counts("counts", counts)?,
            );
            Ok(())
        })
    }

    /// Copies rank `r`'s `input` to block `r` of `output` on rank `root`.
    #[pyo3(signature = (input, output, root=0, *, counts=None, label=None))]
    fn gather(
        &self,
        input: &Object<'_>,
        output: &Object<'_>,
        root: i64,
        counts: Counts<'_, '_>,
        label: Option<&str>,
    ) -> PyResult<Py<PyAny>> {
        self.run_collective(input.py(), Operation::Gather, label, |call| {
            (call.input, call.output) =
                (extract_single_operand(input)?, extract_optional_operand("output", output)?);
            (call.root, call.counts) = (to_usize("root", root)?, extract_counts("counts", counts)?);
            Ok(())
        })
    }

    /// Copies block `r` of `input` on rank `root` to rank `r`'s `output`.
    #[pyo3(signature = (input, output, root=0, *, counts=None, label=None))]
    fn scatter(
        &self,
        input: &Object<'_>,
        output: &Object<'_>,
        root: i64,
        counts: Counts<'_, '_>,
        label: Option<&str>,
    ) -> PyResult<Py<PyAny>> {
        self.run_collective(input.py(), Operation::Scatter, label, |call| {
            (call.input, call.output) =
                (extract_optional_operand("input", input)?, extract_single_operand(output)?);
            (call.root, call.counts) = (to_usize("root", root)?, extract_counts("counts", counts)?);
            Ok(())
        })
    }

    /// Reduces block `r` of all ranks' `input` with `op` into rank `r`'s `output`.
    #[pyo3(signature = (input, output, op="sum", *, counts=None, label=None))]
    fn reduce_scatter(
        &self,
        input: &Object<'_>,
        output: &Object<'_>,
        op: &str,
        counts: Counts<'_, '_>,
        label: Option<&str>,
    ) -> PyResult<Py<PyAny>> {
        self.run_collective(input.py(), Operation::ReduceScatter, label, |call| {
            (call.input, call.output) = (extract_operand("input", input)?, extract_single_operand(output)?);
            (call.op, call.counts) = (parse_variant("op", op)?, extract_counts("counts", counts)?);
            Ok(())
        })
    }

    /// Copies block `r` of rank `s`'s `input` to block `s` of rank `r`'s `output`.
    #[pyo3(signature = (input, output, *, counts=None, receive_counts=None, label=None))]
    fn all_to_all(
        &self,
        input: &Object<'_>,
        output: &Object<'_>,
        counts: Counts<'_, '_>,
        receive_counts: Counts<'_, '_>,
        label: Option<&str>,
    ) -> PyResult<Py<PyAny>> {
        self.run_collective(input.py(), Operation::AllToAll, label, |call| {
            (call.input, call.output) =
                (extract_operand("input", input)?, extract_operand("output", output)?);
            (call.counts, call.receive_counts) =
                (extract_counts("counts", counts)?, extract_counts("receive_counts", receive_counts)?);
            Ok(())
        })
    }

    /// Blocks until all ranks have entered the barrier.
    #[pyo3(signature = (*, label=None))]
    fn barrier(&self, py: Python<'_>, label: Option<&str>) -> PyResult<Py<PyAny>> {
        self.run_collective(py, Operation::Barrier, label, |_| Ok(()))
    }

    /// Sends `data` to rank `to`, where it matches a receive with the same `tag`.
    #[pyo3(signature = (data, to, tag=0))]
    fn send(&self, data: &Object<'_>, to: i64, tag: u64) -> PyResult<Py<PyAny>> {
        let (py, (buffer, to)) = (data.py(), self.prepare_message(data, Operation::Send, to)?);
        if self.should_run_in_background(buffer.get_device()) {
            return self.start_in_background(
                py,
                |comm| comm.send_async(buffer, to, tag),
                |_| ReturnValue::Unit,
            );
        }
        self.run_inline(py, buffer.get_device(), buffer, |comm, buffer| {
            comm.send(buffer.as_input(), to, tag).map(|()| ReturnValue::Unit)
        })
    }

    /// Receives the oldest message with `tag` from rank `source`, or from any rank if `source` is `None`.
    /// The message may have fewer elements than `data`.
    #[pyo3(signature = (data, source=None, tag=0))]
    fn receive(&self, data: &Object<'_>, source: Option<i64>, tag: u64) -> PyResult<Py<PyAny>> {
        let (py, (buffer, peer)) =
            (data.py(), self.prepare_message(data, Operation::Receive, source.unwrap_or(0))?);
        let (source, device) = (source.map(|_| peer), buffer.get_device());
        if self.should_run_in_background(device) {
            return self.start_in_background(
                py,
                |comm| comm.receive_async(buffer, source, tag),
                |(buffer, receipt)| convert_receipt(&buffer, receipt),
            );
        }
        self.run_inline(py, device, buffer, |comm, buffer| {
            let receipt = comm.receive(buffer.as_output(), source, tag)?;
            buffer.write_back();
            Ok(convert_receipt(buffer, receipt))
        })
    }

    /// Runs `sends` and `receives`, each a list of `(data, peer, tag)`, as one batch, so that their order
    /// cannot cause a deadlock.
    fn exchange(&self, py: Python<'_>, sends: &Object<'_>, receives: &Object<'_>) -> PyResult<Py<PyAny>> {
        let prepare_messages = |name, messages, operation| {
            extract_list(name, messages, |message| {
                let (data, peer, tag): (Object<'_>, i64, u64) = message.extract()?;
                Ok((self.prepare_message(&data, operation, peer)?, tag))
            })
        };
        let sends = prepare_messages("sends", sends, Operation::Send)?;
        let receives = prepare_messages("receives", receives, Operation::Receive)?;
        let mut devices = sends.iter().chain(&receives).map(|((buffer, _), _)| buffer.get_device());
        let device = devices.next().unwrap_or(Device::Host);
        if devices.any(|other| other != device) {
            let cause =
                PyValueError::new_err("`sends` and `receives` must use one device, got different devices");
            return Err(self.refuse_call(py, Operation::Send, &cause));
        }
        self.dispatch_call(py, device, (sends, receives), |comm, (sends, receives)| {
            let send_calls = sends.iter().map(|((buffer, to), tag)| Call::send(buffer.as_input(), *to, *tag));
            let receive_calls = receives
                .iter_mut()
                .map(|((buffer, from), tag)| Call::receive(buffer.as_output(), *from, *tag));
            comm.batch(send_calls.chain(receive_calls))?;
            receives.iter().for_each(|((buffer, _), _)| buffer.write_back());
            Ok(())
        })
    }
}

impl Calls {
    /// Runs a collective. If `parse_arguments` fails, the call still consumes its sequence number, so that
    /// this rank's next collective cannot match the current collective of the other ranks.
    fn run_collective(
        &self,
        py: Python<'_>,
        operation: Operation,
        label: Option<&str>,
        parse_arguments: impl FnOnce(&mut Collective) -> PyResult<()>,
    ) -> PyResult<Py<PyAny>> {
        let mut collective = Collective { compares_shapes: true, ..Collective::new(operation) };
        let result = parse_arguments(&mut collective).and_then(|()| {
            collective.label = label.map(parse_label).transpose()?;
            let mut tensors = collective.input.tensors.iter_mut().chain(&mut collective.output.tensors);
            tensors.try_for_each(|tensor| self.lock_if_asynchronous(py, tensor))
        });
        result.map_err(|cause| self.refuse_call(py, operation, &cause))?;
        self.dispatch_call(py, collective.get_device(), collective, |comm, collective| {
            collective.run_collective(comm)
        })
    }

    /// Records the refusal of a call whose arguments are invalid because of `cause`, and returns its exception.
    fn refuse_call(&self, py: Python<'_>, operation: Operation, cause: &PyErr) -> PyErr {
        let reason = errors::get_exception_message(py, cause);
        let Err(exception) =
            self.shared.with_communicator::<Infallible>(py, |comm| Err(comm.refuse(operation, reason)));
        exception
    }

    /// Returns the buffer for `data` and the validated `peer` rank of a send or receive.
    fn prepare_message(
        &self,
        data: &Object<'_>,
        operation: Operation,
        peer: i64,
    ) -> PyResult<(ContiguousBuffer<Tensor>, usize)> {
        let (py, access) =
            (data.py(), if operation == Operation::Send { Access::Read } else { Access::Update });
        let prepare_buffer = || {
            let mut tensor = dlpack::borrow_tensor(data)?;
            self.lock_if_asynchronous(py, &mut tensor)?;
            let element_and_device = tensor.get_element_and_device();
            let buffer = ContiguousBuffer::new(vec![tensor], element_and_device, access);
            Ok((buffer.map_err(PyValueError::new_err)?, to_usize("peer", peer)?))
        };
        prepare_buffer().map_err(|cause| self.refuse_call(py, operation, &cause))
    }

    fn lock_if_asynchronous(&self, py: Python<'_>, tensor: &mut Tensor) -> PyResult<()> {
        if self.is_asynchronous { tensor.lock_storage(py) } else { Ok(()) }
    }

    /// A GPU call is always enqueued by the calling thread, to preserve its order on the CUDA stream.
    fn should_run_in_background(&self, device: Device) -> bool {
        self.is_asynchronous && device == Device::Host
    }

    fn dispatch_call<T: Send + 'static>(
        &self,
        py: Python<'_>,
        device: Device,
        mut tensors: T,
        body: fn(&Communicator, &mut T) -> ringleader::Result<()>,
    ) -> PyResult<Py<PyAny>> {
        if self.should_run_in_background(device) {
            self.start_in_background(
                py,
                |comm| comm.spawn(move |comm| body(comm, &mut tensors)),
                |()| ReturnValue::Unit,
            )
        } else {
            self.run_inline(py, device, tensors, |comm, tensors| {
                body(comm, tensors).map(|()| ReturnValue::Unit)
            })
        }
    }

    pub fn start_in_background<T: Send + 'static>(
        &self,
        py: Python<'_>,
        start_call: impl FnOnce(&Communicator) -> ringleader::Handle<T> + Send,
        convert_result: fn(T) -> ReturnValue,
    ) -> PyResult<Py<PyAny>> {
        let handle = self
            .shared
            .with_communicator(py, |comm| Ok(Handle::new(comm.name(), start_call(comm), convert_result)))?;
        Ok(Py::new(py, handle)?.into_any())
    }

    /// Runs `body` on the calling thread. On a GPU, retains `tensors` until the call has ended.
    fn run_inline<T: Send + 'static>(
        &self,
        py: Python<'_>,
        device: Device,
        mut tensors: T,
        body: impl FnOnce(&Communicator, &mut T) -> ringleader::Result<ReturnValue> + Send,
    ) -> PyResult<Py<PyAny>> {
        let mut completion = None;
        let result = self.shared.with_communicator(py, |comm| {
            let value = body(comm, &mut tensors)?;
            if let Device::Cuda { is_current, .. } = device {
                // This handle also covers a wait that is interrupted.
                completion = Some(comm.gpu_completion());
                if !is_current {
                    comm.gpu_completion().wait()?;
                }
            }
            Ok(value)
        });
        if let Some(completion) = completion {
            gpu_memory::retain_tensors(py, completion, tensors);
        }
        let value = result?;
        if self.is_asynchronous {
            Ok(Py::new(py, Handle::from_value(value))?.into_any())
        } else {
            value.to_python(py)
        }
    }
}

pub fn convert_receipt(buffer: &ContiguousBuffer<Tensor>, receipt: Receipt) -> ReturnValue {
    ReturnValue::Received {
        source: receipt.from,
        count: receipt.count / buffer.get_element_type().get_lane_count(),
    }
}
