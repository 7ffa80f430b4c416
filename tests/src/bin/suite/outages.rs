//! Tests of jobs that continue during a coordinator outage.

use std::time::Duration;

use anyhow::{Result, ensure};
use ringleader_tests::{Cluster, assert_all_succeed, wait_until};
use rustix::process::Signal;

use crate::elastic::{start_workers, wait_for_common_epoch};
use crate::failures::{
    assert_survivors_report_death, make_signal_sender, run_all_reduce_loop, wait_for_progress,
};
use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    tests.add_test("calls_continue_and_job_is_rebuilt", || calls_continue_and_job_is_rebuilt(3));
    tests.add_slow_test("calls_continue_during_60_second_outage", || calls_continue_and_job_is_rebuilt(60));
    tests.add_layout_tests(
        "killed_rank_is_reported_without_coordinator",
        &[&[4], &[2, 2], &[3, 1, 2]],
        killed_rank_is_reported_without_coordinator,
    );
    tests.add_layout_tests(
        "job_recovers_from_rank_failure_during_outage",
        &[&[2], &[1; 3]],
        job_recovers_from_rank_failure_during_outage,
    );
    add_tests!(tests: rank_from_stale_epoch_is_rejected, workers_reconnect_after_coordinator_host_failure,
        groups_are_created_without_coordinator);
}

fn calls_continue_and_job_is_rebuilt(seconds: u64) -> Result<()> {
    let mut cluster = Cluster::new(2)?.with_env("RINGLEADER_DEAD_AFTER", "2s");
    let mut ranks = cluster.spawn_job(&[2, 2], (), run_all_reduce_loop)?;
    wait_for_progress(&mut ranks)?;
    cluster.kill_coordinator();
    std::thread::sleep(Duration::from_secs(seconds));
    wait_for_progress(&mut ranks)?;
    cluster.start_coordinator()?;
    cluster.coordinator.as_mut().unwrap().wait_for_line("rebuilding epoch 1")?;
    std::thread::sleep(Duration::from_secs(5));
    // Reporting a stopped rank requires the coordinator to have rebuilt the job.
    assert_survivors_report_death(ranks, 2, make_signal_sender(Signal::STOP), "silent")
}

fn killed_rank_is_reported_without_coordinator(layout: &[usize]) -> Result<()> {
    // Rank 0 runs its host's segment server and, in small calls, is the host's only link to other hosts.
    for failed_rank in [0, 2] {
        let mut cluster = Cluster::new(layout.len())?.with_env("RINGLEADER_DEAD_AFTER", 600);
        let ranks = cluster.spawn_job(layout, (), run_all_reduce_loop)?;
        let kill_coordinator_and_rank = |rank: &mut _| {
            cluster.kill_coordinator();
            make_signal_sender(Signal::KILL)(rank)
        };
        assert_survivors_report_death(ranks, failed_rank, kill_coordinator_and_rank, "connection closed")?;
    }
    Ok(())
}

fn job_recovers_from_rank_failure_during_outage(layout: &[usize]) -> Result<()> {
    let mut cluster = Cluster::new(layout.len())?.with_env("RINGLEADER_WORLD_SIZE", "1:3");
    let mut ranks = start_workers(&cluster, &Cluster::assign_hosts(layout))?;
    cluster.kill_coordinator();
    drop(ranks.remove(0));
    let joiner = cluster.spawn_cli(0, crate::elastic::WORKER_ARGUMENTS)?;
    std::thread::sleep(Duration::from_secs(1));
    cluster.start_coordinator()?;
    ranks.push(joiner);
    let line = wait_for_common_epoch(&mut ranks)?;
    ensure!(!line.contains("epoch=1 "), "the joiner started a new job: {line}");
    Ok(())
}

fn rank_from_stale_epoch_is_rejected() -> Result<()> {
    let mut cluster = Cluster::new(3)?.with_env("RINGLEADER_WORLD_SIZE", "1:3");
    let mut ranks = start_workers(&cluster, &[0, 1, 2])?;
    // Rank 2 never receives its eviction message, and the coordinator restarts before the rank reconnects.
    cluster.get_host(2).drop_incoming_packets("")?;
    cluster.get_host(2).run_script("ip link set eth0 down")?;
    wait_for_common_epoch(&mut ranks[..2])?;
    cluster.kill_coordinator();
    cluster.network.as_ref().unwrap().switch.run_script("ss -K dst 10.77.0.3 || true")?;
    cluster.get_host(2).run_script("ip link set eth0 up")?;
    cluster.get_host(2).clear_packet_filter()?;
    cluster.start_coordinator()?;
    ranks[2].wait_for_line("evicted, and joins again")?;
    wait_for_common_epoch(&mut ranks).map(drop)
}

fn workers_reconnect_after_coordinator_host_failure() -> Result<()> {
    let mut cluster = Cluster::new(2)?.with_env("RINGLEADER_WORLD_SIZE", "1:3");
    let mut ranks = start_workers(&cluster, &[0, 1])?;
    // Drop the coordinator's packets, so that no worker detects the closed connection.
    (0..2).try_for_each(|host| cluster.get_host(host).drop_incoming_packets("ip saddr 10.77.0.254"))?;
    cluster.kill_coordinator();
    std::thread::sleep(Duration::from_secs(4));
    cluster.start_coordinator()?;
    (0..2).try_for_each(|host| cluster.get_host(host).clear_packet_filter())?;
    cluster.coordinator.as_mut().unwrap().wait_for_line("rebuilding epoch 1")?;
    ranks.push(cluster.spawn_cli(0, crate::elastic::WORKER_ARGUMENTS)?);
    ensure!(wait_for_common_epoch(&mut ranks)?.contains("epoch=2 "));
    Ok(())
}

fn groups_are_created_without_coordinator() -> Result<()> {
    let mut cluster = Cluster::new(2)?;
    let mut ranks = cluster.spawn_job(&[2, 2], (), || {
        let comm = ringleader::join()?;
        println!("joined");
        wait_until("the outage", || (!comm.status().has_coordinator).then_some(()))?;
        let grid = comm.grid(&[("data", 2), ("tensor", 2)])?;
        grid["data"].barrier()?;
        Ok(grid["tensor"].barrier()?)
    })?;
    ranks.iter_mut().try_for_each(|rank| rank.wait_for_line("joined").map(drop))?;
    cluster.kill_coordinator();
    assert_all_succeed(ranks).map(drop)
}
