//! The partition of a buffer among ranks. All sizes and offsets are in bytes.

use std::ops::Range;

use crate::buffer::{Buffer, BufferMut};
use crate::memory::{Source, Target};

/// One block per rank, in rank order.
#[derive(Debug, Clone)]
pub enum Blocks<'a> {
    /// Blocks of `block_bytes`, truncated at `total_bytes`: one may be shorter, and the later ones empty.
    Uniform { block_bytes: usize, total_bytes: usize },
    /// The block of `owner` is the full buffer, and all other blocks are empty.
    SingleOwner { owner: usize, total_bytes: usize },
    /// The start offset of each block, followed by the end offset of the last block.
    Offsets(Vec<usize>),
    /// A separate buffer for each block of an input.
    InputList(&'a [Buffer<'a>]),
    /// A separate buffer for each block of an output.
    OutputList(&'a [BufferMut<'a>]),
}

impl<'a> Blocks<'a> {
    /// Splits `total_bytes` into `block_count` nearly equal blocks, aligned to 8, the largest dtype size.
    #[inline]
    pub fn split_evenly(total_bytes: usize, block_count: usize) -> Self {
        Self::Uniform { block_bytes: total_bytes.div_ceil(block_count).next_multiple_of(8), total_bytes }
    }

    pub fn from_counts(counts: &[usize], element_bytes: usize) -> Self {
        let ends = counts.iter().scan(0, |end, count| {
            *end += count * element_bytes;
            Some(*end)
        });
        Self::Offsets(std::iter::once(0).chain(ends).collect())
    }

    /// Returns the block of `rank`, which is part of `buffer` unless this is a list.
    #[inline]
    pub fn get_source(&self, buffer: Source<'a>, rank: usize) -> Source<'a> {
        match self {
            Self::InputList(blocks) => blocks[rank].as_raw_view(),
            Self::OutputList(blocks) => blocks[rank].as_raw_view().as_source(),
            _ => buffer.slice_range(self.get_range(rank)),
        }
    }

    /// As [`get_source`](Self::get_source), for an output. The block has the store mode of `buffer`.
    #[inline]
    pub fn get_target(&self, buffer: Target<'a>, rank: usize) -> Target<'a> {
        match self {
            Self::InputList(_) => unreachable!("an input list is read-only"),
            Self::OutputList(blocks) => blocks[rank].as_raw_view().with_store(buffer.get_store_mode()),
            _ => buffer.slice_range(self.get_range(rank)),
        }
    }

    /// Returns the range of the block of `rank` in the concatenation of all blocks.
    #[inline]
    pub fn get_range(&self, rank: usize) -> Range<usize> {
        match *self {
            Self::Uniform { block_bytes, total_bytes } => {
                (rank * block_bytes).min(total_bytes)..((rank + 1) * block_bytes).min(total_bytes)
            }
            Self::SingleOwner { owner, total_bytes } => 0..if rank == owner { total_bytes } else { 0 },
            Self::Offsets(ref offsets) => offsets[rank]..offsets[rank + 1],
            Self::InputList(_) | Self::OutputList(_) => {
                self.iter_list_lengths().take(rank).sum()..self.iter_list_lengths().take(rank + 1).sum()
            }
        }
    }

    #[inline]
    pub fn get_total_bytes(&self) -> usize {
        match *self {
            Self::Uniform { total_bytes, .. } | Self::SingleOwner { total_bytes, .. } => total_bytes,
            Self::Offsets(ref offsets) => offsets[offsets.len() - 1],
            Self::InputList(_) | Self::OutputList(_) => self.iter_list_lengths().sum(),
        }
    }

    #[inline]
    pub fn get_max_block_bytes(&self) -> usize {
        match *self {
            Self::Uniform { block_bytes, total_bytes } => block_bytes.min(total_bytes),
            Self::SingleOwner { total_bytes, .. } => total_bytes,
            Self::Offsets(ref offsets) => offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0),
            Self::InputList(_) | Self::OutputList(_) => self.iter_list_lengths().max().unwrap_or(0),
        }
    }

    pub fn has_empty_block(&self, world_size: usize) -> bool {
        match self {
            Self::InputList(_) | Self::OutputList(_) => self.iter_list_lengths().any(|length| length == 0),
            _ => (0..world_size).rev().any(|rank| self.get_range(rank).is_empty()),
        }
    }

    fn iter_list_lengths(&self) -> impl Iterator<Item = usize> {
        let (inputs, outputs): (&[Buffer<'_>], &[BufferMut<'_>]) = match self {
            Self::InputList(blocks) => (blocks, &[]),
            Self::OutputList(blocks) => (&[], blocks),
            _ => (&[], &[]),
        };
        inputs.iter().map(Buffer::len).chain(outputs.iter().map(BufferMut::len))
    }
}

/// Splits `range` into chunks of at most `chunk_bytes`. An empty range yields one empty chunk, because a
/// call with no data must still compare signatures.
#[inline]
pub fn split_range(range: Range<usize>, chunk_bytes: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let make_chunk = move |start: usize| start..range.end.min(start + chunk_bytes);
    std::iter::successors(Some(make_chunk(range.start)), move |previous| {
        (previous.end < range.end).then(|| make_chunk(previous.end))
    })
}
