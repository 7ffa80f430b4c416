//! The direct algorithms: each block is sent to its destination rank in one hop.
//!
//! They send as few bytes as the ring, in fewer rounds, but need a link to every rank. A block's owner
//! reduces all ranks' elements in one pass, in rank order, so the result bits do not depend on the buffer
//! size, the element's offset or the rank placement.

use super::{Blocks, ScheduleContext, log, split_range};
use crate::error::Result;
use crate::memory::{Source, Target};
use crate::reduce::{Sources, Stage};

pub fn run_all_reduce<'a>(
    context: &mut ScheduleContext<'a, '_>,
    input: Source<'a>,
    output: Target<'a>,
) -> Result<()> {
    for chunk in split_range(0..input.len(), context.get_scratch_bytes_per_rank() * context.get_world_size())
    {
        let (blocks, output) =
            (Blocks::split_evenly(chunk.len(), context.get_world_size()), output.clamp_range(&chunk));
        reduce_blocks(
            context,
            &blocks,
            input.clamp_range(&chunk),
            blocks.get_target(output, context.get_rank()),
        )?;
        gather_blocks(context, &blocks, output)?;
    }
    // Each block's owner has exchanged messages with all ranks, so only an empty input needs a barrier.
    if input.is_empty() { log::run_barrier(context) } else { Ok(()) }
}

/// Reduces this rank's block of every rank's `input` into `output`.
pub fn run_reduce_scatter<'a>(
    context: &mut ScheduleContext<'a, '_>,
    blocks: &Blocks<'a>,
    input: Source<'a>,
    output: Target<'a>,
) -> Result<()> {
    reduce_blocks(context, blocks, input, output)?;
    context.ensure_signatures_compared(blocks)
}

/// Fills each block of `output` with the data of the rank that owns it.
pub fn run_all_gather<'a>(
    context: &mut ScheduleContext<'a, '_>,
    blocks: &Blocks<'a>,
    output: Target<'a>,
) -> Result<()> {
    gather_blocks(context, blocks, output)?;
    context.ensure_signatures_compared(blocks)
}

/// Sends block `r` of `input` to rank `r`, and receives block `r` of `output` from rank `r`. Empty blocks
/// are sent too, so that the receiver can validate their length.
pub fn run_all_to_all<'a>(
    context: &mut ScheduleContext<'a, '_>,
    (input, send_blocks): (Source<'a>, &Blocks<'a>),
    (output, receive_blocks): (Target<'a>, &Blocks<'a>),
) -> Result<()> {
    exchange_pairwise(
        context,
        |destination_rank| Some(send_blocks.get_source(input, destination_rank)),
        |source_rank| Some(receive_blocks.get_target(output, source_rank)),
    )?;
    context.executor.copy_bytes(
        receive_blocks.get_target(output, context.get_rank()),
        send_blocks.get_source(input, context.get_rank()),
    )
}

/// Copies each rank's `input` to that rank's block of `output` on `root`.
pub fn run_gather<'a>(
    context: &mut ScheduleContext<'a, '_>,
    root: usize,
    blocks: &Blocks<'a>,
    input: Source<'a>,
    output: Target<'a>,
) -> Result<()> {
    let is_root = context.get_rank() == root;
    if is_root {
        context.executor.copy_bytes(blocks.get_target(output, root), input)?;
    }
    exchange_pairwise(
        context,
        |destination_rank| (destination_rank == root).then_some(input),
        |source_rank| is_root.then(|| blocks.get_target(output, source_rank)),
    )?;
    log::run_barrier(context)
}

/// Copies each rank's block of `input` on `root` to that rank's `output`.
pub fn run_scatter<'a>(
    context: &mut ScheduleContext<'a, '_>,
    root: usize,
    blocks: &Blocks<'a>,
    input: Source<'a>,
    output: Target<'a>,
) -> Result<()> {
    let is_root = context.get_rank() == root;
    exchange_pairwise(
        context,
        |destination_rank| is_root.then(|| blocks.get_source(input, destination_rank)),
        |source_rank| (source_rank == root).then_some(output),
    )?;
    if is_root {
        context.executor.copy_bytes(output, blocks.get_source(input, root))?;
    }
    log::run_barrier(context)
}

fn reduce_blocks<'a>(
    context: &mut ScheduleContext<'a, '_>,
    blocks: &Blocks<'a>,
    input: Source<'a>,
    output: Target<'a>,
) -> Result<()> {
    let (rank, scratch_bytes_per_rank, scratch) =
        (context.get_rank(), context.get_scratch_bytes_per_rank(), context.scratch);
    for chunk in split_range(0..blocks.get_max_block_bytes(), scratch_bytes_per_rank) {
        let get_chunk = |owner| {
            Some(blocks.get_source(input, owner).clamp_range(&chunk))
                .filter(|chunk_view| !chunk_view.is_empty())
        };
        let get_scratch_cell = |source_rank: usize| {
            get_chunk(rank).map(|local_chunk| {
                scratch.skip_bytes(source_rank * scratch_bytes_per_rank).slice_range(0..local_chunk.len())
            })
        };
        exchange_pairwise(context, get_chunk, get_scratch_cell)?;
        let get_source = |source_rank| {
            if source_rank == rank {
                get_chunk(rank)
            } else {
                get_scratch_cell(source_rank).map(Target::as_source)
            }
        };
        if let Some(sources) = (0..context.get_world_size()).map(get_source).collect::<Option<Sources>>() {
            context.executor.reduce_sources(output.clamp_range(&chunk), &sources, Stage::Final)?;
        }
    }
    Ok(())
}

fn gather_blocks<'a>(
    context: &mut ScheduleContext<'a, '_>,
    blocks: &Blocks<'a>,
    output: Target<'a>,
) -> Result<()> {
    let get_block =
        |owner| Some(blocks.get_target(output, owner)).filter(|block_view| !block_view.is_empty());
    let local_block = get_block(context.get_rank()).map(Target::as_source);
    exchange_pairwise(context, |_| local_block, get_block)
}

/// In step k, each rank sends to its k-th successor in the ring and receives from its k-th predecessor,
/// which avoids incast. Sends are started ahead of their step, up to `context.scratch.len()` bytes.
fn exchange_pairwise<'a>(
    context: &mut ScheduleContext<'a, '_>,
    get_outgoing: impl Fn(usize) -> Option<Source<'a>>,
    get_incoming: impl Fn(usize) -> Option<Target<'a>>,
) -> Result<()> {
    let (mut next_send_step, mut outstanding_bytes) = (1, 0);
    for step in 1..context.get_world_size() {
        while next_send_step < context.get_world_size()
            && (next_send_step == step || outstanding_bytes < context.scratch.len())
        {
            let destination_rank = context.get_successor(next_send_step);
            if let Some(data) = get_outgoing(destination_rank) {
                context.executor.start_send(destination_rank, data)?;
                outstanding_bytes += data.len();
            }
            next_send_step += 1;
        }
        let source_rank = context.get_predecessor(step);
        if let Some(target) = get_incoming(source_rank) {
            context.executor.receive_message(source_rank, target)?;
        }
        outstanding_bytes -= get_outgoing(context.get_successor(step)).map_or(0, Source::len);
    }
    Ok(())
}
