//! Collectives on non-contiguous data, which is packed into a contiguous bucket.

use ringleader_shared::call::{DType, Op, Operation};

use super::Communicator;
use ringleader_core::buffer::{Buffer, BufferMut, reserve_scratch};
use ringleader_core::call::{Call, DigestDomain, compute_digest};
use ringleader_core::error::Result;
use ringleader_core::memory::Target;
use ringleader_core::schedule::split_range;

const DEFAULT_BUCKET_BYTES: usize = 1 << 20;

/// Tensors of at least `bucket_bytes / LARGE_TENSOR_DIVISOR` are not fused: the copies would cost more.
const LARGE_TENSOR_DIVISOR: usize = 4;

impl Communicator {
    /// All-reduces `tensors`, which may differ in dtype. Small tensors are fused into buckets of
    /// [`bucket_size`](crate::Config::bucket_size), and large tensors are not copied.
    ///
    /// ```
    /// # ringleader::threads(2, |comm| {
    /// let mut gradients = vec![vec![1.0f32; 10], vec![2.0; 300]];
    /// comm.all_reduce_many(&mut gradients, ringleader::Op::Sum)?;
    /// assert_eq!((gradients[0][9], gradients[1][299]), (2.0, 4.0));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn all_reduce_many<'a>(
        &self,
        tensors: impl IntoIterator<Item = impl Into<BufferMut<'a>>>,
        op: Op,
    ) -> Result<()> {
        self.all_reduce_fused(tensors.into_iter().map(Into::into).collect(), op)
    }

    fn all_reduce_fused(&self, mut tensors: Vec<BufferMut<'_>>, op: Op) -> Result<()> {
        let _guard = self.group.enter_composite_call(Operation::AllReduce)?;
        if let Some(tensor) = tensors.iter().find(|tensor| !tensor.dtype().supports(op)) {
            return Err(self
                .group
                .reject_call(Operation::AllReduce, format!("{op} is not defined for {}", tensor.dtype())));
        }
        // Every call's signature includes a digest of all tensors, so any mismatch fails the first call.
        let bucket_bytes = self.get_bucket_bytes();
        let shapes = tensors
            .iter()
            .map(|tensor| tensor.count() << 8 | usize::from(tensor.get_element_type().to_bits()));
        let layout = compute_digest(DigestDomain::Layout, &shapes.chain([bucket_bytes]).collect::<Vec<_>>());
        let reduce_buffer =
            |buffer: BufferMut<'_>| self.run(Call::all_reduce(buffer, op).with_layout(layout));
        if tensors.is_empty() {
            return reduce_buffer(BufferMut::from_view(Target::EMPTY, DType::U8));
        }

        // NCCL fuses the calls of a batch internally.
        if tensors.iter().any(|tensor| tensor.as_input().get_stream().is_some()) {
            return self
                .batch(tensors.into_iter().map(|tensor| Call::all_reduce(tensor, op).with_layout(layout)));
        }

        let is_large = |tensor: &BufferMut<'_>| tensor.len() >= bucket_bytes / LARGE_TENSOR_DIVISOR;
        tensors.sort_by_key(|tensor| (is_large(tensor), tensor.dtype() as u8));
        let (mut bucket, mut remaining) =
            (std::mem::take(&mut *self.group.fusion_buffer.lock()), &mut tensors[..]);
        while let Some(first_tensor) = remaining.first() {
            let (dtype, mut bytes) = (first_tensor.dtype(), 0);
            let fits_in_bucket = |tensor: &&BufferMut<'_>| {
                bytes += tensor.len();
                tensor.dtype() == dtype && !is_large(tensor) && bytes <= bucket_bytes
            };
            let (fused, tail) =
                remaining.split_at_mut(remaining.iter().take_while(fits_in_bucket).count().max(1));
            match fused {
                [tensor] => reduce_buffer(tensor.reborrow())?,
                _ => {
                    let bytes = fused.iter().map(|tensor| tensor.len()).sum();
                    let bucket_buffer = BufferMut::from_view(
                        self.reserve_in_bucket(Operation::AllReduce, &mut bucket, bytes)?,
                        dtype,
                    );
                    self.run(Call {
                        fused_tensors: fused,
                        ..Call::all_reduce(bucket_buffer, op).with_layout(layout)
                    })?;
                }
            }
            remaining = tail;
        }
        *self.group.fusion_buffer.lock() = bucket;
        Ok(())
    }

    /// All-gathers row-major tensors of `shape` along dimension `dim`. The shape of `output` is `shape`
    /// with `shape[dim]` multiplied by the group size.
    pub fn all_gather_along<'a>(
        &self,
        input: impl Into<Buffer<'a>>,
        shape: &[usize],
        dim: usize,
        output: impl Into<BufferMut<'a>>,
    ) -> Result<()> {
        self.gather_rows(input.into(), shape, dim, output.into())
    }

    /// A *row* spans dimensions `dim..`. Each output row is the concatenation of that row from every rank.
    fn gather_rows(
        &self,
        input: Buffer<'_>,
        shape: &[usize],
        dim: usize,
        output: BufferMut<'_>,
    ) -> Result<()> {
        let _guard = self.group.enter_composite_call(Operation::AllGather)?;
        let (dtype, world_size) = (input.dtype(), self.size());
        let compute_product =
            |sizes: &[usize]| sizes.iter().fold(1usize, |total, &size| total.saturating_mul(size));
        if dim >= shape.len()
            || compute_product(shape) != input.count()
            || (output.dtype(), output.count()) != (dtype, input.count() * world_size)
        {
            let (input_count, output_description) =
                (input.count(), format!("{} x {}", output.count(), output.dtype()));
            let reason = format!(
                "cannot gather `input` of {input_count} x {dtype} with `shape` {shape:?} along dimension {dim} from {world_size} ranks into `output` of {output_description}"
            );
            return Err(self.group.reject_call(Operation::AllGather, reason));
        }
        let layout = compute_digest(DigestDomain::Layout, &[shape, &[dim, self.get_bucket_bytes()]].concat());
        let row_bytes = compute_product(&shape[dim..]).min(input.count()).max(1) * dtype.size();
        if input.get_stream().is_some() || output.as_input().get_stream().is_some() {
            let make_row_call = |chunk: std::ops::Range<usize>| {
                Call::all_gather(
                    input.slice_range(chunk.clone()),
                    output.slice_range(chunk.start * world_size..chunk.end * world_size),
                )
                .with_layout(layout)
            };
            return self.batch(split_range(0..input.len(), row_bytes).map(make_row_call));
        }
        let rows_per_chunk = (self.get_bucket_bytes() / (row_bytes * world_size)).max(1);
        let mut bucket = Vec::new();
        for chunk in split_range(0..input.len(), rows_per_chunk * row_bytes) {
            let (input_chunk, output_chunk) = (
                input.as_host_view().clamp_range(&chunk),
                output.as_host_view().slice_range(chunk.start * world_size..chunk.end * world_size),
            );
            let is_one_row = chunk.len() <= row_bytes;
            let gathered = if is_one_row {
                output_chunk
            } else {
                self.reserve_in_bucket(Operation::AllGather, &mut bucket, output_chunk.len())?
            };
            self.run(
                Call::all_gather(input.with_view(input_chunk), output.with_view(gathered))
                    .with_layout(layout),
            )?;
            for (index, start) in (0..chunk.len()).step_by(row_bytes).enumerate() {
                for rank in 0..world_size {
                    output_chunk.skip_bytes((index * world_size + rank) * row_bytes).copy_from(
                        gathered.as_source().skip_bytes(rank * chunk.len() + start).slice_range(0..row_bytes),
                    );
                }
            }
        }
        Ok(())
    }

    /// Reserves `bytes` in `bucket`. A failure fails the group, as peers are entering the next collective.
    fn reserve_in_bucket<'a>(
        &self,
        operation: Operation,
        bucket: &'a mut Vec<u8>,
        bytes: usize,
    ) -> Result<Target<'a>> {
        reserve_scratch(bucket, bytes).map_err(|error| self.group.fail_call(operation, error))
    }

    fn get_bucket_bytes(&self) -> usize {
        self.get_worker().options.values.bucket_size.unwrap_or(DEFAULT_BUCKET_BYTES)
    }
}
