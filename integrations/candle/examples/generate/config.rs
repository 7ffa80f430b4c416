//! The fields of a Llama checkpoint's `config.json` that this example uses.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    hidden_act: String,
    hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    rope_theta: Option<f32>,
    /// Older files have `rope_scaling` and `rope_theta`, and newer ones `rope_parameters`.
    #[serde(alias = "rope_scaling")]
    rope_parameters: Option<RopeParameters>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    eos_token_id: Option<TokenIds>,
}

#[derive(Deserialize)]
struct RopeParameters {
    #[serde(alias = "type")]
    rope_type: String,
    rope_theta: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIds {
    Single(u32),
    Multiple(Vec<u32>),
}

impl Config {
    /// Parses the file at `path`. Rejects unsupported settings, which would produce incorrect results.
    pub fn read_file(path: &Path) -> Result<Self> {
        let parse_file = || anyhow::Ok(serde_json::from_slice::<Self>(&std::fs::read(path)?)?);
        let config = parse_file().with_context(|| format!("cannot read {}", path.display()))?;
        let rope = config.rope_parameters.as_ref().map_or("default", |rope| &rope.rope_type);
        for (setting, value, supported) in [
            ("model_type", &*config.model_type, "llama"),
            ("hidden_act", &*config.hidden_act, "silu"),
            ("rope_type", rope, "default"),
        ] {
            ensure!(value == supported, "{setting} is {value:?}, but only {supported:?} is supported");
        }
        let (head_count, key_value_head_count) =
            (config.num_attention_heads, config.get_key_value_head_count());
        ensure!(
            head_count > 0 && head_count.is_multiple_of(key_value_head_count),
            "num_attention_heads must be a positive multiple of num_key_value_heads ({key_value_head_count}), got {head_count}"
        );
        Ok(config)
    }

    pub fn get_head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn get_key_value_head_count(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn get_rope_theta(&self) -> f32 {
        self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(10_000.0)
    }

    pub fn is_eos_token(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Some(TokenIds::Single(eos_token)) => *eos_token == token,
            Some(TokenIds::Multiple(eos_tokens)) => eos_tokens.contains(&token),
            None => false,
        }
    }
}
