//! The calls of the `torch.distributed` backend. Each backend method is one call of [`TorchCalls`], and each
//! `Work` is a view of one [`Outcome`].

mod batch;
mod callbacks;
mod calls;
mod cuda;
mod dispatch;
mod group;
mod messages;
mod operands;
mod options;
mod outcome;

pub use calls::TorchCalls;
pub use outcome::Outcome;
