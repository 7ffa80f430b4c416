//! The status report returned by `ringleader status` and `/api/status`. Times are in seconds. Strings have
//! their control characters escaped, but are otherwise untrusted.

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use crate::ids::Rank;
use crate::plan::LinkKind;

macro_rules! define_report_enum {
    ($(#[$doc:meta])* pub enum $name:ident $variants:tt) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display, VariantArray)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        pub enum $name $variants
    };
}

/// The status of all jobs at one coordinator.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The active jobs, followed by recently failed jobs.
    pub jobs: Vec<JobReport>,
}

/// The status of one job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobReport {
    /// The job name.
    pub name: String,
    /// The configured world size, as `N` or `MIN:MAX`.
    pub world_size: String,
    /// The current epoch number; 0 before the first epoch.
    pub epoch: u64,
    /// Whether the job has ended. An ended job is reported only if it failed.
    pub ended: bool,
    /// The number of workers that are waiting to be admitted.
    pub joiners: usize,
    /// The job's most severe current problem, if any.
    pub diagnosis: Diagnosis,
    /// The ranks in ring order.
    pub ring: Vec<Rank>,
    /// The members, indexed by rank.
    pub ranks: Vec<RankReport>,
    /// The ranks that died most recently in earlier epochs.
    pub casualties: Vec<RankReport>,
    /// The most recent events, oldest first.
    pub events: Vec<EventReport>,
}

/// The result of a job's health analysis.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// The category of the problem.
    pub finding: Finding,
    /// The ranks that caused the problem. For a link, these are its sender and its receiver.
    pub culprits: Vec<Rank>,
    /// A one-sentence description of the problem.
    pub sentence: String,
}

define_report_enum! {
    /// The categories of [`Diagnosis`] in priority order. The first that applies is reported.
    pub enum Finding {
        /// Ranks made calls with different signatures.
        Mismatch,
        /// A rank died, or the epoch or a group failed for another reason.
        Failed,
        /// The job is waiting for ranks to join.
        Gathering,
        /// A rank's heartbeats have stopped.
        Silent,
        /// Ranks are blocked in a call that another rank has not entered.
        Stalled,
        /// Ranks are blocked in a cycle of waits.
        Deadlock,
        /// A link's bandwidth is far below the job's median.
        SlowLink,
        /// A link has a high packet loss rate.
        LossyLink,
        /// A rank consistently enters calls later than the other ranks.
        Straggler,
        /// No problem was detected.
        Healthy,
    }
}

define_report_enum! {
    /// The liveness state of a rank.
    pub enum Health {
        /// The rank's heartbeats are arriving.
        Healthy,
        /// No heartbeat has arrived for at least one second.
        Suspect,
        /// The rank died or was evicted.
        Dead,
        /// The rank left gracefully.
        Left,
    }
}

define_report_enum! {
    /// The state of a link, measured over the last few seconds.
    pub enum LinkHealth {
        /// No problem was detected.
        Healthy,
        /// The link's bandwidth is far below the job's median.
        Slow,
        /// The link has a high packet loss rate.
        Lossy,
    }
}

/// The status of one rank.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankReport {
    /// The rank in the job.
    pub rank: Rank,
    /// The name of the host that runs the rank.
    pub host: String,
    /// Equal for the ranks of an epoch that share memory, regardless of their hostnames.
    pub island: u32,
    /// The process id.
    pub pid: u32,
    /// The liveness state.
    pub health: Health,
    /// The time since the last heartbeat, or `None` if no heartbeat has arrived.
    pub heartbeat_age: Option<f64>,
    /// The backends that the rank has used.
    pub backends: Vec<String>,
    /// The distinct reasons why the rank's GPU buffers were staged through host memory.
    pub fallbacks: Vec<String>,
    /// The link kinds that the rank has used.
    pub link_kinds: Vec<LinkKind>,
    /// The number of completed calls, including failed ones.
    pub calls: u64,
    /// The total buffer size of the successful calls, in bytes.
    pub bytes: u64,
    /// The fraction of the last few seconds that the rank spent in calls.
    pub time_in_calls: Option<f64>,
    /// The call that has been blocked longest, if any call is blocked.
    pub waiting: Option<CallReport>,
    /// The flight recorder: the most recent calls as of the last heartbeat, oldest first.
    pub recent: Vec<CallReport>,
    /// The inter-host links with the most traffic.
    pub links: Vec<LinkReport>,
}

/// A completed or blocked call.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CallReport {
    /// The name of the call's group.
    pub group: String,
    /// The formatted signature, such as `all_reduce #1841 (1024 x f32, sum)`.
    pub call: String,
    /// The call's duration, or the time for which it has been blocked; `None` if it failed.
    pub duration: Option<f64>,
    /// The time since the call completed; 0 while it is blocked.
    pub age: f64,
}

/// The metrics of one direction of a link, measured over the last few seconds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LinkReport {
    /// The receiving rank.
    pub peer: Rank,
    /// The link's transport.
    pub kind: LinkKind,
    /// Whether the link is healthy, slow or lossy.
    pub health: LinkHealth,
    /// The smoothed round-trip time.
    pub round_trip: f64,
    /// The fraction of packets that were lost.
    pub loss: f64,
    /// The average send throughput.
    pub bytes_per_second: f64,
}

/// An entry in a job's event log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EventReport {
    /// The time since the event.
    pub age: f64,
    /// The log message.
    pub text: String,
}
