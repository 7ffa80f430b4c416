//! The command line of `ringleader run`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use ringleader::WorldSize;

use crate::flags::SettingFlags;

const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks to start. MIN:MAX starts MAX ranks of an elastic job, which continues while
    /// at least MIN remain. `gpu` starts one rank per GPU.
    #[arg(short = 'n', value_name = "N|MIN:MAX|gpu", value_parser = parse_rank_count)]
    pub ranks: RankCount,
    /// The number of nodes that run this command, with --coordinator set to one of them. MIN:MAX makes
    /// the job elastic.
    #[arg(long, value_name = "M|MIN:MAX")]
    pub nodes: Option<WorldSize>,
    /// Let the ranks inherit stdout and stderr, instead of prefixing each line with its rank.
    #[arg(long)]
    pub raw_output: bool,
    /// The maximum number of restarts after failures. An elastic job replaces the failed rank; a fixed
    /// job restarts all ranks.
    #[arg(long, value_name = "K", default_value_t = 0)]
    pub max_restarts: u32,
    /// The time between the signal that stops the ranks and SIGKILL, in which they can save a checkpoint
    /// [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = ringleader::parse_duration)]
    pub grace_period: Option<Duration>,
    /// The address on which to serve the status page and /metrics.
    #[arg(long, value_name = "ADDR:PORT", value_parser = crate::coordinator::parse_http_address)]
    pub http: Option<SocketAddr>,
    #[command(flatten)]
    pub flags: SettingFlags,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub program: Vec<OsString>,
}

impl Args {
    pub fn get_grace_period(&self) -> Duration {
        self.grace_period.unwrap_or(DEFAULT_GRACE_PERIOD)
    }
}

#[derive(Clone, Copy)]
pub enum RankCount {
    Explicit(WorldSize),
    PerGpu,
}

fn parse_rank_count(text: &str) -> Result<RankCount, ringleader::ParseError> {
    if text.eq_ignore_ascii_case("gpu") {
        Ok(RankCount::PerGpu)
    } else {
        text.parse().map(RankCount::Explicit)
    }
}

impl RankCount {
    /// Must be called after the launcher has forked, because CUDA initialization spawns threads.
    pub fn resolve_count(self) -> Result<WorldSize> {
        match self {
            Self::Explicit(size) => Ok(size),
            Self::PerGpu => match ringleader::cuda::device_count() {
                0 => bail!("-n gpu requires at least 1 GPU, but CUDA reports 0 devices"),
                count => Ok(WorldSize::Fixed(count as u32)),
            },
        }
    }
}
