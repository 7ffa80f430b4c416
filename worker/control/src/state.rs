//! State shared between the calling threads and the worker actor: the membership, and the open groups
//! that receive its events.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, MappedMutexGuard, Mutex, MutexGuard};
use ringleader_shared::ids::{EpochId, GroupId};
use ringleader_shared::message::{
    EpochMessage, GroupLeave, Heartbeat, LeaveMessage, MembershipEvent, ToWorker,
};

use ringleader_shared::plan::Plan;

use super::membership::{Membership, MembershipChange};
use super::rank_metrics::ClosedGroupMetrics;
use ringleader_core::error::{Error, Result, warn_user};
use ringleader_core::group_state::GroupState;
use ringleader_core::interrupt::{INTERRUPT_POLL_INTERVAL, InterruptHook};
use ringleader_shared::timer::ActiveTimer;

/// Minimum wait before a new wait reason is logged.
const WAIT_LOG_DELAY: Duration = Duration::from_secs(1);
/// Interval at which an unchanged wait reason is logged again.
const WAIT_LOG_REPEAT_INTERVAL: Duration = Duration::from_secs(30);

/// Maximum number of closed groups listed in a leave message, which may arrive before their `GroupClosed`
/// events.
const MAX_CLOSED_GROUPS: usize = 256;

pub const EPOCH_ENDED_REASON: &str = "its epoch has ended; recreate groups after each epoch change";

pub struct ControlState {
    state: Mutex<LockedState>,
    changed: Condvar,
    has_coordinator: AtomicBool,
}

struct LockedState {
    membership: Membership,
    /// At most `MAX_GROUPS`: the communicator refuses to create more.
    open_groups: HashMap<GroupId, Arc<GroupState>>,
    closed_groups: VecDeque<GroupLeave>,
    closed_group_metrics: ClosedGroupMetrics,
    /// The connection error, while the coordinator is unreachable.
    connection_error: Option<String>,
    /// The error that permanently terminated the worker. Once it is set, no further epoch is entered.
    termination_error: Option<Error>,
}

impl LockedState {
    fn apply_to_groups(&self, event: &MembershipEvent) {
        match event {
            MembershipEvent::GroupFailed(group, _)
            | MembershipEvent::GroupClosed(_, GroupLeave { group, .. }) => {
                self.open_groups.get(group).into_iter().for_each(|group_state| group_state.apply_event(event))
            }
            _ => self.open_groups.values().for_each(|group_state| group_state.apply_event(event)),
        }
    }

    fn terminate_groups(&mut self, error: Error) {
        self.open_groups.values().for_each(|group_state| group_state.terminate_group(error.clone()));
        self.termination_error.get_or_insert(error);
    }

    fn describe_wait_reason(&self) -> String {
        let job = &self.membership.join_request.job;
        match (&self.connection_error, &self.membership.wait_reason) {
            (Some(connection_error), _) => connection_error.clone(),
            (None, Some(wait_reason)) => format!("job {job} {wait_reason}"),
            (None, None) => format!("job {job} has not started its next epoch"),
        }
    }
}

impl ControlState {
    pub fn new(membership: Membership) -> Self {
        let (open_groups, closed_groups, closed_group_metrics) = Default::default();
        let state = Mutex::new(LockedState {
            membership,
            open_groups,
            closed_groups,
            closed_group_metrics,
            connection_error: None,
            termination_error: None,
        });
        Self { state, changed: Condvar::new(), has_coordinator: AtomicBool::new(false) }
    }

    pub fn lock_membership(&self) -> MappedMutexGuard<'_, Membership> {
        MutexGuard::map(self.state.lock(), |state| &mut state.membership)
    }

    /// Subscribes `group_state` to membership events, and replays those already recorded for `epoch`.
    pub fn register_group(&self, epoch: EpochId, group_state: &Arc<GroupState>) {
        let mut state = self.state.lock();
        if !state.membership.is_in_epoch(epoch) {
            return group_state.terminate_group(Error::Closed(EPOCH_ENDED_REASON));
        }
        state.membership.iter_group_events(group_state.id).for_each(|event| group_state.apply_event(&event));
        state.termination_error.iter().for_each(|error| group_state.terminate_group(error.clone()));
        state.open_groups.insert(group_state.id, group_state.clone());
    }

    pub fn unregister_group(&self, group_state: &GroupState) {
        let mut state = self.state.lock();
        state.membership.end_group(group_state.id);
        if state.open_groups.remove(&group_state.id).is_some() {
            state.closed_group_metrics.add_group(group_state);
            state.closed_groups.push_front(group_state.make_group_leave());
            state.closed_groups.truncate(MAX_CLOSED_GROUPS);
        }
    }

    pub fn find_open_group(&self, group: GroupId) -> Option<Arc<GroupState>> {
        self.state.lock().open_groups.get(&group).cloned()
    }

    /// Applies a coordinator message. `prepare_epoch` is called with a new epoch's plan before any call can
    /// observe that epoch.
    pub fn handle_message(
        &self,
        message: ToWorker,
        prepare_epoch: impl FnOnce(&Arc<Plan>),
    ) -> Option<MembershipChange> {
        let mut state = self.state.lock();
        if let ToWorker::GpuDecision(group, decision) = &message {
            state
                .open_groups
                .get(group)
                .into_iter()
                .for_each(|group_state| group_state.set_gpu_decision(decision.clone()));
        }
        let change = state.membership.handle_message(message);
        match &change {
            Some(MembershipChange::NewEpoch(plan)) => {
                prepare_epoch(plan);
                for group_state in std::mem::take(&mut state.open_groups).into_values() {
                    group_state.terminate_group(Error::Closed(EPOCH_ENDED_REASON));
                    state.closed_group_metrics.add_group(&group_state);
                }
                state.closed_groups.clear();
            }
            Some(MembershipChange::NewEvent(epoch_message)) => state.apply_to_groups(&epoch_message.event),
            Some(MembershipChange::Refused) => {
                let refusal =
                    state.membership.refusal.clone().expect("`refusal` is set when the worker is refused");
                let job = state.membership.join_request.job.clone();
                state.terminate_groups(Error::Refused(Box::new((job, refusal))));
            }
            None => {}
        }
        self.changed.notify_all();
        change
    }

    /// Applies `epoch_message`, and returns whether its event was new.
    pub fn apply_event(&self, epoch_message: &EpochMessage) -> bool {
        self.handle_message(ToWorker::EpochMessage(epoch_message.clone()), |_| ()).is_some()
    }

    /// Fails every open group and every pending wait with `error`.
    pub fn terminate_worker(&self, error: Error) {
        self.state.lock().terminate_groups(error);
        self.changed.notify_all();
    }

    pub fn is_terminated(&self) -> bool {
        self.state.lock().termination_error.is_some()
    }

    pub fn has_coordinator(&self) -> bool {
        self.has_coordinator.load(Relaxed)
    }

    /// Sets the connection error. Pass `None` when a message is received from the coordinator.
    pub fn set_connection_error(&self, connection_error: Option<String>) {
        self.has_coordinator.store(connection_error.is_none(), Relaxed);
        self.state.lock().connection_error = connection_error;
    }

    pub fn make_heartbeat(&self) -> Heartbeat {
        let state = self.state.lock();
        let metrics = state.closed_group_metrics.collect_metrics(state.open_groups.values().map(Arc::as_ref));
        Heartbeat {
            groups: state.open_groups.values().map(|group_state| group_state.get_progress()).collect(),
            is_waiting: !metrics.waits.is_empty(),
            metrics,
        }
    }

    /// Returns the worker's leave message, or `None` if it has not entered an epoch.
    pub fn make_leave_message(&self) -> Option<EpochMessage> {
        let state = self.state.lock();
        let open_group_leaves = state.open_groups.values().map(|group_state| group_state.make_group_leave());
        let groups = open_group_leaves.chain(state.closed_groups.iter().cloned()).collect();
        let leave_message = LeaveMessage {
            rank: state.membership.get_rank()?,
            groups,
            committed: state.membership.get_commit_state().committed,
        };
        Some(EpochMessage {
            epoch: state.membership.get_plan()?.id,
            event: MembershipEvent::Left(leave_message),
        })
    }

    /// Blocks until `get_value` returns `Some` for the membership, and periodically logs the wait reason.
    pub fn wait_until<T>(
        &self,
        timeout: Duration,
        interrupt_hook: &InterruptHook,
        get_value: impl Fn(&Membership) -> Option<T>,
    ) -> Result<T> {
        let (mut timer, mut last_log) = (ActiveTimer::default(), (Duration::ZERO, String::new()));
        loop {
            let (mut state, poll_start) = (self.state.lock(), Instant::now());
            match (get_value(&state.membership), &state.termination_error) {
                (Some(value), _) => return Ok(value),
                (None, Some(error)) => return Err(error.clone()),
                (None, None) => self.changed.wait_for(&mut state, INTERRUPT_POLL_INTERVAL),
            };
            let wait_description = state.describe_wait_reason();
            drop(state);

            interrupt_hook.check_interrupt()?;
            let wait_time = timer.advance_by(poll_start.elapsed());
            if wait_time >= timeout {
                return Err(Error::Join(format!(
                    "timeout after {timeout:.1?} (RINGLEADER_TIMEOUT): {wait_description}"
                )));
            }
            if wait_time - last_log.0
                >= if wait_description == last_log.1 { WAIT_LOG_REPEAT_INTERVAL } else { WAIT_LOG_DELAY }
            {
                warn_user(format_args!("waiting: {wait_description}"));
                last_log = (wait_time, wait_description);
            }
        }
    }
}
