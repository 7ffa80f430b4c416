//! Lossy encodings of `f32` for slow links, and sums of encoded data. Elements are encoded in *units* of
//! `UNIT_ELEMENTS`.

use bytemuck::{Pod, Zeroable};
use half::bf16;
use multiversion::multiversion;

use super::number::{Accumulator, StorageType, map_block};

const UNIT_ELEMENTS: usize = 256;

/// Size of the `f32` data that one [`Encoding`] value represents.
pub const UNIT_BYTES: usize = size_of::<Unit>();

type Unit = [f32; UNIT_ELEMENTS];

/// One encoded unit. An encoding preserves NaN and infinities, and keeps finite values finite.
pub trait Encoding: Pod {
    fn encode_unit(unit: Unit) -> Self;
    fn decode_unit(&self) -> Unit;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bf16Unit([bf16; UNIT_ELEMENTS]);

impl Encoding for Bf16Unit {
    #[inline(always)]
    fn encode_unit(unit: Unit) -> Self {
        let max_value = bf16::MAX.to_f32_const();
        Self(bf16::narrow_block(map_block(unit, |x| {
            if x.is_finite() { x.clamp(-max_value, max_value) } else { x.canonicalize_nan() }
        })))
    }

    #[inline(always)]
    fn decode_unit(&self) -> Unit {
        bf16::widen_block(self.0)
    }
}

/// A unit quantized to `i8`, scaled by its largest finite magnitude.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int8Unit {
    max_magnitude: f32,
    values: [i8; UNIT_ELEMENTS],
}

impl Int8Unit {
    const MAX_FINITE: f32 = 125.0;
    const INFINITY: i8 = 126;
    const NAN: i8 = 127;

    /// Adding this to a small float rounds it to the nearest integer, stored in the low mantissa bits.
    const ROUNDING_BIAS: f32 = (3 << 22) as f32;
}

impl Encoding for Int8Unit {
    #[inline(always)]
    fn encode_unit(unit: Unit) -> Self {
        // Non-negative floats have the same order as their bit patterns.
        let magnitudes = map_block(unit, |x| if x.is_finite() { x.abs().to_bits() } else { 0 });
        let max_magnitude = f32::from_bits(magnitudes.into_iter().fold(0, u32::max));
        let divisor = if max_magnitude == 0.0 { 1.0 } else { max_magnitude };
        let quantize_value = |x: f32| {
            let limit = f32::from(Self::INFINITY);
            let quantized =
                ((x / divisor * Self::MAX_FINITE).clamp(-limit, limit) + Self::ROUNDING_BIAS).to_bits() as i8;
            if x.is_nan() { Self::NAN } else { quantized }
        };
        Self { max_magnitude, values: map_block(unit, quantize_value) }
    }

    #[inline(always)]
    fn decode_unit(&self) -> Unit {
        map_block(self.values, |quantized| {
            let (fraction, is_infinite) =
                (f32::from(quantized) / Self::MAX_FINITE, quantized.wrapping_abs() == Self::INFINITY);
            let value = fraction * if is_infinite { f32::INFINITY } else { self.max_magnitude };
            if quantized == Self::NAN { f32::NAN } else { value }
        })
    }
}

/// Encodes the `f32` bytes in `floats` into `target`. A partial last unit is padded with zeros.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2", "x86_64+avx2"))]
pub fn encode_buffer<C: Encoding>(target: &mut [C], floats: &[u8]) {
    for (encoded_unit, bytes) in target.iter_mut().zip(floats.chunks(UNIT_BYTES)) {
        let mut unit = [0.0; UNIT_ELEMENTS];
        bytemuck::bytes_of_mut(&mut unit)[..bytes.len()].copy_from_slice(bytes);
        *encoded_unit = C::encode_unit(unit);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2", "x86_64+avx2"))]
pub fn decode_buffer<C: Encoding>(floats: &mut [u8], encoded_units: &[C]) {
    for (bytes, encoded_unit) in floats.chunks_mut(UNIT_BYTES).zip(encoded_units) {
        bytes.copy_from_slice(&bytemuck::bytes_of(&encoded_unit.decode_unit())[..bytes.len()]);
    }
}

/// Sums `blocks`, which holds one block of `target.len()` units per rank, in rank order, and encodes the
/// sum divided by `divisor` into `target`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2", "x86_64+avx2"))]
pub fn sum_blocks<C: Encoding>(target: &mut [C], blocks: &[C], divisor: u32) {
    let block_len = target.len();
    for (index, encoded_unit) in target.iter_mut().enumerate() {
        let mut total = [0.0; UNIT_ELEMENTS];
        for block in blocks.chunks(block_len) {
            for (total, value) in total.iter_mut().zip(block[index].decode_unit()) {
                *total += value;
            }
        }
        *encoded_unit = C::encode_unit(map_block(total, |value| value.divide_by_count(divisor)));
    }
}
