//! Test infrastructure: child processes, hosts simulated with network namespaces, and the conformance
//! suite that every link and backend must pass. The tests are in `bin/suite`.

mod cluster;
pub mod conformance;
mod gpus;
mod network;
mod process;
mod program;
mod relay;
mod request;

pub use cluster::{Cluster, TOKEN};
pub use gpus::{Gpus, RawNccl};
pub use network::{Host, Network};
pub use process::{Process, assert_all_succeed, get_binary_path, get_monotonic_micros, is_alive, wait_until};
pub use program::{RankProgram, get_rank_arguments, make_rank_command, run_rank_if_requested};
pub use request::make_join_request;

/// Error that marks a test as skipped. The string names the requirement that this machine does not meet.
#[derive(Debug)]
pub struct Skip(pub &'static str);

impl std::fmt::Display for Skip {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Skip {}

/// Runs the manual's examples as documentation tests.
#[cfg(doctest)]
#[doc = concat!(
    include_str!("../../README.md"),
    include_str!("../../docs/rust.md"),
    include_str!("../../docs/gpus.md"),
    include_str!("../../docs/failures.md"),
)]
struct Manual;
