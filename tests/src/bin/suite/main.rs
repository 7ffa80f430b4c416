//! Multi-process integration tests. `tests/run` builds and runs them. This binary accepts the standard
//! libtest arguments, and `--include-ignored` adds the slow tests.

mod broken_links;
mod call_order;
mod cancellation;
mod chaos;
mod collectives;
mod commands;
mod compression;
mod diagnosis;
mod elastic;
mod failures;
mod gpu;
mod invalid_calls;
mod joining;
mod launcher;
mod limits;
mod monitoring;
mod networks;
mod nodes;
mod outages;
mod pending_requests;
mod shutdown;
mod structure;
mod unauthenticated;
mod unreported_errors;

use libtest_mimic::{Arguments, Completion, Trial};
use ringleader_tests::Skip;

const SERIAL_KIND: &str = "serial";

/// The registered tests. `module` is the name prefix of the tests that are added next.
#[derive(Default)]
struct TestRegistry {
    module: &'static str,
    trials: Vec<Trial>,
}

impl TestRegistry {
    fn add_test(&mut self, name: &str, test: impl FnOnce() -> anyhow::Result<()> + Send + 'static) {
        self.add_trial(name, std::env::var_os("CI").is_none(), test);
    }

    /// Adds a test that runs serially, because its many ranks would starve concurrent tests of CPU time.
    fn add_serial_test(&mut self, name: &str, test: impl FnOnce() -> anyhow::Result<()> + Send + 'static) {
        self.add_test(name, test);
        let trial = self.trials.pop().unwrap();
        self.trials.push(trial.with_kind(SERIAL_KIND));
    }

    /// Adds a test that needs a real GPU. Only these tests may be skipped in CI.
    fn add_gpu_test(&mut self, name: &str, test: impl FnOnce() -> anyhow::Result<()> + Send + 'static) {
        self.add_trial(name, std::env::var_os("TESTS_NEED_GPU").is_none(), test);
    }

    fn add_trial(
        &mut self,
        name: &str,
        may_skip: bool,
        test: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
    ) {
        self.trials.push(Trial::ignorable_test(format!("{}::{name}", self.module), move || match test() {
            Ok(()) => Ok(Completion::Completed),
            Err(error) if error.is::<Skip>() && may_skip => {
                Ok(Completion::ignored_with(format!("skipped: {error}")))
            }
            Err(error) => Err(format!("{error:#}").into()),
        }));
    }

    fn add_slow_test(&mut self, name: &str, test: impl FnOnce() -> anyhow::Result<()> + Send + 'static) {
        self.add_test(name, test);
        let trial = self.trials.pop().unwrap();
        self.trials.push(trial.with_kind("slow").with_ignored_flag(true));
    }

    /// Adds `test` once per entry of `layouts`. A layout lists the number of ranks on each host.
    fn add_layout_tests(
        &mut self,
        name: &str,
        layouts: &[&'static [usize]],
        test: fn(&[usize]) -> anyhow::Result<()>,
    ) {
        for &layout in layouts {
            let rank_counts: Vec<_> = layout.iter().map(usize::to_string).collect();
            self.add_test(&format!("{name}::{}", rank_counts.join("+")), move || test(layout));
        }
    }
}

/// Registers each listed function as a test with the function's name.
macro_rules! add_tests {
    ($tests:ident: $($test:ident),* $(,)?) => { $($tests.add_test(stringify!($test), $test);)* };
}
use add_tests;

fn main() -> std::process::ExitCode {
    ringleader_tests::run_rank_if_requested();
    let mut tests = TestRegistry::default();
    macro_rules! register_modules {
        ($($module:ident),*) => {$(
            tests.module = stringify!($module);
            $module::register_tests(&mut tests);
        )*};
    }
    register_modules!(
        broken_links,
        call_order,
        cancellation,
        chaos,
        collectives,
        commands,
        compression,
        diagnosis,
        elastic,
        failures,
        gpu,
        invalid_calls,
        joining,
        launcher,
        limits,
        monitoring,
        networks,
        nodes,
        outages,
        pending_requests,
        shutdown,
        structure,
        unauthenticated,
        unreported_errors
    );
    let (serial_trials, parallel_trials) =
        tests.trials.into_iter().partition(|trial| trial.kind() == SERIAL_KIND);
    let arguments = Arguments::from_args();
    let parallel_result = libtest_mimic::run(&arguments, parallel_trials);
    let serial_result = libtest_mimic::run(&Arguments { test_threads: Some(1), ..arguments }, serial_trials);
    if parallel_result.has_failed() { parallel_result } else { serial_result }.exit_code()
}
