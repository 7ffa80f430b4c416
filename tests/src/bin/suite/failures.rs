//! Failure detection: a dead rank is reported immediately, and a busy or paused rank is not evicted.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ringleader::{Config, Error, Op};
use ringleader_tests::{
    Cluster, Process, assert_all_succeed, get_rank_arguments, make_rank_command, wait_until,
};
use rustix::process::Signal;

use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    tests.add_layout_tests("killed_rank_is_reported", &[&[4], &[1; 5], &[3, 1, 2]], killed_rank_is_reported);
    tests.add_layout_tests("stopped_rank_is_reported", &[&[3], &[1; 3]], stopped_rank_is_reported);
    tests.add_layout_tests(
        "forked_children_do_not_affect_failure_detection",
        &[&[2], &[1, 1]],
        forked_children_do_not_affect_failure_detection,
    );
    add_tests!(tests: rank_with_interface_down_is_reported, panic_is_reported_as_rank_failure,
        link_failure_reports_both_endpoints, link_recovers_from_one_second_outage,
        outbound_only_rank_receives_after_delay, pausing_coordinator_or_all_ranks_causes_no_eviction,
        interrupt_cancels_blocking_calls, killed_rank_with_embedded_coordinator_is_reported);
    tests.add_test("busy_rank_is_not_declared_dead", || busy_rank_is_not_declared_dead(5));
    tests.add_slow_test("rank_busy_for_110_seconds_is_not_declared_dead", || {
        busy_rank_is_not_declared_dead(110)
    });
    tests.add_test("sixteen_busy_ranks_are_not_evicted", || busy_ranks_are_not_evicted(4));
    tests.add_slow_test("sixteen_busy_ranks_are_not_evicted_in_ten_minutes", || {
        busy_ranks_are_not_evicted(600)
    });
}

/// Runs all-reduces until one fails, and prints a progress line every 10 rounds.
pub fn run_all_reduce_loop() -> Result<()> {
    let comm = ringleader::join()?;
    for round in 0u32.. {
        let mut values = vec![round; 50_000];
        comm.all_reduce(&mut values, Op::Sum)?;
        ensure!(values.iter().all(|&sum| sum == round * comm.size() as u32));
        if round % 10 == 0 {
            println!("round {round}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    Ok(())
}

/// Waits until every rank has printed two new progress lines.
pub fn wait_for_progress(ranks: &mut [Process]) -> Result<()> {
    ranks.iter_mut().for_each(Process::skip_output);
    ranks
        .iter_mut()
        .try_for_each(|rank| rank.wait_for_line("round").and_then(|_| rank.wait_for_line("round")).map(drop))
}

/// Applies `inject_fault` to rank `failed_rank`. Every other rank must fail with an error that identifies
/// that rank and contains `expected_cause`.
pub fn assert_survivors_report_death(
    mut ranks: Vec<Process>,
    failed_rank: usize,
    inject_fault: impl FnOnce(&mut Process) -> Result<()>,
    expected_cause: &str,
) -> Result<()> {
    wait_for_progress(&mut ranks)?;
    let mut failed_process = ranks.remove(failed_rank);
    let expected_message = format!(
        "rank {failed_rank} ({}, pid {}) died",
        rustix::system::uname().nodename().to_string_lossy(),
        failed_process.get_pid()
    );
    inject_fault(&mut failed_process)?;
    ranks
        .into_iter()
        .try_for_each(|rank| rank.assert_failure_contains(&[&expected_message, expected_cause]).map(drop))
}

pub fn make_signal_sender(signal: Signal) -> impl FnOnce(&mut Process) -> Result<()> {
    move |process| {
        process.send_signal(signal);
        Ok(())
    }
}

fn killed_rank_is_reported(layout: &[usize]) -> Result<()> {
    // The long heartbeat timeout ensures that the closed connection is what triggers detection.
    let cluster = Cluster::new(layout.len())?.with_env("RINGLEADER_DEAD_AFTER", 600);
    [0, 3].into_iter().try_for_each(|failed_rank| {
        assert_survivors_report_death(
            cluster.spawn_job(layout, (), run_all_reduce_loop)?,
            failed_rank,
            make_signal_sender(Signal::KILL),
            "during all_reduce #",
        )
    })
}

fn stopped_rank_is_reported(layout: &[usize]) -> Result<()> {
    let cluster = Cluster::new(layout.len())?.with_env("RINGLEADER_DEAD_AFTER", "2s");
    assert_survivors_report_death(
        cluster.spawn_job(layout, (), run_all_reduce_loop)?,
        1,
        make_signal_sender(Signal::STOP),
        "silent for 2.0 s",
    )
}

fn rank_with_interface_down_is_reported() -> Result<()> {
    let cluster = Cluster::new(3)?.with_env("RINGLEADER_DEAD_AFTER", "2s");
    assert_survivors_report_death(
        cluster.spawn_job(&[1; 3], (), run_all_reduce_loop)?,
        2,
        |_| cluster.get_host(2).run_script("ip link set eth0 down").map(drop),
        "silent",
    )
}

fn panic_is_reported_as_rank_failure() -> Result<()> {
    let cluster = Cluster::new(1)?;
    let mut ranks = cluster.spawn_job(&[2], (), || {
        let comm = ringleader::join()?;
        assert_eq!(comm.rank(), 0);
        Ok(comm.barrier()?)
    })?;
    ranks.remove(0).assert_failure_contains(&["rank 1", "it panicked"]).map(drop)
}

fn forked_children_do_not_affect_failure_detection(layout: &[usize]) -> Result<()> {
    let cluster = Cluster::new(layout.len())?.with_env("RINGLEADER_DEAD_AFTER", 600);
    let ranks = cluster.spawn_job(layout, (), || {
        let comm = ringleader::join()?;
        for is_long_lived in [false, true] {
            // SAFETY: the child process only calls communicator methods, reads stdin and exits.
            match unsafe { libc::fork() } {
                // This child runs until the test closes its stdin.
                0 if is_long_lived => {
                    rustix::stdio::dup2_stdout(std::io::stdin())?;
                    rustix::stdio::dup2_stderr(std::io::stdin())?;
                    std::process::exit(std::io::stdin().read_line(&mut String::new()).is_err().into())
                }
                0 => {
                    let results = [
                        comm.barrier(),
                        comm.send(&[1u8], 0, 0),
                        comm.spawn(|comm| comm.barrier()).wait(),
                        comm.close(),
                    ];
                    std::process::exit(
                        results
                            .iter()
                            .any(|result| {
                                !result.as_ref().is_err_and(|error| error.to_string().contains("forked"))
                            })
                            .into(),
                    )
                }
                _ if is_long_lived => {}
                _ => ensure!(
                    rustix::process::wait(rustix::process::WaitOptions::empty())?.unwrap().1.exit_status()
                        == Some(0)
                ),
            }
        }
        loop {
            comm.all_reduce(&mut vec![1u8; 100_000], Op::Sum)?;
            println!("round");
            std::thread::sleep(Duration::from_millis(5));
        }
    })?;
    assert_survivors_report_death(ranks, 1, make_signal_sender(Signal::KILL), "connection closed")
}

fn link_failure_reports_both_endpoints() -> Result<()> {
    for is_blocked_before_join in [true, false] {
        let cluster = Cluster::new(3)?.with_env("RINGLEADER_DEAD_AFTER", "2s");
        let block_link = || {
            [(1, 2), (2, 1)].iter().try_for_each(|&(host, peer_host)| {
                cluster
                    .get_host(host)
                    .drop_incoming_packets(&format!("ip saddr {}", cluster.get_host(peer_host).ip))
            })
        };
        is_blocked_before_join.then(block_link).transpose()?;
        let mut ranks = cluster.spawn_job(&[1; 3], (), run_all_reduce_loop)?;
        if !is_blocked_before_join {
            wait_for_progress(&mut ranks)?;
            block_link()?;
        }
        let pid_fragments = [1, 2].map(|rank| format!("pid {})", ranks[rank].get_pid()));
        ranks.into_iter().try_for_each(|rank| {
            rank.assert_failure_contains(&["cannot reach", &pid_fragments[0], &pid_fragments[1], "10.77.0."])
                .map(drop)
        })?;
    }
    Ok(())
}

fn link_recovers_from_one_second_outage() -> Result<()> {
    let cluster = Cluster::new(2)?;
    let mut ranks = cluster.spawn_job(&[1, 1], (), run_all_reduce_loop)?;
    wait_for_progress(&mut ranks)?;
    cluster.get_host(1).drop_incoming_packets("")?;
    std::thread::sleep(Duration::from_secs(1));
    cluster.get_host(1).clear_packet_filter()?;
    wait_for_progress(&mut ranks)
}

fn outbound_only_rank_receives_after_delay() -> Result<()> {
    let cluster = Cluster::new(8)?;
    cluster.get_host(3).drop_incoming_packets("iifname eth0 meta l4proto udp ct state new")?;
    // Ranks at ring distance 3, such as 0 and 3, do not connect during the join.
    assert_all_succeed(cluster.spawn_job(&[1; 8], (), || {
        let comm = ringleader::join()?;
        match comm.rank() {
            0 => comm.send(&[7u8], 3, 0)?,
            3 => {
                std::thread::sleep(Duration::from_secs(7));
                ensure!(comm.receive_vec::<u8>(0, 0)?.0 == [7]);
            }
            _ => {}
        }
        Ok(comm.barrier()?)
    })?)
    .map(drop)
}

fn busy_rank_is_not_declared_dead(seconds: u64) -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_DEAD_AFTER", "2s");
    assert_all_succeed(cluster.spawn_job(&[2, 1], seconds, || {
        let (comm, started) = (ringleader::join()?, Instant::now());
        while comm.rank() == 1 && started.elapsed().as_secs() < get_rank_arguments() {}
        Ok(comm.all_reduce(&mut vec![1u32; 4 << 20], Op::Sum)?)
    })?)
    .map(drop)
}

fn busy_ranks_are_not_evicted(seconds: u64) -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("RINGLEADER_WORLD_SIZE", "16:16");
    let ranks = cluster.spawn_job(&[16], seconds, || {
        let (mut comm, started) = (ringleader::join()?, Instant::now());
        let mut is_finished = [false];
        while !is_finished[0] {
            let compute_started = Instant::now();
            while compute_started.elapsed() < Duration::from_millis(300) {}
            comm.all_reduce(&mut vec![1.0f32; 1 << 20], Op::Sum)?;
            is_finished = [started.elapsed().as_secs() >= get_rank_arguments()];
            comm.all_reduce(&mut is_finished, Op::Or)?;
            comm.commit()?;
        }
        ensure!(comm.epoch().0 == 1);
        Ok(())
    })?;
    std::thread::sleep(Duration::from_secs(seconds));
    assert_all_succeed(ranks).map(drop)
}

fn pausing_coordinator_or_all_ranks_causes_no_eviction() -> Result<()> {
    let mut cluster =
        Cluster::new(2)?.with_env("RINGLEADER_DEAD_AFTER", "2s").with_env("RINGLEADER_TIMEOUT", "3s");
    let mut ranks = cluster.spawn_job(&[2, 1], (), run_all_reduce_loop)?;
    wait_for_progress(&mut ranks)?;
    cluster.signal_coordinator(Signal::STOP);
    std::thread::sleep(Duration::from_secs(4));
    wait_for_progress(&mut ranks)?;
    cluster.signal_coordinator(Signal::CONT);
    ranks.iter_mut().for_each(|rank| rank.send_signal(Signal::STOP));
    std::thread::sleep(Duration::from_secs(4));
    ranks.iter_mut().for_each(|rank| rank.send_signal(Signal::CONT));
    std::thread::sleep(Duration::from_secs(3));
    // The coordinator must still be connected to every rank.
    assert_survivors_report_death(ranks, 1, make_signal_sender(Signal::KILL), "connection closed")
}

fn interrupt_cancels_blocking_calls() -> Result<()> {
    let cluster = Cluster::new(1)?;
    let mut worker = cluster.spawn_cli(0, "worker --world-size 2 --job incomplete")?;
    worker.wait_for_line("waiting")?;
    let interrupted_at = Instant::now();
    worker.send_signal(Signal::INT);
    worker.assert_failure_contains(&["interrupted"])?;
    ensure!(interrupted_at.elapsed() < Duration::from_secs(1));

    assert_all_succeed(cluster.spawn_job(&[2], (), || {
        let deadline = std::sync::Arc::new(std::sync::Mutex::new(None));
        let shared_deadline = deadline.clone();
        let comm = Config::from_env()?
            .interrupt(move || {
                shared_deadline.lock().unwrap().is_some_and(|deadline| Instant::now() > deadline)
            })
            .join()?;
        for is_collective in [true, false] {
            let group = comm.group(&is_collective.to_string(), 0..2)?.unwrap();
            if comm.rank() == 0 {
                let started = Instant::now();
                *deadline.lock().unwrap() = Some(started + Duration::from_millis(100));
                let result =
                    if is_collective { group.barrier() } else { group.receive(&mut [0u8], 1, 0).map(drop) };
                ensure!(
                    matches!(result, Err(Error::Interrupted)) && started.elapsed() < Duration::from_secs(1)
                );
                *deadline.lock().unwrap() = None;
            }
            comm.barrier()?;
            let error = wait_until("the group's error", || group.status().last_error)?;
            ensure!(error.to_string().contains("interrupted"));
        }
        Ok(())
    })?)
    .map(drop)
}

fn killed_rank_with_embedded_coordinator_is_reported() -> Result<()> {
    let cluster =
        Cluster::new(3)?.with_env("RINGLEADER_WORLD_SIZE", 3).with_env("RINGLEADER_DEAD_AFTER", 600);
    let cluster = cluster.with_env("RINGLEADER_COORDINATOR", "10.77.0.1:4000");
    let run_rank = || {
        let mut config = Config::from_env()?.rank(get_rank_arguments());
        if get_rank_arguments::<usize>() == 0 {
            config.host_coordinator("0.0.0.0:4000".parse()?)?;
        }
        let comm = config.join()?;
        loop {
            comm.barrier()?;
            println!("round");
            std::thread::sleep(Duration::from_millis(5));
        }
    };
    let ranks = (0..3)
        .map(|rank| cluster.spawn_command(rank, make_rank_command(run_rank, rank)))
        .collect::<Result<_>>()?;
    assert_survivors_report_death(ranks, 0, make_signal_sender(Signal::KILL), "connection closed")
}
