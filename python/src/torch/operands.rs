//! Borrows the tensors of one backend method, and makes the copies that only PyTorch can make.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::collective::Operand;
use crate::dlpack;
use crate::tensor::Tensor;

#[derive(Default)]
pub struct Operands {
    /// Whether to lock each storage, because the call continues after the backend method has returned.
    is_asynchronous: bool,
    /// Whether a tensor is a real view of a complex one, which is how PyTorch passes those.
    pub has_complex_view: bool,
    /// The device of the first CUDA tensor.
    cuda_device: Option<Py<PyAny>>,
    /// The tensors that `Work.result()` returns.
    pub results: Vec<Py<PyAny>>,
    /// Each strided CUDA output, and the contiguous copy that the call writes instead.
    output_copies: Vec<(Py<PyAny>, Py<PyAny>)>,
}

impl Operands {
    pub fn new(is_asynchronous: bool) -> Self {
        Self { is_asynchronous, ..Self::default() }
    }

    pub fn borrow_input(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        let copy = self.copy_if_strided_on_gpu(tensor)?;
        self.borrow_tensor(copy.as_ref().unwrap_or(tensor))
    }

    pub fn borrow_output(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        self.results.push(tensor.clone().unbind());
        let original = self.borrow_tensor(tensor)?;
        let Some(copy) = self.copy_if_strided_on_gpu(tensor)? else { return Ok(original) };
        original.check_writable().map_err(PyValueError::new_err)?;
        // `data` bypasses autograd, as a call on a contiguous tensor does.
        let destination = tensor.getattr(intern!(tensor.py(), "data"))?;
        self.output_copies.push((destination.unbind(), copy.clone().unbind()));
        self.borrow_tensor(&copy)
    }

    pub fn borrow_inputs(&mut self, tensors: &[Bound<'_, PyAny>]) -> PyResult<Operand> {
        make_list_operand(tensors.iter().map(|tensor| self.borrow_input(tensor)))
    }

    pub fn borrow_outputs(&mut self, tensors: &[Bound<'_, PyAny>]) -> PyResult<Operand> {
        make_list_operand(tensors.iter().map(|tensor| self.borrow_output(tensor)))
    }

    /// Returns whether `tensor` is on a GPU, and records the device of the first one that is.
    pub fn record_device(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let is_cuda = tensor.getattr(intern!(tensor.py(), "is_cuda"))?.is_truthy()?;
        if is_cuda && self.cuda_device.is_none() {
            self.cuda_device = Some(tensor.getattr(intern!(tensor.py(), "device"))?.unbind());
        }
        Ok(is_cuda)
    }

    pub fn get_cuda_device<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        self.cuda_device.as_ref().map(|device| device.bind(py).clone())
    }

    /// Moves the tensors of `other` to `self`.
    pub fn append_operands(&mut self, other: &mut Self) {
        if self.cuda_device.is_none() {
            self.cuda_device = other.cuda_device.take();
        }
        self.results.append(&mut other.results);
        self.output_copies.append(&mut other.output_copies);
    }

    /// Enqueues the copies to strided CUDA outputs on the current stream, and so after the call.
    pub fn write_back(&self, py: Python<'_>) -> PyResult<()> {
        self.output_copies
            .iter()
            .try_for_each(|(output, copy)| output.call_method1(py, intern!(py, "copy_"), (copy,)).map(drop))
    }

    fn borrow_tensor(&mut self, object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        let mut tensor = dlpack::borrow_tensor(object)?;
        if tensor.shape.last() == Some(&2) && tensor.shape.len() > 1 && !self.has_complex_view {
            let base = object.getattr(intern!(object.py(), "_base"))?;
            self.has_complex_view =
                !base.is_none() && base.call_method0(intern!(object.py(), "is_complex"))?.is_truthy()?;
        }
        if self.is_asynchronous {
            tensor.lock_storage(object.py())?;
        }
        Ok(tensor)
    }

    fn copy_if_strided_on_gpu<'py>(
        &mut self,
        tensor: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = tensor.py();
        if !self.record_device(tensor)? || tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
            return Ok(None);
        }
        tensor.call_method0(intern!(py, "detach"))?.call_method0(intern!(py, "contiguous")).map(Some)
    }
}

/// PyTorch passes one item in a list, which once had an item for each GPU of the process.
pub fn get_single_item<'a, T>(parameter: &str, items: &'a [T]) -> PyResult<&'a T> {
    check_length(parameter, items.len(), 1).map(|()| &items[0])
}

pub fn check_length(parameter: &str, length: usize, expected: usize) -> PyResult<()> {
    (length == expected).ok_or_else(|| {
        PyValueError::new_err(format!("`{parameter}` must have length {expected}, got {length}"))
    })
}

pub fn make_single_operand(tensor: Tensor) -> Operand {
    Operand { tensors: vec![tensor], is_list: false }
}

fn make_list_operand(tensors: impl Iterator<Item = PyResult<Tensor>>) -> PyResult<Operand> {
    Ok(Operand { tensors: tensors.collect::<PyResult<_>>()?, is_list: true })
}

/// Multiplies `tensor` in place by `factor`, if there is one.
pub fn scale_tensor(tensor: &Bound<'_, PyAny>, factor: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
    factor.map_or(Ok(()), |factor| tensor.call_method0("detach")?.call_method1("mul_", (factor,)).map(drop))
}

/// Returns a copy of `tensor` that is multiplied by `factor`, or `tensor` if there is no factor.
pub fn make_scaled_tensor<'py>(
    tensor: &Bound<'py, PyAny>,
    factor: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    if factor.is_none() {
        return Ok(tensor.clone());
    }
    let copy = tensor.call_method0("detach")?.call_method0("clone")?;
    scale_tensor(&copy, factor).map(|()| copy)
}

/// Converts the `split_sizes` of dimension 0 of `shape` to element counts. An empty list is an even split.
pub fn compute_split_counts(
    parameter: &str,
    shape: &[usize],
    split_sizes: &[i64],
    world_size: usize,
) -> PyResult<Vec<usize>> {
    let row_counts: Option<Vec<usize>> = match (split_sizes, shape.first()) {
        ([], Some(row_count)) => Some(vec![row_count / world_size; world_size]),
        _ => split_sizes.iter().map(|&size| size.try_into().ok()).collect(),
    };
    let is_partition = |row_counts: &Vec<usize>| {
        row_counts.len() == world_size
            && shape.first() == Some(&row_counts.iter().copied().fold(0, usize::saturating_add))
    };
    let row_counts = row_counts.filter(is_partition).ok_or_else(|| {
        PyValueError::new_err(match split_sizes {
            [] => format!("dimension 0 must be divisible by {world_size}, got shape {shape:?}"),
            _ => format!(
                "`{parameter}` must be {world_size} non-negative sizes whose sum is dimension 0 of shape \
                 {shape:?}, got {} sizes that start with {:?}",
                split_sizes.len(),
                &split_sizes[..split_sizes.len().min(16)]
            ),
        })
    })?;
    let row_size: usize = shape[1..].iter().product();
    Ok(row_counts.into_iter().map(|row_count| row_count * row_size).collect())
}
