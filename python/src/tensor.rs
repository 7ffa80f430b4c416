//! Strided tensors borrowed from Python, and copies between them and contiguous byte buffers.

use std::fmt;
use std::ops::Range;

use pyo3::prelude::*;
use ringleader::{DType, Op};

use crate::storage_lock;

/// A tensor's element type, expressed as a `DType`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ElementType {
    pub dtype: DType,
    pub kind: ElementKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ElementKind {
    Scalar,
    /// Two `dtype` values: the real and the imaginary part.
    Complex,
    /// A one-byte type that can be transferred but not reduced, with its DLPack type code.
    Opaque(u8),
}

impl ElementType {
    /// Returns the number of `dtype` values per element.
    pub fn get_lane_count(self) -> usize {
        if self.kind == ElementKind::Complex { 2 } else { 1 }
    }

    pub fn get_byte_count(self) -> usize {
        self.dtype.size() * self.get_lane_count()
    }

    /// Whether applying `op` to each `dtype` lane gives the correct reduction of the elements.
    pub fn supports_lanewise_reduction(self, op: Op) -> bool {
        self.kind == ElementKind::Scalar
            || (self.kind == ElementKind::Complex && matches!(op, Op::Sum | Op::Mean))
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            ElementKind::Scalar => write!(f, "{}", self.dtype),
            ElementKind::Complex => write!(f, "complex {}", self.dtype),
            ElementKind::Opaque(code) => write!(f, "DLPack type {code}"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Host,
    /// Calls are ordered on `stream`. If `is_current`, it is the current stream of the tensor's framework,
    /// which orders later work after them. Otherwise calls must complete before they return.
    Cuda {
        stream: usize,
        is_current: bool,
    },
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub length: usize,
    pub stride_bytes: isize,
}

/// The Python object that keeps a tensor's memory allocated.
pub enum Owner {
    /// A DLPack capsule, or the result of `lock_storage`.
    Export(Py<PyAny>),
    /// A PyTorch storage. The tensor itself is not sufficient: `set_` and `.data =` replace its storage.
    TorchStorage(Py<PyAny>),
}

pub struct Tensor {
    owner: Owner,
    base_address: *mut u8,
    /// The size of a segment: the longest sequence of row-major elements that is contiguous in memory.
    segment_bytes: usize,
    /// The axes that are not merged into a segment, innermost first.
    axes: Vec<Axis>,
    is_writable: bool,
    pub shape: Vec<usize>,
    pub element_count: usize,
    pub element: ElementType,
    pub device: Device,
}

// SAFETY: the memory has no thread affinity. As with any array operation that releases the GIL, the
// Python program must not access the memory while a call uses it.
unsafe impl Send for Tensor {}
// SAFETY: the fields are immutable, and the Python program must not access the memory while a call uses it.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// `axes` are ordered innermost first.
    ///
    /// # Safety
    /// Every element that `axes` address from `base_address` must be valid for the lifetime of `owner`.
    pub unsafe fn new(
        owner: Owner,
        base_address: *mut u8,
        mut axes: Vec<Axis>,
        element: ElementType,
        device: Device,
        is_writable: bool,
    ) -> Self {
        let element_count =
            axes.iter().fold(1usize, |element_count, axis| element_count.saturating_mul(axis.length));
        let shape = axes.iter().rev().map(|axis| axis.length).collect();
        axes.retain(|axis| axis.length > 1 && element_count > 0);
        let mut segment_bytes = element.get_byte_count() * element_count.min(1);
        while axes.first().is_some_and(|axis| axis.stride_bytes == segment_bytes as isize) {
            segment_bytes *= axes.remove(0).length;
        }
        let base_address = if element_count == 0 { std::ptr::dangling_mut() } else { base_address };
        Self { owner, base_address, segment_bytes, axes, is_writable, shape, element_count, element, device }
    }

    /// Prevents PyTorch from reallocating the memory until `self` is dropped. Required for a CPU tensor whose
    /// call continues after the method that started it has returned.
    pub fn lock_storage(&mut self, py: Python<'_>) -> PyResult<()> {
        if let (Owner::TorchStorage(storage), Device::Host, 1..) =
            (&self.owner, self.device, self.element_count)
        {
            self.owner = Owner::Export(storage_lock::lock_storage(storage.bind(py))?);
        }
        Ok(())
    }

    /// Returns the element type and device, which must be equal for all tensors of a call.
    pub fn get_element_and_device(&self) -> (ElementType, Device) {
        (self.element, self.device)
    }

    /// Returns the shape without axes of length 1, or nothing if it does not affect how elements pair.
    pub fn get_effective_shape(&self) -> Vec<usize> {
        let lengths = self.shape.iter().copied().filter(|&length| length != 1);
        if self.element_count > 0 && lengths.clone().count() > 1 { lengths.collect() } else { Vec::new() }
    }

    pub fn get_byte_count(&self) -> usize {
        self.element_count.saturating_mul(self.element.get_byte_count())
    }

    /// Returns the base address, or `None` if the tensor is not contiguous.
    pub fn get_contiguous_address(&self) -> Option<*mut u8> {
        self.axes.is_empty().then_some(self.base_address)
    }

    /// Returns an error message if the tensor cannot be used as an output.
    pub fn check_writable(&self) -> Result<(), String> {
        if !self.is_writable {
            Err("the output is read-only, or its library does not declare it writable (JAX arrays are immutable); \
                 pass a writable array for the result, as in `all_reduce(data, output=numpy.empty_like(data))`"
                .into())
        } else if self.has_internal_overlap() {
            Err("the output is a view whose elements share memory; make it contiguous".into())
        } else {
            Ok(())
        }
    }

    /// Whether the stride of an axis is less than the extent of the axes with smaller strides.
    fn has_internal_overlap(&self) -> bool {
        let mut axes = self.axes.clone();
        axes.sort_unstable_by_key(|axis| axis.stride_bytes.unsigned_abs());
        let mut extent_bytes = self.segment_bytes;
        axes.iter().any(|axis| {
            let (stride_bytes, inner_bytes) = (axis.stride_bytes.unsigned_abs(), extent_bytes);
            extent_bytes = extent_bytes.saturating_add(stride_bytes.saturating_mul(axis.length - 1));
            stride_bytes < inner_bytes
        })
    }

    /// Whether the address ranges of `self` and `other` intersect.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let (range, other_range) = (self.get_address_range(), other.get_address_range());
        range.start.max(other_range.start) < range.end.min(other_range.end)
    }

    /// Whether the address ranges of any two `tensors` intersect.
    pub fn has_overlap(tensors: &[Self]) -> bool {
        let mut ranges: Vec<_> =
            tensors.iter().map(Self::get_address_range).filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.windows(2).any(|pair| pair[0].end > pair[1].start)
    }

    fn get_address_range(&self) -> Range<usize> {
        let offsets = self.axes.iter().map(|axis| axis.stride_bytes * (axis.length - 1) as isize);
        let (min_offset, max_offset) = offsets.fold((0, 0), |(min_offset, max_offset), offset| {
            (min_offset + offset.min(0), max_offset + offset.max(0))
        });
        let base_address = self.base_address.addr();
        base_address.wrapping_add_signed(min_offset)
            ..base_address.wrapping_add_signed(max_offset) + self.segment_bytes
    }

    /// Copies the elements to the start of `packed`, in row-major order.
    pub fn pack_elements(&self, packed: &mut [u8]) {
        // SAFETY: `visit_segments` yields valid segments of the tensor, and offsets within `packed`.
        self.visit_segments(packed.len(), |segment, offset, byte_count| unsafe {
            packed.as_mut_ptr().add(offset).copy_from_nonoverlapping(segment, byte_count)
        });
    }

    /// Copies row-major elements from the start of `packed` to the tensor.
    pub fn unpack_elements(&self, packed: &[u8]) {
        assert!(self.is_writable);
        // SAFETY: the tensor is writable, and `visit_segments` yields valid segments of it and offsets
        // within `packed`.
        self.visit_segments(packed.len(), |segment, offset, byte_count| unsafe {
            segment.copy_from_nonoverlapping(packed.as_ptr().add(offset), byte_count)
        });
    }

    /// Calls `copy_segment(address, row-major byte offset, byte count)` for each segment. Single-element
    /// segments are common, and a constant byte count compiles their copy to one instruction.
    fn visit_segments(&self, capacity: usize, mut copy_segment: impl FnMut(*mut u8, usize, usize)) {
        assert!(self.device == Device::Host && self.get_byte_count() <= capacity);
        let (base_address, axes) = (self.base_address, &self.axes[..]);
        match self.segment_bytes {
            2 => traverse_axes(base_address, axes, &mut 0, &mut |segment, index| {
                copy_segment(segment, index * 2, 2)
            }),
            4 => traverse_axes(base_address, axes, &mut 0, &mut |segment, index| {
                copy_segment(segment, index * 4, 4)
            }),
            8 => traverse_axes(base_address, axes, &mut 0, &mut |segment, index| {
                copy_segment(segment, index * 8, 8)
            }),
            byte_count => traverse_axes(base_address, axes, &mut 0, &mut |segment, index| {
                copy_segment(segment, index * byte_count, byte_count)
            }),
        }
    }
}

fn traverse_axes(
    base_address: *mut u8,
    axes: &[Axis],
    visited_count: &mut usize,
    visit_segment: &mut impl FnMut(*mut u8, usize),
) {
    let (&Axis { length, stride_bytes }, inner) =
        axes.split_last().unwrap_or((&Axis { length: 1, stride_bytes: 0 }, &[]));
    let addresses = (0..length).map(|index| base_address.wrapping_offset(index as isize * stride_bytes));
    if inner.is_empty() {
        addresses.zip(*visited_count..).for_each(|(address, index)| visit_segment(address, index));
        *visited_count += length;
    } else {
        addresses.for_each(|address| traverse_axes(address, inner, visited_count, visit_segment));
    }
}
