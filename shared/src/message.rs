//! The control messages between workers and their coordinator, including the epoch messages that workers
//! also forward to each other.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::Signature;
use crate::failure::{Failure, Identity, format_list};
use crate::gpu::{BackendDecision, BackendProposal};
use crate::ids::{EpochId, GroupId, JobName, Rank, Text, WorldSize};
use crate::launch::{LaunchConflict, UnnamedLaunch};
use crate::limits::{MAX_ADDRESSES, MAX_GROUPS, MAX_RANKS, truncate_list};
use crate::plan::{Member, RankPlan};
use crate::rank_metrics::RankMetrics;
use crate::report::Report;

/// A message from a worker to the coordinator.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToCoordinator {
    /// The first message on every worker connection.
    Join(Box<JoinRequest>),
    /// Sent instead of `Join`: requests the status report, after which the connection closes.
    GetReport,
    Heartbeat(Box<Heartbeat>),
    /// A membership event to propagate to the job.
    EpochMessage(EpochMessage),
    /// The rank will make no more calls in this epoch, and waits for the next epoch.
    Ready(EpochId, CommitState),
    /// A call timed out. Requests that the coordinator identify the ranks that never entered it.
    TimedOut(EpochId, TimeoutReport),
    /// The rank is about to use GPU buffers in a group for the first time.
    GpuProposal(EpochId, BackendProposal),
    /// Requests that the given rank dial the sender. Dialing it failed; it may be behind a NAT or firewall.
    RequestDial(EpochId, Rank, DialRequest),
    /// Requests the member record of the given rank.
    LookupMember(EpochId, Rank),
    /// The given ranks do not respond on the data plane. Each has its last connection errors, if any.
    PeersUnreachable(EpochId, Vec<(Rank, Option<Text>)>),
    /// The group's link to the given rank failed with the given cause. The coordinator relays this to that rank.
    LinkBroken(EpochId, Rank, GroupId, Text),
}

impl ToCoordinator {
    /// Truncates each list that the coordinator stores or relays to the length that a valid worker can send.
    pub fn truncate_lists(&mut self) {
        const MAX_RANK_COUNT: usize = MAX_RANKS as usize;
        let truncate_failure = |failure: &mut Failure| match failure {
            Failure::Unreachable { tried, .. } => truncate_list(tried, MAX_ADDRESSES),
            Failure::Mismatch(sides) => truncate_list(sides, MAX_RANK_COUNT),
            Failure::TimedOut { missing, .. } => truncate_list(missing, MAX_RANK_COUNT),
            _ => {}
        };
        match self {
            Self::Heartbeat(heartbeat) => {
                truncate_list(&mut heartbeat.groups, 2 * MAX_GROUPS);
                heartbeat.metrics.truncate_lists();
            }
            Self::EpochMessage(EpochMessage { event, .. }) => match event {
                MembershipEvent::EpochFailed(failure) | MembershipEvent::GroupFailed(_, failure) => {
                    truncate_failure(failure)
                }
                MembershipEvent::GroupClosed(_, group_leave) => {
                    group_leave.failure.iter_mut().for_each(truncate_failure)
                }
                MembershipEvent::Left(LeaveMessage { groups, .. }) => {
                    truncate_list(groups, 2 * MAX_GROUPS);
                    groups
                        .iter_mut()
                        .flat_map(|group_leave| &mut group_leave.failure)
                        .for_each(truncate_failure);
                }
            },
            Self::TimedOut(_, TimeoutReport { members: ranks, .. })
            | Self::GpuProposal(_, BackendProposal { members: ranks, .. }) => {
                truncate_list(ranks, MAX_RANK_COUNT)
            }
            Self::PeersUnreachable(_, peers) => truncate_list(peers, MAX_RANK_COUNT),
            _ => {}
        }
    }
}

/// A message from the coordinator to a worker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    /// The worker cannot be assigned to an epoch yet.
    Waiting(WaitReason),
    /// The worker is rejected or evicted. The connection closes after this message.
    Refused(Refusal),
    /// Starts a new epoch.
    Epoch(RankPlan),
    /// A member record that the worker requested, or needs for an upcoming `Dial`.
    Member(EpochId, Rank, Arc<Member>),
    /// A membership event in the worker's job.
    EpochMessage(EpochMessage),
    /// Whether joiners are waiting to be admitted at the next commit of this epoch.
    JoinsPending(EpochId, bool),
    /// Some rank has completed the commit with this number, so the commit is final.
    Committed(u64),
    /// Requests that the worker dial the given rank, which failed to dial the worker.
    Dial(EpochId, Rank, DialRequest),
    /// The negotiated backend for the group's GPU buffers.
    GpuDecision(GroupId, BackendDecision),
    RequestHeartbeat,
    /// The response to [`ToCoordinator::GetReport`].
    Report(Box<Report>),
    /// An explanation of a long wait, which the worker prints for the user.
    Diagnosis(Text),
    KeepAlive,
    /// The coordinator is shutting down gracefully.
    Shutdown,
    /// The given rank's link to the worker failed. If the worker still has the group open, it fails the epoch.
    LinkBroken(EpochId, Rank, GroupId, Text),
}

/// The type of connection that a rank is requested to open when it cannot accept one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum DialRequest {
    Quic,
    /// A TCP connection for the channel with this key.
    Tcp([u128; 3]),
}

/// A worker's request to join a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JoinRequest {
    pub job: JobName,
    pub world_size: WorldSize,
    /// The requested rank, or `None` to accept any rank.
    pub rank: Option<Rank>,
    /// The heartbeat timeout after which a rank is declared dead, if the user configured one.
    pub dead_after: Option<Duration>,
    /// Set for the nodes of a `ringleader run` that has no job name.
    pub unnamed_launch: Option<UnnamedLaunch>,
    /// The joining worker's member record.
    pub member: Member,
    pub history: JoinHistory,
}

/// A worker's state from earlier connections. A restarted coordinator restores jobs only from this.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum JoinHistory {
    /// The worker has no earlier state.
    None,
    /// The worker saw the job running without being a member, so it must not start a new run of the job.
    ObservedRunningJob,
    /// The worker is a member of this epoch.
    Member(RankPlan),
}

/// A rank's progress through the job's commits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommitState {
    /// The number of the last commit that the rank entered.
    pub entered: u64,
    /// The number of the last commit that the rank knows to be final.
    pub committed: u64,
    /// Whether the rank holds the job's state. If false, `entered` and `committed` must be ignored.
    pub holds_state: bool,
}

/// A rank's periodic liveness and progress report.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub groups: Vec<GroupProgress>,
    /// Whether any call is blocked. If so, the rank needs the deferred membership events.
    pub is_waiting: bool,
    pub metrics: RankMetrics,
}

/// A rank's progress in one group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GroupProgress {
    pub group: GroupId,
    /// The sequence number of the last call that the rank entered.
    pub entered: u64,
    /// The sequence number of the last call that succeeded.
    pub completed: u64,
    /// The call in which the rank is blocked.
    pub blocked: Option<Signature>,
    /// The last call that was rejected because of invalid arguments.
    pub refused: Option<Signature>,
    /// Whether the rank has received the group's [`BackendDecision`].
    pub has_gpu_decision: bool,
}

/// Identifies a call that timed out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TimeoutReport {
    pub group: GroupId,
    pub members: Vec<Rank>,
    pub call_number: u64,
    pub timeout: Duration,
}

/// A membership event in one epoch. It propagates both through the coordinator and directly between ranks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EpochMessage {
    pub epoch: EpochId,
    pub event: MembershipEvent,
}

/// A failure or a graceful leave, carried by an [`EpochMessage`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum MembershipEvent {
    /// Every group of the epoch has failed.
    EpochFailed(Failure),
    /// One group has failed.
    GroupFailed(GroupId, Failure),
    /// A rank has closed one group.
    GroupClosed(Rank, GroupLeave),
    /// A rank has left the job gracefully.
    Left(LeaveMessage),
}

/// Graceful-leave message, sent after all of this rank's data has been delivered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LeaveMessage {
    pub rank: Rank,
    /// The rank's final state in each of its groups.
    pub groups: Vec<GroupLeave>,
    /// The number of the last commit that the rank completed.
    pub committed: u64,
}

/// A rank's final state in a group that it leaves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GroupLeave {
    pub group: GroupId,
    /// The sequence number of the last call that the rank completed in the group.
    pub completed: u64,
    /// The group's failure, if any. The leave message can arrive before the failure event, and a rank that
    /// leaves because of a failure must not be reported as its cause.
    pub failure: Option<Failure>,
}

/// The reason why a worker has not been assigned to an epoch yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum WaitReason {
    /// The job has fewer than its minimum number of ranks.
    Ranks {
        /// The number of ranks that have joined.
        present: usize,
        /// The minimum world size.
        needed: usize,
        /// The lowest missing ranks. It is empty unless every joiner requested a specific rank.
        missing: Vec<Rank>,
    },
    /// The job is running, and admits joiners at its next commit if it is below its maximum size.
    Admission,
    /// These members have not yet reported that they are ready for the next epoch.
    Stragglers(Vec<Rank>),
    /// After a coordinator restart, too few members have reconnected to rule out a split brain.
    Majority,
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ranks { present, needed, missing } => {
                write!(f, "has {present} of {needed} ranks, {} missing", needed.saturating_sub(*present))?;
                let qualifier = if missing.len() < needed.saturating_sub(*present) { "such as " } else { "" };
                if missing.is_empty() {
                    Ok(())
                } else {
                    write!(f, " ({qualifier}rank {})", format_list(missing))
                }
            }
            Self::Admission => write!(
                f,
                "is running, and admits a joiner at its next commit if it is below its maximum size"
            ),
            Self::Stragglers(ranks) => {
                write!(f, "waits for rank {} to end the old epoch", format_list(ranks))
            }
            Self::Majority => {
                write!(f, "waits for a majority of its members to reach the restarted coordinator")
            }
        }
    }
}

/// The reason why the coordinator rejects or evicts a worker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The requested world size differs from the job's.
    #[error(
        "its world size is {job}, but this rank asked for {asked}; give every rank the same \
         RINGLEADER_WORLD_SIZE, or name a second job with --job or RINGLEADER_JOB"
    )]
    WorldSize {
        /// The job's world size.
        job: WorldSize,
        /// The world size that the worker requested.
        asked: WorldSize,
    },
    /// Another worker already has the requested rank.
    #[error(
        "duplicate rank: {0} has already joined; give each process its own RINGLEADER_RANK, or none, and \
         name a second job with --job or RINGLEADER_JOB"
    )]
    DuplicateRank(Identity),
    /// The fixed-size job is already running with all its ranks.
    #[error("it is already running with all its {0} ranks; name a second job with --job or RINGLEADER_JOB")]
    Full(usize),
    /// The join request is malformed or exceeds a limit.
    #[error("{0}")]
    Invalid(Text),
    /// The rank was removed from the job after missing heartbeats or failing to reconnect.
    #[error("this rank missed its heartbeat or reconnect deadline, and the job has evicted it")]
    Evicted,
    /// The rank was evicted because it is an endpoint of a broken link.
    #[error("this rank was dropped because {0}")]
    Dropped(Box<Failure>),
    /// No rank that holds the job's state remains.
    #[error("it has ended, or has lost every rank that held its state")]
    JobEnded,
    /// The job has no name, and its nodes may belong to different jobs.
    #[error(
        "{0}, so it cannot be told which nodes belong together; pass the same --job NAME to all nodes of a \
         job, and another name to each other job"
    )]
    AmbiguousLaunch(LaunchConflict),
}
