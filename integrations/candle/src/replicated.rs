//! Conversions at the boundaries of a tensor-parallel region. Outside it, all ranks hold the same tensors
//! and compute the same loss. That loss counts once, not once per rank, so these gradients differ from
//! those of [`Collectives`].

use std::sync::LazyLock;

use candle_core::{D, Error, Result, Tensor};
use ringleader::{Communicator, Op};

use crate::collectives::{Collectives, all_gather_with_gradient, all_reduce_with_gradient};
use crate::share::get_block_range;
use crate::storage::OwnedStorage;
use crate::tensor_call::{attach_gradient_function, label_backward_calls};

/// Identity in the forward pass. The backward pass all-reduces the ranks' partial gradients.
pub fn copy_to_shards(tensor: &Tensor, comm: &Communicator) -> Result<Tensor> {
    if !tensor.track_op() {
        return Ok(tensor.clone());
    }
    // Asynchronous collectives may be pending. Only a job that is queued behind them reads the same count on
    // all ranks, and the forward pass must not wait for it.
    let count_handle = comm.spawn(|comm| Ok(comm.count_collectives()));
    let (collective_count, comm) = (LazyLock::new(|| count_handle.wait()), comm.clone());
    let backward = move |gradient: &Tensor| {
        let collective_count = (*collective_count).clone().map_err(Error::wrap)?;
        gradient.all_reduce(&label_backward_calls(&comm, collective_count), Op::Sum)
    };
    attach_gradient_function(tensor, OwnedStorage::copy_tensor(tensor)?, Box::new(backward))
}

/// Sums `partial` over all ranks. The backward pass is the identity. `signature` must match on all ranks.
pub fn reduce_from_shards(partial: &Tensor, comm: &Communicator, signature: &[usize]) -> Result<Tensor> {
    all_reduce_with_gradient(partial, comm, Op::Sum, signature, |_, gradient| Ok(gradient.clone()))
}

/// Concatenates each rank's `shard` along the last dimension, in which rank `r` has length `sizes[r]`.
pub fn gather_from_shards(shard: &Tensor, comm: &Communicator, sizes: &[usize]) -> Result<Tensor> {
    let local_range = get_block_range(sizes, comm.rank());
    all_gather_with_gradient(shard, comm, D::Minus1, sizes, move |_, gradient| {
        gradient.narrow(0, local_range.start, local_range.len())
    })
}
