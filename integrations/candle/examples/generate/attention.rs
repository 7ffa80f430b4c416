//! Grouped-query attention over one rank's shard of the heads.
//!
//! Query heads are partitioned across ranks, and each rank also loads the key/value heads that its query
//! heads use. This supports any world size: a key/value head is replicated if its group spans two ranks.

use candle_core::{D, Device, Module, Result, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope;
use ringleader::Communicator;
use ringleader_candle::{Checkpoint, ColumnParallel, share};

use super::config::Config;

/// The number of token positions by which the key/value cache grows when it is full.
const CACHE_GROWTH_TOKENS: usize = 256;

/// The rotary embedding and causal mask of the current tokens, shared by all layers.
pub struct PositionEncoding {
    cos: Tensor,
    sin: Tensor,
    /// The causal mask, which is added to the attention scores.
    mask: Tensor,
}

impl PositionEncoding {
    pub fn new(config: &Config, start_position: usize, token_count: usize, device: &Device) -> Result<Self> {
        let (pair_count, end) = (config.get_head_size() / 2, start_position + token_count);
        let get_frequency = |pair| config.get_rope_theta().powf(pair as f32 / pair_count as f32).recip();
        let angles = (start_position..end)
            .flat_map(|position| (0..pair_count).map(move |pair| position as f32 * get_frequency(pair)));
        let angles = Tensor::from_iter(angles, device)?.reshape((token_count, pair_count))?;
        let mask = (start_position..end).flat_map(|position| {
            (0..end).map(move |key_position| if key_position > position { f32::NEG_INFINITY } else { 0.0 })
        });
        Ok(Self {
            cos: angles.cos()?,
            sin: angles.sin()?,
            mask: Tensor::from_iter(mask, device)?.reshape((token_count, end))?,
        })
    }

    fn apply_rotary_embedding(&self, heads: &Tensor) -> Result<Tensor> {
        rope(&heads.unsqueeze(0)?, &self.cos, &self.sin)?.squeeze(0)
    }
}

pub struct Attention {
    pub query: ColumnParallel,
    pub key: ColumnParallel,
    pub value: ColumnParallel,
    head_size: usize,
    /// For each local key/value head, the number of this rank's query heads that use it.
    group_sizes: Vec<usize>,
    cache: KvCache,
}

impl Attention {
    pub fn load_weights(
        checkpoint: &Checkpoint,
        name: &str,
        config: &Config,
        comm: &Communicator,
    ) -> Result<Self> {
        let (head_size, group_size) =
            (config.get_head_size(), config.num_attention_heads / config.get_key_value_head_count());
        let key_value_indices: Vec<_> =
            share(config.num_attention_heads, comm).map(|head| head / group_size).collect();
        let group_sizes: Vec<_> = key_value_indices.chunk_by(|a, b| a == b).map(<[_]>::len).collect();
        let first_head = key_value_indices.first().copied().unwrap_or(0);
        let load_key_value_layer = |layer| {
            let outputs = first_head * head_size..(first_head + group_sizes.len()) * head_size;
            ColumnParallel::load_outputs(checkpoint, &format!("{name}.{layer}"), outputs, comm)
        };
        Ok(Self {
            query: ColumnParallel::load(checkpoint, &format!("{name}.q_proj"), head_size, comm)?,
            key: load_key_value_layer("k_proj")?,
            value: load_key_value_layer("v_proj")?,
            head_size,
            group_sizes,
            cache: KvCache::new(1, CACHE_GROWTH_TOKENS),
        })
    }

    /// Maps `input` of shape `[tokens, hidden]` to shape `[tokens, local heads * head_size]`.
    pub fn forward(&mut self, input: &Tensor, positions: &PositionEncoding) -> Result<Tensor> {
        let (token_count, head_size) = (input.dim(0)?, self.head_size);
        if self.group_sizes.is_empty() {
            return Tensor::zeros((token_count, 0), input.dtype(), input.device());
        }
        let project_heads = |layer: &ColumnParallel| {
            layer.forward(input)?.reshape((token_count, (), head_size))?.transpose(0, 1)?.contiguous()
        };
        let queries =
            (positions.apply_rotary_embedding(&project_heads(&self.query)?)? / (head_size as f64).sqrt())?;
        let (keys, values) = self.cache.append(
            &positions.apply_rotary_embedding(&project_heads(&self.key)?)?,
            &project_heads(&self.value)?,
        )?;

        let (mut outputs, mut first_head) = (Vec::new(), 0);
        for (group, &head_count) in self.group_sizes.iter().enumerate() {
            let queries =
                queries.narrow(0, first_head, head_count)?.reshape((head_count * token_count, head_size))?;
            let scores = queries.matmul(&keys.get(group)?.t()?)?.reshape((head_count, token_count, ()))?;
            let weights = softmax_last_dim(&scores.broadcast_add(&positions.mask)?)?.flatten_to(1)?;
            outputs.push(weights.matmul(&values.get(group)?)?.reshape((
                head_count,
                token_count,
                head_size,
            ))?);
            first_head += head_count;
        }
        Tensor::cat(&outputs, 0)?.transpose(0, 1)?.flatten_from(D::Minus2)
    }
}
