//! The links of Ringleader's worker: shared memory within a host, and QUIC or TCP between hosts.

mod ended_groups;
pub mod link;
pub mod network;
pub mod shm;
