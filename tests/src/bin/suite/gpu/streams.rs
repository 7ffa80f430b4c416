//! The order of calls on CUDA streams, and their completion.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ringleader::cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use ringleader::{Communicator, Op, cuda};

use super::{add_gpu_tests, block_stream, join_with_gpu, run_gpu_job, run_on_both_backends};
use crate::TestRegistry;

pub fn register_tests(tests: &mut TestRegistry) {
    add_gpu_tests(tests, "calls_are_stream_ordered_and_nonblocking", |gpus| {
        run_gpu_job(gpus, 2, run_stream_ordering_checks)
    });
    add_gpu_tests(tests, "per_thread_stream_is_ordered", |gpus| {
        run_on_both_backends(gpus, run_on_per_thread_stream)
    });
    add_gpu_tests(tests, "slice_of_another_context_value_is_ordered", |gpus| {
        run_on_both_backends(gpus, run_on_untracked_slice)
    });
    add_gpu_tests(tests, "completion_ignores_later_calls", |gpus| {
        run_gpu_job(gpus, 2, run_completion_before_later_call)
    });
    add_gpu_tests(tests, "completion_handles_are_bounded", |gpus| run_gpu_job(gpus, 1, run_many_completions));
}

fn run_stream_ordering_checks() -> Result<()> {
    let (comm, gpu, compute_stream) = join_with_gpu()?;
    // Disable cudarc's implicit synchronization, so that only Ringleader's stream ordering is tested.
    // SAFETY: `Gpu::after` and `Gpu::before` explicitly order every cross-stream buffer access below.
    unsafe { gpu.context().disable_event_tracking() };
    let (input, mut bucket, mut result) = (
        compute_stream.clone_htod(&[3.0f32; 512])?,
        compute_stream.alloc_zeros::<f32>(512)?,
        compute_stream.alloc_zeros::<f32>(512)?,
    );
    // Warm up: the first call establishes the NCCL connections.
    comm.all_reduce(&mut cuda::write(&mut bucket, &compute_stream), Op::Sum)?;
    comm.wait_all()?;

    let release_sender = block_stream(&compute_stream)?;
    compute_stream.memcpy_dtod(&input, &mut bucket)?;
    gpu.after(&compute_stream)?;
    (0..3).try_for_each(|_| comm.all_reduce(&mut cuda::write(&mut bucket, gpu.stream()), Op::Sum))?;
    gpu.before(&compute_stream)?;
    compute_stream.memcpy_dtod(&bucket, &mut result)?;
    let completion = gpu.completion();
    ensure!(!completion.wait_for(Duration::from_millis(200)) && comm.status().active_calls > 0);

    // The barrier must also wait for the stream of rank 1, which is released 600 ms later.
    let started = Instant::now();
    let delay = Duration::from_millis(if comm.rank() == 0 { 0 } else { 600 });
    std::thread::spawn(move || (std::thread::sleep(delay), drop(release_sender)));
    comm.barrier()?;
    ensure!(started.elapsed() > Duration::from_millis(300));
    completion.wait()?;
    ensure!(compute_stream.clone_dtoh(&result)? == [24.0; 512]);
    Ok(())
}

/// Blocks `stream` for long enough that work which is not ordered after it runs first.
fn delay_stream(stream: &CudaStream) -> Result<()> {
    let release_sender = block_stream(stream)?;
    std::thread::spawn(move || (std::thread::sleep(Duration::from_millis(200)), drop(release_sender)));
    Ok(())
}

/// Checks that `all_reduce` follows a delayed write on `stream`, and precedes a read on it.
fn check_ordered_on(
    comm: &Communicator,
    stream: &Arc<CudaStream>,
    all_reduce: impl Fn(&mut CudaSlice<f32>) -> ringleader::Result<()>,
) -> Result<()> {
    let (input, mut values) = (stream.clone_htod(&[3.0f32; 8])?, stream.alloc_zeros::<f32>(8)?);
    // The first call establishes the NCCL connections.
    all_reduce(&mut values)?;
    comm.barrier()?;
    if comm.rank() == 0 {
        delay_stream(stream)?;
    }
    stream.memcpy_dtod(&input, &mut values)?;
    all_reduce(&mut values)?;
    let sums = stream.clone_dtoh(&values)?;
    ensure!(sums == [6.0; 8], "{sums:?}");
    Ok(comm.wait_all()?)
}

fn run_on_per_thread_stream() -> Result<()> {
    let (comm, gpu, _) = join_with_gpu()?;
    // SAFETY: every access is on the per-thread stream, as in candle.
    unsafe { gpu.context().disable_event_tracking() };
    let stream = gpu.context().per_thread_stream();
    let all_reduce =
        |values: &mut CudaSlice<f32>| comm.all_reduce(&mut cuda::write(values, &stream), Op::Sum);
    check_ordered_on(&comm, &stream, all_reduce)?;
    check_ordered_on(&comm, &stream, |values| {
        std::thread::scope(|scope| scope.spawn(|| all_reduce(values)).join().unwrap())
    })
}

/// cudarc does not track a slice whose `CudaContext` value has created no stream.
fn run_on_untracked_slice() -> Result<()> {
    let (comm, gpu, _) = join_with_gpu()?;
    let stream = CudaContext::new(gpu.context().ordinal())?.default_stream();
    check_ordered_on(&comm, &stream, |values| {
        comm.all_reduce(&mut cuda::write(values, gpu.stream()), Op::Sum)
    })
}

/// Rank 1 makes its second call only after rank 0 has seen the first complete.
fn run_completion_before_later_call() -> Result<()> {
    let (comm, gpu, stream) = join_with_gpu()?;
    let mut values = stream.alloc_zeros::<f32>(8)?;
    let mut all_reduce = || comm.all_reduce(&mut cuda::write(&mut values, &stream), Op::Sum);
    all_reduce()?;
    comm.barrier()?;
    delay_stream(&stream)?;
    all_reduce()?;
    let completion = gpu.completion();
    if comm.rank() == 0 {
        all_reduce()?;
        ensure!(completion.wait_for(Duration::from_secs(20)));
        comm.send(&[0u8], 1, 0)?;
    } else {
        comm.receive(&mut [0u8], 0, 0)?;
        all_reduce()?;
    }
    Ok(comm.close()?)
}

fn run_many_completions() -> Result<()> {
    let (comm, gpu, stream) = join_with_gpu()?;
    let mut values = stream.alloc_zeros::<f32>(8)?;
    comm.all_reduce(&mut cuda::write(&mut values, &stream), Op::Sum)?;
    let release_sender = block_stream(&stream)?;
    comm.all_reduce(&mut cuda::write(&mut values, &stream), Op::Sum)?;
    // Dropped handles do not count.
    ensure!((0..5000).all(|_| !gpu.completion().is_done()));
    let mut handles: Vec<_> = (0..=4096).map(|_| gpu.completion()).collect();
    drop(release_sender);
    ensure!(handles.pop().unwrap().wait().is_err_and(|error| error.to_string().contains("4096 completion")));
    Ok(handles.into_iter().try_for_each(|handle| handle.wait())?)
}
