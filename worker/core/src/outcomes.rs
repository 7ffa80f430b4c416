//! The outcomes of a group's calls. Only [`ActiveCall`](crate::lifecycle::ActiveCall) writes them; `wait_all`,
//! `commit`, `close`, the status, the metrics and the heartbeat read them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use ringleader_shared::call::Signature;
use ringleader_shared::rank_metrics::BackendKind;

use ringleader_sys::clock::Ticks;

use crate::error::Error;
use crate::recorder::Recorder;

#[derive(Default)]
pub struct Outcomes {
    pub recorder: Recorder,
    /// The number of the last collective that succeeded.
    last_completed_number: AtomicU64,
    errors: Mutex<Errors>,
}

#[derive(Default)]
struct Errors {
    last_error: Option<Error>,
    /// The first error with which a call failed, as opposed to being rejected.
    fatal_error: Option<Error>,
    last_rejected_collective: Option<Signature>,
}

impl Outcomes {
    #[inline]
    pub(crate) fn record_success(&self, call: &Signature, backend: BackendKind, bytes: usize, start: Ticks) {
        match (call.number, backend) {
            (0, _) => {}
            // A later collective on host buffers may have completed first.
            (number, BackendKind::Nccl) => _ = self.last_completed_number.fetch_max(number, Relaxed),
            (number, _) => self.last_completed_number.store(number, Relaxed),
        }
        self.recorder.record_success(call, backend, bytes, start);
    }

    pub(crate) fn record_failure(&self, call: &Signature, error: &Error) {
        self.recorder.record_failure(call);
        let mut errors = self.errors.lock();
        errors.fatal_error.get_or_insert_with(|| error.clone());
        errors.last_error = Some(error.clone());
    }

    pub(crate) fn record_rejection(&self, call: &Signature, error: &Error) {
        self.recorder.record_failure(call);
        let mut errors = self.errors.lock();
        if call.number != 0 {
            errors.last_rejected_collective = Some(*call);
        }
        errors.last_error = Some(error.clone());
    }

    pub fn get_last_completed_number(&self) -> u64 {
        self.last_completed_number.load(Relaxed)
    }

    /// Returns the number of the last collective that succeeded, and the last rejected one if that is later.
    pub fn get_last_collectives(&self) -> (u64, Option<Signature>) {
        // The number is read under the lock, so that it is no older than the rejection.
        let errors = self.errors.lock();
        let number = self.get_last_completed_number();
        (number, errors.last_rejected_collective.filter(|call| call.number > number))
    }

    pub fn get_last_error(&self) -> Option<Error> {
        self.errors.lock().last_error.clone()
    }

    pub fn get_fatal_error(&self) -> Option<Error> {
        self.errors.lock().fatal_error.clone()
    }
}
