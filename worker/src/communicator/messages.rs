//! Point-to-point sends and receives, and batches of calls.
//!
//! Messages with the same source and tag are received in send order. A send of up to 64 KiB does not
//! wait for a matching receive, provided that less than 192 KiB is buffered at that peer.

use ringleader_core::buffer::{Buffer, BufferMut};
use ringleader_core::call::Call;
use ringleader_core::element::Element;
use ringleader_core::error::Result;
use ringleader_engine::point_to_point::Receipt;

use super::Communicator;

impl Communicator {
    /// Sends `data` to rank `destination`, where it matches a receive with the same `tag`.
    pub fn send<'a>(&self, data: impl Into<Buffer<'a>>, destination: usize, tag: u64) -> Result<()> {
        self.run(Call::send(data, destination, tag))
    }

    /// Receives the oldest message with `tag` from rank `source`, or from any rank if `source` is `None`.
    /// The message may be shorter than `buffer`.
    pub fn receive<'a>(
        &self,
        buffer: impl Into<BufferMut<'a>>,
        source: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<Receipt> {
        Ok(self
            .group
            .run_call(&mut Call::receive(buffer, source, tag), &self.defaults)?
            .expect("the call is a receive"))
    }

    /// Receives the oldest message with `tag` from `source` into a new `Vec` of the message's length.
    pub fn receive_vec<T: Element>(
        &self,
        source: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<(Vec<T>, Receipt)> {
        self.group.receive_into_storage(Vec::new(), source.into(), tag, &self.defaults)
    }

    /// Sends `data` to `destination` while receiving `buffer` from `source`, so that a ring cannot deadlock.
    pub fn send_receive<'a>(
        &self,
        data: impl Into<Buffer<'a>>,
        destination: usize,
        buffer: impl Into<BufferMut<'a>>,
        source: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<Receipt> {
        let mut calls = [Call::send(data, destination, tag), Call::receive(buffer, source, tag)];
        Ok(self.run_batch(&mut calls)?.expect("the batch has a receive"))
    }

    /// Runs `calls` as one batch. All sends and receives start first, so their order cannot deadlock, and
    /// collectives run in order. If any call has invalid arguments, none is executed.
    pub fn batch<'a>(&self, calls: impl IntoIterator<Item = Call<'a>>) -> Result<()> {
        self.run_batch(&mut calls.into_iter().collect::<smallvec::SmallVec<_, 2>>()).map(drop)
    }

    /// Validates and runs `calls`, and returns the receipt of the last receive.
    #[inline]
    pub(super) fn run_batch(&self, calls: &mut [Call<'_>]) -> Result<Option<Receipt>> {
        self.group.run_calls(calls, &self.defaults)
    }
}
