//! Collective operations as tensor methods.
//!
//! A call's blocks are contiguous, so a collective along a dimension first transposes it to dimension 0.
//! The transpose copies nothing if all preceding dimensions have size 1, and candle differentiates it.

use std::hash::{BuildHasher, RandomState};

use candle_core::shape::Dim;
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use ringleader::{Call, Communicator, Op, Operation};

use crate::storage::{AsBuffer, OwnedStorage, get_element_range};
use crate::tensor_call::{TensorCall, attach_backward, to_accessible_tensor};

/// The dtypes that can be sent. A message header encodes its dtype as an index into this array.
const DTYPES: [DType; 10] = {
    use DType::{BF16, F8E4M3, F16, F32, F64, I16, I32, I64, U8, U32};
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3]
};

/// The first word of a tensor header, which distinguishes it from other messages.
const HEADER_MAGIC: u64 = u64::from_be_bytes(*b"a tensor");

/// Collectives on a [`Tensor`], which may be strided or a view of another tensor.
///
/// A shape or dimension that differs between ranks is an error. Gradients are those of the sum of all ranks'
/// losses, so every rank must call `backward`. Only `Op::Sum` and `Op::Mean` are differentiable.
pub trait Collectives: Sized {
    /// Returns the element-wise reduction by `op` of all ranks' tensors.
    fn all_reduce(&self, comm: &Communicator, op: Op) -> Result<Self>;

    /// Overwrites a contiguous tensor with the reduction by `op`. This also changes its clones and views.
    fn all_reduce_in_place(&self, comm: &Communicator, op: Op) -> Result<()>;

    /// Returns the tensor of rank `root`. The other ranks must pass a tensor of the same shape and dtype.
    fn broadcast(&self, comm: &Communicator, root: usize) -> Result<Self>;

    /// Overwrites a contiguous tensor with that of rank `root`. Clones and views share the modified storage.
    fn broadcast_in_place(&self, comm: &Communicator, root: usize) -> Result<()>;

    /// Returns all ranks' tensors, concatenated along `dim` in rank order.
    fn all_gather(&self, comm: &Communicator, dim: impl Dim) -> Result<Self>;

    /// Concatenates all ranks' tensors along `dim`, where rank `r`'s tensor has length `sizes[r]` in `dim`.
    fn all_gather_uneven(&self, comm: &Communicator, dim: impl Dim, sizes: &[usize]) -> Result<Self>;

    /// Reduces all ranks' tensors by `op`, and returns this rank's chunk of an even split along `dim`.
    fn reduce_scatter(&self, comm: &Communicator, op: Op, dim: impl Dim) -> Result<Self>;

    /// Reduces all ranks' tensors by `op`, and returns to rank `r` a chunk of length `sizes[r]` along `dim`.
    fn reduce_scatter_uneven(
        &self,
        comm: &Communicator,
        op: Op,
        dim: impl Dim,
        sizes: &[usize],
    ) -> Result<Self>;

    /// Splits the tensor evenly along `split_dim`, sends chunk `r` to rank `r`, and concatenates the received
    /// chunks along `join_dim` in rank order.
    fn all_to_all(&self, comm: &Communicator, split_dim: impl Dim, join_dim: impl Dim) -> Result<Self>;

    /// Sends the tensor, with its shape and dtype, to a [`receive`](Self::receive) with the same `tag` on
    /// `peer_rank`. It is not differentiable.
    fn send(&self, comm: &Communicator, peer_rank: usize, tag: u64) -> Result<()>;

    /// Receives the oldest tensor that `peer_rank` has sent with `tag`, and returns it on `device`.
    fn receive(comm: &Communicator, peer_rank: usize, tag: u64, device: &Device) -> Result<Self>;
}

impl Collectives for Tensor {
    fn all_reduce(&self, comm: &Communicator, op: Op) -> Result<Self> {
        all_reduce_with_gradient(self, comm, op, &[], move |comm, gradient| {
            gradient.all_reduce(comm, check_differentiable(op)?)
        })
    }

    fn all_reduce_in_place(&self, comm: &Communicator, op: Op) -> Result<()> {
        TensorCall(comm, Operation::AllReduce)
            .run_in_place(self, |buffer| comm.run(Call::all_reduce(buffer, op).shape(self.dims())))
    }

    fn broadcast(&self, comm: &Communicator, root: usize) -> Result<Self> {
        let tensor_call = TensorCall(comm, Operation::Broadcast);
        let mut copy = tensor_call.run_preparation(|| match comm.rank() == root {
            true => OwnedStorage::copy_tensor(self),
            false => OwnedStorage::allocate_zeros(self.shape().clone(), self.dtype(), self.device()),
        })?;
        let buffer = tensor_call.run_preparation(|| copy.as_buffer_mut())?;
        comm.run(Call::broadcast(buffer, root).shape(self.dims())).map_err(Error::wrap)?;
        attach_backward(self, copy, comm, move |comm, gradient| {
            let sum = gradient.all_reduce(comm, Op::Sum)?;
            if comm.rank() == root { Ok(sum) } else { sum.zeros_like() }
        })
    }

    fn broadcast_in_place(&self, comm: &Communicator, root: usize) -> Result<()> {
        TensorCall(comm, Operation::Broadcast)
            .run_in_place(self, |buffer| comm.run(Call::broadcast(buffer, root).shape(self.dims())))
    }

    fn all_gather(&self, comm: &Communicator, dim: impl Dim) -> Result<Self> {
        let dim = TensorCall(comm, Operation::AllGather)
            .run_preparation(|| dim.to_index(self.shape(), "all_gather"))?;
        self.all_gather_uneven(comm, dim, &vec![self.dims()[dim]; comm.size()])
    }

    fn all_gather_uneven(&self, comm: &Communicator, dim: impl Dim, sizes: &[usize]) -> Result<Self> {
        let owned_sizes = sizes.to_vec();
        all_gather_with_gradient(self, comm, dim, sizes, move |comm, gradient| {
            gradient.reduce_scatter_uneven(comm, Op::Sum, 0, &owned_sizes)
        })
    }

    fn reduce_scatter(&self, comm: &Communicator, op: Op, dim: impl Dim) -> Result<Self> {
        let (dim, size) =
            TensorCall(comm, Operation::ReduceScatter).run_preparation(|| split_evenly(self, dim, comm))?;
        self.reduce_scatter_uneven(comm, op, dim, &vec![size; comm.size()])
    }

    fn reduce_scatter_uneven(
        &self,
        comm: &Communicator,
        op: Op,
        dim: impl Dim,
        sizes: &[usize],
    ) -> Result<Self> {
        let tensor_call = TensorCall(comm, Operation::ReduceScatter);
        let partitioned = tensor_call
            .run_preparation(|| PartitionedTensor::new(self, dim, sizes, comm, |lengths| lengths.total))?;
        let owned_sizes = sizes.to_vec();
        partitioned.restore_dimension_order(&tensor_call.run_out_of_place(
            &partitioned.transposed,
            partitioned.make_shape(sizes[comm.rank()]),
            |input, output| partitioned.run_call(comm, Call::reduce_scatter(input, output, op)),
            move |comm, gradient| match check_differentiable(op)? {
                Op::Mean => gradient.all_gather_uneven(comm, 0, &owned_sizes)? / comm.size() as f64,
                _ => gradient.all_gather_uneven(comm, 0, &owned_sizes),
            },
        )?)
    }

    fn all_to_all(&self, comm: &Communicator, split_dim: impl Dim, join_dim: impl Dim) -> Result<Self> {
        let tensor_call = TensorCall(comm, Operation::AllToAll);
        let ((split_dim, size), join_dim) = tensor_call.run_preparation(|| {
            Ok((split_evenly(self, split_dim, comm)?, join_dim.to_index(self.shape(), "all_to_all")?))
        })?;
        let (world_size, dimension_count) = (comm.size(), self.rank());
        let chunks = tensor_call.run_preparation(|| {
            let chunked_shape =
                [&self.dims()[..split_dim], &[world_size, size], &self.dims()[split_dim + 1..]].concat();
            let permutation: Vec<_> =
                [split_dim].into_iter().chain(0..split_dim).chain(split_dim + 1..=dimension_count).collect();
            self.reshape(chunked_shape)?.permute(permutation)
        })?;
        let received = tensor_call.run_out_of_place(
            &chunks,
            chunks.shape(),
            |input, output| {
                comm.run(
                    Call::all_to_all(input, output).shape(&[self.dims(), &[split_dim, join_dim]].concat()),
                )
            },
            |comm, gradient| gradient.all_to_all(comm, 0, 0),
        )?;
        let mut output_shape = received.dims()[1..].to_vec();
        output_shape[join_dim] *= world_size;
        received
            .permute((1..=join_dim).chain([0]).chain(join_dim + 1..=dimension_count).collect::<Vec<_>>())?
            .reshape(output_shape)
    }

    fn send(&self, comm: &Communicator, peer_rank: usize, tag: u64) -> Result<()> {
        let Some(dtype) = DTYPES.iter().position(|&dtype| dtype == self.dtype()) else {
            bail!("cannot send a tensor of dtype {:?}, expected one of {DTYPES:?}", self.dtype())
        };
        // The elements get a random tag, so that they cannot be paired with the header of another tensor that
        // is sent or received concurrently. The shift excludes the reserved tag.
        let data_tag = RandomState::new().hash_one(tag) >> 1;
        let header: Vec<_> = [HEADER_MAGIC, data_tag, dtype as u64]
            .into_iter()
            .chain(self.dims().iter().map(|&size| size as u64))
            .collect();
        let source = to_accessible_tensor(self)?;
        let (storage, layout) = source.storage_and_layout();
        let data = storage.as_buffer(get_element_range(layout)?)?;
        comm.send(&header, peer_rank, tag)
            .and_then(|()| comm.send(data, peer_rank, data_tag))
            .map_err(Error::wrap)?;
        storage.record_read()
    }

    fn receive(comm: &Communicator, peer_rank: usize, tag: u64, device: &Device) -> Result<Self> {
        let (header, _) = comm.receive_vec::<u64>(peer_rank, tag).map_err(Error::wrap)?;
        let make_header_error =
            || Error::msg(format!("the message from rank {peer_rank} with tag {tag} is not a tensor"));
        let [HEADER_MAGIC, data_tag, dtype, dims @ ..] = &header[..] else { return Err(make_header_error()) };
        let dtype = *DTYPES.get(*dtype as usize).ok_or_else(make_header_error)?;
        let dims: Vec<_> = dims.iter().map(|&size| size as usize).collect();
        let mut tensor = OwnedStorage::allocate_zeros(dims.into(), dtype, device)?;
        let receipt = comm.receive(tensor.as_buffer_mut()?, peer_rank, *data_tag).map_err(Error::wrap)?;
        if receipt.count == tensor.shape.elem_count() {
            tensor.into_tensor(device)
        } else {
            Err(make_header_error())
        }
    }
}

/// All-reduces `tensor`, with `backward` as the gradient function. `signature` must match on all ranks.
pub(crate) fn all_reduce_with_gradient(
    tensor: &Tensor,
    comm: &Communicator,
    op: Op,
    signature: &[usize],
    backward: impl Fn(&Communicator, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    TensorCall(comm, Operation::AllReduce).run_out_of_place(
        tensor,
        tensor.shape(),
        |input, output| {
            let shape = match signature {
                [] => tensor.dims(),
                _ => &[&[signature.len()], signature, tensor.dims()].concat(),
            };
            comm.run(Call::all_reduce_into(input, output, op).shape(shape))
        },
        backward,
    )
}

/// All-gathers `tensor` along `dim`. The gradient passed to `backward` has `dim` transposed to dimension 0.
pub(crate) fn all_gather_with_gradient(
    tensor: &Tensor,
    comm: &Communicator,
    dim: impl Dim,
    sizes: &[usize],
    backward: impl Fn(&Communicator, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let tensor_call = TensorCall(comm, Operation::AllGather);
    let partitioned = tensor_call
        .run_preparation(|| PartitionedTensor::new(tensor, dim, sizes, comm, |lengths| lengths.local))?;
    partitioned.restore_dimension_order(&tensor_call.run_out_of_place(
        &partitioned.transposed,
        partitioned.make_shape(sizes.iter().sum()),
        |input, output| partitioned.run_call(comm, Call::all_gather(input, output)),
        backward,
    )?)
}

fn check_differentiable(op: Op) -> Result<Op> {
    if matches!(op, Op::Sum | Op::Mean) {
        Ok(op)
    } else {
        bail!("reduction op {op} has no gradient, expected sum or mean")
    }
}

/// Returns the index of `dim` and each rank's length along it, which must be equal for all ranks.
fn split_evenly(tensor: &Tensor, dim: impl Dim, comm: &Communicator) -> Result<(usize, usize)> {
    let dim = dim.to_index(tensor.shape(), "split")?;
    if !tensor.dims()[dim].is_multiple_of(comm.size()) {
        bail!("dimension {dim} of {:?} is not divisible by the world size {}", tensor.shape(), comm.size())
    }
    Ok((dim, tensor.dims()[dim] / comm.size()))
}

/// The length of the partitioned dimension in this rank's block (`local`) and in all blocks (`total`).
struct DimensionLengths {
    local: usize,
    total: usize,
}

/// A tensor whose dimension `dim` is partitioned into one block per rank.
struct PartitionedTensor {
    /// The tensor, with `dim` transposed to dimension 0.
    transposed: Tensor,
    dim: usize,
    /// The element count of each block. `None` if all are equal, so that NCCL's even collectives can be used.
    counts: Option<Vec<usize>>,
    /// The call signature's shape, which must match on all ranks: `dim`, `sizes` and the other dimensions.
    signature_shape: Vec<usize>,
}

impl PartitionedTensor {
    fn new(
        tensor: &Tensor,
        dim: impl Dim,
        sizes: &[usize],
        comm: &Communicator,
        select_length: fn(DimensionLengths) -> usize,
    ) -> Result<Self> {
        let dim = dim.to_index(tensor.shape(), "split")?;
        if sizes.len() != comm.size() {
            bail!("`sizes` has {} entries, expected one for each of {} ranks", sizes.len(), comm.size())
        }
        let Some(total) = sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size)) else {
            bail!("the sum of `sizes` must fit in usize, got {sizes:?}")
        };
        let expected_length = select_length(DimensionLengths { local: sizes[comm.rank()], total });
        if tensor.dims()[dim] != expected_length {
            bail!("with sizes {sizes:?}, dimension {dim} of {:?} must be {expected_length}", tensor.shape())
        }
        let transposed = tensor.transpose(0, dim)?;
        let row_length: usize = transposed.dims()[1..].iter().product();
        let is_uneven = sizes.iter().any(|&size| size != sizes[0]);
        let counts = is_uneven.then(|| sizes.iter().map(|size| size * row_length).collect());
        Ok(Self {
            signature_shape: [&[dim], sizes, &transposed.dims()[1..]].concat(),
            transposed,
            dim,
            counts,
        })
    }

    fn make_shape(&self, length: usize) -> Vec<usize> {
        [&[length], &self.transposed.dims()[1..]].concat()
    }

    fn run_call(&self, comm: &Communicator, call: Call<'_>) -> ringleader::Result<()> {
        let call = call.shape(&self.signature_shape);
        comm.run(if let Some(counts) = &self.counts { call.counts(counts) } else { call })
    }

    fn restore_dimension_order(&self, result: &Tensor) -> Result<Tensor> {
        result.transpose(0, self.dim)?.contiguous()
    }
}
