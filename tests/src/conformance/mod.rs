//! The conformance suite: checks every operation and dtype element by element against a serial reference.
//! All ranks of a group must run it together. It panics at the first mismatch.

mod collectives;
mod composite;
mod extremes;
mod groups;
mod messages;
mod reference;

use ringleader::{Algorithm, Buffer, BufferMut, Communicator, DType, Op, Result};
use strum::VariantArray;

pub use collectives::CollectiveCase;
pub use extremes::check_extreme_values;
pub use reference::{compute_reduction, generate_elements};

/// The kind of memory in which a call's buffers are allocated.
pub trait BufferMemory {
    /// Copies `input` and `output` into buffers, runs `call` on them, and copies the result back to `output`.
    fn with_buffers(
        &self,
        dtype: DType,
        input: &[u8],
        output: &mut [u8],
        call: &mut dyn FnMut(Buffer<'_>, BufferMut<'_>) -> Result<()>,
    ) -> Result<()>;

    /// Whether NCCL performs reductions on this memory, so that results need a rounding tolerance.
    fn uses_nccl(&self) -> bool {
        false
    }
}

/// Host memory at an odd address, surrounded by guard bytes that a call must not modify.
pub struct UnalignedHostMemory;

impl BufferMemory for UnalignedHostMemory {
    fn with_buffers(
        &self,
        dtype: DType,
        input: &[u8],
        output: &mut [u8],
        call: &mut dyn FnMut(Buffer<'_>, BufferMut<'_>) -> Result<()>,
    ) -> Result<()> {
        const GUARD_BYTES: [u8; 3] = [0xa5; 3];
        let (source, mut target) =
            ([&GUARD_BYTES[..1], input].concat(), [&GUARD_BYTES, &*output, &GUARD_BYTES].concat());
        let output_range = GUARD_BYTES.len()..GUARD_BYTES.len() + output.len();
        call(
            Buffer::from_bytes(&source[1..], dtype)?,
            BufferMut::from_bytes(&mut target[output_range.clone()], dtype)?,
        )?;
        assert!(
            target.starts_with(&GUARD_BYTES) && target.ends_with(&GUARD_BYTES),
            "the call overwrote the guard bytes around `output`"
        );
        assert!(source[1..] == *input, "the call modified `input`");
        output.copy_from_slice(&target[output_range]);
        Ok(())
    }
}

/// Checks collectives with every algorithm, composite calls, point-to-point calls and groups, on host memory.
pub fn check_all_operations(comm: &Communicator) -> Result<()> {
    for &algorithm in Algorithm::VARIANTS {
        let mut comm = comm.clone();
        comm.set_algorithm(algorithm);
        check_collectives(&comm, &UnalignedHostMemory)?;
    }
    check_extreme_values(comm, &UnalignedHostMemory)?;
    composite::check_composite_calls(comm)?;
    messages::check_point_to_point(comm)?;
    groups::check_groups(comm)
}

/// Checks every collective, with even and uneven counts, for every dtype and reduction op.
pub fn check_collectives(comm: &Communicator, memory: &dyn BufferMemory) -> Result<()> {
    let world_size = comm.size();
    let mut seed = 0;
    let mut make_case = |dtype, count| {
        seed += 1;
        CollectiveCase { comm, memory, dtype, count, seed }
    };
    for &dtype in DType::VARIANTS {
        for count in [0, 1, world_size + 1, 1009] {
            make_case(dtype, count).check_data_movement()?;
        }
        for (op_index, &op) in Op::VARIANTS.iter().enumerate().filter(|&(_, &op)| dtype.supports(op)) {
            for count in [[0, 1, world_size - 1, world_size + 1][op_index % 4], 211] {
                make_case(dtype, count).check_reductions(op)?;
            }
        }
    }
    // The size exceeds every chunk, slot and scratch buffer size, and is not a multiple of any of them.
    let get_large_count = |dtype: DType| 2_400_011 / dtype.size() / world_size;
    make_case(DType::F32, get_large_count(DType::F32)).check_data_movement()?;
    for (dtype, op) in
        [(DType::F32, Op::Mean), (DType::Bf16, Op::Sum), (DType::F16, Op::Mean), (DType::I64, Op::Mean)]
    {
        make_case(dtype, get_large_count(dtype)).check_reductions(op)?;
    }
    Ok(())
}
