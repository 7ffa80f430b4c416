//! The placement of a group's members on hosts. Ranks in `Topology` are relative to the group.

use std::collections::HashMap;

use ringleader_shared::ids::Rank;
use ringleader_shared::plan::Plan;

pub struct Topology {
    /// `0..world_size`.
    pub all_ranks: Vec<usize>,
    /// The group's ranks in the order of the job's ring. This rank is `ring[ring_index]`.
    pub ring: Vec<usize>,
    pub ring_index: usize,
    /// The ranks that share memory with this rank, including itself, in ascending order.
    pub host_ranks: Vec<usize>,
    /// `0..host_count`, numbered in ring order. A rank that shares no memory counts as a separate host.
    pub host_indices: Vec<usize>,
    pub host_index: usize,
    pub min_ranks_per_host: usize,
    /// On each host, the rank with the same local rank as this one. It covers every host only if that
    /// local rank is less than `min_ranks_per_host`.
    pub rail_ranks: Vec<usize>,
}

impl Topology {
    pub fn new(plan: &Plan, job_ranks: &[Rank], rank_in_group: usize) -> Self {
        let group_ranks: HashMap<_, _> = job_ranks.iter().zip(0..).collect();
        let ring: Vec<usize> = plan.ring.iter().filter_map(|rank| group_ranks.get(rank).copied()).collect();

        let (mut hosts, mut host_indices): (Vec<Vec<usize>>, _) = (Vec::new(), HashMap::new());
        for &group_rank in &ring {
            let host_index = *host_indices
                .entry(plan.get_shared_memory_domain(job_ranks[group_rank]))
                .or_insert(hosts.len());
            hosts.resize_with(hosts.len().max(host_index + 1), Vec::new);
            hosts[host_index].push(group_rank);
        }
        hosts.iter_mut().for_each(|members| members.sort_unstable());

        let find_rank_index =
            |members: &[usize]| members.iter().position(|&group_rank| group_rank == rank_in_group);
        let (host_index, local_rank) = hosts
            .iter()
            .enumerate()
            .find_map(|(host_index, members)| Some((host_index, find_rank_index(members)?)))
            .expect("`rank_in_group` is a member of the group");
        Self {
            all_ranks: (0..job_ranks.len()).collect(),
            ring_index: find_rank_index(&ring).expect("`rank_in_group` is a member of the group"),
            ring,
            host_ranks: hosts[host_index].clone(),
            host_indices: (0..hosts.len()).collect(),
            host_index,
            min_ranks_per_host: hosts.iter().map(Vec::len).min().unwrap_or(1),
            rail_ranks: hosts.iter().filter_map(|members| members.get(local_rank).copied()).collect(),
        }
    }
}
