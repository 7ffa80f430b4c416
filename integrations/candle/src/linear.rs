//! Linear layers whose weights are sharded across ranks.
//!
//! A [`ColumnParallel`] layer followed by a [`RowParallel`] layer needs one all-reduce, if the operations
//! between them are independent per unit. Weights have the shape `[outputs, inputs]`, as in PyTorch.

use std::ops::Range;

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::Linear;
use ringleader::{Communicator, Operation};

use crate::checkpoint::Checkpoint;
use crate::replicated;
use crate::share::{get_block_range, shares};
use crate::tensor_call::TensorCall;

/// A linear layer that takes the full input, replicated on all ranks, and returns this rank's output shard.
#[derive(Debug, Clone)]
pub struct ColumnParallel {
    shard: Linear,
    comm: Communicator,
}

impl ColumnParallel {
    /// Creates the layer from this rank's rows of `weight` and `bias`.
    pub fn new(weight: Tensor, bias: Option<Tensor>, comm: &Communicator) -> Self {
        Self { shard: Linear::new(weight, bias), comm: comm.clone() }
    }

    /// Reads this rank's [`share`](crate::share) of `{layer}.weight`, and of `{layer}.bias` if it exists. Outputs are
    /// assigned to ranks in multiples of `unit`, such as the size of an attention head.
    pub fn load(checkpoint: &Checkpoint, layer: &str, unit: usize, comm: &Communicator) -> Result<Self> {
        let sizes = compute_shard_sizes(layer, checkpoint.get_layer_shape(layer)?.0, unit, comm)?;
        Self::load_outputs(checkpoint, layer, get_block_range(&sizes, comm.rank()), comm)
    }

    /// Reads the rows `outputs` of `{layer}.weight`, and of `{layer}.bias` if it exists. Ranks' ranges may
    /// overlap, as for keys and values in grouped-query attention; each rank then gets a partial gradient.
    pub fn load_outputs(
        checkpoint: &Checkpoint,
        layer: &str,
        outputs: Range<usize>,
        comm: &Communicator,
    ) -> Result<Self> {
        checkpoint.get_layer_shape(layer)?;
        let weight = checkpoint.slice(&format!("{layer}.weight"), 0, outputs.clone())?;
        let bias =
            find_bias_name(checkpoint, layer).map(|bias| checkpoint.slice(&bias, 0, outputs)).transpose()?;
        Ok(Self::new(weight, bias, comm))
    }

    /// Returns this rank's rows of the weight.
    pub fn weight(&self) -> &Tensor {
        self.shard.weight()
    }
}

impl Module for ColumnParallel {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        check_bias_shape(self.shard.weight(), self.shard.bias())?;
        self.shard.forward(&replicated::copy_to_shards(input, &self.comm)?)
    }
}

/// A linear layer that takes this rank's input shard, and returns the full output, replicated on all ranks.
#[derive(Debug, Clone)]
pub struct RowParallel {
    shard: Linear,
    bias: Option<Tensor>,
    /// The shard sizes and the name of a layer from a checkpoint, which must match on all ranks.
    signature: Vec<usize>,
    comm: Communicator,
}

impl RowParallel {
    /// Creates the layer from this rank's columns of `weight`, and the full `bias`.
    pub fn new(weight: Tensor, bias: Option<Tensor>, comm: &Communicator) -> Self {
        Self { shard: Linear::new(weight, None), bias, signature: Vec::new(), comm: comm.clone() }
    }

    /// Reads this rank's [`share`](crate::share) of `{layer}.weight`, and `{layer}.bias` if it exists. Inputs are assigned
    /// to ranks in multiples of `unit`, which must equal the `unit` of the preceding layer.
    pub fn load(checkpoint: &Checkpoint, layer: &str, unit: usize, comm: &Communicator) -> Result<Self> {
        let sizes = compute_shard_sizes(layer, checkpoint.get_layer_shape(layer)?.1, unit, comm)?;
        let weight = checkpoint.slice(&format!("{layer}.weight"), 1, get_block_range(&sizes, comm.rank()))?;
        let bias = find_bias_name(checkpoint, layer).map(|bias| checkpoint.tensor(&bias)).transpose()?;
        let signature = sizes.into_iter().chain(layer.bytes().map(usize::from)).collect();
        Ok(Self { signature, ..Self::new(weight, bias, comm) })
    }

    /// Returns this rank's columns of the weight.
    pub fn weight(&self) -> &Tensor {
        self.shard.weight()
    }

    /// Computes this rank's partial sum of the output, without communication: the first step of `forward`.
    pub fn partial(&self, input: &Tensor) -> Result<Tensor> {
        self.shard.forward(input)
    }

    /// All-reduces `partial` and adds the bias: the second step of `forward`.
    pub fn combine(&self, partial: &Tensor) -> Result<Tensor> {
        TensorCall(&self.comm, Operation::AllReduce).run_preparation(|| {
            let output_count = self.weight().dim(0)?;
            if partial.dims().last() != Some(&output_count) {
                bail!(
                    "`partial` has shape {:?}, expected a last dimension of {output_count}",
                    partial.shape()
                )
            }
            check_bias_shape(self.weight(), self.bias.as_ref())
        })?;
        let signature = [&[usize::from(self.bias.is_some())], &self.signature[..]].concat();
        let sum = replicated::reduce_from_shards(partial, &self.comm, &signature)?;
        if let Some(bias) = &self.bias { sum.broadcast_add(bias) } else { Ok(sum) }
    }
}

impl Module for RowParallel {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.combine(&TensorCall(&self.comm, Operation::AllReduce).run_preparation(|| self.partial(input))?)
    }
}

/// Rejects a bias that does not have one element per row of `weight`, which candle would broadcast.
fn check_bias_shape(weight: &Tensor, bias: Option<&Tensor>) -> Result<()> {
    let row_count = weight.dim(0)?;
    match bias {
        Some(bias) if bias.elem_count() != row_count || bias.dims().last() != Some(&row_count) => {
            bail!("`bias` has shape {:?}, expected [{row_count}]", bias.shape())
        }
        _ => Ok(()),
    }
}

fn find_bias_name(checkpoint: &Checkpoint, layer: &str) -> Option<String> {
    Some(format!("{layer}.bias")).filter(|name| checkpoint.contains(name))
}

fn compute_shard_sizes(
    layer: &str,
    feature_count: usize,
    unit: usize,
    comm: &Communicator,
) -> Result<Vec<usize>> {
    if unit == 0 || !feature_count.is_multiple_of(unit) {
        bail!(
            "{layer} has {feature_count} features, expected a multiple of a nonzero `unit`, got unit {unit}"
        )
    }
    Ok(shares(feature_count / unit, comm).into_iter().map(|unit_count| unit_count * unit).collect())
}
