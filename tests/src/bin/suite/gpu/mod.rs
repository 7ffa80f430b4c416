//! Tests of GPU buffers. Most are registered twice: under `mock::`, against the CUDA and NCCL mock, and
//! under `real::`, which `tests/gpu` runs on a machine with one GPU.

mod agreement;
mod calls;
mod failures;
mod fallback;
mod library;
mod reductions;
mod streams;

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Result, ensure};
use ringleader::cuda::Gpu;
use ringleader::cuda::cudarc::driver::{CudaSlice, CudaStream, result};
use ringleader::{Buffer, BufferMut, Call, Communicator, DType, Op, cuda};
use ringleader_tests::conformance::{BufferMemory, CollectiveCase, UnalignedHostMemory};
use ringleader_tests::{Cluster, Gpus, RankProgram, assert_all_succeed, conformance};

use crate::TestRegistry;

pub fn register_tests(tests: &mut TestRegistry) {
    agreement::register_tests(tests);
    calls::register_tests(tests);
    failures::register_tests(tests);
    fallback::register_tests(tests);
    library::register_tests(tests);
    reductions::register_tests(tests);
    streams::register_tests(tests);
}

/// Registers `test` for the mock and for a real GPU.
fn add_gpu_tests(tests: &mut TestRegistry, name: &str, test: fn(&Gpus) -> Result<()>) {
    tests.add_test(&format!("mock::{name}"), move || test(&Gpus::create_mock()?));
    tests.add_gpu_test(&format!("real::{name}"), move || test(&Gpus::detect_real_gpu()?));
}

/// Runs `program` on 2 ranks with NCCL forced, and then on the fallback.
fn run_on_both_backends(gpus: &Gpus, program: RankProgram) -> Result<()> {
    ["nccl", "native"].into_iter().try_for_each(|backend| {
        let cluster = Cluster::new(1)?.with_env("RINGLEADER_BACKEND", backend);
        assert_all_succeed(gpus.spawn_job(&cluster, &[2], (), program)?).map(drop)
    })
}

fn run_gpu_job(gpus: &Gpus, world_size: usize, program: RankProgram) -> Result<()> {
    assert_all_succeed(gpus.spawn_job(&Cluster::new(1)?, &[world_size], (), program)?).map(drop)
}

/// Conformance-test buffers in device memory, with guard bytes that detect out-of-bounds writes.
struct GpuMemory<'a>(&'a Communicator, Arc<CudaStream>);

impl BufferMemory for GpuMemory<'_> {
    fn uses_nccl(&self) -> bool {
        self.0.status().uses_nccl
    }

    fn with_buffers(
        &self,
        dtype: DType,
        input: &[u8],
        output: &mut [u8],
        call: &mut dyn FnMut(Buffer<'_>, BufferMut<'_>) -> ringleader::Result<()>,
    ) -> ringleader::Result<()> {
        const GUARD_BYTES: [u8; 16] = [0xa5; 16];
        let (Self(comm, stream), element_size) = (self, dtype.size());
        let source = stream.clone_htod(&[&GUARD_BYTES, input].concat())?;
        let target = stream.clone_htod(&[&GUARD_BYTES, &*output, &GUARD_BYTES].concat())?;
        let get_data_address = |slice: &CudaSlice<u8>| {
            cuda::cudarc::driver::DevicePtr::device_ptr(slice, stream).0 + GUARD_BYTES.len() as u64
        };
        // SAFETY: the `source` and `target` allocations cover these ranges and outlive `wait_all` below.
        unsafe {
            let input_buffer = Buffer::from_device(
                get_data_address(&source),
                input.len() / element_size,
                dtype,
                (&**stream).into(),
            );
            call(
                input_buffer,
                BufferMut::from_device(
                    get_data_address(&target),
                    output.len() / element_size,
                    dtype,
                    (&**stream).into(),
                ),
            )?;
        }
        // Copy without synchronizing first, to verify that the copy is stream-ordered after the call.
        let bytes = stream.clone_dtoh(&target)?;
        comm.wait_all()?;
        assert!(
            bytes.starts_with(&GUARD_BYTES) && bytes.ends_with(&GUARD_BYTES),
            "the call overwrote the guard bytes around `output`"
        );
        output.copy_from_slice(&bytes[GUARD_BYTES.len()..][..output.len()]);
        Ok(())
    }
}

fn join_with_gpu() -> Result<(Communicator, Gpu, Arc<CudaStream>)> {
    let comm = ringleader::join()?;
    let gpu = comm.gpu()?.unwrap();
    let stream = gpu.context().new_stream()?;
    Ok((comm, gpu, stream))
}

fn run_nccl_conformance() -> Result<()> {
    let (comm, _, stream) = join_with_gpu()?;
    // All ranks must get identical bits, regardless of NCCL's rounding.
    let input: Vec<_> = (0..100_003).map(|index| ((index + 7 * comm.rank()) as f32).sin()).collect();
    let mut mean = stream.clone_htod(&input)?;
    comm.all_reduce(&mut cuda::write(&mut mean, &stream), Op::Mean)?;
    let (mean, mut gathered) = (stream.clone_dtoh(&mean)?, vec![0.0; input.len() * comm.size()]);
    comm.all_gather(&mean, &mut gathered)?;
    ensure!(gathered == mean.repeat(comm.size()) && mean != input);

    conformance::check_collectives(&comm, &GpuMemory(&comm, stream))?;
    let status = comm.status();
    ensure!(status.uses_nccl && status.fallbacks.contains(&"NCCL cannot xor u8 here".into()), "{status:?}");
    ensure!(
        !status.fallbacks.iter().any(|reason| reason.contains("f32") || reason.contains("sum i64")),
        "{status:?}"
    );
    // Host buffers must still work in the same group.
    CollectiveCase {
        comm: &comm,
        memory: &UnalignedHostMemory,
        dtype: DType::F32,
        count: 1_000_003,
        seed: 1,
    }
    .check_data_movement()?;
    Ok(comm.close()?)
}

fn exchange_messages(comm: &Communicator, stream: &Arc<CudaStream>) -> Result<()> {
    let (rank, world_size) = (comm.rank() as i32, comm.size() as i32);
    let (next_rank, previous_rank) =
        (((rank + 1) % world_size) as usize, ((rank + world_size - 1) % world_size) as usize);
    let (send_buffer, mut receive_buffer) =
        (stream.clone_htod(&vec![rank; 300_000])?, stream.alloc_zeros::<i32>(300_000)?);
    let (mut sum, mut bits) = (stream.clone_htod(&[1, rank])?, stream.clone_htod(&[1u16 << rank])?);
    comm.batch([
        Call::receive(&mut cuda::write(&mut receive_buffer, stream), previous_rank, 5),
        Call::all_reduce(&mut cuda::write(&mut sum, stream), Op::Sum),
        Call::send(&cuda::read(&send_buffer, stream), next_rank, 5),
        Call::all_reduce(&mut cuda::write(&mut bits, stream), Op::Or),
    ])?;
    ensure!(
        stream.clone_dtoh(&receive_buffer)? == vec![previous_rank as i32; 300_000]
            && stream.clone_dtoh(&bits)? == [(1 << world_size) - 1]
    );
    comm.send_receive(
        &cuda::read(&send_buffer.slice(..7), stream),
        previous_rank,
        &mut cuda::write(&mut receive_buffer.slice_mut(..7), stream),
        next_rank,
        6,
    )?;
    let mut tail = receive_buffer.slice_mut(8..);
    comm.all_reduce_many([&mut cuda::write(&mut sum, stream), &mut cuda::write(&mut tail, stream)], Op::Max)?;
    ensure!(
        stream.clone_dtoh(&receive_buffer)?[6..9] == [next_rank as i32, previous_rank as i32, world_size - 1]
    );
    ensure!(stream.clone_dtoh(&sum)? == [world_size, (0..world_size).sum()]);

    let (column, mut table) =
        (stream.clone_htod(&[rank, 10 + rank])?, stream.alloc_zeros::<i32>(2 * comm.size())?);
    comm.all_gather_along(&cuda::read(&column, stream), &[2, 1], 1, &mut cuda::write(&mut table, stream))?;
    ensure!(stream.clone_dtoh(&table)?.into_iter().eq((0..world_size).chain(10..10 + world_size)));
    Ok(comm.wait_all()?)
}

/// Blocks `stream` with a host function until the returned sender is dropped.
fn block_stream(stream: &CudaStream) -> Result<Sender<()>> {
    extern "C" fn wait_for_release(receiver: *mut c_void) {
        // SAFETY: `receiver` comes from `Box::into_raw` in `block_stream`, and CUDA calls this function once.
        _ = unsafe { Box::from_raw(receiver.cast::<Receiver<()>>()) }.recv();
    }
    let (sender, receiver) = channel();
    // SAFETY: `stream` is valid, and `wait_for_release` takes ownership of the boxed receiver.
    unsafe {
        result::stream::launch_host_function(
            stream.cu_stream(),
            wait_for_release,
            Box::into_raw(Box::new(receiver)).cast(),
        )?
    };
    Ok(sender)
}
