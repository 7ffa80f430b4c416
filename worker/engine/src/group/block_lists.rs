//! Packs a list of blocks into one buffer, for the backends that accept nothing else: a plug-in, and NCCL's
//! all-gather and reduce-scatter. The native and staged backends, and NCCL's other calls, use a list in place.

use ringleader_core::buffer::{Buffer, BufferMut, allocate_zeroed};
use ringleader_core::call::Call;
use ringleader_core::error::Result;
use ringleader_core::memory::{Source, Target};
use ringleader_shared::call::Operation;

use crate::gpu::{allocate_async, copy_bytes, free_async};

/// A call, and the memory that replaces its input list and its output list.
struct PackedCall<'a> {
    call: &'a Call<'a>,
    input: Target<'a>,
    output: Target<'a>,
}

impl<'a> PackedCall<'a> {
    /// Copies the input list to `memory`, which has [`get_list_bytes`] bytes where the buffers of `call` are.
    fn pack_input(call: &'a Call<'a>, memory: Target<'a>) -> Result<Self> {
        let input_bytes = call.input_blocks.iter().map(Buffer::len).sum();
        let (input, output) = (memory.slice_range(0..input_bytes), memory.skip_bytes(input_bytes));
        let mut remaining = input;
        for block in call.input_blocks {
            // SAFETY: the block and `memory` stay valid until the stream has completed the call.
            unsafe { copy_bytes(remaining, block.as_raw_view(), call.get_stream())? };
            remaining = remaining.skip_bytes(block.len());
        }
        Ok(Self { call, input, output })
    }

    fn make_call(&self) -> Call<'a> {
        let Call { input, output, input_blocks, output_blocks, .. } = self.call;
        Call {
            input: if input_blocks.is_empty() { *input } else { input.with_view(self.input.as_source()) },
            output: if output_blocks.is_empty() {
                BufferMut::from_alias(output)
            } else {
                output.with_view(self.output)
            },
            input_blocks: &[],
            output_blocks: &[],
            ..*self.call
        }
    }

    fn unpack_output(&self) -> Result<()> {
        let mut remaining: Source<'_> = self.output.as_source();
        for block in self.call.output_blocks {
            // SAFETY: the block and the packed output stay valid until the stream has completed the call.
            unsafe {
                copy_bytes(
                    block.as_raw_view(),
                    remaining.slice_range(0..block.len()),
                    self.call.get_stream(),
                )?
            };
            remaining = remaining.skip_bytes(block.len());
        }
        Ok(())
    }
}

fn get_list_bytes(call: &Call<'_>) -> usize {
    call.input_blocks.iter().map(Buffer::len).chain(call.output_blocks.iter().map(BufferMut::len)).sum()
}

/// Passes `run_call` the equivalent of `call`, which has host buffers, without lists.
pub fn run_packed_on_host(call: &Call<'_>, run_call: impl FnOnce(&mut Call<'_>) -> Result<()>) -> Result<()> {
    // Words align the elements of every dtype.
    let byte_count = get_list_bytes(call);
    let mut words = allocate_zeroed::<u64>(byte_count.div_ceil(size_of::<u64>()))?;
    let memory = &mut bytemuck::cast_slice_mut::<_, u8>(&mut words)[..byte_count];
    let packed_call = PackedCall::pack_input(call, memory.into())?;
    run_call(&mut packed_call.make_call())?;
    packed_call.unpack_output()
}

/// Passes `enqueue_calls` the equivalent of `calls` that NCCL can match with a peer that has no list. The copies
/// and the temporary memory are ordered on each call's stream. The rank's GPU must be current.
///
/// After an error the memory is not freed, because NCCL's thread may still launch a kernel that uses it.
#[inline]
pub fn enqueue_packed_on_device(
    calls: &[Call<'_>],
    enqueue_calls: impl FnOnce(&[Call<'_>]) -> Result<()>,
) -> Result<()> {
    let get_packing_stream = |call: &Call<'_>| {
        let is_one_kernel = matches!(call.operation, Operation::AllGather | Operation::ReduceScatter)
            && call.counts.is_none();
        call.get_stream().filter(|_| is_one_kernel && get_list_bytes(call) > 0)
    };
    if calls.iter().all(|call| get_packing_stream(call).is_none()) {
        return enqueue_calls(calls);
    }
    let (mut packed_calls, mut nccl_calls) = (Vec::new(), Vec::new());
    for call in calls {
        nccl_calls.push(match get_packing_stream(call) {
            None => Call { output: BufferMut::from_alias(&call.output), ..*call },
            Some(stream) => {
                let packed_call =
                    PackedCall::pack_input(call, allocate_async(get_list_bytes(call), stream)?)?;
                packed_calls.push_mut((packed_call, stream)).0.make_call()
            }
        });
    }
    enqueue_calls(&nccl_calls)?;
    packed_calls.iter().try_for_each(|(packed_call, stream)| {
        packed_call.unpack_output()?;
        // SAFETY: `input` starts the allocation, and every use of it has been enqueued on `stream`.
        unsafe { free_async(packed_call.input, *stream) }
    })
}
