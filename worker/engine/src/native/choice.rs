//! Algorithm selection.
//!
//! All ranks must select the same algorithm, and the summation order must be the same in every run. The
//! selection therefore depends only on the call's signature and the group's topology, never on timings.

use ringleader_shared::call::{Algorithm, Op};

use crate::topology::Topology;
use ringleader_core::reduce::Reduction;

/// Number of bytes whose transfer costs about as much as one additional round of messages.
const ROUND_COST_BYTES: usize = 32 << 10;

/// Minimum block size per rank that fills the ring's pipeline.
const RING_BLOCK_BYTES: usize = 128 << 10;

/// Above this rank count, a connection to every peer costs more than the ring's extra rounds.
const MAX_DIRECT_RANKS: usize = 32;

#[derive(Clone, Copy)]
pub enum Schedule {
    Log,
    Direct,
    Ring,
}

/// `ShmCollectiveBuffer` reduces in rank order and rounds once, so it implements `Direct` on one host.
#[inline]
pub fn uses_collective_buffer(topology: &Topology, requested_algorithm: Algorithm) -> bool {
    topology.host_indices.len() == 1 && !matches!(requested_algorithm, Algorithm::Ring | Algorithm::Log)
}

/// Whether an all-reduce runs as intra-host reduce-scatter, inter-host all-reduce, intra-host all-gather.
pub fn uses_hierarchy(topology: &Topology, requested_algorithm: Algorithm, reduction: Reduction) -> bool {
    let is_integer_mean = reduction.op == Op::Mean && !reduction.dtype.is_float();
    let has_colocated_ranks = topology.host_indices.len() < topology.ring.len();
    has_colocated_ranks
        && !is_integer_mean
        && matches!(requested_algorithm, Algorithm::Auto | Algorithm::Hierarchical)
}

/// Returns the number of ranks per host that share the inter-host traffic of a `byte_count` all-reduce.
pub fn choose_rail_count(topology: &Topology, byte_count: usize) -> usize {
    (byte_count / ROUND_COST_BYTES).clamp(1, topology.min_ranks_per_host)
}

/// The logarithmic schedule sends `(rank_count - 1) * byte_count` bytes per rank, which for two ranks is
/// no more than the other schedules send.
pub fn choose_all_reduce_schedule(
    requested_algorithm: Algorithm,
    rank_count: usize,
    byte_count: usize,
    reduction: Reduction,
) -> Schedule {
    let is_small =
        (rank_count - 2).saturating_mul(byte_count) <= ROUND_COST_BYTES && byte_count <= 2 * RING_BLOCK_BYTES;
    choose_reduction_schedule(requested_algorithm, is_small, rank_count, byte_count, reduction)
}

/// For a small `byte_count`, compression saves less time than its second round of messages costs.
pub fn may_compress(requested_algorithm: Algorithm, byte_count: usize) -> bool {
    byte_count >= ROUND_COST_BYTES / 2
        && matches!(requested_algorithm, Algorithm::Auto | Algorithm::Hierarchical)
}

/// The threshold for `Log` is lower than in an all-reduce, because a direct reduce-scatter has one round.
pub fn choose_reduce_scatter_schedule(
    requested_algorithm: Algorithm,
    rank_count: usize,
    byte_count: usize,
    reduction: Reduction,
) -> Schedule {
    choose_reduction_schedule(
        requested_algorithm,
        (rank_count - 1).saturating_mul(byte_count) <= ROUND_COST_BYTES / 4,
        rank_count,
        byte_count,
        reduction,
    )
}

fn choose_reduction_schedule(
    requested_algorithm: Algorithm,
    is_small: bool,
    rank_count: usize,
    byte_count: usize,
    reduction: Reduction,
) -> Schedule {
    match requested_algorithm {
        Algorithm::Log => Schedule::Log,
        Algorithm::Auto | Algorithm::Hierarchical if is_small => Schedule::Log,
        // Overrides a requested `Ring`, which would round the partial result at every hop.
        _ if reduction.needs_single_pass() => Schedule::Direct,
        Algorithm::Direct => Schedule::Direct,
        Algorithm::Auto | Algorithm::Hierarchical
            if rank_count <= MAX_DIRECT_RANKS && byte_count / rank_count < RING_BLOCK_BYTES =>
        {
            Schedule::Direct
        }
        _ => Schedule::Ring,
    }
}

/// Selects the schedule of an all-gather or broadcast whose output has `byte_count` bytes.
pub fn choose_all_gather_schedule(
    requested_algorithm: Algorithm,
    rank_count: usize,
    byte_count: usize,
) -> Schedule {
    match requested_algorithm {
        Algorithm::Direct => Schedule::Direct,
        Algorithm::Ring => Schedule::Ring,
        Algorithm::Auto | Algorithm::Hierarchical if rank_count > 2 && byte_count > RING_BLOCK_BYTES => {
            Schedule::Ring
        }
        _ => Schedule::Log,
    }
}
