//! Benchmarks on a real GPU: Ringleader's per-call host overhead against raw NCCL's, and the staged
//! path's bandwidth against a plain PCIe copy's. `tests/gpu` runs this binary.

use std::time::Instant;

use anyhow::Result;
use ringleader::{BufferMut, DType, Op, cuda};
use ringleader_tests::{Cluster, Gpus, RawNccl, assert_all_succeed};

const ROUND_COUNT: usize = 21;

fn main() -> Result<()> {
    ringleader_tests::run_rank_if_requested();
    let (gpus, cluster) = (Gpus::detect_real_gpu()?, Cluster::new(1)?);
    print!("{}", assert_all_succeed(gpus.spawn_job(&cluster, &[2], (), measure_host_overhead)?)?[0]);
    print!(
        "{}",
        assert_all_succeed(gpus.spawn_job(
            &cluster.with_env("RINGLEADER_BACKEND", "native"),
            &[2],
            (),
            measure_staged_bandwidth
        )?)?[0]
    );
    Ok(())
}

/// Returns the median seconds of each of `variants` over interleaved rounds. `synchronize` is not timed.
fn measure_median_seconds<const N: usize>(
    mut variants: [&mut dyn FnMut() -> Result<()>; N],
    synchronize: impl Fn() -> Result<()>,
) -> Result<[f64; N]> {
    let mut times = [const { Vec::new() }; N];
    for _ in 0..ROUND_COUNT {
        for (run_variant, times) in variants.iter_mut().zip(&mut times) {
            synchronize()?;
            let start_time = Instant::now();
            run_variant()?;
            times.push(start_time.elapsed());
        }
    }
    synchronize()?;
    Ok(times.map(|mut times| times.select_nth_unstable(ROUND_COUNT / 2).1.as_secs_f64()))
}

fn measure_host_overhead() -> Result<()> {
    const CALL_COUNT: usize = 100;
    let comm = ringleader::join()?;
    let (gpu, raw_nccl) = (comm.gpu()?.unwrap(), RawNccl::load_symbols()?);
    let stream = gpu.stream();
    // SAFETY: only one stream is used, so no events are needed to order accesses.
    unsafe { gpu.context().disable_event_tracking() };
    let values = stream.alloc_zeros::<f32>(2)?;
    let address = cuda::cudarc::driver::DevicePtr::device_ptr(&values, stream).0;
    // SAFETY: `values` outlives every call that uses the buffer.
    let make_buffer = || unsafe { BufferMut::from_device(address, 2, DType::F32, (&**stream).into()) };
    let mut run_ringleader =
        || Ok((0..CALL_COUNT).try_for_each(|_| comm.all_reduce(make_buffer(), Op::Sum))?);
    let mut run_raw_nccl = || {
        gpu.with_nccl(|nccl| {
            (0..CALL_COUNT).try_for_each(|_| raw_nccl.run_all_reduce(nccl, &values, stream))
        })?
        .unwrap()
    };
    let synchronize = || Ok(stream.synchronize().map_err(Into::into).and_then(|()| comm.barrier())?);
    let blocking_comm = raw_nccl.create_communicator(&comm)?;
    let mut run_blocking_nccl =
        || (0..CALL_COUNT).try_for_each(|_| raw_nccl.run_all_reduce(blocking_comm, &values, stream));
    let [ringleader_micros, raw_micros, blocking_micros] = measure_median_seconds(
        [&mut run_ringleader, &mut run_raw_nccl, &mut run_blocking_nccl],
        synchronize,
    )?
    .map(|seconds| seconds * 1e6 / CALL_COUNT as f64);
    println!(
        "host time for a call: {ringleader_micros:.2} us, raw NCCL {raw_micros:.2} us: {:.2} us more (target: under 2)",
        ringleader_micros - raw_micros
    );
    println!("raw NCCL on a blocking communicator, which cannot be aborted safely: {blocking_micros:.2} us");
    Ok(())
}

/// Both ranks share one GPU's PCIe link, and copy concurrently in the staged and the baseline measurement.
fn measure_staged_bandwidth() -> Result<()> {
    const ELEMENT_COUNT: usize = 16 << 20;
    let comm = ringleader::join()?;
    let gpu = comm.gpu()?.unwrap();
    let (stream, upload_stream) = (gpu.stream(), gpu.context().new_stream()?);
    let [mut values, device_source, mut device_destination] =
        [(); 3].map(|()| stream.alloc_zeros::<f32>(ELEMENT_COUNT).unwrap());
    // SAFETY: the uninitialized contents are only copied, never interpreted.
    let [mut host_destination, host_source] =
        [(); 2].map(|()| unsafe { gpu.context().alloc_pinned::<f32>(ELEMENT_COUNT) }.unwrap());
    let mut run_all_reduce = || Ok(comm.all_reduce(&mut cuda::write(&mut values, stream), Op::Sum)?);
    let mut run_copies = || {
        stream.memcpy_dtoh(&device_source, &mut host_destination)?;
        upload_stream.memcpy_htod(&host_source, &mut device_destination)?;
        Ok(stream.synchronize().and(upload_stream.synchronize())?)
    };
    let [staged_rate, copy_rate] =
        measure_median_seconds([&mut run_all_reduce, &mut run_copies], || Ok(comm.barrier()?))?
            .map(|seconds| 4e-9 * ELEMENT_COUNT as f64 / seconds);
    println!(
        "staged all-reduce of 64 MiB: {staged_rate:.1} GB/s, copies both ways {copy_rate:.1} GB/s: {:.0}% (target: 80)",
        100.0 * staged_rate / copy_rate
    );
    Ok(())
}
