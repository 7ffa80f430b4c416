//! Calls that return a handle: jobs on the collective queue, and sends and receives that own their storage.

use std::sync::Arc;

use ringleader_core::buffer::Storage;
use ringleader_core::call::Call;
use ringleader_core::error::{Error, Result};
use ringleader_core::handle::{CancelHook, Handle, create_handle, make_failed_handle};
use ringleader_shared::call::Operation;

use super::{CallDefaults, Group};
use crate::point_to_point::{AsyncRequest, Owner, Receipt, ReceiveLocator, Request};

/// The most asynchronous sends and receives that may be pending in one group. One more is rejected.
const MAX_PENDING_TRANSFERS: usize = 1 << 20;

impl Group {
    /// Queues `job` behind the group's other asynchronous collectives.
    pub fn spawn_job<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        let (state, queue) = (&self.context.state, &self.sequencer.queue);
        if let Err(error) = self.context.check_process() {
            return make_failed_handle(error);
        }
        let (handle, promise) = create_handle(state, Some(queue.clone()), None);
        match queue.reserve_slot(&state.interrupt_hook) {
            Ok(slot) => slot.push_job(Box::new(move || promise.set_result(job()))),
            Err(error) => promise.set_result(Err(self.fail_unnumbered_call(Operation::Barrier, error))),
        }
        handle
    }

    pub fn send_async<S: Storage>(
        self: &Arc<Self>,
        storage: S,
        peer: usize,
        tag: u64,
        defaults: &CallDefaults,
    ) -> Handle<S> {
        let request = self.validate_async_request(&Call::send(storage.buffer(), peer, tag), defaults);
        let handle = self.start_transfer(request, storage, |storage, _| storage, None, None);
        self.start_progress_thread();
        handle
    }

    /// Dropping the handle cancels the receive, unless `storage` is shared.
    pub fn receive_async<S: Storage>(
        self: &Arc<Self>,
        mut storage: S,
        peer: Option<usize>,
        tag: u64,
        defaults: &CallDefaults,
    ) -> Handle<(S, Receipt)> {
        let request = self.validate_async_request(&Call::receive(storage.buffer_mut(), peer, tag), defaults);
        let locator = Arc::<ReceiveLocator>::default();
        let cancel_hook = match &request {
            Ok(request) if !storage.is_shared() => Some(self.make_cancel_hook(*request, locator.clone())),
            _ => None,
        };
        let handle = self.start_transfer(
            request,
            storage,
            |storage, receipt| (storage, receipt),
            Some(locator),
            cancel_hook,
        );
        self.start_progress_thread();
        handle
    }

    /// Receives into `storage`, which may resize itself, on the calling thread.
    pub fn receive_into_storage<S: Storage>(
        &self,
        mut storage: S,
        peer: Option<usize>,
        tag: u64,
        defaults: &CallDefaults,
    ) -> Result<(S, Receipt)> {
        let request =
            self.validate_async_request(&Call::receive(storage.buffer_mut(), peer, tag), defaults)?;
        let handle =
            self.start_transfer(Ok(request), storage, |storage, receipt| (storage, receipt), None, None);
        self.point_to_point.wait_for_request(&self.context, request, |_| handle.is_done());
        handle.wait()
    }

    /// Makes sure that a thread drives the pending background requests.
    pub(super) fn start_progress_thread(self: &Arc<Self>) {
        if self.context.check_process().is_err() || !self.point_to_point.claim_driver() {
            return;
        }
        let group = self.clone();
        match self.progress_queue.reserve_slot(&self.context.state.interrupt_hook) {
            Ok(slot) => slot
                .push_job(Box::new(move || group.point_to_point.drive_background_requests(&group.context))),
            Err(error) => self.point_to_point.release_driver(&self.context, error),
        }
    }

    /// Waits until no background request is pending.
    pub(super) fn wait_for_transfers(&self) -> Result<()> {
        loop {
            self.progress_queue.drain_jobs(&self.context.state.interrupt_hook)?;
            // Another thread may have claimed the driver and not queued it yet.
            if self.progress_queue.is_called_from_job() || !self.point_to_point.has_driver() {
                return Ok(());
            }
            std::thread::yield_now();
        }
    }

    fn validate_async_request(&self, call: &Call<'_>, defaults: &CallDefaults) -> Result<Request> {
        self.context.check_process()?;
        if self.point_to_point.get_active_count() >= MAX_PENDING_TRANSFERS {
            let reason = format!(
                "the group already has {MAX_PENDING_TRANSFERS} pending sends and receives, the limit"
            );
            return Err(self.reject_call(call.operation, reason));
        }
        self.validate_request(call, defaults)
    }

    fn start_transfer<S: Storage, T: Send + 'static>(
        &self,
        request: Result<Request>,
        storage: S,
        make_value: fn(S, Receipt) -> T,
        locator: Option<Arc<ReceiveLocator>>,
        cancel_hook: Option<CancelHook<T>>,
    ) -> Handle<T> {
        if self.context.check_process().is_err() {
            return make_failed_handle(Error::FORKED);
        }
        let (handle, promise) = create_handle(&self.context.state, None, cancel_hook);
        match request {
            Ok(request) => {
                let owner = Owner::Async(Box::new(AsyncRequest { storage, promise, locator, make_value }));
                self.point_to_point.start_async_transfer(&self.context, request, owner);
            }
            Err(error) => promise.set_result(Err(error)),
        }
        handle
    }

    fn make_cancel_hook<S: Storage>(
        self: &Arc<Self>,
        request: Request,
        locator: Arc<ReceiveLocator>,
    ) -> CancelHook<(S, Receipt)> {
        let group = Arc::downgrade(self);
        Box::new(move |take_value| {
            let Some(group) = group.upgrade() else { return };
            let take_payload = || {
                let (storage, receipt) = take_value()?;
                let buffer = storage.buffer();
                Some(buffer.slice_range(0..receipt.count * buffer.dtype().size()).to_bytes())
            };
            group.point_to_point.cancel_receive(&group.context, &request, &locator, take_payload);
        })
    }
}
