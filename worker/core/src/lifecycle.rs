//! The lifecycle that every call has, whether it is blocking or asynchronous, a collective or a message, and
//! whichever backend runs it: it starts, and is then completed, rejected or cancelled exactly once.

use std::ops::Deref;

use ringleader_shared::call::Signature;
use ringleader_shared::rank_metrics::BackendKind;
use ringleader_sys::clock::Ticks;

use crate::error::{Error, Result};
use crate::group_state::GroupState;

/// A call that has started and has no outcome yet. Dropping it, for example in a panic or an early return,
/// fails the call and its group.
///
/// `G` is `&GroupState` for a call that completes on the stack, and `Arc<GroupState>` for one that is queued.
#[must_use = "dropping an active call fails its group"]
pub struct ActiveCall<G: Deref<Target = GroupState>> {
    group: G,
    pub signature: Signature,
    /// The backend and the size under which the metrics count the call if it succeeds.
    pub backend: BackendKind,
    pub byte_count: usize,
    start_time: Ticks,
    has_outcome: bool,
}

impl<G: Deref<Target = GroupState>> ActiveCall<G> {
    #[inline]
    pub fn new(group: G, signature: Signature, byte_count: usize) -> Self {
        let (backend, start_time) = (BackendKind::Native, Ticks::read_clock());
        Self { group, signature, backend, byte_count, start_time, has_outcome: false }
    }

    /// Starts another call in this value, whose previous call has its outcome. It saves a clone of `G`.
    #[inline]
    pub fn restart_call(&mut self, signature: Signature, start_time: Ticks) {
        assert!(self.has_outcome, "the previous call is still active");
        (self.signature, self.start_time, self.has_outcome) = (signature, start_time, false);
    }

    /// Records `result` as the outcome, and returns it as the user should see it.
    #[inline]
    pub fn complete_call<T>(&mut self, result: Result<T>) -> Result<T> {
        debug_assert!(!self.has_outcome, "a call completes once");
        self.has_outcome = true;
        let value = result.map_err(|error| self.record_failure(error))?;
        self.group.outcomes.record_success(&self.signature, self.backend, self.byte_count, self.start_time);
        Ok(value)
    }

    /// Completes the call with `error`, which fails the group on every rank.
    pub fn fail_call(mut self, error: Error) -> Error {
        self.record_failure(error)
    }

    /// Ends a call whose arguments are invalid, before it has sent anything. The group stays usable.
    #[cold]
    pub fn reject_call(mut self, error: Error) -> Error {
        self.has_outcome = true;
        self.group.outcomes.record_rejection(&self.signature, &error);
        error
    }

    /// Ends a call that neither succeeded nor failed, such as a receive that the user cancelled.
    pub fn cancel_call(&mut self) {
        self.has_outcome = true;
    }

    #[cold]
    fn record_failure(&mut self, error: Error) -> Error {
        self.has_outcome = true;
        self.group.propagate_failure(&error);
        let error = error.with_call(&self.signature);
        self.group.outcomes.record_failure(&self.signature, &error);
        error
    }
}

impl<G: Deref<Target = GroupState>> Drop for ActiveCall<G> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_outcome {
            self.record_failure(Error::Closed("a call panicked before it completed"));
        }
    }
}
