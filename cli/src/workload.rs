//! A collective on generated input whose expected result is known, used by `bench` and `worker`.
//!
//! Element `i` of rank `r`'s input in round `k` is `pattern(i + 31 r + k)`. The pattern is periodic, so both
//! the input and the expected result are slices of precomputed tables.

use std::ops::Range;

use clap::ValueEnum;
use ringleader::{BufferMut, Call, Communicator, Compression, DType, F8E4M3, F8E5M2, Op, Result, bf16, f16};

use crate::device_buffers::DeviceBuffers;
use crate::timing::TimedWorkload;

/// The pattern's period in elements. It is prime, so that a block written at an incorrect offset is detected.
const PATTERN_PERIOD: usize = 251;
const RANK_SHIFT: usize = 31;

/// Elements copied or compared per chunk: a multiple of the pattern period and of the cache line size.
const CHUNK_ELEMENTS: usize = 16 * PATTERN_PERIOD;

/// The size of each tensor in `all_reduce_many`.
const TENSOR_BYTES: usize = 4 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, strum::Display)]
#[value(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Operation {
    AllReduce,
    /// A fused all-reduce of 4 KiB tensors.
    AllReduceMany,
    /// An asynchronous all-reduce, followed immediately by a wait.
    AllReduceAsync,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    /// Sends to the next rank in rank order, and receives from the previous rank.
    SendReceive,
    Barrier,
}

impl Operation {
    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// In-place operations ignore `output`.
    #[inline]
    fn run_collective(self, comm: &Communicator, input: BufferMut<'_>, output: BufferMut<'_>) -> Result<()> {
        match self {
            Self::AllReduce | Self::AllReduceMany | Self::AllReduceAsync => comm.all_reduce(input, Op::Sum),
            Self::Reduce => comm.reduce(input, Op::Sum, 0),
            Self::Broadcast => comm.broadcast(input, 0),
            Self::AllGather => comm.all_gather(input.as_buffer(), output),
            Self::Gather => comm.gather(input.as_buffer(), output, 0),
            Self::Scatter => comm.scatter(input.as_buffer(), output, 0),
            Self::ReduceScatter => comm.reduce_scatter(input.as_buffer(), output, Op::Sum),
            Self::AllToAll => comm.all_to_all(input.as_buffer(), output),
            Self::SendReceive => {
                let [next, previous] =
                    [1, comm.size() - 1].map(|offset| (comm.rank() + offset) % comm.size());
                comm.send_receive(input.as_buffer(), next, output, previous, 0).map(drop)
            }
            Self::Barrier => comm.barrier(),
        }
    }

    /// Returns whether the larger of the input and output buffers consists of one block per rank.
    fn has_per_rank_blocks(self) -> bool {
        matches!(self, Self::AllGather | Self::Gather | Self::Scatter | Self::ReduceScatter | Self::AllToAll)
    }

    /// Returns the ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it.
    pub fn get_bus_bandwidth_factor(self, world_size: usize) -> f64 {
        let remote_fraction = (world_size - 1) as f64 / world_size as f64;
        match self {
            Self::AllReduce | Self::AllReduceMany | Self::AllReduceAsync => 2.0 * remote_fraction,
            _ if self.has_per_rank_blocks() => remote_fraction,
            _ => 1.0,
        }
    }
}

/// The allocation unit, which gives buffers the 64-byte alignment that tensor libraries use.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

#[derive(Default)]
struct AlignedBuffer(Vec<CacheLine>, usize);

impl AlignedBuffer {
    fn new(byte_count: usize) -> Result<Self> {
        let cache_lines = bytemuck::try_zeroed_vec(byte_count.div_ceil(64));
        cache_lines.map(|cache_lines| Self(cache_lines, byte_count)).map_err(|()| {
            ringleader::Error::System(format!("cannot allocate {byte_count} bytes: out of memory"))
        })
    }

    fn as_bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.0)[..self.1]
    }
}

pub struct Workload {
    operation: Operation,
    dtype: DType,
    rank: usize,
    world_size: usize,
    /// The element count of one rank's block, or of the entire buffer if it has no per-rank blocks.
    block_elements: usize,
    input: AlignedBuffer,
    output: AlignedBuffer,
    /// The pattern and its sum over all ranks, each `PATTERN_PERIOD + CHUNK_ELEMENTS` elements long.
    pattern: Vec<u8>,
    sums: Vec<u8>,
    round: usize,
    /// `Some` if the collective runs on device memory.
    device_buffers: Option<DeviceBuffers>,
    compression: Option<Compression>,
}

impl Workload {
    /// `byte_count` is the size of the larger buffer, rounded up to a multiple of the element and block sizes.
    pub fn new(operation: Operation, dtype: DType, byte_count: usize, comm: &Communicator) -> Result<Self> {
        let (rank, world_size) = (comm.rank(), comm.size());
        let block_count = if operation.has_per_rank_blocks() { world_size } else { 1 };
        let block_elements =
            if operation == Operation::Barrier { 0 } else { byte_count.div_ceil(dtype.size() * block_count) };
        let (input_blocks, output_blocks) = match operation {
            Operation::AllGather | Operation::Gather => (1, world_size),
            Operation::Scatter | Operation::ReduceScatter => (world_size, 1),
            Operation::AllToAll | Operation::SendReceive => (block_count, block_count),
            _ => (1, 0),
        };
        // Floats narrower than 32 bits use values below 5, so that intra-host sums are exact even in bf16.
        let get_pattern_value = |index: usize| {
            (index % PATTERN_PERIOD % if dtype.is_float() && dtype.size() < 4 { 5 } else { PATTERN_PERIOD })
                as u64
        };
        let get_expected_sum =
            |index: usize| (0..world_size).map(|rank| get_pattern_value(index + RANK_SHIFT * rank)).sum();
        let build_table = |get_value: &dyn Fn(usize) -> u64| {
            (0..PATTERN_PERIOD)
                .flat_map(|index| encode_element(dtype, get_value(index)))
                .collect::<Vec<_>>()
                .repeat(1 + CHUNK_ELEMENTS / PATTERN_PERIOD)
        };
        let allocate_blocks = |block_count: usize| {
            AlignedBuffer::new(block_count.saturating_mul(block_elements * dtype.size()))
        };
        Ok(Self {
            operation,
            dtype,
            rank,
            world_size,
            block_elements,
            input: allocate_blocks(input_blocks)?,
            output: allocate_blocks(output_blocks)?,
            pattern: build_table(&get_pattern_value),
            sums: build_table(&get_expected_sum),
            round: 0,
            device_buffers: None,
            compression: None,
        })
    }

    /// Runs the collective on this rank's GPU. Each call then blocks until its stream has completed it.
    pub fn with_device_buffers(self, comm: &Communicator) -> Result<Self> {
        Ok(Self { device_buffers: Some(DeviceBuffers::new(comm, [self.input.1, self.output.1])?), ..self })
    }

    /// Applies only to an f32 all-reduce in host memory. Results are then verified within an error bound.
    pub fn with_compression(self, compression: Option<Compression>) -> Self {
        Self { compression, ..self }
    }

    /// Returns the size in bytes of the larger of the input and output buffers.
    pub fn get_byte_count(&self) -> usize {
        self.input.1.max(self.output.1)
    }

    /// Overwrites the entire input with this rank's pattern for `round`.
    pub fn fill_input(&mut self, round: usize) -> Result<()> {
        self.round = round;
        let element_bytes = self.dtype.size();
        let table = &self.pattern[(RANK_SHIFT * self.rank + round) % PATTERN_PERIOD * element_bytes..];
        self.input
            .as_bytes_mut()
            .chunks_mut(CHUNK_ELEMENTS * element_bytes)
            .for_each(|chunk| chunk.copy_from_slice(&table[..chunk.len()]));
        self.device_buffers
            .as_mut()
            .map_or(Ok(()), |device_buffers| device_buffers.upload_input(self.input.as_bytes_mut()))
    }

    pub fn run_collective(&mut self, comm: &Communicator) -> Result<()> {
        let (operation, dtype, lengths) = (self.operation, self.dtype, [self.input.1, self.output.1]);
        if let Some(compression) = self.compression {
            return comm.run(
                Call::all_reduce(BufferMut::from_bytes(self.input.as_bytes_mut(), dtype)?, Op::Sum)
                    .compress(compression),
            );
        }
        match (&self.device_buffers, operation) {
            (None, Operation::AllReduceMany) => {
                let tensors = self
                    .input
                    .as_bytes_mut()
                    .chunks_mut(TENSOR_BYTES)
                    .map(|bytes| BufferMut::from_bytes(bytes, dtype));
                comm.all_reduce_many(tensors.collect::<Result<Vec<_>>>()?, Op::Sum)
            }
            (None, Operation::AllReduceAsync) => {
                let mut input = std::mem::take(&mut self.input);
                let handle = comm.spawn(move |comm| {
                    comm.all_reduce(BufferMut::from_bytes(input.as_bytes_mut(), dtype)?, Op::Sum)
                        .map(|()| input)
                });
                handle.wait().map(|input| self.input = input)
            }
            (None, _) => operation.run_collective(
                comm,
                BufferMut::from_bytes(self.input.as_bytes_mut(), dtype)?,
                BufferMut::from_bytes(self.output.as_bytes_mut(), dtype)?,
            ),
            (Some(device_buffers), _) => {
                // SAFETY: the byte ranges passed to one call are disjoint, and the stream is synchronized below.
                let get_buffer = |index, bytes| unsafe { device_buffers.get_buffer(index, bytes, dtype) };
                let tensors = (0..lengths[0])
                    .step_by(TENSOR_BYTES)
                    .map(|offset| get_buffer(0, offset..lengths[0].min(offset + TENSOR_BYTES)));
                let result = match operation {
                    Operation::AllReduceMany => comm.all_reduce_many(tensors, Op::Sum),
                    _ => operation.run_collective(
                        comm,
                        get_buffer(0, 0..lengths[0]),
                        get_buffer(1, 0..lengths[1]),
                    ),
                };
                result.and(device_buffers.synchronize_stream())
            }
        }
    }

    /// Returns the number of elements in the last result that differ from their expected values.
    pub fn count_mismatches(&mut self) -> Result<u64> {
        self.device_buffers.iter().try_for_each(|device_buffers| {
            device_buffers.download_buffers([self.input.as_bytes_mut(), self.output.as_bytes_mut()])
        })?;
        let (block_offset, previous_rank) =
            (self.rank * self.block_elements, (self.rank + self.world_size - 1) % self.world_size);
        // For each result block: the source rank (`None` for the sum over all ranks) and the source offset.
        let blocks: Vec<(Option<usize>, usize)> = match self.operation {
            Operation::Reduce if self.rank != 0 => vec![(Some(self.rank), 0)],
            Operation::Gather if self.rank != 0 => vec![],
            Operation::Broadcast => vec![(Some(0), 0)],
            Operation::AllGather | Operation::Gather => {
                (0..self.world_size).map(|rank| (Some(rank), 0)).collect()
            }
            Operation::Scatter => vec![(Some(0), block_offset)],
            Operation::ReduceScatter => vec![(None, block_offset)],
            Operation::AllToAll => (0..self.world_size).map(|rank| (Some(rank), block_offset)).collect(),
            Operation::SendReceive => vec![(Some(previous_rank), 0)],
            _ => vec![(None, 0)],
        };
        let block_elements = self.block_elements;
        let count_in_block = |(block, (source_rank, source_offset))| {
            self.count_block_mismatches(
                block * block_elements..(block + 1) * block_elements,
                source_rank,
                source_offset,
            )
        };
        Ok((0usize..).zip(blocks).map(count_in_block).sum())
    }

    fn count_block_mismatches(
        &mut self,
        elements: Range<usize>,
        source_rank: Option<usize>,
        source_offset: usize,
    ) -> u64 {
        let element_bytes = self.dtype.size();
        let table = if source_rank.is_some() { &self.pattern } else { &self.sums };
        let expected = &table[(source_offset + RANK_SHIFT * source_rank.unwrap_or(0) + self.round)
            % PATTERN_PERIOD
            * element_bytes..];
        let result = if self.output.1 == 0 { self.input.as_bytes_mut() } else { self.output.as_bytes_mut() };
        let chunks = result[elements.start * element_bytes..elements.end * element_bytes]
            .chunks(CHUNK_ELEMENTS * element_bytes);
        let (read_f32, error_bound) =
            (bytemuck::pod_read_unaligned::<f32>, (self.world_size * PATTERN_PERIOD) as f32 / 124.0);
        let is_close = |actual_bytes: &[u8], expected_bytes: &[u8]| {
            self.compression.is_some()
                && (read_f32(actual_bytes) - read_f32(expected_bytes)).abs() <= error_bound
        };
        let count_chunk_mismatches = |chunk: &[u8]| {
            chunk
                .chunks(element_bytes)
                .zip(expected.chunks(element_bytes))
                .filter(|(actual_bytes, expected_bytes)| {
                    actual_bytes != expected_bytes && !is_close(actual_bytes, expected_bytes)
                })
                .count() as u64
        };
        chunks.filter(|chunk| **chunk != expected[..chunk.len()]).map(count_chunk_mismatches).sum()
    }
}

impl TimedWorkload for Workload {
    fn fill_input(&mut self, round: usize) -> anyhow::Result<()> {
        Ok(self.fill_input(round)?)
    }

    fn run_collective(&mut self, comm: &Communicator) -> anyhow::Result<()> {
        Ok(self.run_collective(comm)?)
    }

    fn count_mismatches(&mut self) -> anyhow::Result<u64> {
        Ok(self.count_mismatches()?)
    }
}

fn encode_element(dtype: DType, value: u64) -> Vec<u8> {
    match dtype {
        DType::F64 => (value as f64).to_ne_bytes().into(),
        DType::F32 => (value as f32).to_ne_bytes().into(),
        DType::F16 => f16::from_f32(value as f32).to_ne_bytes().into(),
        DType::Bf16 => bf16::from_f32(value as f32).to_ne_bytes().into(),
        DType::F8E4M3 => vec![F8E4M3::from_f32(value as f32).to_bits()],
        DType::F8E5M2 => vec![F8E5M2::from_f32(value as f32).to_bits()],
        DType::Bool => vec![u8::from(value != 0)],
        _ => value.to_le_bytes()[..dtype.size()].into(),
    }
}
