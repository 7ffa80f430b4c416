//! Tests the MPI backend under `mpirun` on the local host.

use std::ffi::{c_int, c_void};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, Trial};
use ringleader::{BufferMut, Call, Communicator, Config, DType, Op, Token, bf16, f16};
use ringleader_mpi::mpi::traits::{Communicator as _, CommunicatorCollectives};
use ringleader_mpi::mpi::{self, ffi};
use ringleader_tests::{Process, RankProgram, TOKEN, conformance, make_rank_command, wait_until};

/// The number of elements that this process has passed to `MPI_Iallreduce`.
static MPI_REDUCED_ELEMENT_COUNT: AtomicUsize = AtomicUsize::new(0);

/// If set, `MPI_Iallreduce` returns a request that never completes, which simulates a stalled fabric.
static IS_STALLED: AtomicBool = AtomicBool::new(false);

/// Intercepts the call through MPI's profiling interface, to count the elements that MPI reduces.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Iallreduce(
    send_buffer: *const c_void,
    receive_buffer: *mut c_void,
    count: c_int,
    datatype: ffi::MPI_Datatype,
    op: ffi::MPI_Op,
    comm: ffi::MPI_Comm,
    request: *mut ffi::MPI_Request,
) -> c_int {
    MPI_REDUCED_ELEMENT_COUNT.fetch_add(count as usize, Ordering::Relaxed);
    if IS_STALLED.load(Ordering::Relaxed) {
        // SAFETY: `receive_buffer` and `request` are valid, as `MPI_Iallreduce` requires. No message matches.
        return unsafe { ffi::MPI_Irecv(receive_buffer, count, datatype, 0, 0, comm, request) };
    }
    // SAFETY: the arguments are forwarded unchanged to the real implementation.
    unsafe { ffi::PMPI_Iallreduce(send_buffer, receive_buffer, count, datatype, op, comm, request) }
}

/// If set, `MPI_Comm_free` fails.
static IS_FREE_FAILING: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Comm_free(comm: *mut ffi::MPI_Comm) -> c_int {
    if IS_FREE_FAILING.load(Ordering::Relaxed) {
        return ffi::MPI_ERR_INTERN as c_int;
    }
    // SAFETY: the argument is forwarded unchanged to the real implementation.
    unsafe { ffi::PMPI_Comm_free(comm) }
}

/// If set, `MPI_Comm_create_group` appends its tag, and waits until a second call has done so.
static CONCURRENT_TAGS: OnceLock<Mutex<Vec<c_int>>> = OnceLock::new();

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Comm_create_group(
    parent: ffi::MPI_Comm,
    group: ffi::MPI_Group,
    tag: c_int,
    comm: *mut ffi::MPI_Comm,
) -> c_int {
    if let Some(tags) = CONCURRENT_TAGS.get() {
        tags.lock().unwrap().push(tag);
        let tags =
            wait_until("a second group", || <[_; 2]>::try_from(&tags.lock().unwrap()[..]).ok()).unwrap();
        assert_ne!(tags[0], tags[1], "concurrent calls of MPI_Comm_create_group need different tags");
    }
    // SAFETY: the arguments are forwarded unchanged to the real implementation.
    unsafe { ffi::PMPI_Comm_create_group(parent, group, tag, comm) }
}

/// Spawns a job with the launcher in `TESTS_MPIRUN`, which must belong to the linked MPI library.
fn spawn_mpirun(world_size: usize, variables: &[(&str, &str)], program: RankProgram) -> Result<Process> {
    let launcher = std::env::var_os("TESTS_MPIRUN").unwrap_or("mpirun".into());
    let (rank, mut command) = (make_rank_command(program, ()), Command::new(&launcher));
    let library = mpi::environment::library_version()?;
    if let Ok(expected) = std::env::var("TESTS_MPI_LIBRARY") {
        ensure!(library.contains(&expected), "expected to be linked with {expected}, got {library}");
    }
    command.args(["--bind-to", "none", "-n", &world_size.to_string()]);
    // Restrict MPI to shared memory and loopback.
    if library.contains("Open MPI") {
        command.args(["--oversubscribe", "--allow-run-as-root"]);
        command.args([
            "--mca",
            "pml",
            "ob1",
            "--mca",
            "btl",
            "self,vader",
            "--mca",
            "oob_tcp_if_include",
            "lo",
        ]);
    } else {
        command.args(["-iface", "lo"]).env("UCX_TLS", "self,sm");
    }
    command.arg(rank.get_program()).args(rank.get_args());
    command.env("RINGLEADER_TOKEN", TOKEN).envs(variables.iter().copied());
    Process::spawn_command(command)
}

fn run_conformance() -> Result<()> {
    let comm = ringleader_mpi::join()?;
    assert_eq!(comm.capabilities().backend, "mpi");
    assert_eq!(comm.rank(), mpi::topology::SimpleCommunicator::world().rank() as usize);
    conformance::check_all_operations(&comm)?;
    Ok(comm.close()?)
}

/// Exceeds the element count of one round, and is not a multiple of it.
const ELEMENT_COUNT: usize = 300_007;

/// Returns the input of `rank`. Floats are in 0.5..1.5 with full mantissas, so summation order affects them.
fn make_seeded_input(dtype: DType, rank: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    let mut bytes = Vec::new();
    for _ in 0..ELEMENT_COUNT {
        let value = 0.5 + random.f64();
        match dtype {
            DType::F64 => bytes.extend(value.to_ne_bytes()),
            DType::F32 => bytes.extend((value as f32).to_ne_bytes()),
            DType::F16 => bytes.extend(f16::from_f64(value).to_ne_bytes()),
            DType::Bf16 => bytes.extend(bf16::from_f64(value).to_ne_bytes()),
            _ => bytes.extend(&random.u64(..).to_ne_bytes()[..dtype.size()]),
        }
    }
    bytes
}

fn run_seeded_all_reduce(comm: &Communicator, dtype: DType, op: Op) -> ringleader::Result<Vec<u8>> {
    let mut bytes = make_seeded_input(dtype, comm.rank());
    comm.all_reduce(BufferMut::from_bytes(&mut bytes, dtype)?, op).map(|()| bytes)
}

/// Returns a float's bits as an integer, so that adjacent positive floats differ by 1.
fn to_bit_pattern(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn run_native_comparison() -> Result<()> {
    use DType::{Bf16, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let floats = [F64, F32, F16, Bf16].map(|dtype| [Op::Sum, Op::Mean, Op::Product].map(|op| (dtype, op)));
    let integers = [I8, I16, I32, I64, U8, U16, U32, U64].map(|dtype| {
        [Op::Sum, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor].map(|op| (dtype, op))
    });
    let cases = [floats.as_flattened(), integers.as_flattened()].concat();
    let run_cases = |comm: &Communicator| -> ringleader::Result<Vec<_>> {
        cases.iter().map(|&(dtype, op)| run_seeded_all_reduce(comm, dtype, op)).collect()
    };

    let comm = ringleader_mpi::join()?;
    let mpi_result = run_cases(&comm)?;
    assert_eq!(MPI_REDUCED_ELEMENT_COUNT.load(Ordering::Relaxed), cases.len() * ELEMENT_COUNT);
    let (rank, world_size) = (comm.rank(), comm.size());
    comm.close()?;
    if rank + 1 < world_size {
        return Ok(());
    }
    let native = ringleader::threads(world_size, |comm| run_cases(&comm))?.remove(rank);
    for ((&(dtype, op), native), mpi_result) in cases.iter().zip(native).zip(mpi_result) {
        // Each backend rounds once per rank, except for 16-bit floats, which it rounds once in total.
        let max_ulps = match dtype {
            F64 | F32 => 2 * world_size as u64,
            F16 | Bf16 => 1,
            _ => 0,
        };
        let pairs = native.chunks(dtype.size()).zip(mpi_result.chunks(dtype.size()));
        let actual_ulps = pairs.map(|(a, b)| to_bit_pattern(a).abs_diff(to_bit_pattern(b))).max().unwrap();
        ensure!(
            actual_ulps <= max_ulps,
            "{op} of {dtype} differs by {actual_ulps} ULPs, expected at most {max_ulps}"
        );
    }
    Ok(())
}

fn run_nan_and_overflow_reductions() -> Result<()> {
    let comm = ringleader_mpi::join()?;
    conformance::check_extreme_values(&comm, &conformance::UnalignedHostMemory)?;
    let select_local_value = |values: [f32; 3]| values[comm.rank()];
    for op in [Op::Min, Op::Max] {
        let mut values = [
            select_local_value([f32::NAN, 1.0, 2.0]),
            select_local_value([1.0, f32::NAN, 2.0]),
            select_local_value([1.0, 2.0, f32::NAN]),
        ];
        comm.all_reduce(&mut values, op)?;
        assert!(values.iter().all(|value| value.is_nan()), "{op} gave {values:?}");
    }
    // With f16 accumulation, the first sum would overflow and the second would round to 2048.
    let mut halves =
        [select_local_value([60_000.0, 60_000.0, -60_000.0]), select_local_value([2048.0, 1.0, 1.0])]
            .map(f16::from_f32);
    comm.all_reduce(&mut halves, Op::Sum)?;
    assert_eq!(halves.map(f16::to_f32), [60_000.0, 2050.0]);
    let mut large = [i64::MAX];
    comm.all_reduce(&mut large, Op::Mean)?;
    assert_eq!(large, [i64::MAX]);
    Ok(())
}

/// Rank 0 sends one element to rank 1, which expects `expected_count`. Neither rank may get a result.
fn run_all_to_all_with_expected_count(expected_count: usize) -> Result<()> {
    let comm = ringleader_mpi::join()?;
    let receive_counts = [[1, expected_count][comm.rank()], 1];
    let mut output = vec![0u8; receive_counts.iter().sum()];
    Ok(comm.run(Call::all_to_all(&[1u8, 2], &mut output).counts(&[1, 1]).receive_counts(&receive_counts))?)
}

fn run_reproducible_sum() -> Result<()> {
    let comm = ringleader_mpi::Job::join(Config::from_env()?.reproducible(true))?;
    let actual = run_seeded_all_reduce(&comm, DType::F32, Op::Sum)?;
    let mut expected = vec![0f32; ELEMENT_COUNT];
    for rank in 0..comm.size() {
        let input = make_seeded_input(DType::F32, rank);
        expected
            .iter_mut()
            .zip(input.as_chunks().0)
            .for_each(|(sum, &bytes)| *sum += f32::from_ne_bytes(bytes));
    }
    ensure!(actual == bytemuck::cast_slice::<_, u8>(&expected), "expected the sum in rank order");
    Ok(comm.close()?)
}

fn run_concurrent_group_creation() -> Result<()> {
    let comm = ringleader_mpi::join()?;
    CONCURRENT_TAGS.set(Mutex::default()).unwrap();
    // The first hash that the backend computes is equal for these names.
    let threads = [("baa", 1u32), ("acb", 100)].map(|(name, value)| {
        let comm = Communicator::clone(&comm);
        std::thread::spawn(move || {
            let mut sum = [value];
            comm.group(name, 0..2)?.unwrap().all_reduce(&mut sum, Op::Sum).map(|()| sum[0])
        })
    });
    assert_eq!(threads.map(|thread| thread.join().unwrap().unwrap()), [2, 200]);
    Ok(comm.close()?)
}

fn join_and_fail_to_free_group() -> Result<ringleader_mpi::Job> {
    let comm = ringleader_mpi::join()?;
    IS_FREE_FAILING.store(true, Ordering::Relaxed);
    comm.group("freed", 0..2)?.unwrap().close()?;
    Ok(comm)
}

fn run_with_application_initialized_mpi() -> Result<()> {
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
    let comm = ringleader_mpi::join()?;
    let (cloned_comm, mut sum) = (Communicator::clone(&comm), [1u32]);
    comm.all_reduce(&mut sum, Op::Sum)?;
    assert_eq!(sum, [2]);
    comm.close()?;
    universe.world().barrier();
    drop(universe);
    assert!(cloned_comm.all_reduce(&mut sum, Op::Sum).is_err());
    Ok(())
}

fn uses_coordinator_from_environment() -> Result<String> {
    let mut config = Config::default().token(Token::new(TOKEN)?);
    let address = format!("127.0.0.1:{}", config.host_coordinator("127.0.0.1:0".parse()?)?);
    let coordinator_variable = ("RINGLEADER_COORDINATOR", &*address);
    let run_barrier = || Ok(ringleader_mpi::join()?.barrier()?);
    // An embedded coordinator would accept this token, so rejection shows that the external one is used.
    spawn_mpirun(2, &[coordinator_variable, ("RINGLEADER_TOKEN", Token::generate().expose())], run_barrier)?
        .assert_failure_contains(&["token"])?;
    spawn_mpirun(2, &[coordinator_variable], run_barrier)?.assert_success()
}

fn unnamed_jobs_share_a_coordinator() -> Result<String> {
    let mut config = Config::default().token(Token::new(TOKEN)?);
    let address = format!("127.0.0.1:{}", config.host_coordinator("127.0.0.1:0".parse()?)?);
    let variables = [("RINGLEADER_COORDINATOR", &*address)];
    let mut first_job = spawn_mpirun(2, &variables, || {
        let _job = ringleader_mpi::join()?;
        println!("joined");
        loop {
            std::thread::park();
        }
    })?;
    first_job.wait_for_line("joined")?;
    spawn_mpirun(2, &variables, || Ok(ringleader_mpi::join()?.barrier()?))?.assert_success()
}

/// Creates a test that runs `program` on two ranks, and expects `mpirun` to fail and print all `fragments`.
fn make_failure_trial(name: &str, fragments: &'static [&str], program: RankProgram) -> Trial {
    make_trial(name, move || spawn_mpirun(2, &[], program)?.assert_failure_contains(fragments))
}

fn make_success_trial(name: &str, world_size: usize, link: &'static str, program: RankProgram) -> Trial {
    make_trial(&format!("{name}::{world_size}::{link}"), move || {
        spawn_mpirun(world_size, &[("RINGLEADER_LINK", link)], program)?.assert_success()
    })
}

fn make_trial(name: &str, test: impl FnOnce() -> Result<String> + Send + 'static) -> Trial {
    Trial::test(name, move || test().map(drop).map_err(|error| format!("{error:#}").into()))
}

fn main() -> std::process::ExitCode {
    ringleader_tests::run_rank_if_requested();
    let trials = vec![
        make_success_trial("passes_conformance_suite", 1, "auto", run_conformance),
        make_success_trial("passes_conformance_suite", 2, "quic", run_conformance),
        make_success_trial("passes_conformance_suite", 3, "auto", run_conformance),
        make_success_trial("passes_conformance_suite", 4, "auto", run_conformance),
        make_success_trial("all_reduce_matches_native_backend", 3, "auto", run_native_comparison),
        make_success_trial(
            "reductions_propagate_nan_and_avoid_overflow",
            3,
            "auto",
            run_nan_and_overflow_reductions,
        ),
        make_success_trial(
            "application_can_initialize_and_finalize_mpi",
            2,
            "auto",
            run_with_application_initialized_mpi,
        ),
        make_success_trial("reproducible_sum_is_in_rank_order", 4, "auto", run_reproducible_sum),
        make_success_trial("concurrent_groups_get_different_tags", 2, "auto", run_concurrent_group_creation),
        make_failure_trial("free_error_fails_next_collective", &["error: ", "MPI_Comm_free"], || {
            Ok(join_and_fail_to_free_group()?.all_reduce(&mut [1u8], Op::Sum)?)
        }),
        make_failure_trial("free_error_fails_close", &["error: ", "MPI_Comm_free"], || {
            Ok(join_and_fail_to_free_group()?.close()?)
        }),
        make_trial("uses_coordinator_from_environment", uses_coordinator_from_environment),
        make_trial("unnamed_jobs_share_a_coordinator", unnamed_jobs_share_a_coordinator),
        make_failure_trial("dropped_job_reports_failed_call", &["never reported", "xor"], || {
            drop(ringleader_mpi::join()?.all_reduce_async(vec![1f32], Op::Xor));
            Ok(())
        }),
        make_failure_trial("mismatched_counts_fail", &["3 x f32", "4 x f32"], || {
            let comm = ringleader_mpi::join()?;
            Ok(comm.all_reduce(&mut vec![0f32; 3 + comm.rank()], Op::Sum)?)
        }),
        make_failure_trial("short_all_to_all_block_fails", &["all_to_all", "1 x u8", "2 x u8"], || {
            run_all_to_all_with_expected_count(2)
        }),
        make_failure_trial("long_all_to_all_block_fails", &["all_to_all", "1 x u8", "0 x u8"], || {
            run_all_to_all_with_expected_count(0)
        }),
        make_failure_trial("error_identifies_rank_that_left", &["rank 1 (", "left"], || {
            let comm = ringleader_mpi::join()?;
            Ok(if comm.rank() == 0 { comm.all_reduce(&mut [1u8], Op::Sum) } else { Ok(()) }?)
        }),
        make_failure_trial("stalled_fabric_times_out", &["timeout during all_reduce"], || {
            let comm = ringleader_mpi::join()?;
            comm.barrier()?;
            IS_STALLED.store(true, Ordering::Relaxed);
            Ok(comm.run(Call::all_reduce(&mut [1u8], Op::Sum).timeout(Duration::from_secs(1)))?)
        }),
        make_failure_trial("single_threaded_mpi_is_rejected", &["MPI_THREAD_MULTIPLE"], || {
            let _universe = mpi::initialize();
            Ok(ringleader_mpi::join().map(drop)?)
        }),
    ];
    // MPI ranks busy-poll, so concurrent jobs would compete for cores. Default to one test thread.
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(1);
    libtest_mimic::run(&arguments, trials).exit_code()
}
