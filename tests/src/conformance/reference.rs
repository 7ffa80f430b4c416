//! Generates test data and computes the serial reference results.
//!
//! Floats are small integers or powers of two, so sums and products are exact in any order. Integers use
//! their full bit width, so sums wrap around.

use std::ops::Range;

use bytemuck::pod_read_unaligned;
use ringleader::{DType, F8E4M3, F8E5M2, Op, bf16, f16};

fn hash_index(seed: u64, rank: usize, index: usize) -> u64 {
    let mixed =
        (index as u64 ^ (rank as u64) << 40 ^ seed << 50).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(31)
}

fn make_float(op: Op, random_bits: u64) -> f64 {
    match op {
        Op::Product => [1.0, -1.0, 2.0, 0.5][random_bits as usize % 4],
        _ => (random_bits % 16) as f64 - 7.0,
    }
}

pub fn make_integer(dtype: DType, random_bits: u64) -> i128 {
    let unused_bits = 64 - 8 * dtype.size() as u32;
    match dtype {
        DType::Bool => (random_bits & 1).into(),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => (random_bits as i64 >> unused_bits).into(),
        _ => (random_bits >> unused_bits).into(),
    }
}

fn push_float(bytes: &mut Vec<u8>, dtype: DType, value: f64) {
    match dtype {
        DType::F64 => bytes.extend(value.to_ne_bytes()),
        DType::F32 => bytes.extend((value as f32).to_ne_bytes()),
        DType::F16 => bytes.extend(f16::from_f32(value as f32).to_ne_bytes()),
        DType::Bf16 => bytes.extend(bf16::from_f32(value as f32).to_ne_bytes()),
        DType::F8E4M3 => bytes.push(F8E4M3::from_f32(value as f32).to_bits()),
        // `F8E5M2::from_f32` saturates. The type is the high byte of an `f16`.
        _ if value.is_infinite() => bytes.push(f16::from_f64(value).to_be_bytes()[0]),
        _ => bytes.push(F8E5M2::from_f32(value as f32).to_bits()),
    }
}

/// Returns the elements at `indices` of the input of `rank`, which depend on `seed`, `rank` and the index.
pub fn generate_elements(dtype: DType, op: Op, seed: u64, rank: usize, indices: Range<usize>) -> Vec<u8> {
    compute_reduction(dtype, op, seed, rank..rank + 1, indices)
}

/// Returns the reduction by `op` over `ranks` of the [`generate_elements`] values at `indices`.
pub fn compute_reduction(
    dtype: DType,
    op: Op,
    seed: u64,
    ranks: Range<usize>,
    indices: Range<usize>,
) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(indices.len() * dtype.size());
    for index in indices {
        let hashes = ranks.clone().map(|rank| hash_index(seed, rank, index));
        if dtype.is_float() {
            push_float_reduction(&mut bytes, dtype, op, hashes.map(|hash| make_float(op, hash)));
        } else {
            push_integer_reduction(&mut bytes, dtype, op, hashes.map(|hash| make_integer(dtype, hash)));
        }
    }
    bytes
}

/// Appends the reduction by `op` of `operands` to `bytes`. A single operand is appended unchanged.
pub fn push_float_reduction(
    bytes: &mut Vec<u8>,
    dtype: DType,
    op: Op,
    operands: impl ExactSizeIterator<Item = f64>,
) {
    let operand_count = operands.len();
    let total = operands.reduce(|a, b| match op {
        Op::Product => a * b,
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        _ => a + b,
    });
    let result = match total.unwrap() {
        total if operand_count == 1 => total,
        total if total.is_nan() => f64::NAN,
        total if op == Op::Mean => total / operand_count as f64,
        total => total,
    };
    push_float(bytes, dtype, result);
}

/// Appends the reduction by `op` of `operands` to `bytes`.
pub fn push_integer_reduction(
    bytes: &mut Vec<u8>,
    dtype: DType,
    op: Op,
    operands: impl ExactSizeIterator<Item = i128>,
) {
    let divisor = if op == Op::Mean { operands.len() } else { 1 };
    let total = operands.reduce(|a, b| match op {
        Op::Sum | Op::Mean => a + b,
        Op::Product => a.wrapping_mul(b),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
    });
    let total = total.unwrap() / divisor as i128;
    bytes.extend(&(if dtype == DType::Bool { total.min(1) } else { total }).to_le_bytes()[..dtype.size()]);
}

/// Returns whether `actual` is within NCCL's rounding error of the exact result `expected`. NCCL scales each
/// term of a mean by a rounded reciprocal and rounds at every hop, which among sums affects only e5m2 here.
pub fn is_within_nccl_tolerance(
    dtype: DType,
    op: Op,
    world_size: usize,
    [actual, expected]: [&[u8]; 2],
) -> bool {
    const MAX_MAGNITUDE: f64 = 8.0;
    let (decode_value, epsilon): (fn(&[u8]) -> f64, f64) = match dtype {
        DType::F64 => (pod_read_unaligned, f64::EPSILON),
        DType::F32 => (|bytes| pod_read_unaligned::<f32>(bytes).into(), f32::EPSILON.into()),
        DType::F16 => (|bytes| pod_read_unaligned::<f16>(bytes).into(), f16::EPSILON.into()),
        DType::Bf16 => (|bytes| pod_read_unaligned::<bf16>(bytes).into(), bf16::EPSILON.into()),
        DType::F8E4M3 => (|bytes| F8E4M3::from_bits(bytes[0]).to_f64(), 0.125),
        DType::F8E5M2 => (|bytes| F8E5M2::from_bits(bytes[0]).to_f64(), 0.25),
        _ => return false,
    };
    // Each rounding error is at most `epsilon / 2` of the largest partial result. `expected` has one too.
    let (rounding_count, max_magnitude) = match (op, dtype) {
        (Op::Mean, _) => (world_size + 2, MAX_MAGNITUDE),
        (Op::Sum, DType::F8E5M2) => (world_size, MAX_MAGNITUDE * world_size as f64),
        _ => return false,
    };
    world_size > 2
        && (decode_value(actual) - decode_value(expected)).abs()
            <= rounding_count as f64 * max_magnitude * epsilon / 2.0
}
