//! Partitions items across ranks, also when the count is not divisible by the world size.

use std::ops::Range;

use ringleader::Communicator;

/// Returns each rank's item count. The first `count % comm.size()` ranks get one extra item.
pub fn shares(count: usize, comm: &Communicator) -> Vec<usize> {
    (0..comm.size()).map(|rank| count / comm.size() + usize::from(rank < count % comm.size())).collect()
}

/// Returns this rank's index range among `count` items. It may be empty if `count` is below the world size.
pub fn share(count: usize, comm: &Communicator) -> Range<usize> {
    get_block_range(&shares(count, comm), comm.rank())
}

/// Returns the index range of block `rank` among contiguous blocks with the given `sizes`.
pub(crate) fn get_block_range(sizes: &[usize], rank: usize) -> Range<usize> {
    let start = sizes[..rank].iter().sum();
    start..start + sizes[rank]
}
