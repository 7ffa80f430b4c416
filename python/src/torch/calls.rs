//! Converts the arguments of each method of PyTorch's `Backend` to collectives or messages.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use ringleader::{Op, Operation};

use super::dispatch::{Dispatcher, OptionalOutcome};
use super::group::Group;
use super::messages::Message;
use super::operands::{
    Operands, check_length, compute_split_counts, get_single_item, make_scaled_tensor, make_single_operand,
    scale_tensor,
};
use super::options::{Reduction, is_asynchronous, read_reduction, read_root};
use super::outcome::Outcome;
use crate::arguments::Object;
use crate::calls::Calls;
use crate::collective::Collective;

type Tensors<'py> = Vec<Object<'py>>;

/// The calls of one process group. The parameters are those of PyTorch's `Backend`.
#[pyclass(frozen, module = "ringleader._native")]
pub struct TorchCalls {
    dispatcher: Dispatcher,
    /// `all_reduce_sparse(tensor, comm)`, which needs PyTorch's sparse operations.
    reduce_sparse: Py<PyAny>,
    rank: usize,
    world_size: usize,
}

#[pymethods]
impl TorchCalls {
    #[new]
    fn new(py: Python<'_>, comm: Py<Calls>, reduce_sparse: Py<PyAny>) -> Self {
        let group = Group::new(comm);
        let comm = group.get_communicator(py, None);
        Self { dispatcher: Dispatcher::new(group), reduce_sparse, rank: comm.rank(), world_size: comm.size() }
    }

    fn run_all_reduce(&self, tensors: Tensors<'_>, options: &Object<'_>) -> OptionalOutcome {
        if let [tensor] = &tensors[..]
            && tensor.getattr(intern!(tensor.py(), "is_sparse"))?.is_truthy()?
        {
            return self.all_reduce_sparse(tensor, options);
        }
        self.run_collective(Operation::AllReduce, options, |operands, call| {
            let (tensor, reduction) = (get_single_item("tensors", &tensors)?, read_reduction(options)?);
            scale_tensor(tensor, reduction.factor.as_ref())?;
            (call.output, call.op) = (make_single_operand(operands.borrow_output(tensor)?), reduction.op);
            Ok(())
        })
    }

    fn run_all_reduce_coalesced(&self, tensors: Tensors<'_>, options: &Object<'_>) -> OptionalOutcome {
        self.run_collective(Operation::AllReduce, options, |operands, call| {
            let reduction = read_reduction(options)?;
            tensors.iter().try_for_each(|tensor| scale_tensor(tensor, reduction.factor.as_ref()))?;
            (call.output, call.op) = (operands.borrow_outputs(&tensors)?, reduction.op);
            Ok(())
        })
    }

    fn run_reduce(&self, tensors: Tensors<'_>, options: &Object<'_>) -> OptionalOutcome {
        self.run_collective(Operation::Reduce, options, |operands, call| {
            let (tensor, Reduction { op, factor }) =
                (get_single_item("tensors", &tensors)?, read_reduction(options)?);
            (call.op, call.root) = (op, read_root(options)?);
            call.output = make_single_operand(if call.root == self.rank {
                scale_tensor(tensor, factor.as_ref())?;
                operands.borrow_output(tensor)?
            } else {
                operands.results.push(tensor.clone().unbind());
                operands.borrow_input(&make_scaled_tensor(tensor, factor.as_ref())?)?
            });
            Ok(())
        })
    }

    fn run_broadcast(&self, tensors: Tensors<'_>, options: &Object<'_>) -> OptionalOutcome {
        self.run_collective(Operation::Broadcast, options, |operands, call| {
            let tensor = get_single_item("tensors", &tensors)?;
            call.root = read_root(options)?;
            call.output = make_single_operand(if call.root == self.rank {
                operands.results.push(tensor.clone().unbind());
                operands.borrow_input(tensor)?
            } else {
                operands.borrow_output(tensor)?
            });
            Ok(())
        })
    }

    fn run_all_gather(
        &self,
        outputs: Vec<Tensors<'_>>,
        inputs: Tensors<'_>,
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.run_collective(Operation::AllGather, options, |operands, call| {
            call.input = make_single_operand(operands.borrow_input(get_single_item("inputs", &inputs)?)?);
            call.output = operands.borrow_outputs(get_single_item("outputs", &outputs)?)?;
            Ok(())
        })
    }

    /// `outputs` has a list for each rank, with a tensor for each input.
    fn run_all_gather_coalesced(
        &self,
        outputs: Vec<Tensors<'_>>,
        inputs: Tensors<'_>,
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.dispatcher.run_collectives(Operation::AllGather, options, |operands| {
            check_length("outputs", outputs.len(), self.world_size)?;
            let mut calls = make_collectives(Operation::AllGather, &inputs, |call, input| {
                (call.input, call.output.is_list) =
                    (make_single_operand(operands.borrow_input(input)?), true);
                Ok(())
            })?;
            for rank_outputs in &outputs {
                check_length("outputs[rank]", rank_outputs.len(), inputs.len())?;
                for (call, output) in calls.iter_mut().zip(rank_outputs) {
                    call.output.tensors.push(operands.borrow_output(output)?);
                }
            }
            Ok(calls)
        })
    }

    fn run_all_gather_pairs(
        &self,
        outputs: Tensors<'_>,
        inputs: Tensors<'_>,
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.run_on_pairs(Operation::AllGather, &outputs, &inputs, options)
    }

    fn run_gather(
        &self,
        outputs: Vec<Tensors<'_>>,
        inputs: Tensors<'_>,
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.run_collective(Operation::Gather, options, |operands, call| {
            call.input = make_single_operand(operands.borrow_input(get_single_item("inputs", &inputs)?)?);
            (call.output, call.root) =
                (operands.borrow_outputs(get_root_list("outputs", &outputs)?)?, read_root(options)?);
            Ok(())
        })
    }

    fn run_gather_single(
        &self,
        output: &Object<'_>,
        input: &Object<'_>,
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.run_collective(Operation::Gather, options, |operands, call| {
            (call.input, call.root) =
                (make_single_operand(operands.borrow_input(input)?), read_root(options)?);
            call.output = make_single_operand(operands.borrow_output(output)?);
            Ok(())
        })
    }

    fn run_scatter(
        &self,
        outputs: Tensors<'_>,
        inputs: Vec<Tensors<'_>>,
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.run_collective(Operation::Scatter, options, |operands, call| {
            call.output = make_single_operand(operands.borrow_output(get_single_item("outputs", &outputs)?)?);
            (call.input, call.root) =
                (operands.borrow_inputs(get_root_list("inputs", &inputs)?)?, read_root(options)?);
            Ok(())
        })
    }

    fn run_reduce_scatter(
        &self,
        outputs: Tensors<'_>,
        inputs: Vec<Tensors<'_>>,
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.run_collective(Operation::ReduceScatter, options, |operands, call| {
            let (blocks, Reduction { op, factor }) =
                (get_single_item("inputs", &inputs)?, read_reduction(options)?);
            let blocks = blocks.iter().map(|block| make_scaled_tensor(block, factor.as_ref()));
            (call.input, call.op) = (operands.borrow_inputs(&blocks.collect::<PyResult<Vec<_>>>()?)?, op);
            call.output = make_single_operand(operands.borrow_output(get_single_item("outputs", &outputs)?)?);
            Ok(())
        })
    }

    fn run_reduce_scatter_pairs(
        &self,
        outputs: Tensors<'_>,
        inputs: Tensors<'_>,
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.run_on_pairs(Operation::ReduceScatter, &outputs, &inputs, options)
    }

    fn run_all_to_all(
        &self,
        outputs: Tensors<'_>,
        inputs: Tensors<'_>,
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.run_collective(Operation::AllToAll, options, |operands, call| {
            (call.input, call.output) =
                (operands.borrow_inputs(&inputs)?, operands.borrow_outputs(&outputs)?);
            Ok(())
        })
    }

    fn run_all_to_all_single(
        &self,
        output: &Object<'_>,
        input: &Object<'_>,
        output_split_sizes: Vec<i64>,
        input_split_sizes: Vec<i64>,
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.run_collective(Operation::AllToAll, options, |operands, call| {
            let (input, output) = (operands.borrow_input(input)?, operands.borrow_output(output)?);
            let counts =
                compute_split_counts("input_split_sizes", &input.shape, &input_split_sizes, self.world_size)?;
            let receive_counts = compute_split_counts(
                "output_split_sizes",
                &output.shape,
                &output_split_sizes,
                self.world_size,
            )?;
            if !input_split_sizes.is_empty() || !output_split_sizes.is_empty() {
                (call.counts, call.receive_counts) = (Some(counts), Some(receive_counts));
            }
            (call.input, call.output) = (make_single_operand(input), make_single_operand(output));
            Ok(())
        })
    }

    fn run_barrier(&self, options: &Object<'_>) -> OptionalOutcome {
        if !is_asynchronous(options)? {
            self.dispatcher.group.synchronize_stream(options.py())?;
        }
        self.run_collective(Operation::Barrier, options, |_, _| Ok(()))
    }

    fn run_send(
        &self,
        py: Python<'_>,
        tensors: Tensors<'_>,
        destination: i64,
        tag: i32,
    ) -> PyResult<Py<Outcome>> {
        self.start_message(py, Operation::Send, &tensors, Some(destination), tag)
    }

    fn run_receive(
        &self,
        py: Python<'_>,
        tensors: Tensors<'_>,
        source: Option<i64>,
        tag: i32,
    ) -> PyResult<Py<Outcome>> {
        self.start_message(py, Operation::Receive, &tensors, source, tag)
    }

    fn start_batch(&self, py: Python<'_>) -> PyResult<()> {
        self.dispatcher.start_batch(py)
    }

    fn end_batch(&self, py: Python<'_>) -> PyResult<Py<Outcome>> {
        self.dispatcher.end_batch(py)
    }

    fn close_group(&self, py: Python<'_>) -> PyResult<()> {
        self.dispatcher.close_group(py)
    }
}

impl TorchCalls {
    fn run_collective(
        &self,
        operation: Operation,
        options: &Object<'_>,
        set_arguments: impl FnOnce(&mut Operands, &mut Collective) -> PyResult<()>,
    ) -> OptionalOutcome {
        self.dispatcher.run_collectives(operation, options, |operands| {
            let mut call = Collective::new(operation);
            set_arguments(operands, &mut call).map(|()| [call])
        })
    }

    /// Runs an all-gather or a reduce-scatter from each of `inputs` to the output with the same index.
    fn run_on_pairs(
        &self,
        operation: Operation,
        outputs: &[Object<'_>],
        inputs: &[Object<'_>],
        options: &Object<'_>,
    ) -> OptionalOutcome {
        self.dispatcher.run_collectives(operation, options, |operands| {
            check_length("inputs", inputs.len(), outputs.len())?;
            let Reduction { op, factor } = match operation {
                Operation::ReduceScatter => read_reduction(options)?,
                _ => Reduction { op: Op::Sum, factor: None },
            };
            make_collectives(operation, inputs.iter().zip(outputs), |call, (input, output)| {
                call.input =
                    make_single_operand(operands.borrow_input(&make_scaled_tensor(input, factor.as_ref())?)?);
                (call.output, call.op) = (make_single_operand(operands.borrow_output(output)?), op);
                Ok(())
            })
        })
    }

    fn all_reduce_sparse<'py>(&self, tensor: &Object<'py>, options: &Object<'py>) -> OptionalOutcome {
        self.dispatcher.run_function(Operation::AllReduce, options, |operands| {
            let Reduction { op: Op::Sum, factor: None } = read_reduction(options)? else {
                let op = options.getattr("reduceOp")?.getattr("op")?;
                return Err(PyValueError::new_err(format!("`op` must be SUM for sparse tensors, got {op}")));
            };
            operands.record_device(tensor)?;
            operands.results.push(tensor.clone().unbind());
            tensor.py().import("functools")?.call_method1("partial", (&self.reduce_sparse, tensor))
        })
    }

    fn start_message(
        &self,
        py: Python<'_>,
        operation: Operation,
        tensors: &[Object<'_>],
        peer: Option<i64>,
        tag: i32,
    ) -> PyResult<Py<Outcome>> {
        self.dispatcher
            .start_message(py, operation, |operands| Message::new(operands, operation, tensors, peer, tag))
    }
}

fn make_collectives<T>(
    operation: Operation,
    items: impl IntoIterator<Item = T>,
    mut set_arguments: impl FnMut(&mut Collective, T) -> PyResult<()>,
) -> PyResult<Vec<Collective>> {
    let make_collective = |item| {
        let mut call = Collective::new(operation);
        set_arguments(&mut call, item).map(|()| call)
    };
    items.into_iter().map(make_collective).collect()
}

/// Returns the blocks of a gather or a scatter. Only the root passes a list.
fn get_root_list<'a, 'py>(parameter: &str, lists: &'a [Tensors<'py>]) -> PyResult<&'a [Object<'py>]> {
    if lists.is_empty() { Ok(&[]) } else { get_single_item(parameter, lists).map(Vec::as_slice) }
}
