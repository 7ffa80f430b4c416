//! Finding and loading NCCL.

use anyhow::{Result, ensure};
use ringleader::{Config, cuda};
use ringleader_tests::{Cluster, Gpus, Process, assert_all_succeed};

use super::{join_with_gpu, run_gpu_job};
use crate::TestRegistry;

pub fn register_tests(tests: &mut TestRegistry) {
    tests.add_test("mock::nccl_loads_from_path_or_python_wheel", nccl_loads_from_path_or_python_wheel);
    tests.add_test("mock::each_nccl_path_is_loaded", each_nccl_path_is_loaded);
    tests.add_test("mock::old_nccl_is_not_used", old_nccl_is_not_used);
}

fn nccl_loads_from_path_or_python_wheel() -> Result<()> {
    let (gpus, site_packages) = (Gpus::create_mock()?, tempfile::tempdir()?);
    let wheel_directory = site_packages.path().join("nvidia/nccl/lib");
    std::fs::create_dir_all(&wheel_directory)?;
    std::fs::rename(gpus.get_mock_directory().join("libnccl.so.2"), wheel_directory.join("libnccl.so.2"))?;
    for (variable, path) in [
        ("RINGLEADER_NCCL_PATH", &*wheel_directory),
        ("RINGLEADER_NCCL_PATH", &wheel_directory.join("libnccl.so.2")),
        ("PYTHONPATH", site_packages.path()),
    ] {
        let run_rank = || Ok(Config::from_env()?.threads(2, |comm| comm.gpu().map(drop)).map(drop)?);
        let mut command = gpus.configure_command(0, ringleader_tests::make_rank_command(run_rank, ()));
        command.env(variable, path).env("RINGLEADER_BACKEND", "nccl");
        Process::spawn_command(command)?.assert_success()?;
    }
    Ok(())
}

fn each_nccl_path_is_loaded() -> Result<()> {
    run_gpu_job(&Gpus::create_mock()?, 1, || {
        let load_nccl = |path: &str| cuda::nccl_version(&Config::default().nccl_path(path.into()));
        ensure!(load_nccl("/nonexistent/first").is_err());
        ensure!(load_nccl("libnccl.so.2")? == "2.28.3");
        ensure!(load_nccl("/nonexistent/second").is_err_and(|error| error.to_string().contains("second")));
        Ok(())
    })
}

fn old_nccl_is_not_used() -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("MOCK_NCCL_VERSION", 22605);
    let gpus = Gpus::create_mock()?;
    let ranks = gpus.spawn_job(&cluster, &[2], (), || {
        let status = join_with_gpu()?.0.status();
        let reason = "has NCCL 2.26.5, expected at least 2.27.0, because older releases cannot be polled";
        ensure!(!status.uses_nccl && status.fallbacks[0].contains(reason), "{status:?}");
        Ok(())
    })?;
    assert_all_succeed(ranks).map(drop)
}
