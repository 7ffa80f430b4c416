//! The description of one call (buffers and arguments), and its validation.

use std::time::Duration;

use ringleader_shared::call::{Algorithm, Compression, DType, Op, Operation, Signature};
use ringleader_shared::ids::compute_fingerprint;

use crate::buffer::{Buffer, BufferMut};
use crate::error::{Error, Result};
use crate::memory::{Source, Target};
use crate::schedule::Blocks;
use crate::stream::Stream;

/// The reserved tag of envelope messages, which carry the tag, count and dtype of an NCCL send.
pub const ENVELOPE_TAG: u64 = u64::MAX;

/// What complex elements contribute to [`Signature::layout`]. The value is arbitrary.
const COMPLEX_DIGEST: u64 = 0x9e37_79b9_7f4a_7c15;

/// The description of a call that has not been executed yet.
///
/// The methods of `Communicator` cover the common calls. Build a `Call` for
/// uneven blocks, for a per-call algorithm or timeout, or for a batch:
///
/// ```
/// # use ringleader::{Call, Op};
/// # ringleader::threads(2, |comm| {
/// let counts = [3, 1];
/// let mut output = vec![0.0f32; counts[comm.rank()]];
/// comm.run(Call::reduce_scatter(&[1.0f32; 4], &mut output, Op::Sum).counts(&counts))?;
/// assert!(output.iter().all(|&sum| sum == 2.0));
/// # Ok(()) }).unwrap();
/// ```
///
/// A *block* is the part of a buffer that belongs to one rank. Blocks are stored in rank order, and
/// have equal lengths unless [`counts`](Self::counts) is set. The `_list` forms take a separate buffer for each
/// block. That changes only this rank's memory layout, so another rank may pass one buffer to the same call.
#[derive(Debug)]
#[must_use = "a call does nothing until it is passed to `run` or `batch`"]
pub struct Call<'a> {
    #[doc(hidden)]
    pub operation: Operation,
    #[doc(hidden)]
    pub input: Buffer<'a>,
    #[doc(hidden)]
    pub output: BufferMut<'a>,
    #[doc(hidden)]
    pub op: Option<Op>,
    /// The root rank of a collective, or the peer rank of a send or a receive.
    #[doc(hidden)]
    pub peer: Option<usize>,
    #[doc(hidden)]
    pub tag: u64,
    #[doc(hidden)]
    pub counts: Option<&'a [usize]>,
    #[doc(hidden)]
    pub receive_counts: Option<&'a [usize]>,
    #[doc(hidden)]
    pub algorithm: Option<Algorithm>,
    #[doc(hidden)]
    pub compression: Option<Compression>,
    #[doc(hidden)]
    pub timeout: Option<Duration>,
    /// The digests of the shape and of the label, or 0.
    #[doc(hidden)]
    pub shape_digest: u64,
    #[doc(hidden)]
    pub label_digest: u64,
    /// A digest of the library's other parameters that must match on all ranks, or 0.
    #[doc(hidden)]
    pub layout: u64,
    /// The tensors of a fused all-reduce. If non-empty, `output` is a scratch buffer of their total size.
    #[doc(hidden)]
    pub fused_tensors: &'a [BufferMut<'a>],
    /// A buffer for each rank's block. If non-empty, `input` is one of them, and stands for their type and stream.
    #[doc(hidden)]
    pub input_blocks: &'a [Buffer<'a>],
    /// The same for `output`.
    #[doc(hidden)]
    pub output_blocks: &'a [BufferMut<'a>],
}

impl<'a> Call<'a> {
    #[inline]
    fn new(operation: Operation, input: Buffer<'a>, output: BufferMut<'a>) -> Self {
        let (op, peer, counts, receive_counts, algorithm, timeout) = (None, None, None, None, None, None);
        Self {
            operation,
            input,
            output,
            op,
            peer,
            tag: 0,
            counts,
            receive_counts,
            algorithm,
            compression: None,
            timeout,
            shape_digest: 0,
            label_digest: 0,
            layout: 0,
            fused_tensors: &[],
            input_blocks: &[],
            output_blocks: &[],
        }
    }

    #[inline]
    fn new_in_place(operation: Operation, buffer: BufferMut<'a>) -> Self {
        Self::new(operation, buffer.as_input(), buffer)
    }

    /// Returns a call whose output is empty.
    #[inline]
    fn from_input(operation: Operation, input: Buffer<'a>) -> Self {
        let output = BufferMut::from_view(Target::EMPTY, input.dtype());
        Self::new(operation, input, output.with_complex(input.get_element_type().is_complex))
    }

    /// Returns a call whose input is empty.
    #[inline]
    fn from_output(operation: Operation, output: BufferMut<'a>) -> Self {
        let input = Buffer::from_view(Source::EMPTY, output.dtype());
        Self::new(operation, input.with_complex(output.get_element_type().is_complex), output)
    }

    fn with_input_blocks(self, input_blocks: &'a [Buffer<'a>]) -> Self {
        let input = input_blocks.iter().max_by_key(|block| block.len()).map_or(self.input, |block| *block);
        Self { input, input_blocks, ..self }
    }

    fn with_output_blocks(self, output_blocks: &'a [BufferMut<'a>]) -> Self {
        let output =
            output_blocks.iter().max_by_key(|block| block.len()).map_or(self.output, BufferMut::from_alias);
        Self { output, output_blocks, ..self }
    }

    #[doc(hidden)]
    pub fn from_operation(operation: Operation) -> Self {
        Self::new_in_place(operation, BufferMut::from_view(Target::EMPTY, DType::U8))
    }

    /// Reduces `buffer` across all ranks with `op`, in place on every rank.
    #[inline]
    pub fn all_reduce(buffer: impl Into<BufferMut<'a>>, op: Op) -> Self {
        Self { op: Some(op), ..Self::new_in_place(Operation::AllReduce, buffer.into()) }
    }

    /// Reduces `input` across all ranks with `op`, and writes the result to every rank's `output`.
    pub fn all_reduce_into(input: impl Into<Buffer<'a>>, output: impl Into<BufferMut<'a>>, op: Op) -> Self {
        Self { op: Some(op), ..Self::new(Operation::AllReduce, input.into(), output.into()) }
    }

    /// Reduces `buffer` across all ranks with `op`, in place on `root`. Other ranks' buffers are unchanged.
    pub fn reduce(buffer: impl Into<BufferMut<'a>>, op: Op, root: usize) -> Self {
        Self { op: Some(op), peer: Some(root), ..Self::new_in_place(Operation::Reduce, buffer.into()) }
    }

    /// Copies the `buffer` of `root` to every other rank's `buffer`.
    pub fn broadcast(buffer: impl Into<BufferMut<'a>>, root: usize) -> Self {
        Self { peer: Some(root), ..Self::new_in_place(Operation::Broadcast, buffer.into()) }
    }

    /// Copies rank `r`'s `input` to block `r` of every rank's `output`.
    pub fn all_gather(input: impl Into<Buffer<'a>>, output: impl Into<BufferMut<'a>>) -> Self {
        Self::new(Operation::AllGather, input.into(), output.into())
    }

    /// Copies rank `r`'s `input` to block `r` of the `output` of `root`. Other ranks' `output` may be empty.
    pub fn gather(input: impl Into<Buffer<'a>>, output: impl Into<BufferMut<'a>>, root: usize) -> Self {
        Self { peer: Some(root), ..Self::new(Operation::Gather, input.into(), output.into()) }
    }

    /// Copies block `r` of the `input` of `root` to rank `r`'s `output`. Other ranks' `input` may be empty.
    pub fn scatter(input: impl Into<Buffer<'a>>, output: impl Into<BufferMut<'a>>, root: usize) -> Self {
        Self { peer: Some(root), ..Self::new(Operation::Scatter, input.into(), output.into()) }
    }

    /// Reduces block `r` of all ranks' `input` with `op`, and writes the result to rank `r`'s `output`.
    pub fn reduce_scatter(input: impl Into<Buffer<'a>>, output: impl Into<BufferMut<'a>>, op: Op) -> Self {
        Self { op: Some(op), ..Self::new(Operation::ReduceScatter, input.into(), output.into()) }
    }

    /// Copies block `r` of rank `s`'s `input` to block `s` of rank `r`'s `output`.
    pub fn all_to_all(input: impl Into<Buffer<'a>>, output: impl Into<BufferMut<'a>>) -> Self {
        Self::new(Operation::AllToAll, input.into(), output.into())
    }

    /// [`all_gather`](Self::all_gather) into a buffer for each rank.
    pub fn all_gather_list(input: impl Into<Buffer<'a>>, outputs: &'a mut [BufferMut<'_>]) -> Self {
        Self::from_input(Operation::AllGather, input.into()).with_output_blocks(outputs)
    }

    /// [`gather`](Self::gather) into a buffer for each rank. Other ranks' `outputs` may be empty.
    pub fn gather_list(input: impl Into<Buffer<'a>>, outputs: &'a mut [BufferMut<'_>], root: usize) -> Self {
        Self {
            peer: Some(root),
            ..Self::from_input(Operation::Gather, input.into()).with_output_blocks(outputs)
        }
    }

    /// [`scatter`](Self::scatter) from a buffer for each rank. Other ranks' `inputs` may be empty.
    pub fn scatter_list(inputs: &'a [Buffer<'_>], output: impl Into<BufferMut<'a>>, root: usize) -> Self {
        Self {
            peer: Some(root),
            ..Self::from_output(Operation::Scatter, output.into()).with_input_blocks(inputs)
        }
    }

    /// [`reduce_scatter`](Self::reduce_scatter) from a buffer for each rank.
    pub fn reduce_scatter_list(inputs: &'a [Buffer<'_>], output: impl Into<BufferMut<'a>>, op: Op) -> Self {
        Self {
            op: Some(op),
            ..Self::from_output(Operation::ReduceScatter, output.into()).with_input_blocks(inputs)
        }
    }

    /// [`all_to_all`](Self::all_to_all) from and into a buffer for each rank.
    pub fn all_to_all_list(inputs: &'a [Buffer<'_>], outputs: &'a mut [BufferMut<'_>]) -> Self {
        Self::from_operation(Operation::AllToAll).with_input_blocks(inputs).with_output_blocks(outputs)
    }

    /// Blocks until all ranks have entered the barrier.
    pub fn barrier() -> Self {
        Self::from_operation(Operation::Barrier)
    }

    /// Sends `data` to rank `destination`, where it matches a receive with the same `tag`.
    pub fn send(data: impl Into<Buffer<'a>>, destination: usize, tag: u64) -> Self {
        Self { peer: Some(destination), tag, ..Self::from_input(Operation::Send, data.into()) }
    }

    /// Receives the oldest message with `tag` from rank `source`, or from any rank if `source` is `None`.
    /// The message may be shorter than `buffer`.
    pub fn receive(buffer: impl Into<BufferMut<'a>>, source: impl Into<Option<usize>>, tag: u64) -> Self {
        Self { peer: source.into(), tag, ..Self::from_output(Operation::Receive, buffer.into()) }
    }

    /// Sets the element count of each rank's block. `counts` must be identical on all ranks, except for an
    /// all-to-all, where `counts[r]` is the number of elements that this rank sends to rank `r`.
    pub fn counts(self, counts: &'a [usize]) -> Self {
        Self { counts: Some(counts), ..self }
    }

    /// Sets the number of elements received from each rank in an all-to-all with [`counts`](Self::counts).
    pub fn receive_counts(self, counts: &'a [usize]) -> Self {
        Self { receive_counts: Some(counts), ..self }
    }

    /// Overrides algorithm selection, except in `reproducible` mode. All ranks must pass the same value.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// Enables lossy compression of an `f32` sum or mean between hosts. All ranks still get bit-identical
    /// results, and NaN and infinities are preserved. Only `all_reduce` on host buffers supports it.
    ///
    /// The error of a sum is at most 1/124 of the sum of the ranks' magnitudes, apart from underflow.
    /// For `Bf16` that is the element's own magnitude, and for `Int8` the largest finite one within 255
    /// elements. Small calls, single-host calls and calls with an explicit algorithm are not compressed.
    pub fn compress(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// Overrides the communicator's timeout.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets a `shape`, such as a tensor's, that must match on all ranks. Only its digest is transmitted.
    pub fn shape(self, shape: &[usize]) -> Self {
        Self { shape_digest: compute_digest(DigestDomain::Shape, shape), ..self }
    }

    /// Sets a `label` that must match on all ranks, in place of the communicator's. It distinguishes collectives
    /// with identical signatures, such as those that several tasks start in no fixed order. Only its digest is
    /// transmitted.
    pub fn label(self, label: &str) -> Self {
        Self { label_digest: compute_digest(DigestDomain::Label, label.as_bytes()), ..self }
    }

    #[doc(hidden)]
    pub fn with_layout(self, layout: u64) -> Self {
        Self { layout, ..self }
    }

    #[inline]
    #[doc(hidden)]
    pub fn is_collective(&self) -> bool {
        !matches!(self.operation, Operation::Send | Operation::Receive)
    }

    /// Returns the byte count recorded in the rank's metrics: the larger of the input and output sizes.
    #[inline]
    #[doc(hidden)]
    pub fn get_byte_count(&self) -> usize {
        self.get_input_bytes().max(self.get_output_bytes())
    }

    #[inline]
    fn get_input_bytes(&self) -> usize {
        match self.input_blocks {
            [] => self.input.len(),
            blocks => blocks.iter().map(Buffer::len).fold(0, usize::saturating_add),
        }
    }

    #[inline]
    #[doc(hidden)]
    pub fn get_output_bytes(&self) -> usize {
        match self.output_blocks {
            [] => self.output.len(),
            blocks => blocks.iter().map(BufferMut::len).fold(0, usize::saturating_add),
        }
    }

    /// Returns the element counts of the input and the output.
    #[inline(always)]
    fn get_element_counts(&self) -> (usize, usize) {
        let shift = self.output.dtype().size().trailing_zeros();
        (self.get_input_bytes() >> shift, self.get_output_bytes() >> shift)
    }

    #[inline]
    #[doc(hidden)]
    pub fn has_block_list(&self) -> bool {
        !self.input_blocks.is_empty() || !self.output_blocks.is_empty()
    }

    /// Sets each `bool` of the output to 0 or 1.
    #[inline]
    #[doc(hidden)]
    pub fn normalize_bools(&mut self) {
        match self.output_blocks {
            [] => self.output.normalize_bools(),
            blocks => blocks.iter().for_each(|block| BufferMut::from_alias(block).normalize_bools()),
        }
    }

    /// Returns the CUDA stream if either buffer is on a GPU.
    #[inline]
    #[doc(hidden)]
    pub fn get_stream(&self) -> Option<Stream> {
        self.input.get_stream().or(self.output.as_input().get_stream())
    }

    /// Returns the address of the first non-empty GPU buffer, if there is one.
    #[inline]
    #[doc(hidden)]
    pub fn get_device_address(&self) -> Option<u64> {
        [self.input, self.output.as_input()]
            .iter()
            .find(|buffer| buffer.get_stream().is_some() && buffer.len() > 0)
            .map(|buffer| buffer.get_region().0)
    }

    /// Returns the per-rank block layouts of the input and the output on `rank`.
    /// An undivided buffer is one block, owned by the root if there is one and otherwise by `rank`.
    /// A buffer that `rank` does not use has only empty blocks.
    #[doc(hidden)]
    pub fn compute_blocks(&self, rank: usize, world_size: usize) -> (Blocks<'a>, Blocks<'a>) {
        let (input_bytes, output_bytes, is_root) =
            (self.input.len(), self.output.len(), self.peer == Some(rank));
        let make_single_block =
            |total| Blocks::SingleOwner { owner: self.peer.unwrap_or(rank), total_bytes: total };
        let make_blocks = |counts: Option<&[usize]>, total| match counts {
            Some(counts) => Blocks::from_counts(counts, self.output.dtype().size()),
            None => Blocks::Uniform { block_bytes: total / world_size, total_bytes: total },
        };
        let make_input_blocks = || match self.input_blocks {
            [] => make_blocks(self.counts, input_bytes),
            blocks => Blocks::InputList(blocks),
        };
        let make_output_blocks = |counts| match self.output_blocks {
            [] => make_blocks(counts, output_bytes),
            blocks => Blocks::OutputList(blocks),
        };
        match self.operation {
            Operation::Reduce if !is_root => (make_single_block(input_bytes), make_single_block(0)),
            Operation::Broadcast if is_root => (make_single_block(input_bytes), make_single_block(0)),
            Operation::Broadcast => (make_single_block(0), make_single_block(output_bytes)),
            Operation::Gather if !is_root => (make_single_block(input_bytes), make_single_block(0)),
            Operation::Scatter if !is_root => (make_single_block(0), make_single_block(output_bytes)),
            Operation::AllGather | Operation::Gather => {
                (make_single_block(input_bytes), make_output_blocks(self.counts))
            }
            Operation::ReduceScatter | Operation::Scatter => {
                (make_input_blocks(), make_single_block(output_bytes))
            }
            Operation::AllToAll => (make_input_blocks(), make_output_blocks(self.receive_counts)),
            _ => (make_single_block(input_bytes), make_single_block(output_bytes)),
        }
    }

    /// Returns the size in bytes of the largest block in `sent`, `received` or `counts`.
    #[inline]
    #[doc(hidden)]
    pub fn get_max_block_bytes(&self, sent: &Blocks, received: &Blocks) -> usize {
        let max_count_bytes = self
            .counts
            .into_iter()
            .flatten()
            .max()
            .map_or(0, |count| count.saturating_mul(self.output.dtype().size()));
        max_count_bytes.max(sent.get_max_block_bytes()).max(received.get_max_block_bytes())
    }

    /// Returns the signature that must match on all ranks. It is also defined for invalid arguments.
    #[inline(always)]
    #[doc(hidden)]
    pub fn make_signature(&self, number: u64, world_size: usize, algorithm: Algorithm) -> Signature {
        let (input, output) = self.get_element_counts();
        let (count, layout) = match (self.operation, self.counts) {
            // Each pair of ranks verifies its send count against its receive count during the exchange.
            (Operation::AllToAll, Some(_)) => (0, compute_digest::<usize>(DigestDomain::Counts, &[])),
            (_, Some(counts)) => (sum_counts(counts), compute_digest(DigestDomain::Counts, counts)),
            (Operation::AllToAll, None) => (input / world_size, 0),
            (Operation::AllGather | Operation::Gather | Operation::Send, None) => (input, 0),
            (_, None) => (output, 0),
        };
        let is_complex =
            self.input.get_element_type().is_complex || self.output.get_element_type().is_complex;
        Signature {
            number,
            operation: self.operation,
            count: count as u64,
            dtype: self.output.dtype(),
            op: self.op,
            root: self.peer.map(|root| root as u32),
            algorithm,
            compression: self.compression,
            layout: layout
                ^ self.layout
                ^ self.shape_digest
                ^ self.label_digest
                ^ if is_complex { COMPLEX_DIGEST } else { 0 },
            on_gpu: false,
        }
    }

    /// Validates the arguments for `rank` in a group of `world_size` ranks.
    #[inline(always)]
    #[doc(hidden)]
    pub fn check_arguments(&self, rank: usize, world_size: usize) -> Result<()> {
        let dtype = self.output.dtype();
        let result = match (self.peer, self.op) {
            (Some(peer), _) if peer >= world_size => {
                let role = if self.is_collective() { "root" } else { "peer" };
                Err(format!("{role} {peer} is out of range for a group of {world_size} ranks"))
            }
            (_, Some(op)) if !dtype.supports(op) => Err(format!("{op} is not defined for {dtype}")),
            _ if self.input.dtype() != dtype => Err(format!(
                "`input` and `output` must have the same dtype, got {} and {dtype}",
                self.input.dtype()
            )),
            _ if self.compression.is_some() && !self.is_compressible() => Err(format!(
                "only an all_reduce of f32 in host memory, by sum or mean, can be compressed, got dtype {dtype}, op {:?} and stream {:?}",
                self.op,
                self.get_stream()
            )),
            _ if self.tag == ENVELOPE_TAG => {
                Err(format!("tag {ENVELOPE_TAG} is reserved; expected a smaller value"))
            }
            _ if [self.input, self.output.as_input()]
                .iter()
                .any(|buffer| buffer.len() > 0 && buffer.get_stream() != self.get_stream()) =>
            {
                Err(format!(
                    "`input` and `output` must both be in host memory or on the same stream, got streams {:?} and {:?}",
                    self.input.get_stream(),
                    self.output.as_input().get_stream()
                ))
            }
            _ if self.has_block_list() => self.check_block_lists(rank, world_size),
            _ => self.check_lengths(rank, world_size),
        };
        result.map_err(|reason| Error::Argument(format!("{}: {reason}", self.operation)))
    }

    fn check_block_lists(&self, rank: usize, world_size: usize) -> Result<(), String> {
        let output_counts =
            if self.operation == Operation::AllToAll { self.receive_counts } else { self.counts };
        self.check_block_list("inputs", self.input_blocks.iter().copied(), self.counts, world_size)?;
        self.check_block_list(
            "outputs",
            self.output_blocks.iter().map(BufferMut::as_input),
            output_counts,
            world_size,
        )?;
        self.check_lengths(rank, world_size)
    }

    /// Checks that `blocks` is empty, or has the blocks that one buffer with `counts` would have.
    fn check_block_list(
        &self,
        name: &str,
        blocks: impl ExactSizeIterator<Item = Buffer<'a>>,
        counts: Option<&[usize]>,
        world_size: usize,
    ) -> Result<(), String> {
        if ![0, world_size].contains(&blocks.len()) {
            return Err(format!(
                "`{name}` must have one buffer per rank, got {} for {world_size} ranks",
                blocks.len()
            ));
        }
        let (element_type, stream, mut first_count) =
            (self.output.get_element_type(), self.get_stream(), None);
        blocks.enumerate().try_for_each(|(index, block)| {
            let first_count = *first_count.get_or_insert(block.count());
            let count = counts.and_then(|counts| counts.get(index).copied()).unwrap_or(first_count);
            if (block.count(), block.get_element_type()) != (count, element_type) {
                let actual = block.get_element_type().format_count(block.count() as u64);
                let expected = element_type.format_count(count as u64);
                Err(format!(
                    "`{name}[{index}]` has {actual}, expected {expected}; uneven blocks need `counts`"
                ))
            } else if count > 0 && block.get_stream() != stream {
                Err(format!("`{name}[{index}]` has stream {:?}, expected {stream:?}", block.get_stream()))
            } else {
                Ok(())
            }
        })
    }

    fn is_compressible(&self) -> bool {
        let properties = (self.operation, self.output.dtype(), self.op, self.get_stream());
        matches!(properties, (Operation::AllReduce, DType::F32, Some(Op::Sum | Op::Mean), None))
    }

    #[inline(always)]
    fn check_lengths(&self, rank: usize, world_size: usize) -> Result<(), String> {
        use Operation::{AllGather, AllReduce, AllToAll, Gather, ReduceScatter, Scatter};
        let (input_count, output_count) = self.get_element_counts();
        let (input, output) = (("input", input_count), ("output", output_count));
        if let Some(counts) =
            self.counts.into_iter().chain(self.receive_counts).find(|counts| counts.len() != world_size)
        {
            return Err(format!(
                "expected one count per rank, got {} counts for {world_size} ranks",
                counts.len()
            ));
        }
        // `local_block` is this rank's block, and `full_buffer` holds the blocks of all ranks.
        let check_blocks = |local_block: (&str, usize), full_buffer| {
            check_count(local_block, self.counts.map_or(local_block.1, |counts| counts[rank]))?;
            let is_used = self.peer.is_none_or(|root| root == rank);
            if is_used {
                check_count(
                    full_buffer,
                    self.counts.map_or(local_block.1.saturating_mul(world_size), sum_counts),
                )
            } else {
                Ok(())
            }
        };
        match (self.operation, self.counts, self.receive_counts) {
            (AllReduce, None, None) => check_count(output, input.1),
            (AllGather | Gather, _, None) => check_blocks(input, output),
            (ReduceScatter | Scatter, _, None) => check_blocks(output, input),
            (AllToAll, None, None) if input.1 % world_size != 0 => Err(format!(
                "`input` has {} elements, expected a multiple of the group size {world_size}; pass `counts` for uneven blocks",
                input.1
            )),
            (AllToAll, None, None) => check_count(output, input.1),
            (AllToAll, Some(sent), Some(received)) => check_count(input, sum_counts(sent))
                .and(check_count(output, sum_counts(received)))
                .and(check_count(("local receive block", received[rank]), sent[rank])),
            (AllToAll, ..) => Err("`counts` and `receive_counts` must both be set or both be unset".into()),
            (_, None, None) => Ok(()),
            _ => Err(format!(
                "the operation does not support `counts` {:?} with `receive_counts` {:?}",
                self.counts, self.receive_counts
            )),
        }
    }
}

#[inline(always)]
fn check_count((name, count): (&str, usize), expected: usize) -> Result<(), String> {
    if count == expected {
        Ok(())
    } else {
        Err(format!("the {name} has {count} elements, expected {expected}"))
    }
}

/// Sums `counts`, saturating at `usize::MAX` so that an overflow matches no buffer length.
pub fn sum_counts(counts: &[usize]) -> usize {
    counts.iter().fold(0, |total, &count| total.saturating_add(count))
}

/// What a digest describes. [`Signature::layout`] is the XOR of one digest from each domain, and equal values in
/// two domains do not cancel.
#[derive(Clone, Copy)]
pub enum DigestDomain {
    Counts,
    Shape,
    Label,
    Layout,
}

pub fn compute_digest<T: bytemuck::NoUninit>(domain: DigestDomain, values: &[T]) -> u64 {
    compute_fingerprint(&[&[domain as u8], bytemuck::cast_slice(values)]) as u64
}
