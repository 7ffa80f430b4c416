//! Group state shared between calls and the worker's background thread: the termination error, the departed
//! ranks, the sequence numbers of collectives, and which errors the user has been given.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use ringleader_shared::call::Signature;
use ringleader_shared::failure::{Failure, Identity};
use ringleader_shared::gpu::BackendDecision;
use ringleader_shared::ids::{GroupId, Rank, Text};
use ringleader_shared::message::{self, GroupLeave, MembershipEvent};
use ringleader_shared::plan::LinkKind;
use ringleader_shared::rank_metrics::CallWait;
use ringleader_sys::clock::Ticks;
use strum::VariantArray;

use crate::error::{Error, Result};
use crate::interrupt::InterruptHook;
use crate::outcomes::Outcomes;
use crate::queue;
use crate::unreported::{ErrorKey, UnreportedErrors};

/// Applies a membership event to this rank's groups, and then sends it to all other ranks.
pub type EventSink = Box<dyn Fn(MembershipEvent) + Send + Sync>;

/// The number of times that the user had been given the group's failure when a call started.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ReportGeneration(u64);

pub struct GroupState {
    pub id: GroupId,
    pub name: Text,
    /// Global ranks in ascending order.
    members: Vec<Rank>,
    local_identity: Identity,
    event_sink: EventSink,
    pub interrupt_hook: InterruptHook,
    /// Wakes the threads that sleep in the group's calls.
    waker: OnceLock<Box<dyn Fn() + Send + Sync>>,
    termination_error: OnceLock<Error>,
    /// Each departed rank's completed call count. `max_completable_number` is the minimum of these counts.
    departed_ranks: Mutex<BTreeMap<Rank, u64>>,
    max_completable_number: AtomicU64,
    /// The sequence number of the most recently started collective.
    last_started_number: AtomicU64,
    pub outcomes: Outcomes,
    pub(crate) unreported_errors: Arc<UnreportedErrors>,
    report_generation: AtomicU64,
    /// One entry for each thread that sleeps in a call.
    blocked_calls: Mutex<Vec<(Ticks, Signature, Option<Rank>)>>,
    /// The distinct reasons for which GPU buffers were staged through host memory.
    fallback_reasons: Mutex<Vec<String>>,
    link_mask: AtomicU8,
    gpu_decision: OnceLock<BackendDecision>,
}

impl GroupState {
    pub fn new(
        id: GroupId,
        name: &str,
        ranks: &[Rank],
        local_identity: Identity,
        event_sink: EventSink,
        interrupt_hook: InterruptHook,
        unreported_errors: Arc<UnreportedErrors>,
    ) -> Self {
        let mut members = ranks.to_vec();
        members.sort_unstable();
        Self {
            id,
            name: Text(name.into()),
            members,
            local_identity,
            event_sink,
            interrupt_hook,
            waker: OnceLock::new(),
            termination_error: OnceLock::new(),
            departed_ranks: Mutex::default(),
            max_completable_number: AtomicU64::new(u64::MAX),
            last_started_number: AtomicU64::new(0),
            outcomes: Outcomes::default(),
            unreported_errors,
            report_generation: AtomicU64::new(0),
            blocked_calls: Mutex::default(),
            fallback_reasons: Mutex::default(),
            link_mask: AtomicU8::new(0),
            gpu_decision: OnceLock::new(),
        }
    }

    pub fn set_waker(&self, waker: impl Fn() + Send + Sync + 'static) {
        _ = self.waker.set(Box::new(waker));
    }

    pub fn broadcast_event(&self, event: MembershipEvent) {
        (self.event_sink)(event);
    }

    /// Returns the failure with which this rank aborts the group for `reason`.
    pub fn make_abort_failure(&self, reason: &str) -> Failure {
        Failure::Aborted(self.local_identity.clone(), Text::from_description(reason))
    }

    /// Fails the group with `error` on every rank, unless the group has already terminated.
    #[cold]
    pub fn propagate_failure(&self, error: &Error) {
        if !self.is_terminated() {
            let failure =
                error.failure().cloned().unwrap_or_else(|| self.make_abort_failure(&error.to_string()));
            self.broadcast_event(match failure {
                Failure::Died(..) => MembershipEvent::EpochFailed(failure.clone()),
                _ => MembershipEvent::GroupFailed(self.id, failure.clone()),
            });
            self.terminate_group(failure.into());
        }
    }

    pub fn apply_event(&self, event: &MembershipEvent) {
        match event {
            MembershipEvent::EpochFailed(failure) => self.terminate_group(failure.clone().into()),
            MembershipEvent::GroupFailed(group, failure) if *group == self.id => {
                self.terminate_group(failure.clone().into())
            }
            MembershipEvent::GroupClosed(rank, group_leave) if group_leave.group == self.id => {
                self.record_leave(*rank, Some(group_leave))
            }
            MembershipEvent::Left(leave_message) => self.record_leave(
                leave_message.rank,
                leave_message.groups.iter().find(|group_leave| group_leave.group == self.id),
            ),
            _ => {}
        }
    }

    /// Terminates the group with `reason` and wakes its waiters. Only the first `reason` is stored.
    pub fn terminate_group(&self, reason: Error) {
        let generation = self.get_report_generation();
        // An eager send has completed by the time that its receiver rejects it, so no call would return this.
        let is_rejected_send = matches!(reason.failure(), Some(Failure::Miscounted { from, .. }) if *from == self.local_identity.rank);
        if self.termination_error.set(reason.clone()).is_ok() && is_rejected_send {
            self.defer_detached_error(generation, &reason);
        }
        self.wake_waiters();
    }

    /// Records that `rank` has left. `group_leave` is `None` if that rank never created the group.
    fn record_leave(&self, rank: Rank, group_leave: Option<&GroupLeave>) {
        if let Some(failure) = group_leave.and_then(|group_leave| group_leave.failure.clone()) {
            self.terminate_group(failure.into());
        }
        if self.members.binary_search(&rank).is_ok() {
            let completed = *self
                .departed_ranks
                .lock()
                .entry(rank)
                .or_insert(group_leave.map_or(0, |group_leave| group_leave.completed));
            self.max_completable_number.fetch_min(completed, Release);
            self.wake_waiters();
        }
    }

    #[inline]
    pub fn wake_waiters(&self) {
        self.waker.get().into_iter().for_each(|waker| waker());
    }

    #[inline]
    pub fn get_termination_error(&self) -> Option<&Error> {
        self.termination_error.get()
    }

    #[inline]
    pub fn is_terminated(&self) -> bool {
        self.get_termination_error().is_some()
    }

    /// Returns a member that left without completing collective `number`.
    #[inline]
    pub fn find_departed_rank(&self, number: u64) -> Option<Rank> {
        if number <= self.max_completable_number.load(Acquire) {
            return None;
        }
        self.departed_ranks.lock().iter().find(|&(_, &completed)| completed < number).map(|(&rank, _)| rank)
    }

    #[inline]
    pub fn has_departed_ranks(&self) -> bool {
        self.max_completable_number.load(Acquire) != u64::MAX
    }

    pub fn has_left(&self, rank: Rank) -> bool {
        self.departed_ranks.lock().contains_key(&rank)
    }

    /// Allocates the sequence number of the next collective, starting at 1. Only the thread that
    /// holds the group's sequence guard may call this.
    #[inline]
    pub fn allocate_call_number(&self) -> u64 {
        let number = self.get_next_call_number();
        self.last_started_number.store(number, Relaxed);
        number
    }

    #[inline]
    pub fn get_next_call_number(&self) -> u64 {
        self.last_started_number.load(Relaxed) + 1
    }

    pub fn make_group_leave(&self) -> GroupLeave {
        GroupLeave {
            group: self.id,
            completed: self.outcomes.get_last_completed_number(),
            failure: self.get_termination_error().and_then(Error::failure).cloned(),
        }
    }

    /// Records that `call` is blocked on `peer`, or on any member if `None`. `start_time` is the entry's key.
    pub fn add_blocked_call(&self, call: Signature, peer: Option<Rank>, start_time: Ticks) {
        self.blocked_calls.lock().push((start_time, call, peer));
    }

    pub fn remove_blocked_call(&self, start_time: Ticks) {
        let blocked = &mut self.blocked_calls.lock();
        blocked.iter().position(|entry| entry.0 == start_time).map(|index| blocked.swap_remove(index));
    }

    pub fn get_waits(&self) -> Vec<CallWait> {
        let make_wait = |&(start_time, call, peer): &(Ticks, Signature, Option<Rank>)| {
            let ranks = peer
                .as_ref()
                .map_or(&self.members[..], std::slice::from_ref)
                .iter()
                .map(|rank| rank.0)
                .collect();
            CallWait {
                group: self.id,
                group_name: self.name.clone(),
                call,
                ranks,
                duration: start_time.get_elapsed(),
            }
        };
        self.blocked_calls.lock().iter().map(make_wait).collect()
    }

    /// Returns the first error with which a call has failed the group.
    pub fn check_no_call_failed(&self) -> Result<()> {
        self.outcomes.get_fatal_error().map_or(Ok(()), Err)
    }

    #[inline]
    pub fn get_report_generation(&self) -> ReportGeneration {
        ReportGeneration(self.report_generation.load(Acquire))
    }

    /// Keeps the `error` of a call that started in `generation` until the user is given it. Returns `None` if it
    /// only repeats the group's failure, and the user has been given that since the call started.
    pub(crate) fn defer_error(&self, generation: ReportGeneration, error: &Error) -> Option<ErrorKey> {
        let is_group_failure = self.is_group_failure(error);
        let key = self.unreported_errors.insert_error(self.id, is_group_failure, error.clone());
        // The generation is read after the insertion, so that a concurrent report removes the entry or is seen.
        if is_group_failure && generation != self.get_report_generation() {
            self.unreported_errors.remove_error(key);
            return None;
        }
        Some(key)
    }

    /// As [`defer_error`](Self::defer_error), for a call that has no handle.
    pub fn defer_detached_error(&self, generation: ReportGeneration, error: &Error) {
        self.defer_error(generation, error)
            .into_iter()
            .for_each(|key| self.unreported_errors.detach_error(key));
    }

    /// Records that `error` is being returned by a method of the public API. Within an asynchronous call it
    /// reaches only that call's handle, which does not count.
    #[cold]
    pub fn mark_reported(&self, error: &Error) {
        if self.is_group_failure(error) && !queue::is_in_job() {
            self.acknowledge_failure();
        }
    }

    /// Records that the group's failure has been handled, for all calls that have started so far.
    pub fn acknowledge_failure(&self) {
        self.report_generation.fetch_add(1, Release);
        self.unreported_errors.remove_group_failures(self.id);
    }

    pub fn is_failure_acknowledged(&self) -> bool {
        self.report_generation.load(Acquire) > 0
    }

    pub fn has_unreported_error(&self) -> bool {
        self.unreported_errors.has_group_error(self.id)
    }

    /// Returns the error that has failed the group, or else the first unreported one, and counts all as reported.
    pub fn take_error_to_report(&self) -> Option<Error> {
        // A job's own handle might be dropped too, so within a job the errors also stay for the next caller.
        let unreported_error =
            (!queue::is_in_job()).then(|| self.unreported_errors.take_group_error(self.id)).flatten();
        self.outcomes.get_fatal_error().or(unreported_error).inspect(|error| self.mark_reported(error))
    }

    fn is_group_failure(&self, error: &Error) -> bool {
        self.is_terminated() && !matches!(error, Error::Argument(_) | Error::External(_))
    }

    #[inline]
    pub fn get_gpu_decision(&self) -> Option<&BackendDecision> {
        self.gpu_decision.get()
    }

    pub fn set_gpu_decision(&self, decision: BackendDecision) {
        _ = self.gpu_decision.set(decision);
        self.wake_waiters();
    }

    /// Records `reason`, and returns whether it had not been recorded before.
    pub fn record_fallback(&self, reason: &str) -> bool {
        let fallbacks = &mut self.fallback_reasons.lock();
        fallbacks.iter().all(|known| known != reason).then(|| fallbacks.push(reason.into())).is_some()
    }

    pub fn get_fallback_reasons(&self) -> Vec<String> {
        self.fallback_reasons.lock().clone()
    }

    pub fn record_link(&self, kind: LinkKind) {
        self.link_mask.fetch_or(1 << kind as u8, Relaxed);
    }

    pub fn get_link_kinds(&self) -> Vec<LinkKind> {
        LinkKind::VARIANTS
            .iter()
            .copied()
            .filter(|&kind| self.link_mask.load(Relaxed) >> kind as u8 & 1 == 1)
            .collect()
    }

    /// Returns the group's progress report for the heartbeat.
    pub fn get_progress(&self) -> message::GroupProgress {
        let (completed, refused) = self.outcomes.get_last_collectives();
        let entered = self.last_started_number.load(Relaxed);
        message::GroupProgress {
            group: self.id,
            entered,
            completed,
            blocked: self.blocked_calls.lock().iter().map(|entry| entry.1).find(|call| call.number != 0),
            refused,
            has_gpu_decision: self.get_gpu_decision().is_some(),
        }
    }
}
