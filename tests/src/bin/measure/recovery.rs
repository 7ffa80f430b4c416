//! Four ranks repeat a 4 MiB all-reduce, and one is killed. Measures the time from just before the SIGKILL
//! until all surviving ranks get an error, and until they all complete the next all-reduce.

use std::time::Duration;

use anyhow::Result;
use ringleader::Op;
use ringleader_tests::{Cluster, assert_all_succeed, get_monotonic_micros, get_rank_arguments};
use rustix::process::Signal;

use crate::format_summary;

fn run_rank() -> Result<()> {
    let (killed_rank, memory_gib) = get_rank_arguments::<(usize, usize)>();
    let is_killed_rank = std::env::var("RINGLEADER_RANK")? == killed_rank.to_string();
    let _resident_memory = std::hint::black_box(vec![1u8; if is_killed_rank { memory_gib << 30 } else { 0 }]);
    let (mut comm, mut values) = (ringleader::join()?, vec![0.0f32; 1 << 20]);
    while comm.step(&mut (), |comm, ()| comm.barrier().map(|()| comm.size()))? < 4 {}
    comm.recover(&mut ())?;
    println!("looping");
    while comm.all_reduce(&mut values, Op::Sum).is_ok() {}
    let failure_micros = get_monotonic_micros();
    comm.recover(&mut ())?;
    comm.all_reduce(&mut values, Op::Sum)?;
    let recovery_micros = get_monotonic_micros();
    comm.barrier()?;
    println!("{failure_micros} {recovery_micros}");
    Ok(())
}

/// Measures recovery `round_count` times per layout. The killed rank has `memory_gib` GiB of resident memory.
pub fn measure_recovery(memory_gib: usize, round_count: usize) -> Result<()> {
    for layout in [&[4][..], &[1; 4]] {
        let (cluster, mut times) =
            (Cluster::new(layout.len())?.with_env("RINGLEADER_WORLD_SIZE", "3:4"), [Vec::new(), Vec::new()]);
        for round in 0..round_count {
            let mut ranks = cluster.spawn_job(layout, (round % 4, memory_gib), run_rank)?;
            ranks.iter_mut().try_for_each(|rank| rank.wait_for_line("looping").map(drop))?;
            std::thread::sleep(Duration::from_millis(200 + 3 * round as u64));
            let (mut killed_process, kill_micros) = (ranks.remove(round % 4), get_monotonic_micros());
            killed_process.send_signal(Signal::KILL);
            // Sleep instead of polling, so as not to compete with the surviving ranks for CPU.
            std::thread::sleep(Duration::from_millis(300));
            let outputs = assert_all_succeed(ranks)?;
            for (column, times) in times.iter_mut().enumerate() {
                let timestamps = outputs
                    .iter()
                    .filter_map(|output| output.lines().last()?.split(' ').nth(column)?.parse::<u64>().ok());
                times
                    .extend(timestamps.max().map(|latest_micros| (latest_micros - kill_micros) as f64 / 1e3));
            }
        }
        let [error_summary, recovery_summary] = times.map(format_summary);
        println!(
            "{} host(s), killed rank with {memory_gib} GiB: error {error_summary}; next all-reduce {recovery_summary}",
            layout.len()
        );
    }
    Ok(())
}
