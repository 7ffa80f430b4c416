//! The pipelined ring, for large messages. Each rank communicates only with its two neighbors, and sends
//! each byte of a reduce-scatter or an all-gather once.
//!
//! A block is forwarded over `world_size - 1` *hops* in *chunks*: a rank sends one chunk while it receives
//! the next. A *pipeline round* covers half the scratch buffer's length of every block, and completes all
//! its hops before the next round starts.

use std::ops::Range;

use super::{Blocks, ScheduleContext, split_range};
use crate::error::Result;
use crate::memory::{Source, Target};
use crate::reduce::Stage;

const CHUNKS_PER_PIPELINE_ROUND: usize = 8;

/// Runs a reduce-scatter and then an all-gather in each pipeline round, so that the data stays in cache.
pub fn run_all_reduce<'a>(
    context: &mut ScheduleContext<'a, '_>,
    input: Source<'a>,
    output: Target<'a>,
) -> Result<()> {
    let blocks = Blocks::split_evenly(input.len(), context.get_world_size());
    for pipeline_round in split_into_rounds(context, &blocks) {
        run_reduce_round(
            context,
            &blocks,
            input,
            blocks.get_target(output, context.get_rank()),
            &pipeline_round,
        )?;
        run_gather_round(context, &blocks, output, &pipeline_round)?;
    }
    context.ensure_signatures_compared(&blocks)
}

/// Reduces this rank's block of every rank's `input` into `output`.
pub fn run_reduce_scatter<'a>(
    context: &mut ScheduleContext<'a, '_>,
    blocks: &Blocks<'a>,
    input: Source<'a>,
    output: Target<'a>,
) -> Result<()> {
    split_into_rounds(context, blocks)
        .try_for_each(|pipeline_round| run_reduce_round(context, blocks, input, output, &pipeline_round))?;
    context.ensure_signatures_compared(blocks)
}

/// Fills each block of `output` with the data of the rank that owns it.
pub fn run_all_gather<'a>(
    context: &mut ScheduleContext<'a, '_>,
    blocks: &Blocks<'a>,
    output: Target<'a>,
) -> Result<()> {
    split_into_rounds(context, blocks)
        .try_for_each(|pipeline_round| run_gather_round(context, blocks, output, &pipeline_round))?;
    context.ensure_signatures_compared(blocks)
}

/// Forwards each block from its owner's successor to its owner. Each rank reduces its `input` into it.
fn run_reduce_round<'a>(
    context: &mut ScheduleContext<'a, '_>,
    blocks: &Blocks<'a>,
    input: Source<'a>,
    output: Target<'a>,
    pipeline_round: &Range<usize>,
) -> Result<()> {
    let (previous_rank, next_rank) = (context.get_predecessor(1), context.get_successor(1));
    for hop in 0..context.get_world_size() {
        let block = blocks.get_source(input, context.get_predecessor(hop + 1));
        // Double buffering: one half of `scratch` is still being sent while the other is filled.
        let scratch_half = context.scratch.skip_bytes(hop % 2 * get_round_bytes(context));
        for chunk in split_into_chunks(context, pipeline_round, block.len()) {
            let local_chunk = block.clamp_range(&chunk);
            let partial_result =
                scratch_half.skip_bytes(chunk.start - pipeline_round.start).slice_range(0..local_chunk.len());
            if hop == 0 {
                context.executor.start_send(next_rank, local_chunk)?;
            } else if hop < context.get_world_size() - 1 {
                context.executor.receive_message(previous_rank, partial_result)?;
                context.executor.reduce_sources(
                    partial_result,
                    &[partial_result.as_source(), local_chunk],
                    Stage::Partial,
                )?;
                context.executor.start_send(next_rank, partial_result.as_source())?;
            } else {
                context.executor.receive_message(previous_rank, partial_result)?;
                context.executor.reduce_sources(
                    output.clamp_range(&chunk),
                    &[partial_result.as_source(), local_chunk],
                    Stage::Final,
                )?;
            }
        }
    }
    Ok(())
}

/// Forwards each block of `output` from its owner to its owner's predecessor.
fn run_gather_round<'a>(
    context: &mut ScheduleContext<'a, '_>,
    blocks: &Blocks<'a>,
    output: Target<'a>,
    pipeline_round: &Range<usize>,
) -> Result<()> {
    let (previous_rank, next_rank) = (context.get_predecessor(1), context.get_successor(1));
    for hop in 0..context.get_world_size() {
        let block = blocks.get_target(output, context.get_predecessor(hop));
        for chunk in split_into_chunks(context, pipeline_round, block.len()) {
            if hop > 0 {
                context.executor.receive_message(previous_rank, block.clamp_range(&chunk))?;
            }
            if hop < context.get_world_size() - 1 {
                context.executor.start_send(next_rank, block.clamp_range(&chunk).as_source())?;
            }
        }
    }
    Ok(())
}

fn get_round_bytes(context: &ScheduleContext<'_, '_>) -> usize {
    context.scratch.len() / 2
}

fn split_into_rounds(
    context: &ScheduleContext<'_, '_>,
    blocks: &Blocks,
) -> impl Iterator<Item = Range<usize>> + use<> {
    split_range(0..blocks.get_max_block_bytes(), get_round_bytes(context))
}

/// Returns the chunks of `pipeline_round` that overlap a block of `block_bytes`.
fn split_into_chunks(
    context: &ScheduleContext<'_, '_>,
    pipeline_round: &Range<usize>,
    block_bytes: usize,
) -> impl Iterator<Item = Range<usize>> + use<> {
    split_range(pipeline_round.clone(), get_round_bytes(context) / CHUNKS_PER_PIPELINE_ROUND)
        .take_while(move |chunk| chunk.start < block_bytes)
}
