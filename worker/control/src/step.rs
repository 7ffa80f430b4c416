//! Joining, stepping, committing and recovering, as a pure state machine: `(event) -> action`.
//!
//! A driver performs each [`Action`] and passes its outcome back as an [`Event`], until the action is
//! [`Action::Return`]. The communicator is the real driver, and the simulator is another.

use std::sync::Arc;

use ringleader_core::error::{Error, Result};
use ringleader_shared::failure::Failure;
use ringleader_shared::ids::{EpochId, Text};
use ringleader_shared::message::{EpochMessage, MembershipEvent, Refusal, ToCoordinator};
use ringleader_shared::plan::Plan;

use crate::membership::Membership;

/// The most consecutive retries of a step after which the job still had all of its members. The step then
/// causes its own failure, for example by closing a group that its peers use, so its error is returned.
const MAX_RETRIES_WITHOUT_LOSS: u32 = 8;

/// The public method that a [`StepMachine`] implements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StepOperation {
    Join,
    Recover,
    Commit,
    /// Recovers, runs the body and commits, until a commit succeeds.
    Step,
}

#[derive(Debug)]
pub enum Action {
    /// Replaces the worker with a new one, which has a new [`Membership`].
    StartWorker {
        is_rejoin: bool,
    },
    /// Acknowledges the failure of the pending calls, whose step runs again, and broadcasts the message.
    FailEpoch(EpochMessage),
    /// Sends `ready_message`, and blocks until `wait` is over or the worker is terminated.
    AwaitEpoch {
        ready_message: Option<ToCoordinator>,
        wait: EpochWait,
    },
    /// Closes the previous epoch's groups and opens the world group of this plan, which is a barrier.
    OpenWorld(Arc<Plan>),
    /// Makes the opened group the caller's communicator. `cause` ended the previous epoch.
    AdoptWorld {
        cause: Option<Failure>,
    },
    /// Broadcasts the state of rank `source`, and loads it if `should_load` is set.
    ShareState {
        source: usize,
        should_load: bool,
    },
    RunBody,
    /// Waits for all asynchronous calls, and fails with any error that is still unreported.
    FinishCalls,
    /// Waits for the asynchronous collectives, which the end of the epoch would fail.
    WaitForCollectives,
    /// Runs the commit barrier, which computes the disjunction of all ranks' `has_pending_joins`.
    RunCommitBarrier {
        has_pending_joins: bool,
    },
    /// Leaves the job. `is_rejoin` acknowledges the failure of the pending calls first.
    LeaveJob {
        is_rejoin: bool,
    },
    /// Ends the method with the error of the last `RunBody`.
    ReturnBodyError,
    Return(Result<()>),
}

/// The outcome of an [`Action`].
#[derive(Debug)]
pub enum Event {
    /// Also the first event of every machine.
    Completed,
    CommitBarrierCompleted {
        has_pending_joins: bool,
    },
    /// The body returned an error, whose type is the caller's.
    BodyFailed,
    Failed(Error),
}

/// The state of the rank at the time of an [`Event`].
pub struct RankState<'a> {
    pub membership: &'a mut Membership,
    /// The termination error of any group of the communicator's epoch.
    pub epoch_error: Option<Error>,
    /// False inside an asynchronous call, whose communicator cannot be replaced.
    pub can_change_epoch: bool,
}

impl RankState<'_> {
    fn is_elastic(&self) -> bool {
        self.membership.join_request.world_size.is_elastic()
    }

    fn is_survivable(&self, error: &Error) -> bool {
        self.is_elastic() && (is_loss(error) || is_eviction(error))
    }
}

fn is_loss(error: &Error) -> bool {
    error.failure().is_some_and(Failure::is_loss)
}

fn is_eviction(error: &Error) -> bool {
    matches!(error, Error::Refused(refusal) if refusal.1 == Refusal::Evicted)
}

/// A wait for the epoch after `previous_epoch`, or for the decision on `commit`.
#[derive(Debug, Clone, Copy, Default)]
pub struct EpochWait {
    previous_epoch: Option<EpochId>,
    commit: Option<u64>,
}

impl EpochWait {
    pub fn is_over(&self, membership: &Membership) -> bool {
        self.find_next_plan(membership).is_some()
            || self.commit.is_some_and(|commit| membership.get_commit_decision(commit).is_some())
    }

    fn find_next_plan(&self, membership: &Membership) -> Option<Arc<Plan>> {
        let plan = membership.get_plan().filter(|plan| Some(plan.id) != self.previous_epoch);
        plan.filter(|_| membership.refusal.is_none()).cloned()
    }
}

/// The work that must precede the next step, in addition to recovering from failures.
#[derive(Debug, Clone, Copy, Default)]
pub struct PendingRecovery {
    share_state: bool,
    admit_joiners: bool,
}

impl PendingRecovery {
    /// Before the first commit, rank 0's state is broadcast so that all ranks start with identical state.
    pub fn from_plan(plan: &Plan) -> Self {
        Self { share_state: plan.committed == 0 || plan.state_holders.contains(&false), admit_joiners: false }
    }
}

/// The action whose outcome the machine expects.
#[derive(Debug, Default)]
enum Phase {
    #[default]
    Idle,
    LeavingToRejoin,
    StartingWorker,
    WaitingForCollectives,
    FailingEpoch(EpochId),
    AwaitingEpoch,
    OpeningWorld(Arc<Plan>),
    AdoptingWorld(Arc<Plan>),
    SharingState,
    RunningBody,
    FinishingCalls,
    Committing(u64),
    LeavingUndecided(Error),
}

/// The reason for which the rank is entering an epoch.
#[derive(Debug, Default)]
enum EpochPurpose {
    Join {
        is_rejoin: bool,
    },
    #[default]
    Recovery,
    /// To learn whether the commit with this number, which the error interrupted, took effect.
    CommitDecision(u64, Error),
}

/// One call of `join`, `recover`, `commit` or `step`.
pub struct StepMachine {
    step_operation: StepOperation,
    phase: Phase,
    /// The plan of the caller's communicator. `None` until the rank has joined.
    plan: Option<Arc<Plan>>,
    /// The driver keeps this value for the next machine.
    pub pending_recovery: PendingRecovery,
    epoch_purpose: EpochPurpose,
    epoch_wait: EpochWait,
    epoch_end_cause: Option<Failure>,
    retries_without_loss: u32,
}

impl StepMachine {
    /// Creates a machine. With [`StepOperation::Join`] the driver has started the first worker, and `plan` is `None`.
    pub fn new(
        step_operation: StepOperation,
        plan: Option<Arc<Plan>>,
        pending_recovery: PendingRecovery,
    ) -> Self {
        let (phase, epoch_purpose, epoch_wait, epoch_end_cause, retries_without_loss) = Default::default();
        Self {
            step_operation,
            phase,
            plan,
            pending_recovery,
            epoch_purpose,
            epoch_wait,
            epoch_end_cause,
            retries_without_loss,
        }
    }

    pub fn handle_event(&mut self, event: Event, rank: &mut RankState<'_>) -> Action {
        match (std::mem::take(&mut self.phase), event) {
            (Phase::Idle, _) => match self.step_operation {
                StepOperation::Join => {
                    self.epoch_purpose = EpochPurpose::Join { is_rejoin: false };
                    self.await_epoch(None, rank)
                }
                StepOperation::Recover | StepOperation::Step => self.continue_recovery(rank),
                StepOperation::Commit => self.request_action(Phase::FinishingCalls, Action::FinishCalls),
            },

            (Phase::RunningBody, Event::BodyFailed) => match &rank.epoch_error {
                Some(error) if self.try_count_retry(error, rank) => self.continue_recovery(rank),
                _ => Action::ReturnBodyError,
            },
            (Phase::RunningBody, _) => self.request_action(Phase::FinishingCalls, Action::FinishCalls),
            (Phase::FinishingCalls, Event::Failed(error)) => self.handle_rollback(error, rank),
            (Phase::FinishingCalls, _) => self.enter_commit(rank),
            (Phase::Committing(_), Event::CommitBarrierCompleted { has_pending_joins }) => {
                rank.membership.finish_commit();
                self.pending_recovery.admit_joiners = has_pending_joins;
                Action::Return(Ok(()))
            }
            (Phase::Committing(commit), Event::Failed(error)) => self.resolve_commit(commit, error, rank),
            (Phase::Committing(_), event) => unreachable!("a commit barrier cannot end with {event:?}"),
            (Phase::LeavingUndecided(error), _) => {
                rank.membership.refusal.get_or_insert(Refusal::Evicted);
                self.handle_rollback(error, rank)
            }

            (Phase::SharingState, Event::Failed(error)) => self.handle_recovery_error(error, rank),
            (Phase::SharingState, _) => {
                rank.membership.mark_state_holder();
                self.pending_recovery.share_state = false;
                self.continue_recovery(rank)
            }

            (Phase::OpeningWorld(plan) | Phase::AdoptingWorld(plan), Event::Failed(error))
                if rank.is_elastic() && is_loss(&error) =>
            {
                self.fail_epoch(&plan, &error, rank)
            }
            (Phase::StartingWorker, Event::Failed(error)) => Action::Return(Err(error)),
            (_, Event::Failed(error)) => self.finish_epoch_change(Err(error), rank),
            (Phase::LeavingToRejoin, _) => self.start_worker(true),
            (Phase::StartingWorker, _) => self.await_epoch(None, rank),
            (Phase::WaitingForCollectives, _) => self.end_epoch(rank),
            (Phase::FailingEpoch(epoch), _) => self.await_epoch(Some(epoch), rank),
            (Phase::AwaitingEpoch, _) => match self.epoch_wait.find_next_plan(rank.membership) {
                Some(plan) => self.request_action(Phase::OpeningWorld(plan.clone()), Action::OpenWorld(plan)),
                None if self.epoch_wait.is_over(rank.membership) => self.finish_epoch_change(Ok(()), rank),
                None => self.await_epoch(self.epoch_wait.previous_epoch, rank),
            },
            (Phase::OpeningWorld(plan), _) => {
                rank.membership.confirm_epoch();
                let cause = self.epoch_end_cause.clone();
                self.request_action(Phase::AdoptingWorld(plan), Action::AdoptWorld { cause })
            }
            (Phase::AdoptingWorld(plan), _) => {
                self.record_epoch(plan);
                self.finish_epoch_change(Ok(()), rank)
            }
        }
    }

    fn request_action(&mut self, phase: Phase, action: Action) -> Action {
        self.phase = phase;
        action
    }

    fn get_plan(&self) -> Arc<Plan> {
        self.plan.clone().expect("only `StepOperation::Join` starts without a plan")
    }

    fn continue_recovery(&mut self, rank: &mut RankState<'_>) -> Action {
        let PendingRecovery { share_state, admit_joiners } = self.pending_recovery;
        match &rank.epoch_error {
            Some(error) if !rank.is_elastic() => Action::Return(Err(error.clone())),
            None if !admit_joiners && share_state => self.share_state(rank),
            None if !admit_joiners && self.step_operation == StepOperation::Step => {
                self.request_action(Phase::RunningBody, Action::RunBody)
            }
            None if !admit_joiners => Action::Return(Ok(())),
            _ if rank.membership.refusal == Some(Refusal::Evicted) => {
                self.request_action(Phase::LeavingToRejoin, Action::LeaveJob { is_rejoin: true })
            }
            _ => self.start_epoch_change(EpochPurpose::Recovery, rank),
        }
    }

    fn handle_recovery_error(&mut self, error: Error, rank: &mut RankState<'_>) -> Action {
        if rank.is_survivable(&error) { self.continue_recovery(rank) } else { Action::Return(Err(error)) }
    }

    fn share_state(&mut self, rank: &RankState<'_>) -> Action {
        let plan = self.get_plan();
        let index = rank.membership.get_identity(&plan).rank.index();
        let source = plan.state_holders.iter().position(|&has_state| has_state).unwrap_or(0);
        let should_load = index != source && (plan.committed == 0 || !plan.state_holders[index]);
        self.request_action(Phase::SharingState, Action::ShareState { source, should_load })
    }

    fn enter_commit(&mut self, rank: &mut RankState<'_>) -> Action {
        if let Some(error) = rank.epoch_error.clone() {
            return self.handle_rollback(error, rank);
        }
        let (commit, has_pending_joins) = (rank.membership.enter_commit(), rank.membership.has_pending_joins);
        self.request_action(Phase::Committing(commit), Action::RunCommitBarrier { has_pending_joins })
    }

    /// Starts to determine whether commit number `commit`, which `error` interrupted, took effect.
    fn resolve_commit(&mut self, commit: u64, error: Error, rank: &mut RankState<'_>) -> Action {
        match error.failure() {
            _ if !rank.is_elastic() => Action::Return(Err(error)),
            Some(_) => self.start_epoch_change(EpochPurpose::CommitDecision(commit, error), rank),
            None => self.apply_commit_decision(commit, error, Ok(()), rank),
        }
    }

    fn apply_commit_decision(
        &mut self,
        commit: u64,
        error: Error,
        epoch_result: Result<()>,
        rank: &mut RankState<'_>,
    ) -> Action {
        match rank.membership.get_commit_decision(commit) {
            Some(true) => Action::Return(Ok(())),
            Some(false) => self.handle_rollback(error, rank),
            // The decision is unknown, so this rank's state is invalid and it can only rejoin as a joiner.
            None => self.request_action(
                Phase::LeavingUndecided(epoch_result.err().unwrap_or(error)),
                Action::LeaveJob { is_rejoin: false },
            ),
        }
    }

    /// Handles a commit that did not take effect on this rank.
    fn handle_rollback(&mut self, error: Error, rank: &mut RankState<'_>) -> Action {
        if self.step_operation == StepOperation::Step && self.try_count_retry(&error, rank) {
            self.continue_recovery(rank)
        } else {
            Action::Return(Err(error))
        }
    }

    /// Returns whether the step runs again after `error`.
    fn try_count_retry(&mut self, error: &Error, rank: &RankState<'_>) -> bool {
        self.retries_without_loss += 1;
        rank.is_survivable(error) && self.retries_without_loss <= MAX_RETRIES_WITHOUT_LOSS
    }

    fn start_worker(&mut self, is_rejoin: bool) -> Action {
        (self.epoch_purpose, self.epoch_end_cause) = (EpochPurpose::Join { is_rejoin }, None);
        self.request_action(Phase::StartingWorker, Action::StartWorker { is_rejoin })
    }

    fn start_epoch_change(&mut self, purpose: EpochPurpose, rank: &mut RankState<'_>) -> Action {
        self.epoch_purpose = purpose;
        if !rank.can_change_epoch {
            let reason = "cannot change the epoch inside an asynchronous call; use the communicator that `join` returned";
            self.finish_epoch_change(Err(Error::Argument(reason.into())), rank)
        } else if rank.epoch_error.is_none() {
            self.request_action(Phase::WaitingForCollectives, Action::WaitForCollectives)
        } else {
            self.end_epoch(rank)
        }
    }

    fn end_epoch(&mut self, rank: &mut RankState<'_>) -> Action {
        let plan = self.get_plan();
        self.epoch_end_cause = rank.epoch_error.as_ref().and_then(Error::failure).cloned();
        match &rank.epoch_error {
            Some(error) => self.fail_epoch(&plan, error, rank),
            None => self.await_epoch(Some(plan.id), rank),
        }
    }

    /// Fails the epoch of `plan`, so that no rank keeps waiting for this one in any group.
    fn fail_epoch(&mut self, plan: &Plan, error: &Error, rank: &RankState<'_>) -> Action {
        let failure = error.failure().cloned().unwrap_or_else(|| {
            Failure::Aborted(rank.membership.get_identity(plan), Text::from_description(&error.to_string()))
        });
        let message = EpochMessage { epoch: plan.id, event: MembershipEvent::EpochFailed(failure) };
        self.request_action(Phase::FailingEpoch(plan.id), Action::FailEpoch(message))
    }

    fn await_epoch(&mut self, previous_epoch: Option<EpochId>, rank: &mut RankState<'_>) -> Action {
        let commit = match self.epoch_purpose {
            EpochPurpose::CommitDecision(commit, _) => Some(commit),
            _ => None,
        };
        self.epoch_wait = EpochWait { previous_epoch, commit };
        let ready_message = previous_epoch.and_then(|epoch| rank.membership.mark_ready(epoch));
        self.request_action(Phase::AwaitingEpoch, Action::AwaitEpoch { ready_message, wait: self.epoch_wait })
    }

    fn record_epoch(&mut self, plan: Arc<Plan>) {
        let survivor_count = plan.state_holders.iter().filter(|&&has_state| has_state).count();
        if self.plan.as_ref().is_some_and(|previous| survivor_count < previous.get_world_size()) {
            self.retries_without_loss = 0;
        }
        self.pending_recovery = PendingRecovery::from_plan(&plan);
        self.plan = Some(plan);
    }

    fn finish_epoch_change(&mut self, result: Result<()>, rank: &mut RankState<'_>) -> Action {
        match (std::mem::take(&mut self.epoch_purpose), result) {
            (EpochPurpose::CommitDecision(commit, error), result) => {
                self.apply_commit_decision(commit, error, result, rank)
            }
            (EpochPurpose::Join { is_rejoin }, Err(error)) if rank.is_elastic() && is_eviction(&error) => {
                self.start_worker(is_rejoin)
            }
            (EpochPurpose::Join { is_rejoin: false }, result) => Action::Return(result),
            (EpochPurpose::Join { .. }, Err(error)) => Action::Return(Err(error)),
            (EpochPurpose::Recovery, Err(error)) => self.handle_recovery_error(error, rank),
            (_, Ok(())) => self.continue_recovery(rank),
        }
    }
}
