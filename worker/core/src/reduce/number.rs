//! Arithmetic of each element type: its accumulator type, and the conversions to and from that type.

use bytemuck::{Pod, Zeroable};
use float8::{F8E4M3, F8E5M2};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// An element type in its in-memory representation.
pub trait StorageType: Pod {
    type Accumulator: Accumulator;

    fn widen_block<const N: usize>(block: [Self; N]) -> [Self::Accumulator; N];
    fn narrow_block<const N: usize>(block: [Self::Accumulator; N]) -> [Self; N];
}

/// The type in which a reduction computes intermediate results.
pub trait Accumulator: Pod {
    fn compute_sum(self, other: Self) -> Self;
    fn compute_product(self, other: Self) -> Self;
    fn compute_min(self, other: Self) -> Self;
    fn compute_max(self, other: Self) -> Self;
    fn divide_by_count(self, divisor: u32) -> Self;

    /// Replaces any NaN with one bit pattern. CPUs produce different NaNs, and all ranks must agree bitwise.
    #[inline(always)]
    fn canonicalize_nan(self) -> Self {
        self
    }
}

/// Equivalent to `array::map`, written as a loop so that it is reliably inlined and vectorized.
#[inline(always)]
pub fn map_block<A: Copy, B: Pod, const N: usize>(block: [A; N], convert_element: impl Fn(A) -> B) -> [B; N] {
    let mut converted = [B::zeroed(); N];
    for index in 0..N {
        converted[index] = convert_element(block[index]);
    }
    converted
}

macro_rules! impl_storage_type {
    ($type:ty => $accumulator:ty, $widen:expr, $narrow:expr) => {
        impl StorageType for $type {
            type Accumulator = $accumulator;

            #[inline(always)]
            fn widen_block<const N: usize>(block: [Self; N]) -> [$accumulator; N] {
                map_block(block, $widen)
            }

            #[inline(always)]
            fn narrow_block<const N: usize>(block: [$accumulator; N]) -> [Self; N] {
                map_block(block, $narrow)
            }
        }
    };
}

macro_rules! impl_float_accumulators {
    ($($type:ty),*) => {$(
        impl_storage_type!($type => $type, |x| x, |x| x);

        impl Accumulator for $type {
            #[inline(always)]
            fn compute_sum(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn compute_product(self, other: Self) -> Self { self * other }
            #[inline(always)]
            fn compute_min(self, other: Self) -> Self { if (other < self) | other.is_nan() { other } else { self } }
            #[inline(always)]
            fn compute_max(self, other: Self) -> Self { if (other > self) | other.is_nan() { other } else { self } }
            #[inline(always)]
            fn divide_by_count(self, divisor: u32) -> Self { self / divisor as Self }
            #[inline(always)]
            fn canonicalize_nan(self) -> Self { if self.is_nan() { Self::NAN } else { self } }
        }
    )*};
}

macro_rules! impl_integer_accumulators {
    ($($type:ty),*) => {$(
        impl_storage_type!($type => $type, |x| x, |x| x);

        impl Accumulator for $type {
            #[inline(always)]
            fn compute_sum(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn compute_product(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn compute_min(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn compute_max(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn divide_by_count(self, divisor: u32) -> Self { self / divisor as Self }
        }
    )*};
}

/// An integer that is accumulated in a type in which its sum cannot wrap.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct WidenedInteger<T>(T);

macro_rules! impl_widened_integers {
    ($accumulator:ty: $($type:ty),*) => {$(
        impl_storage_type!(WidenedInteger<$type> => $accumulator, |x| x.0.into(), |x| WidenedInteger(x as $type));
    )*};
}

/// The byte of a `bool`. Any nonzero value is true.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct BoolByte(u8);

impl_float_accumulators!(f32, f64);
impl_integer_accumulators!(i8, i16, i32, i64, i128, u8, u16, u32, u64);
impl_widened_integers!(i64: i8, i16, i32, u8, u16, u32);
impl_widened_integers!(i128: i64, u64);
impl_storage_type!(BoolByte => u8, |x| u8::from(x.0 != 0), BoolByte);
impl_storage_type!(bf16 => f32, |x| f32::from_bits(u32::from(x.to_bits()) << 16), |x| bf16::from_bits((round_to_bf16_high_bits(x) >> 16) as u16));
// e4m3 has no infinity, so it saturates, as it does in NCCL.
impl_storage_type!(F8E4M3 => f32, |x| x.to_f32(), F8E4M3::from_f32);
impl_storage_type!(F8E5M2 => f32, |x| x.to_f32(), round_to_e5m2);

/// Rounds `value` to a bf16 in the upper 16 bits, to nearest with ties to even. Unlike `bf16::from_f32`
/// it is branch-free, which requires any NaN in `value` to be the canonical one.
#[inline(always)]
fn round_to_bf16_high_bits(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1))
}

/// Rounds `value` with overflow to infinity, whereas `F8E5M2::from_f32` saturates to a finite value.
fn round_to_e5m2(value: f32) -> F8E5M2 {
    /// Halfway from the largest finite value to the next power of two.
    const OVERFLOW_THRESHOLD: f32 = 61_440.0;
    const INFINITY_BITS: u8 = 0x7c;
    if value.abs() >= OVERFLOW_THRESHOLD {
        F8E5M2::from_bits(INFINITY_BITS | u8::from(value < 0.0) << 7)
    } else {
        F8E5M2::from_f32(value)
    }
}

/// Uses the slice conversions of `half`. They use the CPU's conversion instructions, but the calls cost
/// many times more than the sum. On x86-64 the types in `f16c` are used instead.
impl StorageType for f16 {
    type Accumulator = f32;

    #[inline(always)]
    fn widen_block<const N: usize>(block: [Self; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        block.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow_block<const N: usize>(block: [f32; N]) -> [Self; N] {
        let mut narrow = [f16::ZERO; N];
        narrow.convert_from_f32_slice(&block);
        narrow
    }
}

/// A `bf16` whose blocks are widened with the even elements first, then the odd ones. This needs a shift
/// and a mask instead of shuffles, and an element-wise reduction does not depend on the order.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct DeinterleavedBf16(bf16);

impl StorageType for DeinterleavedBf16 {
    type Accumulator = f32;

    #[inline(always)]
    fn widen_block<const N: usize>(block: [Self; N]) -> [f32; N] {
        let mut wide = bf16::widen_block(map_block(block, |x| x.0));
        for (index, &pair) in block.as_chunks::<2>().0.iter().enumerate() {
            let pair: u32 = bytemuck::cast(pair);
            (wide[index], wide[N / 2 + index]) = (f32::from_bits(pair << 16), f32::from_bits(pair & !0xffff));
        }
        wide
    }

    #[inline(always)]
    fn narrow_block<const N: usize>(block: [f32; N]) -> [Self; N] {
        let mut narrow = map_block(bf16::narrow_block(block), Self);
        for (index, pair) in narrow.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            *pair = bytemuck::cast(
                round_to_bf16_high_bits(block[index]) >> 16
                    | round_to_bf16_high_bits(block[N / 2 + index]) & !0xffff,
            );
        }
        narrow
    }
}
