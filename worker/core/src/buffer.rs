//! The input and output buffers of calls: typed slices, or bytes with a run-time `DType`.

use std::ops::Range;

use ringleader_shared::call::DType;

use crate::element::Element;
use crate::error::{Error, Result};
use crate::memory::{Source, Target};
use crate::stream::Stream;

/// The input buffer of a call. Slices, arrays and vectors of any [`Element`] convert into it.
#[derive(Debug, Clone, Copy)]
pub struct Buffer<'a> {
    /// If `stream` is set, this is device memory, which must never be read on the host.
    bytes: Source<'a>,
    dtype: DType,
    is_complex: bool,
    stream: Option<Stream>,
}

/// The output buffer of a call. Mutable slices, arrays and vectors convert into it.
#[derive(Debug)]
pub struct BufferMut<'a> {
    bytes: Target<'a>,
    dtype: DType,
    is_complex: bool,
    stream: Option<Stream>,
}

/// Everything about a buffer's elements that a sender and a receiver must agree on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ElementType {
    pub dtype: DType,
    pub is_complex: bool,
}

impl ElementType {
    #[inline]
    pub fn to_bits(self) -> u8 {
        self.dtype as u8 | u8::from(self.is_complex) << 7
    }

    #[inline]
    pub fn from_bits(bits: u8) -> Option<Self> {
        Some(Self { dtype: DType::from_repr(bits & 0x7f)?, is_complex: bits >> 7 == 1 })
    }

    /// Formats `count` values of `dtype`, such as `8 x f32` or `4 x complex f32`.
    pub fn format_count(self, count: u64) -> String {
        match self.is_complex {
            true => format!("{} x complex {}", count / 2, self.dtype),
            false => format!("{count} x {}", self.dtype),
        }
    }
}

impl From<DType> for ElementType {
    fn from(dtype: DType) -> Self {
        Self { dtype, is_complex: false }
    }
}

fn check_byte_count(byte_count: usize, dtype: DType) -> Result<()> {
    match byte_count % dtype.size() {
        0 => Ok(()),
        _ => Err(Error::Argument(format!(
            "the length of `bytes` must be a multiple of the {dtype} element size {}, got {byte_count}",
            dtype.size()
        ))),
    }
}

impl<'a> Buffer<'a> {
    /// Creates a buffer over `bytes`, which holds elements of `dtype` at any alignment.
    pub fn from_bytes(bytes: &'a [u8], dtype: DType) -> Result<Self> {
        check_byte_count(bytes.len(), dtype).map(|()| Self::from_view(bytes.into(), dtype))
    }

    /// Creates a buffer over the `count` elements at `start`, at any alignment.
    ///
    /// # Safety
    /// For `'a`, the elements must remain readable, and only the call itself may write them.
    pub unsafe fn from_raw(start: *const u8, count: usize, dtype: DType) -> Self {
        // SAFETY: the caller guarantees that the `count` elements at `start` are readable for `'a`.
        Self::from_view(unsafe { Source::from_raw(start, count * dtype.size()) }, dtype)
    }

    /// Creates a buffer over the `count` elements at the device address `address`, for calls that are
    /// ordered on `stream`. For cudarc slices, use `cuda::read`.
    ///
    /// # Safety
    /// `stream` must belong to the primary context of the GPU that owns `address`. Until the call completes
    /// on `stream`, the stream and the memory must remain valid, and the elements must not be written.
    pub unsafe fn from_device(address: u64, count: usize, dtype: DType, stream: Stream) -> Self {
        // SAFETY: `stream` is set, so the bytes are never read on the host.
        Self {
            stream: Some(stream.to_thread_independent()),
            ..unsafe { Self::from_raw(address as _, count, dtype) }
        }
    }

    /// Sets whether consecutive elements are the real and imaginary parts of complex numbers. The call still
    /// works on the parts, but ranks that differ in this get a mismatch error.
    #[inline]
    pub fn with_complex(self, is_complex: bool) -> Self {
        Self { is_complex, ..self }
    }

    #[doc(hidden)]
    #[inline]
    pub fn get_element_type(&self) -> ElementType {
        ElementType { dtype: self.dtype, is_complex: self.is_complex }
    }

    /// Returns the element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the number of elements.
    #[inline]
    pub fn count(&self) -> usize {
        self.bytes.len() >> self.dtype.size().trailing_zeros()
    }

    /// Returns a pointer to the first element.
    pub fn as_ptr(&self) -> *const u8 {
        self.bytes.as_ptr()
    }

    /// Returns a copy of the buffer's bytes. Panics if the buffer is on a GPU.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.as_host_view().append_to(&mut bytes);
        bytes
    }

    #[inline]
    #[doc(hidden)]
    pub fn from_view(bytes: Source<'a>, dtype: DType) -> Self {
        Self { bytes, dtype, is_complex: false, stream: None }
    }

    #[inline]
    #[doc(hidden)]
    pub fn get_stream(&self) -> Option<Stream> {
        self.stream
    }

    #[inline]
    #[doc(hidden)]
    #[expect(clippy::len_without_is_empty, reason = "the length in bytes is not part of the public API")]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    #[doc(hidden)]
    pub fn as_host_view(&self) -> Source<'a> {
        assert!(self.stream.is_none() || self.bytes.is_empty(), "expected a host buffer, got a GPU buffer");
        self.bytes
    }

    /// Returns the view for address calculations only, because it may refer to device memory.
    #[doc(hidden)]
    pub fn as_raw_view(&self) -> Source<'a> {
        self.bytes
    }

    /// Returns the address and the length in bytes.
    #[inline]
    #[doc(hidden)]
    pub fn get_region(&self) -> (u64, usize) {
        (self.as_ptr() as u64, self.len())
    }

    #[doc(hidden)]
    pub fn slice_range(&self, byte_range: Range<usize>) -> Self {
        self.with_view(self.bytes.slice_range(byte_range))
    }

    /// Returns a buffer over `bytes` with this buffer's element type and stream.
    #[doc(hidden)]
    pub fn with_view(&self, bytes: Source<'a>) -> Self {
        Self { bytes, ..*self }
    }
}

impl<'a> BufferMut<'a> {
    /// Creates a buffer over `bytes`, which holds elements of `dtype` at any alignment.
    pub fn from_bytes(bytes: &'a mut [u8], dtype: DType) -> Result<Self> {
        check_byte_count(bytes.len(), dtype).map(|()| Self::from_view(bytes.into(), dtype))
    }

    /// Creates a buffer over the `count` elements at `start`, at any alignment.
    ///
    /// # Safety
    /// For `'a`, the elements must remain writable, and only the call itself may access them.
    pub unsafe fn from_raw(start: *mut u8, count: usize, dtype: DType) -> Self {
        // SAFETY: the caller guarantees exclusive write access to the `count` elements at `start` for `'a`.
        Self::from_view(unsafe { Target::from_raw(start, count * dtype.size()) }, dtype)
    }

    /// Creates a buffer over the `count` elements at the device address `address`, for calls that are
    /// ordered on `stream`.
    ///
    /// # Safety
    /// The requirements of [`Buffer::from_device`] apply, and the `count` elements at `address` must not be
    /// accessed through another pointer.
    pub unsafe fn from_device(address: u64, count: usize, dtype: DType, stream: Stream) -> Self {
        // SAFETY: `stream` is set, so the bytes are never accessed on the host.
        Self {
            stream: Some(stream.to_thread_independent()),
            ..unsafe { Self::from_raw(address as _, count, dtype) }
        }
    }

    /// Sets whether consecutive elements are the real and imaginary parts of complex numbers. The call still
    /// works on the parts, but ranks that differ in this get a mismatch error.
    #[inline]
    pub fn with_complex(self, is_complex: bool) -> Self {
        Self { is_complex, ..self }
    }

    #[doc(hidden)]
    #[inline]
    pub fn get_element_type(&self) -> ElementType {
        ElementType { dtype: self.dtype, is_complex: self.is_complex }
    }

    /// Returns the element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the number of elements.
    #[inline]
    pub fn count(&self) -> usize {
        self.as_buffer().count()
    }

    /// Returns a mutable pointer to the first element.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.bytes.as_ptr()
    }

    /// Returns a read-only view of the elements.
    #[inline]
    pub fn as_buffer(&self) -> Buffer<'_> {
        self.as_input()
    }

    /// Reborrows the elements with a shorter lifetime, so that this buffer can be used again afterwards.
    pub fn reborrow(&mut self) -> BufferMut<'_> {
        BufferMut::from_alias(self)
    }

    /// Copies `source` into this buffer. Both must have the same element type and count. Panics if either
    /// is on a GPU.
    pub fn copy_from(&mut self, source: Buffer<'_>) -> Result<()> {
        if (source.dtype, source.count()) != (self.dtype, self.count()) {
            let (count, dtype) = (self.count(), self.dtype);
            return Err(Error::Argument(format!(
                "`source` has {} x {}, expected {count} x {dtype}",
                source.count(),
                source.dtype
            )));
        }
        self.as_host_view().copy_from(source.as_host_view());
        self.normalize_bools();
        Ok(())
    }

    #[inline]
    #[doc(hidden)]
    pub fn from_view(bytes: Target<'a>, dtype: DType) -> Self {
        Self { bytes, dtype, is_complex: false, stream: None }
    }

    /// Returns a buffer that aliases `other`. This is allowed because `Target` views may overlap.
    #[doc(hidden)]
    pub fn from_alias(other: &Self) -> Self {
        Self { ..*other }
    }

    #[inline]
    #[doc(hidden)]
    pub fn as_input(&self) -> Buffer<'a> {
        Buffer {
            bytes: self.bytes.as_source(),
            dtype: self.dtype,
            is_complex: self.is_complex,
            stream: self.stream,
        }
    }

    #[inline]
    #[doc(hidden)]
    #[expect(clippy::len_without_is_empty, reason = "the length in bytes is not part of the public API")]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    #[doc(hidden)]
    pub fn as_host_view(&self) -> Target<'a> {
        assert!(self.stream.is_none() || self.bytes.is_empty(), "expected a host buffer, got a GPU buffer");
        self.bytes
    }

    /// Returns the view for address calculations only, because it may refer to device memory.
    #[doc(hidden)]
    pub fn as_raw_view(&self) -> Target<'a> {
        self.bytes
    }

    #[doc(hidden)]
    pub fn slice_range(&self, byte_range: Range<usize>) -> Self {
        self.with_view(self.bytes.slice_range(byte_range))
    }

    /// Returns a buffer over `bytes` with this buffer's element type and stream.
    #[doc(hidden)]
    pub fn with_view(&self, bytes: Target<'a>) -> Self {
        Self { bytes, ..*self }
    }

    /// Sets each `bool` element to 0 or 1, the only valid values, because a peer may have sent any byte.
    #[inline]
    #[doc(hidden)]
    pub fn normalize_bools(&mut self) {
        if self.dtype == DType::Bool && self.stream.is_none() {
            crate::reduce::normalize_bools(self.bytes);
        }
    }
}

impl<'a, T: Element> From<&'a [T]> for Buffer<'a> {
    #[inline]
    fn from(elements: &'a [T]) -> Self {
        // SAFETY: the borrow lasts for `'a`, and an `Element` has no padding.
        unsafe { Self::from_raw(elements.as_ptr().cast(), elements.len(), T::DTYPE) }
    }
}

impl<'a, T: Element> From<&'a mut [T]> for BufferMut<'a> {
    #[inline]
    fn from(elements: &'a mut [T]) -> Self {
        // SAFETY: the borrow lasts for `'a`. Every bit pattern is a valid `Element`, except for `bool`
        // outputs, which `normalize_bools` corrects before a call returns.
        unsafe { Self::from_raw(elements.as_mut_ptr().cast(), elements.len(), T::DTYPE) }
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for Buffer<'a> {
    fn from(elements: &'a Vec<T>) -> Self {
        elements.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for BufferMut<'a> {
    fn from(elements: &'a mut Vec<T>) -> Self {
        elements.as_mut_slice().into()
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for Buffer<'a> {
    fn from(elements: &'a [T; N]) -> Self {
        elements.as_slice().into()
    }
}

impl<'a, T: Element, const N: usize> From<&'a mut [T; N]> for BufferMut<'a> {
    fn from(elements: &'a mut [T; N]) -> Self {
        elements.as_mut_slice().into()
    }
}

/// A buffer that an asynchronous call owns while it runs, and returns on completion. This ownership makes
/// it safe to drop or leak a [`Handle`](crate::handle::Handle).
pub trait Storage: Send + 'static {
    /// Returns the elements as an input buffer.
    fn buffer(&self) -> Buffer<'_>;

    /// Returns the elements as an output buffer.
    fn buffer_mut(&mut self) -> BufferMut<'_>;

    /// Resizes the storage before a message of `count` elements is received. Fixed-size storage ignores it.
    fn fit(&mut self, count: usize) {
        _ = count;
    }

    /// Called when a send or a receive has succeeded, before its handle or `wait_all` can see that. Shared storage
    /// publishes its elements here, because the handle may never be used. The default does nothing.
    fn finish_transfer(&mut self) {}

    /// Whether the caller can still read the elements without the handle, as with a Python array. Dropping the
    /// handle of a receive into such storage does not cancel the receive. The default is false.
    fn is_shared(&self) -> bool {
        false
    }
}

impl<T: Element> Storage for Vec<T> {
    fn buffer(&self) -> Buffer<'_> {
        self.into()
    }

    fn buffer_mut(&mut self) -> BufferMut<'_> {
        self.into()
    }

    /// If the allocation fails, the vector is unchanged and the receive fails because it is too small.
    fn fit(&mut self, count: usize) {
        if count <= self.len() {
            self.truncate(count);
        } else if let Ok(resized) = allocate_zeroed(count) {
            *self = resized;
        }
    }
}

impl<T: Element> Storage for Box<[T]> {
    fn buffer(&self) -> Buffer<'_> {
        (&**self).into()
    }

    fn buffer_mut(&mut self) -> BufferMut<'_> {
        (&mut **self).into()
    }
}

/// Returns the first `len` bytes of the reusable buffer `scratch`, reallocating it if it is too small.
pub fn reserve_scratch(scratch: &mut Vec<u8>, len: usize) -> Result<Target<'_>> {
    if scratch.len() < len {
        *scratch = allocate_zeroed(len)?;
    }
    Ok((&mut scratch[..len]).into())
}

/// Allocates `count` zeroed elements. Returns an error if the allocation fails.
pub fn allocate_zeroed<T: Element>(count: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(count)
        .map_err(|()| Error::System(format!("out of memory: cannot allocate {count} x {}", T::DTYPE)))
}
