//! The measurement method for benchmarks of collectives.
//!
//! Each rank rewrites its input before every call, and only the call is timed. The result is the slowest
//! rank's mean over many calls, after a warm-up. Outputs are verified outside the timed region.

use std::time::{Duration, Instant};

use anyhow::Result;
use ringleader::{Communicator, Op};

const MIN_CALL_COUNT: usize = 3;

/// A collective call on generated input whose expected result is known.
pub trait TimedWorkload {
    /// Rewrites the entire input for `round`. An unmodified buffer would stay in the peer core's cache.
    fn fill_input(&mut self, round: usize) -> Result<()>;

    /// Runs the collective once on `comm`.
    fn run_collective(&mut self, comm: &Communicator) -> Result<()>;

    /// Returns the number of elements in the last result that differ from their expected values.
    fn count_mismatches(&mut self) -> Result<u64>;
}

/// Runs `workload` for about `target_duration`. Returns the seconds per call, and the mismatch count summed
/// over all ranks. If `has_root` is true, a barrier precedes each call so that calls cannot overlap.
pub fn measure_workload(
    comm: &Communicator,
    workload: &mut impl TimedWorkload,
    has_root: bool,
    target_duration: Duration,
) -> Result<(f64, u64)> {
    let (mut round, mut mismatch_count) = (0, [0]);
    // Returns the seconds in the timed calls and the total elapsed seconds, each maximized over all ranks.
    let mut run_batch = |call_count: usize| {
        comm.barrier()?;
        let (batch_start, mut call_duration) = (Instant::now(), Duration::ZERO);
        for _ in 0..call_count {
            round += 1;
            workload.fill_input(round)?;
            if has_root {
                comm.barrier()?;
            }
            let call_start = Instant::now();
            workload.run_collective(comm)?;
            call_duration += call_start.elapsed();
        }
        let mut seconds = [call_duration.as_secs_f64(), batch_start.elapsed().as_secs_f64()];
        comm.all_reduce(&mut seconds, Op::Max)?;
        mismatch_count[0] += workload.count_mismatches()?;
        anyhow::Ok(seconds)
    };
    // Warm up, doubling `call_count` until a batch lasts long enough to estimate the time per call.
    let mut call_count = 1;
    let seconds_per_call = loop {
        let [_, seconds] = run_batch(call_count)?;
        if seconds >= target_duration.as_secs_f64() / 8.0 {
            break seconds / call_count as f64;
        }
        call_count *= 2;
    };
    let call_count = ((target_duration.as_secs_f64() / seconds_per_call) as usize).max(MIN_CALL_COUNT);
    let seconds = run_batch(call_count)?[0] / call_count as f64;
    comm.all_reduce(&mut mismatch_count, Op::Sum)?;
    Ok((seconds, mismatch_count[0]))
}
