//! Invalid or mismatched calls return an error that lists each rank's call. They never succeed or hang.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ringleader::{Algorithm, Call, Communicator, Error, Failure, Op, bf16, f16};
use ringleader_tests::{Cluster, assert_all_succeed, get_rank_arguments};

use crate::TestRegistry;

const LAYOUTS: [&[usize]; 3] = [&[4], &[1; 4], &[2, 2]];

/// The guaranteed bound, not a performance target: the coordinator needs at most two heartbeats.
const MAX_DETECTION_LATENCY: Duration = Duration::from_secs(1);

pub fn register_tests(tests: &mut TestRegistry) {
    tests.add_layout_tests("mismatched_calls_fail_on_all_ranks", &LAYOUTS, |layout| {
        run_job(layout, run_mismatched_calls)
    });
    tests.add_layout_tests("invalid_arguments_are_rejected", &[&[4]], |layout| {
        run_job(layout, run_calls_with_invalid_arguments)
    });
    tests.add_layout_tests("timeout_reports_missing_ranks", &LAYOUTS, |layout| {
        run_job(layout, run_calls_that_time_out)
    });
    tests.add_layout_tests("barrier_fails_after_peer_closes_group", &LAYOUTS, |layout| {
        run_job(layout, run_barrier_on_closed_group)
    });
    tests.add_layout_tests("calls_fail_after_peer_exits", &LAYOUTS, calls_fail_after_peer_exits);
}

fn run_job(layout: &[usize], program: ringleader_tests::RankProgram) -> Result<()> {
    assert_all_succeed(Cluster::new(layout.len())?.spawn_job(layout, (), program)?).map(drop)
}

/// Runs `call` in a new group. It must fail within `MAX_DETECTION_LATENCY`, with an error that contains
/// all `fragments`.
fn assert_call_fails_group(
    comm: &Communicator,
    fragments: &[&str],
    call: impl FnOnce(&Communicator) -> ringleader::Result<()>,
) -> Result<()> {
    let group = comm.group("trial", 0..comm.size())?.unwrap();
    // Without this barrier, the failure could reach a rank that is still creating the group.
    comm.barrier()?;
    let started = Instant::now();
    let error = call(&group).err().map(|error| error.to_string()).unwrap_or_default();
    ensure!(
        fragments.iter().all(|fragment| error.contains(fragment)),
        "expected {fragments:?}, but got {error:?}"
    );
    ensure!(started.elapsed() < MAX_DETECTION_LATENCY, "{error:?} took {:?}", started.elapsed());
    ensure!(
        !group.status().healthy && group.barrier().is_err() && group.close().is_err(),
        "the group is still usable after {error:?}"
    );
    Ok(comm.barrier()?)
}

fn run_mismatched_calls() -> Result<()> {
    let comm = ringleader::join()?;
    let is_mismatched_rank = comm.rank() == 2;
    let select_value = |majority_value: usize, mismatched_value: usize| {
        if is_mismatched_rank { mismatched_value } else { majority_value }
    };
    for (majority_value, mismatched_value) in
        [(1000, 1001), (10_000, 1_000_000), (5, 0), (0, 5), (1_000_000, 1_000_001)]
    {
        let fragments = [
            "rank 2 called all_reduce #2",
            &format!("({majority_value} x f32"),
            &format!("({mismatched_value} x f32"),
        ];
        assert_call_fails_group(&comm, &fragments, |group| {
            group.all_reduce(&mut vec![1.0f32; select_value(majority_value, mismatched_value)], Op::Sum)
        })?;
        assert_call_fails_group(&comm, &fragments[1..], |group| {
            group.broadcast(&mut vec![1.0f32; select_value(majority_value, mismatched_value)], 0)
        })?;
    }
    assert_call_fails_group(&comm, &["x f16", "x bf16"], |group| match is_mismatched_rank {
        true => group.all_reduce(&mut [f16::ONE; 4], Op::Sum),
        false => group.all_reduce(&mut [bf16::ONE; 4], Op::Sum),
    })?;
    assert_call_fails_group(&comm, &["x f32", "x i32"], |group| match is_mismatched_rank {
        true => group.all_gather(&[1i32], &mut [0i32; 4]),
        false => group.all_gather(&[1f32], &mut [0f32; 4]),
    })?;
    assert_call_fails_group(&comm, &["sum", "max"], |group| {
        group.all_reduce(&mut [1u8], if is_mismatched_rank { Op::Max } else { Op::Sum })
    })?;
    for count in [1, 1_000_000] {
        assert_call_fails_group(&comm, &["root 0", "root 1"], |group| {
            group.reduce(&mut vec![1u32; count], Op::Sum, select_value(0, 1))
        })?;
        // Each half of the group specifies a different root, and can receive that root's data.
        assert_call_fails_group(&comm, &["root 0", "root 2"], |group| {
            group.broadcast(&mut vec![1u32; count], group.rank() / 2 * 2)
        })?;
        assert_call_fails_group(&comm, &["root 0", "root 2"], |group| {
            group.scatter(&vec![1u8; 4 * count], &mut vec![0u8; count], group.rank() / 2 * 2)
        })?;
    }
    assert_call_fails_group(&comm, &["rank 2 called barrier #2", "all_reduce #2"], |group| {
        if is_mismatched_rank { group.barrier() } else { group.all_reduce(&mut [1u8], Op::Sum) }
    })?;
    assert_call_fails_group(&comm, &["all_to_all #2", "all_reduce #2"], |group| match is_mismatched_rank {
        true => group.all_to_all(&[1u8; 4], &mut [0u8; 4]),
        false => group.all_reduce(&mut [1u8; 4], Op::Sum),
    })?;
    assert_call_fails_group(&comm, &["algorithm ring"], |group| {
        group.run(Call::barrier().algorithm(if is_mismatched_rank {
            Algorithm::Ring
        } else {
            Algorithm::Auto
        }))
    })?;
    assert_call_fails_group(&comm, &["layout"], |group| {
        group.all_reduce_many(&mut [vec![1u8; select_value(1, 2)], vec![1; select_value(2, 1)]], Op::Sum)
    })?;
    assert_call_fails_group(&comm, &["layout"], |group| {
        group.run(
            Call::reduce_scatter(&[1u8; 5], &mut vec![0u8; 1 + usize::from(group.rank() == 0)], Op::Sum)
                .counts(if is_mismatched_rank { &[1, 2, 1, 1] } else { &[2, 1, 1, 1] }),
        )
    })?;
    // If only two ranks disagree, the other ranks get the error in their next call.
    assert_call_fails_group(&comm, &["rank 0 sent 1 x u8, but rank 2 expected 2 x u8"], |group| {
        let receive_counts = [select_value(1, 2), 1, 1, 1];
        group.run(
            Call::all_to_all(&[1u8; 4], &mut vec![0u8; select_value(4, 5)])
                .counts(&[1; 4])
                .receive_counts(&receive_counts),
        )?;
        group.barrier()
    })?;
    assert_call_fails_group(&comm, &["rank 0 sent 3 x f32, but rank 2 expected 3 x i32"], |group| {
        match group.rank() {
            0 => group.send(&[1.0f32; 3], 2, 0)?,
            2 => drop(group.receive(&mut [0i32; 3], 0, 0)?),
            _ => {}
        }
        group.barrier()
    })?;
    // A rejected call consumes its sequence number, whether or not its rank makes another call.
    for makes_next_call in [true, false] {
        assert_call_fails_group(&comm, &["ranks disagree", "broadcast #2"], |group| {
            match group.broadcast(&mut [1u8], select_value(0, 9)) {
                Err(Error::Argument(_)) if makes_next_call => group.broadcast(&mut [1u8], 0),
                Err(Error::Argument(_)) => group.receive(&mut [0u8], None, 0).map(drop),
                result => result,
            }
        })?;
    }
    let reordered_group = comm.group("order", if is_mismatched_rank { [1, 0, 2, 3] } else { [0, 1, 2, 3] });
    ensure!(reordered_group.is_err_and(|error| error.to_string().contains("new_group #1 (layout")));
    Ok(comm.barrier()?)
}

fn run_calls_with_invalid_arguments() -> Result<()> {
    let comm = ringleader::join()?;
    let mut data = [7.0f32; 4];
    let rejected_calls = [
        (comm.broadcast(&mut data, 4), "root 4 is out of range"),
        (comm.all_reduce(&mut data, Op::Xor), "xor is not defined for f32"),
        (comm.all_reduce(&mut [true], Op::Mean), "mean is not defined for bool"),
        (comm.all_gather(&[1.0f32; 2], &mut data), "the output has 4 elements, expected 8"),
        (comm.reduce_scatter(&[1.0f32; 5], &mut data, Op::Sum), "the input has 5 elements, expected 16"),
        (comm.all_reduce_into(&[1i32; 4], &mut data, Op::Sum), "must have the same dtype, got i32 and f32"),
        (
            comm.all_to_all(&[1u8; 5], &mut [0u8; 5]),
            "has 5 elements, expected a multiple of the group size 4",
        ),
        (comm.run(Call::all_gather(&[1.0f32], &mut data).counts(&[1, 1])), "2 counts for 4 ranks"),
        (
            comm.run(Call::all_gather(&[1.0f32], &mut data).counts(&[1, usize::MAX, 2, 1])),
            "elements, expected",
        ),
        (comm.all_gather_along(&[1.0f32], &[1], 1, &mut data), "along dimension 1"),
        (comm.send(&data, 4, 0), "peer 4 is out of range"),
        (comm.batch([Call::barrier(), Call::reduce(&mut data, Op::Sum, 9)]), "root 9"),
        (comm.group("twice", [0, 0]).map(drop), "must be unique and less than the communicator size 4"),
        (comm.grid(&[("data", 3)]).map(drop), "multiply to 3, expected the communicator size 4"),
    ];
    for (result, fragment) in &rejected_calls {
        ensure!(
            matches!(result, Err(Error::Argument(reason)) if reason.contains(fragment)),
            "expected {fragment:?}, but got {result:?}"
        );
    }
    let status = comm.status();
    ensure!(
        status.healthy
            && status.active_calls == 0
            && status.failed_calls == rejected_calls.len() as u64 - 1
            && status.last_error.is_some()
    );
    comm.all_reduce(&mut data, Op::Sum)?;
    ensure!(data == [28.0; 4] && comm.status().total_calls == status.total_calls + 1);
    comm.check_health(Duration::from_secs(60))?;
    Ok(comm.close()?)
}

fn run_calls_that_time_out() -> Result<()> {
    let comm = ringleader::join()?;
    let timeout = Duration::from_millis(250);
    for is_per_call in [true, false] {
        let mut group = comm.group("trial", 0..4)?.unwrap();
        if comm.rank() % 2 == 0 {
            let result = if is_per_call {
                group.check_health(timeout).map(drop)
            } else {
                group.set_timeout(timeout);
                group.all_reduce(&mut [1u8], Op::Sum)
            };
            let Some(Failure::TimedOut { missing, .. }) = result.as_ref().unwrap_err().failure() else {
                anyhow::bail!("{result:?}")
            };
            ensure!(missing.iter().map(|identity| identity.rank.0).eq([1, 3]), "{result:?}");
        }
        comm.barrier()?;
        // The late ranks may not have received the failure yet. An unmatched receive blocks until they do.
        for result in [group.receive(&mut [0u8], 0, 0).map(drop), group.barrier()] {
            ensure!(
                result.as_ref().is_err_and(|error| error.to_string().contains("never arrived")),
                "{result:?}"
            );
        }
        drop(group.close());
    }
    Ok(())
}

fn run_barrier_on_closed_group() -> Result<()> {
    let comm = ringleader::join()?;
    let group = comm.group("trial", 0..4)?.unwrap();
    group.barrier()?;
    // Without this barrier, the failure could reach a rank that is still in the group's barrier.
    comm.barrier()?;
    if comm.rank() == 3 {
        group.close()?;
    } else {
        ensure!(group.barrier().is_err_and(
            |error| matches!(error.failure(), Some(Failure::Left(identity)) if identity.rank.0 == 3)
        ));
    }
    Ok(comm.barrier()?)
}

fn calls_fail_after_peer_exits(layout: &[usize]) -> Result<()> {
    for drops_communicator in [true, false] {
        let cluster = Cluster::new(layout.len())?;
        let ranks = cluster.spawn_job(layout, drops_communicator, || {
            let comm = ringleader::join()?;
            let (survivors, pair) = (comm.group("survivors", 0..3)?, comm.group("pair", [0, 3])?);
            if comm.rank() == 3 {
                comm.send(&[42u8; 50_000], 0, 0)?;
                return if get_rank_arguments() { Ok(()) } else { std::process::exit(0) };
            }
            let started = Instant::now();
            if let Some(pair) = pair {
                ensure!(
                    pair.receive(&mut [0u8], 1, 0).is_err_and(|error| error.to_string().contains("rank 3"))
                );
                ensure!(comm.receive_vec::<u8>(3, 0)?.0 == [42; 50_000]);
            }
            // A group that does not include rank 3 remains usable.
            survivors.unwrap().barrier()?;
            println!("{}", comm.barrier().unwrap_err());
            ensure!(started.elapsed() < MAX_DETECTION_LATENCY);
            Ok(())
        })?;
        let expected = format!("pid {}) left, but was still needed during barrier #2", ranks[3].get_pid());
        ensure!(assert_all_succeed(ranks)?[..3].iter().all(|output| output.contains(&expected)));
    }
    Ok(())
}
