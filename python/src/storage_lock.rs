//! Keeps the memory of a PyTorch CPU tensor allocated while an asynchronous call uses it.
//!
//! A reference to the storage is not sufficient, because `resize_` and `share_memory_` free the allocation of a
//! live storage. A lock therefore moves the allocation to a second storage, and leaves a non-owning pointer that
//! cannot be resized. No bytecode runs here, so that a signal handler cannot interrupt a swap.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// The addresses of a storage object and of its allocation.
type AllocationKey = (usize, usize);

struct LockedAllocation {
    owner: Py<PyAny>,
    /// Calls on views of one storage share its entry.
    lock_count: usize,
}

/// At most one entry for each tensor of an incomplete call. No Python code runs under the mutex.
static LOCKED_ALLOCATIONS: Mutex<BTreeMap<AllocationKey, LockedAllocation>> = Mutex::new(BTreeMap::new());

fn lock_table(_gil: Python<'_>) -> MutexGuard<'static, BTreeMap<AllocationKey, LockedAllocation>> {
    LOCKED_ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A Python object, so that a thread without the GIL defers its destructor to the next thread that acquires it.
#[pyclass(frozen, module = "ringleader._native")]
struct StorageLock {
    storage: Py<PyAny>,
    key: AllocationKey,
}

/// Returns an object that keeps the current allocation of `storage` valid.
pub fn lock_storage(storage: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
    static CONSTRUCT_STORAGE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = storage.py();
    let construct_storage =
        CONSTRUCT_STORAGE.import(py, "torch._C", "_construct_storage_from_data_pointer")?;
    // PyTorch never reallocates shared memory, and recognizes it by the pointer that a lock would replace.
    if storage.call_method0(intern!(py, "is_shared"))?.is_truthy()?
        || !storage.hasattr(intern!(py, "_swap_data_ptr_"))?
    {
        return Ok(storage.clone().unbind());
    }
    let key = get_allocation_key(storage)?;
    let is_locked = lock_table(py).get_mut(&key).map(|allocation| allocation.lock_count += 1).is_some();
    if !is_locked {
        let (device, byte_count) =
            (storage.getattr(intern!(py, "device"))?, storage.call_method0(intern!(py, "nbytes"))?);
        let owner = construct_storage.call1((key.1, device, byte_count))?.unbind();
        swap_allocations(storage, &owner)?;
        lock_table(py).insert(key, LockedAllocation { owner, lock_count: 1 });
    }
    Ok(Py::new(py, StorageLock { storage: storage.clone().unbind(), key })?.into_any())
}

fn get_allocation_key(storage: &Bound<'_, PyAny>) -> PyResult<AllocationKey> {
    Ok((storage.as_ptr().addr(), storage.call_method0(intern!(storage.py(), "data_ptr"))?.extract()?))
}

fn swap_allocations(storage: &Bound<'_, PyAny>, owner: &Py<PyAny>) -> PyResult<()> {
    storage.call_method1(intern!(storage.py(), "_swap_data_ptr_"), (owner,)).map(drop)
}

impl StorageLock {
    /// The last lock returns the allocation, unless `share_memory_` has given the storage another one.
    fn release_lock(&self, py: Python<'_>) {
        let is_last_lock = |_: &_, allocation: &mut LockedAllocation| {
            allocation.lock_count -= 1;
            allocation.lock_count == 0
        };
        let entry = lock_table(py).extract_if(self.key..=self.key, is_last_lock).next();
        let Some((_, LockedAllocation { owner, .. })) = entry else { return };
        let (storage, propagating_exception) = (self.storage.bind(py), PyErr::take(py));
        let result = get_allocation_key(storage)
            .and_then(|key| if key == self.key { swap_allocations(storage, &owner) } else { Ok(()) });
        if let Err(error) = result {
            // The storage still points to the allocation.
            std::mem::forget(owner);
            error.write_unraisable(py, Some(storage));
        }
        propagating_exception.into_iter().for_each(|exception| exception.restore(py));
    }
}

impl Drop for StorageLock {
    fn drop(&mut self) {
        // SAFETY: the value is dropped by the deallocator of its Python object, or by `Py::new`. Both hold the
        // GIL. `Python::attach` would panic while the interpreter is finalizing.
        self.release_lock(unsafe { Python::assume_attached() });
    }
}
