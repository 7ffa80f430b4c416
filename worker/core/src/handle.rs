//! The two ends of an asynchronous call's result: the user's [`Handle`] and the library's [`Promise`].

use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringleader_shared::call::{Operation, Signature};
use ringleader_shared::fork::ForkGeneration;

use crate::error::{Error, Result};
use crate::group_state::{GroupState, ReportGeneration};
use crate::lifecycle::ActiveCall;
use crate::queue::Queue;
use crate::unreported::ErrorKey;

/// Runs when a handle is dropped before its result was taken. Its argument takes the value of a call that has
/// succeeded.
pub type CancelHook<T> = Box<dyn FnOnce(&dyn Fn() -> Option<T>) + Send + Sync>;

/// An asynchronous call: [`wait`](Self::wait) for it, poll [`is_done`](Self::is_done), or `.await` it on any
/// runtime.
///
/// The call continues whether or not the handle is used, except that dropping the handle of a receive cancels
/// the receive and leaves its message for the next one. An error that the handle has not returned is returned
/// by the next `wait_all`, `commit` or `close`; without one of those, the process exits with status 1.
#[must_use = "the call's result and its buffer are in the handle"]
pub struct Handle<T> {
    shared: Arc<SharedState<T>>,
    /// The queue that holds the call, if a waiting thread may run it inline.
    queue: Option<Arc<Queue>>,
    cancel_hook: Option<CancelHook<T>>,
    process: ForkGeneration,
}

/// Delivers a call's result to its [`Handle`]. Dropping it without a result fails the group.
pub struct Promise<T> {
    shared: Arc<SharedState<T>>,
    generation: ReportGeneration,
}

/// Wakes the task that awaits a handle when it is dropped. A waker may run any code, so a caller that holds a
/// lock keeps this until it has unlocked.
pub struct PendingWake(Option<Waker>);

impl Drop for PendingWake {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }
}

struct SharedState<T> {
    /// `None` for a call that failed before it reached a group.
    group: Option<Arc<GroupState>>,
    is_done: AtomicBool,
    result_and_waker: Mutex<(Option<Result<T>>, Option<Waker>)>,
    completed: Condvar,
    error_key: OnceLock<ErrorKey>,
}

impl<T> SharedState<T> {
    fn new(group: Option<Arc<GroupState>>, result: Option<Result<T>>) -> Arc<Self> {
        Arc::new(Self {
            group,
            is_done: AtomicBool::new(result.is_some()),
            result_and_waker: Mutex::new((result, None)),
            completed: Condvar::new(),
            error_key: OnceLock::new(),
        })
    }

    fn publish_result(&self, result: Result<T>) -> PendingWake {
        let mut result_and_waker = self.result_and_waker.lock();
        let (_, waker) = std::mem::replace(&mut *result_and_waker, (Some(result), None));
        self.is_done.store(true, Release);
        drop(result_and_waker);
        self.completed.notify_all();
        PendingWake(waker)
    }
}

impl<T> Drop for SharedState<T> {
    fn drop(&mut self) {
        if let Some((group, &key)) = self.group.as_ref().zip(self.error_key.get()) {
            group.unreported_errors.detach_error(key);
        }
    }
}

/// Returns a handle that fails with `error`, for a call that has no group to record it in.
pub fn make_failed_handle<T>(error: Error) -> Handle<T> {
    let shared = SharedState::new(None, Some(Err(error)));
    Handle { shared, queue: None, cancel_hook: None, process: ForkGeneration::get_current() }
}

/// Returns both ends for a call of `group`.
pub fn create_handle<T>(
    group: &Arc<GroupState>,
    queue: Option<Arc<Queue>>,
    cancel_hook: Option<CancelHook<T>>,
) -> (Handle<T>, Promise<T>) {
    let shared = SharedState::new(Some(group.clone()), None);
    let promise = Promise { shared: shared.clone(), generation: group.get_report_generation() };
    (Handle { shared, queue, cancel_hook, process: ForkGeneration::get_current() }, promise)
}

impl<T> Handle<T> {
    /// Whether the call has completed, successfully or not.
    pub fn is_done(&self) -> bool {
        self.shared.is_done.load(Acquire) || !self.process.is_current()
    }

    /// Waits for the call, which is bounded by its own timeout, and returns its result.
    pub fn wait(mut self) -> Result<T> {
        self.help();
        if let Some(group) = &self.shared.group {
            group.interrupt_hook.retry_until_some(|timeout| self.wait_for(timeout).then_some(()))?;
        }
        self.take_result()
    }

    /// Runs the call on this thread if no other thread has started it, as [`wait`](Self::wait) does first.
    pub fn help(&self) {
        while !self.is_done() && self.queue.as_ref().is_some_and(|queue| queue.run_job_inline()) {}
    }

    /// Waits for at most `timeout`, and returns whether the call has completed. If not, the call continues.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        if !self.is_done() {
            let mut result_and_waker = self.shared.result_and_waker.lock();
            self.shared.completed.wait_while_for(&mut result_and_waker, |_| !self.is_done(), timeout);
        }
        self.is_done()
    }

    /// For language bindings: replaces the waker that the call's completion wakes, without taking the result.
    /// The call may complete first, so check [`is_done`](Self::is_done) afterwards.
    pub fn register_waker(&self, waker: &Waker) {
        if !self.is_done() {
            self.shared.result_and_waker.lock().1 = Some(waker.clone());
        }
    }

    /// Returns the error of a call that has failed, without counting it as reported to the user.
    pub fn peek_error(&self) -> Option<Error> {
        if !self.process.is_current() {
            return Some(Error::FORKED);
        }
        self.shared.result_and_waker.lock().0.as_ref()?.as_ref().err().cloned()
    }

    fn take_result(&mut self) -> Result<T> {
        self.process.is_current().ok_or(Error::FORKED)?;
        self.cancel_hook = None;
        let result = self.shared.result_and_waker.lock().0.take();
        let result = result.ok_or(Error::Closed("the call's result has already been taken"))?;
        // A cancelled call has no key, and its error says nothing about the group's other calls.
        if let (Some(group), Some(&key), Err(error)) =
            (&self.shared.group, self.shared.error_key.get(), &result)
        {
            group.unreported_errors.remove_error(key);
            group.mark_reported(error);
        }
        result
    }
}

impl<T> Future for Handle<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.register_waker(context.waker());
        if self.is_done() { Poll::Ready(self.get_mut().take_result()) } else { Poll::Pending }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // A forked child may have inherited any lock in the locked state.
            std::mem::forget(self.shared.clone());
        } else if let Some(cancel_hook) = self.cancel_hook.take() {
            cancel_hook(&|| self.shared.result_and_waker.lock().0.take()?.ok());
        }
    }
}

impl<T> Promise<T> {
    /// Whether the handle has been dropped.
    pub fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.shared) == 1
    }

    /// Delivers `result`. An error stays unreported until the user is given it.
    pub fn set_result(self, result: Result<T>) {
        self.deliver_result(result);
    }

    /// As [`set_result`](Self::set_result), for a caller that holds a lock.
    pub fn publish_result(self, result: Result<T>) -> PendingWake {
        self.deliver_result(result)
    }

    /// Delivers the `reason` for which the call was cancelled, which only its handle reports.
    pub fn cancel_promise(self, reason: Error) -> PendingWake {
        self.shared.publish_result(Err(reason))
    }

    fn deliver_result(&self, result: Result<T>) -> PendingWake {
        if let (Some(group), Err(error)) = (&self.shared.group, &result)
            && let Some(key) = group.defer_error(self.generation, error)
        {
            _ = self.shared.error_key.set(key);
        }
        self.shared.publish_result(result)
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        if let Some(group) = self.shared.group.as_deref().filter(|_| !self.shared.is_done.load(Acquire)) {
            // The other ranks must not wait for the collectives that the panic has skipped.
            let call = ActiveCall::new(group, Signature::bare(0, Operation::Barrier), 0);
            self.deliver_result(Err(call.fail_call(Error::Closed("an asynchronous call panicked"))));
        }
    }
}
