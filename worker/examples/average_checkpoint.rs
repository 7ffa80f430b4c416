//! Rank 0 reads a safetensors checkpoint and broadcasts it. Every rank perturbs its copy, the ranks
//! average them, and each checks the result against a local computation.
//!
//! ```sh
//! curl -LO https://huggingface.co/distilbert/distilgpt2/resolve/main/model.safetensors
//! cargo build --release -p ringleader-cli -p ringleader --bins --examples
//! target/release/ringleader run -n 3 -- target/release/examples/average_checkpoint model.safetensors
//! ```

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ringleader::{Op, bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("usage: average_checkpoint FILE.safetensors")?;
    let comm = ringleader::join()?;

    let mut file_bytes = if comm.rank() == 0 {
        std::fs::read(&path).with_context(|| format!("cannot read {path}"))?
    } else {
        Vec::new()
    };
    comm.broadcast_uneven(&mut file_bytes, 0)?;
    let mut tensors = SafeTensors::deserialize(&file_bytes)
        .with_context(|| format!("{path} is not a valid safetensors file"))?
        .tensors();
    tensors.sort_by(|(a, _), (b, _)| a.cmp(b));
    let originals: Vec<_> = tensors.iter().filter_map(|(_, tensor)| read_weights(tensor)).collect();

    let perturb_tensor = |weights: &Vec<f32>| {
        weights
            .iter()
            .enumerate()
            .map(|(index, &weight)| perturb_weight(weight, index, comm.rank()))
            .collect()
    };
    let mut averages: Vec<Vec<f32>> = originals.iter().map(perturb_tensor).collect();
    comm.barrier()?;
    let started_at = Instant::now();
    comm.all_reduce_many(&mut averages, Op::Mean)?;
    let elapsed = started_at.elapsed();

    for (original, average) in originals.iter().zip(&averages) {
        for (index, (&weight, &actual)) in original.iter().zip(average).enumerate() {
            let sum: f64 = (0..comm.size()).map(|rank| f64::from(perturb_weight(weight, index, rank))).sum();
            let expected = (sum / comm.size() as f64) as f32;
            // Each addition in f32 may round.
            let tolerance = comm.size() as f32 * f32::EPSILON * (weight.abs() + NOISE_AMPLITUDE);
            ensure!(
                actual == expected || (actual - expected).abs() <= tolerance || !weight.is_finite(),
                "weight {index}: expected {expected}, got {actual}"
            );
        }
    }
    let weight_count: usize = averages.iter().map(Vec::len).sum();
    println!(
        "rank {}: {} tensors, {weight_count} weights, averaged in {elapsed:.1?}, match the local computation",
        comm.rank(),
        averages.len()
    );
    Ok(comm.close()?)
}

const NOISE_AMPLITUDE: f32 = 0.01;

fn perturb_weight(weight: f32, index: usize, rank: usize) -> f32 {
    weight + NOISE_AMPLITUDE * (((index + 1) * (2 * rank + 3) % 101) as f32 / 50.0 - 1.0)
}

/// Returns the elements of `tensor` as `f32`, or `None` for other dtypes, such as masks and position ids.
fn read_weights(tensor: &TensorView<'_>) -> Option<Vec<f32>> {
    let bytes = tensor.data();
    match tensor.dtype() {
        Dtype::F32 => Some(bytes.as_chunks().0.iter().map(|&element| f32::from_le_bytes(element)).collect()),
        Dtype::F16 => {
            Some(bytes.as_chunks().0.iter().map(|&element| f16::from_le_bytes(element).to_f32()).collect())
        }
        Dtype::BF16 => {
            Some(bytes.as_chunks().0.iter().map(|&element| bf16::from_le_bytes(element).to_f32()).collect())
        }
        _ => None,
    }
}
