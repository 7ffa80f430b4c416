//! An MPI backend for Ringleader, for clusters whose high-speed fabric is accessible only through MPI.
//!
//! ```no_run
//! let comm = ringleader_mpi::join()?; // under mpirun
//! let mut gradients = vec![1.0f32; 1024];
//! comm.all_reduce(&mut gradients, ringleader::Op::Mean)?;
//! comm.close()?;
//! # Ok::<(), ringleader::Error>(())
//! ```
//!
//! Collective data is sent through MPI, unencrypted. Sends, receives, barriers and the comparison of call
//! signatures use Ringleader's native links.

#![warn(missing_docs)]

mod backend;
mod context;
mod conversion;
mod job;
mod progress;
mod round;
mod tag;

pub use mpi;
pub use ringleader;

pub use job::{Job, join};
