//! GPUs for tests: eight mock GPUs, or this machine's real GPU shared by all ranks.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ringleader::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use serde::Serialize;

use crate::{Cluster, Process, RankProgram, Skip, get_binary_path, make_rank_command};

/// With a distinct `NCCL_HOSTID` per rank, makes NCCL treat ranks on one GPU as ranks on different hosts.
const SEPARATE_HOSTS_ENV: [(&str, &str); 7] = [
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_NET", "Socket"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_SHM_DISABLE", "1"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_RAS_ENABLE", "0"),
];

/// Selects the CUDA and NCCL libraries: the mock's directory, or `None` for the system's libraries.
pub struct Gpus(Option<tempfile::TempDir>);

impl Gpus {
    /// Creates a temporary directory with symlinks to the mock library under the names of CUDA and NCCL.
    pub fn create_mock() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        ensure!(
            get_binary_path("libringleader_mock.so").exists(),
            "the mock library has not been built; run tests/run"
        );
        for name in ["libcuda.so", "libnccl.so.2"] {
            std::os::unix::fs::symlink(
                get_binary_path("libringleader_mock.so"),
                directory.path().join(name),
            )?;
        }
        Ok(Self(Some(directory)))
    }

    /// Selects this machine's GPU. Returns a [`Skip`] error if there is none, but not if the probe crashes.
    pub fn detect_real_gpu() -> Result<Self> {
        let probe_gpu = || {
            println!("device_count={}", ringleader::cuda::device_count());
            Ok(())
        };
        let output = Process::spawn_command(make_rank_command(probe_gpu, ()))?
            .assert_success()
            .context("the GPU probe failed")?;
        ensure!(!output.contains("device_count=0"), Skip("needs a GPU"));
        Ok(Self(None))
    }

    /// Returns the directory that contains the mock library. Panics for a real GPU.
    pub fn get_mock_directory(&self) -> &Path {
        self.0.as_ref().unwrap().path()
    }

    /// Sets the environment variables with which `command` loads CUDA and NCCL as `rank`.
    pub fn configure_command(&self, rank: usize, mut command: Command) -> Command {
        match &self.0 {
            Some(directory) => command.env("LD_LIBRARY_PATH", directory.path()),
            None => command.envs(SEPARATE_HOSTS_ENV).env("NCCL_HOSTID", format!("rank{rank}")),
        };
        // `RINGLEADER_NCCL_PATH` is the only setting that is inherited, and only for a real GPU.
        command.envs(
            std::env::var_os("RINGLEADER_NCCL_PATH")
                .filter(|_| self.0.is_none())
                .map(|path| ("RINGLEADER_NCCL_PATH", path)),
        );
        command
    }

    /// Returns the command that runs `program` as `rank`, with the GPU environment variables set.
    pub fn make_rank_command(
        &self,
        rank: usize,
        rank_arguments: impl Serialize,
        program: RankProgram,
    ) -> Command {
        let mut command = self.configure_command(rank, make_rank_command(program, rank_arguments));
        command.env("RINGLEADER_RANK", rank.to_string());
        command
    }

    /// Spawns a job with `layout[h]` GPU ranks on host `h`. The variables in `cluster.env` override those
    /// that [`configure_command`](Self::configure_command) sets.
    pub fn spawn_job(
        &self,
        cluster: &Cluster,
        layout: &[usize],
        rank_arguments: impl Serialize,
        program: RankProgram,
    ) -> Result<Vec<Process>> {
        cluster.spawn_job_with(layout, |rank| {
            let mut command = self.make_rank_command(rank, &rank_arguments, program);
            command.envs(cluster.env.iter().cloned());
            command
        })
    }
}

/// Function pointers for calling NCCL directly, as a framework with its own NCCL code does.
pub struct RawNccl {
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, *mut c_void, *mut c_void) -> c_int,
    get_async_error: unsafe extern "C" fn(*mut c_void, *mut c_int) -> c_int,
    init_rank: unsafe extern "C" fn(*mut *mut c_void, c_int, UniqueId, c_int, *mut c_void) -> c_int,
}

#[repr(C)]
struct UniqueId([u8; 128]);

impl RawNccl {
    /// Resolves the symbols in the NCCL library that this process has already loaded.
    pub fn load_symbols() -> Result<Self> {
        // SAFETY: the library is already loaded and is never unloaded, and the signatures match nccl.h.
        unsafe {
            let library = libloading::Library::new("libnccl.so.2")?;
            Ok(Self {
                all_reduce: *library.get(b"ncclAllReduce")?,
                get_async_error: *library.get(b"ncclCommGetAsyncError")?,
                init_rank: *library.get(b"ncclCommInitRankConfig")?,
            })
        }
    }

    /// Creates a blocking NCCL communicator (NCCL's default) on the current GPU. It is never freed.
    pub fn create_communicator(&self, comm: &ringleader::Communicator) -> Result<*mut c_void> {
        let (mut nccl_comm, unique_id) = (std::ptr::null_mut(), UniqueId(comm.nccl_unique_id()?));
        // SAFETY: `nccl_comm` is valid for writes, and NCCL accepts a null configuration.
        let status = unsafe {
            (self.init_rank)(
                &mut nccl_comm,
                comm.size() as c_int,
                unique_id,
                comm.rank() as c_int,
                std::ptr::null_mut(),
            )
        };
        ensure!(status == 0, "ncclCommInitRankConfig returned status {status}, expected 0");
        Ok(nccl_comm)
    }

    /// Sums `values` in place. `comm` must come from `create_communicator` or `Gpu::with_nccl`.
    #[expect(clippy::not_unsafe_ptr_arg_deref, reason = "only tests call it")]
    pub fn run_all_reduce(
        &self,
        comm: *mut c_void,
        values: &CudaSlice<f32>,
        stream: &CudaStream,
    ) -> Result<()> {
        const FLOAT32: c_int = 7;
        const IN_PROGRESS: c_int = 7;
        let (address, _record) = values.device_ptr(stream);
        // SAFETY: `comm` is valid during this call, and `address` points to `values.len()` elements.
        let mut status = unsafe {
            (self.all_reduce)(address, address, values.len(), FLOAT32, 0, comm, stream.cu_stream().cast())
        };
        while status == IN_PROGRESS {
            // SAFETY: `comm` is valid during this call, and `status` is valid for writes.
            unsafe { (self.get_async_error)(comm, &mut status) };
        }
        ensure!(status == 0, "ncclAllReduce returned status {status}, expected 0");
        Ok(())
    }
}
