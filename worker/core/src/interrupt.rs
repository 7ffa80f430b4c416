//! The user's hook for Ctrl-C, which every blocking wait polls.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Error, Result};

/// The longest time for which a blocked thread goes without polling the hook.
pub const INTERRUPT_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The callback of `Config::interrupt`. The default never interrupts.
#[derive(Clone, Default)]
pub struct InterruptHook(Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl InterruptHook {
    pub fn new(is_interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(is_interrupted)))
    }

    /// Returns [`Error::Interrupted`] if the callback returns true.
    pub fn check_interrupt(&self) -> Result<()> {
        (!self.0.as_ref().is_some_and(|is_interrupted| is_interrupted())).ok_or(Error::Interrupted)
    }

    /// Calls `try_acquire` with [`INTERRUPT_POLL_INTERVAL`] as its timeout until it returns a value or the
    /// user interrupts.
    pub fn retry_until_some<T>(&self, mut try_acquire: impl FnMut(Duration) -> Option<T>) -> Result<T> {
        loop {
            match try_acquire(INTERRUPT_POLL_INTERVAL) {
                Some(value) => return Ok(value),
                None => self.check_interrupt()?,
            }
        }
    }

    /// Locks a mutex that another thread may hold while it waits for a peer.
    #[inline]
    pub fn lock_interruptibly<'a, T>(&self, mutex: &'a Mutex<T>) -> Result<MutexGuard<'a, T>> {
        mutex.try_lock().map_or_else(|| self.retry_until_some(|timeout| mutex.try_lock_for(timeout)), Ok)
    }
}
