//! A FIFO job queue whose worker thread starts on demand and exits when idle.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result};
use crate::interrupt::{INTERRUPT_POLL_INTERVAL, InterruptHook};

/// The worker thread exits after this long without a job.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// A caller waits while this many jobs are queued.
const MAX_QUEUED_JOBS: usize = 1 << 16;

/// Waking the worker thread costs more than a small call. While callers run their jobs inline, the
/// worker is therefore not notified, and polls for pending jobs at this interval.
const JOB_POLL_INTERVAL: Duration = Duration::from_micros(100);

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    /// The queue whose job this thread is running.
    static CURRENT_QUEUE: Cell<*const Queue> = const { Cell::new(std::ptr::null()) };
}

pub struct Queue {
    thread_name: &'static str,
    state: Mutex<State>,
    job_available: Condvar,
    job_ended: Condvar,
    /// The number of queued and running jobs. The fast path of a blocking call reads only this field.
    outstanding_count: AtomicUsize,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    is_busy: bool,
    has_thread: bool,
    is_stopped: bool,
    /// Whether a caller has run a job inline since the last poll interval started.
    has_caller_run_job: bool,
    is_polling: bool,
}

/// Capacity for one job.
pub struct QueueSlot<'a> {
    queue: &'a Queue,
    /// `None` within a job of the same queue.
    state: Option<MutexGuard<'a, State>>,
}

impl QueueSlot<'_> {
    /// Appends `job` to the queue. Within a job of the same queue, runs it immediately instead.
    pub fn push_job(self, job: Job) {
        let Some(mut state) = self.state else { return job() };
        self.queue.outstanding_count.fetch_add(1, Release);
        state.jobs.push_back(job);
        self.queue.wake_thread(&state);
    }
}

/// Whether the calling thread is running a job of any queue.
pub fn is_in_job() -> bool {
    !CURRENT_QUEUE.get().is_null()
}

impl Queue {
    pub fn new(name: &'static str) -> Arc<Self> {
        Arc::new(Self {
            thread_name: name,
            state: Mutex::default(),
            job_available: Condvar::new(),
            job_ended: Condvar::new(),
            outstanding_count: AtomicUsize::new(0),
        })
    }

    /// Does everything that can fail before a job is pushed: it waits for capacity and starts the thread.
    pub fn reserve_slot(self: &Arc<Self>, interrupt_hook: &InterruptHook) -> Result<QueueSlot<'_>> {
        if self.is_called_from_job() {
            return Ok(QueueSlot { queue: self, state: None });
        }
        let mut state = self.state.lock();
        while state.jobs.len() >= MAX_QUEUED_JOBS {
            self.job_ended.wait_for(&mut state, INTERRUPT_POLL_INTERVAL);
            MutexGuard::unlocked(&mut state, || interrupt_hook.check_interrupt())?;
        }
        if !state.has_thread {
            let queue = self.clone();
            let thread = std::thread::Builder::new().name(self.thread_name.into());
            thread
                .spawn(move || queue.run_worker_loop())
                .map_err(Error::wrap_system_error("start a thread"))?;
            state.has_thread = true;
        }
        Ok(QueueSlot { queue: self, state: Some(state) })
    }

    #[inline]
    pub fn get_outstanding_count(&self) -> usize {
        self.outstanding_count.load(Acquire)
    }

    /// Waits for all jobs to complete. Returns immediately if called from a job of this queue.
    #[inline]
    pub fn drain_jobs(&self, interrupt_hook: &InterruptHook) -> Result<()> {
        while self.get_outstanding_count() != 0 && !self.is_called_from_job() {
            let mut state = self.state.lock();
            if !self.run_next_job(&mut state)
                && self.get_outstanding_count() != 0
                && self.job_ended.wait_for(&mut state, INTERRUPT_POLL_INTERVAL).timed_out()
            {
                drop(state);
                interrupt_hook.check_interrupt()?;
            }
        }
        Ok(())
    }

    /// Runs the next job on this thread unless one is running, to avoid the worker's wakeup latency.
    pub fn run_job_inline(&self) -> bool {
        let mut state = self.state.lock();
        state.has_caller_run_job |= !state.is_busy && !state.jobs.is_empty();
        self.run_next_job(&mut state)
    }

    /// Makes the worker thread exit as soon as the queue is empty.
    pub fn stop_thread(&self) {
        self.state.lock().is_stopped = true;
        self.job_available.notify_one();
    }

    #[inline]
    pub fn is_called_from_job(&self) -> bool {
        std::ptr::eq(CURRENT_QUEUE.get(), self)
    }

    fn wake_thread(&self, state: &State) {
        if !state.is_polling && !state.jobs.is_empty() {
            self.job_available.notify_one();
        }
    }

    fn run_worker_loop(&self) {
        let mut state = self.state.lock();
        loop {
            if self.run_next_job(&mut state) {
                continue;
            }
            if std::mem::take(&mut state.has_caller_run_job) {
                state.is_polling = true;
                self.job_available.wait_for(&mut state, JOB_POLL_INTERVAL);
                state.is_polling = false;
                continue;
            }
            let may_exit = (state.is_stopped && state.jobs.is_empty())
                || self.job_available.wait_for(&mut state, IDLE_TIMEOUT).timed_out();
            if may_exit && state.jobs.is_empty() {
                state.has_thread = false;
                return;
            }
        }
    }

    fn run_next_job(&self, state: &mut MutexGuard<'_, State>) -> bool {
        let Some(job) = (!state.is_busy).then(|| state.jobs.pop_front()).flatten() else { return false };
        state.is_busy = true;
        MutexGuard::unlocked(state, || {
            let outer_queue = CURRENT_QUEUE.replace(self);
            // The job's `Handle` reports the panic as an error.
            _ = catch_unwind(AssertUnwindSafe(job));
            CURRENT_QUEUE.set(outer_queue);
        });
        state.is_busy = false;
        self.outstanding_count.fetch_sub(1, Release);
        self.job_ended.notify_all();
        self.wake_thread(state);
        true
    }
}
