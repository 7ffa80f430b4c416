//! Tensor-parallel greedy text generation with a Llama checkpoint, on any number of ranks.
//!
//! ```sh
//! ringleader run -n 3 -- generate MODEL_DIRECTORY "The capital of France is"
//! ```

mod attention;
mod config;
mod llama;
mod report;

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use candle_core::{DType, Device};
use clap::Parser;
use ringleader_candle::Checkpoint;
use tokenizers::Tokenizer;

use config::Config;
use llama::Llama;
use report::DecodeTimer;

/// Generates a continuation of a prompt, with the model's weights sharded across ranks.
#[derive(Parser)]
struct Args {
    /// A directory with config.json, tokenizer.json and the weights as safetensors.
    model: PathBuf,
    /// The text to continue.
    prompt: String,
    /// The maximum number of tokens to generate.
    #[arg(long, default_value = "64")]
    tokens: std::num::NonZeroUsize,
    /// Print the text, its tokens and the performance metrics as one JSON object.
    #[arg(long)]
    json: bool,
}

pub fn main() -> Result<()> {
    // Outside the thread pool, each norm, rotary embedding and softmax would block on waking a pool thread.
    candle_core::utils::with_threadpool(|| generate_text(Args::parse()))
}

fn generate_text(args: Args) -> Result<()> {
    let config = Config::read_file(&args.model.join("config.json"))?;
    let tokenizer = args.model.join("tokenizer.json");
    let tokenizer = Tokenizer::from_file(&tokenizer)
        .map_err(|error| anyhow!("cannot read {}: {error}", tokenizer.display()))?;
    let prompt = tokenizer.encode(args.prompt, true).map_err(anyhow::Error::from_boxed)?.get_ids().to_vec();
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let (total_tokens, max_tokens) =
        (args.tokens.get().saturating_add(prompt.len()), config.max_position_embeddings);
    ensure!(
        total_tokens <= max_tokens,
        "the prompt and --tokens total {total_tokens} tokens, but max_position_embeddings is {max_tokens}"
    );

    let comm = ringleader::join()?;
    let mut model =
        Llama::load_weights(&Checkpoint::open(&args.model, DType::F32, &Device::Cpu)?, &config, &comm)?;

    let mut last_token = model.predict_next_token(&prompt, &mut DecodeTimer::start_timing())?;
    let (mut tokens, mut timer) = (vec![last_token], DecodeTimer::start_timing());
    while tokens.len() < args.tokens.get() && !config.is_eos_token(last_token) {
        last_token = model.predict_next_token(&[last_token], &mut timer)?;
        tokens.push(last_token);
    }
    let metrics = timer.gather_metrics(tokens.len() - 1, model.count_local_weights(), &comm)?;

    if comm.rank() == 0 {
        let text = tokenizer.decode(&tokens, true).map_err(anyhow::Error::from_boxed)?;
        match args.json {
            true => println!("{}", serde_json::json!({ "text": text, "tokens": tokens, "figures": metrics })),
            false => println!("{text}"),
        }
    }
    Ok(comm.close()?)
}
