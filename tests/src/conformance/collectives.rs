//! Checks each collective for one dtype and element count.

use std::ops::Range;

use ringleader::{Buffer, BufferMut, Call, Communicator, DType, Op, Result};

use super::reference::is_within_nccl_tolerance;
use super::{BufferMemory, compute_reduction, generate_elements};

/// The parameters of one conformance check.
#[derive(Clone, Copy)]
pub struct CollectiveCase<'a> {
    pub comm: &'a Communicator,
    /// The memory in which the call's buffers are allocated.
    pub memory: &'a dyn BufferMemory,
    pub dtype: DType,
    /// The number of elements in one rank's block.
    pub count: usize,
    /// Determines the input data, the root rank and the uneven counts.
    pub seed: u64,
}

fn get_block_range(counts: &[usize], rank: usize) -> Range<usize> {
    let start = counts[..rank].iter().sum();
    start..start + counts[rank]
}

fn with_counts<'a>(call: Call<'a>, counts: Option<&'a [usize]>) -> Call<'a> {
    match counts {
        Some(counts) => call.counts(counts),
        None => call,
    }
}

/// Returns the byte range of each block.
fn iter_byte_ranges(counts: &[usize], dtype: DType) -> impl Iterator<Item = Range<usize>> {
    let ranges = (0..counts.len()).map(|rank| get_block_range(counts, rank));
    ranges.map(move |range| range.start * dtype.size()..range.end * dtype.size())
}

fn split_input<'a>(input: Buffer<'a>, counts: &[usize]) -> Vec<Buffer<'a>> {
    iter_byte_ranges(counts, input.dtype()).map(|range| input.slice_range(range)).collect()
}

fn split_output<'a>(output: &BufferMut<'a>, counts: &[usize]) -> Vec<BufferMut<'a>> {
    iter_byte_ranges(counts, output.dtype()).map(|range| output.slice_range(range)).collect()
}

impl CollectiveCase<'_> {
    /// Whether this rank passes a list of blocks. Its neighbors then pass one buffer.
    fn uses_lists(&self) -> bool {
        (self.seed as usize / 3 + self.comm.rank()).is_multiple_of(3)
    }

    fn get_root(&self) -> usize {
        self.seed as usize % self.comm.size()
    }

    fn generate_input(&self, op: Op, rank: usize, indices: Range<usize>) -> Vec<u8> {
        generate_elements(self.dtype, op, self.seed, rank, indices)
    }

    /// Returns the element count that `source_rank` sends to `destination_rank` in an uneven call. A third of
    /// the counts are 0, and the root sends nothing to any rank.
    fn get_uneven_count(&self, source_rank: usize, destination_rank: usize) -> usize {
        let sends_nothing = source_rank == self.get_root() && self.comm.size() > 1;
        if sends_nothing {
            0
        } else {
            self.count * ((source_rank + 2 * destination_rank + self.seed as usize) % 3)
        }
    }

    /// Returns an even and an uneven layout as `(counts, is_uneven)`. Calls take only uneven counts.
    fn make_layouts(&self) -> [(Vec<usize>, bool); 2] {
        let world_size = self.comm.size();
        [
            (vec![self.count; world_size], false),
            ((0..world_size).map(|rank| self.get_uneven_count(world_size, rank)).collect(), true),
        ]
    }

    /// Runs `call` and compares its output with `expected`. `initial_output` defaults to 0x55 bytes.
    fn check_output(
        &self,
        name: &str,
        input: &[u8],
        initial_output: Option<&[u8]>,
        expected: &[u8],
        call: impl FnMut(Buffer<'_>, BufferMut<'_>) -> Result<()>,
    ) -> Result<()> {
        self.check_reduction((name, None), input, initial_output, expected, call)
    }

    fn check_reduction(
        &self,
        (name, op): (&str, Option<Op>),
        input: &[u8],
        initial_output: Option<&[u8]>,
        expected: &[u8],
        mut call: impl FnMut(Buffer<'_>, BufferMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut output = initial_output.map_or_else(|| vec![0x55; expected.len()], Vec::from);
        self.memory.with_buffers(self.dtype, input, &mut output, &mut call)?;
        let is_mismatch = |(actual, expected): (&[u8], &[u8])| {
            let get_nccl_op = || op.filter(|_| self.memory.uses_nccl());
            let is_close =
                |op| is_within_nccl_tolerance(self.dtype, op, self.comm.size(), [actual, expected]);
            actual != expected && !get_nccl_op().is_some_and(is_close)
        };
        let mut pairs = output.chunks(self.dtype.size()).zip(expected.chunks(self.dtype.size()));
        if output != expected
            && let Some(index) = pairs.position(is_mismatch)
        {
            panic!(
                "{name} {op:?} of {} x {}, seed {}: element {index} differs from the reference in {:?}",
                self.count, self.dtype, self.seed, self.comm
            );
        }
        Ok(())
    }

    /// Checks an in-place all-reduce of `count` elements.
    pub fn check_all_reduce(&self, op: Op) -> Result<()> {
        let local_input = self.generate_input(op, self.comm.rank(), 0..self.count);
        let expected = compute_reduction(self.dtype, op, self.seed, 0..self.comm.size(), 0..self.count);
        self.check_reduction(("all_reduce", Some(op)), &[], Some(&local_input), &expected, |_, buffer| {
            self.comm.all_reduce(buffer, op)
        })
    }

    /// Checks a broadcast of `count` elements.
    pub fn check_broadcast(&self) -> Result<()> {
        let [local_input, root_data] =
            [self.comm.rank(), self.get_root()].map(|rank| self.generate_input(Op::Sum, rank, 0..self.count));
        self.check_output("broadcast", &[], Some(&local_input), &root_data, |_, buffer| {
            self.comm.broadcast(buffer, self.get_root())
        })
    }

    /// Checks an all-gather of `count` elements per rank.
    pub fn check_all_gather(&self) -> Result<()> {
        self.check_all_gather_blocks(&vec![self.count; self.comm.size()], None).map(drop)
    }

    /// Checks a reduce-scatter with `count` output elements per rank.
    pub fn check_reduce_scatter(&self, op: Op) -> Result<()> {
        self.check_reduce_scatter_blocks(op, &vec![self.count; self.comm.size()], None)
    }

    /// Checks an all-gather with block sizes `counts`. Returns this rank's block and the gathered buffer.
    fn check_all_gather_blocks(
        &self,
        counts: &[usize],
        explicit_counts: Option<&[usize]>,
    ) -> Result<(Vec<u8>, Vec<u8>)> {
        let generate_block = |rank: usize| self.generate_input(Op::Sum, rank, 0..counts[rank]);
        let (local_input, gathered) = (
            generate_block(self.comm.rank()),
            (0..counts.len()).map(generate_block).collect::<Vec<_>>().concat(),
        );
        self.check_output("all_gather", &local_input, None, &gathered, |input, output| {
            let mut outputs = split_output(&output, counts);
            let call = if self.uses_lists() {
                Call::all_gather_list(input, &mut outputs)
            } else {
                Call::all_gather(input, output)
            };
            self.comm.run(with_counts(call, explicit_counts))
        })?;
        Ok((local_input, gathered))
    }

    fn check_reduce_scatter_blocks(
        &self,
        op: Op,
        counts: &[usize],
        explicit_counts: Option<&[usize]>,
    ) -> Result<()> {
        let local_input = self.generate_input(op, self.comm.rank(), 0..counts.iter().sum());
        let expected = compute_reduction(
            self.dtype,
            op,
            self.seed,
            0..counts.len(),
            get_block_range(counts, self.comm.rank()),
        );
        self.check_reduction(("reduce_scatter", Some(op)), &local_input, None, &expected, |input, output| {
            let inputs = split_input(input, counts);
            let call = if self.uses_lists() {
                Call::reduce_scatter_list(&inputs, output, op)
            } else {
                Call::reduce_scatter(input, output, op)
            };
            self.comm.run(with_counts(call, explicit_counts))
        })
    }

    /// Checks all-reduce, reduce and reduce-scatter with `op`.
    pub fn check_reductions(&self, op: Op) -> Result<()> {
        let (comm, root) = (self.comm, self.get_root());
        self.check_all_reduce(op)?;
        let total_count = self.count * comm.size();
        let (local_input, reduction) = (
            self.generate_input(op, comm.rank(), 0..total_count),
            compute_reduction(self.dtype, op, self.seed, 0..comm.size(), 0..total_count),
        );
        self.check_reduction(
            ("all_reduce_into", Some(op)),
            &local_input,
            None,
            &reduction,
            |input, output| comm.all_reduce_into(input, output, op),
        )?;
        let expected = if comm.rank() == root { &reduction } else { &local_input };
        self.check_reduction(
            ("reduce", (comm.rank() == root).then_some(op)),
            &[],
            Some(&local_input),
            expected,
            |_, buffer| comm.reduce(buffer, op, root),
        )?;
        self.make_layouts().iter().try_for_each(|(counts, is_uneven)| {
            self.check_reduce_scatter_blocks(op, counts, is_uneven.then_some(counts))
        })
    }

    /// Checks the collectives that do not reduce: broadcast, all-gather, gather, scatter and all-to-all.
    pub fn check_data_movement(&self) -> Result<()> {
        let (comm, root, rank) = (self.comm, self.get_root(), self.comm.rank());
        Self { count: self.count * comm.size(), ..*self }.check_broadcast()?;
        for (counts, is_uneven) in self.make_layouts() {
            let explicit_counts = is_uneven.then_some(&counts[..]);
            let (local_input, gathered) = self.check_all_gather_blocks(&counts, explicit_counts)?;
            let (root_data, root_counts) =
                if rank == root { (&gathered[..], &counts[..]) } else { Default::default() };
            self.check_output("gather", &local_input, None, root_data, |input, output| {
                let mut outputs = split_output(&output, root_counts);
                let call = if self.uses_lists() {
                    Call::gather_list(input, &mut outputs, root)
                } else {
                    Call::gather(input, output, root)
                };
                comm.run(with_counts(call, explicit_counts))
            })?;
            self.check_output("scatter", root_data, None, &local_input, |input, output| {
                let inputs = split_input(input, root_counts);
                let call = if self.uses_lists() {
                    Call::scatter_list(&inputs, output, root)
                } else {
                    Call::scatter(input, output, root)
                };
                comm.run(with_counts(call, explicit_counts))
            })?;

            let get_count = |source_rank, destination_rank| {
                if is_uneven { self.get_uneven_count(source_rank, destination_rank) } else { self.count }
            };
            let get_send_counts = |source_rank| {
                (0..comm.size())
                    .map(|destination_rank| get_count(source_rank, destination_rank))
                    .collect::<Vec<_>>()
            };
            let (send_counts, receive_counts) = (
                get_send_counts(rank),
                (0..comm.size()).map(|source_rank| get_count(source_rank, rank)).collect::<Vec<_>>(),
            );
            let expected: Vec<_> = (0..comm.size())
                .flat_map(|source_rank| {
                    self.generate_input(
                        Op::Sum,
                        source_rank,
                        get_block_range(&get_send_counts(source_rank), rank),
                    )
                })
                .collect();
            self.check_output(
                "all_to_all",
                &self.generate_input(Op::Sum, rank, 0..send_counts.iter().sum()),
                None,
                &expected,
                |input, output| {
                    let (inputs, mut outputs) =
                        (split_input(input, &send_counts), split_output(&output, &receive_counts));
                    let call = if self.uses_lists() {
                        Call::all_to_all_list(&inputs, &mut outputs)
                    } else {
                        Call::all_to_all(input, output)
                    };
                    comm.run(if is_uneven {
                        call.counts(&send_counts).receive_counts(&receive_counts)
                    } else {
                        call
                    })
                },
            )?;
        }
        comm.barrier()
    }
}
