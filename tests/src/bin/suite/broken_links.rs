//! Tests of links that break, and of the transport resources of groups that fail.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ringleader::{Communicator, Failure};
use ringleader_tests::{Cluster, assert_all_succeed, get_rank_arguments, wait_until};
use rustix::process::Signal;

use crate::elastic::{start_workers, wait_for_common_epoch};
use crate::failures::{assert_survivors_report_death, run_all_reduce_loop, wait_for_progress};
use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests: elastic_job_survives_tcp_reset, reset_link_to_stopped_rank_reports_its_death,
        unreachable_error_includes_connection_error, timed_out_group_creation_leaks_no_descriptor);
    for link in ["tcp", "tcp-plain", "quic"] {
        tests.add_test(&format!("aborted_socket_is_reported::{link}"), move || {
            aborted_socket_is_reported(link, true)
        });
        tests.add_test(&format!("leave_is_not_a_broken_link::{link}"), move || {
            leave_is_not_a_broken_link(link)
        });
    }
    tests.add_test("tcp_reset_is_reported_without_coordinator", || aborted_socket_is_reported("tcp", false));
    tests.add_test("unclaimed_tcp_connections_are_closed", unclaimed_tcp_connections_are_closed);
}

/// Aborts the sockets of `link` that host 1 uses to reach host 0.
fn abort_sockets(cluster: &Cluster, link: &str) -> Result<()> {
    let script = if link == "quic" { "ss -Kua" } else { "ss -Kt dst 10.77.0.1" };
    cluster.get_host(1).run_script(script).map(drop)
}

fn aborted_socket_is_reported(link: &str, has_coordinator: bool) -> Result<()> {
    let mut cluster =
        Cluster::new(2)?.with_env("RINGLEADER_LINK", link).with_env("RINGLEADER_DEAD_AFTER", 600);
    let mut ranks = cluster.spawn_job(&[1, 1], (), run_all_reduce_loop)?;
    wait_for_progress(&mut ranks)?;
    if !has_coordinator {
        cluster.kill_coordinator();
    }
    abort_sockets(&cluster, link)?;
    let pids = [0, 1].map(|rank| format!("pid {})", ranks[rank].get_pid()));
    ranks.into_iter().try_for_each(|rank| {
        rank.assert_failure_contains(&["broke during all_reduce #", &pids[0], &pids[1]]).map(drop)
    })
}

fn elastic_job_survives_tcp_reset() -> Result<()> {
    let cluster =
        Cluster::new(2)?.with_env("RINGLEADER_LINK", "tcp").with_env("RINGLEADER_WORLD_SIZE", "2:2");
    let mut ranks = start_workers(&cluster, &[0, 1])?;
    let first_epoch_line = wait_for_common_epoch(&mut ranks)?;
    abort_sockets(&cluster, "tcp")?;
    wait_until("both ranks to enter a new epoch", || {
        wait_for_common_epoch(&mut ranks).ok().filter(|line| *line != first_epoch_line)
    })
    .map(drop)
}

fn reset_link_to_stopped_rank_reports_its_death() -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_LINK", "tcp").with_env("RINGLEADER_DEAD_AFTER", "3s");
    assert_survivors_report_death(
        cluster.spawn_job(&[1, 1], (), run_all_reduce_loop)?,
        1,
        |rank| {
            rank.send_signal(Signal::STOP);
            abort_sockets(&cluster, "tcp")
        },
        "silent for 3.0 s",
    )
}

fn leave_is_not_a_broken_link(link: &str) -> Result<()> {
    let cluster = Cluster::new(3)?.with_env("RINGLEADER_LINK", link);
    let mut ranks = cluster.spawn_job(&[1; 3], (), || {
        let comm = ringleader::join()?;
        if comm.rank() == 2 {
            comm.send(&[1u8], 0, 0)?;
            comm.send(&[2u8; 50_000], 0, 0)?;
            return Ok(comm.close()?);
        }
        std::io::stdin().read_line(&mut String::new())?;
        if comm.rank() == 1 {
            let message = comm.receive_vec::<u8>(0, 0)?.0;
            return Ok(comm.send(&message, 0, 0)?);
        }
        ensure!(comm.receive_vec::<u8>(2, 0)?.0 == [1] && comm.receive_vec::<u8>(2, 0)?.0 == [2; 50_000]);
        // This exchange also polls the closed link to rank 2.
        comm.send(&[3u8], 1, 0)?;
        ensure!(comm.receive_vec::<u8>(1, 0)?.0 == [3]);
        let error = comm.receive(&mut [0u8], 2, 0).err().context("expected the receive to fail")?;
        ensure!(matches!(error.failure(), Some(Failure::Left(identity)) if identity.rank.0 == 2), "{error}");
        Ok(())
    })?;
    ranks.remove(2).assert_success()?;
    ranks.iter_mut().try_for_each(|rank| rank.write_line(""))?;
    assert_all_succeed(ranks).map(drop)
}

fn unreachable_error_includes_connection_error() -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_LINK", "tcp");
    for (host, peer) in [(0, 1), (1, 0)] {
        cluster.get_host(host).run_script(&format!("ip route add prohibit {}", cluster.get_host(peer).ip))?;
    }
    let ranks = cluster.spawn_job(&[1, 1], (), run_all_reduce_loop)?;
    ranks
        .into_iter()
        .try_for_each(|rank| rank.assert_failure_contains(&["cannot reach", "Permission denied"]).map(drop))
}

fn count_descriptors() -> Result<usize> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count())
}

/// Calls `run_iteration` ten times, and checks that this rank then has no more descriptors than before.
fn assert_no_descriptor_leak(comm: &Communicator, run_iteration: impl Fn(&str) -> Result<()>) -> Result<()> {
    comm.barrier()?;
    let initial_count = count_descriptors()?;
    (0..10).try_for_each(|index| run_iteration(&format!("group{index}")))?;
    comm.barrier()?;
    wait_until("the groups' descriptors to be closed", || {
        (count_descriptors().ok()? <= initial_count).then_some(())
    })?;
    Ok(comm.barrier()?)
}

/// Rank 0 serves the segment, and holds it whether or not it is the rank that tries to create the group.
fn timed_out_group_creation_leaks_no_descriptor() -> Result<()> {
    [0usize, 1].into_iter().try_for_each(|calling_rank| {
        assert_all_succeed(Cluster::new(1)?.spawn_job(&[2], calling_rank, || {
            let comm = ringleader::join()?;
            let mut short_timeout_comm = comm.clone();
            short_timeout_comm.set_timeout(Duration::from_millis(20));
            assert_no_descriptor_leak(&comm, |name| {
                ensure!(
                    comm.rank() != get_rank_arguments::<usize>()
                        || short_timeout_comm.group(name, 0..2).is_err()
                );
                Ok(())
            })
        })?)
        .map(drop)
    })
}

/// Rank 1 never receives, so no link claims the connection of rank 0's message.
fn unclaimed_tcp_connections_are_closed() -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_LINK", "tcp");
    assert_all_succeed(cluster.spawn_job(&[1, 1], (), || {
        let comm = ringleader::join()?;
        assert_no_descriptor_leak(&comm, |name| {
            let group = comm.group(name, 0..2)?.context("expected to be a member")?;
            if comm.rank() == 0 {
                group.send(&[1u8], 1, 0)?;
            }
            comm.barrier()?;
            group.abort("the test aborts it");
            // The result depends on whether a call has seen the abort.
            _ = group.close();
            Ok(())
        })
    })?)
    .map(drop)
}
