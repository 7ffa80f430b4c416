//! Coalescing blocks. Sends and receives on CUDA tensors are deferred to the end of their block.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use pyo3::prelude::*;

use super::messages::Message;
use super::operands::Operands;
use super::outcome::Outcome;

/// The most calls in one block. One more is refused.
pub const MAX_BATCH_CALLS: usize = 1 << 16;

pub struct Batch {
    pub outcome: Py<Outcome>,
    pub messages: Vec<Message>,
    /// The tensors of `messages`.
    pub operands: Operands,
}

/// The open block of each thread that has one. The lock is taken only with the GIL, and runs no Python code.
#[derive(Default)]
pub struct OpenBatches(Mutex<Vec<(ThreadId, Batch)>>);

impl OpenBatches {
    /// Opens a block for this thread. A nested block is part of the outer one.
    pub fn open_batch(&self, outcome: Py<Outcome>) {
        if self.with_batch(|_| ()).is_none() {
            let batch = Batch { outcome, messages: Vec::new(), operands: Operands::default() };
            self.lock_batches().push((thread::current().id(), batch));
        }
    }

    /// Runs `body` on this thread's block, if it has one.
    pub fn with_batch<T>(&self, body: impl FnOnce(&mut Batch) -> T) -> Option<T> {
        self.lock_batches().iter_mut().find(|entry| is_current_thread(entry)).map(|(_, batch)| body(batch))
    }

    pub fn close_batch(&self) -> Option<Batch> {
        let (_, batch) = self.lock_batches().extract_if(.., |entry| is_current_thread(entry)).next()?;
        batch.outcome.get().close_batch();
        Some(batch)
    }

    /// Removes the blocks of all threads.
    pub fn take_batches(&self) -> Vec<Batch> {
        self.lock_batches().drain(..).map(|(_, batch)| batch).collect()
    }

    fn lock_batches(&self) -> MutexGuard<'_, Vec<(ThreadId, Batch)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_current_thread((thread_id, _): &(ThreadId, Batch)) -> bool {
    *thread_id == thread::current().id()
}
