//! Reads the fields of PyTorch's option objects, such as `AllreduceOptions`.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use ringleader::Op;

/// The operator for each value of `c10d::ReduceOp::RedOpType`.
const OPS: [Op; 9] = [Op::Sum, Op::Mean, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor, Op::Sum];
const PREMUL_SUM: usize = 8;

pub struct Reduction<'py> {
    pub op: Op,
    /// The factor by which `PREMUL_SUM` scales the inputs.
    pub factor: Option<Bound<'py, PyAny>>,
}

pub fn read_reduction<'py>(options: &Bound<'py, PyAny>) -> PyResult<Reduction<'py>> {
    let py = options.py();
    let reduction = options.getattr(intern!(py, "reduceOp"))?;
    let code: usize =
        reduction.getattr(intern!(py, "op"))?.call_method0(intern!(py, "__int__"))?.extract()?;
    let op = *OPS.get(code).ok_or_else(|| {
        PyValueError::new_err(format!("`op` must be a ReduceOp from SUM to PREMUL_SUM, got value {code}"))
    })?;
    let factor = (code == PREMUL_SUM).then(|| reduction.getattr(intern!(py, "factor"))).transpose()?;
    Ok(Reduction { op, factor })
}

pub fn read_root(options: &Bound<'_, PyAny>) -> PyResult<usize> {
    crate::arguments::to_usize("root", options.getattr(intern!(options.py(), "rootRank"))?.extract()?)
}

pub fn is_asynchronous(options: &Bound<'_, PyAny>) -> PyResult<bool> {
    options.getattr(intern!(options.py(), "asyncOp"))?.is_truthy()
}

pub fn read_timeout(options: &Bound<'_, PyAny>) -> PyResult<Option<Duration>> {
    convert_timeout(&options.getattr(intern!(options.py(), "timeout"))?)
}

/// PyTorch represents an unset timeout by a `timedelta` that is zero or negative.
pub fn convert_timeout(timeout: &Bound<'_, PyAny>) -> PyResult<Option<Duration>> {
    let seconds: f64 = timeout.call_method0(intern!(timeout.py(), "total_seconds"))?.extract()?;
    Ok((seconds > 0.0).then(|| Duration::from_secs_f64(seconds)))
}
