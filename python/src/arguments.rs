//! Converts Python arguments to Rust values, and bounds the length of every list.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::collective::Operand;
use crate::{dlpack, errors};

pub type Object<'py> = Bound<'py, PyAny>;

/// The maximum number of arrays, messages, counts or ranks in one argument.
const MAX_LIST_LENGTH: usize = 1 << 20;

const MAX_LABEL_BYTES: usize = 1024;

/// Converts each item of the argument `name`, which may be any iterable.
pub fn extract_list<'py, T>(
    name: &str,
    list: &Object<'py>,
    mut convert_item: impl FnMut(&Object<'py>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    let make_length_error =
        || PyValueError::new_err(format!("`{name}` must have at most {MAX_LIST_LENGTH} items, got more"));
    let Ok(items) = list.try_iter() else {
        return Err(PyTypeError::new_err(format!(
            "`{name}` must be a list, got {}",
            list.get_type().name()?
        )));
    };
    let mut values = Vec::new();
    for item in items {
        (values.len() < MAX_LIST_LENGTH).ok_or_else(make_length_error)?;
        values.push(convert_item(&item?)?);
    }
    Ok(values)
}

pub fn extract_single_operand(object: &Object<'_>) -> PyResult<Operand> {
    Ok(Operand { tensors: vec![dlpack::borrow_tensor(object)?], is_list: false })
}

/// Extracts the argument `name`, which is an array or a list of arrays.
pub fn extract_operand(name: &str, object: &Object<'_>) -> PyResult<Operand> {
    if !object.is_instance_of::<PyList>() && !object.is_instance_of::<PyTuple>() {
        return extract_single_operand(object);
    }
    Ok(Operand { tensors: extract_list(name, object, dlpack::borrow_tensor)?, is_list: true })
}

pub fn extract_optional_operand(name: &str, object: &Object<'_>) -> PyResult<Operand> {
    if object.is_none() { Ok(Operand::default()) } else { extract_operand(name, object) }
}

/// Extracts the argument `name`, which is a list of non-negative integers.
pub fn extract_indices(name: &str, list: &Object<'_>) -> PyResult<Vec<usize>> {
    extract_list(name, list, |item| to_usize(name, item.extract()?))
}

pub fn extract_counts(name: &str, counts: Option<&Object<'_>>) -> PyResult<Option<Vec<usize>>> {
    counts.map(|counts| extract_indices(name, counts)).transpose()
}

pub fn parse_label(label: &str) -> PyResult<String> {
    if label.len() > MAX_LABEL_BYTES {
        return Err(PyValueError::new_err(format!(
            "`label` must have at most {MAX_LABEL_BYTES} bytes, got {}",
            label.len()
        )));
    }
    Ok(label.into())
}

pub fn parse_variant<T: std::str::FromStr + strum::VariantNames>(name: &str, text: &str) -> PyResult<T> {
    text.parse().map_err(|_| {
        let (text, variants) = (errors::truncate_text(text), T::VARIANTS.join(", "));
        PyValueError::new_err(format!("`{name}` {text:?} is not one of {variants}"))
    })
}

pub fn to_usize(name: &str, number: i64) -> PyResult<usize> {
    number
        .try_into()
        .map_err(|_| PyValueError::new_err(format!("`{name}` must be non-negative, got {number}")))
}
