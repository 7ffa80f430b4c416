//! Runs one non-blocking MPI collective on staging buffers.
//!
//! MPI cannot cancel a collective, and may access its buffers after a call has failed. So it never receives
//! the caller's buffers: a `Round` owns staging buffers, and leaks them if the collective is abandoned.

use std::ffi::{c_int, c_void};
use std::mem::DropGuard;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use mpi::ffi;
use ringleader::{Operation, Result, Task};

use crate::context::{MpiContext, check_return_code, record_abandoned_collective};
use crate::conversion::{ElementConversion, to_mpi_op};

/// Contiguous blocks of elements, with the counts and displacements that MPI's vector collectives take.
#[derive(Default)]
struct StagingBuffer {
    words: Vec<u64>,
    counts: Vec<c_int>,
    displacements: Vec<c_int>,
}

impl StagingBuffer {
    /// Sets the counts and displacements from the lengths of `blocks`, and grows the buffer to fit them.
    fn reserve_blocks(&mut self, blocks: &[Range<usize>], conversion: &ElementConversion) {
        self.counts.clear();
        self.displacements.clear();
        let mut total_count = 0;
        for block in blocks {
            self.displacements.push(total_count as c_int);
            self.counts.push(block.len() as c_int);
            total_count += block.len();
        }
        assert!(
            c_int::try_from(total_count).is_ok(),
            "a round has {total_count} elements, expected at most c_int::MAX"
        );
        // Allocate at least one word: Open MPI can mistake an empty buffer's address for MPI_IN_PLACE.
        let word_count = (total_count * conversion.mpi_element_bytes).div_ceil(size_of::<u64>()).max(1);
        self.words.resize(word_count.max(self.words.len()), 0);
    }

    fn get_byte_range(&self, block_index: usize, conversion: &ElementConversion) -> Range<usize> {
        let start = self.displacements[block_index] as usize;
        to_byte_range(&(start..start + self.counts[block_index] as usize), conversion.mpi_element_bytes)
    }
}

fn to_byte_range(elements: &Range<usize>, element_bytes: usize) -> Range<usize> {
    elements.start * element_bytes..elements.end * element_bytes
}

#[derive(Default)]
pub struct Round {
    send_buffer: StagingBuffer,
    receive_buffer: StagingBuffer,
}

impl Round {
    /// Sends `send_ranges` of the task's input, and receives `receive_ranges` of its output.
    ///
    /// # Safety
    /// The ranges must match the task's operation on this rank of `context`: one per rank for a partitioned
    /// buffer, otherwise exactly one, with the lengths that the other ranks expect.
    pub unsafe fn run_collective(
        &mut self,
        task: &mut Task<'_, '_>,
        context: &MpiContext,
        conversion: &ElementConversion,
        (send_ranges, receive_ranges): (&[Range<usize>], &[Range<usize>]),
    ) -> Result<()> {
        self.send_buffer.reserve_blocks(send_ranges, conversion);
        self.receive_buffer.reserve_blocks(receive_ranges, conversion);
        let input = task.input();
        for (index, block) in send_ranges.iter().enumerate().filter(|(_, block)| !block.is_empty()) {
            // SAFETY: a backend receives host buffers, and nothing writes to `input` during this borrow.
            let input = unsafe {
                std::slice::from_raw_parts(input.as_ptr(), input.count() * conversion.user_element_bytes)
            };
            let staging_range = self.send_buffer.get_byte_range(index, conversion);
            (conversion.pack)(
                &input[to_byte_range(block, conversion.user_element_bytes)],
                &mut cast_slice_mut(&mut self.send_buffer.words)[staging_range],
            );
        }

        let comm = context.get_handle()?;
        // An error or a panic abandons the collective, which may still access the staging buffers.
        let mut round = DropGuard::new(&mut *self, |round| {
            std::mem::forget(std::mem::take(round));
            record_abandoned_collective();
        });
        // SAFETY: the ranges match the operation, as this function requires. The staging buffers are kept
        // until the collective completes, or leaked.
        let mut request = unsafe { round.start_collective(task, comm, conversion) }?;
        task.wait_until(|| {
            let mut is_done = 0;
            // SAFETY: `request` is valid until `MPI_Test` reports completion, which ends the wait.
            let code = unsafe { ffi::MPI_Test(&mut request, &mut is_done, ffi::RSMPI_STATUS_IGNORE) };
            check_return_code("MPI_Test", code).map(|()| is_done != 0)
        })?;
        DropGuard::dismiss(round);

        let mut output = task.output();
        let output_bytes = output.count() * conversion.user_element_bytes;
        for (index, block) in receive_ranges.iter().enumerate().filter(|(_, block)| !block.is_empty()) {
            // SAFETY: `output` is a host buffer of `output_bytes` bytes. The input, which may alias it, is no
            // longer borrowed.
            let output = unsafe { std::slice::from_raw_parts_mut(output.as_mut_ptr(), output_bytes) };
            let received_bytes = &cast_slice(&self.receive_buffer.words)
                [self.receive_buffer.get_byte_range(index, conversion)];
            (conversion.unpack)(
                received_bytes,
                &mut output[to_byte_range(block, conversion.user_element_bytes)],
            );
        }
        Ok(())
    }

    /// # Safety
    /// The staging buffers must hold blocks that meet the requirements of [`Self::run_collective`], and must
    /// outlive the returned request.
    unsafe fn start_collective(
        &mut self,
        task: &Task<'_, '_>,
        comm: ffi::MPI_Comm,
        conversion: &ElementConversion,
    ) -> Result<ffi::MPI_Request> {
        let Self { send_buffer, receive_buffer } = self;
        let (send_pointer, receive_pointer): (*mut c_void, *mut c_void) =
            (send_buffer.words.as_mut_ptr().cast(), receive_buffer.words.as_mut_ptr().cast());
        let (send_count, send_counts, send_displacements) =
            (send_buffer.counts[0], send_buffer.counts.as_ptr(), send_buffer.displacements.as_ptr());
        let (receive_count, receive_counts, receive_displacements) =
            (receive_buffer.counts[0], receive_buffer.counts.as_ptr(), receive_buffer.displacements.as_ptr());
        let (datatype, root) = (conversion.datatype, task.root().unwrap_or(0) as c_int);
        let get_op = || to_mpi_op(task.op().expect("a reduction task must have an op"));
        // SAFETY: `reserve_blocks` sized the buffers for every block. This function requires that the
        // counts match the operation and that the buffers outlive the request.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            let request_pointer = &raw mut request;
            let code = match task.operation() {
                Operation::AllReduce => ffi::MPI_Iallreduce(
                    send_pointer,
                    receive_pointer,
                    send_count,
                    datatype,
                    get_op(),
                    comm,
                    request_pointer,
                ),
                Operation::Reduce => ffi::MPI_Ireduce(
                    send_pointer,
                    receive_pointer,
                    send_count,
                    datatype,
                    get_op(),
                    root,
                    comm,
                    request_pointer,
                ),
                Operation::ReduceScatter => ffi::MPI_Ireduce_scatter(
                    send_pointer,
                    receive_pointer,
                    send_counts,
                    datatype,
                    get_op(),
                    comm,
                    request_pointer,
                ),
                Operation::Broadcast if send_count > 0 => {
                    ffi::MPI_Ibcast(send_pointer, send_count, datatype, root, comm, request_pointer)
                }
                Operation::Broadcast => {
                    ffi::MPI_Ibcast(receive_pointer, receive_count, datatype, root, comm, request_pointer)
                }
                Operation::AllGather => ffi::MPI_Iallgatherv(
                    send_pointer,
                    send_count,
                    datatype,
                    receive_pointer,
                    receive_counts,
                    receive_displacements,
                    datatype,
                    comm,
                    request_pointer,
                ),
                Operation::Gather => ffi::MPI_Igatherv(
                    send_pointer,
                    send_count,
                    datatype,
                    receive_pointer,
                    receive_counts,
                    receive_displacements,
                    datatype,
                    root,
                    comm,
                    request_pointer,
                ),
                Operation::Scatter => ffi::MPI_Iscatterv(
                    send_pointer,
                    send_counts,
                    send_displacements,
                    datatype,
                    receive_pointer,
                    receive_count,
                    datatype,
                    root,
                    comm,
                    request_pointer,
                ),
                Operation::AllToAll => ffi::MPI_Ialltoallv(
                    send_pointer,
                    send_counts,
                    send_displacements,
                    datatype,
                    receive_pointer,
                    receive_counts,
                    receive_displacements,
                    datatype,
                    comm,
                    request_pointer,
                ),
                operation => unreachable!("{operation} has no MPI collective"),
            };
            check_return_code(task.operation(), code).map(|()| request)
        }
    }
}
