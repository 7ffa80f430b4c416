//! One send or receive, and the owner of its buffer.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ringleader_core::buffer::{Buffer, BufferMut, ElementType, Storage};
use ringleader_core::call::Call;
use ringleader_core::error::{Error, Result};
use ringleader_core::group_state::GroupState;
use ringleader_core::handle::{PendingWake, Promise};
use ringleader_core::lifecycle::ActiveCall;
use ringleader_shared::call::{DType, Operation, Signature};

/// The source and the length of a received message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Receipt {
    /// The sender's rank in the group.
    pub from: usize,
    /// The number of elements.
    pub count: usize,
}

/// The arguments of a send or a receive, without its buffer.
#[derive(Clone, Copy)]
pub struct Request {
    pub operation: Operation,
    /// `None` only for a receive from any rank.
    pub peer: Option<usize>,
    pub tag: u64,
    pub timeout: Duration,
    /// Whether a message that is shorter than the receive's buffer is a mismatch.
    pub is_exact: bool,
}

impl Request {
    #[inline]
    pub fn from_call(call: &Call<'_>, default_timeout: Duration) -> Self {
        let timeout = call.timeout.unwrap_or(default_timeout);
        Self { operation: call.operation, peer: call.peer, tag: call.tag, timeout, is_exact: false }
    }

    #[inline]
    pub fn make_signature(&self) -> Signature {
        Signature { root: self.peer.map(|peer| peer as u32), ..Signature::bare(0, self.operation) }
    }
}

/// The description of an incoming message.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub peer: usize,
    pub tag: u64,
    /// The message's position among all messages from `peer`, from 1.
    pub sequence: u64,
    pub element_type: ElementType,
    pub len: usize,
}

/// What the cancellation of an asynchronous receive needs to find it. The receive and its handle share it.
#[derive(Default)]
pub struct ReceiveLocator {
    pub request_id: OnceLock<u64>,
    /// Set when a message matches the receive.
    pub envelope: OnceLock<Envelope>,
}

/// A send or a receive that has not completed.
pub struct TransferState {
    pub request: Request,
    pub id: u64,
    pub call: ActiveCall<Arc<GroupState>>,
    pub owner: Owner,
    /// The [`get_thread_key`] of the thread that started it.
    pub thread_key: usize,
}

/// A transfer moves between several tables, which is cheaper for a pointer. `RequestTable` reuses the boxes.
pub type Transfer = Box<TransferState>;

/// Returns a number that no other running thread has.
#[inline]
pub fn get_thread_key() -> usize {
    thread_local!(static KEY: u8 = const { 0 });
    KEY.with(|key| std::ptr::from_ref(key).addr())
}

pub enum Owner {
    /// A blocking call, which collects its result from the request table.
    Blocking(BorrowedBuffer),
    Async(Box<dyn AsyncCompletion>),
}

impl TransferState {
    #[inline]
    pub fn get_storage(&mut self) -> &mut dyn Storage {
        match &mut self.owner {
            Owner::Blocking(buffer) => buffer,
            Owner::Async(completion) => completion.get_storage(),
        }
    }

    /// Records that the message with `envelope` has matched this receive.
    #[inline]
    pub fn record_match(&self, envelope: Envelope) {
        if let Owner::Async(completion) = &self.owner
            && let Some(locator) = completion.get_locator()
        {
            _ = locator.envelope.set(envelope);
        }
    }
}

/// An [`AsyncRequest`] with its types erased.
pub trait AsyncCompletion: Send {
    fn get_storage(&mut self) -> &mut dyn Storage;
    fn get_locator(&self) -> Option<&ReceiveLocator>;
    fn set_result(self: Box<Self>, result: Result<Receipt>) -> PendingWake;
    fn cancel_request(self: Box<Self>, reason: Error) -> PendingWake;
}

pub struct AsyncRequest<S, T> {
    pub storage: S,
    pub promise: Promise<T>,
    /// `None` unless the request is a receive that can be cancelled.
    pub locator: Option<Arc<ReceiveLocator>>,
    /// Makes the handle's value.
    pub make_value: fn(S, Receipt) -> T,
}

impl<S: Storage, T: Send> AsyncCompletion for AsyncRequest<S, T> {
    fn get_storage(&mut self) -> &mut dyn Storage {
        &mut self.storage
    }

    fn get_locator(&self) -> Option<&ReceiveLocator> {
        self.locator.as_deref()
    }

    fn set_result(self: Box<Self>, result: Result<Receipt>) -> PendingWake {
        let Self { mut storage, promise, make_value, .. } = *self;
        promise.publish_result(result.map(|receipt| {
            storage.finish_transfer();
            make_value(storage, receipt)
        }))
    }

    fn cancel_request(self: Box<Self>, reason: Error) -> PendingWake {
        self.promise.cancel_promise(reason)
    }
}

/// The buffer of a blocking send or receive, with its lifetime erased.
pub struct BorrowedBuffer {
    start: *mut u8,
    count: usize,
    element_type: ElementType,
}

// SAFETY: it represents a `&[T]` or a `&mut [T]` of elements, and both are `Send`.
unsafe impl Send for BorrowedBuffer {}

impl BorrowedBuffer {
    pub const EMPTY: Self = Self {
        start: std::ptr::dangling_mut(),
        count: 0,
        element_type: ElementType { dtype: DType::U8, is_complex: false },
    };

    /// # Safety
    /// The transfer that owns the result must complete before the borrow of `call`'s buffer ends.
    #[inline]
    pub unsafe fn from_call(call: &Call<'_>) -> Self {
        let buffer = if call.operation == Operation::Send { call.input } else { call.output.as_buffer() };
        let start = buffer.as_host_view().as_ptr().cast_mut();
        Self { start, count: buffer.count(), element_type: buffer.get_element_type() }
    }
}

impl Storage for BorrowedBuffer {
    #[inline]
    fn buffer(&self) -> Buffer<'_> {
        let ElementType { dtype, is_complex } = self.element_type;
        // SAFETY: the contract of `from_call` keeps the buffer borrowed.
        unsafe { Buffer::from_raw(self.start, self.count, dtype) }.with_complex(is_complex)
    }

    #[inline]
    fn buffer_mut(&mut self) -> BufferMut<'_> {
        let ElementType { dtype, is_complex } = self.element_type;
        // SAFETY: the contract of `from_call` keeps the buffer borrowed. Only a receive calls this method, and
        // its buffer is borrowed mutably.
        unsafe { BufferMut::from_raw(self.start, self.count, dtype) }.with_complex(is_complex)
    }
}
