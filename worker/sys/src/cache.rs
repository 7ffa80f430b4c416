//! Non-temporal (cache-bypassing) copies, the policy for choosing them, and prefetching.

use std::ops::Range;
use std::sync::LazyLock;

/// One cache line, as SIMD register values.
#[cfg(target_arch = "x86_64")]
type CacheLine = [std::arch::x86_64::__m256i; 2];
#[cfg(not(target_arch = "x86_64"))]
type CacheLine = [u8; 64];

/// Size of the last-level cache. `usize::MAX` if it is unknown, so that every output counts as fitting.
static LAST_LEVEL_CACHE_BYTES: LazyLock<usize> =
    LazyLock::new(|| crate::linux::get_last_level_cache_bytes().unwrap_or(usize::MAX));

/// The kind of store instruction used to write a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreMode {
    Cached,
    /// Bypasses the cache, so that the CPU does not read a cache line before overwriting it.
    NonTemporal,
}

impl StoreMode {
    /// Selects non-temporal stores if `rank_count` outputs of `bytes` each do not fit in the last-level
    /// cache, because they would be evicted anyway.
    #[inline]
    pub fn select_for_output(bytes: usize, rank_count: usize) -> Self {
        if bytes.saturating_mul(rank_count) >= *LAST_LEVEL_CACHE_BYTES {
            Self::NonTemporal
        } else {
            Self::Cached
        }
    }
}

/// Copies `len` bytes from `source` to `destination` with non-temporal stores.
///
/// # Safety
/// The requirements of `ptr::copy_nonoverlapping` apply.
pub unsafe fn copy_non_temporal(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: the caller guarantees that both pointers are valid for `len` bytes and do not overlap.
    unsafe {
        for Range { start, end } in
            stream_lines(destination, len, |offset| source.add(offset).cast::<CacheLine>().read_unaligned())
        {
            destination.add(start).copy_from_nonoverlapping(source.add(start), end - start);
        }
    }
}

/// Copies `intermediate` to `destination` with non-temporal stores, and `source` to `intermediate`.
///
/// # Safety
/// All three pointers must be valid for `len` bytes, and the ranges must not overlap.
pub unsafe fn copy_through_non_temporal(
    source: *const u8,
    intermediate: *mut u8,
    destination: *mut u8,
    len: usize,
) {
    // SAFETY: the caller guarantees that all three pointers are valid for `len` bytes and do not overlap.
    unsafe {
        let replace_line = |offset| {
            let line_pointer = intermediate.add(offset).cast::<CacheLine>();
            let old_line = line_pointer.read_unaligned();
            line_pointer.write_unaligned(source.add(offset).cast::<CacheLine>().read_unaligned());
            old_line
        };
        for Range { start, end } in stream_lines(destination, len, replace_line) {
            destination.add(start).copy_from_nonoverlapping(intermediate.add(start), end - start);
            intermediate.add(start).copy_from_nonoverlapping(source.add(start), end - start);
        }
    }
}

/// Writes `load_line(offset)` with non-temporal stores to each aligned cache line in the `len` bytes at
/// `destination`. Returns the unwritten head and tail ranges, which cover all bytes on a CPU without AVX.
///
/// # Safety
/// `destination` must be valid for writes of `len` bytes.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
unsafe fn stream_lines(
    destination: *mut u8,
    len: usize,
    load_line: impl Fn(usize) -> CacheLine,
) -> [Range<usize>; 2] {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the caller guarantees that `destination` is writable for `len` bytes, and AVX was detected.
        return unsafe { stream_lines_with_avx(destination, len, load_line) };
    }
    [0..len, len..len]
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_lines_with_avx(
    destination: *mut u8,
    len: usize,
    load_line: impl Fn(usize) -> CacheLine,
) -> [Range<usize>; 2] {
    use std::arch::x86_64::{_mm_sfence, _mm256_stream_si256};
    const LINE_BYTES: usize = size_of::<CacheLine>();
    let start = destination.align_offset(LINE_BYTES).min(len);
    let end = len - (len - start) % LINE_BYTES;
    for offset in (start..end).step_by(LINE_BYTES) {
        let [low, high] = load_line(offset);
        // SAFETY: the line at `offset` is aligned and within the `len` bytes at `destination`.
        unsafe {
            _mm256_stream_si256(destination.add(offset).cast(), low);
            _mm256_stream_si256(destination.add(offset + LINE_BYTES / 2).cast(), high);
        }
    }
    // The fence orders the non-temporal stores before any later access.
    _mm_sfence();
    [0..start, end..len]
}

/// Prefetches the cache line at `_address` for reading.
#[inline]
pub fn prefetch_line(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and is valid for any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast())
    };
}

#[cfg(test)]
mod tests {
    #[test]
    fn non_temporal_copy_writes_only_destination_range() {
        let source: Vec<u8> = (1..=255).collect();
        for (offset, len) in (0..65).flat_map(|offset| (0..200).map(move |len| (offset, len))) {
            let (mut destination, mut expected) = ([0; 300], [0; 300]);
            expected[offset..][..len].copy_from_slice(&source[3..][..len]);
            // SAFETY: both slices have at least `len` bytes.
            unsafe {
                super::copy_non_temporal(source[3..].as_ptr(), destination[offset..].as_mut_ptr(), len)
            };
            assert_eq!(destination, expected);
        }
    }

    #[test]
    fn copy_through_updates_intermediate_and_destination() {
        let (source, initial_intermediate): (Vec<u8>, Vec<u8>) =
            ((1..=255).collect(), (1..=255).rev().collect());
        for (offset, len) in (0..65).flat_map(|offset| (0..200).map(move |len| (offset, len))) {
            let (mut destination, mut intermediate) = ([0; 300], initial_intermediate.clone());
            let mut expected = (destination, intermediate.clone());
            expected.0[offset..][..len].copy_from_slice(&initial_intermediate[5..][..len]);
            expected.1[5..][..len].copy_from_slice(&source[3..][..len]);
            // SAFETY: all three slices have at least `len` bytes, and are separate allocations.
            unsafe {
                super::copy_through_non_temporal(
                    source[3..].as_ptr(),
                    intermediate[5..].as_mut_ptr(),
                    destination[offset..].as_mut_ptr(),
                    len,
                )
            };
            assert_eq!((destination, intermediate), expected);
        }
    }
}
