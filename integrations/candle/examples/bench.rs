//! Times `all_reduce_in_place` on f32 tensors for `bench/run`, as `ringleader bench --json` times buffers.

use std::time::Duration;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use clap::Parser;
use ringleader::{Communicator, Op};
use ringleader_candle::Collectives;
use ringleader_cli::timing::{TimedWorkload, measure_workload};

/// Element `i` of rank `r` in round `k` is `(i + k) % PATTERN_PERIOD + r`.
const PATTERN_PERIOD: usize = 251;
const FILL_CHUNK_ELEMENTS: usize = 16 * PATTERN_PERIOD;

/// Runs one rank of the job that the `RINGLEADER_` environment variables specify.
#[derive(Parser)]
struct Args {
    /// The tensor sizes, in bytes.
    #[arg(long, value_delimiter = ',')]
    sizes: Vec<usize>,
    /// The approximate measurement time for each size.
    #[arg(long)]
    seconds: f64,
}

struct AllReduceWorkload {
    tensor: Tensor,
    pattern: Tensor,
    world_size: usize,
    round: usize,
}

impl TimedWorkload for AllReduceWorkload {
    fn fill_input(&mut self, round: usize) -> Result<()> {
        self.round = round;
        let count = self.tensor.elem_count();
        for start in (0..count).step_by(FILL_CHUNK_ELEMENTS) {
            self.tensor.slice_set(
                &self.pattern.narrow(0, round % PATTERN_PERIOD, FILL_CHUNK_ELEMENTS.min(count - start))?,
                0,
                start,
            )?;
        }
        Ok(())
    }

    fn run_collective(&mut self, comm: &Communicator) -> Result<()> {
        Ok(self.tensor.all_reduce_in_place(comm, Op::Sum)?)
    }

    fn count_mismatches(&mut self) -> Result<u64> {
        let get_expected_sum = |index: usize| {
            (index % PATTERN_PERIOD * self.world_size + (0..self.world_size).sum::<usize>()) as f32
        };
        let sums = self.tensor.to_vec1::<f32>()?.into_iter().zip(self.round..);
        Ok(sums.filter(|&(actual, index)| actual != get_expected_sum(index)).count() as u64)
    }
}

fn main() -> Result<()> {
    let (args, comm) = (Args::parse(), ringleader::join()?);
    let pattern = Tensor::from_iter(
        (0..PATTERN_PERIOD + FILL_CHUNK_ELEMENTS).map(|index| (index % PATTERN_PERIOD + comm.rank()) as f32),
        &Device::Cpu,
    )?;
    for count in args.sizes.iter().map(|bytes| bytes.div_ceil(4)) {
        let tensor = Tensor::zeros(count, DType::F32, &Device::Cpu)?;
        let mut workload =
            AllReduceWorkload { tensor, pattern: pattern.clone(), world_size: comm.size(), round: 0 };
        let (seconds, mismatch_count) =
            measure_workload(&comm, &mut workload, false, Duration::from_secs_f64(args.seconds))?;
        let links: Vec<_> = comm.status().links.iter().map(ToString::to_string).collect();
        let row = serde_json::json!({
            "op": "all_reduce", "dtype": "f32", "bytes": 4 * count, "world": comm.size(),
            "time_us": seconds * 1e6, "wrong": mismatch_count, "links": links,
        });
        if comm.rank() == 0 {
            println!("{row}");
        }
    }
    Ok(comm.close()?)
}
