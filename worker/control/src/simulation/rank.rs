//! A simulated rank, which performs the actions of a real [`StepMachine`] on a real [`Membership`], and the
//! global history that they are checked against.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ringleader_shared::failure::{Death, Failure};
use ringleader_shared::ids::{Epoch, EpochId, HostId, JobId, JobName, MemberId, Text, WorldSize};
use ringleader_shared::message::{
    EpochMessage, JoinHistory, JoinRequest, LeaveMessage, MembershipEvent, ToCoordinator,
};
use ringleader_shared::plan::{LinkChoice, Member, Plan, RankPlan};

use ringleader_core::error::Error;

use crate::membership::Membership;
use crate::state::EPOCH_ENDED_REASON;
use crate::step::{Action, Event, PendingRecovery, RankState, StepMachine, StepOperation};

/// A barrier's epoch and sequence number in that epoch. A step is identified by its commit barrier.
type BarrierId = (EpochId, u32);

/// The combined history of all ranks, used to check invariants.
#[derive(Default)]
pub struct GlobalHistory {
    plans: BTreeMap<EpochId, RankPlan>,
    job: Option<JobId>,
    entered_epochs: BTreeMap<Epoch, EpochId>,
    /// For each barrier, the members that entered it and whether any of them set the pending-joins flag.
    barriers: BTreeMap<BarrierId, (BTreeSet<MemberId>, bool)>,
    /// The state that each epoch's source rank sent to joining ranks.
    shared_states: BTreeMap<EpochId, Vec<BarrierId>>,
    /// Every step that any rank has finished.
    steps: Vec<BarrierId>,
    /// The number of interrupted commits that were rolled back (index 0) and committed (index 1).
    pub decision_counts: [usize; 2],
}

impl GlobalHistory {
    pub fn record_plan(&mut self, rank_plan: &RankPlan) {
        assert_eq!(
            self.plans.entry(rank_plan.layout.id).or_insert(rank_plan.clone()),
            rank_plan,
            "one epoch has two memberships"
        );
    }

    pub fn is_empty(&self) -> bool {
        self.plans.is_empty()
    }

    pub fn get_commit_count(&self) -> usize {
        self.steps.len()
    }

    pub fn get_epoch_count(&self) -> usize {
        self.entered_epochs.len()
    }

    fn record_epoch_entry(&mut self, plan: &Plan) {
        assert_eq!(
            *self.job.get_or_insert(plan.job),
            plan.job,
            "ranks entered epochs with different job IDs"
        );
        assert_eq!(
            *self.entered_epochs.entry(plan.epoch).or_insert(plan.id),
            plan.id,
            "one epoch has two memberships"
        );
    }

    fn record_finished_steps(&mut self, steps: &[BarrierId]) {
        let common_len = steps.len().min(self.steps.len());
        assert!(
            steps[..common_len] == self.steps[..common_len],
            "surviving ranks have different commit histories"
        );
        self.steps.extend(&steps[common_len..]);
    }
}

pub struct SimulatedRank {
    pub membership: Membership,
    /// Whether the worker has ended, after which the simulation replaces it with a joiner.
    pub has_exited: bool,
    machine: StepMachine,
    /// The action in progress, or `None` if `machine` has not started.
    action: Option<Action>,
    /// The plan of the world group that was opened last, and the error of a barrier that failed in it.
    plan: Option<Arc<Plan>>,
    barrier_error: Option<Error>,
    barrier_count: u32,
    is_in_barrier: bool,
    /// The plan of the application's communicator.
    adopted_plan: Option<Arc<Plan>>,
    /// The application state: the sequence of applied steps.
    steps: Vec<BarrierId>,
    /// The commit barrier of the step in progress, and whether it was interrupted.
    pending_step: Option<(BarrierId, bool)>,
}

impl SimulatedRank {
    pub fn new(id: MemberId, is_joiner: bool) -> Self {
        let member = Member {
            id,
            hostname: Text::default(),
            pid: id.0 as u32,
            host: HostId(id.0 % 3),
            kernel_id: 0,
            cores: Vec::new(),
            zone: Text::default(),
            link: LinkChoice::Auto,
            hosts_coordinator: false,
            port: 0,
            addresses: Vec::new(),
        };
        let history = if is_joiner { JoinHistory::ObservedRunningJob } else { JoinHistory::None };
        let world_size = WorldSize::Elastic { min: 2, max: 5 };
        let membership = Membership::new(JoinRequest {
            job: JobName::default(),
            world_size,
            rank: None,
            dead_after: None,
            unnamed_launch: None,
            member,
            history,
        });
        Self {
            membership,
            has_exited: false,
            machine: StepMachine::new(StepOperation::Join, None, PendingRecovery::default()),
            action: None,
            plan: None,
            barrier_error: None,
            barrier_count: 0,
            is_in_barrier: false,
            adopted_plan: None,
            steps: Vec::new(),
            pending_step: None,
        }
    }

    pub fn get_member_id(&self) -> MemberId {
        self.membership.join_request.member.id
    }

    pub fn get_commit_count(&self) -> usize {
        self.steps.len()
    }

    /// Returns whether this rank holds the state and is a member of every epoch since the last entered one,
    /// inclusive.
    pub fn has_current_state(&self, history: &GlobalHistory) -> bool {
        let Some((_, &last_epoch_id)) = history.entered_epochs.last_key_value() else { return false };
        let is_member = history.plans.range(last_epoch_id..).all(|(_, rank_plan)| {
            rank_plan.members.iter().any(|(_, member)| member.id == self.get_member_id())
        });
        is_member && self.membership.get_commit_state().holds_state && self.membership.refusal.is_none()
    }

    pub fn make_leave_message(&self) -> Option<ToCoordinator> {
        let (rank, committed) = (self.membership.get_rank()?, self.membership.get_commit_state().committed);
        let event = MembershipEvent::Left(LeaveMessage { rank, groups: Vec::new(), committed });
        Some(ToCoordinator::EpochMessage(EpochMessage { epoch: self.membership.get_plan()?.id, event }))
    }

    pub fn detect_exits(&mut self, live_members: &[MemberId]) -> Vec<ToCoordinator> {
        let Some(plan) = self.membership.get_plan().cloned() else { return Vec::new() };
        let exited_ranks =
            plan.iter_ranks().filter(|&rank| !live_members.contains(&plan.get_member(rank).unwrap().id));
        exited_ranks
            .filter_map(|rank| {
                self.report_failure(&plan, Failure::Died(plan.get_identity(rank), Death::ConnectionClosed))
            })
            .collect()
    }

    fn report_failure(&mut self, plan: &Plan, failure: Failure) -> Option<ToCoordinator> {
        let epoch_message = EpochMessage { epoch: plan.id, event: MembershipEvent::EpochFailed(failure) };
        self.membership.record_event(&epoch_message).then_some(ToCoordinator::EpochMessage(epoch_message))
    }

    /// Performs actions until one blocks, and returns the messages to send to the coordinator.
    pub fn perform_actions(
        &mut self,
        history: &mut GlobalHistory,
        has_links: bool,
        rng: &mut fastrand::Rng,
    ) -> Vec<ToCoordinator> {
        let mut messages = Vec::new();
        while !self.has_exited {
            let mut action = self.action.take();
            let event = match &mut action {
                Some(action) => self.poll_action(action, history, has_links, rng, &mut messages),
                None => Some(Event::Completed),
            };
            let Some(event) = event else {
                self.action = action;
                break;
            };
            let epoch_error = self.adopted_plan.as_ref().and_then(|plan| self.find_epoch_error(plan));
            let mut rank =
                RankState { membership: &mut self.membership, epoch_error, can_change_epoch: true };
            self.action = Some(self.machine.handle_event(event, &mut rank));
        }
        messages
    }

    /// Returns the outcome of `action`, or `None` while it blocks.
    fn poll_action(
        &mut self,
        action: &mut Action,
        history: &mut GlobalHistory,
        has_links: bool,
        rng: &mut fastrand::Rng,
        messages: &mut Vec<ToCoordinator>,
    ) -> Option<Event> {
        match action {
            Action::OpenWorld(_)
            | Action::ShareState { .. }
            | Action::RunBody
            | Action::RunCommitBarrier { .. } => {
                return if self.is_in_barrier {
                    self.poll_barrier(action, history, has_links, rng)
                } else {
                    self.enter_barrier(action, history)
                };
            }
            Action::FailEpoch(message) => messages.extend(
                self.membership.record_event(message).then(|| ToCoordinator::EpochMessage(message.clone())),
            ),
            Action::AwaitEpoch { ready_message, wait } => {
                messages.extend(ready_message.take());
                if !wait.is_over(&self.membership) {
                    return self.get_refusal_error().map(Event::Failed);
                }
            }
            Action::AdoptWorld { .. } => self.adopted_plan = self.plan.clone(),
            Action::FinishCalls | Action::WaitForCollectives => {}
            Action::Return(Ok(())) => {
                self.apply_step(history);
                self.machine = StepMachine::new(
                    StepOperation::Step,
                    self.adopted_plan.clone(),
                    self.machine.pending_recovery,
                );
            }
            Action::StartWorker { .. }
            | Action::LeaveJob { .. }
            | Action::Return(Err(_))
            | Action::ReturnBodyError => {
                assert!(
                    self.membership.refusal.is_some(),
                    "a rank that was not refused ended with {action:?}"
                );
                self.has_exited = true;
                return None;
            }
        }
        Some(Event::Completed)
    }

    fn get_refusal_error(&self) -> Option<Error> {
        Some(Error::Refused(Box::new((JobName::default(), self.membership.refusal.clone()?))))
    }

    /// Returns the error with which the world group of `plan` is terminated.
    fn find_epoch_error(&self, plan: &Plan) -> Option<Error> {
        if !self.membership.is_in_epoch(plan.id) {
            return Some(Error::Closed(EPOCH_ENDED_REASON));
        }
        let failure = self.membership.get_failure().cloned().map(Error::from);
        self.barrier_error.clone().or(failure).or_else(|| self.get_refusal_error())
    }

    fn enter_barrier(&mut self, action: &Action, history: &mut GlobalHistory) -> Option<Event> {
        if let Action::OpenWorld(plan) = action {
            (self.plan, self.barrier_error, self.barrier_count) = (Some(plan.clone()), None, 0);
        }
        let plan = self.plan.clone().unwrap();
        if let Some(error) = self.find_epoch_error(&plan) {
            return Some(make_failure_event(action, error));
        }
        (self.is_in_barrier, self.barrier_count) = (true, self.barrier_count + 1);
        let barrier = history.barriers.entry((plan.id, self.barrier_count)).or_default();
        barrier.0.insert(self.get_member_id());
        match *action {
            Action::RunCommitBarrier { has_pending_joins } => {
                barrier.1 |= has_pending_joins;
                self.pending_step = Some(((plan.id, self.barrier_count), false));
            }
            Action::ShareState { source, .. }
                if source == self.membership.get_identity(&plan).rank.index() =>
            {
                history.shared_states.insert(plan.id, self.steps.clone());
            }
            Action::RunBody => history.decision_counts[0] += usize::from(self.pending_step.take().is_some()),
            _ => {}
        }
        None
    }

    fn poll_barrier(
        &mut self,
        action: &Action,
        history: &mut GlobalHistory,
        has_links: bool,
        rng: &mut fastrand::Rng,
    ) -> Option<Event> {
        let plan = self.plan.clone().unwrap();
        assert!(self.membership.is_in_epoch(plan.id), "a new epoch started before this rank was ready");
        let (entered_members, has_pending_joins) = &history.barriers[&(plan.id, self.barrier_count)];
        let (can_complete, has_pending_joins) =
            (has_links && entered_members.len() == plan.get_world_size(), *has_pending_joins);
        let departed_rank = plan.iter_ranks().find(|&rank| {
            self.membership.is_rank_lost(rank)
                && !entered_members.contains(&plan.get_member(rank).unwrap().id)
        });
        let error = self
            .find_epoch_error(&plan)
            .or(departed_rank.map(|rank| Failure::Left(plan.get_identity(rank)).into()));
        // A barrier's last message races with the failure event.
        let error = error.filter(|_| !can_complete || rng.bool());
        self.is_in_barrier = error.is_none() && !can_complete;
        if let Some(error) = error {
            self.barrier_error = Some(error.clone());
            self.pending_step.iter_mut().for_each(|(_, was_interrupted)| *was_interrupted = true);
            return Some(make_failure_event(action, error));
        }
        match action {
            _ if !can_complete => return None,
            Action::OpenWorld(_) => history.record_epoch_entry(&plan),
            Action::ShareState { should_load: true, .. } => {
                self.steps = history.shared_states[&plan.id].clone()
            }
            Action::RunBody => {
                // All ranks have started this step, so none is still in the previous commit.
                // An evicted rank may still be finishing a call of an old epoch.
                let is_stale = history.entered_epochs.range(plan.epoch..).count() > 1;
                assert!(is_stale || self.steps == history.steps, "a finished commit was rolled back");
            }
            Action::RunCommitBarrier { .. } => {
                return Some(Event::CommitBarrierCompleted { has_pending_joins });
            }
            _ => {}
        }
        Some(Event::Completed)
    }

    /// Applies the step that the machine has reported as committed. A join has none.
    fn apply_step(&mut self, history: &mut GlobalHistory) {
        let Some((step, was_interrupted)) = self.pending_step.take() else { return };
        history.decision_counts[1] += usize::from(was_interrupted);
        self.steps.push(step);
        assert_eq!(self.steps.len() as u64, self.membership.get_commit_state().committed);
        history.record_finished_steps(&self.steps);
    }
}

fn make_failure_event(action: &Action, error: Error) -> Event {
    if matches!(action, Action::RunBody) { Event::BodyFailed } else { Event::Failed(error) }
}
