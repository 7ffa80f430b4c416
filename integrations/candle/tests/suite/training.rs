//! Checks that the `train` example produces the same weights on several ranks as on one.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, safetensors};
use libtest_mimic::Trial;

use crate::{assert_close, launch_job, make_example_command, make_trial};

pub fn list_trials() -> Vec<Trial> {
    vec![make_trial("training::multi_rank_weights_match_single_rank", multi_rank_weights_match_single_rank)]
}

/// Trains for 200 steps from `initial_path`, saves to `output_path`, and returns the first and last loss.
fn run_training(
    world_size: usize,
    link: &str,
    initial_path: &Path,
    output_path: &Path,
) -> Result<(f64, f64)> {
    let mut command = make_example_command("train", "--steps=200")?;
    command.arg("--load").arg(initial_path).arg("--save").arg(output_path);
    let output = launch_job(world_size, link, &command)?.assert_success()?;
    let losses: Vec<f64> =
        output.lines().filter_map(|line| line.split_once(" loss ")?.1.parse().ok()).collect();
    losses.first().copied().zip(losses.last().copied()).context(output)
}

fn multi_rank_weights_match_single_rank() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let [initial_path, single_rank_path, multi_rank_path] =
        ["initial", "single_rank", "multi_rank"].map(|name| directory.path().join(name));
    // Run 0 steps to get the variable names and shapes, then replace the values with deterministic ones.
    launch_job(1, "auto", make_example_command("train", "--steps=0")?.arg("--save").arg(&initial_path))?
        .assert_success()?;
    let mut weights = safetensors::load(&initial_path, &Device::Cpu)?;
    for (name, weight) in &mut weights {
        *weight = (crate::make_seeded_tensor(name.len(), weight.dims())? * 0.5)?;
    }
    safetensors::save(&weights, &initial_path)?;

    let (first_loss, last_loss) = run_training(1, "auto", &initial_path, &single_rank_path)?;
    ensure!(
        last_loss < first_loss / 4.0,
        "expected the loss to fall by a factor of 4, but it went from {first_loss} to {last_loss}"
    );
    let expected = safetensors::load(&single_rank_path, &Device::Cpu)?;
    for (world_size, link) in [(2, "auto"), (3, "auto"), (3, "quic")] {
        run_training(world_size, link, &initial_path, &multi_rank_path)?;
        let actual = safetensors::load(&multi_rank_path, &Device::Cpu)?;
        expected.iter().try_for_each(|(name, weight)| assert_close(&actual[name], weight, 1e-5))?;
    }
    Ok(())
}
