//! Measures decoding throughput, communication time and per-rank memory use.

use std::time::Instant;

use anyhow::{Context, Result};
use ringleader::{Communicator, Op};
use serde::Serialize;

/// Measures the total decoding time and the duration of each collective.
pub struct DecodeTimer {
    start_time: Instant,
    collective_seconds: Vec<f64>,
}

#[derive(Serialize)]
pub struct DecodeMetrics {
    tokens_per_second: f64,
    /// Communication time without waiting: each collective counts with its minimum duration over all ranks.
    communication_percent: f64,
    /// Each rank's total time in collectives, including waiting for peers.
    with_waits_percent: Vec<f64>,
    /// The number of elements in each rank's weight shards.
    weights: Vec<u64>,
    /// Each rank's peak resident memory.
    peak_mib: Vec<u64>,
}

impl DecodeTimer {
    pub fn start_timing() -> Self {
        Self { start_time: Instant::now(), collective_seconds: Vec::new() }
    }

    pub fn time_collective<T>(&mut self, collective: impl FnOnce() -> T) -> T {
        let start_time = Instant::now();
        let result = collective();
        self.collective_seconds.push(start_time.elapsed().as_secs_f64());
        result
    }

    /// Stops timing and gathers the metrics of all ranks. Every rank must call it.
    pub fn gather_metrics(
        mut self,
        token_count: usize,
        weight_count: usize,
        comm: &Communicator,
    ) -> Result<DecodeMetrics> {
        let elapsed = self.start_time.elapsed().as_secs_f64();
        let to_percent = |seconds: &[f64]| 100.0 * seconds.iter().sum::<f64>() / elapsed;
        let with_waits_percent = comm.all_gather_uneven(&[to_percent(&self.collective_seconds)])?.0;
        comm.all_reduce(&mut self.collective_seconds, Op::Min)?;
        Ok(DecodeMetrics {
            tokens_per_second: token_count as f64 / elapsed,
            communication_percent: to_percent(&self.collective_seconds),
            with_waits_percent,
            weights: comm.all_gather_uneven(&[weight_count as u64])?.0,
            peak_mib: comm.all_gather_uneven(&[read_peak_mib()?])?.0,
        })
    }
}

fn read_peak_mib() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .context("/proc/self/status has no VmHWM line")?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? / 1024)
}
