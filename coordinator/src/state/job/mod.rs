//! The state of one job. Each submodule implements one part of its behaviour.

mod admission;
mod dispatch;
mod epochs;
mod restore;
mod throttling;
mod views;

use std::time::Duration;

use ringleader_shared::ids::{JobId, JobName, MemberId, WorldSize};
use ringleader_shared::message::WaitReason;

use super::calls::TimeoutProbe;
use super::context::SessionId;
use super::gpus::BackendNegotiations;
use super::membership::EpochMembership;
use super::pending_joins::PendingJoins;
use super::unnamed_launches::UnnamedLaunches;
use super::view::{History as JobHistory, JobView};

pub struct Job {
    pub name: JobName,
    /// False for a job that was restored after a coordinator restart while another job had its name.
    owns_name: bool,
    world_size: WorldSize,
    dead_after: Option<Duration>,
    pending_joins: PendingJoins,
    unnamed_launches: UnnamedLaunches,
    membership: Option<EpochMembership>,
    /// At most one per group. Each is removed when it completes, within its probe timeout.
    timeout_probes: Vec<TimeoutProbe>,
    backend_negotiations: BackendNegotiations,
    last_sent: SentUpdates,
    creation_time: Duration,
    history: JobHistory,
    wait_reason: Option<WaitReason>,
    ended: Option<EndedJob>,
    view: Option<JobView>,
    view_time: Duration,
    has_new_view: bool,
}

/// The final state of a job.
pub struct EndedJob {
    /// `None` if members that have not reconnected may still restore the job.
    pub id: Option<JobId>,
    pub view: JobView,
}

/// The updates last sent to the workers, stored so that only changes are sent.
#[derive(Default)]
struct SentUpdates {
    wait_reason: Option<WaitReason>,
    has_pending_joins: Option<bool>,
    wait_reason_time: Duration,
}

impl Job {
    pub fn new(name: JobName, world_size: WorldSize, owns_name: bool, now: Duration) -> Self {
        Self {
            name,
            owns_name,
            world_size,
            creation_time: now,
            history: JobHistory::default(),
            wait_reason: None,
            dead_after: None,
            pending_joins: PendingJoins::default(),
            unnamed_launches: UnnamedLaunches::default(),
            membership: None,
            timeout_probes: Vec::new(),
            backend_negotiations: BackendNegotiations::default(),
            last_sent: SentUpdates::default(),
            ended: None,
            view: None,
            view_time: now,
            has_new_view: false,
        }
    }

    /// Converts an ended job into a new job with the same pending joins.
    pub fn into_next_run(self, now: Duration) -> Self {
        Self {
            pending_joins: self.pending_joins,
            unnamed_launches: self.unnamed_launches,
            dead_after: self.dead_after,
            ..Self::new(self.name, self.world_size, self.owns_name, now)
        }
    }

    pub fn iter_joiner_sessions(&self) -> impl Iterator<Item = SessionId> {
        self.pending_joins.iter().map(|(session, _)| session)
    }

    pub fn get_id(&self) -> Option<JobId> {
        self.membership.as_ref().map(|membership| membership.plan.job)
    }

    pub fn has_member(&self, id: MemberId) -> bool {
        self.membership.as_ref().is_some_and(|membership| membership.plan.find_rank(id).is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.membership.is_none() && self.pending_joins.len() == 0
    }

    pub fn take_ended(&mut self) -> Option<EndedJob> {
        self.ended.take()
    }
}
