//! Asynchronous calls, which overlap communication with computation.

use ringleader_shared::call::Op;

use super::Communicator;
use ringleader_core::buffer::Storage;
use ringleader_core::error::Result;
use ringleader_core::handle::Handle;
use ringleader_engine::point_to_point::Receipt;

impl Communicator {
    /// Runs `body` asynchronously on the group's background thread. `body` owns its buffers, and can
    /// return them in its result.
    ///
    /// A group's collectives run in submission order, so a blocking collective first waits for those that
    /// were spawned before it.
    ///
    /// ```
    /// # ringleader::threads(2, |comm| {
    /// let shard = vec![comm.rank() as f32; 4];
    /// let handle = comm.spawn(move |comm| {
    ///     let mut output = vec![0.0f32; shard.len() * comm.size()];
    ///     comm.all_gather(&shard, &mut output)?;
    ///     Ok(output)
    /// });
    /// // ... compute ...
    /// assert_eq!(handle.wait()?[7], 1.0);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn spawn<T: Send + 'static>(
        &self,
        body: impl FnOnce(&Communicator) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        let comm = self.clone_without_guard();
        self.group.spawn_job(move || body(&comm))
    }

    /// Starts an asynchronous [`all_reduce`](Self::all_reduce). The handle returns the reduced `storage`.
    pub fn all_reduce_async<S: Storage>(&self, mut storage: S, op: Op) -> Handle<S> {
        self.spawn(move |comm| comm.all_reduce(storage.buffer_mut(), op).map(|()| storage))
    }

    /// Starts an asynchronous [`send`](Self::send). Sends and receives are not ordered after each other or
    /// after collectives, so all ranks may send before any rank receives.
    pub fn send_async<S: Storage>(&self, storage: S, destination: usize, tag: u64) -> Handle<S> {
        self.group.send_async(storage, destination, tag, &self.defaults)
    }

    /// Starts an asynchronous [`receive`](Self::receive). A `Vec` is resized to the message's length.
    ///
    /// It is cancel-safe: if the handle is dropped before it has returned the message, as by a timeout or by
    /// `select!`, the next matching receive gets that message.
    pub fn receive_async<S: Storage>(
        &self,
        storage: S,
        source: impl Into<Option<usize>>,
        tag: u64,
    ) -> Handle<(S, Receipt)> {
        self.group.receive_async(storage, source.into(), tag, &self.defaults)
    }

    /// Waits for every asynchronous call of this group. Returns the error with which a call failed the group,
    /// or else the first one that no handle has returned.
    pub fn wait_all(&self) -> Result<()> {
        self.group.wait_all()
    }

    /// As [`wait_all`](Self::wait_all) for the calls that have completed, without waiting for the others.
    pub fn check_calls(&self) -> Result<()> {
        self.group.check_calls()
    }

    /// Whether a call of this group has failed, and no method or handle has returned its error yet.
    pub fn has_unreported_error(&self) -> bool {
        self.worker.check_process().is_ok() && self.get_context().state.has_unreported_error()
    }
}
