//! Ringleader's coordinator: rendezvous, rank and ring assignment, and health.
//!
//! All decisions are made by the state machine in [`state`], which performs no I/O and reads no clock. A
//! [`Server`] runs one actor for the state machine and one actor per connection.

mod actor;
#[cfg(feature = "fuzz")]
pub mod fuzz;
#[cfg(feature = "http")]
mod http;
mod mailbox;
mod observe;
mod server;
mod session;
pub mod state;

pub use server::{Options, Server, StartError};
