//! Calls that succeed on NCCL.

use anyhow::{Result, ensure};
use ringleader::cuda::cudarc::driver::CudaContext;
use ringleader::{Call, Config, DType, Op, cuda};
use ringleader_tests::conformance::CollectiveCase;
use ringleader_tests::{Cluster, Gpus, Process, assert_all_succeed};

use super::{GpuMemory, add_gpu_tests, exchange_messages, join_with_gpu, run_gpu_job, run_nccl_conformance};
use crate::TestRegistry;

pub fn register_tests(tests: &mut TestRegistry) {
    add_gpu_tests(tests, "conformance_on_2_nccl_ranks", |gpus| run_gpu_job(gpus, 2, run_nccl_conformance));
    add_gpu_tests(tests, "conformance_on_3_nccl_ranks", |gpus| run_gpu_job(gpus, 3, run_nccl_conformance));
    add_gpu_tests(tests, "messages_batches_and_subgroups", |gpus| {
        run_gpu_job(gpus, 3, run_messages_batches_and_subgroups)
    });
    add_gpu_tests(tests, "mixed_batch_matches_single_calls", |gpus| run_gpu_job(gpus, 2, run_mixed_batch));
    add_gpu_tests(tests, "nccl_unique_id_and_communicator_are_exposed", |gpus| {
        run_gpu_job(gpus, 2, run_raw_nccl_calls)
    });
    add_gpu_tests(tests, "bench_runs_on_gpu", bench_runs_on_gpu);
    tests.add_test("mock::one_process_uses_multiple_gpus", one_process_uses_multiple_gpus);
}

fn run_messages_batches_and_subgroups() -> Result<()> {
    let (comm, _, stream) = join_with_gpu()?;
    exchange_messages(&comm, &stream)?;
    // Each subgroup needs a separate NCCL communicator and unique ID.
    for name in ["first", "second"] {
        let Some(pair) = comm.group(name, [2, 0])? else { continue };
        CollectiveCase {
            comm: &pair,
            memory: &GpuMemory(&pair, stream.clone()),
            dtype: DType::F32,
            count: 999,
            seed: 1,
        }
        .check_reductions(Op::Sum)?;
        ensure!(pair.status().uses_nccl);
    }
    Ok(comm.close()?)
}

fn run_raw_nccl_calls() -> Result<()> {
    let (comm, gpu, _) = join_with_gpu()?;
    let ids = [comm.nccl_unique_id()?, comm.nccl_unique_id()?];
    let mut gathered_ids = [[[0; 128]; 2]; 2];
    comm.all_gather(ids.as_flattened(), gathered_ids.as_flattened_mut().as_flattened_mut())?;
    ensure!(gathered_ids == [ids; 2] && ids[0] != ids[1]);

    let values = gpu.stream().clone_htod(&[1.0f32; 8])?;
    let raw_nccl = ringleader_tests::RawNccl::load_symbols()?;
    gpu.with_nccl(|nccl| raw_nccl.run_all_reduce(nccl, &values, gpu.stream()))?.unwrap()?;
    ensure!(gpu.stream().clone_dtoh(&values)? == [2.0; 8]);
    Ok(())
}

fn bench_runs_on_gpu(gpus: &Gpus) -> Result<()> {
    let cluster =
        Cluster::new(1)?.with_env("RINGLEADER_WORLD_SIZE", 2).with_env("RINGLEADER_BACKEND", "nccl");
    let start_rank = |rank| {
        cluster.spawn_command(
            0,
            gpus.configure_command(
                rank,
                crate::joining::make_cli_command(
                    "bench --device cuda --op all --sizes 8,70K --time 1ms --json",
                ),
            ),
        )
    };
    let output = assert_all_succeed([start_rank(0)?, start_rank(1)?])?.concat();
    ensure!(output.matches(r#""wrong":0"#).count() == 23 && output.contains("nccl"), "{output}");
    Ok(())
}

fn one_process_uses_multiple_gpus() -> Result<()> {
    let gpus = Gpus::create_mock()?;
    let output = Process::spawn_command(
        gpus.configure_command(0, crate::joining::make_cli_command("run -n gpu --raw-output -- sh -c echo")),
    )?
    .assert_success()?;
    ensure!(output == "\n".repeat(8));
    let run_rank = || {
        let ordinals = Config::default().threads(3, |comm| {
            // A rank may use a GPU whose ordinal differs from its rank.
            let stream = CudaContext::new(5 - comm.rank())?.default_stream();
            CollectiveCase {
                comm: &comm,
                memory: &GpuMemory(&comm, stream),
                dtype: DType::Bf16,
                count: 5000,
                seed: 1,
            }
            .check_reductions(Op::Mean)?;
            assert!(comm.status().uses_nccl);
            let other_gpu_stream = CudaContext::new(7)?.default_stream();
            let result = comm.all_reduce(
                &mut cuda::write(&mut other_gpu_stream.alloc_zeros::<f32>(1)?, &other_gpu_stream),
                Op::Sum,
            );
            assert!(result.is_err_and(|error| error.to_string().contains("the buffer is on GPU 7")));
            Ok(comm.gpu()?.unwrap().context().ordinal())
        })?;
        ensure!(ordinals == [5, 4, 3]);
        ensure!(ringleader::threads(3, |comm| Ok(comm.gpu()?.unwrap().context().ordinal()))? == [0, 1, 2]);
        Ok(())
    };
    Process::spawn_command(gpus.configure_command(0, ringleader_tests::make_rank_command(run_rank, ())))?
        .assert_success()
        .map(drop)
}

/// Rank 0 batches calls of which NCCL lacks one, and rank 1 makes them one by one.
fn run_mixed_batch() -> Result<()> {
    let (comm, _, stream) = join_with_gpu()?;
    let make_buffer = || stream.clone_htod(&[1 + comm.rank() as u32]);
    let mut buffers = [make_buffer()?, make_buffer()?, make_buffer()?, make_buffer()?];
    {
        let [mut message, mut sum, mut bits, mut product] =
            buffers.each_mut().map(|buffer| cuda::write(buffer, &stream));
        let collectives = [
            Call::all_reduce(&mut sum, Op::Sum),
            Call::all_reduce(&mut bits, Op::And),
            Call::all_reduce(&mut product, Op::Product),
        ];
        if comm.rank() == 0 {
            let [first, second, third] = collectives;
            comm.batch([Call::receive(&mut message, 1, 0), first, second, third])?;
        } else {
            comm.send(&cuda::read(&stream.clone_htod(&[2u32])?, &stream), 0, 0)?;
            collectives.into_iter().try_for_each(|call| comm.run(call))?;
        }
    }
    for (buffer, expected) in buffers.iter().zip([2, 3, 0, 2]) {
        ensure!(stream.clone_dtoh(buffer)? == [expected]);
    }
    Ok(comm.close()?)
}
