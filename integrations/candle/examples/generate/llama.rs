//! A tensor-parallel Llama model. Each token needs two all-reduces per layer, one all-reduce for its
//! embedding, and one all-gather to select the next token.

use candle_core::{Module, Result, Tensor};
use candle_nn::RmsNorm;
use ringleader::Communicator;
use ringleader_candle::{Checkpoint, ColumnParallel, RowParallel, Vocabulary};

use super::attention::{Attention, PositionEncoding};
use super::config::Config;
use super::report::DecodeTimer;

struct DecoderLayer {
    attention_norm: RmsNorm,
    attention: Attention,
    output: RowParallel,
    feed_forward_norm: RmsNorm,
    gate: ColumnParallel,
    up: ColumnParallel,
    down: RowParallel,
}

fn load_norm(checkpoint: &Checkpoint, name: &str, config: &Config) -> Result<RmsNorm> {
    Ok(RmsNorm::new(checkpoint.tensor(&format!("{name}.weight"))?, config.rms_norm_eps.into()))
}

impl DecoderLayer {
    fn load_weights(
        checkpoint: &Checkpoint,
        index: usize,
        config: &Config,
        comm: &Communicator,
    ) -> Result<Self> {
        let format_name = |part| format!("model.layers.{index}.{part}");
        Ok(Self {
            attention_norm: load_norm(checkpoint, &format_name("input_layernorm"), config)?,
            attention: Attention::load_weights(checkpoint, &format_name("self_attn"), config, comm)?,
            output: RowParallel::load(
                checkpoint,
                &format_name("self_attn.o_proj"),
                config.get_head_size(),
                comm,
            )?,
            feed_forward_norm: load_norm(checkpoint, &format_name("post_attention_layernorm"), config)?,
            gate: ColumnParallel::load(checkpoint, &format_name("mlp.gate_proj"), 1, comm)?,
            up: ColumnParallel::load(checkpoint, &format_name("mlp.up_proj"), 1, comm)?,
            down: RowParallel::load(checkpoint, &format_name("mlp.down_proj"), 1, comm)?,
        })
    }

    /// Calls `RowParallel`'s `partial` and `combine` separately, so that `timer` measures only communication.
    fn forward(
        &mut self,
        hidden: &Tensor,
        positions: &PositionEncoding,
        timer: &mut DecodeTimer,
    ) -> Result<Tensor> {
        let attended = self.attention.forward(&self.attention_norm.forward(hidden)?, positions)?;
        let partial = self.output.partial(&attended)?;
        let hidden = (hidden + timer.time_collective(|| self.output.combine(&partial))?)?;

        let input = self.feed_forward_norm.forward(&hidden)?;
        let partial = self.down.partial(&(self.gate.forward(&input)?.silu()? * self.up.forward(&input)?)?)?;
        hidden + timer.time_collective(|| self.down.combine(&partial))?
    }

    fn get_weight_shards(&self) -> [&Tensor; 7] {
        let Attention { query, key, value, .. } = &self.attention;
        let [query, key, value, gate, up] =
            [query, key, value, &self.gate, &self.up].map(ColumnParallel::weight);
        [query, key, value, self.output.weight(), gate, up, self.down.weight()]
    }
}

pub struct Llama<'a> {
    config: &'a Config,
    embedding: Vocabulary,
    layers: Vec<DecoderLayer>,
    final_norm: RmsNorm,
    /// `None` if the output head is tied to `embedding`.
    head: Option<Vocabulary>,
    cached_token_count: usize,
}

impl<'a> Llama<'a> {
    pub fn load_weights(checkpoint: &Checkpoint, config: &'a Config, comm: &Communicator) -> Result<Self> {
        let load_layer = |index| DecoderLayer::load_weights(checkpoint, index, config, comm);
        Ok(Self {
            config,
            embedding: Vocabulary::load(checkpoint, "model.embed_tokens", comm)?,
            layers: (0..config.num_hidden_layers).map(load_layer).collect::<Result<_>>()?,
            final_norm: load_norm(checkpoint, "model.norm", config)?,
            head: (!config.tie_word_embeddings)
                .then(|| Vocabulary::load(checkpoint, "lm_head", comm))
                .transpose()?,
            cached_token_count: 0,
        })
    }

    /// Appends `tokens` to the context, and returns the next token with the highest logit.
    pub fn predict_next_token(&mut self, tokens: &[u32], timer: &mut DecodeTimer) -> Result<u32> {
        let mut hidden = timer.time_collective(|| self.embedding.embed(tokens))?;
        let positions =
            PositionEncoding::new(self.config, self.cached_token_count, tokens.len(), hidden.device())?;
        self.cached_token_count += tokens.len();
        for layer in &mut self.layers {
            hidden = layer.forward(&hidden, &positions, timer)?;
        }
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        let logits =
            head.own_logits(&self.final_norm.forward(&hidden.narrow(0, tokens.len() - 1, 1)?)?)?;
        Ok(timer.time_collective(|| head.argmax(&logits))?[0])
    }

    /// Returns the number of elements in this rank's weight shards.
    pub fn count_local_weights(&self) -> usize {
        let vocabularies = self.head.iter().chain([&self.embedding]).map(Vocabulary::weight);
        self.layers
            .iter()
            .flat_map(DecoderLayer::get_weight_shards)
            .chain(vocabularies)
            .map(Tensor::elem_count)
            .sum()
    }
}
