//! The identity of a multi-node `ringleader run` that has no `--job`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::ids::{ParseError, Text};

/// The environment variable that `ringleader run` sets for its ranks. Its value is unique to the launcher.
/// It is an [`UnnamedLaunch`] if the coordinator must check that the ranks belong together.
pub const LAUNCH_VARIABLE: &str = "RINGLEADER_LAUNCH";

/// The values by which a coordinator detects two launches under the default job name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnnamedLaunch {
    /// A hash of the program, its arguments and `--nodes`.
    pub command_hash: u64,
    /// A random ID of the launcher process.
    pub launcher_id: u64,
    /// Whether the coordinator's address is loopback, so that all nodes must be on one host.
    pub allows_shared_host: bool,
    /// `--nodes`, unless it is a range.
    pub node_count: Option<usize>,
    /// A hash of the batch scheduler's job ID, if all nodes must belong to one scheduler job.
    pub scheduler_job_hash: Option<u64>,
}

impl fmt::Display for UnnamedLaunch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (node_count, scheduler_job_hash) =
            (self.node_count.unwrap_or(0), self.scheduler_job_hash.unwrap_or(0));
        write!(
            f,
            "{}/{}/{}/{node_count}/{scheduler_job_hash}",
            self.launcher_id, self.command_hash, self.allows_shared_host
        )
    }
}

impl FromStr for UnnamedLaunch {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut fields = text.splitn(5, '/');
        let mut parse_fields = || {
            Some(Self {
                launcher_id: fields.next()?.parse().ok()?,
                command_hash: fields.next()?.parse().ok()?,
                allows_shared_host: fields.next()?.parse().ok()?,
                node_count: Some(fields.next()?.parse().ok()?).filter(|&count| count != 0),
                scheduler_job_hash: Some(fields.next()?.parse().ok()?).filter(|&hash| hash != 0),
            })
        };
        parse_fields()
            .ok_or(ParseError("expected LAUNCHER_ID/COMMAND_HASH/BOOL/NODE_COUNT/SCHEDULER_JOB_HASH".into()))
    }
}

/// The evidence that the nodes under one job name belong to more than one launch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum LaunchConflict {
    #[error("its nodes run different commands")]
    DifferentCommands,
    #[error("two of its nodes are on the host {0}")]
    SharedHost(Text),
    #[error("more than {0} nodes have joined it")]
    TooManyNodes(usize),
    #[error("its nodes belong to different jobs of the batch scheduler")]
    DifferentSchedulerJobs,
}
