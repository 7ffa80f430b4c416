//! A group's pending sends and receives, and the messages that no receive has matched.
//!
//! Both sides of matching are ordered maps, so the cost of a match grows only with the logarithm of their size.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ringleader_core::call::ENVELOPE_TAG;
use ringleader_core::error::{Error, Result};
use ringleader_core::group_state::GroupState;
use ringleader_core::handle::PendingWake;
use ringleader_core::lifecycle::ActiveCall;
use ringleader_shared::call::Operation;
use ringleader_sys::clock::Ticks;

use super::transfer::{
    AsyncCompletion, BorrowedBuffer, Envelope, Owner, Receipt, Request, Transfer, TransferState,
    get_thread_key,
};

/// The most completed transfers whose memory is kept, so that blocking calls allocate nothing.
const MAX_POOLED_TRANSFERS: usize = 64;

/// The peer under which a receive from any rank is filed.
const ANY_PEER: usize = usize::MAX;

/// A tag, a peer, and the request id of a receive or the sequence number of a message.
type MatchKey = (u64, usize, u64);

pub struct Message {
    pub envelope: Envelope,
    pub payload: Payload,
    /// Whether the message is eager and its flow-control credits have not been returned to the sender.
    pub holds_credits: bool,
}

pub enum Payload {
    /// It follows the header that has just been read.
    Next,
    /// The channel is reading it into a staging buffer.
    Arriving,
    Buffered(Vec<u8>),
    /// The sender keeps it until it gets `CLEAR_TO_SEND`.
    Rendezvous,
}

pub struct RequestTable {
    group_state: Arc<GroupState>,
    posted_receives: BTreeMap<MatchKey, Transfer>,
    /// The posted receive while there is only one, as in most blocking calls. `posted_receives` is then empty.
    only_receive: Option<Transfer>,
    /// Each peer's eager messages are bounded by its credits, and its others by its own pending requests.
    pub unexpected_messages: BTreeMap<MatchKey, Message>,
    /// The requests that the progress thread drives, by id.
    pub background_requests: BTreeMap<u64, Request>,
    /// The results of blocking calls that have not returned, by ascending request id.
    blocking_results: Vec<(u64, Option<Result<Receipt>>)>,
    transfer_pool: Vec<Transfer>,
    pub next_request_id: u64,
    pub active_count: usize,
    /// The tasks to wake once the table is unlocked.
    pub pending_wakes: Vec<PendingWake>,
}

impl Envelope {
    pub fn as_key(&self) -> MatchKey {
        (self.tag, self.peer, self.sequence)
    }
}

impl RequestTable {
    pub fn new(group_state: Arc<GroupState>) -> Self {
        Self {
            group_state,
            posted_receives: BTreeMap::new(),
            only_receive: None,
            unexpected_messages: BTreeMap::new(),
            background_requests: BTreeMap::new(),
            blocking_results: Vec::new(),
            transfer_pool: Vec::new(),
            next_request_id: 0,
            active_count: 0,
            pending_wakes: Vec::new(),
        }
    }

    #[inline]
    pub fn create_transfer(&mut self, request: Request, owner: Owner, start_time: Ticks) -> Transfer {
        let id = self.next_request_id;
        (self.next_request_id, self.active_count) = (id + 1, self.active_count + 1);
        match &owner {
            Owner::Blocking(_) => self.blocking_results.push((id, None)),
            Owner::Async(completion) => {
                completion.get_locator().into_iter().for_each(|locator| _ = locator.request_id.set(id));
                self.background_requests.insert(id, request);
            }
        }
        let (signature, thread_key) = (request.make_signature(), get_thread_key());
        let Some(mut transfer) = self.transfer_pool.pop() else {
            let call = ActiveCall::new(self.group_state.clone(), signature, 0);
            return Box::new(TransferState { request, id, call, owner, thread_key });
        };
        transfer.call.restart_call(signature, start_time);
        (transfer.request, transfer.id, transfer.owner, transfer.thread_key) =
            (request, id, owner, thread_key);
        transfer
    }

    #[inline]
    pub fn post_receive(&mut self, receive: Transfer) {
        if self.posted_receives.is_empty() && self.only_receive.is_none() {
            self.only_receive = Some(receive);
        } else {
            self.index_only_receive();
            self.posted_receives.insert(make_receive_key(&receive.request, receive.id), receive);
        }
    }

    fn index_only_receive(&mut self) {
        if let Some(receive) = self.only_receive.take() {
            self.posted_receives.insert(make_receive_key(&receive.request, receive.id), receive);
        }
    }

    /// Removes the oldest posted receive that matches `envelope`.
    #[inline]
    pub fn take_matching_receive(&mut self, envelope: &Envelope) -> Option<Transfer> {
        let (tag, peer) = (envelope.tag, envelope.peer);
        if self.posted_receives.is_empty() {
            let is_match =
                |request: &Request| request.tag == tag && request.peer.is_none_or(|source| source == peer);
            return self.only_receive.take_if(|receive| is_match(&receive.request));
        }
        let find_oldest = |peer| self.posted_receives.range((tag, peer, 0)..=(tag, peer, u64::MAX)).next();
        let (&key, _) = [peer, ANY_PEER].into_iter().filter_map(find_oldest).min_by_key(|(key, _)| key.2)?;
        self.posted_receives.remove(&key)
    }

    pub fn take_posted_receive(&mut self, request: &Request, id: u64) -> Option<Transfer> {
        self.index_only_receive();
        self.posted_receives.remove(&make_receive_key(request, id))
    }

    pub fn take_posted_receives(&mut self) -> Vec<Transfer> {
        self.index_only_receive();
        std::mem::take(&mut self.posted_receives).into_values().collect()
    }

    /// Removes the oldest unexpected message that `request` matches, from the lowest peer that has one.
    #[inline]
    pub fn take_matching_message(&mut self, request: &Request) -> Option<Message> {
        if self.unexpected_messages.is_empty() {
            return None;
        }
        let (first_peer, last_peer) = request.peer.map_or((0, ANY_PEER), |peer| (peer, peer));
        let keys = (request.tag, first_peer, 0)..=(request.tag, last_peer, u64::MAX);
        self.unexpected_messages.extract_if(keys, |_, _| true).next().map(|(_, message)| message)
    }

    #[inline]
    fn find_index(&self, id: u64) -> usize {
        self.blocking_results.partition_point(|&(other_id, _)| other_id < id)
    }

    /// Whether the blocking request `id` has completed.
    #[inline]
    pub fn is_complete(&self, id: u64) -> bool {
        !matches!(self.blocking_results.get(self.find_index(id)), Some(&(found_id, None)) if found_id == id)
    }

    /// Removes the blocking requests `ids`, which must have completed, and returns their results.
    #[inline]
    pub fn take_results(&mut self, ids: Range<u64>) -> impl Iterator<Item = Result<Receipt>> {
        let indices = self.find_index(ids.start)..self.find_index(ids.end);
        self.blocking_results.drain(indices).map(|(_, result)| result.expect("the request has completed"))
    }

    #[inline]
    pub fn complete_transfer(&mut self, mut transfer: Transfer, result: Result<Receipt>) {
        let (request, storage) = (transfer.request, transfer.get_storage());
        if request.operation == Operation::Receive {
            storage.buffer_mut().normalize_bools();
        }
        let buffer = storage.buffer();
        let (dtype, count) =
            (buffer.dtype(), result.as_ref().map_or(buffer.count(), |receipt| receipt.count));
        let call = &mut transfer.call;
        (call.signature.dtype, call.signature.count, call.byte_count) =
            (dtype, count as u64, count * dtype.size());
        // An envelope is part of a call on NCCL, which the metrics count once.
        let result = if request.tag == ENVELOPE_TAG && result.is_ok() {
            call.cancel_call();
            result
        } else {
            call.complete_call(result)
        };
        self.retire_transfer(transfer, result, |completion, result| completion.set_result(result));
    }

    /// Ends a receive that has consumed no message.
    pub fn cancel_transfer(&mut self, mut transfer: Transfer, reason: Error) {
        transfer.call.cancel_call();
        self.retire_transfer(transfer, Err(reason.clone()), |completion, _| {
            completion.cancel_request(reason)
        });
    }

    /// Gives `result` to the owner of `transfer`, through `deliver` if that is a handle, and frees the transfer.
    #[inline]
    fn retire_transfer(
        &mut self,
        mut transfer: Transfer,
        result: Result<Receipt>,
        deliver: impl FnOnce(Box<dyn AsyncCompletion>, Result<Receipt>) -> PendingWake,
    ) {
        self.active_count -= 1;
        match std::mem::replace(&mut transfer.owner, Owner::Blocking(BorrowedBuffer::EMPTY)) {
            Owner::Async(completion) => self.pending_wakes.push(deliver(completion, result)),
            Owner::Blocking(_) => {
                let index = self.find_index(transfer.id);
                self.blocking_results[index].1 = Some(result);
            }
        }
        // A wake-up costs a memory fence, and is needless if no other thread can be waiting for the transfer.
        if !self.background_requests.is_empty() || transfer.thread_key != get_thread_key() {
            self.remove_background_request(transfer.id);
        }
        if self.transfer_pool.len() < MAX_POOLED_TRANSFERS {
            self.transfer_pool.push(transfer);
        }
    }

    /// Also wakes the threads that sleep while they wait for request `id`.
    #[inline]
    pub fn remove_background_request(&mut self, id: u64) {
        self.background_requests.remove(&id);
        self.group_state.wake_waiters();
    }
}

#[inline]
fn make_receive_key(request: &Request, id: u64) -> MatchKey {
    (request.tag, request.peer.unwrap_or(ANY_PEER), id)
}
