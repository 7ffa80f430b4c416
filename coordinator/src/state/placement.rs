//! Rank assignment and ring ordering.

use std::collections::HashMap;

use ringleader_shared::ids::Rank;
use ringleader_shared::plan::{DeltaRuns, LinkChoice, Member};

/// Returns the indices of `members`, sorted so that each zone and each host is contiguous. Zones, hosts and
/// the members of a host keep their order of first appearance, except that members that use shared memory
/// come first within their host.
fn sort_by_locality(members: &[&Member]) -> Vec<usize> {
    let (mut zones, mut hosts) = (HashMap::new(), HashMap::new());
    let mut sort_keys: Vec<_> = members
        .iter()
        .enumerate()
        .map(|(index, member)| {
            let zone = *zones.entry(&member.zone).or_insert(index);
            (*hosts.entry(member.host).or_insert((zone, index)), member.link != LinkChoice::Auto, index)
        })
        .collect();
    sort_keys.sort_unstable();
    sort_keys.into_iter().map(|(.., index)| index).collect()
}

/// Returns the index into `candidates` for each rank. A requested rank is assigned if it is less than the
/// world size and still unassigned. The other candidates get the remaining ranks, grouped by host.
pub fn assign_ranks(candidates: &[(&Member, Option<Rank>)]) -> Vec<usize> {
    let mut owners = vec![None; candidates.len()];
    let mut unassigned = Vec::new();
    let members: Vec<_> = candidates.iter().map(|&(member, _)| member).collect();
    for index in sort_by_locality(&members) {
        match candidates[index].1.and_then(|rank| owners.get_mut(rank.index())) {
            Some(owner @ None) => *owner = Some(index),
            _ => unassigned.push(index),
        }
    }
    let mut unassigned = unassigned.into_iter();
    owners.into_iter().filter_map(|owner| owner.or_else(|| unassigned.next())).collect()
}

/// Returns the ring order of `members` (indexed by rank) and the island sizes in that order. Each zone and
/// each host is contiguous in the ring.
pub fn build_ring(members: &[&Member]) -> (DeltaRuns, DeltaRuns) {
    let order = sort_by_locality(members);
    let islands = order.chunk_by(|&a, &b| members[a].shares_memory_with(members[b]));
    (order.iter().map(|&index| index as u32).collect(), islands.map(|island| island.len() as u32).collect())
}
