//! The data plane of Ringleader's worker: groups, the path that their calls take, and the backends.

pub mod backend;
pub mod context;
pub mod gpu;
pub mod group;
pub mod native;
pub mod peer_link;
pub mod point_to_point;
mod segment;
pub mod topology;
mod wait;
