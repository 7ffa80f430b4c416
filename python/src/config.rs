//! The Python `Config` class, which holds the settings and joins a job.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use ringleader::{Error, Exchange, Token};

use crate::communicator::Communicator;
use crate::errors;
use crate::gil::{self, run_without_gil};

/// Settings from the `RINGLEADER_` environment variables, overridden by keyword arguments.
#[pyclass(module = "ringleader")]
pub struct Config(ringleader::Config);

#[pymethods]
impl Config {
    #[new]
    #[pyo3(signature = (**settings))]
    fn new(py: Python<'_>, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let to_exception = |error: Error| errors::make_exception(py, &error, None);
        let mut config = ringleader::Config::from_env().map_err(to_exception)?.interrupt(gil::is_interrupted);
        for (name, value) in settings.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
            let text = value.str()?.to_string();
            config = match name.to_string().as_str() {
                "token" => config.token(Token::new(&text).map_err(|error| to_exception(error.into()))?),
                name => config.set(name, &text).map_err(to_exception)?,
            };
        }
        Ok(Self(config))
    }

    /// Starts an in-process coordinator for a fixed-size job and configures this rank to use it. Returns
    /// the port that the other ranks connect to. `listen` is `IP:PORT`, where the port may be 0.
    fn host_coordinator(&mut self, py: Python<'_>, listen: &str) -> PyResult<u16> {
        let listen = listen
            .parse()
            .map_err(|_| PyValueError::new_err(format!("`listen` must be IP:PORT, got {listen:?}")))?;
        run_without_gil(py, None, || self.0.host_coordinator(listen))
    }

    /// Makes this process `rank` of a job whose ranks are connected by `exchange`, which has the methods of
    /// `ringleader::Exchange`.
    fn _bootstrap_job(
        &mut self,
        py: Python<'_>,
        rank: usize,
        world_size: u32,
        job_prefix: &str,
        exchange: Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let server_host = exchange.call_method0("get_server_host")?.extract()?;
        let mut exchange = PythonExchange { object: exchange, server_host };
        let result = self.0.clone().bootstrap_job(rank, world_size, job_prefix, &mut exchange);
        self.0 = result.map_err(|error| match &error {
            Error::External(cause) if let Some(exception) = cause.downcast_ref::<PyErr>() => {
                exception.clone_ref(py)
            }
            _ => errors::make_exception(py, &error, None),
        })?;
        Ok(())
    }

    /// Joins the job, and blocks until all ranks have joined.
    fn join<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Communicator>> {
        Communicator::from_native(py, run_without_gil(py, None, || self.0.join())?)
    }
}

struct PythonExchange<'py> {
    object: Bound<'py, PyAny>,
    server_host: Option<String>,
}

impl<'py> PythonExchange<'py> {
    fn call_method<T: FromPyObjectOwned<'py>>(&self, name: &str, bytes: &[u8]) -> ringleader::Result<T> {
        let result = self.object.call_method1(name, (PyBytes::new(self.object.py(), bytes),));
        let value = result.and_then(|value| value.extract().map_err(Into::into));
        value.map_err(|exception| Error::External(Arc::new(exception)))
    }
}

impl Exchange for PythonExchange<'_> {
    fn gather_bytes(&mut self, bytes: &[u8]) -> ringleader::Result<Vec<Vec<u8>>> {
        self.call_method("gather_bytes", bytes)
    }

    fn broadcast_bytes(&mut self, bytes: &[u8]) -> ringleader::Result<Vec<u8>> {
        self.call_method("broadcast_bytes", bytes)
    }

    fn get_server_host(&self) -> Option<String> {
        self.server_host.clone()
    }
}
