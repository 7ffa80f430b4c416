//! Maps a collective on Python tensors to one call of the library.

use ringleader::{Call, Communicator, Compression, Error, Op, Operation};

use crate::contiguous_buffer::{Access, ContiguousBuffer};
use crate::errors;
use crate::tensor::{Device, ElementKind, ElementType, Tensor};

/// An input or output argument: a tensor, a list of tensors, or `None` (no tensors).
#[derive(Default)]
pub struct Operand {
    pub tensors: Vec<Tensor>,
    pub is_list: bool,
}

impl Operand {
    fn get_counts(&self) -> Vec<usize> {
        self.tensors.iter().map(|tensor| tensor.element_count).collect()
    }
}

/// The arguments of a collective. `counts` and `receive_counts` are in tensor elements, not lanes.
pub struct Collective {
    pub operation: Operation,
    /// Empty for an in-place operation, which uses only `output`.
    pub input: Operand,
    pub output: Operand,
    pub op: Op,
    pub compression: Option<Compression>,
    pub root: usize,
    pub counts: Option<Vec<usize>>,
    pub receive_counts: Option<Vec<usize>>,
    pub label: Option<String>,
    /// Whether tensors that have the same element count on all ranks must also have the same shape.
    pub compares_shapes: bool,
}

enum CollectiveError {
    /// Validation failed before the collective was issued.
    InvalidArgument(String),
    Failed(Error),
}

impl From<String> for CollectiveError {
    fn from(reason: String) -> Self {
        Self::InvalidArgument(reason)
    }
}

impl From<Error> for CollectiveError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Collective {
    pub fn new(operation: Operation) -> Self {
        let (input, output) = Default::default();
        Self {
            operation,
            input,
            output,
            op: Op::Sum,
            compression: None,
            root: 0,
            counts: None,
            receive_counts: None,
            label: None,
            compares_shapes: false,
        }
    }

    pub fn get_device(&self) -> Device {
        self.iter_tensors().next().map_or(Device::Host, |tensor| tensor.device)
    }

    pub fn run_collective(&self, comm: &Communicator) -> ringleader::Result<()> {
        let labeled_comm = self.format_label().map(|label| comm.with_label(&label));
        self.dispatch_operation(labeled_comm.as_ref().unwrap_or(comm)).map_err(|error| match error {
            CollectiveError::InvalidArgument(reason) => comm.refuse(self.operation, reason),
            CollectiveError::Failed(error) => error,
        })
    }

    fn dispatch_operation(&self, comm: &Communicator) -> Result<(), CollectiveError> {
        self.check_tensors()?;
        match self.operation {
            Operation::Barrier => Ok(comm.barrier()?),
            // A list with `compression` is not fused: it is copied to one buffer.
            Operation::AllReduce if self.is_fused() => self.run_fused_all_reduce(comm),
            _ if self.is_in_place() => self.run_in_place(comm),
            _ => self.run_with_separate_output(comm),
        }
    }

    /// Returns the user's label, followed by the properties of the tensors that all ranks must agree on and that
    /// the library does not see: shapes, and the types that it transfers as bytes.
    fn format_label(&self) -> Option<String> {
        let common_operand = if self.is_in_place() || self.is_scatter() { &self.output } else { &self.input };
        let mut label = self.label.clone();
        let compares_shapes = self.compares_shapes && self.has_equal_blocks();
        let tensor_count = if self.is_in_place() { usize::MAX } else { 1 };
        for (index, tensor) in common_operand.tensors.iter().take(tensor_count).enumerate() {
            let shape = if compares_shapes { tensor.get_effective_shape() } else { Vec::new() };
            if !shape.is_empty() || matches!(tensor.element.kind, ElementKind::Opaque(_)) {
                label.get_or_insert_default().push_str(&format!("\0{index}{shape:?}{}", tensor.element));
            }
        }
        label
    }

    /// Whether every rank knows that all ranks' blocks have the same element count.
    fn has_equal_blocks(&self) -> bool {
        let (counts, receive_counts) = self.resolve_counts();
        counts.is_none() && receive_counts.is_none()
    }

    /// Returns `counts` and `receive_counts`. Unless they are given, a list supplies those that it determines.
    fn resolve_counts(&self) -> (Option<Vec<usize>>, Option<Vec<usize>>) {
        let get_list_counts = |operand: &Operand| operand.is_list.then(|| operand.get_counts());
        let get_uneven_counts = |operand| {
            get_list_counts(operand)
                .filter(|counts| counts.array_windows().any(|[first, second]| first != second))
        };
        let (list_counts, list_receive_counts) = match self.operation {
            Operation::AllGather => (get_uneven_counts(&self.output), None),
            Operation::ReduceScatter => (get_uneven_counts(&self.input), None),
            // The blocks of other ranks may be uneven even if this rank's are not.
            Operation::AllToAll => (get_list_counts(&self.input), get_list_counts(&self.output)),
            _ => (None, None),
        };
        (self.counts.clone().or(list_counts), self.receive_counts.clone().or(list_receive_counts))
    }

    fn is_in_place(&self) -> bool {
        matches!(self.operation, Operation::AllReduce | Operation::Reduce | Operation::Broadcast)
            && self.input.tensors.is_empty()
            && !self.input.is_list
    }

    fn is_scatter(&self) -> bool {
        matches!(self.operation, Operation::Scatter | Operation::ReduceScatter)
    }

    fn iter_tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.input.tensors.iter().chain(&self.output.tensors)
    }

    fn check_tensors(&self) -> Result<(), String> {
        let mut tensors = self.iter_tensors().peekable();
        let Some(&first) = tensors.peek() else { return Ok(()) };
        tensors.try_for_each(|tensor| {
            let element = tensor.element;
            if !element.supports_lanewise_reduction(self.op) && self.is_reduction() {
                Err(format!("{} is not defined for {element}", self.op))
            } else if element != first.element && !self.is_fused() {
                Err(format!(
                    "all tensors must have one dtype, got different types {} and {element}",
                    first.element
                ))
            } else if tensor.device != first.device {
                Err("all tensors must be on one device, got different devices".into())
            } else {
                Ok(())
            }
        })
    }

    fn is_fused(&self) -> bool {
        self.operation == Operation::AllReduce && self.output.is_list && self.compression.is_none()
    }

    fn is_reduction(&self) -> bool {
        matches!(self.operation, Operation::AllReduce | Operation::Reduce | Operation::ReduceScatter)
    }

    fn get_element_and_device(&self) -> Result<(ElementType, Device), String> {
        self.iter_tensors()
            .next()
            .map(Tensor::get_element_and_device)
            .ok_or_else(|| "expected at least 1 tensor, got 0".into())
    }

    fn run_fused_all_reduce(&self, comm: &Communicator) -> Result<(), CollectiveError> {
        let access =
            if Tensor::has_overlap(&self.output.tensors) { Access::UpdateCopy } else { Access::Update };
        let buffers = self
            .output
            .tensors
            .iter()
            .map(|tensor| ContiguousBuffer::new(vec![tensor], tensor.get_element_and_device(), access));
        let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        comm.all_reduce_many(buffers.iter_mut().map(ContiguousBuffer::as_output), self.op)?;
        buffers.iter().for_each(ContiguousBuffer::write_back);
        Ok(())
    }

    fn run_in_place(&self, comm: &Communicator) -> Result<(), CollectiveError> {
        let is_input_only = match self.operation {
            Operation::Broadcast => comm.rank() == self.root,
            Operation::Reduce => comm.rank() != self.root,
            _ => false,
        };
        // `Call` requires a writable buffer, even on a rank that receives no result.
        let is_read_only = self.iter_tensors().any(|tensor| tensor.check_writable().is_err());
        let access = if is_input_only && is_read_only { Access::Preserve } else { Access::Update };
        let mut buffer =
            ContiguousBuffer::new(self.iter_tensors().collect(), self.get_element_and_device()?, access)?;
        comm.run(match self.operation {
            Operation::Broadcast => Call::broadcast(buffer.as_output(), self.root),
            Operation::Reduce => Call::reduce(buffer.as_output(), self.op, self.root),
            _ => self.apply_compression(Call::all_reduce(buffer.as_output(), self.op)),
        })?;
        buffer.write_back();
        Ok(())
    }

    fn apply_compression<'a>(&self, call: Call<'a>) -> Call<'a> {
        self.compression.into_iter().fold(call, Call::compress)
    }

    fn run_with_separate_output(&self, comm: &Communicator) -> Result<(), CollectiveError> {
        self.check_operands(comm)?;
        let (element_and_device, (counts, receive_counts)) =
            (self.get_element_and_device()?, self.resolve_counts());
        let make_buffer =
            |tensor, access| ContiguousBuffer::new(Vec::from_iter(tensor), element_and_device, access);
        // A gather ignores `output` on non-root ranks, and must not modify it.
        let is_output_ignored = self.operation == Operation::Gather && comm.rank() != self.root;
        let outputs = if is_output_ignored { &[] } else { &self.output.tensors[..] };
        // A rank forwards blocks from its output, so two outputs in the same memory would corrupt other ranks' too.
        let has_overlap = outputs.len() > 1 && Tensor::has_overlap(outputs);
        let mut input_buffers = Vec::new();
        for (index, input) in self.input.tensors.iter().enumerate() {
            let is_overwritten = outputs.iter().enumerate().any(|(output_index, output)| {
                input.may_overlap(output) && !self.is_local_block_in_place(index, output_index, comm.rank())
            });
            input_buffers.push(make_buffer(
                Some(input),
                if is_overwritten { Access::Snapshot } else { Access::Read },
            )?);
        }
        let mut output_buffers = Vec::new();
        for output in outputs {
            let needs_copy = has_overlap && output.get_contiguous_address().is_some();
            output_buffers.push(make_buffer(
                Some(output),
                if needs_copy { Access::UpdateCopy } else { Access::Write },
            )?);
        }
        let (no_input, mut no_output) = (make_buffer(None, Access::Read)?, make_buffer(None, Access::Write)?);
        let inputs: Vec<_> = input_buffers.iter().map(ContiguousBuffer::as_input).collect();
        let mut outputs: Vec<_> = output_buffers.iter_mut().map(ContiguousBuffer::as_output).collect();

        let lane_count = element_and_device.0.get_lane_count();
        let [counts, receive_counts] = [counts, receive_counts].map(|counts| {
            counts.map(|counts| {
                counts.into_iter().map(|count| count.saturating_mul(lane_count)).collect::<Vec<_>>()
            })
        });
        let input = inputs.first().copied().unwrap_or(no_input.as_input());
        let call = if self.output.is_list {
            match self.operation {
                Operation::AllGather => Call::all_gather_list(input, &mut outputs),
                Operation::Gather => Call::gather_list(input, &mut outputs, self.root),
                _ => Call::all_to_all_list(&inputs, &mut outputs),
            }
        } else {
            let output = outputs.pop().unwrap_or(no_output.as_output());
            match (self.operation, self.input.is_list) {
                (Operation::AllReduce, _) => {
                    self.apply_compression(Call::all_reduce_into(input, output, self.op))
                }
                (Operation::AllGather, _) => Call::all_gather(input, output),
                (Operation::Gather, _) => Call::gather(input, output, self.root),
                (Operation::Scatter, false) => Call::scatter(input, output, self.root),
                (Operation::Scatter, true) => Call::scatter_list(&inputs, output, self.root),
                (Operation::ReduceScatter, false) => Call::reduce_scatter(input, output, self.op),
                (Operation::ReduceScatter, true) => Call::reduce_scatter_list(&inputs, output, self.op),
                _ => Call::all_to_all(input, output),
            }
        };
        let call = counts.as_deref().into_iter().fold(call, Call::counts);
        comm.run(receive_counts.as_deref().into_iter().fold(call, Call::receive_counts))?;
        output_buffers.iter().for_each(ContiguousBuffer::write_back);
        Ok(())
    }

    /// Checks which operands are lists, and their lengths. The library checks the element counts.
    fn check_operands(&self, comm: &Communicator) -> Result<(), String> {
        let (world_size, input_count, output_count) =
            (comm.size(), self.input.tensors.len(), self.output.tensors.len());
        let full_operand = if self.is_scatter() { &self.input } else { &self.output };
        let has_root = matches!(self.operation, Operation::Gather | Operation::Scatter);
        let block_count = if has_root && comm.rank() != self.root { 0 } else { world_size };
        match self.operation {
            Operation::AllReduce if self.input.is_list => {
                Err("`data` must be one array if `output` is given, got a list".into())
            }
            Operation::AllReduce => {
                let [input, output] =
                    [&self.input, &self.output].map(|operand| operand.tensors[0].get_effective_shape());
                (input == output || input.is_empty() || output.is_empty()).ok_or_else(|| {
                    format!("`output` must have the shape of `data`, {input:?}, got {output:?}")
                })
            }
            Operation::AllToAll if self.input.is_list || self.output.is_list => {
                let has_lists = self.input.is_list && self.output.is_list;
                (has_lists && [input_count, output_count] == [world_size; 2]).ok_or_else(|| {
                    format!(
                        "`input` and `output` must be two arrays or two lists of {world_size} tensors, got \
                         {input_count} and {output_count} tensors"
                    )
                })
            }
            _ if full_operand.is_list && full_operand.tensors.len() != block_count => Err(format!(
                "expected a list of {block_count} blocks on rank {} of {world_size}, got blocks of {} elements",
                comm.rank(),
                errors::truncate_text(&format!("{:?}", full_operand.get_counts()))
            )),
            _ => Ok(()),
        }
    }

    /// Whether input `input_index` and output `output_index` overlap only as the library allows: one operand is
    /// exactly the block of `rank` in the other.
    fn is_local_block_in_place(&self, input_index: usize, output_index: usize, rank: usize) -> bool {
        let (input, output) = (&self.input.tensors[input_index], &self.output.tensors[output_index]);
        let (local_tensor, full_tensor, list_index) = match self.is_scatter() {
            true => (output, input, self.input.is_list.then_some(input_index)),
            false => (input, output, self.output.is_list.then_some(output_index)),
        };
        let offset = match (self.operation, list_index, &self.counts) {
            (Operation::AllToAll, ..) => return false,
            (_, Some(index), _) if index != rank => return false,
            (Operation::AllReduce, ..) | (_, Some(_), _) => 0,
            (_, None, Some(counts)) => {
                counts.iter().take(rank).fold(0, |sum, &count| count.saturating_add(sum))
            }
            (_, None, None) => local_tensor.element_count.saturating_mul(rank),
        };
        let offset_bytes = offset.saturating_mul(local_tensor.element.get_byte_count());
        let block_address =
            full_tensor.get_contiguous_address().map(|address| address.wrapping_add(offset_bytes));
        block_address.is_some() && block_address == local_tensor.get_contiguous_address()
    }
}
