//! A communicator shared by several Python objects, and its cleanup when they are dropped or the
//! interpreter exits.

use std::process;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use ringleader::Communicator;

use crate::gil::run_without_gil;
use crate::gpu_memory;

/// How long interpreter exit waits for Python callbacks that are running on background threads.
const CALLBACK_EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Each communicator with the pid that created it. Locked only with the GIL held, so that the mutex is
/// never locked during a fork.
static LIVE_COMMUNICATORS: Mutex<Vec<(u32, Weak<SharedCommunicator>)>> = Mutex::new(Vec::new());

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static IS_CRASHING: AtomicBool = AtomicBool::new(false);
static ACTIVE_CALLBACK_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The current communicator, which an elastic job replaces in each epoch. `None` only during `drop`.
pub struct SharedCommunicator(Mutex<Option<Communicator>>);

fn lock_with_gil<'a, T>(_gil: Python<'_>, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SharedCommunicator {
    pub fn new(py: Python<'_>, comm: Communicator) -> Arc<Self> {
        let shared = Arc::new(Self(Mutex::new(Some(comm))));
        let mut live_communicators = lock_with_gil(py, &LIVE_COMMUNICATORS);
        live_communicators.retain(|(_, shared)| shared.strong_count() > 0);
        live_communicators.push((process::id(), Arc::downgrade(&shared)));
        shared
    }

    pub fn get_communicator(&self, py: Python<'_>) -> Communicator {
        lock_with_gil(py, &self.0).clone().expect("the communicator is `None` only during drop")
    }

    pub fn set_communicator(&self, py: Python<'_>, comm: Communicator) {
        let previous = lock_with_gil(py, &self.0).replace(comm);
        py.detach(|| drop(previous));
    }

    /// Runs `body` on the communicator with the GIL released.
    pub fn with_communicator<T: Send>(
        &self,
        py: Python<'_>,
        body: impl FnOnce(&Communicator) -> ringleader::Result<T> + Send,
    ) -> PyResult<T> {
        let comm = self.get_communicator(py);
        let result = run_without_gil(py, Some(comm.name()), || body(&comm));
        gpu_memory::release_completed_tensors(py);
        result
    }
}

impl Drop for SharedCommunicator {
    /// Releases the GIL, because dropping the job's last communicator waits for asynchronous calls that may
    /// need it. At interpreter exit the communicator is leaked: the library's exit handler sends the leave
    /// message without waiting.
    fn drop(&mut self) {
        let mut comm = self.0.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        if !IS_EXITING.load(SeqCst) {
            Python::try_attach(|py| py.detach(|| drop(comm.take())));
        }
        std::mem::forget(comm);
    }
}

/// Runs `callback` with the GIL on a background thread. Returns `None` if the interpreter is shutting down.
pub fn run_callback<T>(callback: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    ACTIVE_CALLBACK_COUNT.fetch_add(1, SeqCst);
    let result = if IS_CRASHING.load(SeqCst) { None } else { Python::try_attach(callback) };
    ACTIVE_CALLBACK_COUNT.fetch_sub(1, SeqCst);
    result
}

/// Records that the process is exiting, and returns its live communicators.
pub fn begin_exit(py: Python<'_>) -> Vec<Communicator> {
    IS_EXITING.store(true, SeqCst);
    let live_communicators = lock_with_gil(py, &LIVE_COMMUNICATORS);
    let local_entries = live_communicators.iter().filter(|(pid, _)| *pid == process::id());
    local_entries.filter_map(|(_, shared)| Some(shared.upgrade()?.get_communicator(py))).collect()
}

/// Waits a bounded time for the callbacks that are running. If `is_crashing`, no further callback starts.
pub fn wait_for_callbacks(py: Python<'_>, is_crashing: bool) {
    IS_CRASHING.fetch_or(is_crashing, SeqCst);
    let start_time = Instant::now();
    py.detach(|| {
        while ACTIVE_CALLBACK_COUNT.load(SeqCst) > 0 && start_time.elapsed() < CALLBACK_EXIT_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}
