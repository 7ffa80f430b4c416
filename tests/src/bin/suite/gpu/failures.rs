//! Dead ranks, aborted kernels and errors of NCCL.

use std::time::Duration;

use anyhow::{Result, ensure};
use ringleader::{Call, Op, cuda};
use ringleader_tests::{Cluster, Gpus, RankProgram, assert_all_succeed, get_rank_arguments};
use rustix::process::Signal;

use super::{add_gpu_tests, block_stream, join_with_gpu};
use crate::TestRegistry;
use crate::failures::{assert_survivors_report_death, make_signal_sender, wait_for_progress};

pub fn register_tests(tests: &mut TestRegistry) {
    add_gpu_tests(
        tests,
        "kill_during_collective_unblocks_all_streams",
        kill_during_collective_unblocks_all_streams,
    );
    add_gpu_tests(tests, "elastic_job_recreates_nccl_communicator", elastic_job_recreates_nccl_communicator);
    add_gpu_tests(
        tests,
        "aborted_kernel_is_reported_by_every_method",
        aborted_kernel_is_reported_by_every_method,
    );
    tests.add_test("mock::nccl_errors_are_reported", nccl_errors_are_reported);
    tests.add_test(
        "mock::error_behind_the_communicator_lock_is_reported",
        error_behind_the_communicator_lock_is_reported,
    );
}

fn kill_during_collective_unblocks_all_streams(gpus: &Gpus) -> Result<()> {
    let run_rank = || {
        let (comm, _, stream) = join_with_gpu()?;
        let mut values = stream.alloc_zeros::<f32>(1 << 18)?;
        loop {
            comm.all_reduce(&mut cuda::write(&mut values, &stream), Op::Sum)?;
            // Synchronize directly, like a framework that is unaware of the watchdog.
            stream.synchronize()?;
            comm.wait_all()?;
            println!("round");
        }
    };
    let cluster = Cluster::new(1)?.with_env("RINGLEADER_DEAD_AFTER", 600);
    assert_survivors_report_death(
        gpus.spawn_job(&cluster, &[3], (), run_rank)?,
        1,
        make_signal_sender(Signal::KILL),
        "during all_reduce #",
    )
}

fn elastic_job_recreates_nccl_communicator(gpus: &Gpus) -> Result<()> {
    let cluster =
        Cluster::new(1)?.with_env("RINGLEADER_WORLD_SIZE", "2:3").with_env("RINGLEADER_DEAD_AFTER", 30);
    let mut ranks = gpus.spawn_job(&cluster, &[3], (), || {
        let (mut comm, _, stream) = join_with_gpu()?;
        loop {
            let (sums, world_size) = comm.step(&mut (), |comm, ()| {
                let mut values = stream.clone_htod(&[1u32; 4096])?;
                comm.all_reduce(&mut cuda::write(&mut values, &stream), Op::Sum)?;
                anyhow::Ok((stream.clone_dtoh(&values)?, comm.status().uses_nccl.then_some(comm.size())))
            })?;
            ensure!(sums.iter().all(|&sum| Some(sum as usize) == world_size));
            println!("round of {}", sums[0]);
        }
    })?;
    ranks.iter_mut().try_for_each(|rank| rank.wait_for_line("round of 3").map(drop))?;
    drop(ranks.remove(0));
    ranks.iter_mut().try_for_each(|rank| rank.wait_for_line("round of 2").map(drop))?;
    wait_for_progress(&mut ranks)
}

/// Rank 0's call times out, and the abort releases its stream.
fn aborted_kernel_is_reported_by_every_method(gpus: &Gpus) -> Result<()> {
    let run_rank = || {
        let (mut comm, gpu, stream) = join_with_gpu()?;
        let mut values = stream.alloc_zeros::<f32>(8)?;
        comm.all_reduce(&mut cuda::write(&mut values, &stream), Op::Sum)?;
        comm.barrier()?;
        if comm.rank() == 1 {
            ensure!(comm.receive(&mut [0u8], 0, 0).is_err());
            return Ok(());
        }
        let timeout = Duration::from_millis(500);
        comm.run(Call::all_reduce(&mut cuda::write(&mut values, &stream), Op::Sum).timeout(timeout))?;
        stream.synchronize()?;
        let result = match get_rank_arguments::<String>().as_str() {
            "check_calls" => comm.check_calls(),
            "wait_all" => comm.wait_all(),
            "completion" => gpu.completion().wait(),
            "commit" => comm.commit(),
            "close" => comm.close(),
            _ => return Ok(()),
        };
        ensure!(result.is_err());
        Ok(())
    };
    for method in ["check_calls", "wait_all", "completion", "commit", "close", "none"] {
        let cluster = Cluster::new(1)?;
        let mut ranks = gpus.spawn_job(&cluster, &[2], method, run_rank)?;
        if method == "none" {
            let (status, output) = ranks.remove(0).wait_for_exit()?;
            ensure!(status.code() == Some(1) && output.contains("all_reduce"), "{status}: {output}");
        }
        assert_all_succeed(ranks)?;
    }
    Ok(())
}

fn run_with_fault(fault: &str, program: RankProgram) -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("MOCK_NCCL_FAULT", fault);
    assert_all_succeed(Gpus::create_mock()?.spawn_job(&cluster, &[1], fault, program)?).map(drop)
}

fn nccl_errors_are_reported() -> Result<()> {
    let run_rank = || {
        let (comm, _, stream) = join_with_gpu()?;
        let (fault, mut values) = (get_rank_arguments::<String>(), stream.alloc_zeros::<f32>(8)?);
        comm.all_reduce(&mut cuda::write(&mut values, &stream), Op::Sum)?;
        stream.synchronize()?;
        let result = if fault == "kernel" { comm.wait_all() } else { comm.close() };
        ensure!(result.is_err_and(|error| error.to_string().contains(&format!("injected {fault} fault"))));
        Ok(())
    };
    ["kernel", "finalize", "abort"].into_iter().try_for_each(|fault| run_with_fault(fault, run_rank))
}

fn error_behind_the_communicator_lock_is_reported() -> Result<()> {
    run_with_fault("kernel", || {
        let (comm, gpu, stream) = join_with_gpu()?;
        let mut values = stream.alloc_zeros::<f32>(8)?;
        let release_sender = block_stream(&stream)?;
        comm.all_reduce(&mut cuda::write(&mut values, &stream), Op::Sum)?;
        let completion = gpu.completion();
        let completed_while_locked = gpu.with_nccl(|_| {
            drop(release_sender);
            stream.synchronize().map(|()| completion.wait_for(Duration::from_millis(100)))
        })?;
        ensure!(!completed_while_locked.unwrap()?);
        ensure!(completion.wait().is_err_and(|error| error.to_string().contains("injected kernel fault")));
        Ok(())
    })
}
