//! Runs a collective on a tensor, out of place or in place, and adds its result to candle's autograd graph.

use std::sync::Mutex;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, Error, InplaceOp1, Layout, MetalStorage, Result, Shape, Storage,
    Tensor,
};
use ringleader::{Buffer, BufferMut, Communicator, Operation};

use crate::storage::{
    AsBuffer, OwnedStorage, get_element_range, make_unsupported_device_error, select_call_device,
};

/// One collective operation on one communicator.
#[derive(Clone, Copy)]
pub struct TensorCall<'a>(pub &'a Communicator, pub Operation);

impl TensorCall<'_> {
    /// Rejects the collective. It still consumes a sequence number, so that a peer's call cannot match this
    /// rank's next call.
    pub fn reject_call(self, reason: impl ToString) -> Error {
        Error::wrap(self.0.refuse(self.1, reason.to_string()))
    }

    /// Runs a fallible `step` that precedes the collective, and rejects the collective if `step` fails.
    pub fn run_preparation<T>(self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        step().map_err(|error| self.reject_call(error))
    }

    /// Runs `call` with a new output tensor of `shape`. `backward` maps the output's gradient to `input`'s.
    pub fn run_out_of_place(
        self,
        input: &Tensor,
        shape: impl Into<Shape>,
        call: impl FnOnce(Buffer<'_>, BufferMut<'_>) -> ringleader::Result<()>,
        backward: impl Fn(&Communicator, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let source = self.run_preparation(|| to_accessible_tensor(input))?;
        let mut output = self
            .run_preparation(|| OwnedStorage::allocate_zeros(shape.into(), input.dtype(), input.device()))?;
        let (storage, layout) = source.storage_and_layout();
        let (input_buffer, output_buffer) = self.run_preparation(|| {
            Ok((storage.as_buffer(get_element_range(layout)?)?, output.as_buffer_mut()?))
        })?;
        call(input_buffer, output_buffer).map_err(Error::wrap)?;
        storage.record_read()?;
        drop(storage);
        attach_backward(input, output, self.0, backward)
    }

    /// Runs `call` on the storage of `tensor`, which must be contiguous.
    pub fn run_in_place(
        self,
        tensor: &Tensor,
        call: impl Fn(BufferMut<'_>) -> ringleader::Result<()>,
    ) -> Result<()> {
        if tensor.track_op() && !tensor.is_variable() {
            return Err(
                self.reject_call("overwriting a non-leaf tensor would invalidate its gradients; use the out-of-place method, or detach it and copy it")
            );
        }
        let result = std::cell::Cell::new(Ok(()));
        self.run_preparation(|| {
            get_element_range(tensor.layout())?;
            tensor.inplace_op1(&InPlaceOp(|buffer: BufferMut<'_>| result.set(call(buffer))))
        })?;
        result.into_inner().map_err(Error::wrap)
    }
}

/// Returns `tensor` as a contiguous tensor on [`select_call_device`], copying it only if necessary.
pub fn to_accessible_tensor(tensor: &Tensor) -> Result<Tensor> {
    tensor.contiguous()?.to_device(select_call_device(tensor.device()))
}

/// Converts `output`, the result of the latest blocking collective, to a tensor on the device of `input`, with
/// `backward` as its gradient function.
pub fn attach_backward(
    input: &Tensor,
    output: OwnedStorage,
    comm: &Communicator,
    backward: impl Fn(&Communicator, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !input.track_op() {
        return output.into_tensor(input.device());
    }
    let comm = label_backward_calls(comm, comm.count_collectives());
    attach_gradient_function(input, output, Box::new(move |gradient| backward(&comm, gradient)))
}

/// Labels calls with the number of collectives up to their forward call, so that ranks whose graphs differ do
/// not combine the gradients of different tensors.
pub fn label_backward_calls(comm: &Communicator, collective_count: u64) -> Communicator {
    comm.with_label(&format!("backward of collective {collective_count}"))
}

/// Adds a node from `input` to `output` to the autograd graph.
pub fn attach_gradient_function(
    input: &Tensor,
    output: OwnedStorage,
    backward: Box<BackwardFn>,
) -> Result<Tensor> {
    let node = AutogradNode { output: Mutex::new(Some(output.into_parts()?)), backward };
    input.to_device(select_call_device(input.device()))?.apply_op1(node)?.to_device(input.device())
}

type BackwardFn = dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync;

/// A custom op, which is the only way to add a node to candle's graph. Its `output` is precomputed.
struct AutogradNode {
    output: Mutex<Option<(Storage, Shape)>>,
    backward: Box<BackwardFn>,
}

impl AutogradNode {
    fn take_output(&self) -> Option<(Storage, Shape)> {
        self.output.lock().ok()?.take()
    }
}

impl CustomOp1 for AutogradNode {
    fn name(&self) -> &'static str {
        "ringleader"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        if let Some((Storage::Cpu(storage), shape)) = self.take_output() {
            Ok((storage, shape))
        } else {
            Err(make_unsupported_device_error())
        }
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        if let Some((Storage::Cuda(storage), shape)) = self.take_output() {
            Ok((storage, shape))
        } else {
            Err(make_unsupported_device_error())
        }
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        (self.backward)(gradient).map(Some)
    }
}

struct InPlaceOp<F>(F);

impl<F: Fn(BufferMut<'_>)> InplaceOp1 for InPlaceOp<F> {
    fn name(&self) -> &'static str {
        "ringleader"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        storage.as_buffer_mut(get_element_range(layout)?).map(&self.0)
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        storage.as_buffer_mut(get_element_range(layout)?).map(&self.0)?;
        storage.record_write()
    }

    fn metal_fwd(&self, _: &mut MetalStorage, _: &Layout) -> Result<()> {
        Err(make_unsupported_device_error())
    }
}
