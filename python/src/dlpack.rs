//! Borrows array memory through DLPack, the C interface for exchanging tensors between libraries.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use ringleader::DType;

use crate::tensor::{Axis, Device, ElementKind, ElementType, Owner, Tensor};

const MAJOR_VERSION: u32 = 1;

const DEVICE_CPU: i32 = 1;
const DEVICE_CUDA: i32 = 2;
const DEVICE_CUDA_HOST: i32 = 3;
const DEVICE_CUDA_MANAGED: i32 = 13;

const FLAG_READ_ONLY: u64 = 1;
const FLAG_IS_COPIED: u64 = 2;

/// CUDA's legacy default stream. DLPack identifies it by the value of the CUDA handle.
const LEGACY_STREAM: usize = 1;

#[repr(C)]
struct DLTensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct DLManagedTensorVersioned {
    version: [u32; 2],
    context_and_deleter: [*mut c_void; 2],
    flags: u64,
    dl_tensor: DLTensor,
}

/// `DLPackExchangeAPI`: C functions exported by a tensor type, which avoid a call into Python.
#[repr(C)]
struct DLPackExchangeApi {
    version: [u32; 2],
    unused: [*mut c_void; 4],
    export_dl_tensor: Option<unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut DLTensor) -> c_int>,
    get_current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

/// Borrows the memory of `object` without copying it.
pub fn borrow_tensor(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    borrow_with_exchange_api(object)?.map_or_else(|| borrow_with_capsule(object), Ok)
}

/// Uses `__dlpack_c_exchange_api__`, which PyTorch provides. Only this API reports the current CUDA stream.
fn borrow_with_exchange_api(object: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
    let py = object.py();
    let api = object.get_type().getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))?;
    let api = api.and_then(|attribute| {
        attribute.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api")).ok()
    });
    // SAFETY: a `dlpack_exchange_api` capsule points to a `DLPackExchangeApi` with static lifetime.
    let Some(api) = api.map(|api| unsafe { api.cast::<DLPackExchangeApi>().as_ref() }) else {
        return Ok(None);
    };
    // The exchange API has no read-only flag, so use it only for PyTorch, whose tensors are always writable.
    let (MAJOR_VERSION, Some(export_dl_tensor), true) =
        (api.version[0], api.export_dl_tensor, is_torch_tensor(object)?)
    else {
        return Ok(None);
    };
    let owner = get_torch_storage(object)?;
    // SAFETY: an all-zero `DLTensor` is valid. The functions in `api` belong to the type of `object`, the
    // GIL is held, and `dl_tensor` is copied before any Python code can modify the tensor.
    unsafe {
        let (mut dl_tensor, mut stream) = (std::mem::zeroed::<DLTensor>(), ptr::null_mut());
        if export_dl_tensor(object.as_ptr(), &mut dl_tensor) != 0
            || (dl_tensor.device_type == DEVICE_CUDA
                && (api.get_current_stream)(DEVICE_CUDA, dl_tensor.device_id, &mut stream) != 0)
        {
            return Err(PyErr::fetch(py));
        }
        dl_tensor.to_tensor(owner, true, Device::Cuda { stream: stream.addr(), is_current: true }).map(Some)
    }
}

fn is_torch_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.hasattr(intern!(object.py(), "untyped_storage"))
}

/// Returns the storage of a PyTorch tensor, and rejects a tensor whose values differ from those in it.
fn get_torch_storage(tensor: &Bound<'_, PyAny>) -> PyResult<Owner> {
    let py = tensor.py();
    for flag in [intern!(py, "is_neg"), intern!(py, "is_conj")] {
        if tensor.call_method0(flag)?.is_truthy()? {
            return Err(PyBufferError::new_err(
                "the tensor is a lazy conjugate or negation; call resolve_conj() and resolve_neg() first",
            ));
        }
    }
    Ok(Owner::TorchStorage(tensor.call_method0(intern!(py, "untyped_storage"))?.unbind()))
}

/// Whether `object` declares itself writable in an array interface, as NumPy 1 and CuPy arrays do. An
/// unversioned capsule has no read-only flag, and immutable JAX arrays export one.
fn is_declared_writable(object: &Bound<'_, PyAny>) -> bool {
    ["__array_interface__", "__cuda_array_interface__"].into_iter().any(|name| {
        let data = object.getattr(name).and_then(|interface| interface.get_item("data"));
        matches!(data.and_then(|data| data.get_item(1)?.is_truthy()), Ok(false))
    })
}

/// Calls `__dlpack__`. A CUDA producer receives the call's stream, which it must make wait for its pending work.
fn export_capsule<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
    let py = object.py();
    let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
        let name = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!("expected a NumPy array or a DLPack tensor, not {name}")));
    };
    let keywords = [(intern!(py, "max_version"), (MAJOR_VERSION, 0))].into_py_dict(py)?;
    if let Some(get_device) = object.getattr_opt(intern!(py, "__dlpack_device__"))?
        && let DEVICE_CUDA | DEVICE_CUDA_MANAGED = get_device.call0()?.get_item(0)?.extract()?
    {
        keywords.set_item(intern!(py, "stream"), LEGACY_STREAM)?;
    }
    let capsule = match export.call((), Some(&keywords)) {
        // A producer that predates DLPack 1.0.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            keywords.del_item(intern!(py, "max_version"))?;
            export.call((), Some(&keywords))
        }
        result => result,
    };
    Ok(capsule?.cast_into()?)
}

/// Uses `__dlpack__`. The capsule is not consumed, so its destructor frees the export with the GIL held.
fn borrow_with_capsule(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let (capsule, is_torch) = (export_capsule(object)?, is_torch_tensor(object)?);
    let owner = if is_torch {
        get_torch_storage(object)?
    } else {
        Owner::Export(capsule.clone().into_any().unbind())
    };
    let cuda_device = Device::Cuda { stream: LEGACY_STREAM, is_current: false };
    if !capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        let legacy: NonNull<DLTensor> = capsule.pointer_checked(Some(c"dltensor"))?.cast();
        // SAFETY: a `dltensor` capsule points to a `DLManagedTensor`, whose first field is a `DLTensor`.
        return unsafe {
            legacy.as_ref().to_tensor(owner, is_torch || is_declared_writable(object), cuda_device)
        };
    }
    let versioned: NonNull<DLManagedTensorVersioned> =
        capsule.pointer_checked(Some(c"dltensor_versioned"))?.cast();
    // SAFETY: in every version the first field is the major version. The other fields are read only if it
    // equals `MAJOR_VERSION`.
    unsafe {
        if versioned.cast::<u32>().read() != MAJOR_VERSION {
            return Err(PyBufferError::new_err("the tensor's DLPack major version must be 1"));
        }
        let DLManagedTensorVersioned { flags, dl_tensor, .. } = versioned.as_ref();
        dl_tensor.to_tensor(owner, flags & (FLAG_READ_ONLY | FLAG_IS_COPIED) == 0, cuda_device)
    }
}

impl DLTensor {
    /// # Safety
    /// `self` must describe valid memory, and `owner` must keep that memory alive.
    unsafe fn to_tensor(&self, owner: Owner, is_writable: bool, cuda_device: Device) -> PyResult<Tensor> {
        let device = match self.device_type {
            DEVICE_CPU | DEVICE_CUDA_HOST => Device::Host,
            DEVICE_CUDA | DEVICE_CUDA_MANAGED => cuda_device,
            other => {
                let reason = format!("expected a CPU or CUDA tensor, got DLPack device type {other}");
                return Err(PyBufferError::new_err(reason));
            }
        };
        let element = self.get_element_type().ok_or_else(|| {
            let Self { code, bits, lanes, .. } = self;
            PyTypeError::new_err(format!("DLPack type {code} of {bits} bits x {lanes} is not supported"))
        })?;
        let (mut axes, mut dense_stride) = (Vec::new(), 1);
        for axis in (0..self.ndim as usize).rev() {
            // SAFETY: `shape` and non-null `strides` have `ndim` entries. Null `strides` means row-major.
            let (length, stride) = unsafe {
                (
                    *self.shape.add(axis),
                    if self.strides.is_null() { dense_stride } else { *self.strides.add(axis) },
                )
            };
            axes.push(Axis {
                length: length as usize,
                stride_bytes: stride as isize * element.get_byte_count() as isize,
            });
            dense_stride = dense_stride.saturating_mul(length);
        }
        if self.data.is_null() && dense_stride != 0 {
            return Err(PyBufferError::new_err("the tensor is not empty, but its data pointer is null"));
        }
        let base_address = self.data.wrapping_add(self.byte_offset as usize);
        // SAFETY: the caller guarantees that `self` describes valid memory that `owner` keeps alive.
        Ok(unsafe { Tensor::new(owner, base_address, axes, element, device, is_writable) })
    }

    fn get_element_type(&self) -> Option<ElementType> {
        let get_float_dtype = |bits| match bits {
            16 => Some(DType::F16),
            32 => Some(DType::F32),
            64 => Some(DType::F64),
            _ => None,
        };
        let (dtype, kind) = match (self.code, self.bits, self.lanes) {
            (0, 8, 1) => (DType::I8, ElementKind::Scalar),
            (0, 16, 1) => (DType::I16, ElementKind::Scalar),
            (0, 32, 1) => (DType::I32, ElementKind::Scalar),
            (0, 64, 1) => (DType::I64, ElementKind::Scalar),
            (1, 8, 1) => (DType::U8, ElementKind::Scalar),
            (1, 16, 1) => (DType::U16, ElementKind::Scalar),
            (1, 32, 1) => (DType::U32, ElementKind::Scalar),
            (1, 64, 1) => (DType::U64, ElementKind::Scalar),
            (2, bits, 1) => (get_float_dtype(bits)?, ElementKind::Scalar),
            (4, 16, 1) => (DType::Bf16, ElementKind::Scalar),
            (5, bits, 1) => (get_float_dtype(bits / 2)?, ElementKind::Complex),
            (6, 8, 1) => (DType::Bool, ElementKind::Scalar),
            (10, 8, 1) => (DType::F8E4M3, ElementKind::Scalar),
            (12, 8, 1) => (DType::F8E5M2, ElementKind::Scalar),
            (7..=14, 8, 1) | (17, 4, 2) => (DType::U8, ElementKind::Opaque(self.code)),
            _ => return None,
        };
        Some(ElementType { dtype, kind })
    }
}
