//! Protocol types shared by Ringleader's coordinator and workers: messages, typed ids, limits, the
//! token and the TLS credentials derived from it.
//!
//! Applications use the `ringleader` crate, which re-exports the public types defined here.

pub mod actor_system;
pub mod address;
pub mod call;
#[cfg(target_os = "linux")]
pub mod discovery;
pub mod failure;
pub mod fork;
pub mod frame;
pub mod gpu;
pub mod ids;
pub mod launch;
pub mod limits;
pub mod listener;
pub mod message;
pub mod plan;
pub mod rank_metrics;
pub mod report;
pub mod timer;
pub mod tls;
pub mod token;
