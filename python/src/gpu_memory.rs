//! Keeps CUDA tensors alive until their calls have ended. A framework's allocator reuses a freed block at once on
//! the stream that allocated it, which need not be the stream of the call.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use ringleader::Handle;

type RetainedTensors = (Handle<()>, Box<dyn Send>);

/// One entry for each call that was incomplete at the last release, so the library's limit on each group's
/// incomplete NCCL calls bounds it. Locked only with the GIL held, so that it is never locked during a fork.
static RETAINED_TENSORS: Mutex<Vec<RetainedTensors>> = Mutex::new(Vec::new());

/// Drops `tensors` in the first [`release_completed_tensors`] after `completion` is done.
pub fn retain_tensors(_gil: Python<'_>, completion: Handle<()>, tensors: impl Send + 'static) {
    if !completion.is_done() {
        RETAINED_TENSORS.lock().unwrap_or_else(PoisonError::into_inner).push((completion, Box::new(tensors)));
    }
}

pub fn release_completed_tensors(_gil: Python<'_>) {
    let mut retained = RETAINED_TENSORS.lock().unwrap_or_else(PoisonError::into_inner);
    let completed: Vec<_> = retained.extract_if(.., |(completion, _)| completion.is_done()).collect();
    // A tensor's destructor may run Python code that makes a call.
    drop(retained);
    drop(completed);
}
