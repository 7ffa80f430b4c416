//! Point-to-point messages to and from one peer, over one link.
//!
//! A small message is sent eagerly and buffered by the receiver, which limits each peer with credits. Any other
//! uses a rendezvous: `READY_TO_SEND`, `CLEAR_TO_SEND` once a receive has matched it, and then `DATA`. So the
//! link is never blocked by an unmatched message, and tags can be received in any order.

use std::collections::{BTreeMap, VecDeque};

use ringleader_core::buffer::{ElementType, allocate_zeroed};
use ringleader_core::error::{Error, Result};
use ringleader_core::memory::{Source, Target};
use ringleader_transport::link::MAX_COPIED_BYTES;

use super::request_table::{Message, Payload, RequestTable};
use super::transfer::{Envelope, Receipt, Request, Transfer};
use crate::context::GroupContext;
use crate::peer_link::{OutgoingMessage, PeerLink};

/// The largest message that does not wait for its receive.
const MAX_EAGER_BYTES: usize = MAX_COPIED_BYTES;

/// The eager bytes, headers included, that one peer may have sent and that have not been received. Every link
/// buffers this much, so eager sends complete even while the receiver makes no call.
const MAX_CREDIT_BYTES: usize = 192 << 10;

/// `[kind | element type << 8, tag, sequence number, length in bytes]`. Both ends count the messages, so only
/// `CLEAR_TO_SEND` and `DATA` carry a sequence number.
type Header = [u64; 4];
const EAGER: u64 = 1;
const READY_TO_SEND: u64 = 2;
const CLEAR_TO_SEND: u64 = 3;
const DATA: u64 = 4;
const CREDIT_GRANT: u64 = 5;

/// A message whose payload is being read or has been requested. It has a receive, a staging buffer, or both.
struct IncomingMessage {
    envelope: Envelope,
    receive: Option<Transfer>,
    /// Takes the payload in place of the receive's buffer if the message was ever without a receive.
    staging: Option<Vec<u8>>,
    /// The id of a cancelled receive, under which the progress thread continues to read the payload.
    background_id: Option<u64>,
}

pub struct PeerChannel {
    peer: usize,
    link: PeerLink,
    send_queue: VecDeque<(OutgoingMessage<4>, Option<Transfer>)>,
    /// Sends that wait for `CLEAR_TO_SEND`, by sequence number.
    rendezvous_sends: BTreeMap<u64, Transfer>,
    sent_count: u64,
    /// The eager bytes that this rank may still send.
    credits: usize,
    /// The peer's eager bytes that have been received since the last `CREDIT_GRANT`.
    credits_to_return: usize,
    received_count: u64,
    /// Messages that wait for `DATA`, by sequence number.
    rendezvous_receives: BTreeMap<u64, IncomingMessage>,
    header: Header,
    current_message: Option<IncomingMessage>,
    /// The bytes that have been read of `current_message`, or of `header` if there is none.
    received_bytes: usize,
}

impl PeerChannel {
    pub fn new(peer: usize, link: PeerLink) -> Self {
        Self {
            peer,
            link,
            send_queue: VecDeque::new(),
            rendezvous_sends: BTreeMap::new(),
            sent_count: 0,
            credits: MAX_CREDIT_BYTES,
            credits_to_return: 0,
            received_count: 0,
            rendezvous_receives: BTreeMap::new(),
            header: Header::default(),
            current_message: None,
            received_bytes: 0,
        }
    }

    /// Whether a send of `len` bytes would be eager if there were more credits.
    pub fn is_out_of_credits(&self, len: usize) -> bool {
        len <= MAX_EAGER_BYTES && len + size_of::<Header>() > self.credits
    }

    #[inline]
    pub fn enqueue_send(&mut self, mut transfer: Transfer) {
        let (tag, buffer) = (transfer.request.tag, transfer.get_storage().buffer());
        let (len, type_bits) = (buffer.len(), u64::from(buffer.get_element_type().to_bits()) << 8);
        self.sent_count += 1;
        if len <= MAX_EAGER_BYTES && !self.is_out_of_credits(len) {
            self.credits -= len + size_of::<Header>();
            self.send_queue
                .push_back((OutgoingMessage::new([EAGER | type_bits, tag, 0, len as u64]), Some(transfer)));
        } else {
            self.rendezvous_sends.insert(self.sent_count, transfer);
            self.enqueue_header([READY_TO_SEND | type_bits, tag, 0, len as u64]);
        }
    }

    fn enqueue_header(&mut self, header: Header) {
        self.send_queue.push_back((OutgoingMessage::new(header), None));
    }

    /// Gives `message` to the oldest receive that matches it, or keeps it as unexpected.
    #[inline]
    pub fn match_message(
        &mut self,
        mut message: Message,
        requests: &mut RequestTable,
        context: &GroupContext,
    ) -> Result<()> {
        let envelope = message.envelope;
        if let Some(receive) = requests.take_matching_receive(&envelope) {
            return self.deliver_message(message, receive, requests, context);
        }
        if let Payload::Next = message.payload {
            let staging = Some(allocate_zeroed(envelope.len)?);
            self.current_message =
                Some(IncomingMessage { envelope, receive: None, staging, background_id: None });
            message.payload = Payload::Arriving;
        }
        requests.unexpected_messages.insert(envelope.as_key(), message);
        Ok(())
    }

    /// Gives `message` to `receive`, which has matched it.
    #[inline]
    pub fn deliver_message(
        &mut self,
        message: Message,
        mut receive: Transfer,
        requests: &mut RequestTable,
        context: &GroupContext,
    ) -> Result<()> {
        let envelope @ Envelope { element_type, len, sequence, .. } = message.envelope;
        receive.record_match(envelope);
        let (is_exact, storage) = (receive.request.is_exact, receive.get_storage());
        let expected_type = storage.buffer().get_element_type();
        if expected_type == element_type {
            storage.fit(len / element_type.dtype.size());
        }
        let capacity = storage.buffer().len();
        if expected_type != element_type || capacity < len || (is_exact && capacity != len) {
            let (sent, expected) = ((len as u64, element_type), (capacity as u64, expected_type));
            let error = Error::from(context.make_count_mismatch(self.peer, sent, expected));
            requests.complete_transfer(receive, Err(error.clone()));
            return Err(error);
        }
        let make_incoming = |receive| IncomingMessage {
            envelope,
            receive: Some(receive),
            staging: None,
            background_id: None,
        };
        match message.payload {
            Payload::Next => self.current_message = Some(make_incoming(receive)),
            Payload::Arriving => {
                self.find_incoming(sequence).expect("an arriving message is incoming").receive = Some(receive)
            }
            Payload::Buffered(bytes) => finish_message(
                &mut IncomingMessage { staging: Some(bytes), ..make_incoming(receive) },
                requests,
            ),
            Payload::Rendezvous => {
                self.rendezvous_receives.insert(sequence, make_incoming(receive));
                self.enqueue_header([CLEAR_TO_SEND, 0, sequence, 0]);
            }
        }
        if message.holds_credits {
            self.credits_to_return += len + size_of::<Header>();
            if self.credits_to_return >= MAX_CREDIT_BYTES / 8 {
                let credits = std::mem::take(&mut self.credits_to_return);
                self.enqueue_header([CREDIT_GRANT, 0, 0, credits as u64]);
            }
        }
        Ok(())
    }

    /// Cancels the receive into which message `sequence` is arriving, and redirects the payload, with the part
    /// that has arrived, to a staging buffer. Returns false if that message is not arriving.
    pub fn detach_receive(&mut self, sequence: u64, requests: &mut RequestTable) -> Result<bool> {
        let is_current =
            self.current_message.as_ref().is_some_and(|message| message.envelope.sequence == sequence);
        let arrived_range = 0..if is_current { self.received_bytes } else { 0 };
        let Some(message) = self.find_incoming(sequence) else { return Ok(false) };
        if let (Some(receive), None) = (&mut message.receive, &message.staging) {
            let staging = message.staging.insert(allocate_zeroed(message.envelope.len)?);
            Target::from(&mut staging[..])
                .copy_from(receive.get_storage().buffer().as_host_view().slice_range(arrived_range));
        }
        let Some(receive) = message.receive.take() else { return Ok(false) };
        let (id, request) = (*message.background_id.get_or_insert(receive.id), receive.request);
        requests.cancel_transfer(receive, Error::Closed("the receive's handle was dropped"));
        requests.background_requests.insert(id, Request { peer: Some(self.peer), ..request });
        Ok(true)
    }

    fn find_incoming(&mut self, sequence: u64) -> Option<&mut IncomingMessage> {
        let current = self.current_message.as_mut().filter(|message| message.envelope.sequence == sequence);
        current.or_else(|| self.rendezvous_receives.get_mut(&sequence))
    }

    /// Writes queued messages until the link is full. Returns whether it made progress.
    pub fn write_messages(&mut self, requests: &mut RequestTable) -> bool {
        let mut has_progressed = false;
        while let Some((message, transfer)) = self.send_queue.front_mut() {
            let buffer = transfer.as_mut().map(|transfer| transfer.get_storage().buffer());
            let (body, count) =
                buffer.map_or((Source::EMPTY, 0), |buffer| (buffer.as_host_view(), buffer.count()));
            has_progressed |= !message.is_written(body) && self.link.write_message(message, body);
            if !message.is_written(body) || !self.link.is_complete(message) {
                break;
            }
            if let Some((_, Some(transfer))) = self.send_queue.pop_front() {
                has_progressed = true;
                requests.complete_transfer(transfer, Ok(Receipt { from: self.peer, count }));
            }
        }
        has_progressed
    }

    /// Reads at most to the end of one message. Returns whether any bytes had arrived.
    pub fn read_message(&mut self, requests: &mut RequestTable, context: &GroupContext) -> Result<bool> {
        let mut has_progressed = false;
        if self.current_message.is_none() {
            let header = Target::from(bytemuck::bytes_of_mut(&mut self.header));
            // Between messages, a peer's leave fails only the requests that name that peer, which the caller checks.
            let read_bytes = self.link.read_bytes(header.skip_bytes(self.received_bytes)).unwrap_or(0);
            (self.received_bytes, has_progressed) = (self.received_bytes + read_bytes, read_bytes > 0);
            if self.received_bytes == size_of::<Header>() {
                self.received_bytes = 0;
                self.handle_header(requests, context)?;
            }
        }
        let Some(message) = &mut self.current_message else { return Ok(has_progressed) };
        let len = message.envelope.len;
        let body = match (&mut message.staging, &mut message.receive) {
            (Some(bytes), _) => bytes.as_mut_slice().into(),
            (None, Some(receive)) => {
                let buffer = receive.get_storage().buffer_mut().as_host_view().clamp_range(&(0..len));
                buffer.as_output(context.topology.host_ranks.len())
            }
            (None, None) => unreachable!("a message without a receive has a staging buffer"),
        };
        let remaining = body.clamp_range(&(self.received_bytes..len));
        let read_bytes = if remaining.is_empty() { 0 } else { self.link.read_bytes(remaining)? };
        self.received_bytes += read_bytes;
        if self.received_bytes < len {
            return Ok(has_progressed || read_bytes > 0);
        }
        self.received_bytes = 0;
        finish_message(message, requests);
        self.current_message = None;
        Ok(true)
    }

    fn handle_header(&mut self, requests: &mut RequestTable, context: &GroupContext) -> Result<()> {
        let ([kind, tag, sequence, len], peer) = (self.header, self.peer);
        let (make_error, len) = (|| Error::from(context.make_protocol_error(peer)), len as usize);
        let payload = match kind & 0xff {
            EAGER if len <= MAX_EAGER_BYTES => Payload::Next,
            READY_TO_SEND => Payload::Rendezvous,
            CLEAR_TO_SEND => {
                let transfer = self.rendezvous_sends.remove(&sequence).ok_or_else(make_error)?;
                self.send_queue.push_back((OutgoingMessage::new([DATA, 0, sequence, 0]), Some(transfer)));
                return Ok(());
            }
            DATA => {
                self.current_message =
                    Some(self.rendezvous_receives.remove(&sequence).ok_or_else(make_error)?);
                return Ok(());
            }
            CREDIT_GRANT => {
                self.credits = self.credits.saturating_add(len).min(MAX_CREDIT_BYTES);
                return Ok(());
            }
            _ => return Err(make_error()),
        };
        let element_type = ElementType::from_bits((kind >> 8) as u8)
            .filter(|element_type| len % element_type.dtype.size() == 0)
            .ok_or_else(make_error)?;
        self.received_count += 1;
        let envelope = Envelope { peer, tag, sequence: self.received_count, element_type, len };
        self.match_message(
            Message { envelope, payload, holds_credits: kind & 0xff == EAGER },
            requests,
            context,
        )
    }

    /// Returns all transfers that have not completed.
    pub fn into_transfers(self) -> impl Iterator<Item = Transfer> {
        let sends = self.send_queue.into_iter().filter_map(|(_, transfer)| transfer);
        let messages = self.rendezvous_receives.into_values().chain(self.current_message);
        sends.chain(self.rendezvous_sends.into_values()).chain(messages.filter_map(|message| message.receive))
    }
}

/// Completes the receive of a message whose payload has been read, or buffers the payload if it has none.
#[inline]
fn finish_message(message: &mut IncomingMessage, requests: &mut RequestTable) {
    let IncomingMessage { envelope, receive, staging, background_id } = message;
    if let Some(mut receive) = receive.take() {
        if let Some(bytes) = staging {
            receive.get_storage().buffer_mut().as_host_view().copy_from(bytes[..].into());
        }
        let count = envelope.len / envelope.element_type.dtype.size();
        requests.complete_transfer(receive, Ok(Receipt { from: envelope.peer, count }));
    } else if let Some(unexpected) = requests.unexpected_messages.get_mut(&envelope.as_key()) {
        unexpected.payload = Payload::Buffered(staging.take().unwrap_or_default());
    }
    background_id.iter().for_each(|&id| requests.remove_background_request(id));
}
