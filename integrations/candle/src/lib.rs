//! Ringleader's collectives on candle tensors, tensor-parallel layers, and gradient averaging.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use ringleader_candle::{Collectives, ringleader};
//!
//! let comm = ringleader::join()?;
//! let local = Tensor::new(&[[1.0f32, 2.0], [3.0, 4.0]], &Device::Cpu)?;
//! let gathered = local.all_gather(&comm, 1)?;
//! assert_eq!(gathered.dims(), [2, 2 * comm.size()]);
//! # Ok::<(), anyhow::Error>(())
//! ```
//!
//! Errors are `candle_core::Error`s that carry Ringleader's message. A failed call's typed error is in
//! [`Communicator::status`](ringleader::Communicator::status).

#![warn(missing_docs)]

mod checkpoint;
mod collectives;
mod data_parallel;
mod linear;
mod replicated;
mod share;
mod storage;
mod tensor_call;
mod vocabulary;

pub use ringleader;

pub use checkpoint::Checkpoint;
pub use collectives::Collectives;
pub use data_parallel::{average_gradients, broadcast_variables};
pub use linear::{ColumnParallel, RowParallel};
pub use share::{share, shares};
pub use vocabulary::Vocabulary;
