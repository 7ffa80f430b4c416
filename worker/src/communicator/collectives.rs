//! The standard collectives. Each calls [`Communicator::run`] with the [`Call`] of the same name.

use ringleader_shared::call::Op;

use super::Communicator;
use ringleader_core::buffer::{Buffer, BufferMut};
use ringleader_core::call::Call;
use ringleader_core::error::Result;

impl Communicator {
    /// Reduces `buffer` across all ranks with `op`, in place on every rank.
    #[inline]
    pub fn all_reduce<'a>(&self, buffer: impl Into<BufferMut<'a>>, op: Op) -> Result<()> {
        self.run(Call::all_reduce(buffer, op))
    }

    /// Reduces `input` across all ranks with `op`, and writes the result to every rank's `output`.
    pub fn all_reduce_into<'a>(
        &self,
        input: impl Into<Buffer<'a>>,
        output: impl Into<BufferMut<'a>>,
        op: Op,
    ) -> Result<()> {
        self.run(Call::all_reduce_into(input, output, op))
    }

    /// Reduces `buffer` across all ranks with `op`, in place on `root`. Other ranks' buffers are unchanged.
    pub fn reduce<'a>(&self, buffer: impl Into<BufferMut<'a>>, op: Op, root: usize) -> Result<()> {
        self.run(Call::reduce(buffer, op, root))
    }

    /// Copies the `buffer` of `root` to every other rank's `buffer`.
    pub fn broadcast<'a>(&self, buffer: impl Into<BufferMut<'a>>, root: usize) -> Result<()> {
        self.run(Call::broadcast(buffer, root))
    }

    /// Concatenates all ranks' `input` in rank order into every rank's `output`.
    pub fn all_gather<'a>(
        &self,
        input: impl Into<Buffer<'a>>,
        output: impl Into<BufferMut<'a>>,
    ) -> Result<()> {
        self.run(Call::all_gather(input, output))
    }

    /// Concatenates all ranks' `input` in rank order into `output` on `root`. Elsewhere it may be empty.
    pub fn gather<'a>(
        &self,
        input: impl Into<Buffer<'a>>,
        output: impl Into<BufferMut<'a>>,
        root: usize,
    ) -> Result<()> {
        self.run(Call::gather(input, output, root))
    }

    /// Copies block `r` of the `input` of `root` to rank `r`'s `output`. Other ranks' `input` may be empty.
    pub fn scatter<'a>(
        &self,
        input: impl Into<Buffer<'a>>,
        output: impl Into<BufferMut<'a>>,
        root: usize,
    ) -> Result<()> {
        self.run(Call::scatter(input, output, root))
    }

    /// Reduces block `r` of all ranks' `input` with `op`, and writes the result to rank `r`'s `output`.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<Buffer<'a>>,
        output: impl Into<BufferMut<'a>>,
        op: Op,
    ) -> Result<()> {
        self.run(Call::reduce_scatter(input, output, op))
    }

    /// Copies block `r` of rank `s`'s `input` to block `s` of rank `r`'s `output`.
    pub fn all_to_all<'a>(
        &self,
        input: impl Into<Buffer<'a>>,
        output: impl Into<BufferMut<'a>>,
    ) -> Result<()> {
        self.run(Call::all_to_all(input, output))
    }

    /// Blocks until all ranks have entered the barrier.
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::barrier())
    }
}
