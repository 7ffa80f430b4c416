//! The worker side of the control plane.
//!
//! [`Membership`] and the [`step`] loop are pure state machines. [`ControlState`] shares the membership between
//! the calling threads and the worker [`actor`]. The actor owns the connections: the [`uplink`] to the coordinator, and a Unix socket
//! to each of the [`local_peers`] on this host.

mod actor;
mod connection;
mod group_failures;
mod inspect;
mod local_peers;
mod mailbox;
mod membership;
mod rank_metrics;
mod start;
mod state;
pub mod step;
mod uplink;

pub use connection::CoordinatorOptions;
pub use inspect::fetch_report;
pub use membership::Membership;
pub use start::{ControlHandle, ControlOptions};
pub use state::{ControlState, EPOCH_ENDED_REASON};

#[cfg(test)]
mod simulation;
