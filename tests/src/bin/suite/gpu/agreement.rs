//! Ranks that make different calls on GPU buffers.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ringleader::cuda::cudarc::driver::CudaSlice;
use ringleader::{Buffer, BufferMut, Call, Communicator, Op, cuda};
use ringleader_tests::wait_until;

use super::{add_gpu_tests, join_with_gpu, run_gpu_job, run_on_both_backends};
use crate::TestRegistry;

pub fn register_tests(tests: &mut TestRegistry) {
    add_gpu_tests(tests, "mismatched_calls_abort_nccl", |gpus| run_gpu_job(gpus, 2, run_mismatched_calls));
    add_gpu_tests(tests, "mismatched_counts_and_complex_flags_fail", |gpus| {
        run_on_both_backends(gpus, run_mismatched_counts)
    });
    add_gpu_tests(tests, "overlapping_threads_fail_the_group", |gpus| {
        run_on_both_backends(gpus, run_overlapping_threads)
    });
}

fn run_mismatched_calls() -> Result<()> {
    let (comm, _, stream) = join_with_gpu()?;
    let (is_rank_0, mut data) = (comm.rank() == 0, stream.alloc_zeros::<f32>(1 << 20)?);
    let mut assert_call_fails =
        |name: &str,
         fragment: &str,
         call: &dyn Fn(&Communicator, &mut CudaSlice<f32>) -> ringleader::Result<()>| {
            let group = comm.group(name, 0..2)?.unwrap();
            let gpu = group.gpu()?.unwrap();
            comm.barrier()?;
            let started = Instant::now();
            let result =
                call(&group, &mut data).and_then(|()| gpu.completion().wait()).and_then(|()| group.barrier());
            ensure!(
                result.as_ref().is_err_and(|error| error.to_string().contains(fragment)),
                "expected {fragment:?}, but got {result:?}"
            );
            stream.synchronize()?;
            ensure!(started.elapsed() < Duration::from_secs(1), "{name} took {:?}", started.elapsed());
            ensure!(group.close().is_err());
            Ok(comm.barrier()?)
        };
    assert_call_fails("count", "1000 x f32, sum, on a GPU", &|group, data| {
        group.all_reduce(
            &mut cuda::write(&mut data.slice_mut(..if is_rank_0 { 1000 } else { 1 << 20 }), &stream),
            Op::Sum,
        )
    })?;
    assert_call_fails("op", "max", &|group, data| {
        group.all_reduce(&mut cuda::write(data, &stream), if is_rank_0 { Op::Sum } else { Op::Max })
    })?;
    assert_call_fails("memory", "on a GPU", &|group, data| match is_rank_0 {
        true => group.all_reduce(&mut cuda::write(data, &stream), Op::Sum),
        false => group.all_reduce(&mut vec![0.0f32; 1 << 20], Op::Sum),
    })?;
    assert_call_fails("tag", "with tag 1, but rank 1 expected 1048576 x f32 with tag 2", &|group, data| {
        match is_rank_0 {
            true => group.send(&cuda::read(data, &stream), 1, 1),
            false => group.receive(&mut cuda::write(data, &stream), 0, 2).map(drop),
        }
    })?;
    assert_call_fails("deadline", "never arrived", &|group, data| match is_rank_0 {
        true => group.run(
            Call::all_reduce(&mut cuda::write(data, &stream), Op::Sum).timeout(Duration::from_millis(300)),
        ),
        false => group.receive(&mut [0u8], 0, 0).map(drop),
    })
}

fn run_mismatched_counts() -> Result<()> {
    let (comm, _, stream) = join_with_gpu()?;
    let (input, mut output) = (stream.alloc_zeros::<f32>(8)?, stream.alloc_zeros::<f32>(8)?);
    for name in ["all_to_all", "long message", "complex message", "complex collective"] {
        let group = comm.group(name, 0..2)?.unwrap();
        group.gpu()?;
        comm.barrier()?;
        let (source, mut target) = (cuda::read(&input, &stream), output.as_view_mut());
        let is_rank_0 = comm.rank() == 0;
        let result = match (name, is_rank_0) {
            ("all_to_all", _) => group.run(
                Call::all_to_all(&source, &mut cuda::write(&mut target.slice_mut(..7), &stream))
                    .counts(&[4, 4])
                    .receive_counts(if is_rank_0 { &[4, 3] } else { &[3, 4] }),
            ),
            ("complex collective", _) => group.all_reduce(
                BufferMut::from(&mut cuda::write(&mut target, &stream)).with_complex(is_rank_0),
                Op::Sum,
            ),
            (_, true) => group.send(Buffer::from(&source).with_complex(name == "complex message"), 1, 0),
            (_, false) => {
                let count = if name == "long message" { 6 } else { 8 };
                group.receive(&mut cuda::write(&mut target.slice_mut(..count), &stream), 0, 0).map(drop)
            }
        };
        let result = result.and_then(|()| group.barrier());
        ensure!(
            result.as_ref().is_err_and(|error| error.to_string().contains("disagree")),
            "{name}: expected a mismatch, but got {result:?}"
        );
        ensure!(group.close().is_err());
    }
    Ok(comm.barrier()?)
}

/// One thread of rank 0 waits in a barrier that rank 1 never enters, while another makes a call on the GPU.
fn run_overlapping_threads() -> Result<()> {
    let (comm, _, stream) = join_with_gpu()?;
    let (group, mut values) = (comm.group("threads", 0..2)?.unwrap(), stream.alloc_zeros::<f32>(8)?);
    group.gpu()?;
    comm.barrier()?;
    if comm.rank() == 0 {
        std::thread::scope(|scope| {
            let barrier_thread = scope.spawn(|| group.barrier());
            wait_until("the barrier has started", || (group.status().active_calls > 0).then_some(()))?;
            let result = group.all_reduce(&mut cuda::write(&mut values, &stream), Op::Sum);
            ensure!(result.is_err_and(|error| error.to_string().contains("two threads")));
            ensure!(barrier_thread.join().unwrap().is_err());
            Ok(())
        })?;
    }
    Ok(comm.barrier()?)
}
