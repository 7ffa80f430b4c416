//! `f16` conversion with x86-64 instructions, inlined into the reduction kernels.

use std::arch::x86_64::{
    _MM_FROUND_TO_NEAREST_INT as NEAREST, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm512_cvtph_ps, _mm512_cvtps_ph,
};

use bytemuck::{Pod, Zeroable, cast};
use half::f16;

use super::number::StorageType;

macro_rules! define_f16_type {
    ($name:ident: $lanes:literal, $feature:tt, $widen:ident, $narrow:ident) => {
        /// A kernel for this type may be selected only if `is_supported` returns true.
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(f16);

        impl $name {
            #[inline]
            pub fn is_supported() -> bool {
                is_x86_feature_detected!($feature)
            }
        }

        impl StorageType for $name {
            type Accumulator = f32;

            #[inline(always)]
            fn widen_block<const N: usize>(block: [Self; N]) -> [f32; N] {
                let mut wide = [0.0; N];
                for (target, source) in wide.chunks_mut($lanes).zip(block.chunks($lanes)) {
                    // SAFETY: kernels for this type are selected only if the CPU has the target feature.
                    let lanes: [f32; $lanes] = cast(unsafe { $widen(cast(pad_lanes::<_, $lanes>(source))) });
                    target.copy_from_slice(&lanes[..source.len()]);
                }
                wide
            }

            #[inline(always)]
            fn narrow_block<const N: usize>(block: [f32; N]) -> [Self; N] {
                let mut narrow = [Self::zeroed(); N];
                for (target, source) in narrow.chunks_mut($lanes).zip(block.chunks($lanes)) {
                    let wide = cast(pad_lanes::<_, $lanes>(source));
                    // SAFETY: kernels for this type are selected only if the CPU has the target feature.
                    let lanes: [Self; $lanes] = cast(unsafe { $narrow::<NEAREST>(wide) });
                    target.copy_from_slice(&lanes[..source.len()]);
                }
                narrow
            }
        }
    };
}

define_f16_type!(F16x8: 8, "f16c", _mm256_cvtph_ps, _mm256_cvtps_ph);
define_f16_type!(F16x16: 16, "avx512f", _mm512_cvtph_ps, _mm512_cvtps_ph);

#[inline(always)]
fn pad_lanes<T: Pod, const N: usize>(elements: &[T]) -> [T; N] {
    let mut lanes = [T::zeroed(); N];
    lanes[..elements.len()].copy_from_slice(elements);
    lanes
}
