//! Runs an actix system on a dedicated thread.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use actix::System;

/// Runs `start` in a new system on a thread called `name`, and returns its result and the thread's handle.
/// The thread exits when the system is stopped.
///
/// A separate thread is required because `System::new` panics inside another runtime, such as the caller's.
pub fn run_actors<T: Send + 'static>(
    name: &str,
    start: impl Future<Output = io::Result<T>> + Send + 'static,
) -> io::Result<(T, JoinHandle<()>)> {
    let (result_sender, result_receiver) = mpsc::channel();
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime,
            Err(error) => return drop(result_sender.send(Err(error))),
        };
        let system = System::with_tokio_rt(|| runtime);
        let result = system.block_on(start);
        let is_running = result.is_ok();
        if result_sender.send(result).is_ok() && is_running {
            _ = system.run();
        }
    })?;
    Ok((result_receiver.recv().map_err(io::Error::other)??, thread))
}
