//! What happens to a process's ranks when it exits.
//!
//! `std::process::exit` runs no destructors, so a rank that exits after its last call would be reported as dead
//! and lose its unsent packets. And an error that the program was never given must not end in status 0.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringleader_core::error::{Error, Result};
use ringleader_core::unreported;
use ringleader_shared::fork::ForkGeneration;

use crate::worker::Worker;

/// How long a successful exit waits for asynchronous calls that are still in flight.
const EXIT_GRACE_PERIOD: Duration = Duration::from_secs(1);

static LIVE_WORKERS: Mutex<Vec<(ForkGeneration, Weak<Worker>)>> = Mutex::new(Vec::new());

/// Makes `worker` leave its job when the process exits.
pub fn register_worker(worker: &Arc<Worker>) {
    static REGISTER_ONCE: Once = Once::new();
    REGISTER_ONCE.call_once(register_exit_handler);
    let mut live_workers = LIVE_WORKERS.lock();
    live_workers.retain(|(_, worker)| worker.strong_count() > 0);
    live_workers.push((worker.context.fork_generation, Arc::downgrade(worker)));
}

/// Makes every rank of this process leave its job, as a normal exit does. It is for language bindings whose
/// process ends without running exit handlers.
///
/// Asynchronous calls in flight get one second to complete. The result is an error if one has not, or if a call
/// has failed and the program was never given its error. The process should then exit with a non-zero status.
pub fn finish_process() -> Result<()> {
    let workers = take_live_workers();
    let has_background_calls = || {
        let mut groups = workers.iter().flat_map(|worker| worker.get_open_groups());
        groups.any(|group| !group.context.state.is_failure_acknowledged() && group.has_background_calls())
    };
    let start_time = Instant::now();
    while has_background_calls() && start_time.elapsed() < EXIT_GRACE_PERIOD {
        std::thread::sleep(Duration::from_millis(1));
    }
    let incomplete_error = Error::Closed("the process exited before an asynchronous call completed");
    // In this order, a call that fails meanwhile is seen as incomplete or as failed.
    let incomplete_error = has_background_calls().then_some(incomplete_error);
    let mut error = unreported::take_process_error().or(incomplete_error);
    for worker in workers.iter() {
        // Leaving fails the receives that have no message, which closing would have cancelled.
        worker.context.unreported_errors.stop_recording();
        error = error.or(worker.leave_job().err());
    }
    error.map_or(Ok(()), Err)
}

/// Makes an exit with status 0 print `error` and exit with status 1 instead. It is for a destructor that closes
/// a communicator, and has no caller to return the error to.
pub fn report_at_exit(error: Error) {
    unreported::record_orphaned_error(error);
}

fn take_live_workers() -> Vec<Arc<Worker>> {
    // A forked child may have inherited the lock from a thread that it does not have.
    let live_workers = LIVE_WORKERS
        .try_lock_for(Duration::from_millis(100))
        .map(|mut workers| std::mem::take(&mut *workers));
    let local_workers = live_workers.into_iter().flatten().filter(|(process, _)| process.is_current());
    local_workers.filter_map(|(_, worker)| worker.upgrade()).collect()
}

extern "C" fn handle_process_exit(status: c_int, _: *mut c_void) {
    let leave_jobs = move || {
        if status == 0 {
            return finish_process();
        }
        // The status already says that the process has failed.
        take_live_workers().iter().for_each(|worker| _ = worker.leave_job());
        Ok(())
    };
    // The exiting thread's thread-local variables are already destroyed, so a new thread does the work.
    let error = match std::thread::Builder::new().spawn(leave_jobs).map(|thread| thread.join()) {
        Ok(Ok(result)) => result.err(),
        _ => unreported::take_process_error().filter(|_| status == 0),
    };
    if let Some(error) = error {
        let message = format!(
            "ringleader: exiting with status 1, because of an error that was never reported: {error}\n"
        );
        _ = std::io::stderr().write_all(message.as_bytes());
        // SAFETY: glibc defines a nested `exit`: it runs the remaining handlers and uses the new status. Other
        // libraries pass no status to a handler, and get `_exit`.
        unsafe { if cfg!(target_env = "gnu") { libc::exit(1) } else { libc::_exit(1) } }
    }
}

fn register_exit_handler() {
    cfg_select! {
        target_env = "gnu" => {
            unsafe extern "C" {
                fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
            }
            // SAFETY: the handler is a static function, and this library is never unloaded.
            unsafe { on_exit(handle_process_exit, std::ptr::null_mut()) };
        }
        _ => {
            extern "C" fn handle_exit_with_unknown_status() {
                handle_process_exit(0, std::ptr::null_mut());
            }
            // SAFETY: the handler is a static function, and this library is never unloaded.
            unsafe { libc::atexit(handle_exit_with_unknown_status) };
        }
    }
}
