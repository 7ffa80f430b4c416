//! The `ringleader` command as a library function, so that the Python wheel can also provide it.

mod bench;
mod coordinator;
mod device_buffers;
mod doctor;
mod flags;
mod launch;
mod output;
mod signals;
mod status;
pub mod timing;
mod worker;
mod workload;

use std::ffi::OsString;
use std::io::IsTerminal;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use ringleader::Token;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::prelude::*;

use crate::output::{LogWriter, print_line};

/// A cluster coordinator, and collectives that detect, report and tolerate rank failures.
#[derive(Parser)]
#[command(name = "ringleader", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serves rendezvous, health and metrics for any number of jobs.
    #[command(after_help = "Example: ringleader coordinator --http :29701")]
    Coordinator(coordinator::Args),
    /// Starts the ranks of a program on this node, with an embedded coordinator.
    #[command(
        after_help = "Examples:\n  ringleader run -n 4 -- python train.py\n  ringleader run -n gpu --nodes 2 --coordinator master -- python train.py"
    )]
    Run(launch::Args),
    /// Joins a job and runs collectives with verified results, as a burn-in or canary test.
    #[command(after_help = "Example: ringleader worker --coordinator master --world-size 2:8 --duration 60s")]
    Worker(worker::Args),
    /// Times collectives, and checks their results.
    #[command(after_help = "Example: ringleader bench -n 4 --op all --dtype bf16 --sizes 8,8K,64M")]
    Bench(bench::Args),
    /// Shows the status of each job, with a diagnosis if it is stalled or slow.
    #[command(
        after_help = "Examples:\n  ringleader status\n  ringleader status --coordinator master --watch"
    )]
    Status(status::Args),
    /// Checks this host and, run as a job, measures each link of the ring.
    #[command(
        after_help = "Examples:\n  ringleader doctor\n  ringleader run --nodes 4 --coordinator master -n 1 -- ringleader doctor"
    )]
    Doctor(doctor::Args),
    /// Prints completions for a shell.
    #[command(after_help = "Example: source <(ringleader completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Prints this user's authentication token, and generates one if none exists.
    Token {
        /// Print a new random token instead, without storing it.
        #[arg(long)]
        new: bool,
    },
}

/// Runs the command with `arguments`, and returns its exit code. `self_command` is the command prefix that
/// re-executes this program. The process must be single-threaded, because the launcher forks.
pub fn main(self_command: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let command = match Cli::try_parse_from([OsString::from("ringleader")].iter().chain(&arguments)) {
        Ok(cli) => cli.command,
        Err(error) if error.use_stderr() || std::io::stdout().is_terminal() => error.exit(),
        // `--help` or `--version`. clap would discard a write error.
        Err(help) => return output::report_result(print_line(help.to_string().trim_end()).map(|()| 0)),
    };
    let level =
        if matches!(command, Command::Coordinator(_)) { LevelFilter::INFO } else { LevelFilter::WARN };
    let result = init_logging(level).and_then(|()| match command {
        Command::Coordinator(args) => coordinator::main(&args),
        Command::Run(args) => launch::main(args),
        Command::Worker(args) => worker::main(&args),
        Command::Bench(args) => bench::main(&args, [self_command, arguments].concat()),
        Command::Status(args) => status::main(&args),
        Command::Doctor(args) => doctor::main(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "ringleader", &mut script);
            print_line(String::from_utf8_lossy(&script)).map(|()| 0)
        }
        Command::Token { new } => {
            print_line(if new { Token::generate() } else { Token::from_env()? }.expose()).map(|()| 0)
        }
    });
    output::report_result(result)
}

/// Configures logging from `RINGLEADER_LOG`: a level that overrides `level`, `json`, or both comma-separated.
fn init_logging(mut level: LevelFilter) -> Result<()> {
    let mut is_json = false;
    for option in std::env::var_os("RINGLEADER_LOG")
        .unwrap_or_default()
        .to_string_lossy()
        .split(',')
        .map(str::trim)
        .filter(|option| !option.is_empty())
    {
        match option.eq_ignore_ascii_case("json") {
            true => is_json = true,
            false => {
                level = option.parse().with_context(|| {
                    format!("RINGLEADER_LOG expects a log level or `json`, got {option:?}")
                })?
            }
        }
    }
    // Enable only the `ringleader` targets: the HTTP server's logs are not useful to users.
    let filter = tracing_subscriber::filter::Targets::new().with_target("ringleader", level);
    let layer =
        tracing_subscriber::fmt::layer().with_target(false).with_ansi(false).with_writer(|| LogWriter);
    let layer = if is_json { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
    Ok(tracing_subscriber::registry().with(layer).with(filter).try_init()?)
}
