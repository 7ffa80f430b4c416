//! All-reduce of `f32` with lossy compression. Each rank sums one block, and all ranks decode the same
//! encoded sum, so a value is quantized exactly twice, regardless of the number of ranks.

use bytemuck::{cast_slice, cast_slice_mut, zeroed_vec};
use ringleader_shared::call::{Compression, Op};

use super::executor::{Executor, Participants};
use crate::wait::Waiter;
use ringleader_core::error::Result;
use ringleader_core::memory::{Source, Target};
use ringleader_core::reduce::Reduction;
use ringleader_core::reduce::lossy::{self, Bf16Unit, Encoding, Int8Unit, UNIT_BYTES};
use ringleader_core::schedule::{Blocks, direct, split_range};

/// Number of input bytes encoded per iteration, so that the chunk stays in cache.
const CHUNK_BYTES: usize = 1 << 20;

pub fn run_all_reduce(
    executor: &mut Executor,
    waiter: &mut Waiter<'_>,
    (reduction, compression): (Reduction, Compression),
    participants: Participants<'_>,
    input: Source<'_>,
    output: Target<'_>,
) -> Result<()> {
    let run_encoded = match compression {
        Compression::Bf16 => run_encoded_all_reduce::<Bf16Unit>,
        Compression::Int8 => run_encoded_all_reduce::<Int8Unit>,
    };
    run_encoded(executor, waiter, reduction, participants, input, output)
}

fn run_encoded_all_reduce<C: Encoding>(
    executor: &mut Executor,
    waiter: &mut Waiter<'_>,
    reduction: Reduction,
    participants @ (members, ring, ring_index): Participants<'_>,
    input: Source<'_>,
    output: Target<'_>,
) -> Result<()> {
    let (rank, rank_count) = (ring[ring_index], members.len());
    let divisor = if reduction.op == Op::Mean { reduction.rank_count } else { 1 };
    let count_units_per_rank = |byte_count: usize| byte_count.div_ceil(UNIT_BYTES * rank_count);
    let [mut local_units, mut peer_units] =
        [(); 2].map(|()| zeroed_vec::<C>(rank_count * count_units_per_rank(input.len().min(CHUNK_BYTES))));
    for chunk in split_range(0..input.len(), CHUNK_BYTES) {
        let units_per_rank = count_units_per_rank(chunk.len());
        let (local_units, peer_units) =
            (&mut local_units[..units_per_rank * rank_count], &mut peer_units[..units_per_rank * rank_count]);
        let blocks = Blocks::Uniform {
            block_bytes: units_per_rank * size_of::<C>(),
            total_bytes: size_of_val(local_units),
        };
        // SAFETY: `input` is not written while this slice exists; the chunk is decoded only afterwards.
        lossy::encode_buffer(local_units, unsafe { input.clamp_range(&chunk).as_slice() });
        let (send_buffer, receive_buffer) =
            (cast_slice::<C, u8>(local_units).into(), cast_slice_mut::<C, u8>(peer_units).into());
        executor.run_schedule(waiter, reduction, participants, |context| {
            direct::run_all_to_all(context, (send_buffer, &blocks), (receive_buffer, &blocks))
        })?;
        lossy::sum_blocks(&mut local_units[rank * units_per_rank..][..units_per_rank], peer_units, divisor);
        let sums = cast_slice_mut::<C, u8>(local_units).into();
        executor.run_schedule(waiter, reduction, participants, |context| {
            direct::run_all_gather(context, &blocks, sums)
        })?;
        // SAFETY: the call has exclusive access to `output`.
        lossy::decode_buffer(unsafe { output.clamp_range(&chunk).as_slice() }, local_units);
    }
    Ok(())
}
