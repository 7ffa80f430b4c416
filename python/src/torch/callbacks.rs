//! Runs the callbacks that complete a group's futures.
//!
//! A message completes under a lock of the library, where Python code must not run. The completion therefore
//! only passes the callback to a thread, of which a group has one.

use std::cell::RefCell;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;

use crate::shared_communicator::run_callback;

/// The thread starts on first use, and exits when this value and all its triggers have been dropped. Its
/// queue has at most one entry for each call that has a future.
#[derive(Default)]
pub struct CallbackThread(OnceLock<Sender<Py<PyAny>>>);

thread_local! {
    /// While this thread runs a callback, the thread for the futures that the callback creates.
    static NESTED_THREAD: RefCell<Option<Arc<CallbackThread>>> = const { RefCell::new(None) };
}

/// Dropping a trigger queues its callback.
pub struct Trigger {
    sender: Sender<Py<PyAny>>,
    callback: Option<Py<PyAny>>,
}

impl CallbackThread {
    /// Returns the thread for a new future. That is not `self` within a callback, which may wait for the future.
    pub fn select_thread(self: &Arc<Self>) -> Arc<Self> {
        NESTED_THREAD.with_borrow(|nested_thread| nested_thread.as_ref().unwrap_or(self).clone())
    }

    pub fn make_trigger(&self, callback: Bound<'_, PyAny>) -> PyResult<Trigger> {
        let sender = match self.0.get() {
            Some(sender) => sender,
            None => {
                let sender = start_thread()?;
                self.0.get_or_init(|| sender)
            }
        };
        Ok(Trigger { sender: sender.clone(), callback: Some(callback.unbind()) })
    }
}

impl Drop for Trigger {
    fn drop(&mut self) {
        // The receiver outlives every sender.
        self.callback.take().into_iter().for_each(|callback| _ = self.sender.send(callback));
    }
}

fn start_thread() -> std::io::Result<Sender<Py<PyAny>>> {
    let (sender, receiver) = channel::<Py<PyAny>>();
    std::thread::Builder::new().name("rl-futures".into()).spawn(move || {
        for callback in receiver {
            NESTED_THREAD.set(Some(Arc::default()));
            // The future stores the call's error, so an exception here has no caller to go to.
            run_callback(move |py| _ = callback.call0(py).map_err(|error| error.write_unraisable(py, None)));
            NESTED_THREAD.set(None);
        }
    })?;
    Ok(sender)
}
