//! Collectives among the ranks of one host, as rounds on their `ShmCollectiveBuffer`. Ranks in this module
//! are local ranks. Every reduction is in rank order, so all size ranges give bit-identical results.

use std::ops::Range;

use crate::wait::Waiter;
use ringleader_core::buffer::BufferMut;
use ringleader_core::error::Result;
use ringleader_core::memory::{Source, Target};
use ringleader_core::reduce::{Reduction, Sources, Stage};
use ringleader_core::schedule::{Blocks, split_range};
use ringleader_transport::shm::{SLOT_BYTES, ShmCollectiveBuffer, SlotReader, SlotWriter};

/// Number of bytes that a rank publishes per round. The chunk and its source data together fit in a
/// server CPU's L2 cache.
const CHUNK_BYTES: usize = 128 << 10;

/// Up to this total size over all ranks, one round in which each rank reads all inputs is faster than two.
const MAX_SINGLE_ROUND_BYTES: usize = 64 << 10;

#[inline]
pub fn run_all_reduce(
    shm_buffer: &mut ShmCollectiveBuffer,
    waiter: &mut Waiter<'_>,
    reduction: Reduction,
    input: Source<'_>,
    output: Target<'_>,
) -> Result<()> {
    let (local_rank, rank_count) = (shm_buffer.get_local_rank(), shm_buffer.get_rank_count());
    // Each rank reduces the full buffer. With two ranks, that moves no more bytes than slicing it.
    if rank_count == 2 || input.len() <= MAX_SINGLE_ROUND_BYTES / rank_count {
        return split_range(0..input.len(), CHUNK_BYTES).try_for_each(|chunk| {
            let local_input = input.clamp_range(&chunk);
            let slots = shm_buffer
                .run_round(waiter, local_input.len(), |writer| writer.write_at_offset(0, local_input))?;
            reduce_slots(
                &slots,
                (local_rank, rank_count),
                0,
                local_input,
                output.clamp_range(&chunk),
                (reduction, Stage::Final),
            );
            Ok(())
        });
    }
    // Each rank reduces one slice, chunk by chunk so that the data stays in cache.
    split_range(0..input.len(), get_max_cell_bytes(rank_count) * rank_count).try_for_each(|chunk| {
        let (slices, output) = (Blocks::split_evenly(chunk.len(), rank_count), output.clamp_range(&chunk));
        let slice = output.slice_range(slices.get_range(local_rank));
        run_reduce_scatter(
            shm_buffer,
            waiter,
            (reduction, Stage::Final),
            &slices,
            input.clamp_range(&chunk),
            slice,
        )?;
        run_all_gather(shm_buffer, waiter, &slices, slice.as_source(), output)
    })
}

/// Equivalent to [`run_all_reduce`] on the concatenation of `parts`, with no copy. Requires two ranks.
pub fn run_fused_all_reduce(
    shm_buffer: &mut ShmCollectiveBuffer,
    waiter: &mut Waiter<'_>,
    reduction: Reduction,
    parts: &[BufferMut<'_>],
) -> Result<()> {
    let (local_rank, total_bytes) = (shm_buffer.get_local_rank(), parts.iter().map(BufferMut::len).sum());
    let mut parts = parts.iter().map(BufferMut::as_host_view);
    let (mut remaining, mut written_parts) = (Target::EMPTY, Vec::new());
    split_range(0..total_bytes, CHUNK_BYTES).try_for_each(|chunk| {
        let slots = shm_buffer.run_round(waiter, chunk.len(), |writer| {
            let mut offset = 0;
            while offset < chunk.len() {
                let local_input = remaining.clamp_range(&(0..chunk.len() - offset));
                writer.write_at_offset(offset, local_input.as_source());
                written_parts.push((offset, local_input));
                (offset, remaining) = (offset + local_input.len(), remaining.skip_bytes(local_input.len()));
                if remaining.is_empty() {
                    remaining = parts.next().unwrap_or(remaining);
                }
            }
        })?;
        for (offset, local_input) in written_parts.drain(..) {
            reduce_slots(
                &slots,
                (local_rank, 2),
                offset,
                local_input.as_source(),
                local_input,
                (reduction, Stage::Final),
            );
        }
        Ok(())
    })
}

/// Reduces this rank's block of every rank's `input` into `output`.
pub fn run_reduce_scatter(
    shm_buffer: &mut ShmCollectiveBuffer,
    waiter: &mut Waiter<'_>,
    options: (Reduction, Stage),
    blocks: &Blocks,
    input: Source<'_>,
    output: Target<'_>,
) -> Result<()> {
    let (local_rank, rank_count) = (shm_buffer.get_local_rank(), shm_buffer.get_rank_count());
    split_range(0..blocks.get_max_block_bytes(), get_max_cell_bytes(rank_count)).try_for_each(|chunk| {
        let get_chunk = |owner| blocks.get_source(input, owner).clamp_range(&chunk);
        let (slots, cell_offset) = exchange_cells(shm_buffer, waiter, chunk.len(), get_chunk, || ())?;
        reduce_slots(
            &slots,
            (local_rank, rank_count),
            cell_offset,
            get_chunk(local_rank),
            output.clamp_range(&chunk),
            options,
        );
        Ok(())
    })
}

/// Sends block `r` of `input` to rank `r`, and receives block `r` of `output` from rank `r`. Gather and
/// scatter use it with empty blocks. `max_block_bytes` must be the maximum over all ranks' blocks.
pub fn run_all_to_all(
    shm_buffer: &mut ShmCollectiveBuffer,
    waiter: &mut Waiter<'_>,
    max_block_bytes: usize,
    (input, send_blocks): (Source<'_>, &Blocks),
    (output, receive_blocks): (Target<'_>, &Blocks),
) -> Result<()> {
    let (local_rank, rank_count) = (shm_buffer.get_local_rank(), shm_buffer.get_rank_count());
    let get_outgoing_chunk =
        |peer_rank, chunk: &Range<usize>| send_blocks.get_source(input, peer_rank).clamp_range(chunk);
    let get_incoming_chunk =
        |peer_rank, chunk: &Range<usize>| receive_blocks.get_target(output, peer_rank).clamp_range(chunk);
    let copy_local_chunk = |chunk: &Range<usize>| {
        get_incoming_chunk(local_rank, chunk).copy_from(get_outgoing_chunk(local_rank, chunk))
    };
    let list_peers = || (1..rank_count).map(|step| (local_rank + step) % rank_count);
    if max_block_bytes <= get_max_cell_bytes(rank_count) {
        let full_range = &(0..max_block_bytes);
        let (slots, cell_offset) = exchange_cells(
            shm_buffer,
            waiter,
            max_block_bytes,
            |peer_rank| get_outgoing_chunk(peer_rank, full_range),
            || copy_local_chunk(full_range),
        )?;
        for (peer_rank, block) in
            list_peers().map(|peer_rank| (peer_rank, get_incoming_chunk(peer_rank, full_range)))
        {
            block.copy_from(
                slots.get_peer_payload(peer_rank).skip_bytes(cell_offset).slice_range(0..block.len()),
            );
        }
        return Ok(());
    }
    // Each chunk is sent in the pair buffers in which the previous chunk was received.
    let mut previous_chunk = 0..0;
    for chunk in split_range(0..max_block_bytes, shm_buffer.get_pair_buffer_bytes()) {
        list_peers().for_each(|peer_rank| {
            shm_buffer.exchange_pair_buffer(
                peer_rank,
                get_incoming_chunk(peer_rank, &previous_chunk),
                get_outgoing_chunk(peer_rank, &chunk),
            )
        });
        shm_buffer.run_overlapped_round(waiter, 0, |_| (), || copy_local_chunk(&chunk))?;
        previous_chunk = chunk;
    }
    list_peers().for_each(|peer_rank| {
        shm_buffer.exchange_pair_buffer(
            peer_rank,
            get_incoming_chunk(peer_rank, &previous_chunk),
            Source::EMPTY,
        )
    });
    Ok(())
}

/// Runs a round in which each slot has a cell of up to `len` bytes for each peer. Returns the slot reader
/// and the offset of this rank's cell in every slot.
#[inline]
fn exchange_cells<'b, 'a>(
    shm_buffer: &'b mut ShmCollectiveBuffer,
    waiter: &mut Waiter<'_>,
    len: usize,
    get_peer_bytes: impl Fn(usize) -> Source<'a>,
    overlapped_work: impl FnOnce(),
) -> Result<(SlotReader<'b>, usize)> {
    let (local_rank, rank_count, cell_bytes) = (
        shm_buffer.get_local_rank(),
        shm_buffer.get_rank_count(),
        len.next_multiple_of(if len > 64 { 64 } else { 8 }),
    );
    // With two ranks each slot has one cell, at offset 0, because the ranks swap slots every round.
    let get_cell_offset = |rank: usize| if rank_count == 2 { 0 } else { rank * cell_bytes };
    let fill_slot = |writer: SlotWriter<'_>| {
        (0..rank_count).filter(|&peer_rank| peer_rank != local_rank).for_each(|peer_rank| {
            writer.write_at_offset(get_cell_offset(peer_rank), get_peer_bytes(peer_rank))
        });
    };
    Ok((
        shm_buffer.run_overlapped_round(
            waiter,
            get_cell_offset(rank_count - 1) + cell_bytes,
            fill_slot,
            overlapped_work,
        )?,
        get_cell_offset(local_rank),
    ))
}

/// Copies `local_input` to this rank's block of `output`, and fills each other block from its owner.
pub fn run_all_gather(
    shm_buffer: &mut ShmCollectiveBuffer,
    waiter: &mut Waiter<'_>,
    blocks: &Blocks,
    local_input: Source<'_>,
    output: Target<'_>,
) -> Result<()> {
    let (local_rank, rank_count) = (shm_buffer.get_local_rank(), shm_buffer.get_rank_count());
    for chunk in split_range(
        0..blocks.get_max_block_bytes(),
        if rank_count == 2 { CHUNK_BYTES } else { SLOT_BYTES / 2 },
    ) {
        let (local_input, get_block) =
            (local_input.clamp_range(&chunk), |owner| blocks.get_target(output, owner).clamp_range(&chunk));
        let fill_slot = |writer: SlotWriter<'_>| {
            writer.write_at_offset(0, if rank_count > 1 { local_input } else { Source::EMPTY })
        };
        let slots = shm_buffer.run_overlapped_round(waiter, chunk.len(), fill_slot, || {
            get_block(local_rank).copy_from(local_input)
        })?;
        for owner in (0..rank_count).filter(|&owner| owner != local_rank) {
            get_block(owner).copy_from(slots.get_peer_payload(owner).slice_range(0..get_block(owner).len()));
        }
    }
    Ok(())
}

fn get_max_cell_bytes(rank_count: usize) -> usize {
    ((SLOT_BYTES / rank_count) & !63).min(CHUNK_BYTES)
}

/// Reduces `local_input` and the same number of bytes at `offset` in every peer's slot into `target`.
#[inline]
fn reduce_slots(
    slots: &SlotReader<'_>,
    (local_rank, rank_count): (usize, usize),
    offset: usize,
    local_input: Source<'_>,
    target: Target<'_>,
    (reduction, stage): (Reduction, Stage),
) {
    if !local_input.is_empty() {
        let mut sources = Sources::new();
        for rank in 0..rank_count {
            sources.push(if rank == local_rank {
                local_input
            } else {
                slots.get_peer_payload(rank).slice_range(offset..offset + local_input.len())
            });
        }
        reduction.reduce_sources(target, &sources, stage);
    }
}
