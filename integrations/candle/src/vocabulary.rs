//! A matrix with one row per token, sharded across ranks: an output head, an embedding, or both.

use std::ops::Range;

use candle_core::{D, DType, Device, Error, Module, Result, Tensor, bail};
use ringleader::{Call, Communicator, Operation};

use crate::checkpoint::Checkpoint;
use crate::linear::ColumnParallel;
use crate::replicated;
use crate::share::{share, shares};
use crate::storage::convert_dtype;
use crate::tensor_call::TensorCall;

/// The index for which candle's `index_select` returns a row of zeros.
const ZERO_ROW_INDEX: u32 = u32::MAX;

/// A token matrix of which each rank holds its [`share`] of rows. As a [`Module`], it returns all logits.
#[derive(Debug, Clone)]
pub struct Vocabulary {
    head: ColumnParallel,
    token_count: usize,
    local_tokens: Range<usize>,
    comm: Communicator,
}

impl Vocabulary {
    /// Creates the matrix from this rank's rows of `weight` and `bias`, out of `token_count` rows in total.
    pub fn new(
        weight: Tensor,
        bias: Option<Tensor>,
        token_count: usize,
        comm: &Communicator,
    ) -> Result<Self> {
        Self::from_head(ColumnParallel::new(weight, bias, comm), token_count, comm)
    }

    /// Reads this rank's rows of `{layer}.weight`, and of `{layer}.bias` if it exists.
    pub fn load(checkpoint: &Checkpoint, layer: &str, comm: &Communicator) -> Result<Self> {
        let (token_count, _) = checkpoint.get_layer_shape(layer)?;
        Self::from_head(ColumnParallel::load(checkpoint, layer, 1, comm)?, token_count, comm)
    }

    fn from_head(head: ColumnParallel, token_count: usize, comm: &Communicator) -> Result<Self> {
        let (local_tokens, (row_count, _)) = (share(token_count, comm), head.weight().dims2()?);
        if token_count < comm.size() {
            bail!("`token_count` must be at least the world size {}, got {token_count}", comm.size())
        }
        if row_count != local_tokens.len() {
            bail!(
                "rank {} holds tokens {local_tokens:?} of {token_count}, but `weight` has {row_count} rows",
                comm.rank()
            )
        }
        Ok(Self { head, token_count, local_tokens, comm: comm.clone() })
    }

    /// Returns this rank's rows of the weight.
    pub fn weight(&self) -> &Tensor {
        self.head.weight()
    }

    /// Returns the embedding of each of `tokens`. Ranks that pass different `tokens` get an error.
    pub fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let partial = TensorCall(&self.comm, Operation::AllReduce).run_preparation(|| {
            let get_local_row = |&token: &u32| match token as usize {
                token if token >= self.token_count => {
                    bail!("token {token} is out of range for a vocabulary of {} tokens", self.token_count)
                }
                token if self.local_tokens.contains(&token) => Ok((token - self.local_tokens.start) as u32),
                _ => Ok(ZERO_ROW_INDEX),
            };
            let rows = tokens.iter().map(get_local_row).collect::<Result<Vec<_>>>()?;
            self.weight().index_select(&Tensor::new(rows, self.weight().device())?, 0)
        })?;
        let signature: Vec<_> =
            tokens.iter().map(|&token| token as usize).chain([self.token_count]).collect();
        replicated::reduce_from_shards(&partial, &self.comm, &signature)
    }

    /// Computes the logits of this rank's tokens, without communication.
    pub fn own_logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.head.forward(hidden)
    }

    /// Returns the token with the highest logit across all ranks, for each row of `local_logits`, which comes
    /// from [`own_logits`](Self::own_logits). Each rank sends only its local maximum. A NaN logit is an error
    /// on all ranks.
    pub fn argmax(&self, local_logits: &Tensor) -> Result<Vec<u32>> {
        let local_maxima = TensorCall(&self.comm, Operation::AllGather)
            .run_preparation(|| self.find_local_maxima(local_logits))?;
        let mut gathered_maxima = vec![[0f64; 2]; local_maxima.len() * self.comm.size()];
        let signature = [&[self.token_count], &local_logits.dims()[..local_logits.rank() - 1]].concat();
        let call = Call::all_gather(local_maxima.as_flattened(), gathered_maxima.as_flattened_mut());
        self.comm.run(call.shape(&signature)).map_err(Error::wrap)?;
        if let Some(index) = gathered_maxima.iter().position(|[logit, _]| logit.is_nan()) {
            let (rank, row) = (index / local_maxima.len(), index % local_maxima.len());
            bail!("row {row} of `local_logits` on rank {rank} contains NaN, so it has no maximum")
        }
        // Ties resolve to the lowest token index, as they do within a rank.
        let select_maximum = |best: [f64; 2], next: [f64; 2]| if next[0] > best[0] { next } else { best };
        let find_best_token = |row| {
            gathered_maxima[row..]
                .iter()
                .step_by(local_maxima.len())
                .copied()
                .fold(gathered_maxima[row], select_maximum)[1] as u32
        };
        Ok((0..local_maxima.len()).map(find_best_token).collect())
    }

    /// Returns `[logit, token]` for the highest logit in each row of `local_logits`. The logit is NaN if any
    /// in the row is.
    fn find_local_maxima(&self, local_logits: &Tensor) -> Result<Vec<[f64; 2]>> {
        if local_logits.dim(D::Minus1)? != self.local_tokens.len() {
            bail!(
                "`local_logits` has shape {:?}, expected a last dimension of {}, this rank's token count",
                local_logits.shape(),
                self.local_tokens.len()
            )
        }
        let logits = local_logits.detach().reshape(((), self.local_tokens.len()))?;
        let max_indices = logits.argmax_keepdim(1)?;
        let copy_to_host = |tensor: Tensor| {
            convert_dtype(&tensor.to_device(&Device::Cpu)?, DType::F64)?.flatten_all()?.to_vec1::<f64>()
        };
        let has_nan = logits.ne(&logits)?.max(1)?.to_vec1::<u8>()?;
        let (maxima, indices) = (copy_to_host(logits.gather(&max_indices, 1)?)?, copy_to_host(max_indices)?);
        let make_pair = |row: usize| {
            [
                if has_nan[row] == 0 { maxima[row] } else { f64::NAN },
                indices[row] + self.local_tokens.start as f64,
            ]
        };
        Ok(Vec::from_fn(maxima.len(), make_pair))
    }
}

impl Module for Vocabulary {
    fn forward(&self, hidden: &Tensor) -> Result<Tensor> {
        replicated::gather_from_shards(
            &TensorCall(&self.comm, Operation::AllGather).run_preparation(|| self.own_logits(hidden))?,
            &self.comm,
            &shares(self.token_count, &self.comm),
        )
    }
}
