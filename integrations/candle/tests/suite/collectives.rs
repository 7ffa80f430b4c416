//! Compares each collective with the equivalent single-process computation in candle.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use libtest_mimic::{Completion, Trial};
use ringleader::{Communicator, Op};
use ringleader_candle::{Collectives, share, shares};
use ringleader_tests::{Process, make_rank_command};

use crate::{assert_close, assert_fails, launch_job, make_rank_trial, make_seeded_tensor};

pub fn list_trials() -> Vec<Trial> {
    vec![
        make_rank_trial(
            "collectives::match_reference_for_all_layouts_and_dimensions",
            &[1, 2, 3, 4],
            run_all_layouts_and_dimensions,
        ),
        make_rank_trial("collectives::match_reference_for_all_dtypes", &[3], run_all_dtypes),
        make_rank_trial("collectives::in_place_call_modifies_only_the_view", &[3], run_in_place_on_view),
        make_rank_trial("collectives::contiguous_tensors_are_not_copied", &[2], run_allocation_checks),
        make_rank_trial("collectives::invalid_arguments_are_rejected", &[2], run_invalid_arguments),
        make_rank_trial("collectives::mismatched_calls_fail_on_all_ranks", &[2], run_mismatched_calls),
        make_rank_trial("collectives::concurrent_messages_keep_their_shapes", &[2], run_concurrent_messages),
        Trial::ignorable_test("collectives::match_reference_on_cuda", || {
            if !cfg!(feature = "cuda") || ringleader::cuda::device_count() == 0 {
                return Ok(Completion::ignored_with("skipped: needs a GPU and the `cuda` feature"));
            }
            launch_job(2, "auto", &make_rank_command(run_cuda_collectives, ()))
                .and_then(Process::assert_success)?;
            Ok(Completion::Completed)
        }),
    ]
}

/// Returns a pseudorandom f32 tensor with integer values, so that sums are exact.
fn make_integer_tensor(rank: usize, dims: &[usize]) -> Result<Tensor> {
    Ok(((make_seeded_tensor(rank, dims)? + 1.0)? * 500.0)?.round()?)
}

fn run_all_layouts_and_dimensions() -> Result<()> {
    let layouts: [fn(usize) -> Result<Tensor>; 7] = [
        |rank| make_integer_tensor(rank, &[12, 24, 12]),
        |rank| Ok(make_integer_tensor(rank, &[17, 12, 5])?.narrow(0, 3, 12)?),
        |rank| Ok(make_integer_tensor(rank, &[12, 2, 24])?.transpose(0, 2)?),
        |rank| Ok(make_integer_tensor(rank, &[3, 20, 12])?.narrow(1, 7, 12)?),
        |rank| Ok(make_integer_tensor(rank, &[1, 12])?.broadcast_as((12, 12))?),
        |rank| make_integer_tensor(rank, &[12, 0, 1]),
        |rank| make_integer_tensor(rank, &[]),
    ];
    let comm = ringleader::join()?;
    for make_input in layouts {
        let inputs: Vec<_> = (0..comm.size()).map(make_input).collect::<Result<_>>()?;
        check_collectives(&comm, &inputs)?;
    }
    Ok(())
}

fn run_cuda_collectives() -> Result<()> {
    let comm = ringleader::join()?;
    let device =
        Device::new_cuda(comm.gpu()?.expect("the test runs only if a GPU is present").context().ordinal())?;
    let make_offset_view =
        |rank| anyhow::Ok(make_integer_tensor(rank, &[9, 5, 4])?.to_device(&device)?.narrow(0, 3, 6)?);
    check_collectives(&comm, &[make_offset_view(0)?, make_offset_view(1)?])?;
    Ok(comm.close()?)
}

/// Checks every collective, with `inputs[r]` as the input of rank `r`.
fn check_collectives(comm: &Communicator, inputs: &[Tensor]) -> Result<()> {
    let (rank, world_size, local_input) = (comm.rank(), comm.size(), &inputs[comm.rank()]);
    let original_input = local_input.copy()?;
    let sum = inputs[1..].iter().try_fold(inputs[0].clone(), |sum, next| sum + next)?;
    let maximum = inputs[1..].iter().try_fold(inputs[0].clone(), |maximum, next| maximum.maximum(next))?;
    assert_close(&local_input.all_reduce(comm, Op::Sum)?, &sum, 0.0)?;
    assert_close(&local_input.all_reduce(comm, Op::Max)?, &maximum, 0.0)?;
    assert_close(&local_input.broadcast(comm, world_size - 1)?, &inputs[world_size - 1], 0.0)?;
    if rank > 0 {
        assert_close(&Tensor::receive(comm, rank - 1, 5, local_input.device())?, &inputs[rank - 1], 0.0)?;
    }
    if rank + 1 < world_size {
        local_input.send(comm, rank + 1, 5)?;
    }

    for (dim, &size) in local_input.dims().iter().enumerate() {
        assert_close(&local_input.all_gather(comm, dim)?, &Tensor::cat(inputs, dim)?, 0.0)?;
        let (local_range, sizes) = (share(size, comm), shares(size, comm));
        let narrow_to_shard = |tensor: &Tensor| tensor.narrow(dim, local_range.start, local_range.len());
        assert_close(&narrow_to_shard(&sum)?.all_gather_uneven(comm, dim, &sizes)?, &sum, 0.0)?;
        assert_close(
            &local_input.reduce_scatter_uneven(comm, Op::Sum, dim, &sizes)?,
            &narrow_to_shard(&sum)?,
            0.0,
        )?;
        if size % world_size == 0 {
            assert_close(&local_input.reduce_scatter(comm, Op::Max, dim)?, &narrow_to_shard(&maximum)?, 0.0)?;
            let expected_chunks = inputs.iter().map(narrow_to_shard).collect::<Result<Vec<_>, _>>()?;
            for join_dim in 0..local_input.rank() {
                assert_close(
                    &local_input.all_to_all(comm, dim, join_dim)?,
                    &Tensor::cat(&expected_chunks, join_dim)?,
                    0.0,
                )?;
            }
        }
    }
    assert_close(local_input, &original_input, 0.0)
}

fn run_all_dtypes() -> Result<()> {
    use DType::{BF16, F8E4M3, F16, F32, F64, I16, I32, I64, U8, U32};
    let comm = ringleader::join()?;
    for dtype in [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3] {
        let make_small_input =
            |rank| anyhow::Ok((make_integer_tensor(rank, &[6, 3])? / 250.0)?.floor()?.to_dtype(dtype)?);
        check_collectives(&comm, &(0..comm.size()).map(make_small_input).collect::<Result<Vec<_>>>()?)?;
    }
    Ok(())
}

fn run_in_place_on_view() -> Result<()> {
    let comm = ringleader::join()?;
    let rank = comm.rank() as f32;
    let rows = Tensor::full(rank, (4, 2), &Device::Cpu)?.contiguous()?;
    rows.get(1)?.all_reduce_in_place(&comm, Op::Sum)?;
    rows.get(2)?.broadcast_in_place(&comm, 1)?;
    assert_eq!(rows.to_vec2::<f32>()?, [[rank; 2], [3.0; 2], [1.0; 2], [rank; 2]]);
    Ok(())
}

thread_local! {
    static ALLOCATED_BYTES: Cell<usize> = const { Cell::new(0) };
}

struct CountingAllocator;

// SAFETY: all allocation is delegated to `System`, which implements the `GlobalAlloc` contract.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get() + layout.size());
        // SAFETY: `layout` has a nonzero size, as `GlobalAlloc::alloc` requires.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` was returned by `System.alloc` for `layout`, as `GlobalAlloc::dealloc` requires.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn run_allocation_checks() -> Result<()> {
    const MIB: usize = 1 << 20;
    let comm = ringleader::join()?;
    let local_input = Tensor::zeros((3, 1, 8 * MIB), DType::U8, &Device::Cpu)?.get(1)?;
    let measure_allocated_mib = |call: &dyn Fn() -> candle_core::Result<()>| {
        call()?; // Warm-up: the first call allocates the scratch buffers.
        let initial_bytes = ALLOCATED_BYTES.get();
        call().map(|()| (ALLOCATED_BYTES.get() - initial_bytes) / MIB)
    };
    assert_eq!(measure_allocated_mib(&|| local_input.all_reduce_in_place(&comm, Op::Sum))?, 0);
    assert_eq!(measure_allocated_mib(&|| local_input.broadcast_in_place(&comm, 0))?, 0);
    // Out-of-place calls allocate only their output.
    assert_eq!(measure_allocated_mib(&|| local_input.all_reduce(&comm, Op::Sum).map(drop))?, 8);
    assert_eq!(measure_allocated_mib(&|| local_input.all_gather(&comm, 1).map(drop))?, 16);
    assert_eq!(
        measure_allocated_mib(&|| local_input.reduce_scatter(&comm, Op::Sum, D::Minus1).map(drop))?,
        4
    );
    assert_eq!(measure_allocated_mib(&|| local_input.all_to_all(&comm, 1, 1).map(drop))?, 8);
    Ok(())
}

fn run_invalid_arguments() -> Result<()> {
    let comm = ringleader::join()?;
    let local_input = make_integer_tensor(0, &[3, 4])?;
    assert_fails(local_input.all_gather(&comm, 2), "out of range");
    assert_fails(
        local_input.all_gather_uneven(&comm, 0, &[3]),
        "has 1 entries, expected one for each of 2 ranks",
    );
    assert_fails(
        local_input.reduce_scatter_uneven(&comm, Op::Sum, 0, &[1, 1]),
        "dimension 0 of [3, 4] must be 2",
    );
    assert_fails(local_input.all_gather_uneven(&comm, 0, &[usize::MAX; 2]), "must fit in usize");
    assert_fails(local_input.reduce_scatter(&comm, Op::Sum, 0), "not divisible by the world size 2");
    assert_fails(local_input.all_to_all(&comm, 0, 1), "not divisible by the world size 2");
    assert_fails(local_input.all_reduce(&comm, Op::Xor), "not defined for f32");
    assert_fails(local_input.broadcast(&comm, 2), "root 2 is out of range");
    assert_fails(local_input.t()?.all_reduce_in_place(&comm, Op::Sum), "must be contiguous");
    let non_leaf = candle_core::Var::from_tensor(&local_input)?.exp()?;
    assert_fails(non_leaf.all_reduce_in_place(&comm, Op::Sum), "detach it");
    comm.send(&[0u64, 1], 1 - comm.rank(), 0)?;
    assert_fails(Tensor::receive(&comm, 1 - comm.rank(), 0, &Device::Cpu), "is not a tensor");
    assert_close(&local_input.all_reduce(&comm, Op::Mean)?, &local_input, 0.0)
}

/// Threads use one tag for tensors with equal element counts. Each tensor's elements equal its row count.
fn run_concurrent_messages() -> Result<()> {
    let comm = ringleader::join()?;
    let exchange_tensors = |row_count: usize| -> Result<()> {
        for _ in 0..200 {
            if comm.rank() == 0 {
                Tensor::full(row_count as u32, (row_count, 12 / row_count), &Device::Cpu)?
                    .send(&comm, 1, 7)?;
            } else {
                let received = Tensor::receive(&comm, 0, 7, &Device::Cpu)?;
                assert_eq!(received.flatten_all()?.to_vec1::<u32>()?, [received.dim(0)? as u32; 12]);
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|row_count| scope.spawn(move || exchange_tensors(row_count)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    Ok(comm.close()?)
}

fn run_mismatched_calls() -> Result<()> {
    let comm = ringleader::join()?;
    let (rank, square) = (comm.rank(), make_integer_tensor(0, &[2, 2])?);
    let create_group = |name| comm.group(name, 0..2).map(Option::unwrap);
    let local_input = make_integer_tensor(0, &[[2, 3], [3, 2]][rank])?;
    assert_fails(local_input.all_reduce(&create_group("shape")?, Op::Sum), "layout");
    assert_fails(square.all_gather(&create_group("dimension")?, rank), "layout");

    // A call that is rejected on rank 0 must not let rank 1's call match rank 0's next call.
    let rejected_group = create_group("rejected")?;
    if rank == 0 {
        assert_fails(square.all_gather(&rejected_group, 9), "out of range");
    }
    assert_fails(square.all_gather(&rejected_group, 0), "all_gather #");
    Ok(())
}
