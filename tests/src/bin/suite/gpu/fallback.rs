//! GPU buffers that are staged through host memory.

use anyhow::{Result, ensure};
use ringleader::cuda::cudarc::driver::CudaContext;
use ringleader::{DType, Op, cuda};
use ringleader_tests::conformance::{BufferMemory, CollectiveCase, UnalignedHostMemory};
use ringleader_tests::{Cluster, Gpus, Process, assert_all_succeed, conformance, get_rank_arguments};

use super::{GpuMemory, add_gpu_tests, exchange_messages, join_with_gpu, run_nccl_conformance};
use crate::TestRegistry;

pub fn register_tests(tests: &mut TestRegistry) {
    add_gpu_tests(tests, "shared_gpu_falls_back_to_host_staging", shared_gpu_falls_back_to_host_staging);
    add_gpu_tests(
        tests,
        "mixed_host_and_gpu_buffers_fall_back_to_host_staging",
        mixed_host_and_gpu_buffers_fall_back_to_host_staging,
    );
    add_gpu_tests(
        tests,
        "forced_nccl_backend_fails_without_fallback",
        forced_nccl_backend_fails_without_fallback,
    );
    tests.add_test(
        "mock::mismatched_gpu_capabilities_fall_back_to_host_staging",
        mismatched_gpu_capabilities_fall_back_to_host_staging,
    );
    tests.add_test("mock::host_staging_works_across_hosts", host_staging_works_across_hosts);
}

/// Runs the conformance suite with host staging. The program argument is the expected fallback reason.
fn run_staged_conformance() -> Result<()> {
    let comm = ringleader::join()?;
    match comm.gpu()? {
        Some(gpu) => {
            conformance::check_collectives(&comm, &GpuMemory(&comm, gpu.context().default_stream()))?
        }
        None => conformance::check_collectives(&comm, &UnalignedHostMemory)?,
    }
    let (status, reason) = (comm.status(), get_rank_arguments::<String>());
    ensure!(
        !status.uses_nccl && status.fallbacks.len() == 1 && status.fallbacks[0].contains(&reason),
        "{status:?}"
    );
    Ok(())
}

fn assert_fallback_logged_once(ranks: Vec<Process>) -> Result<()> {
    ensure!(
        assert_all_succeed(ranks)?.concat().matches("GPU buffers go through host memory").count() == 1,
        "expected the fallback reason to be logged exactly once"
    );
    Ok(())
}

fn shared_gpu_falls_back_to_host_staging(gpus: &Gpus) -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("RINGLEADER_GPU", 0).with_env("NCCL_HOSTID", "one");
    assert_fallback_logged_once(gpus.spawn_job(&cluster, &[3], "share a GPU", run_staged_conformance)?)?;
    assert_fallback_logged_once(gpus.spawn_job(&cluster, &[3], (), || {
        join_with_gpu().and_then(|(comm, _, stream)| exchange_messages(&comm, &stream))
    })?)
}

/// No setting selects the fallback: the ranks must detect it from the buffers passed to each call.
fn mixed_host_and_gpu_buffers_fall_back_to_host_staging(gpus: &Gpus) -> Result<()> {
    assert_fallback_logged_once(gpus.spawn_job(&Cluster::new(1)?, &[3], (), || {
        let comm = ringleader::join()?;
        let ordinal = comm.rank() % cuda::device_count();
        let stream = (comm.rank() != 1).then(|| CudaContext::new(ordinal).unwrap().default_stream());
        let gpu_memory = stream.map(|stream| GpuMemory(&comm, stream));
        let memory: &dyn BufferMemory = gpu_memory.as_ref().map_or(&UnalignedHostMemory, |memory| memory);
        for seed in 0..2 {
            CollectiveCase { comm: &comm, memory, dtype: DType::F32, count: 1_700_003, seed }
                .check_reductions(Op::Sum)?;
            CollectiveCase { comm: &comm, memory, dtype: DType::I16, count: 1_100_003, seed }
                .check_data_movement()?;
        }
        ensure!(comm.rank() == 1 || comm.status().fallbacks == ["rank 1 holds host buffers"]);
        Ok(())
    })?)
}

fn mismatched_gpu_capabilities_fall_back_to_host_staging() -> Result<()> {
    let (gpus, cluster) = (Gpus::create_mock()?, Cluster::new(1)?.with_env("RINGLEADER_WORLD_SIZE", 2));
    for (variable, value, reason) in [
        ("MOCK_NCCL_VERSION", "22705", "rank 0 has NCCL 2.28.3, but rank 1 has 2.27.5"),
        ("RINGLEADER_NCCL_PATH", "/nonexistent", "rank 1 has no NCCL"),
        ("MOCK_GPUS", "0", "rank 1 has no GPU"),
        ("RINGLEADER_BACKEND", "Native", "rank 1 requested the native backend"),
    ] {
        let (first, mut second) = (
            gpus.make_rank_command(0, reason, run_staged_conformance),
            gpus.make_rank_command(1, reason, run_staged_conformance),
        );
        second.env(variable, value);
        assert_fallback_logged_once(vec![
            cluster.spawn_command(0, first)?,
            cluster.spawn_command(0, second)?,
        ])?;
    }
    // One GPU of compute capability 8 makes all ranks stage fp8 through host memory, and no other dtype.
    let mut ranks = [0, 1].map(|rank| gpus.make_rank_command(rank, (), run_nccl_conformance));
    ranks[1].env("MOCK_COMPUTE_MAJOR", "8");
    let outputs = assert_all_succeed(ranks.map(|rank| cluster.spawn_command(0, rank).unwrap()))?;
    ensure!(outputs[0].contains("NCCL cannot sum f8e4m3"));
    Ok(())
}

fn host_staging_works_across_hosts() -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_GPU", 0);
    assert_fallback_logged_once(Gpus::create_mock()?.spawn_job(
        &cluster,
        &[2, 1],
        "share a GPU",
        run_staged_conformance,
    )?)
}

fn forced_nccl_backend_fails_without_fallback(gpus: &Gpus) -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("RINGLEADER_BACKEND", "NCCL");
    for rank in gpus.spawn_job(&cluster, &[2], (), run_nccl_conformance)? {
        rank.assert_failure_contains(&["RINGLEADER_BACKEND is nccl, but NCCL cannot"])?;
    }
    let cluster = cluster.with_env("RINGLEADER_GPU", 0).with_env("NCCL_HOSTID", "one");
    for rank in gpus.spawn_job(&cluster, &[2], (), run_nccl_conformance)? {
        rank.assert_failure_contains(&["RINGLEADER_BACKEND is nccl, but ranks 0 and 1 share a GPU"])?;
    }
    Ok(())
}
