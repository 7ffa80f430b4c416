//! Reductions: kernel selection by dtype and operator, and precision requirements.

#[cfg(target_arch = "x86_64")]
mod f16c;
mod kernel;
pub mod lossy;
mod number;

use float8::{F8E4M3, F8E5M2};
use half::f16;
use ringleader_shared::call::{DType, Op};
use smallvec::SmallVec;

use crate::memory::{Source, Target};
use kernel::{And, Kernel, Max, Min, Or, Product, Sum, Xor, reduce_elements};
use number::{BoolByte, DeinterleavedBf16, WidenedInteger};

/// The inputs of one reduction. Up to 64 are stored inline, with no allocation.
pub type Sources<'a> = SmallVec<Source<'a>, 64>;

/// The parameters that define how the elements of one call are reduced.
#[derive(Debug, Clone, Copy)]
pub struct Reduction {
    pub dtype: DType,
    pub op: Op,
    /// The number of ranks, which is the divisor of `Op::Mean`.
    pub rank_count: u32,
}

/// Whether a reduction step produces the final result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Other ranks' elements are still to be added.
    Partial,
    Final,
}

impl Reduction {
    /// Whether all ranks' elements must be reduced in one pass, because a partial result does not fit
    /// `dtype`: narrow floats would be rounded twice, and the sum of an integer mean would wrap.
    pub fn needs_single_pass(self) -> bool {
        match self.op {
            Op::Sum | Op::Product => self.dtype.is_float() && self.dtype.size() < 4,
            Op::Mean => !self.dtype.is_float() || self.dtype.size() < 4,
            _ => false,
        }
    }

    /// Reduces `sources` in order into `target`, which may alias one of them.
    #[inline]
    pub fn reduce_sources(self, target: Target<'_>, sources: &[Source<'_>], stage: Stage) {
        let divisor = if self.op == Op::Mean && stage == Stage::Final { self.rank_count } else { 1 };
        self.select_kernel()(target, sources, divisor);
    }

    #[inline]
    fn select_kernel(self) -> Kernel {
        macro_rules! select_float_kernel {
            ($type:ty) => {
                match self.op {
                    Op::Product => reduce_elements::<$type, Product>,
                    Op::Min => reduce_elements::<$type, Min>,
                    Op::Max => reduce_elements::<$type, Max>,
                    _ => reduce_elements::<$type, Sum>,
                }
            };
        }
        // Wrapping arithmetic does not depend on the sign, nor bitwise logic on the width.
        macro_rules! select_integer_kernel {
            ($type:ty, $unsigned:ty) => {
                match self.op {
                    Op::Sum => reduce_elements::<$unsigned, Sum>,
                    Op::Product => reduce_elements::<$unsigned, Product>,
                    Op::Min => reduce_elements::<$type, Min>,
                    Op::Max => reduce_elements::<$type, Max>,
                    Op::Mean => reduce_elements::<WidenedInteger<$type>, Sum>,
                    Op::And => reduce_elements::<u8, And>,
                    Op::Or => reduce_elements::<u8, Or>,
                    Op::Xor => reduce_elements::<u8, Xor>,
                }
            };
        }
        match self.dtype {
            DType::F64 => select_float_kernel!(f64),
            DType::F32 => select_float_kernel!(f32),
            #[cfg(target_arch = "x86_64")]
            DType::F16 if f16c::F16x16::is_supported() => select_float_kernel!(f16c::F16x16),
            #[cfg(target_arch = "x86_64")]
            DType::F16 if f16c::F16x8::is_supported() => select_float_kernel!(f16c::F16x8),
            DType::F16 => select_float_kernel!(f16),
            DType::Bf16 => select_float_kernel!(DeinterleavedBf16),
            DType::F8E4M3 => select_float_kernel!(F8E4M3),
            DType::F8E5M2 => select_float_kernel!(F8E5M2),
            DType::I8 => select_integer_kernel!(i8, u8),
            DType::I16 => select_integer_kernel!(i16, u16),
            DType::I32 => select_integer_kernel!(i32, u32),
            DType::I64 => select_integer_kernel!(i64, u64),
            DType::U8 => select_integer_kernel!(u8, u8),
            DType::U16 => select_integer_kernel!(u16, u16),
            DType::U32 => select_integer_kernel!(u32, u32),
            DType::U64 => select_integer_kernel!(u64, u64),
            DType::Bool => match self.op {
                Op::Product | Op::Min | Op::And => reduce_elements::<BoolByte, And>,
                Op::Xor => reduce_elements::<BoolByte, Xor>,
                _ => reduce_elements::<BoolByte, Or>,
            },
        }
    }
}

/// A function `(target, source)` that converts each element of `source` to another type.
pub type Conversion = fn(Target<'_>, Source<'_>);

/// Returns the conversions to and from f32, if partial sums of `dtype` must be sent between hosts as f32.
/// bf16 is excluded: it has the range of f32, so an additional rounding cannot make it overflow.
pub fn get_f32_conversions(dtype: DType) -> Option<(Conversion, Conversion)> {
    fn make_conversion_pair<T: number::StorageType<Accumulator = f32>>() -> Option<(Conversion, Conversion)> {
        Some((kernel::convert_elements::<T, f32>, kernel::convert_elements::<f32, T>))
    }
    match dtype {
        #[cfg(target_arch = "x86_64")]
        DType::F16 if f16c::F16x8::is_supported() => make_conversion_pair::<f16c::F16x8>(),
        DType::F16 => make_conversion_pair::<f16>(),
        DType::F8E4M3 => make_conversion_pair::<F8E4M3>(),
        DType::F8E5M2 => make_conversion_pair::<F8E5M2>(),
        _ => None,
    }
}

/// Sets every nonzero byte of `bytes` to 1.
pub fn normalize_bools(bytes: Target<'_>) {
    reduce_elements::<BoolByte, Or>(bytes, &[bytes.as_source()], 1);
}

#[cfg(test)]
mod tests;
