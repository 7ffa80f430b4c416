//! Drives MPI's progress engine between collectives.
//!
//! MPI may make progress only inside MPI calls. A collective can complete on a rank that has not yet sent
//! an acknowledgement to a peer; that rank could then deadlock waiting for the peer on Ringleader's links.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use mpi::environment::is_finalized;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Source};
use ringleader::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A thread that calls MPI every `POLL_INTERVAL`, until this value is dropped.
pub struct ProgressThread {
    stop_sender: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub fn spawn_thread() -> Result<Self> {
        let (stop_sender, stop_receiver) = channel();
        let poll_mpi = move || {
            while stop_receiver.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout)
                && !is_finalized()
            {
                // A probe does not consume the application's messages.
                SimpleCommunicator::self_comm().any_process().immediate_probe();
            }
        };
        let thread = std::thread::Builder::new().name("rl-mpi".into()).spawn(poll_mpi);
        let thread = thread
            .map_err(|error| Error::System(format!("cannot spawn the MPI progress thread: {error}")))?;
        Ok(Self { stop_sender, thread: Some(thread) })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        _ = self.stop_sender.send(());
        _ = self.thread.take().map(JoinHandle::join);
    }
}
