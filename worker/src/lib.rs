//! Collective communication over shared memory and QUIC. Every call returns a correct result or an
//! error. Errors identify the failed rank, and elastic jobs recover from rank failures.
//!
//! ```
//! let comm = ringleader::join()?; // configured by the environment; the default world size is 1
//! let mut gradients = vec![1.0f32; 1024];
//! comm.all_reduce(&mut gradients, ringleader::Op::Mean)?;
//! # Ok::<(), ringleader::Error>(())
//! ```
//!
//! Start such a program with `ringleader run -n 4 -- PROGRAM`. Every operation is a method of
//! [`Communicator`], and every setting is a method of [`Config`].

#![warn(missing_docs)]

// Public for the `ringleader` command only.
#[doc(hidden)]
pub mod bootstrap;
mod communicator;
mod config;
pub mod cuda;
mod exit;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod launchers;
mod settings;
mod worker;

pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use ringleader_shared::address::Address;
pub use ringleader_shared::call::{Algorithm, Compression, DType, Op, Operation, Signature};
pub use ringleader_shared::failure::{Death, Failure, Identity, Side};
pub use ringleader_shared::gpu::BackendChoice;
pub use ringleader_shared::ids::{Epoch, JobName, ParseError, Rank, WorldSize};
pub use ringleader_shared::message::Refusal;
pub use ringleader_shared::plan::{LinkChoice, LinkKind};
pub use ringleader_shared::report;
pub use ringleader_shared::token::Token;

pub use ringleader_core::buffer::{Buffer, BufferMut, Storage};
pub use ringleader_core::call::Call;
pub use ringleader_core::element::Element;
pub use ringleader_core::error::{Error, Result};
pub use ringleader_core::handle::Handle;
pub use ringleader_engine::backend::{Backend, Task};
pub use ringleader_engine::point_to_point::Receipt;

pub use bootstrap::Exchange;
pub use communicator::{Capabilities, Communicator, Grid, State, Status};
pub use config::Config;
pub use exit::{finish_process, report_at_exit};
pub use settings::{SETTINGS, Setting, parse_dead_after, parse_duration, parse_size};

/// Joins the job that the `RINGLEADER_` environment variables describe, and blocks until all ranks have
/// joined. Unset values are read from torchrun, mpirun, Slurm, Kubernetes or `RING_CONFIG`. With no
/// variables and no launcher, the world size is 1.
pub fn join() -> Result<Communicator> {
    Config::from_env()?.join()
}

/// Runs `body` on `world_size` threads, as the ranks of a private job, and returns their results
/// in rank order. Intended for tests.
///
/// ```
/// let sums = ringleader::threads(3, |comm| {
///     let mut value = [comm.rank() as i32];
///     comm.all_reduce(&mut value, ringleader::Op::Sum)?;
///     Ok(value[0])
/// })?;
/// assert_eq!(sums, [3, 3, 3]);
/// # Ok::<(), ringleader::Error>(())
/// ```
pub fn threads<T: Send>(
    world_size: usize,
    body: impl Fn(Communicator) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    Config::default().threads(world_size, body)
}
