//! Presents tensors as the contiguous buffer that a call requires. A single contiguous tensor is borrowed;
//! other inputs are copied.

use std::borrow::Borrow;

use ringleader::cuda::Stream;
use ringleader::{Buffer, BufferMut, Storage};

use crate::tensor::{Device, ElementKind, ElementType, Tensor};

/// How a call accesses a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Reads from a copy, because the call overwrites the original memory.
    Snapshot,
    /// Passes a read-only tensor as an output that the call does not change. Host memory is copied, because the
    /// library may still store the same values.
    Preserve,
    /// Overwrites the entire buffer without reading it.
    Write,
    Update,
    /// Reads and writes a copy, because the tensor overlaps another tensor of the call.
    UpdateCopy,
}

enum Memory {
    /// The address of a single contiguous tensor.
    Borrowed(usize),
    Copy(Vec<u8>),
}

/// The concatenated elements of zero or more tensors.
pub struct ContiguousBuffer<T> {
    tensors: Vec<T>,
    element: ElementType,
    device: Device,
    memory: Memory,
    byte_count: usize,
    access: Access,
}

impl<T: Borrow<Tensor>> ContiguousBuffer<T> {
    /// All `tensors` must match `element_and_device`, which is a parameter because `tensors` may be empty.
    pub fn new(
        tensors: Vec<T>,
        element_and_device: (ElementType, Device),
        access: Access,
    ) -> Result<Self, String> {
        let iter_tensors = || tensors.iter().map(Borrow::borrow);
        if matches!(access, Access::Write | Access::Update | Access::UpdateCopy) {
            iter_tensors().try_for_each(Tensor::check_writable)?;
        }
        let byte_count = iter_tensors().map(Tensor::get_byte_count).fold(0, usize::saturating_add);
        let address = match &tensors[..] {
            _ if byte_count == 0 => Some(std::ptr::dangling_mut()),
            [_] if access == Access::Preserve && element_and_device.1 == Device::Host => None,
            [tensor] if !matches!(access, Access::Snapshot | Access::UpdateCopy) => {
                tensor.borrow().get_contiguous_address()
            }
            _ => None,
        };
        let memory = match address {
            Some(address) => Memory::Borrowed(address.expose_provenance()),
            None if element_and_device.1 != Device::Host => {
                return Err("CUDA tensors must be contiguous, and must not overlap".into());
            }
            None => {
                let mut copy = Vec::new();
                copy.try_reserve_exact(byte_count)
                    .map_err(|_| format!("failed to allocate {byte_count} bytes for a contiguous copy"))?;
                copy.resize(byte_count, 0);
                if access != Access::Write {
                    pack_tensors(iter_tensors(), &mut copy);
                }
                Memory::Copy(copy)
            }
        };
        Ok(Self {
            tensors,
            element: element_and_device.0,
            device: element_and_device.1,
            memory,
            byte_count,
            access,
        })
    }

    pub fn get_element_type(&self) -> ElementType {
        self.element
    }

    pub fn get_device(&self) -> Device {
        self.device
    }

    pub fn as_input(&self) -> Buffer<'_> {
        let address = match &self.memory {
            Memory::Borrowed(address) => *address as *const u8,
            Memory::Copy(copy) => copy.as_ptr(),
        };
        let (count, dtype) = (self.byte_count / self.element.dtype.size(), self.element.dtype);
        // SAFETY: `address` points into the tensor or the copy, both of which `self` keeps alive. The caller
        // retains a GPU tensor until its call has ended.
        unsafe {
            match self.device {
                Device::Host => Buffer::from_raw(address, count, dtype),
                Device::Cuda { stream, .. } => {
                    Buffer::from_device(address as u64, count, dtype, Stream(stream))
                }
            }
        }
        .with_complex(self.element.kind == ElementKind::Complex)
    }

    pub fn as_output(&mut self) -> BufferMut<'_> {
        assert!(self.access != Access::Read);
        let address = match &mut self.memory {
            Memory::Borrowed(address) => *address as *mut u8,
            Memory::Copy(copy) => copy.as_mut_ptr(),
        };
        let (count, dtype) = (self.byte_count / self.element.dtype.size(), self.element.dtype);
        // SAFETY: `self` keeps the memory alive, as for `as_input`. The memory is a copy, or is not written, or
        // `new` has checked that it is writable.
        unsafe {
            match self.device {
                Device::Host => BufferMut::from_raw(address, count, dtype),
                Device::Cuda { stream, .. } => {
                    BufferMut::from_device(address as u64, count, dtype, Stream(stream))
                }
            }
        }
        .with_complex(self.element.kind == ElementKind::Complex)
    }

    /// Copies the result back to the tensors, if the call wrote to a copy.
    pub fn write_back(&self) {
        if let (Memory::Copy(copy), Access::Write | Access::Update | Access::UpdateCopy) =
            (&self.memory, self.access)
        {
            unpack_tensors(self.tensors.iter().map(Borrow::borrow), copy);
        }
    }
}

impl Storage for ContiguousBuffer<Tensor> {
    fn buffer(&self) -> Buffer<'_> {
        self.as_input()
    }

    fn buffer_mut(&mut self) -> BufferMut<'_> {
        self.as_output()
    }

    /// Also releases the tensors, which a handle that is kept would otherwise retain and lock.
    fn finish_transfer(&mut self) {
        self.write_back();
        (self.tensors, self.memory, self.byte_count) = (Vec::new(), Memory::Copy(Vec::new()), 0);
    }

    fn is_shared(&self) -> bool {
        true
    }
}

pub fn pack_tensors<'a>(tensors: impl IntoIterator<Item = &'a Tensor>, mut packed: &mut [u8]) {
    for tensor in tensors {
        tensor.pack_elements(packed);
        packed = &mut packed[tensor.get_byte_count()..];
    }
}

pub fn unpack_tensors<'a>(tensors: impl IntoIterator<Item = &'a Tensor>, mut packed: &[u8]) {
    for tensor in tensors {
        tensor.unpack_elements(packed);
        packed = &packed[tensor.get_byte_count()..];
    }
}
