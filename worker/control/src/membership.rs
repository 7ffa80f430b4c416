//! A worker's view of its job, as a pure state machine.
//!
//! A restarted coordinator rebuilds the job from this state alone. This module also implements the worker
//! side of the commit protocol:
//!
//! - A commit is a barrier. If a rank completes it, all ranks have entered it.
//! - If a commit is interrupted, each surviving rank reports the last commit that it entered, and the next
//!   epoch's plan records whether all of them entered it.
//! - A rollback takes effect immediately. A commit takes effect only after the new epoch's first barrier,
//!   when every member has the decision, so that a coordinator crash during the broadcast cannot leave
//!   the decision applied on only some ranks.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringleader_shared::failure::{Death, Failure, Identity};
use ringleader_shared::ids::{EpochId, GroupId, Rank, Text};
use ringleader_shared::message::{
    CommitState, EpochMessage, JoinHistory, JoinRequest, MembershipEvent, Refusal, ToCoordinator, ToWorker,
    WaitReason,
};
use ringleader_shared::plan::Plan;

use crate::group_failures::GroupFailures;

/// Deduplication key: one event is stored per key. Events are replayed in key order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum EventKey {
    FirstFailure,
    RankLoss(Rank),
}

/// The effect of a coordinator message on the calling threads.
pub enum MembershipChange {
    /// A new epoch started, which terminates all groups of the previous epoch.
    NewEpoch(Arc<Plan>),
    NewEvent(EpochMessage),
    /// The coordinator refused or evicted this worker.
    Refused,
}

pub struct Membership {
    pub join_request: JoinRequest,
    plan: Option<(Arc<Plan>, Rank)>,
    commit_state: CommitState,
    is_ready: bool,
    /// The events that concern all groups: at most one for each rank, and the first failure.
    events: BTreeMap<EventKey, MembershipEvent>,
    group_failures: GroupFailures,
    /// Whether joining workers are waiting to be admitted at the next commit.
    pub has_pending_joins: bool,
    pub wait_reason: Option<WaitReason>,
    pub refusal: Option<Refusal>,
}

impl Membership {
    pub fn new(join_request: JoinRequest) -> Self {
        let (commit_state, events) = (CommitState::default(), BTreeMap::new());
        Self {
            join_request,
            plan: None,
            commit_state,
            is_ready: false,
            events,
            group_failures: GroupFailures::default(),
            has_pending_joins: false,
            wait_reason: None,
            refusal: None,
        }
    }

    pub fn get_plan(&self) -> Option<&Arc<Plan>> {
        self.plan.as_ref().map(|(plan, _)| plan)
    }

    pub fn get_rank(&self) -> Option<Rank> {
        self.plan.as_ref().map(|&(_, rank)| rank)
    }

    pub fn is_in_epoch(&self, epoch: EpochId) -> bool {
        self.get_plan().is_some_and(|plan| plan.id == epoch)
    }

    pub fn get_commit_state(&self) -> CommitState {
        self.commit_state
    }

    /// Returns this rank's identity in `plan`, which must be one of this worker's plans.
    pub fn get_identity(&self, plan: &Plan) -> Identity {
        plan.get_identity(plan.find_rank(self.join_request.member.id).expect("the worker is a member"))
    }

    /// Iterates over the recorded events of the current epoch that concern `group`.
    pub fn iter_group_events(&self, group: GroupId) -> impl Iterator<Item = MembershipEvent> {
        let failure = self.group_failures.get_failure(group).cloned();
        self.events
            .values()
            .cloned()
            .chain(failure.map(|failure| MembershipEvent::GroupFailed(group, failure)))
    }

    /// Frees the state of `group`, which has ended on this rank.
    pub fn end_group(&mut self, group: GroupId) {
        self.group_failures.end_group(group);
    }

    pub fn iter_epoch_messages(&self) -> impl Iterator<Item = EpochMessage> {
        self.get_plan().into_iter().flat_map(|plan| {
            let failures = self.group_failures.iter_failures();
            let failures =
                failures.map(|(group, failure)| MembershipEvent::GroupFailed(group, failure.clone()));
            self.events.values().cloned().chain(failures).map(|event| EpochMessage { epoch: plan.id, event })
        })
    }

    /// Returns the first failure of the current epoch, if any.
    pub fn get_failure(&self) -> Option<&Failure> {
        if let Some(MembershipEvent::EpochFailed(failure)) = self.events.get(&EventKey::FirstFailure) {
            Some(failure)
        } else {
            None
        }
    }

    /// Returns whether the epoch has failed, or the coordinator has refused or evicted this worker.
    pub fn is_epoch_over(&self) -> bool {
        self.get_failure().is_some() || self.refusal.is_some()
    }

    /// Returns whether a death or leave event is recorded for `rank`.
    pub fn is_rank_lost(&self, rank: Rank) -> bool {
        self.events.contains_key(&EventKey::RankLoss(rank))
    }

    /// Returns the messages to send first on a new coordinator connection.
    pub fn make_handshake_messages(&self) -> Vec<ToCoordinator> {
        let history = self.plan.as_ref().map_or(self.join_request.history.clone(), |(plan, rank)| {
            JoinHistory::Member(plan.make_rank_plan(*rank))
        });
        let join = ToCoordinator::Join(Box::new(JoinRequest { history, ..self.join_request.clone() }));
        [join]
            .into_iter()
            .chain(self.iter_epoch_messages().map(ToCoordinator::EpochMessage))
            .chain(self.make_ready_message())
            .collect()
    }

    pub fn handle_message(&mut self, message: ToWorker) -> Option<MembershipChange> {
        match message {
            ToWorker::Epoch(rank_plan) if !self.is_in_epoch(rank_plan.layout.id) => {
                let Some((plan, rank)) = Plan::new(&rank_plan).and_then(|plan| {
                    plan.find_rank(self.join_request.member.id).map(|rank| (Arc::new(plan), rank))
                }) else {
                    let reason = format!(
                        "the coordinator's plan of epoch {} is inconsistent or omits this rank",
                        rank_plan.layout.epoch
                    );
                    return self.handle_message(ToWorker::Refused(Refusal::Invalid(Text(reason))));
                };
                self.enter_epoch(&plan, rank);
                return Some(MembershipChange::NewEpoch(plan));
            }
            ToWorker::Member(epoch, rank, member) if self.is_in_epoch(epoch) => {
                self.get_plan()?.add_members(&[(rank, member)])
            }
            ToWorker::EpochMessage(epoch_message) => {
                return self
                    .record_event(&epoch_message)
                    .then_some(MembershipChange::NewEvent(epoch_message));
            }
            ToWorker::Refused(refusal) => {
                self.refusal = Some(refusal);
                return Some(MembershipChange::Refused);
            }
            ToWorker::Waiting(wait_reason) => {
                if wait_reason == WaitReason::Admission {
                    self.join_request.history = JoinHistory::ObservedRunningJob;
                }
                self.wait_reason = Some(wait_reason);
            }
            ToWorker::JoinsPending(epoch, has_pending_joins) if self.is_in_epoch(epoch) => {
                self.has_pending_joins = has_pending_joins
            }
            ToWorker::Committed(commit)
                if self.commit_state.holds_state && self.commit_state.entered == commit =>
            {
                self.finish_commit()
            }
            _ => {}
        }
        None
    }

    fn enter_epoch(&mut self, plan: &Arc<Plan>, rank: Rank) {
        self.plan = Some((plan.clone(), rank));
        (self.is_ready, self.has_pending_joins, self.wait_reason) = (false, false, None);
        self.events.clear();
        self.group_failures = GroupFailures::default();
        if plan.state_holders[rank.index()] {
            self.mark_state_holder();
            self.commit_state.entered = self.commit_state.entered.min(plan.committed);
        } else {
            self.commit_state = CommitState::default();
        }
    }

    /// Records the event in `epoch_message`. Returns whether it is new and belongs to the current epoch.
    pub fn record_event(&mut self, epoch_message: &EpochMessage) -> bool {
        let Some(plan) = self.get_plan().filter(|plan| plan.id == epoch_message.epoch) else { return false };
        let make_loss_key =
            |rank: Rank| (rank.index() < plan.get_world_size()).then_some(EventKey::RankLoss(rank));
        let keys = match &epoch_message.event {
            // `Death::Absent` is not a rank loss: the rank may still reconnect to the restarted coordinator.
            MembershipEvent::EpochFailed(Failure::Died(identity, death)) if *death != Death::Absent => {
                [Some(EventKey::FirstFailure), make_loss_key(identity.rank)]
            }
            MembershipEvent::EpochFailed(_) => [Some(EventKey::FirstFailure), None],
            MembershipEvent::GroupFailed(group, failure) => {
                return self.group_failures.record_failure(*group, failure);
            }
            MembershipEvent::Left(leave_message) => [make_loss_key(leave_message.rank), None],
            // `GroupClosed` events are not stored: their number is unbounded, and applying one is idempotent.
            MembershipEvent::GroupClosed(_, group_leave) => {
                // The first call is the rendezvous. If it has completed, no member is yet to create the group.
                if group_leave.completed > 0 {
                    self.group_failures.end_group(group_leave.group);
                }
                return true;
            }
        };
        let previous_count = self.events.len();
        for key in keys.into_iter().flatten() {
            self.events.entry(key).or_insert_with(|| epoch_message.event.clone());
        }
        self.events.len() > previous_count
    }

    /// Records that this rank makes no more calls in `epoch`. Returns the `Ready` message for the
    /// coordinator, unless `epoch` is not current or the rank was already ready.
    pub fn mark_ready(&mut self, epoch: EpochId) -> Option<ToCoordinator> {
        let is_newly_ready = self.is_in_epoch(epoch) && !std::mem::replace(&mut self.is_ready, true);
        self.make_ready_message().filter(|_| is_newly_ready)
    }

    fn make_ready_message(&self) -> Option<ToCoordinator> {
        self.get_plan().filter(|_| self.is_ready).map(|plan| ToCoordinator::Ready(plan.id, self.commit_state))
    }

    /// Adopts the plan's commit number. Called after the epoch's first barrier completes.
    pub fn confirm_epoch(&mut self) {
        if let Some((plan, _)) = self.plan.as_ref().filter(|_| self.commit_state.holds_state) {
            self.commit_state.committed = plan.committed;
        }
    }

    /// Records that a joining rank now holds the application state from the start of the epoch.
    pub fn mark_state_holder(&mut self) {
        if let Some((plan, _)) = self.plan.as_ref().filter(|_| !self.commit_state.holds_state) {
            self.commit_state =
                CommitState { entered: plan.committed, committed: plan.committed, holds_state: true };
        }
    }

    /// Enters the next commit and returns its number. A rank that commits counts as a state holder.
    pub fn enter_commit(&mut self) -> u64 {
        self.mark_state_holder();
        self.commit_state.entered = self.commit_state.committed + 1;
        self.commit_state.entered
    }

    pub fn finish_commit(&mut self) {
        self.commit_state.committed = self.commit_state.entered;
    }

    /// Returns whether `commit`, which this rank entered, succeeded, or `None` while it is undecided.
    pub fn get_commit_decision(&self, commit: u64) -> Option<bool> {
        if self.commit_state.committed >= commit {
            Some(true)
        } else {
            (self.commit_state.entered < commit).then_some(false)
        }
    }
}
