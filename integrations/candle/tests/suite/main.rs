//! Multi-process tests, launched with `ringleader run`. `--include-ignored` adds the slow tests.

mod collectives;
mod generation;
mod gradients;
mod layers;
mod training;

// Cargo does not give a test the paths of example binaries, so the examples are modules of this binary.
#[path = "../../examples/generate/main.rs"]
mod generate_example;
#[path = "../../examples/train.rs"]
mod train_example;

use std::ffi::{OsStr, OsString};
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use libtest_mimic::{Arguments, Trial};
use ringleader_tests::{Process, RankProgram, TOKEN, make_rank_command};

/// If this is its first argument, the test binary runs the `ringleader` CLI.
const RUN_CLI_FLAG: &str = "--run-cli";

/// If this environment variable is set, a rank process runs the example that it names.
const EXAMPLE_VARIABLE: &str = "TESTS_RUN_EXAMPLE";

/// Launches `world_size` single-threaded processes of `program`, with `RINGLEADER_LINK` set to `link`.
fn launch_job(world_size: usize, link: &str, program: &Command) -> Result<Process> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([RUN_CLI_FLAG, "run", "-n", &world_size.to_string(), "--"]);
    command.arg(program.get_program()).args(program.get_args());
    command.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("RINGLEADER_TOKEN", TOKEN).env("RINGLEADER_LINK", link).env("RAYON_NUM_THREADS", "1");
    Process::spawn_command(command)
}

/// Returns the command that runs the example `name`.
fn make_example_command(name: &str, first_argument: impl AsRef<OsStr>) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env(EXAMPLE_VARIABLE, name).arg(first_argument);
    Ok(command)
}

fn make_trial(name: &str, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, move || test().map_err(|error| format!("{error:#}").into()))
}

/// Creates a test that runs `program` with each of `world_sizes`, and expects every rank to succeed.
fn make_rank_trial(name: &str, world_sizes: &'static [usize], program: RankProgram) -> Trial {
    let run_job = move |&world_size: &usize| {
        launch_job(world_size, "auto", &make_rank_command(program, ()))?.assert_success().map(drop)
    };
    make_trial(name, move || world_sizes.iter().try_for_each(run_job))
}

/// Returns a tensor of pseudorandom values in `-1.0..1.0` that depend only on `seed`.
fn make_seeded_tensor(seed: usize, dims: &[usize]) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let values = (0..dims.iter().product()).map(|_| 2.0 * random.f32() - 1.0);
    Ok(Tensor::from_iter(values, &Device::Cpu)?.reshape(dims)?)
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f32) -> Result<()> {
    let location = std::panic::Location::caller();
    ensure!(actual.shape() == expected.shape(), "{location}: got {actual:?}, but expected {expected:?}");
    if actual.elem_count() == 0 {
        return Ok(());
    }
    // Use f32, because candle's conversion from f8 to f64 does not terminate.
    let to_values = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
    let is_close =
        to_values(actual)?.iter().zip(to_values(expected)?).all(|(a, b)| (a - b).abs() <= tolerance);
    ensure!(is_close, "{location}: got\n{actual}\nbut expected\n{expected}");
    Ok(())
}

#[track_caller]
fn assert_fails<T>(result: candle_core::Result<T>, expected: &str) {
    let message = result.err().expect("expected an error, got Ok").to_string();
    assert!(message.contains(expected), "expected the error {message:?} to contain {expected:?}");
}

fn main() -> Result<ExitCode> {
    ringleader_tests::run_rank_if_requested();
    let arguments: Vec<OsString> = std::env::args_os().collect();
    if arguments.get(1).is_some_and(|first_argument| first_argument == RUN_CLI_FLAG) {
        return Ok(ringleader_cli::main(arguments[..2].into(), arguments[2..].into()).into());
    }
    match std::env::var(EXAMPLE_VARIABLE).as_deref() {
        Ok("generate") => return generate_example::main().map(|()| ExitCode::SUCCESS),
        Ok("train") => return train_example::main().map(|()| ExitCode::SUCCESS),
        _ => {}
    }
    let modules = [
        collectives::list_trials,
        gradients::list_trials,
        layers::list_trials,
        generation::list_trials,
        training::list_trials,
    ];
    Ok(libtest_mimic::run(
        &Arguments::from_args(),
        modules.iter().flat_map(|list_trials| list_trials()).collect(),
    )
    .exit_code())
}
