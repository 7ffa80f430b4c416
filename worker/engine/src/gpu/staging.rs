//! Runs calls on GPU buffers on the native backend, staged through pinned memory.
//!
//! A collective is split into *chunks*: the same byte range of every block, packed contiguously. While the
//! ranks exchange one chunk, the next is downloaded and the previous is uploaded. A rank with host buffers
//! uses the same chunks, with ordinary memory copies.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use ringleader_shared::call::{Op, Operation};

use super::device::{self, Device, Event, PinnedBuffer};
use crate::wait::{Progress, Waiter};
use ringleader_core::buffer::{Buffer, BufferMut};
use ringleader_core::call::Call;
use ringleader_core::error::Result;
use ringleader_core::memory::{Source, Target};
use ringleader_core::schedule::{Blocks, split_range};
use ringleader_core::stream::Stream;

/// The size of one chunk, summed over all blocks.
const CHUNK_BYTES: usize = 2 << 20;

/// One slot per pipeline stage: download, exchange and upload.
const SLOT_COUNT: usize = 3;

/// A callback that runs a collective on host buffers.
pub type Exchange<'a> = dyn FnMut(&mut Call<'_>, &mut Waiter<'_>) -> Result<()> + 'a;

/// A staging buffer that holds a chunk's input in its first half and its output in its second half.
enum Slot {
    Host(Vec<u8>),
    Pinned { memory: PinnedBuffer, downloaded: Event, uploaded: Event },
}

impl Slot {
    fn as_target(&mut self) -> Target<'_> {
        match self {
            Self::Host(bytes) => bytes.as_mut_slice().into(),
            Self::Pinned { memory, .. } => memory.as_target(),
        }
    }
}

#[derive(Default)]
pub struct Stager {
    slots: Vec<Slot>,
    /// Downloads use the caller's stream. Uploads use this separate stream, so that both can overlap.
    upload_stream: Option<Arc<CudaStream>>,
}

impl Stager {
    /// Returns whether `call` fits in one chunk, so that chunked and unchunked execution are identical.
    pub fn is_single_chunk(call: &Call<'_>, rank: usize, world_size: usize) -> bool {
        let (inputs, outputs) = call.compute_blocks(rank, world_size);
        call.receive_counts.is_none()
            && call.get_max_block_bytes(&inputs, &outputs) <= get_chunk_bytes(call, world_size)
    }

    /// Runs `call` and blocks until its output is complete. `device`, if given, must be current.
    pub fn run_collective(
        &mut self,
        device: Option<&Device>,
        call: &Call<'_>,
        is_chunked: bool,
        waiter: &mut Waiter<'_>,
        exchange: &mut Exchange<'_>,
    ) -> Result<()> {
        let (rank, world_size) = (waiter.get_context().rank, waiter.get_context().get_size());
        let (inputs, outputs) = call.compute_blocks(rank, world_size);
        let mut max_block_bytes = [call.get_max_block_bytes(&inputs, &outputs) as u64];
        if is_chunked && call.receive_counts.is_some() {
            exchange(&mut Call::all_reduce(&mut max_block_bytes, Op::Max), waiter)?;
        }
        let (max_block_bytes, half_slot_bytes) = (
            max_block_bytes[0] as usize,
            if is_chunked { CHUNK_BYTES } else { call.get_byte_count().max(CHUNK_BYTES) },
        );
        let chunks: Vec<_> = split_range(
            0..max_block_bytes,
            if is_chunked { get_chunk_bytes(call, world_size) } else { max_block_bytes.max(1) },
        )
        .collect();
        self.allocate_slots(device, half_slot_bytes, chunks.len().min(SLOT_COUNT))?;
        let upload_stream = self.upload_stream.as_deref().map(Stream::from).filter(|_| device.is_some());
        let pipeline =
            Pipeline { call, inputs, outputs, world_size, download_stream: call.get_stream(), upload_stream };

        let result = (|| {
            for index in 0..=chunks.len() {
                if let Some(next_chunk) = chunks.get(index) {
                    pipeline.download_chunk(&mut self.slots[index % SLOT_COUNT], next_chunk, waiter)?;
                }
                if let Some(index) = index.checked_sub(1) {
                    pipeline.exchange_and_upload_chunk(
                        &mut self.slots[index % SLOT_COUNT],
                        &chunks[index],
                        waiter,
                        exchange,
                    )?;
                }
            }
            self.slots.iter().try_for_each(|slot| {
                if let Slot::Pinned { uploaded, .. } = slot {
                    wait_for_event(uploaded, waiter)
                } else {
                    Ok(())
                }
            })
        })();
        // Freeing pinned memory blocks until the copies in flight have completed.
        if result.is_err() || half_slot_bytes > CHUNK_BYTES {
            self.slots.clear();
        }
        result
    }

    fn allocate_slots(
        &mut self,
        device: Option<&Device>,
        half_slot_bytes: usize,
        count: usize,
    ) -> Result<()> {
        self.slots.retain_mut(|slot| {
            matches!(slot, Slot::Pinned { .. }) == device.is_some()
                && slot.as_target().len() == 2 * half_slot_bytes
        });
        while self.slots.len() < count {
            self.slots.push(match device {
                Some(device) => Slot::Pinned {
                    memory: device.allocate_pinned(2 * half_slot_bytes)?,
                    downloaded: device.create_event()?,
                    uploaded: device.create_event()?,
                },
                None => Slot::Host(ringleader_core::buffer::allocate_zeroed(2 * half_slot_bytes)?),
            });
        }
        if let (Some(device), None) = (device, &self.upload_stream) {
            self.upload_stream = Some(device.context.new_stream()?);
        }
        Ok(())
    }
}

fn has_blocks(call: &Call<'_>) -> bool {
    !matches!(call.operation, Operation::AllReduce | Operation::Reduce | Operation::Broadcast)
}

fn get_chunk_bytes(call: &Call<'_>, world_size: usize) -> usize {
    if has_blocks(call) { (CHUNK_BYTES / world_size) & !7 } else { CHUNK_BYTES }
}

fn wait_for_event(event: &Event, waiter: &mut Waiter<'_>) -> Result<()> {
    waiter.poll_until(|| event.is_complete().map(Progress::from_done))
}

/// The block layouts and streams for downloading one call's input and uploading its output.
struct Pipeline<'a> {
    call: &'a Call<'a>,
    inputs: Blocks<'a>,
    outputs: Blocks<'a>,
    world_size: usize,
    download_stream: Option<Stream>,
    upload_stream: Option<Stream>,
}

impl<'a> Pipeline<'a> {
    /// Returns each input block's part of `chunk`.
    fn iter_input_parts(&self, chunk: &Range<usize>) -> impl Iterator<Item = Source<'a>> {
        let input = self.call.input.as_raw_view();
        (0..self.world_size).map(move |rank| self.inputs.get_source(input, rank).clamp_range(chunk))
    }

    fn iter_output_parts(&self, chunk: &Range<usize>) -> impl Iterator<Item = Target<'a>> {
        let output = self.call.output.as_raw_view();
        (0..self.world_size).map(move |rank| self.outputs.get_target(output, rank).clamp_range(chunk))
    }

    fn download_chunk(&self, slot: &mut Slot, chunk: &Range<usize>, waiter: &mut Waiter<'_>) -> Result<()> {
        if let Slot::Pinned { uploaded, .. } = slot {
            wait_for_event(uploaded, waiter)?;
        }
        let mut remaining = slot.as_target();
        for part in self.iter_input_parts(chunk) {
            // SAFETY: `part` is within the input, and the slot is not read until `downloaded` completes.
            unsafe { copy_bytes(remaining, part, self.download_stream)? };
            remaining = remaining.skip_bytes(part.len());
        }
        match (slot, self.download_stream) {
            (Slot::Pinned { downloaded, .. }, Some(stream)) => downloaded.record_on_stream(stream),
            _ => Ok(()),
        }
    }

    fn exchange_and_upload_chunk(
        &self,
        slot: &mut Slot,
        chunk: &Range<usize>,
        waiter: &mut Waiter<'_>,
        exchange: &mut Exchange<'_>,
    ) -> Result<()> {
        // This wait also orders the upload after all work previously enqueued on the caller's stream.
        if let Slot::Pinned { downloaded, .. } = slot {
            wait_for_event(downloaded, waiter)?;
        }
        let (call, dtype, bytes) = (self.call, self.call.output.dtype(), slot.as_target());
        let (input, output) = match has_blocks(call) {
            true => (
                bytes.slice_range(0..self.iter_input_parts(chunk).map(Source::len).sum()),
                bytes
                    .skip_bytes(bytes.len() / 2)
                    .slice_range(0..self.iter_output_parts(chunk).map(Target::len).sum()),
            ),
            false => (bytes.slice_range(0..chunk.len()), bytes.slice_range(0..chunk.len())),
        };
        let clip_counts = |counts: &[usize]| {
            let clip_count = |count: &usize| {
                (count * dtype.size()).min(chunk.end).saturating_sub(chunk.start) / dtype.size()
            };
            counts.iter().map(clip_count).collect::<Vec<_>>()
        };
        let (counts, receive_counts) = (call.counts.map(clip_counts), call.receive_counts.map(clip_counts));
        let mut chunk_call = Call {
            input: Buffer::from_view(input.as_source(), dtype),
            output: BufferMut::from_view(output, dtype),
            counts: counts.as_deref(),
            receive_counts: receive_counts.as_deref(),
            input_blocks: &[],
            output_blocks: &[],
            ..*call
        };
        exchange(&mut chunk_call, waiter)?;

        let mut remaining = output.as_source();
        for part in self.iter_output_parts(chunk) {
            // SAFETY: `part` is within the output, and the slot is not reused until `uploaded` completes.
            unsafe { copy_bytes(part, remaining.slice_range(0..part.len()), self.upload_stream)? };
            remaining = remaining.skip_bytes(part.len());
        }
        match (slot, self.upload_stream) {
            (Slot::Pinned { uploaded, .. }, Some(stream)) => uploaded.record_on_stream(stream),
            _ => Ok(()),
        }
    }
}

/// Copies `source` to `destination`. If `stream` is set, one of them is in device memory.
///
/// # Safety
/// If `stream` is set, both buffers must remain valid and unaccessed until it has completed the copy.
pub unsafe fn copy_bytes(destination: Target<'_>, source: Source<'_>, stream: Option<Stream>) -> Result<()> {
    assert!(source.len() <= destination.len());
    match stream {
        // SAFETY: the lengths were checked above, and the caller keeps both buffers valid during the copy.
        Some(stream) => unsafe {
            device::copy_async(destination.as_ptr() as u64, source.as_ptr() as u64, source.len(), stream)
        },
        None => {
            destination.copy_from(source);
            Ok(())
        }
    }
}

/// Runs `body` on `calls` with each GPU send or receive buffer replaced by a full copy in pinned memory.
/// A message cannot be chunked, because the peer may use a host buffer.
pub fn stage_messages<'a, T>(
    device: &Device,
    calls: &mut [Call<'a>],
    waiter: &mut Waiter<'_>,
    body: impl FnOnce(&mut [Call<'_>]) -> Result<T>,
) -> Result<T> {
    let is_staged = |call: &Call<'_>| !call.is_collective() && call.get_stream().is_some();
    let mut memory = device.allocate_pinned(
        calls.iter().filter(|call| is_staged(call)).map(Call::get_byte_count).sum::<usize>().max(1),
    )?;
    let (event, mut unused_memory, mut host_calls) = (device.create_event()?, memory.as_target(), Vec::new());
    let mut copy_and_wait = |destination: Target<'_>, source: Source<'_>, stream: Stream| {
        // SAFETY: the event wait below, or freeing the pinned memory on error, outlasts the copy.
        unsafe { copy_bytes(destination, source, Some(stream))? };
        event.record_on_stream(stream).and_then(|()| wait_for_event(&event, waiter))
    };
    for call in calls.iter_mut() {
        let (dtype, host_buffer) = (
            call.output.dtype(),
            unused_memory.slice_range(0..if is_staged(call) { call.get_byte_count() } else { 0 }),
        );
        unused_memory = unused_memory.skip_bytes(host_buffer.len());
        host_calls.push(match (call.get_stream().filter(|_| is_staged(call)), call.operation) {
            (None, _) => Call { output: BufferMut::from_alias(&call.output), ..*call },
            (Some(stream), Operation::Send) => {
                copy_and_wait(host_buffer, call.input.as_raw_view(), stream)?;
                Call {
                    input: Buffer::from_view(host_buffer.as_source(), dtype)
                        .with_complex(call.input.get_element_type().is_complex),
                    output: BufferMut::from_view(Target::EMPTY, dtype),
                    ..*call
                }
            }
            // Download the receive buffer first, so that a shorter message leaves its tail unchanged.
            (Some(stream), _) => {
                copy_and_wait(host_buffer, call.output.as_raw_view().as_source(), stream)?;
                Call {
                    input: Buffer::from_view(Source::EMPTY, dtype),
                    output: BufferMut::from_view(host_buffer, dtype)
                        .with_complex(call.output.get_element_type().is_complex),
                    ..*call
                }
            }
        });
    }
    let result = body(&mut host_calls)?;
    for (call, host_call) in
        calls.iter().zip(&host_calls).filter(|(call, _)| call.operation == Operation::Receive)
    {
        call.get_stream().into_iter().try_for_each(|stream| {
            copy_and_wait(call.output.as_raw_view(), host_call.output.as_raw_view().as_source(), stream)
        })?;
    }
    Ok(result)
}
