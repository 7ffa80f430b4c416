//! Reductions, selected by the numeric values of `ncclDataType_t` and `ncclRedOp_t`.

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

const SUM: i32 = 0;
const PRODUCT: i32 = 1;
const MAX: i32 = 2;
const MIN: i32 = 3;
pub const AVERAGE: i32 = 4;

pub fn get_dtype_size(dtype: i32) -> Option<usize> {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1].get(usize::try_from(dtype).ok()?).copied()
}

fn reduce_elementwise<T: Pod>(inputs: &[Vec<u8>], combine: impl Fn(Vec<T>) -> T) -> Vec<u8> {
    let read_column = |offset: usize| {
        inputs.iter().map(|input| bytemuck::pod_read_unaligned(&input[offset..][..size_of::<T>()])).collect()
    };
    bytemuck::cast_slice(
        &(0..inputs[0].len())
            .step_by(size_of::<T>())
            .map(|offset| combine(read_column(offset)))
            .collect::<Vec<_>>(),
    )
    .into()
}

pub fn reduce_buffers(dtype: i32, op: i32, inputs: &[Vec<u8>]) -> Vec<u8> {
    let divisor = if op == AVERAGE { inputs.len() } else { 1 };
    macro_rules! reduce_integers {
        ($type:ty) => {
            reduce_elementwise::<$type>(inputs, |values| {
                let combine_pair = |a: $type, b| match op {
                    PRODUCT => a.wrapping_mul(b),
                    MAX => a.max(b),
                    MIN => a.min(b),
                    _ => a.wrapping_add(b),
                };
                values.into_iter().reduce(combine_pair).unwrap() / divisor as $type
            })
        };
    }
    macro_rules! reduce_floats {
        ($type:ty, $widen:expr, $narrow:expr) => {
            reduce_elementwise::<$type>(inputs, |values| {
                // Like NCCL, scale each input first and round after every operation.
                let round_value = |value: f64| $widen($narrow(value));
                let combine_pair = |a: f64, b| match op {
                    SUM | AVERAGE => round_value(a + b),
                    PRODUCT => round_value(a * b),
                    MAX => a.max(b),
                    _ => a.min(b),
                };
                let scaled = values
                    .into_iter()
                    .map($widen)
                    .map(|value| round_value(value * round_value(1.0 / divisor as f64)));
                $narrow(scaled.reduce(combine_pair).unwrap())
            })
        };
    }
    match dtype {
        0 => reduce_integers!(i8),
        1 => reduce_integers!(u8),
        2 => reduce_integers!(i32),
        3 => reduce_integers!(u32),
        4 => reduce_integers!(i64),
        5 => reduce_integers!(u64),
        6 => reduce_floats!(f16, f16::to_f64, f16::from_f64),
        7 => reduce_floats!(f32, f64::from, |value| value as f32),
        8 => reduce_floats!(f64, f64::from, f64::from),
        9 => reduce_floats!(bf16, bf16::to_f64, bf16::from_f64),
        10 => reduce_floats!(F8E4M3, |value: F8E4M3| value.to_f64(), F8E4M3::from_f64),
        // Like NCCL, saturate at the largest finite value.
        _ => reduce_floats!(F8E5M2, |value: F8E5M2| value.to_f64(), |value: f64| F8E5M2::from_f64(
            value.clamp(-57344.0, 57344.0)
        )),
    }
}
