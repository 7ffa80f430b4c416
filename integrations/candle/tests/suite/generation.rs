//! Checks that the `generate` example's tokens are independent of the world size and match transformers.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use libtest_mimic::Trial;
use ringleader_tests::Process;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tempfile::TempDir;

use crate::{launch_job, make_example_command, make_seeded_tensor, make_trial};

const TOKEN_COUNT_FLAG: &str = "--tokens=40";
const TINY_PROMPT: &str = "w5 w77 w3 w100 w42";
const REAL_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const REAL_PROMPT: &str = "The three laws of thermodynamics are";

/// `(query heads, key/value heads, whether the output head is tied to the embedding)`. In the first model,
/// key/value groups span ranks. In the second, the fourth rank gets no head.
const TINY_MODELS: [(usize, usize, bool); 2] = [(9, 3, true), (3, 1, false)];

pub fn list_trials() -> Vec<Trial> {
    let make_slow_trial =
        |name, test: fn() -> Result<()>| make_trial(name, test).with_kind("slow").with_ignored_flag(true);
    vec![
        make_trial("generation::tokens_are_independent_of_world_size", || {
            TINY_MODELS.into_iter().try_for_each(|model| {
                generate_on_all_world_sizes(create_tiny_model(model)?.path(), TINY_PROMPT).map(drop)
            })
        }),
        make_trial(
            "generation::unsupported_prompt_or_config_is_rejected",
            unsupported_prompt_or_config_is_rejected,
        ),
        make_slow_trial("generation::tiny_models_match_transformers", || {
            TINY_MODELS.into_iter().try_for_each(|model| {
                assert_matches_transformers(create_tiny_model(model)?.path(), TINY_PROMPT)
            })
        }),
        make_slow_trial("generation::pretrained_model_matches_transformers", || {
            assert_matches_transformers(REAL_MODEL.as_ref(), REAL_PROMPT)
        }),
    ]
}

/// Writes a Llama model with random weights, whose vocabulary and MLP sizes are not divisible by 2 or 3.
fn create_tiny_model((head_count, key_value_head_count, is_tied): (usize, usize, bool)) -> Result<TempDir> {
    let (vocabulary_size, intermediate_size, head_size, layer_count) = (101, 53, 8, 2);
    let hidden_size = head_count * head_size;
    let mut shapes = vec![
        ("model.embed_tokens".into(), vec![vocabulary_size, hidden_size]),
        ("model.norm".into(), vec![hidden_size]),
    ];
    shapes.extend((!is_tied).then(|| ("lm_head".to_owned(), vec![vocabulary_size, hidden_size])));
    for layer in 0..layer_count {
        let parts = [
            ("input_layernorm", vec![hidden_size]),
            ("self_attn.q_proj", vec![hidden_size, hidden_size]),
            ("self_attn.k_proj", vec![key_value_head_count * head_size, hidden_size]),
            ("self_attn.v_proj", vec![key_value_head_count * head_size, hidden_size]),
            ("self_attn.o_proj", vec![hidden_size, hidden_size]),
            ("post_attention_layernorm", vec![hidden_size]),
            ("mlp.gate_proj", vec![intermediate_size, hidden_size]),
            ("mlp.up_proj", vec![intermediate_size, hidden_size]),
            ("mlp.down_proj", vec![hidden_size, intermediate_size]),
        ];
        shapes.extend(parts.map(|(part, dims)| (format!("model.layers.{layer}.{part}"), dims)));
    }
    let make_weight = |(seed, (name, dims)): (usize, (String, Vec<usize>))| {
        Ok((format!("{name}.weight"), make_seeded_tensor(seed, &dims)?.to_dtype(DType::BF16)?))
    };
    let weights: HashMap<_, _> = shapes.into_iter().enumerate().map(make_weight).collect::<Result<_>>()?;
    let config = json!({
        "model_type": "llama", "hidden_act": "silu", "vocab_size": vocabulary_size, "hidden_size": hidden_size,
        "intermediate_size": intermediate_size, "num_hidden_layers": layer_count, "num_attention_heads": head_count,
        "num_key_value_heads": key_value_head_count, "max_position_embeddings": 64, "rms_norm_eps": 1e-5,
        "rope_theta": 500.0, "tie_word_embeddings": is_tied, "eos_token_id": null,
    });
    let vocabulary: HashMap<_, _> = (0..vocabulary_size).map(|token| (format!("w{token}"), token)).collect();
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "vocab": vocabulary, "unk_token": "w0" },
    });

    let directory = tempfile::tempdir()?;
    candle_core::safetensors::save(&weights, directory.path().join("model.safetensors"))?;
    std::fs::write(directory.path().join("config.json"), config.to_string())?;
    std::fs::write(directory.path().join("tokenizer.json"), tokenizer.to_string())?;
    Ok(directory)
}

#[derive(Deserialize)]
struct GenerateOutput {
    tokens: Vec<u32>,
    #[serde(rename = "figures")]
    metrics: DecodeMetrics,
}

#[derive(Deserialize)]
struct DecodeMetrics {
    weights: Vec<f64>,
}

/// Parses the first JSON object in a process's `output`.
fn parse_json_object<T: DeserializeOwned>(output: &str) -> Result<T> {
    let line = output.lines().find_map(|line| line.get(line.find("{\"")?..));
    Ok(serde_json::from_str(line.with_context(|| format!("expected a JSON object in {output:?}"))?)?)
}

/// Runs `generate` on 1 to 4 ranks, over shared memory and QUIC. Returns the tokens, which must all be equal.
fn generate_on_all_world_sizes(model: &Path, prompt: &str) -> Result<Vec<u32>> {
    let run_generate = |world_size, link| -> Result<GenerateOutput> {
        parse_json_object(
            &launch_job(
                world_size,
                link,
                make_example_command("generate", model)?.args([prompt, TOKEN_COUNT_FLAG, "--json"]),
            )?
            .assert_success()?,
        )
    };
    let baseline = run_generate(1, "auto")?;
    ensure!(
        BTreeSet::from_iter(&baseline.tokens).len() >= 10,
        "expected at least 10 distinct tokens, got {:?}",
        baseline.tokens
    );
    for (world_size, link) in (2..=4).flat_map(|world_size| [(world_size, "auto"), (world_size, "quic")]) {
        let GenerateOutput { tokens, metrics } = run_generate(world_size, link)?;
        ensure!(
            tokens == baseline.tokens,
            "{world_size} ranks on {link} generated {tokens:?}, expected {:?}",
            baseline.tokens
        );
        // Indivisible heads and replicated key/value heads make shards slightly larger than an even split.
        let limit = baseline.metrics.weights[0] * (1.0 / world_size as f64 + 0.15);
        ensure!(
            metrics.weights.iter().all(|&weight_count| weight_count < limit),
            "expected fewer than {limit} weights per rank, got {:?}",
            metrics.weights
        );
    }
    Ok(baseline.tokens)
}

fn assert_matches_transformers(model: &Path, prompt: &str) -> Result<()> {
    #[derive(Deserialize)]
    struct Reference {
        directory: PathBuf,
        tokens: Vec<u32>,
    }
    let mut command = Command::new("python3");
    command
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference.py"))
        .arg(model)
        .args([prompt, TOKEN_COUNT_FLAG]);
    // The timeout allows for downloading the model.
    let (_, output) = Process::spawn_command(command)?.wait_for_exit_within(Duration::from_secs(900))?;
    let reference: Reference = parse_json_object(&output)?;
    let tokens = generate_on_all_world_sizes(&reference.directory, prompt)?;
    ensure!(
        tokens == reference.tokens,
        "got {tokens:?}, expected transformers' tokens {:?}",
        reference.tokens
    );
    Ok(())
}

fn unsupported_prompt_or_config_is_rejected() -> Result<()> {
    let model = create_tiny_model(TINY_MODELS[0])?;
    let run_generate = |prompt, token_count_flag| {
        launch_job(
            1,
            "auto",
            make_example_command("generate", model.path())?.args([prompt, token_count_flag]),
        )
    };
    run_generate("", TOKEN_COUNT_FLAG)?.assert_failure_contains(&["the prompt is empty"])?;
    run_generate(TINY_PROMPT, "--tokens=60")?
        .assert_failure_contains(&["65 tokens, but max_position_embeddings is 64"])?;
    let path = model.path().join("config.json");
    let mut config: serde_json::Value = parse_json_object(&std::fs::read_to_string(&path)?)?;
    config["rope_scaling"] = json!({ "rope_type": "llama3", "factor": 8.0 });
    std::fs::write(path, config.to_string())?;
    run_generate(TINY_PROMPT, TOKEN_COUNT_FLAG)?
        .assert_failure_contains(&["rope_type is \"llama3\""])
        .map(drop)
}
