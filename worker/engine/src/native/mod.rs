//! The native backend: it chooses an algorithm for each collective, and runs it.
//!
//! A single-host group uses the shared-memory collectives in [`host`]. A group with one rank per host runs
//! a schedule over links. Any other group all-reduces within each host first; its other collectives run a
//! schedule over all ranks, with a ring that minimizes inter-host hops.

mod agreement;
mod choice;
mod compressed;
mod executor;
mod host;

use std::sync::Arc;

use ringleader_shared::call::{Compression, DType, Op, Operation};

pub use agreement::PairCounts;

use crate::topology::Topology;

use crate::wait::Waiter;
use choice::Schedule;
use executor::{Executor, Participants};
use ringleader_core::call::Call;
use ringleader_core::error::Result;
use ringleader_core::memory::{Source, Target};
use ringleader_core::reduce::{self, Reduction, Stage};
use ringleader_core::schedule::{Blocks, ScheduleContext, direct, log, ring, split_range};
use ringleader_sys::cache::StoreMode;
use ringleader_transport::shm::{Segment, ShmCollectiveBuffer};

/// Size of the buffer in which chunks of narrow floats are converted to `f32`.
const WIDENED_CHUNK_BYTES: usize = 4 << 20;

type ReductionOptions = (Reduction, Option<Compression>);

pub struct NativeBackend {
    shm_buffer: ShmCollectiveBuffer,
    executor: Executor,
    widened_buffer: Vec<u8>,
}

impl NativeBackend {
    pub fn new(segment: Arc<Segment>, topology: &Topology) -> Self {
        let shm_buffer = ShmCollectiveBuffer::new(segment.clone(), topology.host_ranks.clone());
        Self { shm_buffer, executor: Executor::new(segment, topology.ring.len()), widened_buffer: Vec::new() }
    }

    /// Runs the collective `call`, whose arguments have been validated.
    #[inline]
    pub fn run_collective(&mut self, call: &Call<'_>, waiter: &mut Waiter<'_>) -> Result<()> {
        let (input, output, dtype) =
            (call.input.as_host_view(), call.output.as_host_view(), call.output.dtype());
        let (rank, world_size) = (waiter.get_context().rank, waiter.get_context().get_size());
        if world_size == 1 {
            output.copy_from(input);
            return Ok(());
        }
        let reduction = Reduction { dtype, op: call.op.unwrap_or(Op::Max), rank_count: world_size as u32 };
        // A barrier is an all-reduce of zero bytes.
        if let Operation::AllReduce | Operation::Barrier | Operation::Commit | Operation::NewGroup =
            call.operation
        {
            return self.run_all_reduce(waiter, reduction, call.compression, input, output);
        }
        let (send_blocks, receive_blocks) = call.compute_blocks(rank, world_size);
        let uses_shared_memory =
            choice::uses_collective_buffer(&waiter.get_context().topology, waiter.get_signature().algorithm);
        let output = if uses_shared_memory {
            output.with_store(StoreMode::select_for_output(call.get_output_bytes(), world_size))
        } else {
            output
        };
        let root_blocks = Blocks::SingleOwner { owner: call.peer.unwrap_or(0), total_bytes: output.len() };
        match (call.operation, call.peer) {
            (Operation::Reduce, _) => self.run_reduce_scatter(
                waiter,
                reduction,
                &root_blocks,
                input,
                output.slice_range(root_blocks.get_range(rank)),
            ),
            (Operation::ReduceScatter, _) => {
                self.run_reduce_scatter(waiter, reduction, &send_blocks, input, output)
            }
            (Operation::Broadcast, _) => self.run_all_gather(
                waiter,
                reduction,
                &root_blocks,
                input.slice_range(root_blocks.get_range(rank)),
                output,
            ),
            (Operation::AllGather, _) => {
                self.run_all_gather(waiter, reduction, &receive_blocks, input, output)
            }
            // An uneven all-to-all is excluded, because its ranks do not know the global maximum block size.
            _ if uses_shared_memory && call.receive_counts.is_none() => {
                let max_block_bytes = call.get_max_block_bytes(&send_blocks, &receive_blocks);
                host::run_all_to_all(
                    &mut self.shm_buffer,
                    waiter,
                    max_block_bytes,
                    (input, &send_blocks),
                    (output, &receive_blocks),
                )
            }
            (Operation::Gather, Some(root)) => self.run_group_schedule(waiter, reduction, |context| {
                direct::run_gather(context, root, &receive_blocks, input, output)
            }),
            (Operation::Scatter, Some(root)) => self.run_group_schedule(waiter, reduction, |context| {
                direct::run_scatter(context, root, &send_blocks, input, output)
            }),
            _ => self.run_group_schedule(waiter, reduction, |context| {
                direct::run_all_to_all(context, (input, &send_blocks), (output, &receive_blocks))
            }),
        }
    }

    /// Runs a fused all-reduce in place on `call.parts`, with no bucket. Returns `None` unless the group is
    /// two ranks that use the `ShmCollectiveBuffer`.
    pub fn try_fused_all_reduce(&mut self, call: &Call<'_>, waiter: &mut Waiter<'_>) -> Option<Result<()>> {
        let (group, reduction) =
            (waiter.get_context(), Reduction { dtype: call.output.dtype(), op: call.op?, rank_count: 2 });
        (group.get_size() == 2
            && choice::uses_collective_buffer(&group.topology, waiter.get_signature().algorithm))
        .then(|| host::run_fused_all_reduce(&mut self.shm_buffer, waiter, reduction, call.fused_tensors))
    }

    #[inline]
    fn run_all_reduce(
        &mut self,
        waiter: &mut Waiter<'_>,
        reduction: Reduction,
        compression: Option<Compression>,
        input: Source<'_>,
        output: Target<'_>,
    ) -> Result<()> {
        let (topology, requested_algorithm) =
            (&waiter.get_context().topology, waiter.get_signature().algorithm);
        if choice::uses_collective_buffer(topology, requested_algorithm) {
            return host::run_all_reduce(&mut self.shm_buffer, waiter, reduction, input, output);
        }
        let options = (reduction, compression);
        if !choice::uses_hierarchy(topology, requested_algorithm, reduction) {
            let participants = (&topology.all_ranks[..], &topology.ring[..], topology.ring_index);
            return self.run_all_reduce_over_links(waiter, options, participants, input, output);
        }
        match reduce::get_f32_conversions(reduction.dtype).filter(|_| reduction.needs_single_pass()) {
            None => self.run_hierarchical_all_reduce(waiter, options, input, output),
            Some((widen_elements, narrow_elements)) => {
                let size_ratio = DType::F32.size() / reduction.dtype.size();
                let mut widened_buffer = std::mem::take(&mut self.widened_buffer);

                for chunk in split_range(0..input.len(), WIDENED_CHUNK_BYTES / size_ratio) {
                    let widened_chunk = ringleader_core::buffer::reserve_scratch(
                        &mut widened_buffer,
                        chunk.len() * size_ratio,
                    )?;
                    widen_elements(widened_chunk, input.clamp_range(&chunk));
                    self.run_hierarchical_all_reduce(
                        waiter,
                        (Reduction { dtype: DType::F32, ..reduction }, None),
                        widened_chunk.as_source(),
                        widened_chunk,
                    )?;
                    narrow_elements(output.clamp_range(&chunk), widened_chunk.as_source());
                }
                self.widened_buffer = widened_buffer;
                Ok(())
            }
        }
    }

    /// Each host reduce-scatters `input` into at most `min_ranks_per_host` slices. The owners of the same
    /// slice on all hosts form a *rail* and all-reduce it. This distributes the inter-host traffic, whose
    /// main cost is encryption, over one core per rail.
    fn run_hierarchical_all_reduce(
        &mut self,
        waiter: &mut Waiter<'_>,
        options @ (reduction, _): ReductionOptions,
        input: Source<'_>,
        output: Target<'_>,
    ) -> Result<()> {
        let topology = &waiter.get_context().topology;
        let rail_count = choice::choose_rail_count(topology, input.len());
        let slices = Blocks::split_evenly(input.len(), rail_count);
        let slice = output.slice_range(slices.get_range(self.shm_buffer.get_local_rank()));

        host::run_reduce_scatter(
            &mut self.shm_buffer,
            waiter,
            (reduction, Stage::Partial),
            &slices,
            input,
            slice,
        )?;
        if self.shm_buffer.get_local_rank() < rail_count {
            let participants = (&topology.rail_ranks[..], &topology.host_indices[..], topology.host_index);
            self.run_all_reduce_over_links(waiter, options, participants, slice.as_source(), slice)?;
        }
        host::run_all_gather(&mut self.shm_buffer, waiter, &slices, slice.as_source(), output)
    }

    fn run_all_reduce_over_links(
        &mut self,
        waiter: &mut Waiter<'_>,
        (reduction, compression): ReductionOptions,
        participants: Participants<'_>,
        input: Source<'_>,
        output: Target<'_>,
    ) -> Result<()> {
        let requested_algorithm = waiter.get_signature().algorithm;
        if let Some(compression) =
            compression.filter(|_| choice::may_compress(requested_algorithm, input.len()))
        {
            return compressed::run_all_reduce(
                &mut self.executor,
                waiter,
                (reduction, compression),
                participants,
                input,
                output,
            );
        }
        let schedule = choice::choose_all_reduce_schedule(
            requested_algorithm,
            participants.0.len(),
            input.len(),
            reduction,
        );
        self.executor.run_schedule(waiter, reduction, participants, |context| match schedule {
            Schedule::Log => log::run_reduce(context, input, 0..input.len(), output),
            Schedule::Direct => direct::run_all_reduce(context, input, output),
            Schedule::Ring => ring::run_all_reduce(context, input, output),
        })
    }

    fn run_reduce_scatter(
        &mut self,
        waiter: &mut Waiter<'_>,
        reduction: Reduction,
        blocks: &Blocks,
        input: Source<'_>,
        output: Target<'_>,
    ) -> Result<()> {
        let (topology, requested_algorithm) =
            (&waiter.get_context().topology, waiter.get_signature().algorithm);
        if choice::uses_collective_buffer(topology, requested_algorithm) {
            return host::run_reduce_scatter(
                &mut self.shm_buffer,
                waiter,
                (reduction, Stage::Final),
                blocks,
                input,
                output,
            );
        }
        let world_size = topology.ring.len();
        let schedule = choice::choose_reduce_scatter_schedule(
            requested_algorithm,
            world_size,
            blocks.get_total_bytes(),
            reduction,
        );
        // The logarithmic schedule, which is for small inputs, sends all blocks in one message.
        let mut packed_input = Vec::new();
        let input = match (schedule, blocks) {
            (Schedule::Log, Blocks::InputList(list)) => {
                list.iter().for_each(|block| block.as_host_view().append_to(&mut packed_input));
                packed_input.as_slice().into()
            }
            _ => input,
        };
        self.run_group_schedule(waiter, reduction, |context| match schedule {
            Schedule::Log => log::run_reduce(context, input, blocks.get_range(context.get_rank()), output),
            Schedule::Direct => direct::run_reduce_scatter(context, blocks, input, output),
            Schedule::Ring => ring::run_reduce_scatter(context, blocks, input, output),
        })
    }

    fn run_all_gather(
        &mut self,
        waiter: &mut Waiter<'_>,
        reduction: Reduction,
        blocks: &Blocks,
        local_input: Source<'_>,
        output: Target<'_>,
    ) -> Result<()> {
        let (topology, requested_algorithm) =
            (&waiter.get_context().topology, waiter.get_signature().algorithm);
        if choice::uses_collective_buffer(topology, requested_algorithm) {
            return host::run_all_gather(&mut self.shm_buffer, waiter, blocks, local_input, output);
        }
        blocks.get_target(output, waiter.get_context().rank).copy_from(local_input);
        self.run_group_schedule(waiter, reduction, |context| {
            match choice::choose_all_gather_schedule(
                requested_algorithm,
                context.get_world_size(),
                blocks.get_total_bytes(),
            ) {
                Schedule::Log => log::run_all_gather(context, blocks, output),
                Schedule::Direct => direct::run_all_gather(context, blocks, output),
                Schedule::Ring => ring::run_all_gather(context, blocks, output),
            }
        })
    }

    fn run_group_schedule<'a>(
        &'a mut self,
        waiter: &mut Waiter<'_>,
        reduction: Reduction,
        schedule: impl FnOnce(&mut ScheduleContext<'a, '_>) -> Result<()>,
    ) -> Result<()> {
        let topology = &waiter.get_context().topology;
        self.executor.run_schedule(
            waiter,
            reduction,
            (&topology.all_ranks, &topology.ring, topology.ring_index),
            schedule,
        )
    }
}
