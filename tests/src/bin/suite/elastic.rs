//! Tests of elastic jobs, in which ranks fail, leave and join.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use ringleader::{Op, State};
use ringleader_tests::{
    Cluster, Process, assert_all_succeed, get_rank_arguments, make_rank_command, wait_until,
};
use rustix::process::Signal;

use crate::{TestRegistry, add_tests};

pub const WORKER_ARGUMENTS: &str = "worker --size 64K --pause 5ms";

pub fn register_tests(tests: &mut TestRegistry) {
    tests.add_layout_tests(
        "job_continues_as_ranks_fail_leave_and_join",
        &[&[4], &[2, 1, 1]],
        job_continues_as_ranks_fail_leave_and_join,
    );
    add_tests!(tests: stopped_rank_is_evicted_and_rejoins, link_failure_evicts_one_endpoint,
        final_commit_completes_without_new_epoch, pending_joiner_fails_when_job_ends,
        state_loads_only_into_its_own_type, step_that_causes_its_own_failure_returns,
        refused_asynchronous_call_fails_step);
    tests.add_test("no_resources_leak_in_100_join_cycles", || assert_join_cycles_do_not_leak(100));
    tests.add_slow_test("aborted_groups_are_freed", aborted_groups_are_freed);
    tests.add_slow_test("no_resources_leak_in_1000_join_cycles", || assert_join_cycles_do_not_leak(1000));
    tests.add_layout_tests(
        "job_name_is_reusable_immediately",
        &[&[3], &[2, 1]],
        job_name_is_reusable_immediately,
    );
}

/// Starts one worker per entry of `hosts`, and waits until all of them are in the same epoch.
pub fn start_workers(cluster: &Cluster, hosts: &[usize]) -> Result<Vec<Process>> {
    let mut ranks: Vec<_> =
        hosts.iter().map(|&host| cluster.spawn_cli(host, WORKER_ARGUMENTS)).collect::<Result<_>>()?;
    wait_for_common_epoch(&mut ranks)?;
    Ok(ranks)
}

/// Waits until one epoch consists of exactly `ranks`, and returns the first worker's `epoch=` line.
pub fn wait_for_common_epoch(ranks: &mut [Process]) -> Result<String> {
    let get_epoch_line =
        |rank: &Process| Some(rank.get_output().lines().rfind(|line| line.starts_with("epoch="))?.to_owned());
    let result = wait_until("all workers to enter the same epoch", || {
        let lines: Vec<_> = ranks.iter().map(get_epoch_line).collect::<Option<_>>()?;
        let (epoch, world_size_field) = (lines[0].split(' ').next()?, format!(" world={} ", ranks.len()));
        let is_rank_in_epoch = |rank| {
            lines.iter().any(|line| line.starts_with(&format!("{epoch} rank={rank}{world_size_field}")))
        };
        (0..ranks.len()).all(is_rank_in_epoch).then(|| lines[0].clone())
    });
    result.map_err(|error| {
        error.context(ranks.iter().map(Process::get_output).collect::<Vec<_>>().join("--\n"))
    })
}

fn job_continues_as_ranks_fail_leave_and_join(layout: &[usize]) -> Result<()> {
    let cluster = Cluster::new(layout.len())?
        .with_env("RINGLEADER_WORLD_SIZE", "2:4")
        .with_env("RINGLEADER_DEAD_AFTER", 600);
    let mut ranks = start_workers(&cluster, &Cluster::assign_hosts(layout))?;
    let mut joiner = cluster.spawn_cli(0, WORKER_ARGUMENTS)?;
    joiner.wait_for_line("admits a joiner at its next commit if it is below its maximum size")?;

    drop(ranks.remove(0));
    ranks.push(joiner);
    ensure!(!wait_for_common_epoch(&mut ranks)?.ends_with("step=0"), "the joiner did not receive the state");
    for _ in 0..2 {
        ranks[0].send_signal(Signal::TERM);
        ranks.remove(0).assert_success()?;
        wait_for_common_epoch(&mut ranks)?;
    }
    drop(ranks.remove(0));
    ranks[0].wait_for_line("has 1 of 2 ranks, 1 missing")?;
    ranks.push(cluster.spawn_cli(0, WORKER_ARGUMENTS)?);
    wait_for_common_epoch(&mut ranks)?;
    ranks.push(cluster.spawn_cli(0, WORKER_ARGUMENTS)?);
    wait_for_common_epoch(&mut ranks)?;
    ranks.iter_mut().for_each(|rank| rank.send_signal(Signal::TERM));
    assert_all_succeed(ranks).map(drop)
}

fn stopped_rank_is_evicted_and_rejoins() -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_WORLD_SIZE", "1:3");
    let mut ranks = start_workers(&cluster, &[0, 1, 0])?;
    ranks[2].send_signal(Signal::STOP);
    wait_for_common_epoch(&mut ranks[..2])?;
    ranks[2].send_signal(Signal::CONT);
    ranks[2].wait_for_line("evicted, and joins again")?;
    wait_for_common_epoch(&mut ranks).map(drop)
}

fn link_failure_evicts_one_endpoint() -> Result<()> {
    let cluster = Cluster::new(3)?.with_env("RINGLEADER_WORLD_SIZE", "2:3");
    let mut ranks = start_workers(&cluster, &[0, 1, 2])?;
    cluster.get_host(1).drop_incoming_packets("ip saddr 10.77.0.3")?;
    let dropped_rank =
        wait_until("a rank to be dropped", || ranks.iter_mut().position(|rank| !rank.is_running()))?;
    ensure!(dropped_rank != 0);
    ranks.remove(dropped_rank).assert_failure_contains(&["was dropped because", "cannot reach"])?;
    wait_for_common_epoch(&mut ranks).map(drop)
}

/// A rank that exits without a leave message right after its last commit can interrupt the same commit on
/// the other ranks. They must complete it, although they are too few to form another epoch.
fn final_commit_completes_without_new_epoch() -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_WORLD_SIZE", "3:3");
    let mut ranks = cluster.spawn_job(&[2, 1], (), || {
        let mut comm = ringleader::join()?;
        println!("joined");
        std::io::stdin().read_line(&mut String::new())?;
        println!("entering");
        comm.commit()?;
        println!("committed");
        Ok(())
    })?;
    ranks.iter_mut().try_for_each(|rank| rank.wait_for_line("joined").map(drop))?;
    // Rank 2 waits for its host leader, rank 0, which is killed before it can forward the result.
    for rank in [0, 2] {
        ranks[rank].write_line("")?;
        ranks[rank].wait_for_line("entering")?;
    }
    std::thread::sleep(Duration::from_millis(300));
    ranks[0].send_signal(Signal::STOP);
    ranks[1].write_line("")?;
    ranks[1].wait_for_line("committed")?;
    drop(ranks.remove(0));
    ensure!(assert_all_succeed(ranks)?.iter().all(|output| output.contains("committed")));
    Ok(())
}

fn pending_joiner_fails_when_job_ends() -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("RINGLEADER_WORLD_SIZE", "1:1");
    let mut ranks = start_workers(&cluster, &[0])?;
    let mut joiner = cluster.spawn_cli(0, WORKER_ARGUMENTS)?;
    joiner.wait_for_line("is running")?;
    ranks[0].send_signal(Signal::TERM);
    joiner.assert_failure_contains(&["it has ended"]).map(drop)
}

/// Returns the descriptor count, thread count, shared-memory mapping count and resident KiB of `pid`.
fn measure_resource_usage(pid: u32) -> [usize; 4] {
    let count_entries = |directory| std::fs::read_dir(format!("/proc/{pid}/{directory}")).unwrap().count();
    let read_proc_file = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let resident_kib = read_proc_file("statm").split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4;
    [
        count_entries("fd"),
        count_entries("task"),
        read_proc_file("maps").matches("ringleader (deleted)").count(),
        resident_kib,
    ]
}

/// Two ranks on different hosts stay in the job while a third joins and leaves `cycle_count` times.
fn assert_join_cycles_do_not_leak(cycle_count: usize) -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_WORLD_SIZE", "2:4");
    let run_permanent_rank = || {
        let mut comm = ringleader::join()?;
        println!("joined");
        loop {
            comm.step(&mut (), |comm, ()| comm.all_reduce_async(vec![1u8; 100_000], Op::Sum).wait())?;
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    let mut permanent_ranks =
        [0, 1].map(|host| cluster.spawn_command(host, make_rank_command(run_permanent_rank, ())).unwrap());
    permanent_ranks[0].wait_for_line("joined")?;
    let run_transient_rank = || {
        for line in std::io::stdin().lines() {
            for _ in 0..line?.parse()? {
                let mut comm = ringleader::join()?;
                comm.step(&mut (), |comm, ()| comm.all_reduce_async(vec![1u8; 100_000], Op::Sum).wait())?;
            }
            println!("cycles finished");
        }
        Ok(())
    };
    let mut transient_rank = cluster.spawn_command(0, make_rank_command(run_transient_rank, ()))?;
    let pids = [
        permanent_ranks[0].get_pid(),
        permanent_ranks[1].get_pid(),
        transient_rank.get_pid(),
        cluster.coordinator.as_ref().unwrap().get_pid(),
    ];
    let mut measure_after_cycles = |count: usize| {
        for _ in 0..count / 25 {
            transient_rank.write_line("25")?;
            transient_rank.wait_for_line("cycles finished")?;
        }
        std::thread::sleep(Duration::from_millis(500));
        anyhow::Ok(pids.map(measure_resource_usage))
    };
    let (before, after) = (measure_after_cycles(50)?, measure_after_cycles(cycle_count)?);
    println!(
        "descriptors, threads, segments and KiB of two permanent ranks, the transient rank and the coordinator, \
         after 50 and {cycle_count} more cycles:\n{before:?}\n{after:?}"
    );
    for (before, after) in before.iter().zip(after) {
        ensure!(after[..3] == before[..3] && after[3] < before[3] + 1024, "{before:?} grew to {after:?}");
    }
    Ok(())
}

fn job_name_is_reusable_immediately(layout: &[usize]) -> Result<()> {
    assert_all_succeed(Cluster::new(layout.len())?.spawn_job(layout, 50, || {
        let mut usage_samples = Vec::new();
        for iteration in 0..get_rank_arguments::<u32>() {
            let (comm, mut sum) = (ringleader::join()?, [iteration]);
            comm.all_reduce(&mut sum, Op::Sum)?;
            ensure!(sum == [3 * iteration]);
            comm.close()?;
            usage_samples.push(measure_resource_usage(std::process::id()));
        }
        let (first, last) = (usage_samples[0], usage_samples[usage_samples.len() - 1]);
        ensure!((first[0], first[2]) == (last[0], last[2]), "{first:?} grew to {last:?}");
        Ok(())
    })?)
    .map(drop)
}

fn transfer_state<T: State + Default>(source: impl State) -> ringleader::Result<T> {
    let mut state = T::default();
    state.load(source.save()?).map(|()| state)
}

fn state_loads_only_into_its_own_type() -> Result<()> {
    let state: HashMap<_, _> = (0..50).map(|index| (index.to_string(), vec![Some(1u8); index])).collect();
    ensure!(transfer_state::<HashMap<String, Vec<Option<u8>>>>(state.clone())? == state);
    ensure!(transfer_state::<Vec<u32>>(vec![1.5f32; 4]).is_err());
    ensure!(transfer_state::<[[f32; 2]; 3]>([[0f32; 3]; 2]).is_err());
    ensure!(transfer_state::<(u32, f32)>((1f32, 1u32)).is_err());
    ensure!(
        transfer_state::<String>(1u64 << 60)
            .is_err_and(|error| error.to_string().contains("exceeds its size"))
    );
    Ok(())
}

/// In every attempt rank 0 closes a group that rank 1 needs, which fails the epoch although no rank is lost.
fn step_that_causes_its_own_failure_returns() -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("RINGLEADER_WORLD_SIZE", "2:2");
    let ranks = cluster.spawn_job(&[2], (), || {
        let result = ringleader::join()?.step(&mut (), |comm, ()| {
            let group = comm.group("pair", 0..2)?.unwrap();
            if comm.rank() == 0 { group.close() } else { group.barrier() }
        });
        println!("returned {result:?}");
        Ok(())
    })?;
    // The other rank then waits for a replacement.
    let output = wait_until("a rank's step to return", || {
        ranks.iter().map(Process::get_output).find(|output| output.contains("returned"))
    })?;
    ensure!(output.contains("returned Err(rank 0") && output.contains("left"), "{output}");
    Ok(())
}

fn refused_asynchronous_call_fails_step() -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("RINGLEADER_WORLD_SIZE", "2:2");
    assert_all_succeed(cluster.spawn_job(&[2], (), || {
        let result = ringleader::join()?.step(&mut (), |comm, ()| {
            drop(comm.all_reduce_async(vec![1f32], Op::Xor));
            Ok(())
        });
        ensure!(matches!(result, Err(ringleader::Error::Argument(_))), "{result:?}");
        Ok(())
    })?)
    .map(drop)
}

fn aborted_groups_are_freed() -> Result<()> {
    let outputs = assert_all_succeed(Cluster::new(1)?.spawn_job(&[1], (), || {
        let comm = ringleader::join()?;
        let mut resident_kib = Vec::new();
        for group_count in [2000, 26_000, 2000] {
            let get_cpu_time =
                || Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime));
            let start_time = get_cpu_time()?;
            for _ in 0..group_count {
                let group = comm.group("group", [0])?.unwrap();
                group.abort(&"x".repeat(1000));
                group.shut_down()?;
            }
            resident_kib.push(measure_resource_usage(std::process::id())[3]);
            println!(
                "{:?} of CPU time for each of {group_count} groups",
                (get_cpu_time()? - start_time) / group_count
            );
        }
        // The reasons alone have 28 MB.
        ensure!(resident_kib[2] < resident_kib[0] + 20_000, "{resident_kib:?}");
        Ok(())
    })?)?;
    println!("{}", outputs.concat());
    Ok(())
}
