//! Benchmarks that `ringleader bench` does not cover: launch, recovery, zones and coordinator scale.
//!
//! ```sh
//! cargo build --release -p ringleader-cli -p ringleader-tests --bins
//! target/release/measure launch recovery recovery-8gib zones scale
//! ```

mod recovery;
mod scale;

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use ringleader_tests::{Cluster, Network, TOKEN, assert_all_succeed, get_binary_path, make_rank_command};

fn main() -> Result<()> {
    ringleader_tests::run_rank_if_requested();
    std::env::args().skip(1).try_for_each(|name| match name.as_str() {
        "launch" => measure_launch(),
        "recovery" => recovery::measure_recovery(0, 15),
        "recovery-8gib" => recovery::measure_recovery(8, 3),
        "zones" => measure_zones(),
        "scale" => [1000, 4000, 10_000].into_iter().try_for_each(scale::measure_scale),
        argument => match argument.strip_prefix("scale=") {
            Some(rank_count) => scale::measure_scale(rank_count.parse()?),
            None => bail!(
                "expected launch, recovery, recovery-8gib, zones, scale or scale=RANKS, got {argument:?}"
            ),
        },
    })
}

/// Formats the median and the maximum of `millis`.
fn format_summary(mut millis: Vec<f64>) -> String {
    millis.sort_by(f64::total_cmp);
    format!("median {:.1} ms, worst {:.1} ms", millis[millis.len() / 2], millis[millis.len() - 1])
}

fn measure_launch() -> Result<()> {
    let rank = make_rank_command(|| Ok(ringleader::join()?.barrier()?), ());
    let mut command = Command::new(get_binary_path("ringleader"));
    command
        .args(["run", "-n", "4", "--"])
        .arg(rank.get_program())
        .args(rank.get_args())
        .env("RINGLEADER_TOKEN", TOKEN);
    let time_launch = |_| {
        let start_time = Instant::now();
        ensure!(command.status()?.success());
        Ok(start_time.elapsed().as_secs_f64() * 1e3)
    };
    println!(
        "run -n 4, join, barrier and exit: {}",
        format_summary((0..31).map(time_launch).collect::<Result<_>>()?)
    );
    Ok(())
}

/// Ranks alternate between two sites, which are connected by a link of 200 Mbit/s in each direction.
fn measure_zones() -> Result<()> {
    let network = Network::new(4)?;
    network.split_sites()?;
    network.switch.run_script(
        "for end in east west; do tc qdisc add dev $end root tbf rate 200mbit burst 128k latency 50ms; done",
    )?;
    let (cluster, mut times) = (Cluster::from_network(Some(network))?, [Vec::new(), Vec::new()]);
    for round in 0..6 {
        let make_command = |rank: usize| {
            let mut command = Command::new(get_binary_path("ringleader"));
            command
                .args(["bench", "--sizes", "8M", "--json"])
                .envs((round % 2 == 1).then_some(("RINGLEADER_ZONE", ["east", "west"][rank % 2])));
            command
        };
        let row: serde_json::Value =
            serde_json::from_str(&assert_all_succeed(cluster.spawn_job_with(&[1; 4], make_command)?)?[0])?;
        times[round % 2].extend(row["time_us"].as_f64().map(|micros| micros / 1e3));
    }
    let [in_rank_order, by_zone] = times.map(format_summary);
    println!("all-reduce of 8 MiB over two sites: in rank order {in_rank_order}; with zones {by_zone}");
    Ok(())
}
