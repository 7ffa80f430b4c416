//! Tests of lossy compressed all-reduce between hosts.

use anyhow::{Result, ensure};
use ringleader::{Call, Communicator, Compression, Op};
use ringleader_tests::{Cluster, assert_all_succeed};

use crate::{TestRegistry, add_tests};

const COMPRESSIONS: [Compression; 2] = [Compression::Bf16, Compression::Int8];

pub fn register_tests(tests: &mut TestRegistry) {
    tests.add_layout_tests(
        "compression_error_is_bounded",
        &[&[1, 1], &[1; 5], &[3, 2]],
        compression_error_is_bounded,
    );
    add_tests!(tests: compression_reduces_bytes_sent, training_converges_with_compression,
        invalid_compressed_calls_fail);
}

/// Returns test inputs whose magnitudes range from subnormal to 1e40, including NaN and infinities.
fn make_input_value(rank: usize, index: usize) -> f32 {
    match (index % 1013, rank) {
        (1, 0) => f32::NAN,
        (2 | 4, 1) => f32::INFINITY,
        (3 | 4, 0) => f32::NEG_INFINITY,
        _ if index / 700 % 20 == 19 => 0.0,
        _ => ((index * 31 + rank * 57) as f32).sin() * 10f64.powi((index / 700 % 20) as i32 * 4 - 36) as f32,
    }
}

fn assert_error_within_bound(
    comm: &Communicator,
    compression: Compression,
    op: Op,
    count: usize,
) -> Result<()> {
    let inputs: Vec<Vec<f32>> = (0..comm.size())
        .map(|rank| (0..count).map(|index| make_input_value(rank, index)).collect())
        .collect();
    let mut results = inputs[comm.rank()].clone();
    comm.run(Call::all_reduce(&mut results, op).compress(compression))?;
    let mut rank_0_results = results.clone();
    comm.broadcast(&mut rank_0_results, 0)?;
    ensure!(
        rank_0_results.iter().zip(&results).all(|(a, b)| a.to_bits() == b.to_bits()),
        "the result differs from that of rank 0"
    );

    let (divisor, window_radius) = (
        if op == Op::Mean { comm.size() as f64 } else { 1.0 },
        if compression == Compression::Int8 { 255 } else { 0 },
    );
    for index in (0..count).filter(|index| index % 1013 < 40 || index + 40 > count) {
        let get_max_magnitude = |input: &Vec<f32>| {
            let window =
                input[index.saturating_sub(window_radius)..count.min(index + window_radius + 1)].iter();
            f64::from(
                window
                    .filter(|element| element.is_finite())
                    .fold(0.0, |max: f32, element| max.max(element.abs())),
            )
        };
        let (actual, expected) = (
            f64::from(results[index]),
            inputs.iter().map(|input| f64::from(input[index])).sum::<f64>() / divisor,
        );
        let bound = inputs.iter().map(get_max_magnitude).sum::<f64>() / 124.0 / divisor + 1e-38;
        ensure!(
            actual == expected
                || (actual.is_nan() && expected.is_nan())
                || (actual - expected).abs() <= bound,
            "{compression} {op}: element {index} of {count} is {actual}, expected {expected}"
        );
    }
    Ok(())
}

fn compression_error_is_bounded(layout: &[usize]) -> Result<()> {
    let run_rank = || {
        let comm = ringleader::join()?;
        for (compression, op) in
            COMPRESSIONS.into_iter().flat_map(|compression| [(compression, Op::Sum), (compression, Op::Mean)])
        {
            [0, 5, 4097, 600_011]
                .into_iter()
                .try_for_each(|count| assert_error_within_bound(&comm, compression, op, count))?;
        }
        Ok(())
    };
    assert_all_succeed(Cluster::new(layout.len())?.spawn_job(layout, (), run_rank)?).map(drop)
}

fn compression_reduces_bytes_sent() -> Result<()> {
    for (compression, expected_ratio) in COMPRESSIONS.into_iter().zip([0.5, 0.254]) {
        let cluster = Cluster::new(2)?;
        assert_all_succeed(cluster.spawn_job(&[2, 2], compression, || {
            let mut values = vec![1.0f32; 4 << 20];
            Ok(ringleader::join()?.run(
                Call::all_reduce(&mut values, Op::Sum).compress(ringleader_tests::get_rank_arguments()),
            )?)
        })?)?;
        let actual_ratio = cluster.get_host(0).get_device_bytes_sent("eth0") as f64 / f64::from(16 << 20);
        ensure!(
            (expected_ratio..expected_ratio * 1.3).contains(&actual_ratio),
            "{compression} sent {actual_ratio} of the uncompressed size, expected {expected_ratio}"
        );
    }
    Ok(())
}

/// Runs gradient descent on a quadratic loss whose terms are distributed over the ranks.
fn training_converges_with_compression() -> Result<()> {
    let run_rank = || {
        let comm = ringleader::join()?;
        let get_target_weight = |index: usize| (index as f32).cos();
        for compression in COMPRESSIONS {
            let mut weights = vec![0.0f32; 10_000];
            for _ in 0..100 {
                let compute_derivative = |(index, weight): (usize, &f32)| {
                    (weight - get_target_weight(index)) * ((index + comm.rank()) % 3) as f32
                };
                let mut gradient: Vec<_> = weights.iter().enumerate().map(compute_derivative).collect();
                comm.run(Call::all_reduce(&mut gradient, Op::Mean).compress(compression))?;
                weights.iter_mut().zip(gradient).for_each(|(weight, derivative)| *weight -= 0.2 * derivative);
            }
            ensure!(
                weights
                    .iter()
                    .enumerate()
                    .all(|(index, weight)| (weight - get_target_weight(index)).abs() < 1e-5),
                "{compression}"
            );
        }
        Ok(())
    };
    assert_all_succeed(Cluster::new(3)?.spawn_job(&[1; 3], (), run_rank)?).map(drop)
}

fn invalid_compressed_calls_fail() -> Result<()> {
    let run_rank = || {
        let comm = ringleader::join()?;
        let is_rejected_with =
            |call, fragment| comm.run(call).is_err_and(|error| error.to_string().contains(fragment));
        let (mut integers, mut floats, mut large_buffer) = ([0i32], [0f32], vec![0f32; 100_000]);
        ensure!(is_rejected_with(
            Call::all_reduce(&mut integers, Op::Sum).compress(Compression::Int8),
            "can be compressed"
        ));
        ensure!(is_rejected_with(
            Call::all_reduce(&mut floats, Op::Max).compress(Compression::Int8),
            "can be compressed"
        ));
        ensure!(is_rejected_with(
            Call::all_reduce(&mut large_buffer, Op::Sum).compress(COMPRESSIONS[comm.rank()]),
            "compressed to int8"
        ));
        Ok(())
    };
    assert_all_succeed(Cluster::new(2)?.spawn_job(&[1, 1], (), run_rank)?).map(drop)
}
