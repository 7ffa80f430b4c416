//! The logarithmic algorithms, for small messages and any world size.
//!
//! In round k, each rank sends the blocks that it holds to its 2ᵏ-th successor in the ring (Bruck's
//! all-gather). With no data this is the dissemination barrier. With only the root's block it is a
//! binomial-tree broadcast, in which the empty messages compare signatures with no added latency.

use std::ops::Range;

use super::{Blocks, ScheduleContext, split_range};
use crate::error::Result;
use crate::memory::{Source, Target};
use crate::reduce::{Sources, Stage};

pub fn run_barrier(context: &mut ScheduleContext<'_, '_>) -> Result<()> {
    run_all_gather(context, &Blocks::Uniform { block_bytes: 0, total_bytes: 0 }, Target::EMPTY)
}

/// Fills each block of `output` with the data of the rank that owns it.
pub fn run_all_gather<'a>(
    context: &mut ScheduleContext<'a, '_>,
    blocks: &Blocks<'a>,
    output: Target<'a>,
) -> Result<()> {
    let local_block = blocks.get_target(output, context.get_rank()).as_source();
    disseminate_blocks(context, blocks, local_block, output)
}

/// All-gathers `input`, then reduces `requested_range` of all ranks' inputs into `output`, in rank order
/// and with a single rounding.
pub fn run_reduce<'a>(
    context: &mut ScheduleContext<'a, '_>,
    input: Source<'a>,
    requested_range: Range<usize>,
    output: Target<'a>,
) -> Result<()> {
    for chunk in split_range(0..input.len(), context.get_scratch_bytes_per_rank()) {
        let (local_block, full_buffer) = (input.clamp_range(&chunk), context.scratch);
        let blocks = Blocks::Uniform {
            block_bytes: local_block.len(),
            total_bytes: local_block.len() * context.get_world_size(),
        };
        disseminate_blocks(context, &blocks, local_block, full_buffer)?;

        let intersection = requested_range.start.max(chunk.start)..requested_range.end.min(chunk.end);
        if !intersection.is_empty() {
            let get_block = |rank| {
                if rank == context.get_rank() {
                    local_block
                } else {
                    blocks.get_target(full_buffer, rank).as_source()
                }
            };
            let range_in_chunk = intersection.start - chunk.start..intersection.end - chunk.start;
            let sources: Sources = (0..context.get_world_size())
                .map(|rank| get_block(rank).clamp_range(&range_in_chunk))
                .collect();
            context.executor.reduce_sources(
                output.slice_range(
                    intersection.start - requested_range.start..intersection.end - requested_range.start,
                ),
                &sources,
                Stage::Final,
            )?;
        }
    }
    Ok(())
}

/// Sends `local_block` to all ranks, and fills the other ranks' blocks of `full_buffer`.
fn disseminate_blocks<'a>(
    context: &mut ScheduleContext<'a, '_>,
    blocks: &Blocks<'a>,
    local_block: Source<'a>,
    full_buffer: Target<'a>,
) -> Result<()> {
    let mut distance = 1;
    while distance < context.get_world_size() {
        let (destination_rank, source_rank) =
            (context.get_successor(distance), context.get_predecessor(distance));
        // This rank holds its own block and those of `distance - 1` predecessors; the last round sends
        // fewer. The first block is sent even if it is empty, so that every round has a message.
        let block_count =
            if blocks.get_total_bytes() == 0 { 1 } else { distance.min(context.get_world_size() - distance) };
        context.executor.start_send(destination_rank, local_block)?;
        for block_index in 1..block_count {
            let block = blocks.get_target(full_buffer, context.get_predecessor(block_index));
            if !block.is_empty() {
                context.executor.start_send(destination_rank, block.as_source())?;
            }
        }
        for block_index in 0..block_count {
            let block = blocks.get_target(full_buffer, context.get_predecessor(distance + block_index));
            if block_index == 0 || !block.is_empty() {
                context.executor.receive_message(source_rank, block)?;
            }
        }
        distance *= 2;
    }
    Ok(())
}
