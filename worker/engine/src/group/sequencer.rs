//! Puts a group's collectives in the one order in which they are numbered.
//!
//! Asynchronous collectives run in the order in which they were queued, and a blocking one follows those queued
//! before it. Blocking collectives of two threads have no order that other ranks could share, so their overlap is
//! an error.

use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use ringleader_core::error::{Error, Result};
use ringleader_core::group_state::GroupState;
use ringleader_core::queue::Queue;

/// How often a blocking collective that waits for the guard checks who holds it.
const HOLDER_POLL_INTERVAL: Duration = Duration::from_millis(1);

pub struct Sequencer {
    pub queue: Arc<Queue>,
    /// Held by the thread that numbers and runs collectives.
    order: ReentrantMutex<()>,
    /// Whether `order` is held for a blocking collective, and not by a queued job.
    is_held_by_caller: AtomicBool,
    /// The threads that have entered a blocking collective and wait for `order`.
    waiting_caller_count: AtomicUsize,
    has_overlapped: AtomicBool,
}

/// The exclusive right to number and run the group's collectives. The holding thread may acquire it again.
pub struct SequenceGuard<'a> {
    /// `Sequencer::is_held_by_caller`, if this guard has set it.
    caller_flag: Option<&'a AtomicBool>,
    _order: ReentrantMutexGuard<'a, ()>,
}

impl Drop for SequenceGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(flag) = self.caller_flag {
            flag.store(false, Relaxed);
        }
    }
}

impl Sequencer {
    pub fn new() -> Self {
        Self {
            queue: Queue::new("rl-calls"),
            order: ReentrantMutex::new(()),
            is_held_by_caller: AtomicBool::new(false),
            waiting_caller_count: AtomicUsize::new(0),
            has_overlapped: AtomicBool::new(false),
        }
    }

    /// Acquires the guard for a collective. Without contention that takes one atomic read-modify-write.
    #[inline]
    pub fn enter_collective(&self, group: &GroupState) -> Result<SequenceGuard<'_>> {
        if self.queue.get_outstanding_count() == 0
            && let Some(order) = self.order.try_lock()
            && self.waiting_caller_count.load(Acquire) == 0
        {
            return Ok(self.make_caller_guard(order));
        }
        self.enter_contended(group)
    }

    #[inline(never)]
    fn enter_contended(&self, group: &GroupState) -> Result<SequenceGuard<'_>> {
        if self.queue.is_called_from_job() || self.order.is_owned_by_current_thread() {
            return self.lock_order(group);
        }
        let has_other_waiter = self.waiting_caller_count.fetch_add(1, SeqCst) > 0;
        let _registration = DropGuard::new((), |()| _ = self.waiting_caller_count.fetch_sub(1, SeqCst));
        while !has_other_waiter && !self.is_held_by_caller.load(Acquire) {
            self.wait_for_queue(group)?;
            if let Some(order) = self.order.try_lock_for(HOLDER_POLL_INTERVAL) {
                return Ok(self.make_caller_guard(order));
            }
            group.interrupt_hook.check_interrupt()?;
        }
        self.has_overlapped.store(true, Release);
        Err(make_overlap_error(group))
    }

    #[inline]
    fn make_caller_guard<'a>(&'a self, order: ReentrantMutexGuard<'a, ()>) -> SequenceGuard<'a> {
        let is_outermost = !self.is_held_by_caller.load(Relaxed);
        self.is_held_by_caller.store(true, Release);
        SequenceGuard { caller_flag: is_outermost.then_some(&self.is_held_by_caller), _order: order }
    }

    /// Acquires the guard for a queued job, or for work that follows the queued collectives and is not one itself.
    pub fn lock_order(&self, group: &GroupState) -> Result<SequenceGuard<'_>> {
        self.wait_for_queue(group)?;
        let order = match self.order.try_lock() {
            Some(order) => order,
            None => group.interrupt_hook.retry_until_some(|timeout| self.order.try_lock_for(timeout))?,
        };
        Ok(SequenceGuard { caller_flag: None, _order: order })
    }

    /// Waits for the queued collectives, unless they wait for the calling thread's guard.
    #[inline]
    pub fn wait_for_queue(&self, group: &GroupState) -> Result<()> {
        if self.queue.get_outstanding_count() == 0 || self.order.is_owned_by_current_thread() {
            return Ok(());
        }
        self.queue.drain_jobs(&group.interrupt_hook)
    }

    /// Fails if another thread's collective has overlapped the caller's, whose peers may then have made the other.
    #[inline]
    pub fn check_no_overlap(&self, group: &GroupState) -> Result<()> {
        if self.has_overlapped.load(Acquire) { Err(make_overlap_error(group)) } else { Ok(()) }
    }

    pub fn is_in_call(&self) -> bool {
        self.order.is_locked()
    }
}

#[cold]
fn make_overlap_error(group: &GroupState) -> Error {
    let reason = "two threads made blocking collectives in one group at the same time, so the ranks may order \
                  them differently; give each thread a group of its own, or start the calls from one thread";
    group.make_abort_failure(reason).into()
}
