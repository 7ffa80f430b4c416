//! The typed public API. Each submodule adds a set of related methods to [`Communicator`].

mod asynchronous;
mod collectives;
mod elastic;
mod fused;
mod gpus;
mod groups;
mod messages;
mod plug_in;
mod state;
mod status;
mod type_digest;
mod uneven;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ringleader_shared::call::{Algorithm, Operation};
use ringleader_shared::ids::{Epoch, Rank};

pub use groups::Grid;
pub(crate) use plug_in::PlugIn;
pub use state::State;
pub use status::{Capabilities, Status};

use crate::worker::{MembershipGuard, Worker};
use ringleader_control::step::PendingRecovery;
use ringleader_core::call::{Call, DigestDomain, compute_digest};
use ringleader_core::error::{Error, Result};
use ringleader_engine::context::GroupContext;
use ringleader_engine::group::{CallDefaults, Group};

/// One rank's handle to a group. [`join`](crate::join) returns the world communicator.
///
/// All members must call the same collectives in the same order. A mismatch returns an error that lists
/// each rank's call. Different groups may be used concurrently from different threads, but blocking
/// collectives of two threads that overlap in one group fail that group.
///
/// Clones are handles to the same group. When the last communicator of a job is dropped, the rank
/// waits for its asynchronous calls and leaves the job.
#[derive(Clone)]
pub struct Communicator {
    group: Arc<Group>,
    worker: Arc<Worker>,
    defaults: CallDefaults,
    pending_recovery: PendingRecovery,
    plug_in: Option<Arc<PlugIn>>,
    /// Declared last, so that `group` is dropped first. `None` inside asynchronous calls.
    membership_guard: Option<Arc<MembershipGuard>>,
}

impl Communicator {
    /// Returns this rank's zero-based index in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.get_context().rank
    }

    /// Returns the number of ranks in the group.
    #[inline]
    pub fn size(&self) -> usize {
        self.get_context().get_size()
    }

    /// Returns this rank's index among the job's ranks on its host.
    pub fn local_rank(&self) -> usize {
        self.get_context().get_local_rank()
    }

    /// Returns the global rank of each member, in group order.
    pub fn global_ranks(&self) -> &[Rank] {
        &self.get_context().global_ranks
    }

    /// Converts `global_rank` to a rank in this group, or returns `None` if it is not a member.
    pub fn rank_of(&self, global_rank: Rank) -> Option<usize> {
        self.global_ranks().iter().position(|&rank| rank == global_rank)
    }

    /// Returns the group's ranks in ring order, in which the ranks of each zone and host are contiguous.
    pub fn ring(&self) -> &[usize] {
        &self.get_context().topology.ring
    }

    /// Returns the identity of `rank`. Panics if `rank` is not less than [`size`](Self::size).
    pub fn identity(&self, rank: usize) -> crate::Identity {
        self.get_context().get_identity(rank)
    }

    /// Returns the epoch that the group belongs to.
    pub fn epoch(&self) -> Epoch {
        self.get_context().plan.epoch
    }

    /// Returns the group's name, which is `world` for the world communicator.
    pub fn name(&self) -> &str {
        &self.get_context().state.name.0
    }

    /// Sets the default `timeout` of calls on this handle and on groups that are later created from it.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.defaults.timeout = timeout;
    }

    /// Sets the default `algorithm` of this handle and of groups later created from it. All ranks must match.
    pub fn set_algorithm(&mut self, algorithm: Algorithm) {
        self.defaults.algorithm = algorithm;
    }

    /// Sets whether a message must fill the buffer of its receive, on this handle and on groups later created
    /// from it. A shorter message then fails the group with a mismatch, as a longer one always does.
    pub fn set_exact_receives(&mut self, is_exact: bool) {
        self.defaults.exact_receives = is_exact;
    }

    /// Returns a handle to the same group whose collectives carry `label`, which must match on all ranks.
    ///
    /// When several tasks start asynchronous collectives, the ranks may order them differently. If the calls
    /// are otherwise alike, only their labels turn that into an error.
    pub fn with_label(&self, label: &str) -> Self {
        let mut comm = self.clone();
        comm.defaults.label_digest = compute_digest(DigestDomain::Label, label.as_bytes());
        comm
    }

    /// Runs `call`, which may be a collective, a send or a receive.
    #[inline]
    pub fn run(&self, mut call: Call<'_>) -> Result<()> {
        self.group.run_call(&mut call, &self.defaults).map(drop)
    }

    /// For language bindings: rejects a call whose arguments could not be converted to a [`Call`].
    /// A collective still consumes a sequence number, so that the next call cannot match the peers' current one.
    pub fn refuse(&self, operation: Operation, reason: String) -> Error {
        self.group.reject_call(operation, reason)
    }

    /// Fails the group with `reason` on every rank, which terminates all blocked calls, including local ones.
    pub fn abort(&self, reason: &str) {
        if self.get_worker().check_process().is_ok() {
            let state = &self.get_context().state;
            state.propagate_failure(&state.make_abort_failure(reason).into());
            // The caller knows why the pending calls fail.
            state.acknowledge_failure();
        }
    }

    /// Waits for the asynchronous calls, then closes the group for all of its handles. Closing the world
    /// communicator leaves the job. Unmatched receives are cancelled.
    ///
    /// Returns the error with which a call failed the group, or else one that no handle has returned.
    pub fn close(self) -> Result<()> {
        if self.get_context().is_world() {
            self.get_worker().close_worker()
        } else {
            self.worker.close_group(&self.group).and(self.group.check_calls())
        }
    }

    /// As [`close`](Self::close), but returns only an error that no method or handle has returned yet. It is
    /// for cleanup code that also runs after the program has handled a failure.
    pub fn shut_down(self) -> Result<()> {
        if self.get_context().is_world() {
            return self.worker.finalize_and_leave().and(self.worker.check_unreported_errors());
        }
        self.worker.close_group(&self.group)?;
        if self.has_unreported_error() { self.check_calls() } else { Ok(()) }
    }

    #[inline]
    fn get_context(&self) -> &GroupContext {
        &self.group.context
    }

    #[inline]
    fn get_worker(&self) -> &Arc<Worker> {
        &self.worker
    }

    /// Registers the newly opened `group` with the worker and creates its custom backend, if configured.
    fn from_group(
        worker: &Arc<Worker>,
        group: Arc<Group>,
        defaults: CallDefaults,
        plug_in: Option<Arc<PlugIn>>,
        membership_guard: Option<Arc<MembershipGuard>>,
    ) -> Result<Self> {
        let comm = Self {
            pending_recovery: PendingRecovery::from_plan(&group.context.plan),
            group,
            worker: worker.clone(),
            defaults,
            plug_in,
            membership_guard,
        };
        comm.get_worker().add_group(&comm.group);
        if let Some(plug_in) = &comm.plug_in {
            let backend = (plug_in.factory)(&comm.clone_without_guard())
                .map_err(|error| comm.group.fail_call(Operation::NewGroup, error))?;
            comm.group.set_custom_backend(backend);
        }
        Ok(comm)
    }

    /// Returns a clone without the membership guard, which does not prevent the rank from leaving the job.
    fn clone_without_guard(&self) -> Self {
        Self {
            group: self.group.clone(),
            worker: self.worker.clone(),
            defaults: self.defaults,
            pending_recovery: self.pending_recovery,
            plug_in: self.plug_in.clone(),
            membership_guard: None,
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // Leak these in a forked child, which lacks the threads, sockets and mappings that they release.
        if self.get_worker().check_process().is_err() {
            std::mem::forget((self.group.clone(), self.worker.clone(), self.membership_guard.take()));
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Communicator({:?}, rank {} of {}, epoch {})",
            self.name(),
            self.rank(),
            self.size(),
            self.epoch()
        )
    }
}
