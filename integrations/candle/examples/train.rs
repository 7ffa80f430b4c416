//! Data-parallel training of a small network that classifies the points of three spirals.
//!
//! ```sh
//! ringleader run -n 3 -- train
//! ```
//!
//! Each step's batch is sharded across the ranks, so the world size affects the result only through
//! floating-point rounding.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Activation, Optimizer, SGD, VarBuilder, VarMap, linear, loss};
use clap::Parser;
use ringleader::Op;
use ringleader_candle::{Collectives, average_gradients, broadcast_variables, share};

const BATCH_SIZE: usize = 100;
const CLASS_COUNT: u32 = 3;
const HIDDEN_SIZE: usize = 32;
const LEARNING_RATE: f64 = 0.1;

/// Trains a small network with data parallelism.
#[derive(Parser)]
struct Args {
    /// The number of steps.
    #[arg(long, default_value_t = 1000)]
    steps: u64,
    /// A safetensors file with rank 0's initial weights. The default is random initialisation.
    #[arg(long)]
    load: Option<PathBuf>,
    /// The safetensors file to which rank 0 writes the final weights.
    #[arg(long)]
    save: Option<PathBuf>,
}

/// Returns the points of `step` and their class labels.
fn generate_batch(step: u64) -> Result<(Tensor, Tensor)> {
    let mut random = fastrand::Rng::with_seed(step);
    let generate_point = |_| {
        let (class, radius) = (random.u32(..CLASS_COUNT), 0.2 + 2.0 * random.f32());
        let angle = 1.5 * radius + class as f32 * std::f32::consts::TAU / CLASS_COUNT as f32;
        ([radius * angle.cos(), radius * angle.sin()], class)
    };
    let (points, classes): (Vec<_>, Vec<_>) = (0..BATCH_SIZE).map(generate_point).unzip();
    Ok((
        Tensor::from_slice(points.as_flattened(), (BATCH_SIZE, 2), &Device::Cpu)?,
        Tensor::new(classes, &Device::Cpu)?,
    ))
}

pub fn main() -> Result<()> {
    let args = Args::parse();
    let comm = ringleader::join()?;
    ensure!(
        comm.size() <= BATCH_SIZE,
        "the world size must be at most the batch size {BATCH_SIZE}, got {}",
        comm.size()
    );

    let mut variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let model = candle_nn::seq()
        .add(linear(2, HIDDEN_SIZE, builder.pp("input"))?)
        .add(Activation::Silu)
        .add(linear(HIDDEN_SIZE, HIDDEN_SIZE, builder.pp("hidden"))?)
        .add(Activation::Silu)
        .add(linear(HIDDEN_SIZE, CLASS_COUNT as usize, builder.pp("output"))?);
    if let Some(path) = args.load.filter(|_| comm.rank() == 0) {
        variables.load(path)?;
    }
    broadcast_variables(&comm, &variables, 0)?;

    let mut optimizer = SGD::new(variables.all_vars(), LEARNING_RATE)?;
    let local_range = share(BATCH_SIZE, &comm);
    // Weight the loss by shard size, so that the mean over ranks equals the mean over the batch.
    let weight = (local_range.len() * comm.size()) as f64 / BATCH_SIZE as f64;
    for step in 1..=args.steps {
        let (points, classes) = generate_batch(step)?;
        let logits = model.forward(&points.narrow(0, local_range.start, local_range.len())?)?;
        let loss =
            (loss::cross_entropy(&logits, &classes.narrow(0, local_range.start, local_range.len())?)?
                * weight)?;
        let mut gradients = loss.backward()?;
        average_gradients(&comm, &variables, &mut gradients)?;
        optimizer.step(&gradients)?;

        if step == 1 || step % 100 == 0 {
            let loss = loss.detach().all_reduce(&comm, Op::Mean)?.to_scalar::<f32>()?;
            if comm.rank() == 0 {
                println!("step {step} loss {loss:.6}");
            }
        }
    }
    if let Some(path) = args.save.filter(|_| comm.rank() == 0) {
        variables.save(path)?;
    }
    Ok(comm.close()?)
}
