//! A group's sends and receives on host buffers. Any thread that waits for one of them drives all of them.

mod peer_channel;
mod request_table;
mod transfer;

use std::mem::DropGuard;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use ringleader_core::error::{Error, Result};
use ringleader_shared::call::Operation;
use ringleader_shared::failure::Failure;
use ringleader_sys::clock::Ticks;
use ringleader_transport::link::TrafficClass;
use ringleader_transport::shm::Segment;

pub use peer_channel::PeerChannel;
pub use request_table::RequestTable;
use request_table::{Message, Payload};
use transfer::Transfer;
pub use transfer::{AsyncRequest, BorrowedBuffer, Owner, Receipt, ReceiveLocator, Request};

use crate::context::GroupContext;
use crate::wait::{Progress, Waiter};

pub struct PointToPointEngine(Mutex<EngineState>);

struct EngineState {
    segment: Arc<Segment>,
    /// Indexed by peer; a channel opens at its first use.
    channels: Vec<Option<Box<PeerChannel>>>,
    open_peers: Vec<usize>,
    requests: RequestTable,
    /// Whether [`PointToPointEngine::drive_background_requests`] is running or has been queued.
    has_driver: bool,
}

/// The locked state. It is `None` only while it is dropped.
struct StateGuard<'a>(Option<MutexGuard<'a, EngineState>>);

impl Deref for StateGuard<'_> {
    type Target = EngineState;

    #[inline]
    fn deref(&self) -> &EngineState {
        self.0.as_ref().expect("the guard is alive")
    }
}

impl DerefMut for StateGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut EngineState {
        self.0.as_mut().expect("the guard is alive")
    }
}

impl Drop for StateGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(mut state) = self.0.take() else { return };
        let wakes = &mut state.requests.pending_wakes;
        // A waker may drop the handle of a receive, which locks the state again.
        let _wakes = (!wakes.is_empty()).then(|| std::mem::take(wakes));
        // An ordinary unlock would let a polling loop starve a thread that starts a transfer.
        MutexGuard::unlock_fair(state);
    }
}

/// The transfers of one blocking call. None outlives this guard, even after an error or a panic.
pub struct BlockingRequests<'a> {
    engine: &'a PointToPointEngine,
    context: &'a GroupContext,
    request_ids: Range<u64>,
    /// The number of leading requests that completed as they started, as eager sends do.
    completed_count: usize,
}

impl BlockingRequests<'_> {
    /// Lets the progress thread drive the transfers, which were started for `requests`.
    pub fn add_to_background(&self, requests: &[Request]) {
        let table = &mut self.engine.lock_state().requests;
        for (id, &request) in self.request_ids.clone().zip(requests) {
            if !table.is_complete(id) {
                table.background_requests.insert(id, request);
            }
        }
    }

    /// Waits for the transfers, which were started for `requests`, and returns the last receive's receipt.
    #[inline]
    pub fn wait_all(mut self, requests: &[Request]) -> Result<Option<Receipt>> {
        for (id, &request) in self.request_ids.clone().zip(requests).skip(self.completed_count) {
            self.engine.wait_for_request(self.context, request, |table| table.is_complete(id));
        }
        let table = &mut self.engine.lock_state().requests;
        let mut results = table.take_results(std::mem::take(&mut self.request_ids)).zip(requests);
        results.try_fold(None, |last_receipt, (result, request)| {
            result.map(
                |receipt| if request.operation == Operation::Receive { Some(receipt) } else { last_receipt },
            )
        })
    }
}

impl Drop for BlockingRequests<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.request_ids.is_empty() {
            let mut state = self.engine.lock_state();
            if !self.request_ids.clone().all(|id| state.requests.is_complete(id)) {
                let error = self.context.state.get_termination_error().cloned().unwrap_or(Error::Interrupted);
                state.fail_transfers(self.context, error);
            }
            state.requests.take_results(self.request_ids.clone()).for_each(drop);
        }
    }
}

impl PointToPointEngine {
    #[inline]
    fn lock_state(&self) -> StateGuard<'_> {
        StateGuard(Some(self.0.lock()))
    }

    pub fn new(segment: Arc<Segment>, context: &GroupContext) -> Self {
        Self(Mutex::new(EngineState {
            segment,
            channels: (0..context.get_size()).map(|_| None).collect(),
            open_peers: Vec::new(),
            requests: RequestTable::new(context.state.clone()),
            has_driver: false,
        }))
    }

    pub fn get_active_count(&self) -> usize {
        self.lock_state().requests.active_count
    }

    pub fn has_background_sends(&self) -> bool {
        self.lock_state()
            .requests
            .background_requests
            .values()
            .any(|request| request.operation == Operation::Send)
    }

    /// Starts a validated transfer whose result goes to a promise. It advances only while a thread waits.
    pub fn start_async_transfer(&self, context: &GroupContext, request: Request, owner: Owner) {
        let mut state = self.lock_state();
        let transfer = state.requests.create_transfer(request, owner, Ticks::read_clock());
        state.start_transfer(context, transfer);
        drop(state);
        context.flush_network();
    }

    /// Starts the validated transfers of a blocking call, without allocating.
    #[inline]
    pub fn start_blocking_transfers<'a>(
        &'a self,
        context: &'a GroupContext,
        transfers: impl Iterator<Item = (Request, BorrowedBuffer)>,
    ) -> BlockingRequests<'a> {
        let mut guard = BlockingRequests { engine: self, context, request_ids: 0..0, completed_count: 0 };
        let (start_time, mut state) = (Ticks::read_clock(), self.lock_state());
        guard.request_ids = state.requests.next_request_id..state.requests.next_request_id;
        for (request, buffer) in transfers {
            let transfer = state.requests.create_transfer(request, Owner::Blocking(buffer), start_time);
            guard.request_ids.end += 1;
            state.start_transfer(context, transfer);
        }
        guard.completed_count =
            guard.request_ids.clone().take_while(|&id| state.requests.is_complete(id)).count();
        drop(state);
        context.flush_network();
        guard
    }

    /// Drives all transfers until `is_done` reports that the one for `request` has completed or failed.
    #[inline]
    pub fn wait_for_request(
        &self,
        context: &GroupContext,
        request: Request,
        is_done: impl Fn(&RequestTable) -> bool,
    ) {
        let result = Waiter::new(context, request.make_signature(), request.timeout)
            .wait_until(request.peer, || self.lock_state().poll_request(context, request, &is_done));
        match result {
            Ok(()) => context.flush_network(),
            Err(error) => self.fail_transfers(context, error),
        }
    }

    /// Returns true if the caller must arrange for [`Self::drive_background_requests`] to run.
    pub fn claim_driver(&self) -> bool {
        let mut state = self.lock_state();
        !state.requests.background_requests.is_empty() && !std::mem::replace(&mut state.has_driver, true)
    }

    /// Waits for each background request, oldest first, until there is none. So a request's timeout starts
    /// when it becomes the oldest.
    pub fn drive_background_requests(&self, context: &GroupContext) {
        let find_oldest = || {
            let mut state = self.lock_state();
            let oldest =
                state.requests.background_requests.first_key_value().map(|(&id, &request)| (id, request));
            state.has_driver = oldest.is_some();
            oldest
        };
        // The user's storage or waker may panic, and the other requests must not be left without a driver.
        let panic_guard = DropGuard::new((), |()| {
            self.release_driver(context, Error::Closed("an asynchronous call panicked"))
        });
        while let Some((id, request)) = find_oldest() {
            self.wait_for_request(context, request, |table| !table.background_requests.contains_key(&id));
        }
        DropGuard::dismiss(panic_guard);
    }

    /// Fails all transfers, because the driver that was claimed cannot run.
    pub fn release_driver(&self, context: &GroupContext, error: Error) {
        let mut state = self.lock_state();
        state.has_driver = false;
        state.fail_transfers(context, error);
    }

    pub fn has_driver(&self) -> bool {
        self.lock_state().has_driver
    }

    /// Fails the group and all its transfers.
    fn fail_transfers(&self, context: &GroupContext, error: Error) {
        self.lock_state().fail_transfers(context, error);
    }

    /// Cancels every receive for which no message has arrived.
    pub fn cancel_receives(&self, context: &GroupContext) {
        let mut state = self.lock_state();
        if let Err(error) = state.poll_until_idle(context) {
            state.fail_transfers(context, error);
        }
        for receive in state.requests.take_posted_receives() {
            state.requests.cancel_transfer(receive, Error::Closed("it was closed before a message arrived"));
        }
    }

    /// Cancels the asynchronous receive at `locator`. A message that it has matched becomes unexpected again,
    /// in its original order. `take_payload` returns the received bytes if the receive has completed.
    pub fn cancel_receive(
        &self,
        context: &GroupContext,
        request: &Request,
        locator: &ReceiveLocator,
        take_payload: impl FnOnce() -> Option<Vec<u8>>,
    ) {
        let mut state = self.lock_state();
        if let Err(error) = state.cancel_receive(context, request, locator, take_payload) {
            state.fail_transfers(context, error);
        }
        drop(state);
        context.flush_network();
    }
}

/// Returns `peer` if it has left. For a receive from any rank, returns the last peer once all have left.
fn find_departed_peer(context: &GroupContext, peer: Option<usize>) -> Option<usize> {
    let has_left = |&peer: &usize| context.state.has_left(context.global_ranks[peer]);
    let mut peers = (0..context.get_size()).filter(|&peer| peer != context.rank);
    match peer {
        _ if !context.state.has_departed_ranks() => None,
        Some(peer) => Some(peer).filter(has_left),
        None => peers.clone().all(|peer| has_left(&peer)).then(|| peers.next_back()).flatten(),
    }
}

fn make_peer_left_error(context: &GroupContext, peer: usize) -> Error {
    let termination_error = context.state.get_termination_error().cloned();
    termination_error.unwrap_or_else(|| Failure::Left(context.get_identity(peer)).into())
}

impl EngineState {
    fn get_or_open_channel(
        &mut self,
        context: &GroupContext,
        peer: usize,
    ) -> (&mut PeerChannel, &mut RequestTable) {
        let channel = self.channels[peer].get_or_insert_with(|| {
            self.open_peers.push(peer);
            Box::new(PeerChannel::new(
                peer,
                context.open_link(&self.segment, TrafficClass::PointToPoint, peer),
            ))
        });
        (channel, &mut self.requests)
    }

    #[inline]
    fn start_transfer(&mut self, context: &GroupContext, transfer: Transfer) {
        let Request { operation, peer, .. } = transfer.request;
        let result = match (context.state.get_termination_error(), operation, peer) {
            (Some(error), ..) => return self.requests.complete_transfer(transfer, Err(error.clone())),
            (None, Operation::Send, Some(peer)) => self.start_send(context, peer, transfer),
            (None, ..) => self.start_receive(context, transfer),
        };
        if let Err(error) = result {
            self.fail_transfers(context, error);
        }
    }

    fn start_send(&mut self, context: &GroupContext, peer: usize, mut transfer: Transfer) -> Result<()> {
        let len = transfer.get_storage().buffer().len();
        let result = match find_departed_peer(context, Some(peer)) {
            Some(peer) => Err(make_peer_left_error(context, peer)),
            // A credit grant may have arrived and not been read.
            None if self.get_or_open_channel(context, peer).0.is_out_of_credits(len) => {
                self.poll_until_idle(context)
            }
            None => Ok(()),
        };
        let (channel, requests) = self.get_or_open_channel(context, peer);
        channel.enqueue_send(transfer);
        result.map(|()| _ = channel.write_messages(requests))
    }

    fn start_receive(&mut self, context: &GroupContext, receive: Transfer) -> Result<()> {
        if let Some(message) = self.requests.take_matching_message(&receive.request) {
            let (channel, requests) = self.get_or_open_channel(context, message.envelope.peer);
            channel.deliver_message(message, receive, requests, context)?;
            channel.write_messages(requests);
            return Ok(());
        }
        for peer in receive.request.peer.map_or(0..context.get_size(), |peer| peer..peer + 1) {
            self.get_or_open_channel(context, peer);
        }
        self.requests.post_receive(receive);
        Ok(())
    }

    fn cancel_receive(
        &mut self,
        context: &GroupContext,
        request: &Request,
        locator: &ReceiveLocator,
        take_payload: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Result<()> {
        let Some(&envelope) = locator.envelope.get() else {
            let receive =
                locator.request_id.get().and_then(|&id| self.requests.take_posted_receive(request, id));
            if let Some(receive) = receive {
                self.requests.cancel_transfer(receive, Error::Closed("the receive's handle was dropped"));
            }
            return Ok(());
        };
        // A failure of the group has removed the channel, and no later receive can succeed.
        let Some(channel) = &mut self.channels[envelope.peer] else { return Ok(()) };
        let payload = match take_payload() {
            Some(bytes) => Payload::Buffered(bytes),
            None if channel.detach_receive(envelope.sequence, &mut self.requests)? => Payload::Arriving,
            None => return Ok(()),
        };
        channel.match_message(
            Message { envelope, payload, holds_credits: false },
            &mut self.requests,
            context,
        )
    }

    #[inline]
    fn poll_request(
        &mut self,
        context: &GroupContext,
        request: Request,
        is_done: impl Fn(&RequestTable) -> bool,
    ) -> Result<Progress> {
        if is_done(&self.requests) {
            return Ok(Progress::Done);
        }
        // A rank's leave message follows its data, so it is checked before the channels are read.
        let departed_peer = find_departed_peer(context, request.peer);
        let has_progressed = self.poll_channels(context)?;
        match (Progress::new(is_done(&self.requests), has_progressed), departed_peer) {
            (Progress::Stalled, Some(peer)) => Err(make_peer_left_error(context, peer)),
            (progress, _) => Ok(progress),
        }
    }

    /// Reads from and writes to every open channel once. Returns whether any made progress.
    fn poll_channels(&mut self, context: &GroupContext) -> Result<bool> {
        let mut has_progressed = false;
        for &peer in &self.open_peers {
            if let Some(channel) = &mut self.channels[peer] {
                has_progressed |= channel.read_message(&mut self.requests, context)?;
                has_progressed |= channel.write_messages(&mut self.requests);
            }
        }
        Ok(has_progressed)
    }

    fn poll_until_idle(&mut self, context: &GroupContext) -> Result<()> {
        while self.poll_channels(context)? {}
        Ok(())
    }

    fn fail_transfers(&mut self, context: &GroupContext, error: Error) {
        context.state.propagate_failure(&error);
        let mut transfers = self.requests.take_posted_receives();
        let channels = self.open_peers.drain(..).filter_map(|peer| self.channels[peer].take());
        transfers.extend(channels.flat_map(|channel| channel.into_transfers()));
        for transfer in transfers {
            self.requests.complete_transfer(transfer, Err(error.clone()));
        }
        self.requests.unexpected_messages.clear();
        self.requests.background_requests.clear();
    }
}
