use bytemuck::Pod;
use half::bf16;

use super::*;
use crate::element::Element;

/// Reduces `values`, one per rank. Each is repeated to cover all three block sizes, at an unaligned address.
fn reduce_values<T: Element + Pod>(op: Op, values: &[T]) -> T {
    const ELEMENT_COUNT: usize = 64 + 8 + 1;
    let buffers: Vec<_> = values
        .iter()
        .map(|value| [&[0], &*bytemuck::bytes_of(value).repeat(ELEMENT_COUNT)].concat())
        .collect();
    let sources: Sources = buffers.iter().map(|bytes| Source::from(&bytes[1..])).collect();
    let mut result = vec![0; buffers[0].len()];
    Reduction { dtype: T::DTYPE, op, rank_count: values.len() as u32 }.reduce_sources(
        (&mut result[1..]).into(),
        &sources,
        Stage::Final,
    );
    let first = &result[1..][..size_of::<T>()];
    assert_eq!(result[1..], first.repeat(ELEMENT_COUNT), "expected the same result bits at every index");
    bytemuck::pod_read_unaligned(first)
}

#[test]
fn integer_sums_wrap_and_means_do_not() {
    assert_eq!(reduce_values(Op::Sum, &[200u8, 100]), 44);
    assert_eq!(reduce_values(Op::Product, &[i32::MIN, -1]), i32::MIN);
    assert_eq!(reduce_values(Op::Mean, &[200u8, 250]), 225);
    assert_eq!(reduce_values(Op::Mean, &[u64::MAX, u64::MAX - 2]), u64::MAX - 1);
    assert_eq!(reduce_values(Op::Mean, &[-128i8, -127]), -127);
    assert_eq!((reduce_values(Op::Min, &[-1i16, 1]), reduce_values(Op::Min, &[u16::MAX, 1])), (-1, 1));
}

#[test]
fn nan_from_any_rank_propagates_as_canonical_nan() {
    for nan_rank in 0..3 {
        let mut values = [1.0, f32::NEG_INFINITY, f32::INFINITY];
        values[nan_rank] = f32::from_bits(0xffc1_2345);
        for op in [Op::Min, Op::Max, Op::Sum] {
            assert_eq!(reduce_values(op, &values).to_bits(), f32::NAN.to_bits());
            assert!(reduce_values(op, &values.map(bf16::from_f32)).is_nan());
            assert!(reduce_values(op, &values.map(f16::from_f32)).is_nan());
            assert!(reduce_values(op, &values.map(F8E4M3::from_f32)).to_f32().is_nan());
            assert!(reduce_values(op, &values.map(F8E5M2::from_f32)).to_f32().is_nan());
        }
    }
}

#[test]
fn narrow_floats_are_rounded_once() {
    let mut values = [bf16::ONE; 16];
    values[0] = bf16::from_f32(256.0);
    assert_eq!(reduce_values(Op::Sum, &values).to_f32(), 272.0);
    assert_eq!(reduce_values(Op::Mean, &[f16::MAX; 5]), f16::MAX);
}

#[test]
fn e5m2_overflows_to_infinity_and_e4m3_saturates() {
    assert_eq!(reduce_values(Op::Sum, &[F8E5M2::from_f32(-57344.0); 2]).to_f32(), f32::NEG_INFINITY);
    assert_eq!(reduce_values(Op::Sum, &[F8E4M3::from_f32(448.0); 2]).to_f32(), 448.0);
}

#[test]
fn fp8_round_trips_and_bf16_rounding_matches_half_crate() {
    for bits in 0..=u8::MAX {
        let (e4m3, e5m2) = (F8E4M3::from_bits(bits), F8E5M2::from_bits(bits));
        assert!(e4m3.to_f32().is_nan() || reduce_values(Op::Sum, &[e4m3]).to_bits() == bits);
        assert!(e5m2.to_f32().is_nan() || reduce_values(Op::Sum, &[e5m2]).to_bits() == bits);
    }
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let pair = [random.u16(..), random.u16(..)].map(bf16::from_bits);
        let expected = bf16::from_f32(pair[0].to_f32() * pair[1].to_f32());
        assert!(expected.is_nan() || reduce_values(Op::Product, &pair).to_bits() == expected.to_bits());
    }
}

#[test]
fn f16_rounding_matches_half_crate() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..20_000 {
        let pair = [random.u16(..), random.u16(..)].map(f16::from_bits);
        let expected = f16::from_f32(pair[0].to_f32() + pair[1].to_f32());
        assert!(expected.is_nan() || reduce_values(Op::Sum, &pair).to_bits() == expected.to_bits());
    }
}

#[test]
fn optimized_16_bit_float_kernels_preserve_element_order() {
    let mut random = fastrand::Rng::with_seed(3);
    let bytes: [Vec<u8>; 3] = [(); 3].map(|()| (0..2 * (128 + 24 + 7)).map(|_| random.u8(..)).collect());
    let run_kernel = |kernel: Kernel| {
        let mut result = vec![0; bytes[0].len()];
        kernel((&mut result[..]).into(), &bytes.each_ref().map(|input| input[..].into()), 3);
        result
    };
    assert_eq!(
        run_kernel(reduce_elements::<DeinterleavedBf16, Sum>),
        run_kernel(reduce_elements::<bf16, Sum>)
    );
    #[cfg(target_arch = "x86_64")]
    {
        assert!(
            !f16c::F16x8::is_supported()
                || run_kernel(reduce_elements::<f16c::F16x8, Sum>) == run_kernel(reduce_elements::<f16, Sum>)
        );
        assert!(
            !f16c::F16x16::is_supported()
                || run_kernel(reduce_elements::<f16c::F16x16, Sum>)
                    == run_kernel(reduce_elements::<f16, Sum>)
        );
    }
}
