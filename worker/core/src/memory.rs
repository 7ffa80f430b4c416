//! Byte views that may overlap, as the input and output of an in-place call do.
//!
//! A [`Target`] behaves like `&[Cell<u8>]`, and a [`Source`] is its read-only counterpart. Neither
//! returns a reference from a safe method, and neither requires alignment.

use std::marker::PhantomData;
use std::ops::Range;

use ringleader_sys::cache::{self, StoreMode};

/// A read-only view of bytes.
#[derive(Debug, Clone, Copy)]
pub struct Source<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// A readable and writable view of bytes.
#[derive(Debug, Clone, Copy)]
pub struct Target<'a>(Source<'a>, StoreMode);

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), borrow: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for Target<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(Source { start: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData }, StoreMode::Cached)
    }
}

impl Source<'_> {
    pub const EMPTY: Source<'static> = Source { start: std::ptr::dangling(), len: 0, borrow: PhantomData };

    /// # Safety
    /// While the view is in use, the `len` bytes at `start` must be readable, and no other thread may write
    /// them.
    #[inline]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Panics if `range` is out of bounds.
    #[inline]
    pub fn slice_range(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self }
    }

    /// Returns the part of `range` that is in bounds, which may be empty.
    #[inline]
    pub fn clamp_range(self, range: &Range<usize>) -> Self {
        self.slice_range(range.start.min(self.len)..range.end.min(self.len))
    }

    /// Returns the view without its first `count` bytes. It is empty if `count` exceeds the length.
    #[inline]
    pub fn skip_bytes(self, count: usize) -> Self {
        self.clamp_range(&(count..usize::MAX))
    }

    #[inline]
    pub fn has_overlap(self, other: Source<'_>) -> bool {
        let (self_start, other_start) = (self.start.addr(), other.start.addr());
        self_start.max(other_start) < (self_start + self.len).min(other_start + other.len)
    }

    /// # Safety
    /// The bytes must not be written while the returned slice is in use.
    #[inline]
    pub unsafe fn as_slice<'s>(self) -> &'s [u8] {
        // SAFETY: the caller guarantees that the bytes are not written. An empty view may have an invalid
        // address, so it is handled separately.
        if self.is_empty() { &[] } else { unsafe { std::slice::from_raw_parts(self.start, self.len) } }
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: `self.len` bytes of capacity were reserved, and the view cannot alias `bytes`, which is
        // borrowed mutably.
        unsafe {
            bytes.as_mut_ptr().add(bytes.len()).copy_from_nonoverlapping(self.start, self.len);
            bytes.set_len(bytes.len() + self.len);
        }
    }
}

impl<'a> Target<'a> {
    pub const EMPTY: Target<'static> = Target(Source::EMPTY, StoreMode::Cached);

    /// # Safety
    /// While the view is in use, the `len` bytes at `start` must be writable, and no other thread may access
    /// them.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self(Source { start, len, borrow: PhantomData }, StoreMode::Cached)
    }

    /// Selects the store mode for a write-only output, given that `rank_count` ranks share the cache.
    #[inline]
    pub fn as_output(self, rank_count: usize) -> Self {
        self.with_store(StoreMode::select_for_output(self.len(), rank_count))
    }

    #[inline]
    pub fn with_store(self, store: StoreMode) -> Self {
        Self(self.0, store)
    }

    #[inline]
    pub fn get_store_mode(self) -> StoreMode {
        self.1
    }

    #[inline]
    pub fn as_source(self) -> Source<'a> {
        self.0
    }

    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    #[inline]
    pub fn len(self) -> usize {
        self.0.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn slice_range(self, range: Range<usize>) -> Self {
        Self(self.0.slice_range(range), self.1)
    }

    #[inline]
    pub fn clamp_range(self, range: &Range<usize>) -> Self {
        Self(self.0.clamp_range(range), self.1)
    }

    #[inline]
    pub fn skip_bytes(self, count: usize) -> Self {
        Self(self.0.skip_bytes(count), self.1)
    }

    /// # Safety
    /// The bytes must not be accessed through another pointer while the returned slice is in use.
    #[inline]
    pub unsafe fn as_slice<'s>(self) -> &'s mut [u8] {
        // An empty view may have an invalid address.
        if self.is_empty() {
            return &mut [];
        }
        // SAFETY: the view is valid for its length, and the caller guarantees exclusive access.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) }
    }

    /// Copies `intermediate` to this view and `source` to `intermediate` in one pass, so that memory reads
    /// and writes overlap. Returns false without copying unless this view uses non-temporal stores, has the
    /// length of `source`, and the three views are disjoint.
    pub fn try_copy_through(self, intermediate: Target<'_>, source: Source<'_>) -> bool {
        let intermediate = intermediate.slice_range(0..source.len);
        let is_applicable = self.1 == StoreMode::NonTemporal
            && self.len() == source.len
            && !(source.has_overlap(self.0)
                || intermediate.0.has_overlap(self.0)
                || intermediate.0.has_overlap(source));
        if is_applicable {
            // SAFETY: all three views are valid for `source.len` bytes, and do not overlap.
            unsafe {
                cache::copy_through_non_temporal(
                    source.start,
                    intermediate.as_ptr(),
                    self.as_ptr(),
                    source.len,
                )
            }
        }
        is_applicable
    }

    /// Copies `source` to the start of this view. Panics if `source` is longer than this view.
    #[inline]
    pub fn copy_from(self, source: Source<'_>) {
        assert!(source.len <= self.len());
        if self.1 == StoreMode::NonTemporal && !source.has_overlap(self.0) {
            // SAFETY: both views are valid for `source.len` bytes, and do not overlap.
            unsafe { cache::copy_non_temporal(source.start, self.as_ptr(), source.len) }
        } else if source.start != self.0.start {
            // SAFETY: both views are valid for `source.len` bytes, and `ptr::copy` allows overlap.
            unsafe { std::ptr::copy(source.start, self.as_ptr(), source.len) }
        }
    }
}
