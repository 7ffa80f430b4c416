//! The generic reduction loop. It is compiled for several instruction sets, and the best one that the CPU
//! supports is selected at run time.

use std::ops::{BitAnd, BitOr, BitXor};

use multiversion::multiversion;

use super::number::{Accumulator, StorageType, map_block};
use crate::memory::{Source, Target};

/// A reduction kernel. Its parameters are `(target, sources, divisor)`.
pub type Kernel = fn(Target<'_>, &[Source<'_>], u32);

/// Number of elements held in registers while all sources are accumulated.
const BLOCK_ELEMENTS: usize = 64;
const SHORT_BLOCK_ELEMENTS: usize = 8;

pub trait Operator<A> {
    fn combine_values(left: A, right: A) -> A;
}

macro_rules! define_operators {
    ($($name:ident: $bound:path => $method:ident),*) => {$(
        pub struct $name;

        impl<A: $bound> Operator<A> for $name {
            #[inline(always)]
            fn combine_values(left: A, right: A) -> A {
                left.$method(right)
            }
        }
    )*};
}

define_operators! {
    Sum: Accumulator => compute_sum, Product: Accumulator => compute_product, Min: Accumulator => compute_min,
    Max: Accumulator => compute_max, And: BitAnd<Output = A> => bitand, Or: BitOr<Output = A> => bitor,
    Xor: BitXor<Output = A> => bitxor
}

/// `target[i] = (sources[0][i] ∘ sources[1][i] ∘ …) / divisor`, rounded once.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+f16c", "x86_64+avx2+f16c"))]
pub fn reduce_elements<T: StorageType, O: Operator<T::Accumulator>>(
    target: Target<'_>,
    sources: &[Source<'_>],
    divisor: u32,
) {
    assert!(sources.iter().all(|source| source.len() == target.len()));
    let next_index = reduce_blocks::<T, O, BLOCK_ELEMENTS>(target, sources, divisor, 0);
    let next_index = reduce_blocks::<T, O, SHORT_BLOCK_ELEMENTS>(target, sources, divisor, next_index);
    reduce_blocks::<T, O, 1>(target, sources, divisor, next_index);
}

/// Reduces complete blocks of `N` elements from `index` on. Returns the index of the first element left.
#[inline(always)]
fn reduce_blocks<T: StorageType, O: Operator<T::Accumulator>, const N: usize>(
    target: Target<'_>,
    sources: &[Source<'_>],
    divisor: u32,
    mut index: usize,
) -> usize {
    let Some((first, other_sources)) = sources.split_first() else { return index };
    while index + N <= target.len() / size_of::<T>() {
        // A closure is avoided here, because it would be compiled for the baseline instruction set.
        // SAFETY: the block is within `target`, and `reduce_elements` asserts that sources have its length.
        let mut total = T::widen_block::<N>(unsafe { load_block(*first, index) });
        for source in other_sources {
            // SAFETY: the block is within `target`, and `source` has the same length as `target`.
            let next = T::widen_block::<N>(unsafe { load_block(*source, index) });
            for lane in 0..N {
                total[lane] = O::combine_values(total[lane], next[lane]);
            }
        }
        if divisor != 1 {
            total = map_block(total, |value| value.divide_by_count(divisor));
        }
        // SAFETY: the loop condition ensures that elements `index..index + N` are within `target`.
        unsafe {
            store_block(target, index, T::narrow_block(map_block(total, Accumulator::canonicalize_nan)))
        };
        index += N;
    }
    index
}

/// Converts the elements of `source` from `A` to `B`, two types with the same accumulator type.
#[multiversion(targets("x86_64+avx2+f16c"))]
pub fn convert_elements<A: StorageType, B: StorageType<Accumulator = A::Accumulator>>(
    target: Target<'_>,
    source: Source<'_>,
) {
    let count = source.len() / size_of::<A>();
    assert!(target.len() == count * size_of::<B>());
    let blocked_count = count - count % BLOCK_ELEMENTS;
    for index in (0..blocked_count).step_by(BLOCK_ELEMENTS) {
        // SAFETY: `source` and `target` hold `count` elements, and the block ends at or before `count`.
        unsafe {
            store_block(
                target,
                index,
                B::narrow_block::<BLOCK_ELEMENTS>(A::widen_block(load_block(source, index))),
            )
        };
    }
    for index in blocked_count..count {
        // SAFETY: `source` and `target` hold `count` elements, and `index < count`.
        unsafe {
            store_block(target, index, B::narrow_block::<1>(A::widen_block(load_block(source, index))))
        };
    }
}

/// # Safety
/// Elements `index..index + N` must be within `source`.
#[inline(always)]
unsafe fn load_block<T: StorageType, const N: usize>(source: Source<'_>, index: usize) -> [T; N] {
    // SAFETY: the caller guarantees that the range is in bounds, and any bit pattern is a valid `T`.
    unsafe { source.as_ptr().cast::<T>().add(index).cast::<[T; N]>().read_unaligned() }
}

/// # Safety
/// Elements `index..index + N` must be within `target`.
#[inline(always)]
unsafe fn store_block<T: StorageType, const N: usize>(target: Target<'_>, index: usize, block: [T; N]) {
    // SAFETY: the caller guarantees that elements `index..index + N` are within `target`.
    unsafe { target.as_ptr().cast::<T>().add(index).cast::<[T; N]>().write_unaligned(block) }
}
